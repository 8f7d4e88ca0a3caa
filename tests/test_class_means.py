"""The baseline with no inner loop: its batches, its objective and its head."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, compute_relative_error, load_glyphs, load_weights, make_config, train_and_test

import common
import data
from data import InputError, Task
from studies import class_means
from studies._lib import trained


def make_learner(**settings):
    config = make_config("class_means", **{"batch": 12} | settings)
    return common.Learner(config, class_means.build_model(config).double(), load_glyphs(), CPU)


def sample_batches(run):
    tasks, noise = class_means.sample_batches(run, run.config)
    return tasks._replace(query=tasks.query.double()), noise.double()


def transform_by_padding(image, flip, down, right):
    padded = F.pad(image.flip(-1) if flip else image, (2, 2, 2, 2), mode="replicate")
    return padded[:, 2 - down :, 2 - right :][:, : image.shape[1], : image.shape[2]]


TRANSFORMS = list(itertools.product((0, 1), range(-2, 3), range(-2, 3)))


def test_flip_and_shift_transforms_each_image_separately():
    images = torch.rand(len(TRANSFORMS), 3, 6, 6, generator=data.generator(0))
    expected = torch.stack(
        [transform_by_padding(image, *transform) for image, transform in zip(images, TRANSFORMS, strict=True)]
    )
    assert torch.equal(class_means.flip_and_shift(images, torch.tensor(TRANSFORMS)), expected)


def test_batches_have_true_labels_and_every_transform(monkeypatch):
    split, flip_and_shift, observed = load_glyphs(), class_means.flip_and_shift, []
    tasks, _ = class_means.sample_batches(run := make_learner(batch=500), run.config)
    for image, label in zip(tasks.query[0], tasks.query_labels[0], strict=True):
        class_images = split.images[split.rows[split.starts[label] :][: split.counts[label]]]
        assert (data.to_float(class_images) == image).flatten(1).all(1).any()
    assert len(tasks.query_labels.unique()) == len(split.classes) and not torch.equal(*tasks.query)
    monkeypatch.setattr(
        class_means,
        "flip_and_shift",
        lambda images, transforms: observed.append(transforms) or flip_and_shift(images, transforms),
    )
    augmented, _ = class_means.sample_batches(run := make_learner(batch=500, augment=True), run.config)
    assert set(map(tuple, observed[0].tolist())) == set(TRANSFORMS)
    assert torch.equal(augmented.query[1, 7], transform_by_padding(tasks.query[1, 7], *observed[0][507].tolist()))


def test_objective_and_gradient_match_autograd():
    run = make_learner(plain=False, meta_batch=1, w_adv=0.5, scale=7.0)
    tasks, noise = sample_batches(run)
    (_, _, images, labels), model, eps = (part[0] for part in tasks), run.model, run.config.eps_train / 255

    def compute_loss(x):
        features = model.encoder(x).flatten(1)
        return F.cross_entropy(7 * F.cosine_similarity((features - features.mean(0))[:, None], model.head, 2), labels)

    start = (images + eps * (2 * noise[0] - 1)).clamp(0, 1).requires_grad_()
    adversarial = start.detach() + 1.25 * eps * torch.autograd.grad(compute_loss(start), start)[0].sign()
    total = compute_loss(images) + 0.5 * compute_loss(adversarial.clamp(images - eps, images + eps).clamp(0, 1))
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(total, list(model.parameters()))])
    assert float(sum(run.backward(class_means.task_loss, tasks, noise).values())) == pytest.approx(total.item())
    assert compute_relative_error(torch.cat([p.grad.flatten() for p in model.parameters()]), expected) < 1e-8


@pytest.mark.parametrize(("views", "space"), [(1, "features"), (10, "features"), (2, "logits")])
def test_logits_are_cosines_to_the_centered_class_means(views, space):
    run = make_learner(views=views, space=space, scale=50.0)  # a test that used this scale would weaken PGD
    directions = F.normalize(run.model.head)
    basis = (directions - directions.mean(0)).T if space == "logits" else torch.eye(256).double()
    task, _ = common.sample_eval_task(load_glyphs(), 0, 2, run.config, CPU)
    task = Task(*(part.double() if part.ndim > 1 else part for part in task))
    views_batch = torch.stack(
        [transform_by_padding(x, *transform) for x in task.support for transform in class_means.VIEWS[:views]]
    )
    means = (run.model(views_batch, features=True) @ basis).unflatten(0, (3, -1)).mean(1)  # support is in class order
    centered = run.model(task.query, features=True) @ basis - means.mean(0)
    expected = 3 * F.cosine_similarity(centered[:, None], means - means.mean(0), 2)
    adapted = class_means.adapt(
        run.model, common.trainable(run.model), task.support, task.support_labels, 0, run.config
    )
    assert torch.allclose(common.make_predictor(run.model, adapted, task.support, "batch")(task.query), expected)


@pytest.mark.parametrize(("size", "features"), [(28, 256), (32, 512), (84, 800)])
def test_width_multiplies_the_feature_count(size, features):
    encoder = common.conv4(3, size, width=3)
    assert encoder(torch.zeros(2, 3, size, size))[0].numel() == 3 * features
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in encoder) == 4


def test_width_is_rejected_for_other_backbones():
    with pytest.raises(InputError, match="conv4 only, not resnet12"):
        make_config("class_means", width=2, backbone="resnet12")


@pytest.mark.slow
def test_class_means_learns_resumes_and_tests_without_train_split(monkeypatch):
    settings = {"augment": True, "views": 2, "space": "logits", "batch": 30, "schedule": "constant"}
    settings |= {"attacks": ("pgd",), "test_tasks": 20}
    untrained = train_and_test("class_means", out="untrained", **settings, meta_lr=0.0, steps=1)["results"]
    uninterrupted = train_and_test("class_means", out="single", **settings, steps=40)["results"]
    assert uninterrupted[1]["attack"] == "worst" and uninterrupted[1]["accuracy"] > untrained[1]["accuracy"] + 10
    for steps in (15, 40):
        train_and_test("class_means", out="resumed", **settings | {"test_tasks": 2}, steps=steps, resume=True)
    assert torch.equal(load_weights("single/last.pt"), load_weights("resumed/last.pt"))
    load, splits = data.load, []
    monkeypatch.setattr(data, "load", lambda *args: splits.append(args[1]) or load(*args))
    reevaluated = class_means.main(class_means.Config(eval="single/best.pt", device="cpu"))["results"]
    assert [row["accuracy"] for row in reevaluated] == pytest.approx(
        [row["accuracy"] for row in uninterrupted], abs=0.6
    )
    assert splits == ["test"] and trained.load(Path("single")).config.views == 2
