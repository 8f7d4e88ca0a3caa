"""ProtoNet, R-ProtoNet and ITS-ProtoNet: R-MAML's objective, with class means instead of gradient steps.
A query is assigned the class whose mean support feature is nearest.

    minimize  CE(Q; c) + w_adv CE(Q*; c)    where c are the class means of S,
                                            and Q* is adversarial Q, generated against c

Paper: "Rethinking the Number of Shots in Robust Model-Agnostic Meta-Learning", Table 6.
https://arxiv.org/abs/2211.15180

    python -m studies.protonet --w_adv 0      # ProtoNet
    python -m studies.protonet                # R-ProtoNet
    python -m studies.protonet --k_train 2    # ITS-ProtoNet
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
from common import Losses, Params, Results, flag
from data import Task


@dataclass(kw_only=True)
class Config(common.Config):
    """Extends `common.Config`; --help lists all settings."""

    method = "protonet"
    unused_settings = ("head", *common.INNER_LOOP_SETTINGS)
    inner_steps: int = 0
    backbone: str = "resnet18"
    select: str = flag(None, "criterion for best.pt; clean if --w_adv is 0, else robust")
    w_adv: float = flag(1.0, "weight of the adversarial query loss; 0 is the standard ProtoNet", low=0)
    temperature: float = flag(0.0, "divides squared distances; 0 is a quarter of the number of features", low=0)

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        self.set_default("select", "robust" if self.w_adv else "clean")


def class_means(features: Tensor, labels: Tensor, n_way: int) -> Tensor:
    """Return the mean of `features` (image, feature) for each of `n_way` classes in `labels`, as (way, feature)."""
    is_member = (labels == torch.arange(n_way, device=labels.device)[:, None]).to(features.dtype)
    return is_member @ features / is_member.sum(1, keepdim=True).clamp(min=1)


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    """Write the prototypes into the head: -|z - c|² is 2 c·z - |c|², plus a term that is equal for all classes."""
    means = class_means(functional_call(model, params, images, {"features": True}), labels, config.n_way)
    scale = 1 / (config.temperature or means.shape[1] / 4)  # unscaled distances would saturate the softmax
    return params | {"head.weight": 2 * scale * means, "head.bias": -scale * means.square().sum(1)}


def task_loss(model: nn.Module, params: Params, task: Task, noise: Tensor, config: Config) -> Losses:
    """The terms of one task's objective. Their sum is minimized."""
    adapted = adapt(model, params, task.support, task.support_labels, 0, config)

    def query_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, adapted, images), task.query_labels)

    if not config.w_adv:
        return {"clean": query_loss(task.query)}
    attack_settings = (config.eps_train, config.attack_steps_train, config.step_size_train)
    adversarial_queries = common.pgd(query_loss, task.query, noise, *attack_settings)
    return {"clean": query_loss(task.query), "adversarial": config.w_adv * query_loss(adversarial_queries)}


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
