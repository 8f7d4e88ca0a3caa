"""The studies' measures against known answers, and each study end to end."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PROJECT_ROOT, MetaStep, load_glyphs, make_flags, run_python, train_and_test, write_glyph_classes
from PIL import Image

import common
import data
from data import InputError
from studies import (
    attack_checks,
    autoattack,
    cka,
    classify,
    corruptions,
    episode,
    finetune,
    intrinsic_dimension,
    loss_surface,
    plot,
    protonet,
    sweep,
    threats,
    tradeoff,
    validate,
)
from studies._lib import report, trained


def randn(*shape):
    return torch.randn(shape, generator=data.generator(shape), dtype=torch.float64)


@pytest.mark.parametrize("dimension", [2, 5, 8])
def test_dimension_estimators_recover_a_known_dimension(dimension):
    flat = randn(3000, dimension) @ torch.linalg.qr(randn(40, dimension)).Q.T + 7
    assert intrinsic_dimension.estimate_pca_dimension(flat) == dimension
    assert intrinsic_dimension.estimate_twonn_dimension(flat.repeat(2, 1)) == pytest.approx(dimension, rel=0.1)


def test_twonn_handles_curvature_and_pca_counts_variance():
    sphere = F.normalize(randn(3000, 3), dim=1)
    assert intrinsic_dimension.estimate_twonn_dimension(sphere) == pytest.approx(2, rel=0.1)
    assert intrinsic_dimension.estimate_pca_dimension(sphere) == 3
    assert intrinsic_dimension.estimate_pca_dimension(randn(5000, 4) * torch.tensor([70, 25, 3, 2]).sqrt()) == 2


def test_cka_is_invariant_to_rotation_and_scale():
    x, y = randn(500, 6), randn(500, 7)
    assert cka.compute_cka(x, 3 * x @ torch.linalg.qr(randn(6, 6)).Q + 5) == pytest.approx(1)
    assert cka.compute_cka(x, y) == pytest.approx(cka.compute_cka(y, x)) and cka.compute_cka(x, y) < 0.05
    assert cka.compute_cka(x, x * torch.tensor([30, 1, 1, 1, 1, 1])) < 0.6  # but not to any linear map
    assert cka.compute_cka(x[:, :1], y[:, :1]) == pytest.approx(np.corrcoef(x[:, 0], y[:, 0])[0, 1] ** 2)


@pytest.mark.parametrize("name", ["pgd", "cw"])
def test_attacks_are_no_weaker_than_foolbox(name, short_run):
    foolbox, eagerpy = pytest.importorskip("foolbox"), pytest.importorskip("eagerpy")

    class FoolboxPgd(foolbox.attacks.LinfPGD):
        def get_random_start(self, images, epsilon):  # the same for both attacks
            return images + epsilon * (2 * eagerpy.astensor(noise) - 1)

        def get_loss_fn(self, model, labels):
            if name == "pgd":
                return super().get_loss_fn(model, labels)
            rows, best_other = range(len(labels)), foolbox.attacks.carlini_wagner.best_other_classes
            return lambda x: ((z := model(x))[rows, best_other(z, labels)] - z[rows, labels]).sum()

    run = trained.load(short_run, bn="support", eps_test=0.5, attack_steps_test=10, attacks=(name,), n_query=15)
    clean = robust_count = foolbox_count = 0
    for task, noise in run.iterate_tasks(4):
        predict, labels = run.predictor(*task[:2]), task.query_labels
        model = foolbox.PyTorchModel(autoattack.PredictorModule(predict).eval(), bounds=(0, 1), device="cpu")
        foolbox_count += int(
            (~FoolboxPgd(rel_stepsize=0.25, steps=10)(model, task.query, labels, epsilons=0.5 / 255)[2]).sum()
        )
        robust_count += int(
            (predict(common.attack_queries(predict, task, noise, run.config)[name].images).argmax(1) == labels).sum()
        )
        clean += int((predict(task.query).argmax(1) == labels).sum())
    assert 20 < robust_count <= foolbox_count + 1 < clean - 20  # rounding may turn one of the 300 images


def test_autoattack_handles_five_classes_and_keeps_rng_state(monkeypatch):
    square = pytest.importorskip("pyautoattack.square").SquareAttack
    perturb = square.perturb
    monkeypatch.setattr(
        square, "perturb", lambda self, *args: (setattr(self, "n_queries", 20), perturb(self, *args))[1]
    )
    weight, images = randn(5, 48).float(), (0.5 + 0.1 * randn(40, 3, 4, 4)).float().clamp(0.1, 0.9)

    def predict(x):
        return (x.flatten(1) - 0.5) @ weight.T

    labels, before = predict(images).argmax(1), torch.get_rng_state()
    adversarial = autoattack.run_autoattack(predict, images, labels, 2)
    gaps = weight[labels, None] - weight  # a linear model's robustness is known exactly
    robust = ((gaps * (images.flatten(1) - 0.5)[:, None]).sum(2) >= 2 / 255 * gaps.abs().sum(2)).all(1)
    assert torch.equal(predict(adversarial).argmax(1) == labels, robust) and 0 < robust.sum() < 40
    assert torch.equal(before, torch.get_rng_state())


def test_autoattack_study_uses_fixed_statistics(short_run, monkeypatch):
    pytest.importorskip("pyautoattack")

    def check_independent(predict, images, *_, **__):
        torch.testing.assert_close(predict(images[:1]), predict(images)[:1], atol=1e-4, rtol=0)
        return images

    monkeypatch.setattr(autoattack, "run_autoattack", check_independent)
    (row,) = autoattack.main([str(short_run), "--tasks", "3"])
    assert row["autoattack"] == row["clean"] and row["worst - autoattack"]["mean"] < 0


def test_protonet_scores_by_distance_to_class_means():
    step = MetaStep("protonet", k_train=3, temperature=50.0)
    support, labels, query, _ = step.task
    adapted = protonet.adapt(step.model, step.params, support, labels, 0, step.config)
    means = step.model(support, features=True).view(3, 3, -1).mean(1)
    expected = (-(torch.cdist(step.model(query, features=True), means) ** 2) / 50).softmax(1)
    torch.testing.assert_close(torch.func.functional_call(step.model, adapted, query).softmax(1), expected)
    assert set(MetaStep("protonet", w_adv=0).compute_losses()) == {"clean"}


@pytest.mark.parametrize("backbone", ["conv4", "resnet18"])
def test_protonet_default_temperature_avoids_saturation(backbone):
    step = MetaStep("protonet", dtype=torch.float32, backbone=backbone, image_size=32, n_way=5)
    adapted = protonet.adapt(step.model, step.params, *step.task[:2], 0, step.config)
    assert torch.func.functional_call(step.model, adapted, step.task.query).softmax(1).max() < 0.99


def test_intrinsic_dimension_counts_each_image_once(short_run):
    run = trained.load(short_run, n_way=5, n_query=29, attacks=())
    tasks = torch.cat([task.query for task, _ in run.iterate_tasks(12, "train")])
    assert len(intrinsic_dimension.collect_features(run, 12)["clean"]) == len(tasks.unique(dim=0)) < len(tasks)
    (row,) = intrinsic_dimension.main([str(short_run), "--tasks", "4", "--out", "id"])
    assert 1 < row["PCA clean"] < 60 and json.loads(Path("id.json").read_text())["rows"] == [row]


def test_sweep_trains_once_and_plots():
    pytest.importorskip("matplotlib")
    argv = ["k_train", "1", "2", "--methods", "rmaml", "--out", "sweep", *make_flags(steps=2)]
    rows = sweep.main(argv)
    written = Path("sweep/rmaml-k_train2/results.json").stat().st_mtime_ns
    assert sweep.main(argv) == rows and Path("sweep/rmaml-k_train2/results.json").stat().st_mtime_ns == written
    assert [row["k_train"] for row in rows] == ["1", "2"] and Path("sweep.png").exists()
    sweep.main([*argv, "--steps", "3"])
    assert json.loads(Path("sweep/rmaml-k_train2/results.json").read_text())["steps"] == 3


@pytest.mark.slow
def test_attack_checks_reach_zero_when_unbounded(short_run):
    pytest.importorskip("matplotlib")
    rows = attack_checks.main([str(short_run), "--tasks", "2", "--eps_test", "2"])
    by_eps = [row["short"]["mean"] for row in rows if row["check"] == "eps"]
    assert by_eps == sorted(by_eps, reverse=True) and by_eps[0] > by_eps[-1]
    assert rows[-2]["short"]["mean"] <= by_eps[3] and rows[-1]["short"]["mean"] == 0


def test_cka_study_at_eps_0_gives_full_similarity(short_run):
    pytest.importorskip("matplotlib")
    (row,) = cka.main([str(short_run), "--tasks", "2", "--eps_test", "0"])
    assert (
        row["clean and instance-wise attack"]["mean"] == pytest.approx(100) and row["views, two encoders"]["mean"] < 99
    )


def test_loss_surface_is_centered_and_rises_along_the_gradient(short_run):
    pytest.importorskip("matplotlib")
    run = trained.load(short_run, bn="support")
    task, _ = next(run.iterate_tasks(2))
    predict = run.predictor(*task[:2])
    surface = loss_surface.compute_surface(predict, task.query[0], task.query_labels[0], 1, 0)
    torch.testing.assert_close(surface[10, 10], F.cross_entropy(predict(task.query[:1]), task.query_labels[:1]))
    assert surface[9, 10] < surface[10, 10] < surface[11, 10]
    rows = loss_surface.main([str(short_run), str(short_run), "--tasks", "2"])
    assert rows[0]["rise in loss within eps"]["mean"] > 0 and Path("runs/loss_surface.png").exists()


@pytest.mark.parametrize("name", [name for name in corruptions.ALL if name != "glass_blur"])  # that one compiles
def test_corruptions_are_seeded_and_keep_the_format(name):
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    image = data.to_float(load_glyphs(32, 3).images[0])
    actual = corruptions.corrupt(image, name, 3, 7)
    assert torch.equal(actual, corruptions.corrupt(image, name, 3, 7)) and not torch.equal(actual, image)
    assert actual.shape == image.shape and actual.min() >= 0 and actual.max() <= 1


def test_corruptions_train_and_its_test_run():
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    train_and_test("corruptions_train", image_size=32, steps=2, out="run")
    first = json.loads(Path("run/log.jsonl").read_text().splitlines()[0])
    assert first["corrupted"] != first["clean"]
    assert list(corruptions.main(["run", "--tasks", "2"])[0])[2:] == ["clean", *corruptions.PAPER]
    with pytest.raises(InputError, match="at least 32 px"):
        train_and_test("corruptions_train")


@pytest.mark.slow
def test_finetune_starts_from_the_encoder_learns_and_resumes(short_run, tmp_path, monkeypatch):
    pytest.importorskip("pyautoattack")
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    monkeypatch.setattr(autoattack, "run_autoattack", lambda _, images, *__: images)
    write_glyph_classes(tmp_path / "single" / "train", range(4), range(8))
    write_glyph_classes(tmp_path / "single" / "test", range(4), range(8, 20))
    run = trained.load(short_run)
    start = finetune.build_model(run.model.encoder, run.config, 4).state_dict()
    assert all(torch.equal(start[name], p) for name, p in run.params.items() if name.startswith("encoder"))

    argv = [str(short_run), "--dataset", "single", "--epochs", "40", "--lr", "0.01", "--eps", "1"]
    (row,) = finetune.main([*argv, "--out", "a"])
    assert row["clean"]["mean"] >= row["PGD-20, eps/4"]["mean"] > 45  # chance is 25 ± 6
    write = common.write_file
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common, "write_file", lambda *args: sys.exit(write(*args)))
        finetune.main([*argv, "--out", "b"])
    assert finetune.main([*argv, "--out", "b"]) == [row]
    with pytest.raises(InputError, match="other settings"):
        finetune.main([*argv, "--scratch", "--out", "a"])
    assert corruptions.main(["a", "--corruptions", "fog"])[0]["clean"] == pytest.approx(row["clean"])


def test_finetune_excludes_test_images_that_the_run_trained_on(tmp_path):
    write_glyph_classes(tmp_path / "single" / "train", range(4), range(8))
    write_glyph_classes(tmp_path / "single" / "test", range(4), range(8, 20))
    shutil.copytree("single/test", "few/train", ignore=shutil.ignore_patterns("class 3"))
    for split in ("val", "test"):
        shutil.copytree(write_glyph_classes(tmp_path / split, range(4, 10), range(6)), f"few/{split}")
    for split, excluded in [("val", (4, 5, 6)), ("test", (7, 8, 9))]:
        for number in excluded:
            shutil.rmtree(f"few/{split}/class {number}")
    train_and_test(dataset="few", out="run", n_query=1, steps=1, attacks=())
    run = trained.load("run")
    _, labels, classes = finetune.load_sample("single", "test", run.config, None, run.checkpoint["seen"])
    assert labels.tolist() == [3] * 12 and classes == 4


@pytest.mark.slow
def test_studies_use_or_reject_a_run_without_a_task_head(tmp_path):
    train_and_test("class_means", out="run", n_way=5, image_size=32, width=2, batch=30, steps=20, attacks=())
    support = write_glyph_classes(tmp_path / "support", range(3), range(4))
    actual = classify.main(["run", support, write_glyph_classes(tmp_path / "new", range(3), range(4, 12))])
    assert sum(file.parent.name == label for file, label, _ in actual) >= 18 and len(actual) == 24
    with pytest.raises(InputError, match="run was trained by class_means, which adapts no common.Classifier"):
        cka.main(["run"])


def test_classify_labels_each_image_independently(short_run, tmp_path, capsys):
    support, queries = (
        write_glyph_classes(tmp_path / "support", range(3), range(4)),
        write_glyph_classes(tmp_path / "new", range(3), range(4, 12)),
    )
    (tmp_path / "support" / "class 1" / "0.png").unlink()
    actual = classify.main([str(short_run), support, queries])
    assert sum(file.parent.name == label for file, label, _ in actual) >= 18 and len(actual) == 24
    assert classify.main([str(short_run), support, str(actual[5][0])]) == [
        (*actual[5][:2], pytest.approx(actual[5][2], abs=1e-5))
    ]
    assert capsys.readouterr().out.splitlines()[-1] == f"{actual[5][0]}\t{actual[5][1]}\t{actual[5][2]:.3f}"
    with pytest.raises(InputError, match="6 classes, and this model takes 2 to 5"):
        classify.main([str(short_run), write_glyph_classes(tmp_path / "six", range(6), [0]), queries])
    with pytest.raises(InputError, match="missing.png"):
        classify.main([str(short_run), support, "missing.png"])


def test_plot_draws_the_log_and_the_predictions(short_run):
    pytest.importorskip("matplotlib")
    plot.main([str(short_run), "--out", "p"])
    assert all(np.asarray(Image.open(file)).std() > 10 for file in ("p.png", "p-episode-1.png"))
    assert list(plot.draw_curves({"run": [plot.read_log(short_run)]}).axes[0].lines[0].get_xdata()) == [20, 40, 60]


def test_l2_attack_finds_the_optimum_of_a_linear_model():
    step, weight = MetaStep(n_way=2), randn(2, 784)
    task = step.task._replace(query=step.task.query / 2 + 0.3)
    actual = threats.attack_l2(0.5, lambda x: x.flatten(1) @ weight.T, task, step.noise, step.config).images
    direction = F.normalize(weight[1 - task.query_labels] - weight[task.query_labels]).view_as(actual)
    torch.testing.assert_close(actual, task.query + 0.5 * direction)
    assert threats.attack_l2(0.5, lambda x: x.round().flatten(1) @ weight.T, task, step.noise, step.config).blind.all()


def test_support_attack_stays_in_its_ball_and_lowers_accuracy(short_run):
    run = trained.load(short_run, eps_test=8)
    task, noise = next(run.iterate_tasks(2))
    actual = threats.attack_support(run, None, task, noise, run.config)
    assert torch.equal(actual.query, task.query) and (actual.support - task.support).abs().max() == pytest.approx(
        8 / 255, abs=1e-6
    )
    (row,) = threats.main([str(short_run), "--tasks", "4", "--eps_test", "8"])
    assert (
        row["worst"]["mean"] <= min(row["l2"]["mean"], row["support"]["mean"]) and row["clean - support"]["mean"] > 15
    )


def test_tradeoff_shows_the_paper_and_rejects_another_protocol():
    run = PROJECT_ROOT / "results" / "cifarfs-its_maml-k2"
    results = json.loads((run / "results.json").read_text())
    measured, *papers = tradeoff.main([str(run)])
    assert len(papers) == 6 and {"source": "paper", "model": "ITS-MAML, K=2", "clean": 42.55, "pgd": 26.96} in papers
    published = {row["attack"]: row["accuracy"] for row in results["results"] if row["k_test"] == 1}
    assert [measured[name]["mean"] for name in ("clean", "pgd")] == pytest.approx(
        [published["clean"], published["pgd"]]
    )
    assert Path("runs/tradeoff.png").stat().st_size
    results["config"]["eps_test"] = 2
    Path(shutil.copytree(run, "weaker"), "results.json").write_text(json.dumps(results))
    for other, cause in [
        ("weaker", "different --eps_test"),
        (PROJECT_ROOT / "tests/format1-omniglot", "no test in common"),
    ]:
        with pytest.raises(InputError, match=cause):
            tradeoff.main([str(run), str(other)])


@pytest.mark.full_network
@pytest.mark.slow
def test_validate_uses_one_protocol_and_no_test_classes(monkeypatch):
    shared = {"attacks": ("pgd", "cw"), "select": "robust", "val_tasks": 3, "steps": 3, "val_every": 3}
    train_and_test("maml", **shared, out="a", eps_test=1)
    train_and_test("aq", **shared, out="b", eps_test=1)
    train_and_test("aq", **shared | {"attacks": ()}, out="b_again", eps_test=30, k_test=(2,), bn="support")
    load, splits = data.load, set()
    monkeypatch.setattr(data, "load", lambda *args: (splits.add(args[1]), load(*args))[1])
    a, b, repeated = validate.main(["a", "b", "b_again", "--tasks", "3"])
    assert splits == {"val"} and repeated == b | {"run": "b_again"} and "Δ 1-shot clean" not in a
    for name in ("clean", "worst"):
        accuracies = [row[f"1-shot {name}"]["mean"] for row in (a, b)]
        assert accuracies == pytest.approx([plot.read_log(Path(run))[-1][f"val_{name}"] for run in "ab"])
        assert b[f"Δ 1-shot {name}"]["mean"] == pytest.approx(accuracies[1] - accuracies[0])
    (row,) = validate.main(["a", "--tasks", "2", "--k_test", "2", "3", "--attacks", "--n_query_test", "1"])
    assert list(row) == ["run", "tasks", "2-shot clean", "3-shot clean"]
    first, same, other = validate.main(["a", "a --inner_steps_test 2", "a --inner_steps_test 0", "--tasks", "3"])
    assert same["Δ 1-shot clean"] == {"mean": 0, "ci95": 0} and other["Δ 1-shot clean"]["mean"] < -10
    train_and_test("maml", out="two", n_way=2)
    with pytest.raises(InputError, match="two and a differ in --n_way"):
        validate.main(["a", "two"])


def test_missing_package_is_named(short_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(InputError, match="pip install imagecorruptions-imaug"):
        corruptions.main([str(short_run)])


def test_tradeoff_pools_seeds_and_colors_by_method(monkeypatch):
    figures, save = [], report.save_figure
    monkeypatch.setattr(report, "save_figure", lambda figure, path: (figures.append(figure), save(figure, path)))
    names = ["seeds/k1-seed1", "seeds/k1-seed2", "seeds/k2-seed1", "seeds/k2-seed2", "../cifarfs-its_maml-k2"]
    rows = tradeoff.main([*(str(PROJECT_ROOT / "results/cifarfs" / name) for name in names), "--out", "figure.pdf"])
    assert [row.get("seeds") for row in rows[:4]] == [2, 2, 1, None]
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF") and Path("figure.json").exists()
    (axis,), (legend,) = figures[0].axes, figures[0].legends
    rmaml, short, full = ((line.get_color(), line.get_marker()) for line in legend.legend_handles[:3])
    assert rmaml[0] != short[0] == full[0] and short[1] != full[1] and not axis.texts
    (dotted_line,) = [line.get_xydata().tolist() for line in axis.lines if line.get_linestyle() == ":"]
    assert dotted_line == [[42.55, 26.96], [rows[2]["clean"]["mean"], rows[2]["pgd"]["mean"]]]
    figures[0].canvas.draw()
    assert not legend.get_window_extent().overlaps(axis.get_window_extent())


def test_plot_takes_a_pretrained_name_and_writes_a_pdf(monkeypatch):
    monkeypatch.setattr(data, "_download_dataset", lambda *_: False)
    plot.main(["its_maml", "--out", "figure.pdf"])
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match="neither a run directory nor one of maml"):
        plot.main(["its-maml"])


def test_classify_verdicts_are_independent_of_the_batch(short_run):
    def get_verdicts(eps, images="new"):
        return [line[3] for line in classify.main([str(short_run), examples, images, "--eps", eps])]

    examples = write_glyph_classes("examples", range(3), range(3))
    write_glyph_classes("new", range(3), range(3, 9))
    assert get_verdicts("0") == ["survives"] * 18 and get_verdicts("64") == ["fooled"] * 18
    partial_verdicts = get_verdicts("1")
    assert (
        set(partial_verdicts) == {"survives", "fooled"} and get_verdicts("1", "new/class 1") == partial_verdicts[6:12]
    )


def test_episode_names_the_classes_and_finds_a_disagreement(short_run):
    run = trained.load(short_run)
    task, _ = next(run.iterate_tasks(2))
    split = data.load("glyphs", "test", 32)
    for name, image in zip(episode.find_class_names(run, task), task.support, strict=True):
        first = 30 * int(name.split()[-1])
        assert any(torch.equal(image, candidate) for candidate in data.to_float(split.images[first : first + 30]))
    train_and_test(out="other", n_way=5, image_size=32)
    rows = episode.main([str(short_run), "other", "--eps_test", "1"])
    assert (
        sorted(row["clean"] == row["attacked"] for row in rows) == [False, True] and Path("runs/episode.png").exists()
    )
    with pytest.raises(InputError, match="disagree on no adversarial query"):
        episode.main([str(short_run), "--tasks", "2"])


@pytest.mark.slow
def test_figures_ignore_an_inherited_matplotlib_backend(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    monkeypatch.setenv("MPLBACKEND", "module://not_installed")
    process = run_python("-m", "studies.tradeoff", "maml", "--out", "figure.png")
    assert process.returncode == 0 and Path("figure.png").exists(), process.stderr
