"""The manual's recipes, and the studies on a custom script."""

import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    PROJECT_ROOT,
    MetaStep,
    get_accuracies,
    list_python_blocks,
    make_flags,
    read_log,
    write_glyph_classes,
)
from torch.func import functional_call, grad

import common
import studies
from data import InputError
from studies import attack_checks, cka, classify, compare, intrinsic_dimension, sweep
from studies._lib import scripts


def test_readme_example_equals_its_maml():
    namespace = {"F": F, "functional_call": functional_call, "grad": grad, "partial": partial, "common": common}
    exec(list_python_blocks("README.md")[0], namespace)
    step = MetaStep(inner_steps=5)
    loss = namespace["task_loss"](step.model, step.params, step.task, step.noise)
    assert float(loss) == pytest.approx(float(sum(step.compute_losses().values())), rel=1e-10)


@pytest.mark.slow
@pytest.mark.full_network
def test_extending_recipes_do_what_the_page_says(capsys):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_glyph_classes("photos", range(20), range(18))
    for directory, image_indices in {"examples": range(2), "new": range(2, 5)}.items():
        for name, class_index in {"cat": 0, "dog": 1}.items():
            write_glyph_classes(directory, [class_index], image_indices)
            Path(directory, f"class {class_index}").rename(Path(directory, name))
    Path("new/cat/2.png").rename("new/cat/1.png")
    namespace = {}
    for block in list_python_blocks("docs/extending.md"):
        if "transformers" not in block:  # test_pretrained_encoders.py runs that one
            exec(block, namespace)
    output = capsys.readouterr()

    losses = event_accumulator.EventAccumulator("runs/tensorboard").Reload().Scalars("loss/adversarial")
    assert len(losses) == 50 and sum(loss.value for loss in losses[-10:]) / 10 < 1  # chance is log 5 = 1.6
    assert get_accuracies(namespace["own_loop"])["worst"] > 40  # chance is 20 with no attack
    line = read_log("runs/mine")[1]
    assert line["loss"] == pytest.approx(line["clean"] + line["adversarial"] + line["decay"]) and "metric/gap" in line
    assert namespace["scheduler"].get_last_lr() == [0.003 / 8] and namespace["mine"]["config"]["backbone"] == "custom"
    assert namespace["mine"]["changed_settings"]["w_adv"] == {"initial": 1, "current": 1, "dtype": "float32"}
    assert get_accuracies(namespace["four_way"])["clean"] > 45 and "newly initialized: head" in output.err
    by_seed = [rows[0]["accuracy"] for rows in namespace["runs"]]
    assert len(set(by_seed)) > 1 and f"clean: {sum(by_seed) / 3:.1f}, sd " in output.out
    untrained = studies.load("runs/reptile", script="its_maml", trained=False)
    untrained_results = studies.score(untrained.predictor, "untrained", **namespace["small"])
    assert get_accuracies(namespace["reptile"])["clean"] > get_accuracies(untrained_results)["clean"] + 10
    assert namespace["accuracy"]["clean"] == 100 and namespace["probability"] > 0.5
    assert namespace["metadata"]["class_names"] == ["cat", "dog"] and namespace["logits"].shape == (7, 2)
    assert get_accuracies(namespace["with_speckle"])["speckle"] > get_accuracies(namespace["with_speckle"])["worst"]
    assert get_accuracies(namespace["pixels"])["worst"] > 80
    page = (PROJECT_ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    rows = compare.main(re.search(r"studies.compare (runs/first.*)", page)[1].split())
    assert [row["tasks"] for row in rows] == [5] * 3 and "\\begin{tabular}" in capsys.readouterr().out


def test_score_uses_the_same_tasks_and_attacks_as_a_run(short_run):
    run = studies.load(short_run)
    settings = {name: getattr(run.config, name) for name in ("dataset", "n_query", "test_tasks", "attack_steps_test")}
    expected = json.loads((short_run / "results.json").read_text())["results"]
    assert studies.score(run.predictor, "outside", **settings)["results"] == expected
    with pytest.raises(InputError, match="already holds a run"):
        studies.score(run.predictor, "outside", **settings)


def test_fitted_model_is_a_module_independent_of_the_batch(short_run):
    before = torch.get_rng_state()
    learner = studies.load(short_run, k_test=3)
    assert torch.equal(before, torch.get_rng_state())
    task, _ = next(learner.iterate_tasks(2))
    model = learner.fit(task.support, task.support_labels).train()
    logits = model(task.query)
    torch.testing.assert_close(torch.cat([model(image[None]) for image in task.query]), logits, atol=1e-4, rtol=0)
    expected = common.make_predictor(learner.model, learner.adapt_params(*task[:2]), task.support, "support")(
        task.query
    )
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert (logits.argmax(1) == task.query_labels).float().mean() > 0.5 and next(
        model.parameters()
    ).device.type == "cpu"
    images = task.query.double().requires_grad_()
    model.double()(images).sum().backward()
    assert images.grad.any()
    for images, labels, cause in [
        (255 * task.support, task.support_labels, "floats in"),
        (task.support[:2], [1, 2], "from 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            learner.fit(images, labels)


@pytest.mark.slow
def test_studies_use_a_copied_script_and_its_encoder(monkeypatch):
    pytest.importorskip("matplotlib")
    source = (PROJECT_ROOT / "its_maml.py").read_text(encoding="utf-8")
    encoder = "nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.GELU())"
    source = source.replace("Run(config, adapt)", f"Run(config, adapt, common.Classifier({encoder}, 3, 1, 28))")
    Path("mine.py").write_text(source.replace("alpha=config.inner_lr", "alpha=9 * config.inner_lr"), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["mine.py", *make_flags(out="run", eps_test=2)])
    runpy.run_path("mine.py", run_name="__main__")
    clean = get_accuracies(json.loads(Path("run/results.json").read_text()))["clean"]

    monkeypatch.setattr(attack_checks, "list_settings", lambda _: [attack_checks.AttackSetting("eps", 0, 1, 0.25)])
    assert attack_checks.main(["run", "--tasks", "4"])[0]["run"]["mean"] == pytest.approx(clean)
    assert intrinsic_dimension.main(["run", "--tasks", "2"])[0]["PCA clean"] > 1
    assert 0 < cka.main(["run", "--tasks", "2"])[0]["views, one encoder"]["mean"] < 100
    assert compare.main(["run"])[0]["run"] == "mine"
    (row,) = sweep.main(["eps_test", "2", "--methods", "mine.py", *make_flags()])
    assert (row["method"], row["clean"]["mean"]) == ("mine", clean)

    Path("mine.py").rename("moved.py")
    argv = ["run", write_glyph_classes("examples", range(2), range(3)), "examples/class 1"]
    with pytest.raises(InputError, match="--script"):
        classify.main(argv)
    assert {label for _, label, _ in classify.main([*argv, "--script", "moved.py"])} == {"class 1"}


def test_checkpoint_cannot_import_an_arbitrary_file():
    Path("setup.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="not a method script"):
        scripts.import_script("setup.py")
    assert not Path("ran").exists()
