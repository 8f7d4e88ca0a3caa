"""The command-line flags that studies have in common."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import common
from data import InputError
from studies._lib import trained


def make_int_type(minimum: int) -> Callable[[str], int]:
    """An argparse type for integers from `minimum` to a million."""

    def integer(text: str) -> int:  # argparse puts this name in its error message
        if not minimum <= int(text) <= 10**6:
            raise InputError(f"expected an integer from {minimum} to a million, not {text}")
        return int(text)

    return integer


def add_output_flag(parser: common.Parser, study: str) -> None:
    text = f"writes OUT.json, and any figure as OUT.png; NAME.pdf or NAME.svg sets its format (default: runs/{study})"
    parser.add_argument("--out", default=f"runs/{study}", help=text)


def add_checkpoint_flags(parser: common.Parser) -> common.Parser:
    """Add the flags of any command that loads a checkpoint."""
    parser.add_argument("--script", help="the script that trained it, if that has moved")
    parser.add_argument("--data_root", help="directory of datasets")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    return parser


def make_study_parser(description: str | None, study: str, tasks: int, uses_test_split: bool = True) -> common.Parser:
    """The parser of a study that evaluates runs."""
    parser = common.Parser(description)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, a checkpoint or a pretrained model")
    parser.add_argument("--tasks", type=make_int_type(2), default=tasks, help=f"number of tasks (default: {tasks})")
    if uses_test_split:
        parser.add_argument("--k_test", type=int, help="support images per class; the run's by default")
        parser.add_argument("--test_dataset", help="the dataset to test on; the run's first by default")
    parser.add_argument("--n_query_test", type=int, help="queries per class; the run's by default")
    parser.add_argument("--eps_test", type=float, help="eps of the attacks, in 1/255; the run's by default")
    add_output_flag(parser, study)
    return add_checkpoint_flags(parser)


def load_runs(args: Namespace, paths: Sequence[str | Path] = (), **settings: Any) -> list[trained.TrainedModel]:
    """Load every run on the command line, or `paths`, before any work starts."""
    torch.backends.cudnn.allow_tf32 = False  # studies report accuracies
    for name in ("k_test", "test_dataset", "n_query_test", "eps_test", "data_root", "device"):
        settings[name] = getattr(args, name, None)
    runs = [trained.load(path, args.script, **settings) for path in paths or args.runs]
    names = [run.name for run in runs]
    for number, run in enumerate(runs, 1):
        if names.count(run.name) > 1:
            run.name += f" ({number})"
    return runs
