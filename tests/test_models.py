"""The pretrained models load by name, wherever a path is accepted."""

import shutil

import pytest
import torch
from helpers import get_cli_error, make_run, write_glyph_classes

import common
import studies
from studies import classify, compare

pytestmark = pytest.mark.full_network


@pytest.mark.parametrize("name", common.list_pretrained_models())
def test_pretrained_model_classifies_far_above_chance(name):
    support, new = (
        write_glyph_classes("support", range(3), range(5)),
        write_glyph_classes("new", range(3), range(5, 15)),
    )
    actual = classify.main([name, support, new])
    assert sum(file.parent.name == label for file, label, _ in actual) >= 18  # of 30; chance is 10
    assert common.load_checkpoint(name)["seen"]


def test_pretrained_name_works_with_init_and_compare():
    write_glyph_classes("photos", range(9), range(6))
    run = make_run(dataset="photos", image_size=32, init="aq")
    assert torch.equal(run.model.encoder[0].weight, studies.load("aq").model.encoder[0].weight)
    assert [row["run"] for row in compare.main(["rmaml", "its_maml"])][:2] == ["R-MAML", "ITS-MAML"]


def test_existing_path_takes_precedence_over_a_model_name(short_run):
    shutil.copytree(short_run, "ridge")
    assert studies.load("ridge").config.dataset == "glyphs"
    assert "nothing is not a file: give a checkpoint, a run directory, or one of maml, adml," in get_cli_error(
        "--eval", "nothing"
    )
