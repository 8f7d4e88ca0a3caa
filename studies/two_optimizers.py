"""ITS-MAML with the outer update of R-MAML's code: one Adam for the clean term, and another for the adversarial one.

Adam is invariant to the scale of its loss, so here --w_clean and --w_adv multiply the two learning rates, as in
section 4.3 of the ITS-MAML paper. θ is stored as a sum, θ = a + b, where a gets the gradient of the clean term and b
that of the adversarial term. One Adam over both then equals two over θ, and a run saves and resumes as any other.

    python -m studies.two_optimizers --first_order    # R-MAML's code is also first order
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
import its_maml
from common import Losses, Params, Results, flag
from data import Task


@dataclass(kw_only=True)
class Config(its_maml.Config):
    """The settings of ITS-MAML; --help lists them all."""

    method = "two_optimizers"
    unused_settings = ("weight_decay", "muon_lr")  # they would treat a and b differently
    optimizer: str = flag("adam", "outer optimizer", choices=("adam", "sgd"))
    w_clean: float = flag(1.0, "multiplies the learning rate of the clean term")
    w_adv: float = flag(1.0, "multiplies the learning rate of the adversarial term")


def build_model(config: Config) -> nn.Module:
    """The standard model, whose weights are a, with further parameters b at zero."""
    model = common.build_model(config)
    model.b = nn.ParameterDict({name.replace(".", "_"): torch.zeros_like(p) for name, p in model.named_parameters()})
    return model


def split_params(params: Params) -> tuple[Params, Params]:
    """Return a and b, both under the names of θ."""
    a = {name: p for name, p in params.items() if not name.startswith("b.")}
    return a, {name: params["b." + name.replace(".", "_")] for name in a}


def add_params(a: Params, b: Params) -> Params:
    return {name: a[name] + b[name] for name in a}


@torch.no_grad()
def step_and_merge(model: nn.Module, optimizer: torch.optim.Optimizer, config: Config) -> None:
    """Step, scale the two updates, and add b to a. A checkpoint then holds θ under its standard names."""
    a, b = split_params(dict(model.named_parameters()))
    previous = {name: p.clone() for name, p in a.items()}
    optimizer.step()
    for name in a:
        a[name].copy_(previous[name].lerp(a[name], config.w_clean) + config.w_adv * b[name])
        b[name].zero_()


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    return its_maml.adapt(model, split_params(params)[0], images, labels, steps, config)


def task_loss(model: nn.Module, params: Params, task: Task, noise: Tensor, config: Config) -> Losses:
    """ITS-MAML's terms, unweighted. The clean term has a gradient only for a, and the adversarial one only for b."""
    a, b = split_params(params)
    inner_loop = (task.support, task.support_labels, config.inner_steps, config)
    adapted_through_a = its_maml.adapt(model, add_params(a, common.detach(b)), *inner_loop)
    adapted_through_b = its_maml.adapt(model, add_params(common.detach(a), b), *inner_loop)
    clean_logits = functional_call(model, adapted_through_b, task.query) if config.adv_loss == "kl" else None

    def adversarial_loss(images: Tensor) -> Tensor:
        logits = functional_call(model, adapted_through_b, images)
        return F.cross_entropy(logits, task.query_labels) if clean_logits is None else common.kl(clean_logits, logits)

    attack_settings = (config.eps_train, config.attack_steps_train, config.step_size_train)
    adversarial_queries = common.pgd(adversarial_loss, task.query, noise, *attack_settings)
    return {
        "clean": F.cross_entropy(functional_call(model, adapted_through_a, task.query), task.query_labels),
        "adversarial": adversarial_loss(adversarial_queries),
    }


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt, build_model(config))
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        losses = run.backward(task_loss, tasks, run.rand_like(tasks.query))
        step_and_merge(run.model, run.optimizer, config)
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
