"""R-MAML: adapt on the clean support set, then minimize the loss on both clean and adversarial queries.
The two weights trade accuracy against robustness. This is R-MAML as the ITS-MAML paper compares it: the original also
has unlabeled data and a contrastive term, and its KL term also covers the support images.

    minimize  w_clean CE(Q; θ') + w_adv CE(Q*; θ')    where θ' is θ adapted on S,
                                                      and Q* is adversarial Q, generated against θ'

S is a task's support set of a few labeled images, Q its queries, θ the weights and CE the cross-entropy.

Paper: "On Fast Adversarial Robustness Adaptation in Model-Agnostic Meta-Learning".
https://arxiv.org/abs/2102.10454

    python rmaml.py --dataset cifarfs
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad

import common
from common import Losses, Params, Results, flag
from data import Task


@dataclass(kw_only=True)
class Config(common.Config):
    """The defaults are those of the ITS-MAML paper's comparison. --help also lists the common settings."""

    method = "rmaml"
    k_train: int = 1  # shots: support images per class
    steps: int = 30_000  # 12 epochs of 10,000 tasks
    meta_batch: int = 4  # tasks per outer step
    meta_lr: float = 0.001  # the outer learning rate for Adam; --optimizer muon makes it 0.003
    inner_steps: int = 5  # gradient steps on the support set
    inner_steps_test: int = 10
    inner_lr: float = 0.01
    head: str | None = None  # None: initialized to zero on most datasets, because a random head can stall training
    attack_steps_train: int = 1  # one step from a random start (FGSM); its eps depends on the dataset
    w_clean: float = flag(1.0, "weight of the loss on clean queries", low=0)
    w_adv: float = flag(1.0, "weight of the loss on adversarial queries; R-MAML's own paper has 0.2", low=0)
    adv_loss: str = flag("ce", "cross-entropy, or KL divergence from the clean prediction", choices=("ce", "kl"))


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


def task_loss(model: nn.Module, params: Params, task: Task, noise: Tensor, config: Config) -> Losses:
    """The scalar terms of one task's objective at θ = `params`. Their sum is minimized."""
    adapted = adapt(model, params, task.support, task.support_labels, config.inner_steps, config)
    clean_logits = functional_call(model, adapted, task.query)  # (query, way)

    def adversarial_loss(images: Tensor) -> Tensor:
        logits = functional_call(model, adapted, images)
        if config.adv_loss == "kl":
            return common.kl(clean_logits, logits)
        return F.cross_entropy(logits, task.query_labels)

    attack_settings = (config.eps_train, config.attack_steps_train, config.step_size_train)
    adversarial_queries = common.pgd(adversarial_loss, task.query, noise, *attack_settings)  # Q*, detached
    return {
        "clean": config.w_clean * F.cross_entropy(clean_logits, task.query_labels),
        "adversarial": config.w_adv * adversarial_loss(adversarial_queries),
    }


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt)
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        noise = run.rand_like(tasks.query)  # the attack's random start
        losses = run.backward(task_loss, tasks, noise)  # the mean over tasks, with its gradient in .grad
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
