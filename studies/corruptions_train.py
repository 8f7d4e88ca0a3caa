"""R-MAML and ITS-MAML with common corruptions instead of the attack. Test the run with studies.corruptions.

    minimize  CE(Q; θ') + w_adv CE(Q~; θ')    where θ' is θ adapted on S, and each image of Q~ has one corruption

Paper: "Rethinking the Number of Shots in Robust Model-Agnostic Meta-Learning", Table 7.
https://arxiv.org/abs/2211.15180

    python -m studies.corruptions_train                # R-MAML
    python -m studies.corruptions_train --k_train 2    # ITS-MAML
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
from common import Losses, Params, Results, flag
from data import Task
from rmaml import adapt
from studies import corruptions


@dataclass(kw_only=True)
class Config(common.Config):
    """Extends `common.Config`; --help lists all settings."""

    method = "corruptions_train"
    unused_settings = common.TRAINING_ATTACK_SETTINGS
    backbone: str = "resnet18"
    head: str | None = None
    select: str = "clean"
    attacks: tuple[str, ...] = ()
    w_adv: float = flag(1.0, "weight of the corrupted query loss", low=0)
    corruptions: tuple[str, ...] = flag(corruptions.PAPER, "each query gets one of these", choices=corruptions.ALL)
    severity: int = flag(3, "severity of the corruptions", low=1, high=5)


def task_loss(model: nn.Module, params: Params, task: Task, corrupted: Tensor, config: Config) -> Losses:
    """The terms of one task's objective. Their sum is minimized."""
    adapted = adapt(model, params, task.support, task.support_labels, config.inner_steps, config)  # type: ignore[arg-type]

    def query_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, adapted, images), task.query_labels)

    return {"clean": query_loss(task.query), "corrupted": config.w_adv * query_loss(corrupted)}


def corrupt_queries(run: common.Learner, queries: Tensor, config: Config) -> Tensor:
    """The library works on the host, one image at a time, so this runs outside `task_loss`."""
    corrupted = torch.empty_like(queries)  # (task, query, C, H, W)
    for task_index, samples in enumerate(run.rand(queries.shape[1], 2).tolist()):
        for index, (choice, seed) in enumerate(samples):
            name = config.corruptions[int(choice * len(config.corruptions))]
            query = queries[task_index, index]
            corrupted[task_index, index] = corruptions.corrupt(query, name, config.severity, int(seed * 2**24))
    return corrupted


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    corruptions.check(config.image_size)
    run = common.Run(config, adapt)
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        losses = run.backward(task_loss, tasks, corrupt_queries(run, tasks.query, config))
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
