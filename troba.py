"""TROBA: learn robust features that transfer to unseen domains.
Two augmented views of a task adapt two encoders. An attack moves the features of each view away from the other view's,
and the loss maximizes the similarity of the two adversarial views.

    θn  = θ after an inner step on tn(S), with the head frozen                       for views n = 1, 2
    Qn* = adversarial tn(Q), whose features under θn are far from the other view's   (Eq. 1)
    minimize  Σn [CE(tn(Q); θn) + β KL(tn(Q) || Qn*; θn)] + 1 - cos(z1*, z2*)        (Eq. 3)

S is a task's support set of a few labeled images, Q its queries, tn a random augmentation, and zn* the features of
Qn* under θn. CE is the cross-entropy, and KL the divergence between two predictions. docs/troba.md lists each
departure from the paper.

Paper: "Few-shot Transferable Robust Representation Learning via Bilevel Attacks", Algorithm 1.
https://arxiv.org/abs/2210.10485

    python troba.py --dataset cifarfs --test_dataset cifarfs miniimagenet cub flowers cars
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad

import common
import data
from common import Losses, Params, Results, flag
from data import Task

SOLARIZE = (0.0, 0.2)  # in each view, the probability that an image's bright pixels are inverted


@dataclass(kw_only=True)
class Config(common.Config):
    """The defaults are the paper's, unless a comment says otherwise. --help also lists the common settings."""

    method = "troba"
    unused_settings = ("head",)  # it is frozen in the inner loop, so from zero nothing would adapt
    backbone: str = "resnet12"
    image_size: int = 32
    k_train: int = 5
    k_test: tuple[int, ...] = (5,)
    steps: int = 15_000  # 300 epochs of 200 tasks
    meta_batch: int = 4
    optimizer: str = "muon"  # the paper has SGD, with which our runs stay at chance
    eps_train: float = 8.0
    attack_steps_train: int = 7
    step_size_train: float = 0.25
    attacks: tuple[str, ...] = ("pgd", "cw")  # the paper has PGD alone, which can stall on a confident model
    eps_test: float = 8.0
    attack_steps_test: int = 20
    step_size_test: tuple[float, ...] = (0.1, 0.25)  # as fractions of eps: the paper's small step, and a larger one
    test_tasks: int = 400
    val_tasks: int = 100

    meta_learner: str = flag(
        "metasgd", "metasgd learns the inner learning rates", choices=("metasgd", "maml", "fomaml")
    )
    inner_steps: int = flag(None, "inner steps in training: 1, or 3 with fomaml (first-order MAML)")
    inner_steps_test: int = flag(None, "inner steps in tests; as in training by default", "test")
    inner_lr: float = flag(None, "inner learning rate. With metasgd it starts at 1 for a ResNet, else at 0.1")
    first_order: bool = flag(None, "treat the inner gradients as constants; fomaml implies it")
    meta_lr: float = flag(None, "outer learning rate: 0.003 with muon, else 0.005 (0.001 on miniImageNet)")
    weight_decay: float = flag(None, "L2 penalty in the outer optimizer: 1e-4 with sgd, else 0")

    beta: float = flag(6.0, "weight of the KL term", low=0)
    w_ssl: float = flag(1.0, "weight of the cosine term; 0 leaves it out", low=0)
    temperature: float = flag(0.5, "temperature of the attack's contrastive loss", low=0.001)
    crop: float = flag(0.5, "minimum fraction of the area that a crop keeps; the paper has 0.08", low=0.01, high=1)
    image_only: bool = flag(False, "adapt one encoder on both views, as in the paper's Algorithm 2")
    train_attack: str = flag("instance", "attack the features, or the class labels", choices=("instance", "class"))
    adv_loss: str = flag("kl", "ce replaces CE + β KL by the adversarial cross-entropy", choices=("kl", "ce"))

    def resolve_defaults(self) -> None:
        """The paper's Appendix C.3, by meta-learner. Its outer learning rates are for SGD, and Muon keeps its own."""
        super().resolve_defaults()
        inner_steps, inner_lr = {
            # The paper starts Meta-SGD at `paper_lr`. ResNet-12 stays at chance from there, and also from 0.1.
            "metasgd": (1, 1.0 if self.backbone.startswith("resnet") else 0.1),
            "maml": (1, 0.08),
            "fomaml": (1, 0.4) if self.backbone == "resnet18" else (3, 0.2),
        }[self.meta_learner]
        paper_lr = 0.001 if self.dataset == "miniimagenet" else 0.005
        uses_sgd = self.optimizer == "sgd"
        self.set_default("inner_steps", inner_steps)
        self.set_default("inner_steps_test", self.inner_steps)
        self.set_default("inner_lr", paper_lr if self.backbone.startswith(common.TIMM_PREFIX) else inner_lr)
        self.set_default("first_order", self.meta_learner == "fomaml")
        self.set_default("meta_lr", 0.3 if uses_sgd and self.meta_learner != "metasgd" else paper_lr)
        self.set_default("weight_decay", 1e-4 if uses_sgd else 0.0)
        if self.meta_learner == "fomaml" and not self.first_order:
            raise data.InputError("--meta_learner fomaml is first order: remove --no-first_order")

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if self.adv_loss == "ce":
            inactive["beta"] = "with --adv_loss ce"
        if self.train_attack == "class":
            inactive["temperature"] = "with --train_attack class"
        return inactive


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    """The inner loop, θ to θn: `steps` updates on `images` (image, C, H, W) and `labels`. The head is frozen."""
    encoder = {name: p for name, p in params.items() if name.startswith("encoder.")}
    learning_rates = {name: params.get(f"rates.{get_rate_key(name)}", config.inner_lr) for name in encoder}

    def support_loss(encoder: Params) -> Tensor:
        return F.cross_entropy(functional_call(model, params | encoder, images), labels)

    for _ in range(steps):
        grads = grad(support_loss)(encoder)
        grads = common.detach(grads) if config.first_order else grads
        encoder = {name: p - learning_rates[name] * grads[name] for name, p in encoder.items()}
    return params | encoder


def task_loss(model: nn.Module, params: Params, task: Task, noise: "list[Noise]", config: Config) -> Losses:
    """The terms of Eq. 3 for one task. Their sum is minimized. Each list has an entry for each view n."""
    views = (0, 1)
    labels = task.query_labels
    supports = [data.augment(task.support, noise[n].support, SOLARIZE[n], config.crop) for n in views]  # tn(S)
    queries = [data.augment(task.query, noise[n].query, SOLARIZE[n], config.crop) for n in views]  # tn(Q)
    adapted = adapt_to_views(model, params, supports, task.support_labels, config)  # θn

    terms = []
    features = []
    for n in views:
        adversarial = bilevel_attack(model, adapted[n], queries[n], queries[1 - n], labels, noise[n].start, config)
        adversarial_features, adversarial_logits = encode_images(model, adapted[n], adversarial)  # of Qn*
        terms.append(trades(model, adapted[n], queries[n], adversarial_logits, labels, config))  # CE and β KL
        features.append(adversarial_features)  # zn*

    summed = {name: terms[0][name] + terms[1][name] for name in terms[0]}
    return summed | {"cosine": config.w_ssl * (1 - F.cosine_similarity(features[0], features[1]).mean())}


def adapt_to_views(
    model: nn.Module, params: Params, views: list[Tensor], labels: Tensor, config: Config
) -> list[Params]:
    """The adapted weights for each view of the support set."""
    if config.image_only:
        return [adapt(model, params, torch.cat(views), labels.repeat(2), config.inner_steps, config)] * 2
    return [adapt(model, params, view, labels, config.inner_steps, config) for view in views]


def contrastive_loss(features: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The NT-Xent loss of `features` and `targets`, each (image, feature): a row's positive is its other view."""
    both = F.normalize(torch.cat([features, targets]), dim=1)  # (2 * image, feature)
    index = torch.arange(len(both), device=both.device)
    similarity = (both @ both.T / temperature).masked_fill(index[:, None] == index, -torch.inf)
    return F.cross_entropy(similarity, index.roll(len(features)))


def bilevel_attack(
    model: nn.Module, adapted: Params, view: Tensor, other: Tensor, labels: Tensor, start: Tensor, config: Config
) -> Tensor:
    """Eq. 1: perturb `view` (image, C, H, W) so that its features under `adapted` leave those of the `other` view.

    `start` is the uniform noise of the random start. `labels` are used only with --train_attack class.
    """
    targets = encode_images(model, common.detach(adapted), other)[0] if config.train_attack == "instance" else None

    def loss(images: Tensor) -> Tensor:
        features, logits = encode_images(model, adapted, images)
        if targets is None:
            return F.cross_entropy(logits, labels)
        return contrastive_loss(features, targets, config.temperature)

    return common.pgd(loss, view, start, config.eps_train, config.attack_steps_train, config.step_size_train)


def trades(
    model: nn.Module, adapted: Params, view: Tensor, adversarial_logits: Tensor, labels: Tensor, config: Config
) -> Losses:
    """The TRADES loss: the cross-entropy on the clean `view`, and β KL to `adversarial_logits` (image, way)."""
    if config.adv_loss == "ce":
        return {"adversarial": F.cross_entropy(adversarial_logits, labels)}
    logits = functional_call(model, adapted, view)
    return {
        "clean": F.cross_entropy(logits, labels),
        "adversarial": config.beta * common.kl(logits, adversarial_logits),
    }


def encode_images(model: nn.Module, params: Params, images: Tensor) -> tuple[Tensor, Tensor]:
    """Features (image, feature) and logits (image, way), from one pass."""
    features = functional_call(model, params, images, {"features": True})
    head = {name.removeprefix("head."): p for name, p in params.items() if name.startswith("head.")}
    return features, functional_call(model.get_submodule("head"), head, features)


def get_rate_key(name: str) -> str:
    return name.replace(".", "_")  # a key of a ParameterDict cannot contain a dot


def build_model(config: Config) -> nn.Module:
    """The standard classifier. Meta-SGD adds a learned inner learning rate for each weight of the encoder."""
    model = common.build_model(config)
    if config.meta_learner == "metasgd":
        weights = model.encoder.named_parameters("encoder")
        rates = [(get_rate_key(name), torch.full_like(p, config.inner_lr)) for name, p in weights]
        model.rates = nn.ParameterDict(rates)
    return model


class Noise(NamedTuple):
    """The random samples of one view."""

    support: Tensor  # (support, AUGMENT_DRAWS)
    query: Tensor  # (query, AUGMENT_DRAWS)
    start: Tensor  # (query, C, H, W), the attack's random start


def draw_noise(run: common.Learner, tasks: Task) -> list[Noise]:
    """Sample each image's augmentation and random start from `run`, for both views of `tasks`."""
    support_shape = (tasks.support.shape[1], data.AUGMENT_DRAWS)
    query_shape = (tasks.query.shape[1], data.AUGMENT_DRAWS)
    return [Noise(run.rand(*support_shape), run.rand(*query_shape), run.rand_like(tasks.query)) for _ in range(2)]


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt, build_model(config))
    for _ in run.steps():  # also validates and saves
        tasks = run.sample_tasks()  # images are (task, image, C, H, W)
        noise = draw_noise(run, tasks)
        losses = run.backward(task_loss, tasks, noise)  # the mean over tasks, with its gradient in .grad
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
