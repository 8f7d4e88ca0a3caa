"""The default flags learn, and a run reports if it is at chance or will take long."""

import io
import subprocess
import sys
import time

import pytest
from helpers import MAML_FAMILY, PROJECT_ROOT, finish_run, make_run, train_and_test, train_step

import common
import its_maml
import troba
from data import InputError
from studies._lib import scripts


@pytest.mark.parametrize("method", MAML_FAMILY)
def test_default_head_initialization_depends_on_the_dataset(method):
    def is_zero(**settings):
        return not common.build_model(scripts.import_script(method).Config(**settings)).head.weight.any()

    assert is_zero(dataset="omniglot") and is_zero(dataset="my/photos")
    assert not any(is_zero(dataset=name) for name in ("cifarfs", "miniimagenet"))
    assert not is_zero(dataset="omniglot", head="random")


def test_troba_head_is_never_initialized_to_zero():
    assert troba.build_model(troba.Config(dataset="omniglot", backbone="conv4")).head.weight.all()
    with pytest.raises(InputError, match="--head has no effect"):
        troba.Config(head="zero")


@pytest.mark.parametrize("mix", ["second order", "first order", "no inner step", "init"])
@pytest.mark.parametrize("method", ["maml", "aq", "adml"])
def test_zero_head_gives_every_weight_a_gradient(method, mix):
    settings = {"first_order": mix == "first order", "inner_steps": 0 if mix == "no inner step" else 1, "steps": 2}
    if mix == "init":  # the head has another width, so it is initialized again
        train_and_test("maml", out="source", n_way=2, steps=1, attacks=(), select="clean")
    run = make_run(method, head="zero", init="source" if mix == "init" else "", **settings)
    for step in run.steps():
        train_step(run)
        if step == 2:
            break
    assert all(p.grad.any() for name, p in common.trainable(run.model).items() if name.endswith("weight"))


def test_frozen_zero_head_is_rejected():
    run = make_run(head="zero")
    run.model.head.requires_grad_(False)
    with pytest.raises(InputError, match="add --head random"):
        finish_run(run)


def test_results_table_notes_chance_accuracy(short_run, capsys):
    run = make_run(head="zero", steps=1, inner_lr=0, meta_lr=0)
    finish_run(run)
    assert "not clearly above chance (33.3%), so it may have learned nothing" in capsys.readouterr().out
    for steps, at_chance in [(0, True), (2, False)]:
        its_maml.main(its_maml.Config(eval=short_run, inner_steps_test=steps, test_tasks=20, attacks=(), device="cpu"))
        assert ("chance (20%)" in capsys.readouterr().out) == at_chance


@pytest.mark.parametrize(("seconds", "optimizer", "note_count"), [(0.1, "adam", 0), (0.2, "adam", 1), (0.2, "muon", 0)])
def test_long_run_suggests_muon_once(seconds, optimizer, note_count, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    run = make_run(steps=30_000, k_train=3, optimizer=optimizer, out="run")
    for step in run.steps():
        clock[0] += 100 if step == 1 else seconds  # tracing is not representative
        if step == 9:
            break
    assert capsys.readouterr().err.count("about 1.7 hours. --optimizer muon --steps 2500") == note_count


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_help_and_names_print_in_any_encoding(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), encoding))
    with pytest.raises(SystemExit):
        common.parse(its_maml.Config, ["--help"])
    common.say("猫", file=sys.stdout)
    assert rb"CE(Q; \u03b8')" in pipe.getvalue() and pipe.getvalue().endswith(b"\\u732b\n")


PRECISIONS = """
import torch, common
b = torch.backends
kernels = [b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.rnn, b.mkldnn.matmul]
def switches():
    older = [b.cudnn.allow_tf32, b.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()]
    return older + [kernel.fp32_precision for kernel in kernels]
for change in ["", "b.cuda.matmul.allow_tf32 = True", "b.cudnn.allow_tf32 = False",
               "b.mkldnn.conv.fp32_precision = 'bf16'",
               "torch.set_float32_matmul_precision('medium')", "torch.set_float32_matmul_precision('high')"]:
    exec(change)
    before = switches()
    with common.evaluation_mode(torch.nn.Linear(1, 1)):
        assert switches() == [False, False, "highest"] + ["ieee"] * 6, change
    assert switches() == before, change
"""


@pytest.mark.slow
def test_evaluation_mode_uses_ieee_and_restores_the_precision():
    process = subprocess.run([sys.executable, "-c", PRECISIONS], cwd=PROJECT_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
