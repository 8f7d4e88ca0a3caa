"""What release 0.2.0 wrote keeps opening, and its scripts keep running. Never regenerate format2/."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import PROJECT_ROOT, get_accuracies, make_flags, read_released_file, train_step
from PIL import Image

import common
import its_maml
from data import InputError
from studies import compare
from studies._lib import scripts

FIXTURES = PROJECT_ROOT / "tests" / "format2"


@pytest.fixture
def photos():
    """The images that format2/ was trained on."""
    for c in range(15):
        (directory := Path.home() / "photos" / str(c)).mkdir(parents=True)
        for i in range(6):
            pixels = np.arange(3072).reshape(32, 32, 3) ** 2 * (c + 1) // 97 + 7 * i * np.arange(32)[:, None]
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{i}.png")
    return directory.parent


@pytest.mark.full_network
@pytest.mark.slow
def test_format_2_run_resumes_with_its_head_and_schedule(photos):
    directory = shutil.copytree(FIXTURES / "halfway", "runs/its_maml-photos-k2-seed0")
    config = its_maml.Config(dataset=photos, out=directory, resume=True, device="cpu")
    run, expected = common.Run(config, its_maml.adapt), json.loads((FIXTURES / "rest.json").read_text())
    for step, record in zip(run.steps(), expected, strict=True):
        assert [group["lr"] for group in run.optimizer.param_groups] == pytest.approx(record["rates"], rel=1e-12)
        loss = float(sum(train_step(run).values()))
        assert step > 23 or loss == pytest.approx(record["loss"], rel=0.02)  # later, rounding has grown
    results = run.test()
    assert (results["config"]["out"], results["config"]["head"], results["steps"]) == (directory, "random", 40)
    assert its_maml.Config(dataset=photos, optimizer="muon", resume=True).out != directory


@pytest.mark.full_network
def test_format_2_checkpoint_keeps_scores_and_training_hashes(photos):
    written = json.loads((FIXTURES / "finished" / "results.json").read_text())
    actual = its_maml.main(its_maml.Config(eval=FIXTURES / "finished", device="cpu"))
    assert get_accuracies(actual) == pytest.approx(get_accuracies(written), abs=1.7)  # one of 60 images
    assert compare.main([str(FIXTURES / "finished")])[0]["worst"]["mean"] == pytest.approx(
        get_accuracies(written)["worst"]
    )
    with pytest.raises(InputError, match="is not new"):
        its_maml.main(its_maml.Config(eval=FIXTURES / "finished", test_dataset=shutil.copytree(photos, "all")))


@pytest.mark.parametrize("commit", ["4622769", "0d031c3", "41d3fb2"])
@pytest.mark.parametrize("method", scripts.METHODS)
def test_scripts_of_earlier_releases_run_unchanged(method, commit, monkeypatch):
    Path("old.py").write_bytes(read_released_file(commit, f"{method}.py"))
    monkeypatch.setattr(sys, "argv", ["old.py", *make_flags(out="run", steps=1, optimizer="muon", plain=False)])
    runpy.run_path("old.py", run_name="__main__")
    config = common.load_checkpoint("run")["config"]
    assert (config["meta_lr"], config["schedule"], config["head"]) == (0.003, "linear", "random")
