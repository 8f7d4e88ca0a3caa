"""Several processes compute what one does."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROJECT_ROOT, load_weights, make_command, train_and_test

pytestmark = pytest.mark.full_network

ONE_STEP_SETTINGS = {"attack_steps_train": 1, "inner_steps": 1}


def run_on_two_nodes(*argv):
    """Two processes as torchrun starts them, each in a separate directory."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    processes = []
    for rank in "01":
        Path(rank).mkdir(exist_ok=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(argv, cwd=rank, env=os.environ | group | {"RANK": rank}, **pipes))
    try:
        outputs = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return "".join(out for out, _ in outputs)


# SGD, because Adam's first steps turn a rounding error in a near-zero gradient into a full step.
DISTRIBUTED_SETTINGS = {"test_tasks": 5, "optimizer": "sgd", "meta_lr": 0.001, "image_size": 32, **ONE_STEP_SETTINGS}


@pytest.mark.slow
def test_two_nodes_resume_and_test_as_one_process():
    settings = DISTRIBUTED_SETTINGS | {
        "val_every": 1,
        "attack_steps_train": 1,
    }  # both choose among the same checkpoints
    single_process = train_and_test("troba", out="one", steps=3, **settings)
    train_and_test("troba", out="0/run", steps=1, **settings)
    output = run_on_two_nodes(
        *make_command("troba")[:2], "--out", "run", "--resume", "--steps", "3", "--device", "cpu", "--plain"
    )
    assert output.count("accuracy in %") == 1 and os.listdir("1") == []
    torch.testing.assert_close(load_weights("0/run/last.pt"), load_weights("one/last.pt"), atol=1e-5, rtol=0)
    assert json.loads(Path("0/run/results.json").read_text())["results"] == single_process["results"]


UNEVEN_RANKS_SCRIPT = """
import os, torch, common, maml
run = common.Run(maml.Config(dataset="glyphs", meta_batch=2, device="cpu"), maml.adapt)
name, value = [("first", 2.0), ("second", 6.0)][int(os.environ["RANK"])]

def task_loss(model, params, *_):
    return {name: value + params["head.bias"].sum()} if name == "first" else {name: torch.tensor(value)}

means = run.backward(task_loss, run.sample_tasks(), None)
assert means == {"first": 1, "second": 3}, means
assert run.model.head.weight.grad is None and run.model.head.bias.grad.eq(0.5).all()
print("agreed")
"""


@pytest.mark.slow
def test_ranks_may_return_other_terms_and_use_other_weights(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    assert run_on_two_nodes(sys.executable, "-c", UNEVEN_RANKS_SCRIPT).count("agreed") == 2


PROCESS_GROUP_SCRIPT = """
import sys, weakref, torch, common, aq
with common.one_line_errors():
    common.init_distributed()
    group = weakref.ref(torch.distributed.group.WORLD)
    aq.main(common.parse(aq.Config, sys.argv[1:]))
print("freed" if group() is None else "kept")
"""


@pytest.mark.slow
def test_process_group_is_freed_before_exit(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    arguments = make_command(out="run", steps=1, **DISTRIBUTED_SETTINGS)[2:]
    assert run_on_two_nodes(sys.executable, "-c", PROCESS_GROUP_SCRIPT, *arguments).count("freed") == 2


@pytest.mark.slow
def test_torchrun_shards_an_odd_number_of_tasks():
    settings = DISTRIBUTED_SETTINGS | {"meta_batch": 3, "steps": 1, "attacks": ()}
    single_process = train_and_test(out="one", **settings)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address]
    process = subprocess.run(
        launch + make_command(out="two", **settings)[1:], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    torch.testing.assert_close(load_weights("two/last.pt"), load_weights("one/last.pt"), atol=1e-5, rtol=0)
    assert json.loads(Path("two/results.json").read_text())["results"] == single_process["results"]
