"""The ridge baseline: its solve, its objective and its use."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, get_accuracies, load_glyphs, load_weights, train_and_test, write_glyph_classes

import common
import studies
from data import InputError
from studies import classify, ridge
from studies._lib import report

SMALL_SETTINGS = {
    "dataset": "glyphs",
    "widths": (8, 16, 16),
    "n_way_train": 6,
    "n_query": 2,
    "n_query_test": 5,
    "device": "cpu",
}
SMALL_SETTINGS |= {"val_tasks": 2, "test_tasks": 20, "attacks": (), "select": "clean", "augment": False, "eps_train": 4}


@pytest.mark.parametrize(("images", "features"), [(6, 20), (15, 4)])
def test_head_is_the_least_squares_solution(images, features):
    z, labels = torch.randn(images, features, generator=torch.manual_seed(0)).double() + 1, torch.arange(images) % 3
    logs = torch.tensor([0.3, 7.0], dtype=torch.float64).log()
    head = ridge.solve_head({"log_penalty": logs[0], "log_scale": logs[1]}, z, labels, 3)
    # Ridge regression is least squares with a further row for each weight.
    rows = torch.cat([z - z.mean(0), 0.3**0.5 * torch.eye(features).double()])
    expected = torch.linalg.lstsq(rows, torch.cat([F.one_hot(labels), torch.zeros(features, 3)]).double()).solution
    torch.testing.assert_close(head["weights"], 7 * expected / expected.norm(dim=0))
    torch.testing.assert_close(head["center"], z.mean(0))


def make_task(**settings):
    torch.manual_seed(0)
    config = ridge.Config(**SMALL_SETTINGS | settings | {"widths": (4, 4)})
    model = ridge.build_model(config).double()
    learner = common.Learner(config, model, load_glyphs(32), CPU)
    task = common.pick(learner.sample_tasks(n_way=4), 0)
    task = task._replace(support=task.support.double(), query=task.query.double())
    return config, model, task, [torch.rand_like(task.query), torch.rand(12, 3), torch.rand(8, 3)]


@pytest.mark.parametrize("beta", [0, 3])
def test_objective_and_gradient_match_the_equation(beta, monkeypatch):
    config, model, task, noise = make_task(beta=beta, mirror=True)  # which training ignores
    adversarial, params = (task.query + 0.1 * noise[0]).clamp(0, 1), common.trainable(model)
    monkeypatch.setattr(common, "pgd", lambda *_: adversarial)

    def compute_loss(params):
        return sum(ridge.task_loss(model, params, task, noise, config).values())

    batch = torch.cat([task.support, adversarial, *[task.query] * bool(beta)])
    features = model.encoder(batch - 0.5).flatten(1) / 16  # 4 channels of 8 x 8

    def compute_episode_loss(rows):
        head = ridge.solve_head(params, features[rows], task.support_labels[rows], 4)
        log_p = ((features - head["center"]) @ head["weights"]).log_softmax(1)
        kl = F.kl_div(log_p[12:20], log_p[-8:], reduction="batchmean", log_target=True)
        return F.nll_loss(log_p[12:20], task.query_labels) + beta * kl

    one_shot = [compute_episode_loss([3 * way + j for way in range(4)]) for j in range(3)]
    torch.testing.assert_close(compute_loss(params), compute_episode_loss(list(range(12))) / 2 + sum(one_shot) / 6)
    for (name, p), gradient in zip(
        params.items(), torch.autograd.grad(compute_loss(params), list(params.values())), strict=True
    ):
        direction = torch.randn_like(p)
        up, down = (compute_loss(params | {name: p + h * direction}).item() for h in (1e-7, -1e-7))
        assert (gradient * direction).sum().item() == pytest.approx((up - down) / 2e-7, rel=1e-4, abs=1e-7), name


def test_attack_raises_the_loss_and_keeps_running_statistics():
    def compute_loss(eps):
        config, model, task, noise = make_task(eps_train=eps)
        for _ in range(50):  # lets the running statistics settle
            model(task.query, features=True)
        value = ridge.task_loss(model, common.trainable(model), task, noise, config)["adversarial"].item()
        assert model.encoder[1].num_batches_tracked == 51 and model.training
        return value

    assert compute_loss(8) > compute_loss(0) + 0.2


def test_flip_and_shift_gives_every_transform():
    image, transforms = torch.rand(2, 7, 7), list(itertools.product(range(2), range(5), range(5)))
    actual = ridge.flip_and_shift(
        image.expand(50, -1, -1, -1), (torch.tensor(transforms) + 0.5) / torch.tensor([2, 5, 5])
    )
    for (kept, down, right), image_view in zip(transforms, actual, strict=True):
        rows, columns = ((torch.arange(7) + shift - 2).clamp(0, 6) for shift in (down, right))
        assert torch.equal(image_view, (image if kept else image.flip(-1))[:, rows][:, :, columns])


def test_mirror_flag_makes_logits_invariant_to_a_horizontal_flip():
    ridge.main(ridge.Config(**SMALL_SETTINGS | {"test_tasks": 2}, steps=1, out="run"))
    for mirror in (False, True):
        learner = studies.load("run", mirror=mirror)
        support, labels, query, _ = next(learner.iterate_tasks(1))[0]
        logits = [learner.fit(support, labels)(query), learner.fit(support.flip(-1), labels)(query.flip(-1))]
        logits.append(learner.predictor(support, labels)(query.flip(-1)))
        assert [torch.allclose(logits[0], other, atol=1e-3) for other in logits[1:]] == [mirror] * 2


def test_boolean_flags_can_be_negated_and_are_reconstructed():
    saved = ridge.main(ridge.Config(**SMALL_SETTINGS | {"test_tasks": 2}, mirror=True, steps=1, out="run"))["config"]
    assert {"--mirror", "--no-augment"} <= set(report.list_differing_flags(saved, ridge.Config()))
    assert common.parse(ridge.Config, ["--eval", "run/best.pt"]).mirror
    assert not common.parse(ridge.Config, ["--eval", "run/best.pt", "--no-mirror"]).mirror


@pytest.mark.slow
def test_ridge_learns_and_classifies_each_image_independently():
    settings = SMALL_SETTINGS | {"attacks": ("cw",), "eps_train": 16, "eps_test": 16, "test_tasks": 10}
    start, end = (ridge.main(ridge.Config(**settings, steps=n, out=f"run{n}")) for n in (1, 150))
    assert (
        get_accuracies(end)["worst"] > get_accuracies(start)["worst"] + 20
    )  # on glyphs, random features do when clean
    learner = studies.load("run150")
    task, _ = next(learner.iterate_tasks(1))
    for predict in (learner.predictor(*task[:2]), learner.fit(*task[:2])):
        unbatched = torch.cat([predict(image[None]) for image in task.query])
        torch.testing.assert_close(unbatched, predict(task.query), atol=1e-4, rtol=0)
    rows = classify.main(
        ["run150", write_glyph_classes("examples", range(7), range(5)), write_glyph_classes("new", range(7), [9])]
    )
    assert sum(Path(file).parent.name == label for file, label, _ in rows) >= 5


def test_flag_overrides_only_its_own_dataset_default():
    config = common.parse(ridge.Config, ["--dataset", "omniglot", "--k_train", "4", "--augment"])
    assert (config.k_train, config.augment, config.n_way_train) == (4, True, 20)


def test_ridge_resumes_exactly():
    settings = SMALL_SETTINGS | {"schedule": "constant", "augment": True, "test_tasks": 2, "val_every": 2}
    for out, steps in [("single", 4), ("resumed", 2), ("resumed", 4)]:
        ridge.main(ridge.Config(**settings, steps=steps, out=out, resume=True))
    assert all(
        torch.equal(load_weights(f"single/{name}"), load_weights(f"resumed/{name}")) for name in ("last.pt", "best.pt")
    )


@pytest.mark.parametrize("settings", [{"widths": ()}, {"widths": (4,) * 6}, {"backbone": "vgg"}])
def test_invalid_architecture_is_rejected(settings):
    with pytest.raises(InputError, match=f"--{next(iter(settings))}"):
        ridge.main(ridge.Config(**SMALL_SETTINGS | settings))


def test_init_supplies_the_architecture():
    for name, expected in {"ridge-miniimagenet": ("custom", (32, 64, 128, 192, 256)), "troba": ("conv4_64",)}.items():
        config = ridge.Config(dataset="photos", init=name)
        assert (config.backbone, config.widths)[: len(expected)] == expected


def test_zero_steps_tests_a_frozen_encoder_of_any_backbone():
    train_and_test(out="source", steps=1, image_size=32)
    settings = {"dataset": "glyphs", "test_tasks": 4, "attacks": (), "device": "cpu", "out": "run"}
    assert get_accuracies(ridge.main(ridge.Config(**settings, init="source", steps=0)))["clean"] > 50  # chance is 20
    source, frozen = (common.load_checkpoint(name)["model"]["encoder.0.weight"] for name in ("source", "run"))
    assert torch.equal(frozen, source)
