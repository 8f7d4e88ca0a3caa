"""ITS-MAML's meta-gradient, written with `higher` and with `torchopt`: the baselines of the benchmark.

Each sets `.grad` to the mean gradient, as `Learner.backward` does. The tests check that all three agree.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from data import Task
from studies._lib import report


def attack_fgsm(model: nn.Module, images: Tensor, labels: Tensor, noise: Tensor, eps: float) -> Tensor:
    start = (images + eps * (2 * noise - 1)).clamp(0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), labels), start)
    return (start + 1.25 * eps * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1).detach()


def compute_outer_loss(model: nn.Module, task: Task, noise: Tensor, config: Any) -> Tensor:
    labels = task.query_labels
    adversarial_queries = attack_fgsm(model, task.query, labels, noise, config.eps_train / 255)
    return F.cross_entropy(model(task.query), labels) + F.cross_entropy(model(adversarial_queries), labels)


def backward_with_higher(model: nn.Module, tasks: Task, noise: Tensor, config: Any) -> None:
    higher = report.import_optional("higher")
    inner_optimizer = torch.optim.SGD(model.parameters(), config.inner_lr)
    model.zero_grad()
    for index, task_noise in enumerate(noise):
        task = common.pick(tasks, index)
        with higher.innerloop_ctx(model, inner_optimizer, copy_initial_weights=False) as (adapted, optimizer):
            for _ in range(config.inner_steps):
                optimizer.step(F.cross_entropy(adapted(task.support), task.support_labels))
            (compute_outer_loss(adapted, task, task_noise, config) / len(noise)).backward()


def backward_with_torchopt(model: nn.Module, tasks: Task, noise: Tensor, config: Any) -> None:
    torchopt = report.import_optional("torchopt")
    model.zero_grad()
    for index, task_noise in enumerate(noise):
        task = common.pick(tasks, index)
        state = torchopt.extract_state_dict(model)
        optimizer = torchopt.MetaSGD(model, config.inner_lr)
        for _ in range(config.inner_steps):
            optimizer.step(F.cross_entropy(model(task.support), task.support_labels))
        (compute_outer_loss(model, task, task_noise, config) / len(noise)).backward()
        torchopt.recover_state_dict(model, state)


LIBRARIES: dict[str, Callable[[nn.Module, Task, Tensor, Any], None]] = {
    "higher": backward_with_higher,
    "torchopt": backward_with_torchopt,
}
