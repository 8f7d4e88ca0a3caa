"""The split weights of studies.two_optimizers against two separate optimizers."""

import pytest
import torch
from helpers import MetaStep, compute_relative_error, train_and_test

import common
from data import InputError
from studies import two_optimizers
from studies._lib import trained


@pytest.mark.parametrize(
    ("settings", "w_clean", "w_adv"), [({"first_order": True, "plain": False}, 1, 1), ({"adv_loss": "kl"}, 0.5, 0.2)]
)
def test_one_adam_over_a_sum_equals_two_adams(settings, w_clean, w_adv):
    combined = MetaStep("two_optimizers", w_clean=w_clean, w_adv=w_adv, **settings)
    clean = MetaStep(w_adv=0.0, meta_lr=0.001 * w_clean, **settings)
    adversarial = MetaStep(w_clean=0.0, meta_lr=0.001 * w_adv, **settings)
    initial = {name: p.clone() for name, p in clean.params.items()}
    for name, p in combined.params.items():  # a is θ, and b is 0
        p.copy_(initial.get(name, 0))
    expected = initial
    for _ in range(3):
        updates = []
        for step in (clean, adversarial):  # each takes its gradient at the same weights
            step.model.load_state_dict(expected)
            step.compute_gradient()
            step.learner.optimizer.step()
            updates.append({name: step.params[name] - expected[name] for name in expected})
        expected = {name: p + updates[0][name] + updates[1][name] for name, p in expected.items()}
        combined.compute_gradient()
        two_optimizers.step_and_merge(combined.model, combined.learner.optimizer, combined.config)
        for step in (combined, clean, adversarial):
            step.sample_next()
    actual = two_optimizers.add_params(*two_optimizers.split_params(combined.params))
    changes = [torch.cat([(final[name] - initial[name]).flatten() for name in initial]) for final in (actual, expected)]
    assert compute_relative_error(*changes) < 1e-6


def test_checkpoint_holds_the_sum_of_both_terms():
    results = train_and_test("two_optimizers", out="run", bn="support")
    run = trained.load("run")
    saved = common.load_checkpoint("run/best.pt")
    del saved["seen"]
    assert not saved["model"]["b.head_weight"].any()
    parts = {"b.head_weight": (half := saved["model"]["head.weight"] / 2), "head.weight": half.clone()}
    torch.save(saved | {"format": 1, "model": saved["model"] | parts}, "apart.pt")  # format 1 did not add them up
    assert torch.equal(common.load_checkpoint("apart.pt")["model"]["head.weight"], run.model.head.weight)
    is_correct = [
        run.predictor(*task[:2])(task.query).argmax(1) == task.query_labels for task, _ in run.iterate_tasks(4)
    ]
    assert 100 * torch.stack(is_correct).float().mean() == pytest.approx(results["results"][0]["accuracy"], abs=1e-3)


def test_weight_decay_is_rejected():
    with pytest.raises(InputError, match="--weight_decay"):
        two_optimizers.Config(weight_decay=0.1)
