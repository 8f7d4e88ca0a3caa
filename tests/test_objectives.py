"""Each objective against its equation, and each meta-gradient against finite differences."""

import inspect
import itertools

import pytest
import reference_impl
import torch
from helpers import MAML_FAMILY, MetaStep, compute_relative_error, make_smooth_encoder, train_and_test
from reference_impl import cross_entropy

import common
from studies._lib import scripts


def compute_expected_loss(step):
    (support, support_labels, query, labels), config = step.task, step.config
    adapted = reference_impl.adapt_copy(step.model, support, support_labels, 2, lambda _: 0.01)
    clean = cross_entropy(adapted(query), labels)
    if step.method == "maml":
        return clean

    def compute_robust_loss(x):
        if getattr(config, "adv_loss", "ce") == "kl":
            return reference_impl.kl(adapted(query), adapted(x))
        return cross_entropy(adapted(x), labels)

    noise = step.noise[0] if step.method == "adml" else step.noise
    attack = (10, 1, 12.5) if config.attack_steps_train == 1 else (10, 7, 2.5)
    adversarial = compute_robust_loss(reference_impl.attack_pgd(compute_robust_loss, query, noise, *attack))
    if step.method == "aq":
        return adversarial
    if step.method == "adml":
        net = step.model
        for noise in step.noise[1:]:
            x = reference_impl.attack_pgd(
                lambda x, net=net: cross_entropy(net(x), support_labels), support, noise, *attack
            )
            net = reference_impl.adapt_copy(net, x, support_labels, 1, lambda _: 0.01)
        return adversarial + cross_entropy(net(query), labels)
    return config.w_clean * clean + config.w_adv * adversarial


VARIANTS = [(method, {}) for method in MAML_FAMILY] + [
    ("rmaml", {"w_clean": 0.7, "w_adv": 0.2}),
    ("rmaml", {"adv_loss": "kl", "w_adv": 5}),
    ("its_maml", {"adv_loss": "kl", "k_train": 6}),
    ("adml", {"attack_steps_train": 7}),
]


@pytest.mark.parametrize(("method", "settings"), VARIANTS)
def test_objective_matches_its_equation(method, settings):
    step = MetaStep(method, **settings)
    assert float(sum(step.compute_losses().values())) == pytest.approx(compute_expected_loss(step).item(), rel=1e-9)


@pytest.mark.parametrize(
    ("method", "settings"),
    [*VARIANTS, ("troba", {}), ("troba", {"meta_learner": "maml", "image_only": True}), ("protonet", {})]
    + [("its_maml", {"plain": False})],
)
def test_meta_gradient_matches_finite_differences(method, settings, monkeypatch):
    attack_settings = {"attack_steps_train": 1} if method == "troba" else {}
    step = MetaStep(method, make_smooth_encoder, meta_batch=1, inner_lr=0.2, **settings | attack_settings)
    gradient, attacks, attack = step.compute_gradient(), [], common.pgd
    monkeypatch.setattr(common, "pgd", lambda *args: attacks.append(attack(*args)) or attacks[-1])
    step.compute_losses()
    fixed_attacks = itertools.cycle(attacks)
    monkeypatch.setattr(common, "pgd", lambda *args: next(fixed_attacks))
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        direction = {n: torch.randn(p.shape, generator=generator, dtype=p.dtype) for n, p in step.params.items()}
        up, down = (
            sum(step.compute_losses({n: p + h * direction[n] for n, p in step.params.items()}).values())
            for h in (1e-6, -1e-6)
        )
        slope = gradient @ torch.cat([d.flatten() for d in direction.values()])
        assert float(slope) == pytest.approx(float(up - down) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("method", scripts.METHODS)
def test_first_order_differs_and_both_reach_every_tensor(method):
    first, second = MetaStep(method, first_order=True), MetaStep(method)
    assert compute_relative_error(first.compute_gradient(), second.compute_gradient()) > 0.01
    for step in (first, second):
        assert [name for name, p in step.model.named_parameters() if not p.grad.any()] == []


def test_first_order_is_the_gradient_at_the_adapted_weights():
    step = MetaStep("maml", first_order=True, meta_batch=1)
    adapted = reference_impl.adapt_copy(step.model, *step.task[:2], 2, lambda _: 0.01)
    adapted.zero_grad()
    cross_entropy(adapted(step.task.query), step.task.query_labels).backward()
    assert (
        compute_relative_error(step.compute_gradient(), torch.cat([p.grad.flatten() for p in adapted.parameters()]))
        < 1e-10
    )


@pytest.mark.parametrize(("method", "passes"), [("maml", 1), ("aq", 2), ("adml", 3), ("rmaml", 3), ("its_maml", 3)])
def test_task_loss_has_no_unused_query_pass(method, passes):
    step, sizes = MetaStep(method), []
    step.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    step.compute_losses()
    assert sizes.count(len(step.task.query)) == passes


def test_repeated_blocks_of_the_scripts_are_equal():
    def get_source(method, name, without=("noise =", "# The attacks'", "k_train")):
        lines = inspect.getsource(getattr(scripts.import_script(method), name)).splitlines()
        return tuple(line for line in lines if not any(text in line for text in without))

    assert len({get_source(method, "adapt", ()) for method in MAML_FAMILY}) == 1
    assert len({get_source(method, "main") for method in (*MAML_FAMILY, "protonet")}) == 1
    assert get_source("rmaml", "task_loss", ()) == get_source("its_maml", "task_loss", ())


def test_its_maml_notes_if_it_has_no_extra_shots(capsys):
    train_and_test(k_test=(1, 5), steps=1)
    assert "--k_train 2 is not above --k_test 5" in capsys.readouterr().err
    train_and_test(out="other", steps=1)
    train_and_test(eval="other/best.pt", k_test=(5,), inner_steps=2, attacks=())
    assert "is not above" not in capsys.readouterr().err


@pytest.mark.full_network
def test_padded_28_px_network_has_small_second_order_gradients():
    def compute_median_norm(backbone):
        step, norms = MetaStep("maml", dtype=torch.float32, backbone=backbone, n_way=5, inner_steps=5, meta_batch=1), []
        for _ in range(7):
            step.sample_next()
            norms.append(step.compute_gradient().norm())
        return torch.stack(norms).median()

    assert compute_median_norm("conv4_rmaml") > 10 * compute_median_norm("conv4")
