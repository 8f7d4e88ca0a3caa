"""Check the three functions that students write in docs/tutorial.ipynb, and name their typical mistakes.

Each `diagnose_` function compares a student's output with the scripts' and with wrong variants of it, in float64. It
returns "" if the output is correct, and otherwise what is wrong.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad

import common
import its_maml
from common import Params
from data import Task

NOT_WRITTEN = "it is not written yet"


def select_implementation(function: Callable) -> Callable:
    """Print the diagnosis of a student's `adapt`, `pgd` or `meta_update`. Return it if correct, else the scripts'."""
    diagnose, reference = EXERCISES[function.__name__]
    restore_random_state = common.save_random_state()
    try:
        diagnosis = diagnose(function)
    except Exception as error:  # the notebook must still run
        diagnosis = f"it raises {type(error).__name__}: {common.get_first_line(error)}"
    restore_random_state()
    if diagnosis:
        print(f"{function.__name__}: {diagnosis}. Until it is correct, the lab uses the scripts' version.")
        return reference
    print(f"{function.__name__}: correct. The lab now uses your version.")
    return function


def make_problem() -> tuple[Any, nn.Module, Task, Tensor]:
    """A Config, a small model, two tasks and their noise."""
    config = its_maml.Config(dataset="glyphs", meta_batch=2, inner_steps=2, inner_lr=0.3)
    encoder = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh())
    model = common.Classifier(encoder, 3, 1, 8).double()
    labels = torch.arange(3).repeat(2, 2)  # (task, image)
    support, query, noise = torch.rand(3, 2, 6, 1, 8, 8, dtype=torch.float64)
    return config, model, Task(support, labels, query, labels), noise


def flatten_params(params: Params) -> Tensor:
    return torch.cat([params[name].flatten() for name in sorted(params)])


def match_variant(actual: Tensor, variants: dict[str, Tensor], default: str) -> str:
    """The key of the first variant that equals `actual`."""
    return next((text for text, variant in variants.items() if torch.allclose(actual, variant, atol=1e-9)), default)


def adapt_reference(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, lr: float) -> Params:
    config: Any = SimpleNamespace(inner_lr=lr, first_order=False)
    return its_maml.adapt(model, params, images, labels, steps, config)


def diagnose_adapt(adapt: Callable) -> str:
    _, model, tasks, _ = make_problem()
    task = common.pick(tasks, 0)
    params = common.trainable(model)
    initial = flatten_params(params).detach()
    steps = 3
    lr = 0.3

    def run_reference(steps: int, lr: float) -> Params:
        return adapt_reference(model, params, task.support, task.support_labels, steps, lr)

    adapted = adapt(model, dict(params), task.support, task.support_labels, steps, lr)
    if not torch.equal(flatten_params(params), initial):
        return "it modifies θ in place, but the next task must start from the same θ: build a new dict"
    if not isinstance(adapted, dict) or adapted.keys() != params.keys():
        return "it must return a dict with the same keys as `params`"
    variants = {
        "": run_reference(steps, lr),
        NOT_WRITTEN: params,
        "it has the wrong sign: subtract the gradient to lower the loss": run_reference(steps, -lr),
        "it ignores the learning rate `lr`": run_reference(steps, 1),
        "it takes only one step: each step must start from the result of the previous one": run_reference(1, lr),
        "it reuses the first gradient: compute it again at the updated weights": run_reference(1, steps * lr),
    }
    flat_variants = {text: flatten_params(variant) for text, variant in variants.items()}
    diagnosis = match_variant(flatten_params(adapted), flat_variants, "its weights differ from those of maml.adapt")
    if diagnosis:
        return diagnosis
    if not flatten_params(adapted).requires_grad:
        return "θ' is detached from θ, so the outer loop would get no gradient: remove detach() and no_grad()"

    def compute_meta_gradient(adapted: Params) -> Tensor:
        return torch.autograd.grad(flatten_params(adapted).square().sum(), params["head.weight"])[0]

    if not torch.allclose(compute_meta_gradient(adapted), compute_meta_gradient(variants[""])):
        return "the inner gradient is detached, which makes the meta-gradient first order: keep its graph"
    return ""


def diagnose_pgd(pgd: Callable) -> str:
    _, model, tasks, noises = make_problem()
    task, noise = common.pick((tasks, noises), 0)
    images = (2 * task.query - 0.5).clamp(0, 1)  # many pixels are at 0 or 1
    eps = 8
    step_size = 0.25

    def compute_loss(images: Tensor) -> Tensor:
        return F.cross_entropy(model(images), task.query_labels)

    run_reference = partial(common.pgd, eps=eps, steps=6, step_size=step_size)
    adversarial = pgd(compute_loss, images.clone(), noise, eps, 6, step_size)
    distance = 255 * (adversarial - images).abs().max().item()
    if distance == 0:
        return NOT_WRITTEN
    if distance > 10 * eps:
        return f"a pixel changes by {distance:.0f}/255 at eps {eps}: eps is in 1/255, and step_size is a fraction of it"
    if distance > eps + 1e-6:
        return f"a pixel changes by {distance:.1f}/255 at eps {eps}: project onto the eps ball after every step"
    if adversarial.min() < 0 or adversarial.max() > 1:
        return "some pixels leave [0, 1]: clamp to the valid range too"
    if adversarial.requires_grad:
        return "the result requires gradients, but training treats it as a constant: detach it"
    start = run_reference(compute_loss, images, noise, steps=0)
    variants = {
        "": run_reference(compute_loss, images, noise),
        "it has the wrong sign: add the step to raise the loss": run_reference(
            lambda x: -compute_loss(x), images, noise
        ),
        "it ignores the random start `noise`": run_reference(compute_loss, images, None),
        "step_size is a fraction of eps, so a step is step_size * eps / 255": run_reference(
            compute_loss, images, noise, step_size=255 * step_size / eps
        ),
        "it reuses the first gradient: compute it again at the current images": run_reference(
            lambda x: (x * grad(compute_loss)(start)).sum(), images, noise
        ),
    }
    if (adversarial - start).abs().mean() < 0.1 * eps / 255:
        return "it barely moves from the random start: step along the sign of the gradient, and not the gradient itself"
    return match_variant(adversarial, variants, "its result differs from that of common.pgd")


def meta_update_reference(model: nn.Module, optimizer: Any, tasks: Task, noise: Tensor, config: Any) -> float:
    optimizer.zero_grad()
    losses = common.backward(its_maml.task_loss, model, common.trainable(model), tasks, noise, config)
    optimizer.step()
    return float(sum(losses.values()))


def diagnose_meta_update(meta_update: Callable) -> str:
    config, model, tasks, noise = make_problem()
    initial = flatten_params(common.trainable(model)).detach()

    def compute_step(update: Callable, stale_gradient: float = 0, **settings: Any) -> tuple[Tensor, Any]:
        """The negative change of θ under SGD with a learning rate of 1, which is the meta-gradient; and the loss."""
        replica = deepcopy(model)
        for p in replica.parameters():
            p.grad = torch.full_like(p, stale_gradient)
        variant_config = deepcopy(config)
        for name, value in settings.items():
            setattr(variant_config, name, value)
        loss = update(replica, torch.optim.SGD(replica.parameters(), 1), tasks, noise, variant_config)
        return initial - flatten_params(common.trainable(replica)).detach(), loss

    def update_with_attack_on_theta(model: nn.Module, optimizer: Any, tasks: Task, noise: Tensor, config: Any) -> None:
        for index in range(config.meta_batch):
            task = common.pick(tasks, index)
            loss = partial(common.attack_loss, "pgd", model, task.query_labels)
            adversarial = common.pgd(loss, task.query, noise[index], config.eps_train, 1, config.step_size_train)
            adapted = its_maml.adapt(model, common.trainable(model), *task[:2], config.inner_steps, config)
            for images in (task.query, adversarial):
                logits = functional_call(model, adapted, images)
                (F.cross_entropy(logits, task.query_labels) / config.meta_batch).backward(retain_graph=True)
        optimizer.step()

    compute_variant = partial(compute_step, meta_update_reference)
    expected, expected_loss = compute_variant()
    actual, loss = compute_step(meta_update)
    if not actual.any():
        return NOT_WRITTEN if not loss else "θ did not change: call backward() on the loss, and then optimizer.step()"
    variants = {
        "": expected,
        "it has the wrong sign: the outer loop minimizes the loss": -expected,
        "it sums over tasks: take the mean": config.meta_batch * expected,
        "the adversarial term is missing, so this is MAML": compute_variant(w_adv=0)[0],
        "the clean term is missing, so this is AQ": compute_variant(w_clean=0)[0],
        "both terms use the clean queries: evaluate the adversarial ones": compute_variant(eps_train=0)[0],
        "the queries are classified with θ: use the adapted weights θ'": compute_variant(inner_steps=0)[0],
        "the attack is generated against θ: attack the adapted weights θ'": compute_step(update_with_attack_on_theta)[
            0
        ],
        "the meta-gradient is first order: do not detach the inner gradient": compute_variant(first_order=True)[0],
    }
    diagnosis = match_variant(actual, variants, "its update differs from that of its_maml.py")
    if diagnosis:
        return diagnosis
    if not torch.allclose(compute_step(meta_update, stale_gradient=1)[0], expected):
        return "the previous step's gradient is still in .grad: call optimizer.zero_grad() first"
    if not isinstance(loss, float) or abs(loss - expected_loss) > 1e-6:
        return "it must return the mean loss as a Python float"
    return ""


EXERCISES: dict[str, tuple[Callable[[Callable], str], Callable]] = {
    "adapt": (diagnose_adapt, adapt_reference),
    "pgd": (diagnose_pgd, common.pgd),
    "meta_update": (diagnose_meta_update, meta_update_reference),
}
