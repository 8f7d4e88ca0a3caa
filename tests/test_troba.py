from functools import cache

import pytest
import reference_impl
import torch
from helpers import MetaStep, make_config, train_and_test

import data
import troba


def compute_instance_loss(features, targets):
    all_features, n, total = torch.cat([features, targets]), len(features), 0
    for i, anchor in enumerate(all_features):
        scores = (all_features @ anchor / (all_features.norm(dim=1) * anchor.norm()) / 0.5).exp()
        total = total - (scores[(i + n) % (2 * n)] / (scores.sum() - scores[i])).log()
    return total / (2 * n)


def compute_expected_losses(step):
    """Algorithms 1 and 2, with Eq. 1 and Eq. 3."""
    (support, support_labels, query, labels), c = step.task, step.config
    supports = [data.augment(support, view.support, p, c.crop) for view, p in zip(step.noise, (0, 0.2), strict=True)]
    queries = [data.augment(query, view.query, p, c.crop) for view, p in zip(step.noise, (0, 0.2), strict=True)]

    def get_inner_lr(name):
        if not name.startswith("encoder"):
            return 0
        return step.params["rates." + name.replace(".", "_")] if c.meta_learner == "metasgd" else c.inner_lr

    sets = (
        [(torch.cat(supports), support_labels.repeat(2))] * 2
        if c.image_only
        else [(s, support_labels) for s in supports]
    )
    expected, features = {"clean": 0, "adversarial": 0}, []
    for n in (0, 1):
        net = reference_impl.adapt_copy(step.model, *sets[n], c.inner_steps, get_inner_lr)

        def compute_loss(x, net=net, n=n):
            if c.train_attack == "class":
                return reference_impl.cross_entropy(net(x), labels)
            return compute_instance_loss(net.encoder(x).flatten(1), net.encoder(queries[1 - n]).flatten(1))

        adversarial = reference_impl.attack_pgd(
            compute_loss, queries[n], step.noise[n].start, 8, c.attack_steps_train, 2
        )
        features.append(net.encoder(adversarial).flatten(1))
        if c.adv_loss == "kl":
            expected["clean"] += reference_impl.cross_entropy(net(queries[n]), labels)
            expected["adversarial"] += 6 * reference_impl.kl(net(queries[n]), net(adversarial))
        else:
            expected["adversarial"] += reference_impl.cross_entropy(net(adversarial), labels)
    cosine = (features[0] * features[1]).sum(1) / (features[0].norm(dim=1) * features[1].norm(dim=1))
    expected["cosine"] = c.w_ssl * (1 - cosine.mean())
    return {name: value.item() for name, value in expected.items() if torch.is_tensor(value)}


ALL_TERMS = {"clean", "adversarial", "cosine"}


@cache
def compute_default_losses():
    return {name: float(value) for name, value in MetaStep("troba", channels=3).compute_losses().items()}


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, set()),
        ({"image_only": True}, ALL_TERMS),
        ({"train_attack": "class"}, {"adversarial", "cosine"}),
        ({"attack_steps_train": 3}, {"adversarial", "cosine"}),
        ({"adv_loss": "ce"}, {"clean", "adversarial"}),
        ({"w_ssl": 0}, {"cosine"}),
        ({"crop": 0.08}, ALL_TERMS),
        ({"meta_learner": "maml"}, ALL_TERMS),
        ({"meta_learner": "fomaml"}, ALL_TERMS),
    ],
)
def test_variant_matches_the_paper_and_changes_only_its_terms(settings, changes):
    step, default = MetaStep("troba", channels=3, **settings), compute_default_losses()
    losses = {name: float(value) for name, value in step.compute_losses().items()}
    assert losses == pytest.approx(compute_expected_losses(step), rel=1e-8)
    assert {name for name in default if losses.get(name) != default[name]} == changes


def test_head_is_frozen_only_in_the_inner_loop():
    step = MetaStep("troba")
    adapted = troba.adapt(step.model, step.params, *step.task[:2], 2, step.config)
    updated = {name for name, p in step.params.items() if not torch.equal(p, adapted[name])}
    assert updated == {name for name in step.params if name.startswith("encoder.")}

    train_and_test("troba", out="run")
    saved, start = (
        torch.load("run/best.pt", weights_only=True)["model"],
        troba.build_model(make_config("troba")).state_dict(),
    )
    assert sum(name.startswith("rates.") for name in saved) == len(updated)
    assert [name for name in start if torch.equal(start[name], saved[name])] == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1, 1, 0.003, 0, False)),
        ({"backbone": "resnet18", "dataset": "miniimagenet"}, (1, 1, 0.003, 0, False)),
        ({"backbone": "conv4_64"}, (1, 0.1, 0.003, 0, False)),
        ({"optimizer": "adam", "dataset": "miniimagenet"}, (1, 1, 0.001, 0, False)),
        ({"optimizer": "sgd", "inner_lr": 0.005}, (1, 0.005, 0.005, 1e-4, False)),
        ({"optimizer": "sgd", "meta_learner": "maml"}, (1, 0.08, 0.3, 1e-4, False)),
        ({"optimizer": "sgd", "meta_learner": "fomaml"}, (3, 0.2, 0.3, 1e-4, True)),
        ({"optimizer": "sgd", "meta_learner": "fomaml", "backbone": "resnet18"}, (1, 0.4, 0.3, 1e-4, True)),
    ],
)
def test_defaults_follow_appendix_c3_except_for_muon(settings, expected):
    c = troba.Config(**settings)
    assert (c.inner_steps, c.inner_lr, c.meta_lr, c.weight_decay, c.first_order) == expected
    assert (c.inner_steps_test, c.image_size, c.eps_train, c.eps_test) == (c.inner_steps, 32, 8, 8)


def test_both_step_sizes_are_reported():
    assert [row["attack"] for row in train_and_test("troba")["results"]] == [
        "clean",
        "worst",
        "pgd",
        "pgd@0.25",
        "cw",
        "cw@0.25",
    ]
