"""A strong and cheap baseline, which is in neither paper: adversarial querying with a closed-form head.
Only a linear head adapts, by ridge regression on the support set's features, so there is no inner loop to unroll.

    W = argmin ‖(Z - mean Z) W - Y‖² + λ ‖W‖²    for the support set's features Z and one-hot labels Y
    minimize  CE(Q*; W) / 2 + mean over shots j of CE(Q*; Wj) / 2

where Wj is solved from the j-th image of each class alone, and Q* is adversarial Q, generated against this same loss.
--beta adds β KL(Q ‖ Q*), as in TRADES, with the same mixture of heads.

The head is from "Meta-learning with differentiable closed-form solvers", https://arxiv.org/abs/1805.08136
The loss is from "Adversarially Robust Few-Shot Learning: A Meta-Learning Approach", https://arxiv.org/abs/1910.00982

    python -m studies.ridge --dataset cifarfs    # or miniimagenet, or omniglot: each has its own defaults
    python -m studies.ridge --dataset cub --backbone timm/resnet18.a1_in1k --steps 0    # a frozen pretrained encoder
"""

import itertools
import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
import data
from common import Losses, Params, Results, flag
from data import InputError, Task

DEFAULTS = {
    "steps": 2500,
    "n_way_train": 10,
    "k_train": 3,
    "n_query": 6,
    "augment": True,
    "n_query_test": 0,
    "test_tasks": 1000,
}
DATASET_DEFAULTS: dict[str, dict[str, object]] = {  # these override DEFAULTS
    "miniimagenet": {
        "steps": 4000,
        "widths": (32, 64, 128, 192, 256),  # half the time of the default widths
        "eps_train": 2.5,
        "n_query_test": 2,
        "test_tasks": 600,
    },
    "omniglot": {"steps": 2000, "n_way_train": 20, "k_train": 2, "n_query": 3, "augment": False, "n_query_test": 3},
}


@dataclass(kw_only=True)
class Config(common.Config):
    """Extends `common.Config`; --help lists all settings."""

    method = "ridge"
    unused_settings = ("head", *common.INNER_LOOP_SETTINGS)
    architecture_settings = ("backbone", "widths")
    steps: int = flag(None, "outer steps: 2500, or the dataset's; 0 tests a frozen encoder", "test")
    meta_batch: int = 1
    k_train: int = flag(None, "support images per class in training: 3, or the dataset's")
    n_query: int = flag(None, "queries per class in training: 6, or the dataset's")
    inner_steps: int = 0
    optimizer: str = "muon"
    val_every: int = flag(None, "steps between validations; only the last by default", "test")
    val_tasks: int = 50
    backbone: str = flag("custom", "encoder; custom is this script's, and timm/NAME is pretrained", choices=None)
    widths: tuple[int, ...] = flag(
        None,
        "channels of each block of the custom encoder: 48 96 192 256, and 384 from 64 px up, or the dataset's",
        low=1,
        high=4096,
    )
    n_way_train: int = flag(None, "maximum classes per training task: 10 (Omniglot 20)", low=2, high=1000)
    augment: bool = flag(None, "flip training images horizontally, and shift them by up to 2 pixels; not on Omniglot")
    beta: float = flag(0.0, "weight of the KL term", low=0)
    mirror: bool = flag(False, "test with the mean features of each image and its horizontal flip", "test")
    average: float = flag(
        0.99, "decay of the exponential moving average of the weights, which is tested", low=0, high=1
    )

    def resolve_defaults(self) -> None:
        for name, value in (DEFAULTS | DATASET_DEFAULTS.get(self.dataset, {})).items():
            self.set_default(name, value)
        super().resolve_defaults()
        self.set_default("val_every", max(self.steps, 1))  # the learning rate decays to zero, so the last is best
        self.set_default("widths", (48, 96, 192, 256, 384) if self.image_size >= 64 else (48, 96, 192, 256))
        if self.backbone != "custom":
            common.Config.get_field_specs()["backbone"].validate(self.backbone)

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if self.backbone == "custom":
            inactive["bn"] = "with the custom encoder, which has running statistics"
        else:
            inactive["widths"] = f"with --backbone {self.backbone}"
        if not self.steps:
            inactive |= dict.fromkeys(("n_way_train", "n_query", "augment", "beta", "average"), "with --steps 0")
        return inactive


class Network(nn.Module):
    """An encoder, with buffers for one task's head."""

    center: Tensor
    weights: Tensor

    def __init__(self, encoder: nn.Module, input_mean: float, average_flips: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.input_mean = input_mean
        self.average_flips = average_flips
        self.log_penalty = nn.Parameter(torch.tensor(0.0))
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))
        for name in ("center", "weights"):  # `adapt` supplies them
            self.register_buffer(name, torch.empty(0), persistent=False)

    def forward(self, images: Tensor, features: bool = False, test: bool = True) -> Tensor:
        """Map (image, C, H, W) to a task's logits (image, way), or to features (image, feature) of norm near 1."""
        encoded = common.flatten_features(self.encoder(images - self.input_mean))
        if self.average_flips and test:
            encoded = (encoded + self.encoder(images.flip(-1) - self.input_mean).flatten(1)) / 2
        encoded = encoded.to(images.dtype) / math.sqrt(encoded.shape[1])
        return encoded if features else (encoded - self.center) @ self.weights


def build_model(config: Config) -> Network:
    """The custom encoder keeps running statistics, so that each prediction is independent of the other queries."""
    if config.backbone != "custom":
        return Network(common.build_model(config).encoder, 0.0, config.mirror)
    max_block_count = int(math.log2(config.image_size))  # each block halves the side
    if not 0 < len(config.widths) <= max_block_count:
        raise InputError(f"at {config.image_size} px, --widths takes 1 to {max_block_count} values")
    channels = data.info(config.dataset).channels
    layers = [nn.Conv2d(channels, config.widths[0], 4, 2, 1, bias=False), nn.BatchNorm2d(config.widths[0])]
    for n_in, n_out in itertools.pairwise(config.widths):
        layers += [nn.SiLU(), nn.Conv2d(n_in, n_out, 3, 1, 1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(n_out)]
    return Network(nn.Sequential(*layers).to(memory_format=torch.channels_last), 0.5, config.mirror)


def solve_head(params: Params, features: Tensor, labels: Tensor, n_way: int) -> Params:
    """Ridge regression. With fewer images than features, W = Zᵀ (Z Zᵀ + λ I)⁻¹ Y is the smaller system."""
    center = features.mean(0)
    z = features - center  # (image, feature)
    y = F.one_hot(labels, n_way).to(features.dtype)  # (image, way)
    identity = torch.eye(len(features), device=features.device, dtype=features.dtype)
    system = z @ z.T + params["log_penalty"].exp() * identity
    # The system is never singular, and `solve` would synchronize with the GPU to check that.
    weights = z.T @ torch.linalg.solve_ex(system, y).result  # (feature, way)
    return {"center": center, "weights": params["log_scale"].exp() * F.normalize(weights, dim=0)}


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    """One ridge regression, instead of an inner loop."""
    features = functional_call(model, params, images, {"features": True})
    return params | solve_head(params, features, labels, config.n_way)


def flip_and_shift(images: Tensor, samples: Tensor) -> Tensor:
    """Augment `images` (image, C, H, W) by `samples` (image, 3) in [0, 1). The padding replicates edge pixels."""
    size = images.shape[-1]
    top, left = (5 * samples[:, 1:]).long().T
    padded = F.pad(torch.where(samples[:, :1, None, None] < 0.5, images.flip(-1), images), [2] * 4, "replicate")
    crops = padded.unfold(2, size, 1).unfold(3, size, 1)  # (image, C, 5, 5, H, W)
    return crops[torch.arange(len(images), device=images.device), :, top, left]


def task_loss(model: nn.Module, params: Params, task: Task, noise: list[Tensor], config: Config) -> Losses:
    """The terms of one task's objective. `noise` holds the attack's start, and the support and query augmentations."""
    shot_count = config.k_train
    n_way = len(task.support) // shot_count
    support = flip_and_shift(task.support, noise[1]) if config.augment else task.support
    query = flip_and_shift(task.query, noise[2]) if config.augment else task.query

    def encode_images(images: Tensor) -> Tensor:
        return functional_call(model, params, images, {"features": True, "test": False})

    def compute_logits(support_features: Tensor, query_features: Tensor) -> Iterator[Tensor]:  # under W, then each Wj
        for rows in [slice(None), *(slice(j, None, shot_count) for j in range(shot_count))]:  # ordered by class
            head = solve_head(params, support_features[rows], task.support_labels[rows], n_way)
            yield (query_features - head["center"]) @ head["weights"]

    def mix_losses(all_shots: Tensor, *single_shots: Tensor) -> Tensor:
        return (all_shots + sum(single_shots) / shot_count) / 2

    def compute_loss(support_features: Tensor, query_features: Tensor) -> Tensor:
        logits = compute_logits(support_features, query_features)
        return mix_losses(*(F.cross_entropy(head_logits, task.query_labels) for head_logits in logits))

    def attack_loss(images: Tensor) -> Tensor:
        return compute_loss(fixed_support_features, encode_images(images))

    model.eval()  # the attack uses the running statistics, as a test does
    with torch.no_grad():
        fixed_support_features = encode_images(support)
    attack_settings = (config.eps_train, config.attack_steps_train, config.step_size_train)
    adversarial_queries = common.pgd(attack_loss, query, noise[0], *attack_settings)
    model.train()
    batches = [support, adversarial_queries, query] if config.beta else [support, adversarial_queries]
    features = encode_images(torch.cat(batches)).split([len(images) for images in batches])
    losses = {"adversarial": compute_loss(features[0], features[1])}
    if config.beta:
        clean_logits = compute_logits(features[0], features[2])
        adversarial_logits = compute_logits(features[0], features[1])
        losses["kl"] = config.beta * mix_losses(*map(common.kl, clean_logits, adversarial_logits))
    return losses


def main(config: Config) -> Results:
    """Run the outer loop and then the test, and return the content of results.json."""
    torch.manual_seed(config.seed)
    run = common.Run(config, adapt, build_model(config))
    if config.optimizer == "muon":
        run.optimizer = common.Muon(run.model, config.muon_lr, config.meta_lr, config.weight_decay, rounds=3)
    run.tested = deepcopy(run.model)
    for step in run.steps():  # also validates and saves
        tasks = run.sample_tasks(n_way=min(config.n_way_train, len(run.split.classes)))
        noise = [run.rand_like(tasks.query), run.rand(tasks.support.shape[1], 3), run.rand(tasks.query.shape[1], 3)]
        losses = run.backward(task_loss, tasks, noise)
        run.optimizer.step()
        for average, current in zip(run.tested.state_dict().values(), run.model.state_dict().values(), strict=True):
            if average.is_floating_point():  # a short run averages its last tenth, and not its initial weights
                average.lerp_(current, max(1 - config.average, 10 / (step + 9)))
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
