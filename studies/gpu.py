"""Run everything that needs a GPU, in order: the CUDA tests, the benchmark, the main job, then the large networks.

It stops at the first failure. Trainings resume, so it can be stopped and repeated. Results go under runs/gpu.

    python -m studies.gpu
    python -m studies.gpu tests benchmark
"""

import shlex
import subprocess
import sys
from collections.abc import Sequence

import torch

import common
from data import InputError
from studies._lib import scripts
from studies._lib.paper_tables import TROBA_PROTOCOL

STAGES = {  # each command is a module and its flags
    "tests": [f"pytest {shlex.quote(str(scripts.PROJECT_ROOT / 'tests' / 'test_cuda.py'))} -m ''"],
    "benchmark": ["studies.benchmark --bf16 --out runs/gpu/benchmark"],
    "main": ["its_maml --dataset cifarfs --k_train 2 --optimizer muon --steps 2500 --out runs/gpu/its_maml --resume"],
    "large": [
        "troba --dataset cifarfs --out runs/gpu/troba --resume",
        f"aq --dataset cifarfs {TROBA_PROTOCOL} --optimizer muon --inner_steps 1 --inner_steps_test 1 --inner_lr 0.1 "
        "--out runs/gpu/aq --resume",
        "studies.ridge --dataset cifarfs --widths 128 256 512 768 --beta 2 --mirror --steps 4500 --val_every 4500 "
        "--val_tasks 10 --k_test 1 5 --n_query_test 3 --out runs/gpu/ridge --resume",
    ],
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; all by default")
    stages = parser.parse_args(argv).stages or STAGES
    if unknown := set(stages) - set(STAGES):
        raise InputError(f"stage '{unknown.pop()}' is not one of {', '.join(STAGES)}")
    if not torch.cuda.is_available():  # the tests would skip, and the rest would take weeks on the CPU
        raise InputError("PyTorch sees no CUDA device")
    for stage in stages:
        for command in STAGES[stage]:
            common.say(f"python -m {command}")
            if subprocess.run([sys.executable, "-m", *shlex.split(command)], check=False).returncode:
                raise InputError(f"stage '{stage}' failed with the error above")


if __name__ == "__main__":
    with common.one_line_errors():
        main()
