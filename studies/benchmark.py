"""Measure the time of an outer step and of a test task, and the peak memory of the process.

Each row runs in separate processes, so that threads and the allocator are as a user has them. The rows of a group are
interleaved, and each is compared with the group's first. The images are synthetic, so no dataset is needed.

    python -m studies.benchmark              # every group
    python -m studies.benchmark main 84px
"""

import importlib.util
import multiprocessing
import os
import platform
import shlex
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import nn

import common
import data
from data import InputError, Task
from studies._lib import arguments, report, scripts
from studies._lib.library_baselines import LIBRARIES

MIN_TIMING_SECONDS = 0.15


@dataclass
class Case:
    """One row of the benchmark."""

    name: str
    flags: str = ""
    method: str = "its_maml"  # or a key of LIBRARIES
    process_count: int = 1
    thread_count: int = 0  # 0 is PyTorch's default
    test_tasks: int = 0  # also time a test of this many tasks
    augment_only: bool = False
    connections: list[Any] = field(default_factory=list)  # to its worker processes

    def send_request(self, request: str) -> list[Any]:
        for connection in self.connections:
            connection.send(request)
        responses = [connection.recv() for connection in self.connections]
        for response in responses:
            if isinstance(response, str):
                raise InputError(f"{self.name}: {response}")
        return responses


def make_groups(use_cuda: bool, include_bf16: bool) -> dict[str, list[Case]]:
    core_count = min(torch.get_num_threads(), 4)
    test_tasks = 400 if use_cuda else 40  # enough to amortize tracing and capture

    def compare_with_libraries(flags: str, test_tasks: int = 0) -> list[Case]:
        cases = [Case(name, flags, name) for name in LIBRARIES if importlib.util.find_spec(name)]
        cases.append(Case("--plain", f"{flags} --plain", test_tasks=min(test_tasks, 5)))
        cases.append(Case("default", flags, test_tasks=test_tasks))
        if include_bf16:
            cases.append(Case("--bf16", f"{flags} --bf16"))
        return cases

    main_cases = compare_with_libraries("", test_tasks)
    if not use_cuda and core_count > 1:
        main_cases.append(Case(f"{core_count} processes", process_count=core_count, thread_count=1))
    method_cases = [Case(method, "", method, test_tasks=test_tasks) for method in scripts.METHODS if method != "troba"]
    method_cases.append(Case("troba --backbone conv4", "--backbone conv4", "troba", test_tasks=test_tasks))
    method_cases.append(Case("troba's augmentation alone", "--backbone conv4", "troba", augment_only=True))
    resnet_flags = "" if use_cuda else "--meta_batch 2 --inner_steps 2 --n_query 5"
    return {
        "main": main_cases,
        "methods": method_cases,
        "84px": compare_with_libraries("--dataset miniimagenet"),
        "resnet12": compare_with_libraries(f"--backbone resnet12 {resnet_flags}"),
        "cost": [
            Case("MAML, 1 shot", "", "maml"),
            Case("MAML, 2 shots", "--k_train 2", "maml"),
            Case("R-MAML, 1 shot", "", "rmaml"),
        ],
        "growth": [
            Case("default", test_tasks=test_tasks),
            Case("10x tasks", "--meta_batch 40", test_tasks=10 * test_tasks),
            Case("10x inner steps", "--inner_steps 50 --inner_steps_test 100", test_tasks=test_tasks),
        ],
    }


def sample_noise(method: str, learner: common.Learner, tasks: Task) -> Any:
    """The noise that each script's `main` samples for a step."""
    if method == "troba":
        return scripts.import_script(method).draw_noise(learner, tasks)
    if method == "adml":
        return [learner.rand_like(images) for images in [tasks.query] + [tasks.support] * learner.config.inner_steps]
    return None if method == "maml" else learner.rand_like(tasks.query)


class Worker:
    """One process of a case."""

    def __init__(self, case: Case, device_name: str) -> None:
        if case.thread_count:
            torch.set_num_threads(case.thread_count)
        self.case = case
        self.library_backward = LIBRARIES.get(case.method)
        self.module = scripts.import_script("its_maml" if self.library_backward else case.method)
        flags = f"{case.flags} --plain" if self.library_backward else case.flags
        config = common.parse(self.module.Config, [*shlex.split(flags), "--device", device_name])
        self.adapt, model = scripts.extract_adapt_and_model(self.module, config)
        split = data.load("glyphs", "val", config.image_size, channels=3)
        self.learner = common.Learner(config, model, split, common.prepare_device(config))
        if self.library_backward:  # stock BatchNorm, as the library's users would write it
            model.to(memory_format=torch.channels_last)
            for layer in model.modules():
                if isinstance(layer, common.BatchNorm):
                    layer.__class__ = nn.BatchNorm2d  # type: ignore[assignment]

    def handle_request(self, request: str) -> float | None:
        if request == "step":
            return self.measure_seconds(self.run_step)
        if request == "test":
            return self.measure_seconds(self.run_test) / self.case.test_tasks
        return self.get_peak_memory()

    def run_step(self) -> None:
        learner = self.learner
        learner.step += 1
        tasks = learner.sample_tasks()
        noise = sample_noise(self.case.method, learner, tasks)
        if self.case.augment_only:
            for view, solarize in zip(noise, self.module.SOLARIZE, strict=True):
                for images, samples in [(tasks.support, view.support), (tasks.query, view.query)]:
                    torch.stack([data.augment(*task, solarize) for task in zip(images, samples, strict=True)])
        elif self.library_backward:  # it also gets channels-last and this sampler, so only the step differs
            self.library_backward(learner.model, tasks, noise, learner.config)
        else:
            learner.backward(self.module.task_loss, tasks, noise)
        learner.optimizer.step()

    def run_test(self) -> None:
        learner = self.learner
        k_shot = learner.config.k_test[0]
        learner.executor.evaluate(
            learner.model, self.adapt, learner.config, {}, learner.split, k_shot, self.case.test_tasks
        )

    def measure_seconds(self, function: Callable[[], None]) -> float:
        """A short call is repeated, as in a run, where the host prepares a step while the GPU executes the last."""
        start_time = time.perf_counter()
        call_count = 0
        while not call_count or time.perf_counter() < start_time + MIN_TIMING_SECONDS:
            function()
            call_count += 1
        if self.learner.device.type == "cuda":
            torch.cuda.synchronize(self.learner.device)
        return (time.perf_counter() - start_time) / call_count

    def get_peak_memory(self) -> float | None:
        """In MiB: reserved GPU memory, or the peak resident set size on Linux."""
        if self.learner.device.type == "cuda":
            return torch.cuda.max_memory_reserved() / 2**20
        status_file = Path("/proc/self/status")
        lines = status_file.read_text().splitlines() if status_file.exists() else []
        return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), None)


def serve_requests(case: Case, connection: Connection, device_name: str, environment: dict[str, str]) -> None:
    os.environ.update(environment, KINETO_LOG_LEVEL="6")
    try:
        worker = Worker(case, device_name)
        while True:
            connection.send(worker.handle_request(connection.recv()))
    except Exception as error:  # the parent process reports it
        connection.send(f"{type(error).__name__}: {error}")


def start_workers(case: Case, device: torch.device) -> list[Any]:
    """Start the processes of `case`, and fill in `case.connections`."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    environment = {"WORLD_SIZE": str(case.process_count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    processes = []
    connections = []
    for rank in range(case.process_count):
        parent_end, child_end = context.Pipe()
        process_arguments = (case, child_end, str(device), environment | {"RANK": str(rank)})
        processes.append(context.Process(target=serve_requests, args=process_arguments))
        processes[-1].start()
        child_end.close()
        connections.append(parent_end)
    case.connections = connections
    return processes


def warm_up_cases(cases: list[Case], device: torch.device) -> dict[str, float]:
    """Return the seconds of each case's first step. Tracing leaves a GPU idle, so there the cases run concurrently."""

    def warm_up_case(case: Case) -> float:
        seconds = max(case.send_request("step"))
        if case.test_tasks:
            case.send_request("test")
        return seconds

    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1) if device.type == "cuda" else 1) as pool:
        return dict(zip((case.name for case in cases), pool.map(warm_up_case, cases), strict=True))


def measure_cases(cases: list[Case], round_count: int, device: torch.device) -> list[report.Row]:
    processes = []
    try:
        for case in cases:
            processes += start_workers(case, device)
        first_step_seconds = warm_up_cases(cases, device)
        jobs = [
            (case, request) for case in cases for request in ("step", "test") if request == "step" or case.test_tasks
        ]
        seconds: dict[tuple[str, str], list[float]] = {(case.name, request): [] for case, request in jobs}
        progress_bar = data.ProgressBar("round", round_count)
        for round_index in range(round_count):
            for case, request in jobs:
                time.sleep(0.05)  # until the previous case's threads stop spinning
                seconds[case.name, request].append(max(case.send_request(request)))
            progress_bar.update(round_index + 1)
        rows = []
        for case in cases:
            step_seconds = seconds[case.name, "step"]
            ratios = sorted(a / b for a, b in zip(seconds[cases[0].name, "step"], step_seconds, strict=True))
            peak_memory = case.send_request("memory")
            row: report.Row = {
                "case": case.name,
                "step ms": 1000 * statistics.median(step_seconds),
                "speed-up": statistics.median(ratios),
                "range": f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
                "first step s": first_step_seconds[case.name],
                "process MiB": None if None in peak_memory else sum(peak_memory),
            }
            if case.test_tasks:
                row["test task ms"] = 1000 * statistics.median(seconds[case.name, "test"])
            rows.append(row)
        return rows
    finally:
        for process in processes:
            process.kill()
            process.join()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(make_groups(False, False))}")
    parser.add_argument("--rounds", type=arguments.make_int_type(1), default=9, help="timings per row (default: 9)")
    parser.add_argument("--bf16", action="store_true", help="add bfloat16 rows, for hardware that supports it")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", default="runs/benchmark", help="writes OUT-GROUP.json (default: runs/benchmark)")
    args = parser.parse_args(argv)
    device = common.prepare_device(scripts.import_script("maml").Config(device=args.device))
    groups = make_groups(device.type == "cuda", args.bf16)
    if unknown := set(args.groups) - set(groups):
        raise InputError(f"group '{unknown.pop()}' is not one of {', '.join(groups)}")
    for name in LIBRARIES:
        if not importlib.util.find_spec(name):
            common.say(f"note: {name} is not installed, so its rows are omitted: pip install {name}")
    environment = common.get_environment_info(device) | {"processor": platform.machine(), "cores": os.cpu_count()}
    for name in args.groups or groups:
        print(f"\n{name}")
        rows = measure_cases(groups[name], args.rounds, device)
        report.write_study(f"{args.out}-{name}", "benchmark", argv, rows, environment=environment)


if __name__ == "__main__":
    with common.one_line_errors():
        main()
