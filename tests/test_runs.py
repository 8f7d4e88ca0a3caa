"""A run: its files, resuming, testing a checkpoint, and bad input."""

import errno
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    finish_run,
    get_cli_error,
    load_weights,
    make_command,
    make_config,
    make_flags,
    make_run,
    read_directory,
    read_log,
    train_and_test,
    train_step,
)

import common
import data
import its_maml
from data import InputError
from studies._lib import scripts

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and locks")


def test_run_writes_its_files(capsys):
    results = train_and_test(out="run", k_test=(1, 5), val_every=3, log_every=2)
    assert json.loads(Path("run/results.json").read_text()) == results
    assert (results["format"], results["method"], results["steps"]) == (5, "its_maml", 4)
    assert set(results["config"]) == set(its_maml.Config.get_field_specs())
    assert None not in results["config"].values() and results["train_seconds"] > 0
    assert {"torch", "device", "commit"} <= set(results["environment"])
    attacks = ["clean", "worst", "fgsm", "pgd", "cw"]
    assert [(row["k_test"], row["attack"]) for row in results["results"]] == [(k, a) for k in (1, 5) for a in attacks]
    per_task = torch.load("run/results-tasks.pt", weights_only=True)["glyphs/5/clean"]
    assert results["results"][5]["accuracy"] == pytest.approx(100 * per_task.mean())
    assert [line["step"] for line in read_log("run") if "val_clean" in line] == [3, 4]
    for name in ("best.pt", "last.pt"):
        saved = torch.load(f"run/{name}", weights_only=True)
        assert saved["format"] == 5 and saved["config"] == results["config"]
        assert list(saved["model"]) == list(common.build_model(make_config()).state_dict())
    output = capsys.readouterr()
    assert "glyphs (synthetic), 5-shot" in output.out and "step 4/4" in output.err and "\r" not in output.err


def test_terminal_gets_one_updating_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train_and_test()
    assert "\rstep 4/4  0:00:00 left  val_clean" in capsys.readouterr().err


def test_progress_bar_has_no_estimate_before_the_first_step(capsys):
    data.ProgressBar("step", 30_000, 7000).update(7000, "val_clean 80.6", persist=True)
    assert capsys.readouterr().err == "step 7000/30000  val_clean 80.6\n"


def test_best_weights_are_tested():
    run = make_run(out="three", steps=3, val_every=1, n_query=9, val_tasks=5)
    for step in run.steps():
        if step == 3:  # its features, and so its validation, drop to chance
            run.model.encoder[-1].weight.data.zero_()
        else:
            train_step(run)
    results, best = run.test(), train_and_test(out="two", steps=2, val_every=1, n_query=9, val_tasks=5)
    assert results["tested_step"] < 3 and results["results"] == best["results"]
    assert torch.equal(load_weights("three/best.pt"), load_weights("two/best.pt"))


def test_validation_does_not_change_training():
    train_and_test(out="often", val_every=1)
    train_and_test(out="once")
    train_and_test(out="other", seed=1)
    assert torch.equal(load_weights("often/last.pt"), load_weights("once/last.pt"))
    assert not torch.equal(load_weights("other/last.pt"), load_weights("once/last.pt"))


@pytest.mark.parametrize("method", ["adml", "troba"])
@pytest.mark.slow
def test_resume_with_more_steps_equals_a_longer_run(method):
    settings = {"val_every": 2, "optimizer": "adam", "attack_steps_train": 1, "n_query": 1}
    uninterrupted = train_and_test(method, out="single", steps=4, **settings)
    train_and_test(method, out="resumed", steps=2, **settings)
    module = scripts.import_script(method)
    resumed = module.main(module.Config(out="resumed", steps=4, resume=True, plain=True, device="cpu"))
    assert torch.equal(load_weights("single/last.pt"), load_weights("resumed/last.pt"))
    assert uninterrupted["results"] == resumed["results"] and read_log("single") == read_log("resumed")


def test_cosine_schedule_has_the_expected_learning_rates():
    run = common.Run(make_config(schedule="cosine", meta_lr=1.0), its_maml.adapt)
    lrs = [run.optimizer.param_groups[0]["lr"] for _ in run.steps()]
    assert lrs == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)


@pytest.mark.parametrize("failing_write", range(1, 9))
@pytest.mark.slow
def test_resume_is_exact_after_a_crash_at_any_write(failing_write, monkeypatch):
    settings = {"val_every": 2, "log_every": 1, "schedule": "cosine", "attacks": (), "select": "clean"}
    settings |= {"meta_batch": 1, "inner_steps": 1, "n_query": 1}
    uninterrupted, write, writes = train_and_test(out="single", **settings), common.write_file, []

    def write_or_interrupt(path, content):
        writes.append(path)
        if len(writes) == failing_write:
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(common, "write_file", write_or_interrupt)
        train_and_test(out="interrupted", **settings)
    assert train_and_test(out="interrupted", resume=True, **settings)["results"] == uninterrupted["results"]
    assert read_log("interrupted") == read_log("single")
    assert all(
        torch.equal(load_weights(f"interrupted/{name}"), load_weights(f"single/{name}"))
        for name in ("last.pt", "best.pt")
    )


def reset_signal_handlers():
    """A background job or nohup passes on ignored signals, and a run leaves those ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@requires_posix
@pytest.mark.slow
@pytest.mark.full_network
def test_run_resumes_exactly_after_signals_and_a_kill():
    settings = {"steps": 36, "val_every": 10, "log_every": 1, "inner_steps": 1, "attacks": (), "select": "clean"}
    settings["attack_steps_test"] = None
    file = Path("interrupted/log.jsonl")
    for number, lines in [(signal.SIGINT, 3), (signal.SIGKILL, 15), (signal.SIGHUP, 22)]:
        argv = make_command(out="interrupted", resume=True, **settings)
        process = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, preexec_fn=reset_signal_handlers)
        while process.poll() is None and not (file.exists() and file.read_bytes().count(b"\n") >= lines):
            time.sleep(0.002)
        process.send_signal(number)
        message = process.communicate(timeout=60)[1]
        if number != signal.SIGKILL:
            assert process.returncode in (128 + number, -number) and "Traceback" not in message
            assert torch.load("interrupted/last.pt", weights_only=True)["step"] == read_log("interrupted")[-1]["step"]
    train_and_test(out="interrupted", resume=True, **settings)
    train_and_test(out="single", **settings)
    assert torch.equal(load_weights("interrupted/last.pt"), load_weights("single/last.pt")) and read_log(
        "interrupted"
    ) == read_log("single")


def test_full_disk_leaves_the_checkpoint_intact(monkeypatch):
    train_and_test(out="run")
    before = Path("run/last.pt").read_bytes()

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "last.pt (No space left on device)" in get_cli_error(*make_flags(out="run", steps=6, resume=True))
    assert Path("run/last.pt").read_bytes() == before and not list(Path("run").glob(".partial*"))


def test_nan_stops_the_run_and_keeps_the_last_checkpoint(monkeypatch):
    sample = common.Run.sample_tasks

    def sample_with_nan(run):
        tasks = sample(run)
        return tasks._replace(support=tasks.support * torch.nan) if run.step == 3 else tasks

    monkeypatch.setattr(common.Run, "sample_tasks", sample_with_nan)
    assert "NaN" in get_cli_error(*make_flags(out="run", val_every=2))
    assert torch.load("run/last.pt", weights_only=True)["step"] == 2 and load_weights("run/last.pt").isfinite().all()


def test_run_never_overwrites_another():
    train_and_test(out="run")
    before = read_directory("run")
    assert "already holds a run" in get_cli_error(*make_flags(out="run"))
    assert "--inner_lr 0.01, not 0.5; --seed 0, not 3" in get_cli_error(
        *make_flags(out="run", resume=True, inner_lr=0.5, seed=3)
    )
    assert "past --steps 2" in get_cli_error(*make_flags(out="run", resume=True, steps=2))
    with pytest.raises(InputError, match="trained by its_maml, not aq"):
        train_and_test("aq", out="run", resume=True)
    assert read_directory("run") == before
    Path("run/last.pt").unlink()
    assert "if it has a last.pt" in get_cli_error(*make_flags(out="run", resume=True))


@requires_posix
def test_concurrent_runs_cannot_use_one_directory():
    active_run = common.Run(make_config(out="run"), its_maml.adapt)
    assert "another run" in get_cli_error(*make_flags(out=active_run.config.out, resume=True))


def test_eval_takes_omitted_settings_from_the_checkpoint():
    expected = train_and_test(out="run", inner_lr=0.05, bn="support", k_test=(2,))
    before = read_directory("run")

    def evaluate_checkpoint(*argv):
        return its_maml.main(
            common.parse(its_maml.Config, ["--eval", "run/best.pt", "--plain", "--device", "cpu", *argv])
        )

    assert evaluate_checkpoint()["results"] == expected["results"]
    other = evaluate_checkpoint("--bn", "batch", "--k_test", "1", "--attacks", "--out", "run")
    assert other["config"]["inner_lr"] == 0.05
    assert [(row["bn"], row["k_test"], row["attack"]) for row in other["results"]] == [("batch", 1, "clean")]
    assert before.items() < read_directory("run").items() and json.loads(Path("run/eval-1.json").read_text()) == other
    assert "--backbone conv4, not resnet12" in get_cli_error("--eval", "run/best.pt", "--backbone", "resnet12")


@pytest.mark.parametrize(("rescored", "expected_step"), [(30, 2), (10, 3)])
def test_resume_scores_the_best_checkpoint_again(rescored, expected_step, monkeypatch):
    scores = iter([90, rescored, 20])
    monkeypatch.setattr(common.Run, "_compute_val_score", lambda _: (next(scores), {}))
    train_and_test(out="run", steps=2)
    assert train_and_test(out="run", resume=True, steps=3)["tested_step"] == expected_step


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--step 3", "--step"),
        ("--steps many", "--steps"),
        ("--steps -1", "--steps must be from 0 to"),
        ("--test_tasks 10000000000", "--test_tasks must be from 2 to 1000000"),
        ("--val_tasks 10000000000", "--val_tasks must be from"),
        ("--meta_batch 1000000", "--meta_batch must be from 1 to 1024"),
        ("--n_way 1000000000", "--n_way must be from 2 to 1000"),
        ("--inner_lr 1e39", "--inner_lr must be from 0 to 100"),
        ("--eps_test 0.031", "units of 1/255, so 0.031 is almost no attack: multiply it by 255"),
        ("--eps_train 0.3", "--eps_train is in units of 1/255"),
        ("--init missing.pt", "missing.pt is not a file"),
        ("--inner_lr nan", "--inner_lr"),
        ("--meta_lr inf", "--meta_lr"),
        ("--eps_test 300", "--eps_test must be from 0 to 255"),
        ("--k_test", "--k_test needs a value"),
        ("--attacks pgd deepfool", "deepfool"),
        ("--backbone vgg", "conv4, conv4_rmaml"),
        ("--image_size 16", "at least 17"),
        ("--device mps", "--device"),
        ("--device cuda:99", "cuda:99 is missing"),
        ("--dataset cifar", "cifar' is neither"),
        ("--test_dataset glyphs cars", "test split of cars was not found"),
        ("--n_way 41", "40 classes, but --n_way is 41"),
        ("--k_test 1 28", "has 30 images, but an episode needs 31"),
        ("--k_train 28", "class 'train glyph"),
        ("--eval missing.pt", "missing.pt is not a file"),
        ("--eval x.pt --resume", "give one of them"),
        ("--out file/run", "file"),
    ],
)
def test_invalid_flag_gives_one_line_before_training(argv, cause):
    Path("file").touch()
    assert cause in get_cli_error(*make_flags(out="run"), *argv.split())
    assert not Path("run").exists()


def test_unreadable_checkpoint_error_names_the_cause(short_run):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    valid_checkpoint = torch.load(short_run / "best.pt", weights_only=True)
    Path("interrupted.pt").write_bytes((short_run / "best.pt").read_bytes()[:999])
    files = {
        "code": valid_checkpoint | {"extra": Code()},
        "weights": valid_checkpoint["model"],
        "future": valid_checkpoint | {"format": 6},
    }
    for name, content in (files | {"misfit": valid_checkpoint | {"model": {}}}).items():
        torch.save(content, f"{name}.pt")
    causes = {
        "interrupted": "truncated",
        "code": "unknown format",
        "weights": "not a checkpoint",
        "future": "format 6",
    }
    for name, cause in (causes | {"misfit": "does not fit"}).items():
        assert cause in get_cli_error("--eval", f"{name}.pt")
    assert not Path("ran").exists()


def test_out_of_memory_error_names_the_flags(monkeypatch):
    monkeypatch.setattr(its_maml, "task_loss", lambda *_, **__: torch.empty(2**50))
    assert "lower --n_query" in get_cli_error(*make_flags())


def test_auto_device_is_never_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert common.prepare_device(make_config(device="auto")).type == "cpu"


@pytest.mark.parametrize("method", scripts.METHODS + scripts.STUDY_METHODS)
def test_help_lists_exactly_the_used_flags(method, capsys):
    module = scripts.import_script(method)
    with pytest.raises(SystemExit):
        common.parse(module.Config, ["--help"])
    output = capsys.readouterr().out
    listed = {name for name in module.Config.get_field_specs() if re.search(f"^  --{name}\\b", output, re.M)}
    assert listed == module.Config.get_field_specs().keys() - set(module.Config.unused_settings)
    assert module.__doc__[:30] in output
    script_fields = inspect.get_annotations(module.Config).keys() & listed
    assert all(output.index(f"  --{name}") < output.index("  --dataset X") for name in script_fields)


def test_run_stopped_before_validation_resumes():
    run = make_run(out="run", inner_lr=0.05)
    with pytest.raises(ZeroDivisionError):
        for _ in run.steps():
            train_step(run, lambda *_: 1 / 0)
    its_maml.main(its_maml.Config(out="run", resume=True, plain=True, device="cpu"))
    train_and_test(out="single", inner_lr=0.05)
    assert torch.equal(load_weights("run/last.pt"), load_weights("single/last.pt"))


def test_run_with_no_step_does_not_block_its_directory():
    next(make_run(out="run").steps())
    assert train_and_test(out="run", seed=1)["config"]["seed"] == 1


def test_resume_without_a_checkpoint_or_experiment_raises():
    assert "no last.pt to resume" in get_cli_error("--out", "mistyped", "--resume", "--steps", "60000")
    assert os.listdir() == []


def test_later_tests_keep_earlier_results():
    def read_results(name):
        return json.loads(Path(f"run/{name}.json").read_text())

    first = train_and_test(out="run")
    tasks = Path("run/results-tasks.pt").read_bytes()
    other = train_and_test(out="run", resume=True, eps_test=1)
    longer = train_and_test(out="run", resume=True, steps=5)
    assert [read_results(name) for name in ("eval-1", "eval-2", "results")] == [first, other, longer]
    assert Path("run/eval-1-tasks.pt").read_bytes() == tasks


@pytest.mark.parametrize("steps", [4, 6])
def test_missing_best_checkpoint_is_recreated(steps):
    train_and_test(out="run")
    Path("run/best.pt").unlink()
    assert train_and_test(out="run", resume=True, steps=steps)["tested_step"] == steps


def test_closed_stdout_does_not_lose_results(monkeypatch):
    with ExitStack() as stack, monkeypatch.context() as patch:
        for name in ("stdout", "stderr"):
            reader, writer = os.pipe()
            os.close(reader)
            patch.setattr(sys, name, stack.enter_context(open(writer, "w")))
        results = train_and_test(out="run")
    assert json.loads(Path("run/results.json").read_text()) == results


@requires_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_saves_before_validation(name):
    run, number = make_run(out="run", val_every=2), getattr(signal, name)
    before = signal.signal(number, signal.default_int_handler)  # a runner may have set it to be ignored
    with pytest.raises(SystemExit) as stop:
        for step in run.steps():
            train_step(run)
            if step == 2:
                signal.raise_signal(number)
    assert signal.signal(number, before) is signal.default_int_handler and stop.value.code == 128 + number
    assert common.load_checkpoint("run/last.pt")["step"] == 2 and not any(
        "val_clean" in line for line in read_log("run")
    )


@requires_posix
def test_second_sigint_interrupts_and_nohup_is_respected():
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with common.defer_signals() as received:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before[0]), signal.signal(signal.SIGHUP, before[1])
    assert received == [signal.SIGINT]


@requires_posix
def test_concurrent_atomic_writes_leave_only_their_files():
    def write(name):
        for i in range(100):
            with data.atomic_write(Path("run", name)) as file:
                file.write(bytes([i]))

    Path("run").mkdir()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, "abcdefgh"))
    assert {path.name: path.read_bytes() for path in Path("run").iterdir()} == dict.fromkeys("abcdefgh", bytes([99]))


def test_run_keeps_the_cudnn_settings(monkeypatch, request):
    for kind, precision in [(torch.backends.cudnn.conv, "tf32"), (torch.backends.cudnn.rnn, "ieee")]:
        request.addfinalizer(partial(setattr, kind, "fp32_precision", kind.fp32_precision))
        kind.fp32_precision = precision  # with this mix, allow_tf32 raises
    run, observed = make_run(steps=1), set()
    run.model.register_forward_pre_hook(
        lambda m, _: observed.add((m.training, torch.backends.cudnn.conv.fp32_precision))
    )
    finish_run(run)
    assert observed == {(True, "tf32"), (False, "ieee")} and torch.backends.cudnn.conv.fp32_precision == "tf32"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert common.prepare_device(make_config(device="cuda")).type == "cuda" and not torch.backends.cudnn.benchmark


@pytest.mark.full_network
@pytest.mark.slow
def test_init_loads_any_method_with_a_new_optimizer(capsys):
    train_and_test("troba", out="source", steps=2)
    source = common.load_checkpoint("source/best.pt")["model"]
    same, wider = make_run("aq", init="source", out="next"), make_run("maml", init="source/best.pt", n_way=4)
    assert all(torch.equal(value, source[name]) for name, value in same.model.state_dict().items())
    assert not same.optimizer.state and same.step == 0
    assert torch.equal(wider.model.encoder[0].weight, source["encoder.0.weight"]) and wider.model.head.out_features == 4
    assert capsys.readouterr().err.count("newly initialized: head") == 1
    assert "trained with --backbone conv4 --image_size 28" in get_cli_error(
        *make_flags(init="source/best.pt", image_size=32)
    )
    finish_run(same)
    shutil.rmtree("source")
    assert train_and_test("aq", out="next", resume=True, steps=5)["config"]["init"].endswith("source/best.pt")
