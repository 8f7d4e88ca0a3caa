"""The project runs outside its checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, make_flags, run_python, write_glyph_classes

import common

# Chance is 20%, and the untrained network reaches 49%.
LEARNING_SETTINGS = {"out": "run", "n_way": 5, "image_size": 32, "k_train": 3, "k_test": 3, "n_query": 5, "steps": 50}
LEARNING_SETTINGS |= {
    "meta_batch": 1,
    "meta_lr": 0.01,
    "inner_lr": 0.05,
    "inner_steps": 1,
    "test_tasks": 20,
    "attacks": (),
}


def train_in_subprocess(*launch):
    process = subprocess.run(
        [sys.executable, *launch, *make_flags(**LEARNING_SETTINGS)], capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return json.loads(Path("run/results.json").read_text())["results"][0]["accuracy"]


@pytest.mark.slow
def test_script_needs_only_common_and_data():
    for name in ("its_maml.py", "common.py", "data.py"):
        shutil.copy(PROJECT_ROOT / name, name)
    import_blocker = (
        "import runpy, sys; sys.modules.update(dict.fromkeys('studies maml adml aq rmaml troba'.split())); "
    )
    assert train_in_subprocess("-c", import_blocker + "runpy.run_path('its_maml.py', run_name='__main__')") > 65


@pytest.mark.slow
def test_wheel_holds_the_code_and_models_and_runs_anywhere(monkeypatch):
    skipped = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(PROJECT_ROOT, "source", ignore=skipped)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        subprocess.run(["git", *arguments.split()], cwd="source", check=True, capture_output=True)
    package = f"git+{Path('source').resolve().as_uri()}"  # pip builds a wheel from what git holds
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", "site", package], check=True)
    shutil.rmtree("source")
    code = {
        file.relative_to(PROJECT_ROOT) for file in [*PROJECT_ROOT.glob("*.py"), *PROJECT_ROOT.glob("studies/**/*.py")]
    }
    assert {file.relative_to("site") for file in Path("site").rglob("*.py")} == code
    results = Path("site/studies/results").resolve()
    assert {file.parent.relative_to(results) for file in results.rglob("best.pt")} == {
        directory.relative_to(PROJECT_ROOT / "results") for directory in common.list_pretrained_models().values()
    }
    assert sum(file.stat().st_size for file in results.rglob("*.*")) < 2 * 10**7
    assert max(file.stat().st_size for file in results.rglob("best.pt")) < 10**7
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    assert train_in_subprocess("-m", "its_maml") > 65
    process = run_python(
        "-m", "studies.classify", "ridge", write_glyph_classes("examples", range(2), range(3)), "examples/class 1"
    )
    assert [line.split("\t")[1] for line in process.stdout.splitlines()] == ["class 1"] * 3, process.stderr
    assert (
        str(results) in run_python("-m", "its_maml", "--init", "aq", "--dataset", "glyphs").stderr
    )  # glyphs are grayscale


@pytest.mark.parametrize("name", ["common", "data"])
def test_shadowing_module_is_named_and_not_executed(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    Path(f"{name}.py").write_text("open('ran', 'w')")
    (line,) = run_python("-m", "studies.compare", "--help").stderr.splitlines()
    assert line.startswith(f"error: {Path(f'{name}.py').resolve()} shadows") and not Path("ran").exists()
    assert "ImportError: " in run_python("-c", "import studies").stderr


@pytest.mark.slow
def test_edited_copy_of_common_is_used(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    for name in ("common.py", "data.py"):
        Path(name).write_bytes((PROJECT_ROOT / name).read_bytes() + b"MINE = True\n")
    process = run_python("-c", "import studies, common; print(common.MINE, studies.load('ridge').name)")
    assert process.stdout == "True ridge\n", process.stderr


def test_copy_from_an_earlier_release_is_rejected(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    Path("common.py").write_text("class Run(Learner): ...")
    assert "from another release of robust-maml: replace it" in run_python("-c", "import studies").stderr
