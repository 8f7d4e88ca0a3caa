"""A robust few-shot baseline with no inner loop, which is in neither paper.
It trains one classifier on all training classes. At test time, a query is assigned the nearest support class mean.

    minimize  CE(X) + w_adv CE(X*)    where the logits are cosines, and X* is the adversarial batch

    python -m studies.class_means --dataset cifarfs
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import common
import data
from common import Losses, Params, Results, flag
from data import InputError, Task
from studies.protonet import class_means

# It changes no prediction, only the loss that PGD maximizes. At the training scale the softmax saturates, PGD stalls
# on confident images, and robustness is overestimated. Of 1, 3 and 20, PGD was strongest at 3 on validation.
TEST_SCALE = 3
SHIFT = 2  # pixels
# (horizontal flip, down, right) for each view of a support image
VIEWS = [(flip, y, x) for y, x in [(0, 0), (-SHIFT, 0), (SHIFT, 0), (0, -SHIFT), (0, SHIFT)] for flip in (0, 1)]


@dataclass(kw_only=True)
class Config(common.Config):
    """Extends `common.Config`; --help lists all settings."""

    method = "class_means"
    unused_settings = ("head", "k_train", *common.INNER_LOOP_SETTINGS)
    steps: int = 6000
    inner_steps: int = 0
    meta_lr: float = 0.003
    schedule: str = "cosine"
    meta_batch: int = flag(1, "batches in an update, with separate BatchNorm statistics")
    batch: int = flag(100, "images in a batch", low=2)
    width: int = flag(1, "multiplies the channels of conv4", low=1)
    scale: float = flag(15.0, "multiplies the cosines in training", low=0.001)
    w_adv: float = flag(1.0, "weight of the adversarial loss", low=0)
    augment: bool = flag(False, "randomly flip and shift the training images")
    views: int = flag(1, "flipped and shifted views of each support image", "test", low=1, high=len(VIEWS))
    space: str = flag("features", "space in which distances are measured", "test", choices=("features", "logits"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width > 1 and self.backbone not in ("conv4", "conv4_rmaml"):
            raise InputError(f"--width widens conv4 only, not {self.backbone}")


class CosineClassifier(nn.Module):
    """An encoder, a head over the training classes, and buffers for one task's class means."""

    center: Tensor
    means: Tensor

    def __init__(self, encoder: nn.Module, class_count: int, channels: int, config: Config) -> None:
        super().__init__()
        self.encoder = torch.func.replace_all_batch_norm_modules_(encoder)
        self.config = config
        with torch.no_grad():
            feature_count = encoder(torch.zeros(2, channels, config.image_size, config.image_size))[0].numel()
        self.head = nn.Parameter(0.05 * torch.randn(class_count, feature_count))
        for name in ("center", "means"):  # `adapt` supplies them
            self.register_buffer(name, torch.empty(0), persistent=False)

    def forward(self, images: Tensor, features: bool = False) -> Tensor:
        """(image, C, H, W) to a task's logits (image, way), or to features (image, feature)."""
        encoded = self.encoder(images).flatten(1).to(images.dtype)
        if features:
            return encoded
        return TEST_SCALE * compute_cosines(project_features(encoded, self.head, self.config) - self.center, self.means)


def project_features(features: Tensor, head: Tensor, config: Config) -> Tensor:
    """The space "logits" keeps only the directions on which the training loss depends: (image, training class)."""
    if config.space == "features":
        return features
    logits = features @ F.normalize(head).T
    return logits - logits.mean(1, keepdim=True)  # the softmax ignores a constant offset


def compute_cosines(features: Tensor, head: Tensor) -> Tensor:
    """(image, feature) and (class, feature) to (image, class)."""
    return F.normalize(features) @ F.normalize(head).T


def build_model(config: Config) -> CosineClassifier:
    channels = data.info(config.dataset).channels
    if config.eval:  # a test needs no training split on disk
        class_count = common.run_on_rank_zero(lambda: len(common.load_checkpoint(config.eval)["model"]["head"]))
    else:
        class_count = len(common.SplitLoader(config).load_split(config.dataset, "train").classes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if config.backbone in ("conv4", "conv4_rmaml"):
            encoder = common.conv4(channels, config.image_size, config.width, padded=config.backbone == "conv4")
        else:
            encoder = common.build_model(config).encoder
        return CosineClassifier(encoder, class_count, channels, config).to(memory_format=torch.channels_last)


def flip_and_shift(images: Tensor, transforms: Tensor) -> Tensor:
    """Flip and shift (image, C, H, W) by `transforms`, (image, 3) as in VIEWS. The padding replicates edge pixels."""
    size = images.shape[-1]
    flip, down, right = transforms[:, :, None].unbind(1)
    pixels = torch.arange(size, device=images.device)
    rows = (pixels - down).clamp(0, size - 1)  # (image, size)
    columns = (pixels - right).clamp(0, size - 1)
    columns = torch.where(flip == 1, size - 1 - columns, columns)
    image_indices = torch.arange(len(images), device=images.device)
    return images.movedim(1, -1)[image_indices[:, None, None], rows[:, :, None], columns[:, None]].movedim(-1, 1)


def adapt(model: nn.Module, params: Params, images: Tensor, labels: Tensor, steps: int, config: Config) -> Params:
    """The class means, relative to the mean of the entire support set."""
    transforms = torch.tensor(VIEWS[: config.views], device=images.device).repeat_interleave(len(images), 0)
    images = flip_and_shift(torch.cat([images] * config.views), transforms)
    labels = labels.repeat(config.views)
    points = project_features(functional_call(model, params, images, {"features": True}), params["head"], config)
    center = points.mean(0)
    return params | {"center": center, "means": class_means(points - center, labels, config.n_way)}


def sample_batches(run: common.Learner, config: Config) -> tuple[Task, Tensor]:
    """This step's batches, as tasks with no support set whose labels are training classes, and their noise."""
    split = run.split
    keys = [(config.seed, run.step, i) for i in common.get_rank_indices(config.meta_batch)]
    generators = [data.generator("batch", *key, device=run.device) for key in keys]
    samples = data.uniform(generators, config.batch, 4)  # the image's index, then its transform
    indices = (samples[..., 0] * len(split.rows)).long().to(split.rows.device)  # (task, image)
    labels = (torch.searchsorted(split.starts, indices, right=True) - 1).to(run.device)
    images = data.to_float(split.images[split.rows[indices]].to(run.device))
    if config.augment:
        transforms = torch.cat([2 * samples[..., 1:2], (2 * SHIFT + 1) * samples[..., 2:] - SHIFT], -1).floor().long()
        images = flip_and_shift(images.flatten(0, 1), transforms.flatten(0, 1)).unflatten(0, indices.shape)
    return Task(images[:, :0], labels[:, :0], images, labels), common.rand_like(images, generators)


def task_loss(model: nn.Module, params: Params, task: Task, noise: Tensor, config: Config) -> Losses:
    """The terms of one batch's objective. Their sum is minimized."""

    def compute_loss(images: Tensor) -> Tensor:
        features = functional_call(model, params, images, {"features": True})
        return F.cross_entropy(
            config.scale * compute_cosines(features - features.mean(0), params["head"]), task.query_labels
        )

    adversarial_images = common.pgd(
        compute_loss, task.query, noise, config.eps_train, config.attack_steps_train, config.step_size_train
    )
    return {"clean": compute_loss(task.query), "adversarial": config.w_adv * compute_loss(adversarial_images)}


def main(config: Config) -> Results:
    run = common.Run(config, adapt, build_model(config))
    for _ in run.steps():  # also validates on few-shot tasks, and saves
        losses = run.backward(task_loss, *sample_batches(run, config))
        run.optimizer.step()
        run.log(losses)
    return run.test()


if __name__ == "__main__":
    with common.one_line_errors():
        main(common.parse(Config))
