"""MAML: learn weights θ from which a few gradient steps solve a new task.
It trains with no attack, so it is the baseline with high clean accuracy and no robustness.

    minimize  CE(Q; θ')    where θ' is θ after gradient steps on S

S is a task's support set of a few labeled images, Q its queries, θ the weights and CE the cross-entropy.

Paper: "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".
https://arxiv.org/abs/1703.03400

    python maml.py --dataset cifarfs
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

    method = "maml"
    unused_settings = ("eps_train", "attack_steps_train", "step_size_train")  # it has no training attack
    k_train: int = 1  # shots: support images per class
    steps: int = 30_000  # 12 epochs of 10,000 tasks
    meta_batch: int = 4  # tasks per outer step
    meta_lr: float = 0.001  # the outer learning rate for Adam; --optimizer muon makes it 0.003
    inner_steps: int = 5  # gradient steps on the support set
    inner_steps_test: int = 10
    inner_lr: float = 0.01
    head: str | None = None  # None: initialized to zero on most datasets, because a random head can stall training
    select: str = "clean"  # choose best.pt by clean accuracy, because robust accuracy stays near zero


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


def task_loss(model: nn.Module, params: Params, task: Task, noise: None, config: Config) -> Losses:
    """The scalar terms of one task's objective at θ = `params`. Their sum is minimized."""
    adapted = adapt(model, params, task.support, task.support_labels, config.inner_steps, config)
    return {"clean": F.cross_entropy(functional_call(model, adapted, task.query), task.query_labels)}


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt)
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        noise = None  # there is no attack, and so no random start
        losses = run.backward(task_loss, tasks, noise)  # the mean over tasks, with its gradient in .grad
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
