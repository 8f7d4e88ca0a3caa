"""`fit` returns a plain module, which predicts, evaluates and exports without the support images."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, load_glyphs, make_classifier, run_python, write_glyph_classes
from PIL import Image
from torch import nn

import common
import studies
from data import InputError
from studies import classify
from studies._lib import fitted

pytestmark = pytest.mark.full_network


def sample_images(count, learner):
    return learner.read([Image.fromarray(image[..., 0].numpy()) for image in load_glyphs(32).images[::7][:count]])


@pytest.mark.parametrize("name", ["its_maml", "troba", "ridge"])
def test_fitted_model_is_plain_and_has_the_predictors_logits(name):
    learner = studies.load(name, bn="support")
    images = sample_images(13, learner)
    labels = torch.arange(5).repeat_interleave(2)
    model = learner.fit(images[:10], labels).train()
    expected = learner.predictor(images[:10], labels)(images[10:])
    batch_sizes = []
    convolution = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][-1]
    convolution.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))
    torch.testing.assert_close(model(images[10:]), expected, atol=1e-4, rtol=1e-4)
    assert batch_sizes == [3] and not model.affines and not model.training
    assert not [key for key, tensor in model.state_dict().items() if tensor.shape[-3:] == images.shape[1:]]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(torch.cat(list(pool.map(model, images[10:, None]))), expected, atol=1e-4, rtol=1e-4)


class ReusedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.norm(x).exp())


@pytest.mark.parametrize("layer", [ReusedNorm(), Lambda(lambda x: F.batch_norm(x, None, None, None, None, True))])
def test_statistics_that_no_layer_can_hold_are_fixed_too(layer):
    model = make_classifier(nn.Conv2d(1, 4, 7, 7), layer)
    support, queries = torch.rand(2, 6, 1, 28, 28)
    expected = common.make_predictor(model, {}, support, "support")(queries)
    torch.testing.assert_close(fitted.FittedClassifier(model, {}, support, list("abc"))(queries[:1]), expected[:1])


def test_fit_takes_a_directory_paths_pil_images_and_names(short_run):
    learner = studies.load(short_run)
    files = sorted(Path(write_glyph_classes("examples", range(3), range(3))).glob("*/*.png"))
    names = [file.parent.name for file in files]
    models = [
        learner.fit("examples"),
        learner.fit(list(map(str, files)), names),
        learner.fit([Image.open(file) for file in files], torch.arange(9) // 3, sorted(set(names))),
    ]
    predictions = [model.predict(write_glyph_classes("new", range(3), range(3, 9))) for model in models]
    assert predictions[0] == predictions[1] == predictions[2]
    assert sum(name == f"class {index // 6}" for index, (name, _) in enumerate(predictions[0])) >= 14  # chance is 6
    assert models[0].predict("new/class 0/3.png") == [(predictions[0][0][0], pytest.approx(predictions[0][0][1]))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing does not exist"),
        (["examples/class 0"], "has no class directories"),
        ([["examples/class 0/0.png"]], "labels are needed"),
        (["examples", [0, 1, 1]], "2 images and 3 labels"),
        (["examples", ["a", 1]], "all class names or all integers"),
        (["examples", ["a", "c"], ["a", "b"]], "'c' is not one of a, b"),
        (["examples", ["a", "a"]], "2 or more classes"),
    ],
)
def test_fit_error_names_the_cause(arguments, cause, short_run):
    write_glyph_classes("examples", range(2), [0])
    with pytest.raises(InputError, match=cause):
        studies.load(short_run).fit(*arguments)


def test_wrong_prediction_is_never_robustly_correct(short_run, capsys):
    write_glyph_classes("examples", range(3), range(3))
    write_glyph_classes("new", range(3), range(3, 9))
    Path("new/class 2").rename("new/class 1/mislabeled")
    lines = classify.main([str(short_run), "examples", "new", "--eps", "1"])
    correct = [line for line in lines if line[1] == line[0].parts[1]]
    robust_count = sum(line[3] == "survives" for line in correct)
    assert 0 < robust_count < sum(line[3] == "survives" for line in lines)
    expected = {"images": 18, "clean": 100 * len(correct) / 18, "robust": 100 * robust_count / 18}
    assert "| all classes | 18 | {clean:.1f} | {robust:.1f} |".format(**expected) in capsys.readouterr().err
    summary = studies.load(short_run).fit("examples").evaluate("new", eps=1)
    assert {name: row["images"] for name, row in summary.pop("classes").items()} == {"class 0": 6, "class 1": 12}
    assert summary == pytest.approx(expected)


def test_classify_reports_no_accuracy_for_unlabeled_images(short_run, capsys):
    write_glyph_classes("examples", range(2), range(2))
    write_glyph_classes("new", [5], range(2))
    classify.main([str(short_run), "examples", "new", "--eps", "1"])
    assert "This is not an accuracy" in capsys.readouterr().err
    for argv in (["missing", "new"], ["examples", "missing"]):
        with pytest.raises(InputError, match="^missing does not exist"):
            classify.main([str(short_run), *argv])


LOAD_EXPORTED_SCRIPT = """
import importlib.util, json, sys, torch
sys.modules.update(dict.fromkeys(["common", "data", "studies"]))  # so that importing them raises
for name in sys.argv[1:]:
    extra_files = {"metadata.json": ""}
    model = torch.export.load(f"{name}.pt2", extra_files=extra_files).module()
    images = torch.load(f"{name}.pt")
    logits = torch.cat([model(images[:1]), model(images[1:])])
    print(json.dumps(json.loads(extra_files["metadata.json"]) | {"logits": logits.tolist()}))
"""


@pytest.mark.slow
def test_exported_model_runs_without_the_project():
    write_glyph_classes("examples", range(3), range(3))
    expected_logits = {}
    for name in ("its_maml", "ridge"):
        classify.main([name, "examples", "--export", f"{name}.pt2"])
        learner = studies.load(name)
        torch.save(sample_images(6, learner), f"{name}.pt")
        expected_logits[name] = learner.fit("examples")(sample_images(6, learner))
    process = run_python("-c", LOAD_EXPORTED_SCRIPT, *expected_logits)
    assert process.returncode == 0, process.stderr
    for line, expected in zip(process.stdout.splitlines(), expected_logits.values(), strict=True):
        output = json.loads(line)
        torch.testing.assert_close(torch.tensor(output.pop("logits")), expected, atol=1e-4, rtol=1e-4)
        assert output == {"class_names": ["class 0", "class 1", "class 2"], "input_shape": [3, 32, 32]}
