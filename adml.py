"""ADML: adapt twice, once on clean support images and once on adversarial ones.
Each adapted model is evaluated on the other kind of query.

    minimize  CE(Q*; θ') + CE(Q; θ*)    where θ' is θ adapted on S, Q* is adversarial Q, generated against θ',
                                        and θ* is θ adapted on adversarial S, regenerated at each step

S is a task's support set of a few labeled images, Q its queries, θ the weights and CE the cross-entropy.

Paper: "Adversarial Meta-Learning".
https://arxiv.org/abs/1806.03316

    python adml.py --dataset cifarfs
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad

import common
from common import Losses, Params, Results
from data import Task


@dataclass(kw_only=True)
class Config(common.Config):
    """The defaults are those of the ITS-MAML paper's comparison. --help also lists the common settings."""

    method = "adml"
    k_train: int = 1  # shots: support images per class
    steps: int = 30_000  # 12 epochs of 10,000 tasks
    meta_batch: int = 4  # tasks per outer step
    meta_lr: float = 0.001  # the outer learning rate for Adam; --optimizer muon makes it 0.003
    inner_steps: int = 5  # gradient steps on the support set
    inner_steps_test: int = 10
    inner_lr: float = 0.01
    head: str | None = None  # None: initialized to zero on most datasets, because a random head can stall training
    attack_steps_train: int = 1  # one step from a random start (FGSM); its eps depends on the dataset


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    """The inner loop, θ to θ': `steps` of gradient descent from `params`. Training and testing both use it.

    The support set is `images` (image, C, H, W) in [0, 1], with `labels` (image,).
    """

    def support_loss(params: Params) -> Tensor:
        return F.cross_entropy(functional_call(model, params, images), labels)

    for _ in range(steps):
        # The outer loop differentiates through this gradient, unless first_order makes it a constant.
        grads = grad(support_loss)(common.detach(params) if config.first_order else params)
        params = {name: p.sub(grads[name], alpha=config.inner_lr) for name, p in params.items()}
    return params


def task_loss(model: nn.Module, params: Params, task: Task, noise: list[Tensor], config: Config) -> Losses:
    """The scalar terms of one task's objective at θ = `params`. Their sum is minimized."""
    adapted = adapt(model, params, task.support, task.support_labels, config.inner_steps, config)

    def query_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, adapted, images), task.query_labels)

    attack_settings = (config.eps_train, config.attack_steps_train, config.step_size_train)
    adversarial_queries = common.pgd(query_loss, task.query, noise[0], *attack_settings)  # Q*, detached

    robust_params = params  # becomes θ*

    def support_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, robust_params, images), task.support_labels)

    for step_noise in noise[1:]:
        adversarial_support = common.pgd(support_loss, task.support, step_noise, *attack_settings)
        robust_params = adapt(model, robust_params, adversarial_support, task.support_labels, 1, config)

    return {
        "clean": F.cross_entropy(functional_call(model, robust_params, task.query), task.query_labels),
        "adversarial": query_loss(adversarial_queries),
    }


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt)
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        # The attacks' random starts: one for the queries, then one for the support set at each inner step.
        noise = [run.rand_like(images) for images in [tasks.query] + [tasks.support] * config.inner_steps]
        losses = run.backward(task_loss, tasks, noise)  # the mean over tasks, with its gradient in .grad
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
