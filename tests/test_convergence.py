"""Every script learns, on the synthetic glyphs."""

import pytest
from helpers import MAML_FAMILY, train_and_test

pytestmark = pytest.mark.full_network

SETTINGS = {"image_size": 32, "n_way": 5, "k_train": 3, "k_test": (3,), "n_query": 5, "eps_train": 12, "eps_test": 10}
SETTINGS |= {"steps": 120, "meta_batch": 1, "meta_lr": 0.01, "inner_lr": 0.05, "inner_steps": 1}
SETTINGS |= {"test_tasks": 10, "attacks": ("pgd",), "attack_steps_test": 5}


def train_and_score(method, **settings):
    return {row["attack"]: row["accuracy"] for row in train_and_test(method, **SETTINGS | settings)["results"]}


@pytest.mark.slow
def test_maml_family_learns_and_robust_methods_beat_maml():
    accuracies = {
        method: train_and_score(method) for method in MAML_FAMILY if method != "rmaml"
    }  # its code is ITS-MAML's
    assert min(scores["clean"] for scores in accuracies.values()) > 60, accuracies
    baseline = accuracies.pop("maml")
    assert min(scores["pgd"] for scores in accuracies.values()) > baseline["pgd"] + 10, (baseline, accuracies)


@pytest.mark.slow
def test_troba_learns():
    # At the paper's KL weight and inner learning rate, the loss takes hundreds of steps to leave its plateau.
    settings = {"inner_lr": 0.5, "beta": 0.5, "meta_lr": 0.005, "eps_train": 2, "attack_steps_train": 1}
    settings |= {"backbone": "conv4_64", "image_size": 16, "inner_steps_test": 1, "test_tasks": 20, "select": "clean"}
    start, end = (train_and_score("troba", **settings, attacks=(), steps=n, out=f"run{n}")["clean"] for n in (1, 70))
    assert end > start + 20
