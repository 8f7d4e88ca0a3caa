"""What the first release wrote keeps opening. Never regenerate the files in format1/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import PROJECT_ROOT, finish_run, get_accuracies, make_classifier, make_config, make_run, train_and_test
from torch import nn

import common
import its_maml

pytestmark = pytest.mark.full_network


def convert_to_format_1(path, **settings):
    saved = torch.load(path, weights_only=True)
    old = {name: value for name, value in saved["config"].items() if name not in ("init", "muon_lr", "n_query_test")}
    old.pop("backbone_flag", None)
    preserved = {name: saved[name] for name in ("method", "step", "train_seconds", "model")}
    torch.save(preserved | {"format": 1, "config": old | {"backbone": "conv4"} | settings}, "old.pt")
    return "old.pt"


@pytest.mark.slow
def test_format_1_checkpoint_scores_as_before_and_resumes():
    shutil.copytree(PROJECT_ROOT / "tests" / "format1", "run")
    written = json.loads(Path("run/results.json").read_text())
    actual = its_maml.main(its_maml.Config(eval="run/best.pt", device="cpu"))
    assert common.format_results_table(written).count("+-") == 5
    assert get_accuracies(actual) == pytest.approx(get_accuracies(written), abs=0.81)  # two of 250 images
    assert its_maml.main(its_maml.Config(out="run", resume=True, steps=41, test_tasks=2))["steps"] == 41
    assert json.loads(Path("run/eval-1.json").read_text()) == written


def test_format_1_keeps_its_28_px_network_and_step_size():
    expected = train_and_test(out="run", backbone="conv4_rmaml", step_size_test=(1.0,))["results"]
    actual = its_maml.main(its_maml.Config(eval=convert_to_format_1("run/best.pt", step_size_test=[0.25]), plain=True))
    assert actual["results"] == expected and actual["config"]["backbone"] == "conv4_rmaml"


def test_format_1_encoder_has_no_running_statistics():
    def make_model(trained):
        encoder = nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4))
        if trained:
            encoder(torch.rand(4, 1, 28, 28))
        return make_classifier(encoder)

    expected = finish_run(make_run(model=make_model(False), out="run"))["results"]
    config = make_config(eval=convert_to_format_1("run/best.pt"), backbone=None)
    assert common.Run(config, its_maml.adapt, make_model(True)).test()["results"] == expected
