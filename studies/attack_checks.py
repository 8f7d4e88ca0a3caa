"""Checks for obfuscated gradients (TROBA, Table 12).

Robust accuracy under PGD and CW should decrease as eps grows, converge with more steps and restarts, and reach zero
if the attack is unbounded.

    python -m studies.attack_checks RUN...
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import common
import data
from data import Task
from studies._lib import arguments, report

COLUMNS = ("check", "eps", "steps", "step / eps", "restarts")


class AttackSetting(NamedTuple):
    check: str
    eps: float  # in 1/255
    steps: int
    step_size: float  # as a fraction of eps
    restarts: int = 1


def list_settings(eps: float) -> list[AttackSetting]:
    return [
        *(AttackSetting("eps", eps * factor, 10, 0.25) for factor in (0, 0.25, 0.5, 1, 2, 4)),
        *(AttackSetting("steps", eps, steps, 0.25) for steps in (1, 2, 5, 20, 50)),
        AttackSetting("small steps", eps, 20, 0.1),  # these two are the paper's
        AttackSetting("small steps", eps, 40, 0.05),
        AttackSetting("restarts", eps, 10, 0.25, restarts=5),
        AttackSetting("unbounded", 255, 50, 0.05),
    ]


def compute_robust_accuracy(predict: common.Predict, task: Task, setting: AttackSetting, task_index: int) -> Tensor:
    """The fraction of queries that are correct under PGD and CW from every random start."""
    correct = [common.compute_correct(predict, task, task.query)]
    for restart in range(setting.restarts):
        noise = common.rand_like(task.query[None], [data.generator("restart", task_index, restart)])[0]
        for name in ("pgd", "cw"):
            loss = partial(common.attack_loss, name, predict, task.query_labels)
            adversarial = common.ascend(loss, task.query, noise, setting.eps, setting.steps, setting.step_size)
            correct.append(common.compute_robust_correct(predict, task, adversarial))
    return torch.stack(correct).amin(0).mean()


def draw_figure(rows: list[report.Row], run_names: list[str]) -> Any:
    figure, axes = report.import_pyplot().subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for axis, (check, axis_label) in zip(axes, {"eps": "eps (1/255)", "steps": "PGD steps"}.items(), strict=True):
        curve = [row for row in rows if row["check"] == check]
        for name in run_names:
            means = [row[name]["mean"] for row in curve]
            intervals = [row[name]["ci95"] for row in curve]
            label = report.escape_legend_label(name)
            axis.errorbar([row[check] for row in curve], means, intervals, marker="o", capsize=3, label=label)
        axis.set(xlabel=axis_label, ylabel="robust accuracy (%)", ylim=(0, None))
    axes[0].legend(fontsize=8)
    return figure


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "attack_checks", tasks=50).parse_args(argv)
    report.import_pyplot()
    runs = arguments.load_runs(args)
    for run in runs:
        if run.name in COLUMNS:  # each run gets a column
            run.name += " (run)"
    settings = list_settings(runs[0].config.eps_test)
    rows: list[report.Row] = [dict(zip(COLUMNS, setting, strict=True)) for setting in settings]
    for run in runs:
        accuracies = []  # (task, setting)
        for index, (task, _) in enumerate(run.iterate_tasks(args.tasks)):
            predict = run.predictor(task.support, task.support_labels)
            accuracies.append(torch.stack([compute_robust_accuracy(predict, task, each, index) for each in settings]))
        for row, values in zip(rows, torch.stack(accuracies).T, strict=True):
            row[run.name] = report.summarize_tasks(values)
    report.write_study(args.out, "attack_checks", argv, rows, draw_figure(rows, [run.name for run in runs]))
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
