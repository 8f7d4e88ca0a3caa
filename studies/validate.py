"""Compare runs on validation classes, to choose among settings without using test classes.

Every run is evaluated on the first one's tasks and attacks. "Δ" is the paired difference to that run.
A run may have its own test flags, in quotes.

    python -m studies.validate BASELINE RUN... --k_test 1 5
    python -m studies.validate RUN "RUN --inner_steps_test 20"
"""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import common
from data import InputError
from studies._lib import arguments, report, trained

COMMON_SETTINGS = ("attacks", "eps_test", "attack_steps_test", "step_size_test", "n_query_test", "bn")


def load_run(argument: str, script: str | None, settings: dict[str, Any]) -> trained.TrainedModel:
    """Load `argument`, a path with optional flags, which override `settings`."""
    if common.find_checkpoint(argument).exists() or " --" not in argument:
        return trained.load(argument, script, **settings)
    path, _, flags = argument.partition(" --")
    config = trained.load(path, script, **settings).config
    config = common.parse(type(config), [f"--eval={config.eval}", *shlex.split(f"--{flags}")])
    overrides = {name: getattr(config, name) for name in config.explicit_fields - {"eval"}}
    return trained.load(path, script, **settings | overrides)


def compute_accuracies(run: trained.TrainedModel, task_count: int) -> dict[str, Tensor]:
    """The clean and robust accuracy on each validation task, (task,)."""
    with common.evaluation_mode(run.model):
        tasks = run.iterate_tasks(task_count, "val")
        scores = [common.score_task(run.predictor, run.config, {}, task, noise) for task, noise in tasks]
    return {name: torch.stack([task[name] for task in scores]) for name in ("clean", "worst") if name in scores[0]}


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = arguments.make_study_parser(__doc__, "validate", tasks=200, uses_test_split=False)
    shot_type = arguments.make_int_type(1)
    parser.add_argument("--k_test", dest="shots", type=shot_type, nargs="+", help="the first run's by default")
    parser.add_argument("--attacks", nargs="*", help="the first run's by default")
    parser.add_argument("--attack_steps_test", type=int, help="steps of PGD and CW; the first run's by default")
    parser.add_argument("--names", nargs="+", help="a name for each row")
    args = parser.parse_args(argv)
    names = args.names or args.runs
    if len(names) != len(args.runs):
        raise InputError(f"there are {len(args.runs)} runs and {len(names)} --names")
    settings = {name: getattr(args, name, None) for name in (*COMMON_SETTINGS, "data_root", "device")}
    first = load_run(args.runs[0], args.script, settings).config
    settings |= {name: getattr(first, name) for name in COMMON_SETTINGS}
    runs = [load_run(argument, args.script, settings) for argument in args.runs]
    for run, setting in itertools.product(runs, ("dataset", "image_size", "n_way")):
        if getattr(run.config, setting) != getattr(first, setting):
            raise InputError(f"{run.name} and {runs[0].name} differ in --{setting}, so their tasks would differ")
    rows: list[report.Row] = [{"run": name, "tasks": args.tasks} for name in names]
    for k_shot in args.shots or first.k_test:
        for run in runs:
            run.config.k_test = (k_shot,)
        accuracies_by_run = [compute_accuracies(run, args.tasks) for run in runs]
        baseline = accuracies_by_run[0]
        for row, accuracies in zip(rows, accuracies_by_run, strict=True):
            for name, values in accuracies.items():
                row[f"{k_shot}-shot {name}"] = report.summarize_tasks(values)
            for name in accuracies if accuracies is not baseline else ():
                row[f"Δ {k_shot}-shot {name}"] = report.summarize_tasks(accuracies[name] - baseline[name])
    report.write_study(args.out, "validate", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
