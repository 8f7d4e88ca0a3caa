"""One experiment is never mistaken for another, and no result is lost."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import (
    PROJECT_ROOT,
    get_cli_error,
    load_glyphs,
    make_config,
    make_flags,
    make_run,
    train_and_test,
    train_step,
    write_glyph_classes,
)
from PIL import Image

import common
import data
import its_maml
import studies
from data import InputError
from studies import compare, sweep, validate
from studies._lib import report, scripts

SHORT_SETTINGS = {
    "steps": 2,
    "inner_steps": 1,
    "inner_steps_test": 1,
    "attacks": (),
    "select": "clean",
    "attack_steps_test": None,
}


def write_photos(path, train=0, val=3, test=6):
    for split, first in (("train", train), ("val", val), ("test", test)):
        write_glyph_classes(Path(path, split), range(first, first + 3), range(6))
    return path


def evaluate_checkpoint(path, **settings):
    return its_maml.main(its_maml.Config(eval=path, device="cpu", **settings))


def count_seeds(*runs):
    return [row["seeds"] for row in compare.main(runs)]


def run_copy(monkeypatch, edit, **settings):
    Path("mine.py").write_text((PROJECT_ROOT / "its_maml.py").read_text(encoding="utf-8") + edit, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["mine.py", *make_flags(**SHORT_SETTINGS | settings)])
    runpy.run_path("mine.py", run_name="__main__")


def test_edited_script_resumes_with_a_note_and_is_not_pooled(monkeypatch, capsys):
    for seed in (0, 1):
        run_copy(monkeypatch, f'\n# comment {seed}\n"""docstring {seed}"""\n' * seed, out=f"same{seed}", seed=seed)
    run_copy(monkeypatch, "EDITED = True\n", out="edited", seed=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(common.Run, "_validate", lambda _: 1 / 0)
        run_copy(monkeypatch, "", out="both", seed=3)
    assert "code has changed" not in capsys.readouterr().err
    run_copy(monkeypatch, "EDITED = True\n", out="both", seed=3, resume=True)
    assert capsys.readouterr().err.count("code has changed") == 1
    assert count_seeds("same0", "same1", "edited", "both") == [2, 1, 1]


def test_only_finished_runs_of_one_length_are_pooled(monkeypatch):
    scores = iter([2, 1, 1, 2, 1])
    with monkeypatch.context() as patch:
        patch.setattr(common.Run, "_compute_val_score", lambda _: (next(scores), {}))
        assert [
            train_and_test(**SHORT_SETTINGS, val_every=1, seed=i, out=f"single{i}")["tested_step"] for i in (0, 1)
        ] == [1, 2]
    interrupted = make_run(**SHORT_SETTINGS, val_every=1, seed=2, out="interrupted")
    for step in interrupted.steps():
        if step == 2:
            break
        train_step(interrupted)
    for steps in (1, 2):
        train_and_test(**SHORT_SETTINGS | {"steps": steps}, val_every=1, seed=3, out="stretched", resume=True)
    assert count_seeds("single0", "single1", "stretched") == [2, 1]
    for name in ("single0", "single1", "interrupted", "stretched"):
        evaluate_checkpoint(name, out="tests")
    assert count_seeds("tests") == [2, 1, 1]  # also: each --eval into one directory is read


def test_further_tests_join_their_row_or_are_named(capsys):
    train_and_test(**SHORT_SETTINGS, out="run")
    evaluate_checkpoint("run", out="run", k_test=2)
    evaluate_checkpoint("run", out="run", bn="support")
    assert [row["test"][-6:] for row in compare.main(["run"])] == ["1-shot", "2-shot"]
    assert "eval-2.json is omitted" in capsys.readouterr().err


def test_seeds_are_pooled_by_images_and_init_not_by_path():
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("here"), test_dataset="glyphs", out="a")
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("there"), test_dataset="glyphs", out="b", seed=1)
    shutil.rmtree("here/val")
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("here", val=9), test_dataset="glyphs", out="c", seed=2)
    assert count_seeds("a", "b", "c") == [2, 1]
    for seed, source in enumerate("abc"):
        shutil.copy(f"{source}/best.pt", "start.pt")
        train_and_test(**SHORT_SETTINGS, dataset="there", init="start.pt", out=f"from-{source}", seed=seed)
    assert count_seeds("from-a", "from-b", "from-c") == [2, 1]


@pytest.mark.parametrize("split", ["train", "val"])
def test_replaced_images_are_rejected_by_resume_and_eval(split):
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("photos"), out="run")
    shutil.copytree("photos", "moved")
    assert evaluate_checkpoint("run", dataset="moved")["config"]["dataset"].endswith("moved")
    for directory in ("photos", "moved"):
        shutil.rmtree(f"{directory}/{split}")
        write_glyph_classes(Path(directory, split), range(20, 23), range(6))
    for argv in ("--out run --resume --steps 3", "--eval run --dataset moved"):
        assert f"the {split} split" in get_cli_error(*argv.split())


@pytest.mark.parametrize("size", [28, 30])
def test_training_hashes_are_inherited_through_init(size):
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("first"), out="one")
    train_and_test(**SHORT_SETTINGS, dataset=write_photos("second", 10, 13, 16), init="one", out="two", image_size=size)
    leaking = {"dataset": write_photos("third", 20, 23, 0), "image_size": size}
    for init in ("one", "two"):
        with pytest.raises(InputError, match="is not new"):
            train_and_test(**SHORT_SETTINGS | leaking, init=init)
    with pytest.raises(InputError, match="is not new"):
        evaluate_checkpoint("two", test_dataset="third")


def test_benchmark_training_classes_are_detected_when_renamed():
    train_and_test(**SHORT_SETTINGS, out="run")
    for i, image in enumerate(data.load("glyphs", "train", 28).images[:90]):
        Path(f"copy/{i // 30}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0].numpy()).save(f"copy/{i // 30}/{i}.png")
    with pytest.raises(InputError, match="is not new"):
        evaluate_checkpoint("run", test_dataset="copy")


def test_different_experiments_get_different_directories():
    def get_directory(arguments):
        return common.parse(its_maml.Config, arguments.split()).out

    base_directory = "runs/its_maml-cifarfs-k2-seed0"
    assert {get_directory(w) for w in ("", "--dataset cifarfs --k_train 2 --inner_lr 0.01", "--steps 9 --plain")} == {
        base_directory
    }
    others = ["--optimizer muon", "--w_adv 2", "--optimizer muon --w_adv 2", "--dataset a/x", "--dataset b/x", ""]
    assert len({get_directory(arguments) for arguments in others}) == len(others)
    assert get_directory("--w_adv 2.0 --optimizer muon --resume") == get_directory(others[2])


def test_default_directory_ignores_flags_that_repeat_a_default():
    def get_directory(arguments, method="its_maml"):
        return common.parse(scripts.import_script(method).Config, arguments.split()).out

    assert (
        get_directory("--optimizer muon")
        == f"runs/its_maml-cifarfs-k2-seed0-{data.compute_short_hash({'optimizer': 'muon'})[:6]}"
    )
    assert get_directory("--optimizer muon --meta_lr 0.003 --schedule linear --clip 5") == get_directory(
        "--optimizer muon"
    )
    assert get_directory("--eps_train 10 --head random --image_size 32") == get_directory("")
    others = ["", "--meta_lr 0.001", "--schedule constant", "--clip 0", "--bf16"]
    assert len({get_directory(f"--optimizer muon {arguments}") for arguments in others}) == len(others)
    assert (
        get_directory("--inner_lr 1", "troba") == get_directory("", "troba") != get_directory("--inner_lr 0.1", "troba")
    )


def test_script_cannot_resume_the_run_of_another_script(monkeypatch):
    original = train_and_test(**SHORT_SETTINGS)["config"]["out"]
    run_copy(monkeypatch, "# mine\n", resume=True, attacks=("fgsm",))
    assert sorted(os.listdir("runs")) == [Path(original).name, Path(original).name.replace("its_maml", "mine")]
    with pytest.raises(InputError, match="another script's run"):  # this file uses its_maml's Config
        next(common.Run(make_config(**SHORT_SETTINGS, resume=True), its_maml.adapt).steps())


@pytest.mark.parametrize(
    "change", [{"inner_steps_test": 2}, {"eps_test": 1}, {"attacks": ("fgsm",)}, {"test_tasks": 2}, {"n_way": 2}]
)
@pytest.mark.parametrize("shots", [2, 3])
@pytest.mark.slow
def test_eval_into_a_run_directory_keeps_its_table_rows(change, shots):
    train_and_test(**SHORT_SETTINGS | {"attacks": ("pgd",)}, k_test=(1, 2), out="run")
    before = [list(row.values())[1:] for row in compare.main(["run"])]
    evaluate_checkpoint("run", out="run", k_test=shots, **change)
    evaluate_checkpoint("run", out="run", k_test=shots, **change | {"inner_steps_test": 3})
    after = [list(row.values())[1:] for row in compare.main(["run"])]
    assert len(before) == 2 and all(row in after for row in before)


def test_grown_flat_directory_is_rejected_by_tests_and_studies():
    write_glyph_classes("photos", range(9), range(6))
    train_and_test(**SHORT_SETTINGS, dataset="photos", out="run")
    assert evaluate_checkpoint("run")["results"] and validate.main(["run", "--tasks", "2"])
    write_glyph_classes("photos", [9], range(6))
    for use in (
        lambda: evaluate_checkpoint("run"),
        lambda: validate.main(["run"]),
        lambda: next(studies.load("run").iterate_tasks(2)),
    ):
        with pytest.raises(InputError, match="a new class moves others"):
            use()
    assert evaluate_checkpoint("run", test_dataset=write_glyph_classes("new", range(20, 23), range(6)))["results"]


def test_sweep_rejects_runs_of_another_experiment(monkeypatch):
    pytest.importorskip("matplotlib")
    shutil.copy(PROJECT_ROOT / "rmaml.py", "mine.py")
    argv = ["w_adv", "1", "--methods", "mine.py", *make_flags(dataset=write_photos("photos"), steps=1)]
    rows = sweep.main([*argv, "--inner_lr", "0.1"])
    assert sweep.main([*argv, "--inner_lr", "0.1"]) == rows
    with pytest.raises(InputError, match="made with --inner_lr 0.1"):
        sweep.main(argv)
    os.remove("photos/test/class 6/0.png")
    with open("mine.py", "a") as file:
        file.write("EDITED = True\n")
    with pytest.raises(InputError, match="another version of the script and other test images"):
        sweep.main([*argv, "--inner_lr", "0.1"])


@pytest.mark.parametrize("resume", [False, True])
def test_run_raises_if_output_directory_changes_during_startup(resume, monkeypatch):
    def load_slowly(*args):
        monkeypatch.setattr(data, "load", load)
        train_and_test(**SHORT_SETTINGS, out="run", seed=1)
        return load(*args)

    load = data.load
    monkeypatch.setattr(data, "load", load_slowly)
    with pytest.raises(InputError, match="another run|already holds"):
        train_and_test(**SHORT_SETTINGS, out="run", resume=resume)
    assert {common.load_checkpoint(f"run/{name}.pt")["config"]["seed"] for name in ("best", "last")} == {1}


def test_concurrent_tests_all_keep_their_results():
    config = make_config(out="tests")
    Path("tests").mkdir()

    def write_results(i):
        metadata = {"config": config.to_dict() | {"eval": "x"}, "steps": i}
        common.write_results(
            metadata, {("glyphs", 1): {"clean": torch.tensor([0, i / 30])}}, {"glyphs": load_glyphs()}, config
        )

    with ThreadPoolExecutor(30) as pool:
        list(pool.map(write_results, range(30)))
    actual = {
        common.read_file(f)["steps"]: common.read_file(f.with_name(f"{f.stem}-tasks.pt"))
        for f in Path("tests").glob("*.json")
    }
    assert {i: round(30 * tasks["glyphs/1/clean"][1].item()) for i, tasks in actual.items()} == {
        i: i for i in range(30)
    }


def test_study_rotates_its_earlier_results():
    for value in (1, 2, 2, 3):
        report.write_study("study", "validate", [], [{"value": value}])
    preserved = {file.name: json.loads(file.read_text())["rows"][0]["value"] for file in Path().glob("*.json")}
    assert preserved == {"study-1.json": 1, "study-2.json": 2, "study.json": 3}


@pytest.mark.skipif(os.name != "posix", reason="needs sh")
def test_recorded_command_round_trips_through_a_shell():
    home = Path.home()
    arguments = [f"{home}/my runs/a", f"--out={home}/b", f"/backup{home}/c", "$x"]
    command = report.format_command("plot", arguments).replace("python -m studies.plot", "printf '%s\\n'")
    shell_arguments = subprocess.run(["sh", "-c", command], capture_output=True, text=True).stdout.splitlines()
    assert shell_arguments == [arguments[0], "--out", f"{home}/b", *arguments[2:]] and command.count("~/") == 2


@pytest.mark.parametrize(("seconds", "max_unsaved_steps"), [(10, 31), (40, 0)])
def test_last_checkpoint_is_saved_by_time_and_after_slow_steps(seconds, max_unsaved_steps, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    run, unsaved_steps = make_run(**SHORT_SETTINGS | {"steps": 35}, out="run", log_every=1000), []
    for step in run.steps():
        unsaved_steps.append(step - 1 - common.load_checkpoint("run/last.pt")["step"])
        clock[0] += seconds
        run.log({"loss": 1})
    assert max(unsaved_steps) <= max_unsaved_steps


def test_corrupt_files_are_named_and_resume_rewrites_results():
    first = train_and_test(**SHORT_SETTINGS, out="run")
    Path("run/results.json").write_text(Path("run/results.json").read_text()[:99])
    with pytest.raises(InputError, match="results.json: the file is truncated"):
        compare.main(["run"])
    assert train_and_test(**SHORT_SETTINGS, out="run", resume=True)["results"] == first["results"]
    assert compare.main(["run"])[0]["clean"]["mean"] == pytest.approx(first["results"][0]["accuracy"])
    content = bytearray(Path("run/best.pt").read_bytes())
    weight = max(zipfile.ZipFile("run/best.pt").infolist(), key=lambda entry: entry.file_size)
    content[weight.header_offset + 999] ^= 1
    Path("run/best.pt").write_bytes(content)
    assert "best.pt: the file is truncated" in get_cli_error("--eval", "run")


def test_identity_covers_the_script_if_a_helper_creates_the_run(monkeypatch):
    Path("setup_run.py").write_text("import common\ndef create_run(*args):\n    return common.Run(*args)\n")
    monkeypatch.syspath_prepend(Path.cwd())
    source = (PROJECT_ROOT / "its_maml.py").read_text(encoding="utf-8").replace("common.Run(", "setup_run.create_run(")
    source = source.replace("import common\n", "import common\nimport setup_run\n")
    for seed, text in enumerate([source, source + "# a comment", source.replace("config.w_adv *", "5 *")]):
        Path("mine.py").write_text(text, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["mine.py", *make_flags(**SHORT_SETTINGS, seed=seed, out=f"run{seed}")])
        runpy.run_path("mine.py", run_name="__main__")
    assert count_seeds("run0", "run1", "run2") == [2, 1]
    assert studies.load("run2").inner_loop.__module__ == "script_mine"
