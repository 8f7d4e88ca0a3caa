"""Backbones, attacks and the test protocol."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    MetaStep,
    finish_run,
    get_accuracies,
    load_glyphs,
    make_classifier,
    make_config,
    make_run,
    read_log,
    train_and_test,
)
from torch import nn

import common
import data
from data import InputError
from studies._lib import scripts, trained


def generate_adversarial(*args):
    return {name: actual.images for name, actual in common.attack_queries(*args).items()}


@pytest.mark.parametrize(
    ("dataset", "backbone", "features"),
    [
        *[("cifarfs", "conv4", 512), ("miniimagenet", "conv4", 800), ("omniglot", "conv4", 256)],
        *[("omniglot", "conv4_rmaml", 64), ("cifarfs", "conv4_64", 256), ("miniimagenet", "conv4_64", 1600)],
        *[("cifarfs", "resnet12", 512), ("omniglot", "resnet18", 512)],
    ],
)
@pytest.mark.full_network
def test_backbone_has_its_feature_count_and_no_train_mode(dataset, backbone, features):
    c = make_config(dataset=dataset, backbone=backbone, image_size=None)
    model, images = common.build_model(c), torch.rand(3, data.info(dataset).channels, c.image_size, c.image_size)
    assert model(images, features=True).shape == (3, features)
    assert torch.equal(model.train()(images), model.eval()(images))
    assert list(model.buffers()) == []


@pytest.mark.parametrize("seed", range(8))
def test_attacks_stay_in_the_ball_and_leave_no_gradient(seed):
    generator = torch.Generator().manual_seed(seed)
    eps = [0, 255, *(1 + 32 * torch.rand(6, generator=generator)).tolist()][seed]
    step = MetaStep(eps_test=eps, eps_train=eps, seed=seed)
    task = step.task._replace(query=(3 * step.task.query - 0.6).clamp(0, 1))  # many pixels on the box's faces

    def compute_loss(images):
        return F.cross_entropy(step.model(images), task.query_labels)

    with torch.set_grad_enabled(seed % 2 == 0):
        actual = generate_adversarial(step.model, task, step.noise, step.config)
        actual["train"] = common.pgd(compute_loss, task.query, step.noise, eps, 1, 1.25)
    for images in actual.values():
        assert float((images - task.query).abs().max()) == pytest.approx(eps / 255, abs=1e-12)
        assert images.min() >= 0 and images.max() <= 1 and not images.requires_grad
    assert all(p.grad is None for p in step.model.parameters())


def test_attacks_find_the_optimum_of_a_linear_model():
    step = MetaStep(n_way=2, eps_test=4, attack_steps_test=3, step_size_test=None)
    weight = torch.randn(2, 784, dtype=torch.float64, generator=data.generator("linear")) / 50
    task, labels = step.task, step.task.query_labels
    best = (task.query + 4 / 255 * (weight[1 - labels] - weight[labels]).sign().view_as(task.query)).clamp(0, 1)
    for images in generate_adversarial(lambda x: x.flatten(1) @ weight.T, task, step.noise, step.config).values():
        torch.testing.assert_close(images, best)


def test_margins_are_best_wrong_minus_true_logit():
    assert common.margins(torch.tensor([[3.0, 1, 2], [0, -4, 5]]), torch.tensor([0, 1])).tolist() == [-1, 9]


def test_worst_case_is_per_image(short_run):
    run = trained.load(short_run, eps_test=4, n_query=15)
    below = 0
    for task, noise in run.iterate_tasks(6):
        scores = common.score_task(run.predictor, run.config, {}, task, noise)
        predict = run.predictor(*task[:2])
        versions = [task.query, *generate_adversarial(predict, task, noise, run.config).values()]
        misclassified = {
            i
            for x in versions
            for i, prediction in enumerate(predict(x).argmax(1))
            if prediction != task.query_labels[i]
        }
        assert scores["worst"] == pytest.approx(1 - len(misclassified) / 75)
        assert scores.pop("no_gradient") == 0 and scores["worst"] == min(scores.values())
        below += scores["worst"] < scores["clean"]
    assert below


def test_support_statistics_make_images_independent():
    step = MetaStep()
    support, query = step.task.support, step.task.query
    fixed, batch = (common.make_predictor(step.model, step.params, support, bn) for bn in ("support", "batch"))
    torch.testing.assert_close(fixed(query)[:1], fixed(query[:1]))
    torch.testing.assert_close(fixed(support), batch(support))
    assert not torch.allclose(batch(query)[:2], batch(query[:2]))


def test_interval_uses_the_student_quantile():
    assert common.compute_mean_ci95(torch.tensor([0.2, 0.4, 0.6, 0.8])) == pytest.approx(
        (50, 3.182446 * (2000 / 3) ** 0.5 / 2)
    )


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.7062), (1.5, 6.01666), (4, 2.77645), (30, 2.04227), (10**6, 1.95997)]
)
def test_t_quantile_matches_the_table(degrees_of_freedom, expected):
    assert common.compute_t_quantile(degrees_of_freedom) == pytest.approx(expected, rel=1e-5)


def test_nan_accuracy_raises():
    step = MetaStep()
    step.config.inner_lr = 1e300
    scores = step.compute_scores()
    with pytest.raises(data.InputError, match="NaN"):
        common.compute_mean_ci95(scores["clean"].repeat(2))


def test_evaluation_tasks_ignore_the_seed_and_the_method():
    task, noise = common.sample_eval_task(load_glyphs(), 2, 1, make_config("maml", seed=0), CPU)
    repeated, repeated_noise = common.sample_eval_task(load_glyphs(), 2, 1, make_config("troba", seed=1), CPU)
    assert all(map(torch.equal, (*task, noise), (*repeated, repeated_noise)))
    assert torch.equal(task.query, common.sample_eval_task(load_glyphs(), 2, 5, make_config(), CPU)[0].query)
    assert not torch.equal(task.query, common.sample_eval_task(load_glyphs(), 1, 1, make_config(), CPU)[0].query)


def test_accuracy_is_chance_before_adaptation(short_run):
    run = trained.load(short_run, inner_steps_test=0, attacks=())
    scorer = partial(common.score_task, run.predictor, run.config, {})
    mean, ci95 = common.compute_mean_ci95(
        common.evaluate_tasks(scorer, load_glyphs(32), 1, 200, run.config, CPU, common.ExecutionPlan())["clean"]
    )
    assert abs(mean - 20) < 2 * ci95


@pytest.mark.slow
def test_baseline_runs_in_the_troba_protocol_by_flags():
    protocol = {"backbone": "resnet12", "k_train": 5, "k_test": (5,), "eps_train": 8, "attack_steps_train": 7}
    protocol |= {"attacks": ("pgd",), "attack_steps_test": 20, "step_size_test": (0.1,), "eps_test": 8}
    small = {
        "image_size": 16,
        "n_way": 2,
        "n_query": 1,
        "steps": 1,
        "meta_batch": 1,
        "test_tasks": 2,
        "select": "clean",
    }
    results = train_and_test("aq", inner_steps=1, inner_steps_test=1, **protocol, **small)
    assert results["config"]["step_size_train"] * 8 == 2
    assert [(row["attack"], row["k_test"]) for row in results["results"]] == [("clean", 5), ("worst", 5), ("pgd", 5)]


class MaskedGradient(nn.Module):
    """The identity, with a gradient that is zero or NaN."""

    def __init__(self, nan):
        super().__init__()
        self.nan = nan

    def forward(self, images):
        return images + (images - images).sqrt() if self.nan else images.detach() + 0 * images


@pytest.mark.parametrize("nan", [False, True])
def test_masked_gradient_counts_as_misclassified(nan, capsys):
    model = make_classifier(MaskedGradient(nan), nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8))
    results = finish_run(make_run("maml", model, steps=1, eps_test=1, inner_lr=0.1))
    actual = get_accuracies(results)
    assert actual.pop("clean") > 40 and set(actual.values()) == {0}
    assert results["results"][1]["no_gradient"] == 100 and "100% of queries" in capsys.readouterr().out


def test_saturated_softmax_does_not_stall_the_attack():
    step = MetaStep(n_way=2, eps_test=40, dtype=torch.float32, attack_steps_test=3)
    weight = torch.randn(2, 784, generator=data.generator("linear"))
    task = step.task._replace(query_labels=(step.task.query.flatten(1) @ weight.T).argmax(1))
    unscaled, saturated = (
        common.attack_queries(lambda x, scale=scale: scale * x.flatten(1) @ weight.T, task, step.noise, step.config)
        for scale in (0.01, 1e4)
    )
    assert not saturated["pgd"].blind.any() and torch.equal(saturated["cw"].images, unscaled["cw"].images)
    assert ((saturated["pgd"].images.flatten(1) @ weight.T).argmax(1) != task.query_labels).all()


def test_explicit_step_size_is_used():
    step = MetaStep(attacks=("pgd",), attack_steps_test=1, step_size_test=(0.1, 0.3), eps_test=10)
    actual = generate_adversarial(step.model, step.task, torch.full_like(step.noise, 0.5), step.config)
    distances = {name: float(255 * (images - step.task.query).abs().max()) for name, images in actual.items()}
    assert distances == pytest.approx({"pgd": 1, "pgd@0.3": 3})


def test_default_step_size_follows_the_steps_of_an_eval():
    assert train_and_test(out="run", steps=1, attack_steps_test=10)["config"]["step_size_test"] == [0.25]
    assert make_config(eval="run/best.pt", attack_steps_test=4).step_size_test == (0.5,)
    assert make_config(eval="run/best.pt", attack_steps_test=4, step_size_test=0.1).step_size_test == (0.1,)


def test_results_without_attacks_have_no_worst_row():
    assert list(get_accuracies(train_and_test(attacks=(), steps=1))) == ["clean"]


def test_best_checkpoint_maximizes_clean_plus_worst():
    train_and_test(out="run", val_every=1, eps_test=2, attacks=("fgsm",))
    lines = [line for line in read_log("run") if "val_cw" in line]
    assert len(lines) == 4 and all(line["val_worst"] <= min(line["val_cw"], line["val_pgd"]) for line in lines)
    best = max(lines, key=lambda line: line["val_clean"] + line["val_worst"])
    assert common.load_checkpoint("run/best.pt")["step"] == best["step"]


def test_omniglot_query_count_depends_on_each_shot_count():
    one_shot, mixed_shots = (make_config(dataset="omniglot", n_query=None, k_test=shots) for shots in [(1,), (1, 5)])
    assert one_shot.n_query == mixed_shots.n_query == 9 and [mixed_shots.get_test_query_count(k) for k in (1, 5)] == [
        9,
        5,
    ]
    six_shot = make_config(dataset="omniglot", n_query=None, k_train=6)
    assert (six_shot.n_query, six_shot.get_test_query_count(1)) == (5, 9)


def test_custom_attacks_are_part_of_the_worst_case(short_run):
    def swap_support(predict, task, noise, config):
        return task._replace(support=task.support.roll(1, 0))  # each class gets another's example

    run = make_run(eval=short_run / "best.pt", n_way=5, image_size=32, attacks=(), test_tasks=10)
    actual = get_accuracies(run.test(same=lambda predict, task, *_: task.query, swapped=swap_support))
    assert actual["worst"] <= actual["swapped"] < actual["clean"] - 20 and actual["same"] == actual["clean"]


@pytest.mark.parametrize("method", ["its_maml", "troba", "two_optimizers"])
def test_eval_n_way_may_not_exceed_the_head_size(method):
    train_and_test(method, out="run", n_way=4, steps=1, attacks=(), select="clean")
    module = scripts.import_script(method)
    results = module.main(module.Config(eval="run", n_way=2, test_tasks=20))
    assert results["config"]["n_way"] == 2 and results["identity"]["settings"]["n_way"] == 4
    rows = trained.load("run", n_way=2).model.head.weight
    assert torch.equal(rows, trained.load("run").model.head.weight[:2])
    with pytest.raises(InputError, match="a head for 4 classes"):
        module.Config(eval="run", n_way=5)


@pytest.mark.parametrize("method", ["protonet", "class_means", "ridge"])
@pytest.mark.slow
def test_method_without_a_fixed_head_takes_any_n_way(method):
    module = scripts.import_script(method)
    settings = {"widths": (8, 8)} if method == "ridge" else {"backbone": "conv4"}
    module.main(
        module.Config(dataset="glyphs", steps=2, n_way=3, val_tasks=2, test_tasks=2, attacks=(), out="run", **settings)
    )
    assert get_accuracies(module.main(module.Config(eval="run", n_way=10, test_tasks=10)))["clean"] > 25  # chance is 10
