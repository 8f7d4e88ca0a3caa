"""What release 0.4.0 wrote still loads, resumes and pools, and its code still runs. Never regenerate format4/."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROJECT_ROOT, get_accuracies, load_weights, read_log, read_released_file

import common
from studies import compare
from studies._lib import scripts

pytestmark = pytest.mark.full_network

FIXTURES = PROJECT_ROOT / "tests" / "format4"
RELEASE = "41d3fb2"


def run_released_script(monkeypatch, *argv, suffix=b""):
    Path("aq.py").write_bytes(read_released_file(RELEASE, "aq.py") + suffix)
    monkeypatch.setattr(sys, "argv", ["aq.py", *argv])
    runpy.run_path("aq.py", run_name="__main__")


def test_format_4_run_resumes_and_pools_with_old_and_new_seeds(monkeypatch, capsys):
    shutil.copytree(FIXTURES / "interrupted", "resumed")
    run_released_script(monkeypatch, "--out", "resumed", "--resume", "--device", "cpu", "--log_every", "1")
    assert "has changed" not in capsys.readouterr().err
    losses, expected = (
        [line["loss"] for line in read_log(run) if "loss" in line] for run in ("resumed", FIXTURES / "seed0")
    )
    assert losses == pytest.approx(expected, rel=1e-3)
    flags = (FIXTURES / "flags.txt").read_text().split()
    run_released_script(monkeypatch, *flags, "--seed", "2", "--out", "new", suffix=b"# a comment\n")
    assert [row["seeds"] for row in compare.main([str(FIXTURES / "seed0"), str(FIXTURES / "seed1")])] == [2]
    assert [row["seeds"] for row in compare.main([str(FIXTURES / "seed1"), "resumed", "new"])] == [3]


def test_format_4_checkpoint_scores_as_before():
    module = scripts.import_script("aq")
    results = module.main(module.Config(eval=FIXTURES / "seed0", device="cpu"))
    expected = json.loads((FIXTURES / "seed0" / "results.json").read_text())
    assert get_accuracies(results) == pytest.approx(get_accuracies(expected), abs=1.7)  # one of 60 images


def test_released_ridge_script_runs_unchanged(monkeypatch):
    Path("old_ridge.py").write_bytes(read_released_file(RELEASE, "studies/ridge.py"))
    flags = "--dataset glyphs --widths 4 4 --steps 2 --val_tasks 2 --test_tasks 2 --attacks fgsm --device cpu"
    flags = flags.split()
    monkeypatch.setattr(sys, "argv", ["old_ridge.py", *flags, "--out", "old"])
    runpy.run_path("old_ridge.py", run_name="__main__")
    ridge = scripts.import_script("ridge")
    ridge.main(common.parse(ridge.Config, [*flags, "--out", "new"]))
    assert torch.equal(load_weights("old/best.pt"), load_weights("new/best.pt"))


@pytest.mark.more_seeds
@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_released_lab_runs_unchanged(monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    monkeypatch.syspath_prepend(Path.cwd())
    sources = [
        (cell["cell_type"], "".join(cell["source"]))
        for cell in json.loads(read_released_file(RELEASE, "docs/tutorial.ipynb"))["cells"]
    ]
    namespace = {}
    for source in [source for kind, source in sources if kind == "code"] + re.findall(
        r"```python\n(.*?)```", sources[-1][1], re.S
    ):
        exec(source, namespace)
    assert namespace["is_right"]() and namespace["by_eps"]["ITS-MAML"][2] > namespace["by_eps"]["MAML"][2] + 20
