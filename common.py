"""The code that all methods have in common. Section 1 is the mathematics, and the other sections execute it.

    1. backbones, attacks, evaluation    2. configuration    3. optimizers    4. distributed
    5. checkpoints and results           6. fast path        7. model validation    8. training loop

Each section uses only the sections above it. docs/api.md lists the public names.
"""

import argparse
import ast
import ctypes
import importlib.util
import io
import itertools
import json
import linecache
import logging
import math
import os
import platform
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import MISSING, dataclass, field, fields
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType, NoneType
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, TypedDict, get_args, get_origin, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vjp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

import data
from data import InputError, Task, say

API_VERSION = 5  # studies/ checks this, because it may import a user's copy of this file

# ============================================================================== 1. backbones, attacks, evaluation

Params = dict[str, Tensor]  # weights by name, as `functional_call` takes them
Losses = dict[str, Tensor]  # the scalar terms of an objective. Their sum is minimized; a "metric/NAME" is only logged
Predict = Callable[[Tensor], Tensor]  # images (image, C, H, W) to logits (image, way), or to a scalar loss
Fit = Callable[[Tensor, Tensor], Predict]  # support images and labels to an adapted model
Adapt = Callable[..., Params]  # a script's adapt(model, params, images, labels, steps, config)
TaskLoss = Callable[..., Losses]  # a script's task_loss(model, params, task, noise, config)
Attack = Callable[..., "Tensor | Attacked | Task"]  # (predict, task, noise, config) to queries, or to a complete task


class Classifier(nn.Module):
    """Any `encoder` with a linear `head` for `n_way` classes, on images of `channels` x `size` x `size` in [0, 1].

    A BatchNorm layer with trained running statistics keeps them fixed. An untrained one uses each batch's statistics.
    """

    channels_last = False  # a faster memory format, for encoders that are known to support it

    def __init__(self, encoder: nn.Module, n_way: int, channels: int, size: int) -> None:
        super().__init__()
        self.encoder = encoder
        for layer in encoder.modules():
            running_mean = getattr(layer, "running_mean", None)
            if running_mean is not None and not running_mean.any():  # untrained
                torch.func.replace_all_batch_norm_modules_(layer)
        self.head = nn.Linear(count_features(encoder, channels, size), n_way)
        self.train()

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        for layer in self.modules():  # updated running statistics would leak from one task into the next
            if getattr(layer, "running_mean", None) is not None:
                layer.training = False
        return self

    def forward(self, images: Tensor, features: bool = False) -> Tensor:
        """Map `images` (image, C, H, W) to logits (image, way), or with `features` to (image, feature)."""
        if self.channels_last:
            images = images.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        encoded = flatten_features(self.encoder(images)).to(images.dtype)
        return encoded if features else self.head(encoded)


def flatten_features(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise InputError(
            f"the encoder must return one tensor of features, not a {type(output).__name__}: "
            "disable its auxiliary outputs, or wrap it in a module that selects one"
        )
    return output.flatten(1)


@torch.no_grad()
def count_features(encoder: nn.Module, channels: int, size: int) -> int:
    """The length of the encoder's output for one image. This leaves `encoder` in eval mode."""
    weight = next(encoder.parameters(), torch.empty(0))
    try:
        output = encoder.eval()(weight.new_zeros(2, channels, size, size))
    except Exception as error:  # libraries report a fixed input size with several exception types
        raise InputError(
            f"the encoder fails on {channels}-channel images of --image_size {size}: {get_first_line(error)}"
        ) from error
    return flatten_features(output).shape[1]


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class BatchNorm(nn.BatchNorm2d):
    """BatchNorm with batch statistics on a (pixel, channel) view, for which the second derivative is much faster."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        flat = F.batch_norm(x.flatten(0, 2), None, None, self.weight, self.bias, training=True, eps=self.eps)
        return flat.view_as(x).movedim(-1, 1)


def conv4(channels: int, size: int, width: int = 1, padded: bool = True) -> nn.Module:
    """Build R-MAML's four-layer encoder for images of `channels` x `size` x `size`. Its ReLU precedes BatchNorm.

    `width` multiplies the channels of every layer. Below 32 px, `padded=False` gives R-MAML's unpadded network.
    """

    def make_block(n_in: int, n_out: int, kernel: int = 3, stride: int = 1, padding: int = 0) -> list[nn.Module]:
        return [nn.Conv2d(n_in, n_out, kernel, stride, padding), nn.ReLU(inplace=True), BatchNorm(n_out)]

    layers = []
    if size < 32 and padded:  # 256 features at 28 px
        n = 64 * width
        for n_in in (channels, n, n, n):
            layers += make_block(n_in, n, stride=2, padding=1)
    elif size < 32:  # it ends in a 1 x 1 feature map, which makes second-order gradients explode
        n = 64 * width
        for n_in in (channels, n, n):
            layers += make_block(n_in, n, stride=2)
        layers += make_block(n, n, kernel=2)
    elif size < 64:  # 512 features at 32 px
        n = 16 * width
        layers += [*make_block(channels, n, stride=2, padding=1), *make_block(n, n, padding=1), nn.MaxPool2d(2)]
        layers += [*make_block(n, 2 * n, padding=1), *make_block(2 * n, 2 * n, padding=1), nn.MaxPool2d(2)]
    else:  # 800 features at 84 px
        n = 32 * width
        for n_in, pool_stride in [(channels, 2), (n, 2), (n, 2), (n, 1)]:
            layers += [*make_block(n_in, n), nn.MaxPool2d(2, pool_stride)]
    return nn.Sequential(*layers)


def conv4_64(channels: int, size: int) -> nn.Module:
    """The standard four blocks of 64 channels. Pooling before the ReLU gives the same function with less work."""
    layers: list[nn.Module] = []
    for n_in in (channels, 64, 64, 64):
        layers += [nn.Conv2d(n_in, 64, 3, padding=1), BatchNorm(64), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers)


class Residual(nn.Module):
    def __init__(self, n_in: int, n_out: int, conv_count: int, activation: nn.Module, stride: int = 1) -> None:
        super().__init__()

        def make_conv(n_in: int, kernel: int, stride: int) -> list[nn.Module]:
            return [nn.Conv2d(n_in, n_out, kernel, stride, kernel // 2, bias=False), BatchNorm(n_out)]

        layers = make_conv(n_in, 3, stride)
        for _ in range(conv_count - 1):
            layers += [activation, *make_conv(n_out, 3, 1)]
        self.body = nn.Sequential(*layers)
        self.activation = activation
        self.shortcut = nn.Sequential(*make_conv(n_in, 1, stride)) if n_in != n_out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.body(x) + self.shortcut(x))


def resnet12(channels: int, size: int) -> nn.Module:
    """BOIL's ResNet-12."""
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise([channels, 64, 128, 256, 512]):
        layers += [Residual(n_in, n_out, 3, nn.LeakyReLU(0.1)), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


def resnet18(channels: int, size: int) -> nn.Module:
    """The CIFAR variant of ResNet-18: a 3 x 3 stem, and no initial pooling."""
    layers = [nn.Conv2d(channels, 64, 3, padding=1, bias=False), BatchNorm(64), nn.ReLU()]
    for n_in, n_out in itertools.pairwise([64, 64, 128, 256, 512]):
        layers += [Residual(n_in, n_out, 2, nn.ReLU(), stride=n_out // n_in), Residual(n_out, n_out, 2, nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


class TimmEncoder(nn.Module):
    """The timm model `name` with its input normalization, so that images stay in [0, 1] and eps keeps its meaning."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int, download_weights: bool) -> None:
        super().__init__()
        try:
            import timm  # an optional dependency

            pretrained_config = timm.get_pretrained_cfg(name, allow_unregistered=False)
            options: dict = {"img_size": size} if getattr(pretrained_config, "fixed_input_size", False) else {}
            network: Any = timm.create_model(name, pretrained=download_weights, num_classes=0, **options)
        except ImportError as error:
            raise InputError(f"--backbone timm/{name} needs timm ({error}): pip install timm") from error
        except Exception as error:  # timm and the model hub have no common base class
            raise InputError(
                f"cannot create --backbone timm/{name} at --image_size {size}: {get_first_line(error)}"
            ) from error
        self.network = network
        for statistic in ("mean", "std"):  # broadcasting gives a grayscale image three channels
            self.register_buffer(statistic, torch.tensor(network.pretrained_cfg[statistic])[:, None, None])
        for buffer_name, buffer in self.network.named_buffers():
            if buffer_name.endswith("running_mean") and not download_weights:
                buffer.fill_(1)  # Classifier would remove zero statistics, which the checkpoint is about to replace

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)


BUILTIN_BACKBONES: dict[str, Callable[[int, int], nn.Module]] = {
    "conv4": conv4,
    "conv4_rmaml": partial(conv4, padded=False),
    "conv4_64": conv4_64,
    "resnet12": resnet12,
    "resnet18": resnet18,
}
BACKBONES = dict(BUILTIN_BACKBONES)  # add a function from (channels, size) to an encoder, and --backbone accepts it
MIN_IMAGE_SIZES = {"conv4": 17, "conv4_rmaml": 23}
TIMM_PREFIX = "timm/"


def build_model(config: "Config") -> Classifier:
    """Build the `Classifier` that `config.backbone` and `config.head` specify, initialized from `config.seed`.

    An encoder that is not built in keeps its initial weights.
    """
    channels = data.info(config.dataset).channels
    size = config.image_size
    min_size = MIN_IMAGE_SIZES.get(config.backbone, 0)
    if size < min_size:
        raise InputError(f"{config.backbone} needs an --image_size of at least {min_size}, not {size}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if config.backbone in BACKBONES:
            encoder = BACKBONES[config.backbone](channels, size)
        else:
            encoder = TimmEncoder(config.backbone.removeprefix(TIMM_PREFIX), size, not config.loads_weights)
        model = Classifier(encoder, config.n_way, channels, size)
        is_builtin = BACKBONES.get(config.backbone) in BUILTIN_BACKBONES.values()
        for layer in model.modules() if is_builtin else [model.head]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
    if config.head == "zero":  # from a random head, θ can collapse to predicting one class for every image
        nn.init.zeros_(model.head.weight)
    return model


def trainable(model: nn.Module) -> Params:
    """Return θ: the parameters of `model` that require gradients, by name. Neither loop updates a frozen one."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def detach(params: Params) -> Params:
    """Return `params` with each tensor detached from the autograd graph."""
    return {name: p.detach() for name, p in params.items()}


def map_leaves(function: Callable, leaf_type: Any, tree: Any) -> Any:
    """Apply `function` to each instance of `leaf_type` in nested tuples, lists and dicts."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if isinstance(tree, dict):
        mapped = tree.copy()
        for key, value in tree.items():
            mapped[key] = map_leaves(function, leaf_type, value)
        return mapped
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, leaf_type, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def pick[T](batch: T, index: int) -> T:
    """Select task `index` from `batch`: index the first dimension of every tensor in nested tuples, lists and dicts."""
    return map_leaves(lambda tensor: tensor[index], Tensor, batch)


class Attacked(NamedTuple):
    """An attack's adversarial examples, `images` (image, C, H, W), and the boolean mask `blind` (image,).

    `blind` marks a zero or NaN input gradient. The attack cannot move such an image, so it counts as misclassified.
    """

    images: Tensor
    blind: Tensor


def pgd(loss: Predict, images: Tensor, noise: Tensor | None, eps: float, steps: int, step_size: float) -> Tensor:
    """Projected gradient descent: maximize the scalar `loss(images)` within the L∞ ball, and within [0, 1].

    `images` is (image, C, H, W) in [0, 1]. **`eps` is in units of 1/255, and `step_size` is a fraction of eps:** the
    usual eps of 8/255 with 10 `steps` of 2/255 is `eps=8, steps=10, step_size=0.25`. `noise` has the shape of `images`
    and is uniform in [0, 1); it gives the random start, and None starts at `images`. The result is detached.
    `attack` in studies/standalone.py takes other units: pixel values, as most libraries do.
    """
    return ascend(loss, images, noise, eps, steps, step_size, test=False).images


@torch.no_grad()
def ascend(
    loss: Predict, images: Tensor, noise: Tensor | None, eps: float, steps: int, step_size: float, test: bool = True
) -> Attacked:
    """Run `pgd` for evaluation, with the same parameters and units, and return `Attacked`.

    With `test`, this supports any differentiable model, and marks the images that have a zero or NaN input gradient.
    """
    if can_read_values(images):
        check_attack_units(images, eps, steps, step_size)
    radius = eps / 255
    has_no_gradient = images.new_zeros(len(images), dtype=torch.bool)
    low = (images - radius).clamp(min=0)
    high = (images + radius).clamp(max=1)
    adversarial = images if noise is None else (images - radius).add(noise, alpha=2 * radius).clamp(low, high)
    for _ in range(steps):
        gradient = compute_input_gradient(loss, adversarial, use_autograd=test)
        adversarial = adversarial.add(gradient.sign(), alpha=step_size * radius).clamp(low, high)
        if test and eps:
            has_no_gradient |= ~(gradient.abs().amax((1, 2, 3)) > 0)
    return Attacked(adversarial.detach(), has_no_gradient)


def compute_input_gradient(loss: Predict, images: Tensor, use_autograd: bool) -> Tensor:
    """torch.autograd supports any model. torch.func supports fewer, but it can be traced and nested in `grad`."""
    if torch.compiler.is_compiling() or not use_autograd:
        value, compute_vjp = vjp(loss, images)  # type: ignore[misc]
        return compute_vjp(torch.ones_like(value), retain_graph=False)[0]
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        value = loss(images).sum()
    if not value.requires_grad:
        return torch.zeros_like(images)
    return torch.autograd.grad(value, images, materialize_grads=True)[0]


def can_read_values(tensor: Tensor) -> bool:
    """False during tracing and CUDA graph capture, where reading a value would break the graph."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()))


def check_attack_units(images: Tensor, eps: float, steps: int, step_size: float) -> None:
    """Raise InputError for the units of other libraries, with which any model would appear robust."""
    # A small eps alone is valid, as in a warm-up. With a small step too, both are probably on the [0, 1] scale.
    if steps and 0 < eps < 0.5 and (step_size < 0.1 or steps * step_size < 0.5):
        raise InputError(
            f"eps={eps:.3g} with step_size={step_size:.3g} is almost no attack: eps is in units of 1/255 and step_size "
            "is a fraction of eps, so for 8/255 with steps of 2/255, pass eps=8 and step_size=0.25"
        )
    values = torch.func.debug_unwrap(images).detach()  # a tensor under vmap has no readable values
    tolerance = 0.5 / 255  # for rounding errors, as in interpolation
    if ((values < -tolerance) | (values > 1 + tolerance)).any():
        raise InputError(
            f"an attack needs images in [0, 1], not from {values.min():.3g} to {values.max():.3g}: "
            "normalize inside the model"
        )


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the largest wrong logit minus the true one, (image,), for `logits` (image, way) and `labels` (image,).

    Its mean is the loss of the Carlini-Wagner (CW) attack.
    """
    is_true_class = F.one_hot(labels, logits.shape[1]).bool()
    return logits.masked_fill(is_true_class, -math.inf).amax(1) - (logits * is_true_class).sum(1)


def attack_loss(name: str, predict: Predict, labels: Tensor, images: Tensor) -> Tensor:
    """Return the scalar that the test attack `name` maximizes: the mean margin for "cw", else the cross-entropy.

    `predict` maps `images` (image, C, H, W) to logits, and `labels` is (image,).
    """
    logits = predict(images)
    if name == "cw":
        return margins(logits, labels).mean()
    # Rescale so that the true class leads by at most 50. A larger lead underflows the softmax, and zeroes the gradient.
    scale = (-margins(logits.detach(), labels)[:, None] / 50).clamp(min=1)
    return F.cross_entropy(logits / scale, labels)


def kl(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Return KL(clean || adversarial) of two sets of logits (image, way), averaged over images. Neither is detached."""
    log_clean = clean.log_softmax(1)
    return (log_clean.exp() * (log_clean - adversarial.log_softmax(1))).sum(1).mean()


def attack_queries(predict: Predict, task: Task, noise: Tensor, config: "Config") -> dict[str, Attacked]:
    """The adversarial queries of each test attack. Each further step size adds a name such as "pgd@0.25"."""
    adversarial_queries = {}
    for name in config.attacks:
        attack = partial(ascend, partial(attack_loss, name, predict, task.query_labels), task.query)
        if name == "fgsm":
            adversarial_queries[name] = attack(None, config.eps_test, 1, 1.0)
            continue
        for index, step_size in enumerate(config.step_size_test):
            key = f"{name}@{step_size:g}" if index else name
            adversarial_queries[key] = attack(noise, config.eps_test, config.attack_steps_test, step_size)
    return adversarial_queries


class BatchNormOverride(TorchFunctionMode):
    """Redirect `F.batch_norm` to `replacement` in the current thread, so that no module has to be edited."""

    def __init__(self, replacement: Callable) -> None:
        self.replacement = replacement

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Tensor:
        return (self.replacement if func is F.batch_norm else func)(*args, **(kwargs or {}))


def compute_batch_norm_affines(model: nn.Module, params: Params, support: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The scale and shift, each (channel,), of every BatchNorm call on `support`, in call order."""
    affines = []

    def record_affine(  # the signature of F.batch_norm: during tracing, arguments arrive as the layer passed them
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:
            variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        affines.append((scale, shift))
        return apply_affine(x, scale, shift)

    with BatchNormOverride(record_affine):
        functional_call(model, params, support)
    return affines


def apply_affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return shift.addcmul(x.movedim(1, -1), scale).movedim(-1, 1)


def replay_batch_norm(affines: Iterable[tuple[Tensor, Tensor]]) -> BatchNormOverride:
    """A context in which successive BatchNorm calls apply successive `affines`."""
    remaining = iter(affines)
    return BatchNormOverride(lambda x, *_, **__: apply_affine(x, *next(remaining)))


def make_predictor(model: nn.Module, params: Params, support: Tensor, bn: str) -> Predict:
    """Return `model` with the weights `params`, as a function from images (image, C, H, W) to logits (image, way).

    With `bn="batch"`, BatchNorm uses the statistics of each input batch. With `bn="support"`, it uses those of the
    `support` images, so that each image's logits are independent of its batch.
    """
    if bn == "batch":
        return partial(functional_call, model, params)
    affines = compute_batch_norm_affines(model, params, support)

    def predict(images: Tensor) -> Tensor:
        with replay_batch_norm(affines):
            return functional_call(model, params, images)

    return predict


@torch.no_grad()  # torch.func.grad still works inside, but keeps no graph from one step to the next
def fit_predictor(
    model: nn.Module, params: Params, adapt: Adapt, config: "Config", images: Tensor, labels: Tensor
) -> Predict:
    """Adapt `params` of `model` to support `images` and `labels` as a test does, and return a predict function.

    This calls `adapt` for `config.inner_steps_test` steps, and takes BatchNorm's statistics as `config.bn` specifies.
    """
    adapted = adapt(model, detach(params), images, labels, config.inner_steps_test, config)
    return make_predictor(model, adapted, images, config.bn)


@torch.no_grad()
def compute_correct(predict: Predict, task: Task, images: Tensor) -> Tensor:
    """1 for each query that is classified correctly, else 0. NaN logits give NaN, where argmax would give a class."""
    logits = predict(images)
    return torch.where(logits.isfinite().all(1), (logits.argmax(1) == task.query_labels).float(), math.nan)


def compute_robust_correct(predict: Predict, task: Task, adversarial: Attacked) -> Tensor:
    """As `compute_correct`, but a query with a zero or NaN input gradient counts as misclassified."""
    images = torch.where(adversarial.blind[:, None, None, None], task.query, adversarial.images)
    return compute_correct(predict, task, images) * ~adversarial.blind


def score_task(fit: Fit, config: "Config", custom_attacks: dict[str, Attack], task: Task, noise: Tensor) -> Losses:
    """One task's accuracy: "clean", under each attack, and "worst", the per-image worst case over all of them."""
    predict = fit(task.support, task.support_labels)
    clean_correct = compute_correct(predict, task, task.query)
    adversarial_queries = attack_queries(predict, task, noise, config)
    correct = {name: compute_robust_correct(predict, task, queries) for name, queries in adversarial_queries.items()}
    for name, attack in custom_attacks.items():
        output = attack(predict, task, noise, config)
        if isinstance(output, Task):  # the attack also perturbs the support set
            correct[name] = compute_correct(fit(output.support, output.support_labels), task, output.query)
            continue
        if isinstance(output, Tensor):  # an attack that divides by a zero gradient returns NaN
            output = Attacked(output, output.isnan().any((1, 2, 3)))
        adversarial_queries[name] = output
        correct[name] = compute_robust_correct(predict, task, output)
    scores = {"clean": clean_correct}  # each (query,)
    if correct:
        scores["worst"] = torch.stack([clean_correct, *correct.values()]).amin(0)
        scores |= correct
    if adversarial_queries:
        scores["no_gradient"] = torch.stack([queries.blind for queries in adversarial_queries.values()]).any(0).float()
    return {name: values.mean() for name, values in scores.items()}


def sample_eval_task(
    split: data.Split, index: int, k_shot: int, config: "Config", device: torch.device
) -> tuple[Task, Tensor]:
    """Evaluation task `index` and its attack noise. They are independent of the seed and of the method."""
    n_query = config.get_test_query_count(k_shot)
    tasks = data.sample_tasks(split, [data.generator("evaluation", index)], config.n_way, k_shot, n_query, device)
    noise = rand_like(tasks.query, [data.generator("evaluation noise", index, device=device)])
    return pick((tasks, noise), 0)


def rand_like(images: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Return uniform noise in [0, 1) like `images` (task, image, C, H, W), with one of `generators` for each task."""
    channels_last_shape = images.movedim(-3, -1).shape[1:]
    return torch.empty_like(images).copy_(data.uniform(generators, *channels_last_shape).movedim(-1, -3))


def compute_mean_ci95(accuracies: Tensor) -> tuple[float, float]:
    """The mean of `accuracies` (task,) and the half-width of its 95% Student's t interval, both in percent."""
    percentages = 100 * accuracies.double()
    if not percentages.isfinite().all():
        raise InputError("adaptation gave NaN on an evaluation task: lower --inner_lr or --inner_steps_test")
    standard_error = percentages.std().item() / math.sqrt(len(percentages))
    return percentages.mean().item(), compute_t_quantile(len(percentages) - 1) * standard_error


@cache
def compute_t_quantile(degrees_of_freedom: float) -> float:
    """The 97.5% quantile of Student's t distribution, for ν = `degrees_of_freedom` of at least 1."""
    # With t = sqrt(ν) tan(angle), the density is proportional to cos(angle) ** (ν - 1) on [0, π/2).
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees_of_freedom)), 20_001)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    cumulative = density.cumsum() - (density + density[0]) / 2  # the trapezoidal rule
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(0.95 * cumulative[-1], cumulative, angles))


def sum_losses[T](losses: dict[str, T]) -> T:
    return sum(value for name, value in losses.items() if not name.startswith("metric/"))  # type: ignore


def check_scalar_losses(losses: Losses) -> None:
    for name, value in losses.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            description = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"the term '{name}' of task_loss must be a scalar tensor, not {description}")


def average_losses(losses_by_task: Sequence[Losses], task_count: int) -> Losses:
    """Each term's sum over tasks, divided by `task_count`. A term that a task omits counts as 0."""
    means: Losses = {}
    for losses in losses_by_task:
        for name, value in losses.items():
            means[name] = means.get(name, 0) + value.sum() / task_count
    return means


def backward(
    task_loss: TaskLoss, model: nn.Module, params: Params, tasks: Task, noise: object, config: "Config"
) -> Losses:
    """The eager meta-gradient: add the gradient of the mean task loss to `.grad`, and return each term's mean.

    This calls `task_loss(model, params, task, noise, config)` for each of the `config.meta_batch` `tasks`. `noise` is
    None, or tensors with a leading task dimension, which may be nested in tuples, lists and dicts. An inner loop
    cannot update BatchNorm's running statistics, so remove them with `torch.func.replace_all_batch_norm_modules_`.
    """
    losses_by_task = []
    for index in range(len(tasks.query)):
        losses = task_loss(model, dict(params), pick(tasks, index), pick(noise, index), config)
        check_scalar_losses(losses)
        loss = sum_losses(losses) / config.meta_batch
        if loss.requires_grad:
            loss.backward()  # through the queries, then back through each inner step to θ
        losses_by_task.append(detach(losses))
    return average_losses(losses_by_task, config.meta_batch)


# The mathematics ends here. The remaining sections determine how it is executed, and never what is computed.

# ============================================================================== 2. configuration

Settings = dict[str, Any]  # the values of a Config, by name
TRAINING_ATTACK_SETTINGS = ("eps_train", "attack_steps_train", "step_size_train")
TRAINING_LOOP_SETTINGS = ("steps", "val_every", "val_tasks", "log_every")
INNER_LOOP_SETTINGS = ("inner_steps", "inner_steps_test", "inner_lr", "first_order")
# The standard learning rates destroy pretrained features. docs/extending.md has the validation runs.
PRETRAINED_LRS = {"meta_lr": 1e-4, "muon_lr": 1e-3}
PRETRAINED_TRANSFORMER_LRS = {"meta_lr": 1e-5, "muon_lr": 1e-4, "inner_lr": 1e-4}  # any encoder without BatchNorm


class InactiveSettingError(InputError):
    """A setting was given, but would have no effect."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"--{name} has no effect {reason}: remove it")
        self.name = name


def flag(default: object, help: str, kind: str = "train", **limits: object) -> Any:
    """Declare a `Config` field with a `default` and a `help` text. The `limits` are `low`, `high` and `choices`.

    `kind` is "train" for a setting that is fixed once a run starts, as an ordinary dataclass field is. A "test" setting
    may change with --eval or --resume, and defaults to the checkpoint's. A "machine" setting is never read from one.
    """
    return field(default=default, metadata={"help": help, "kind": kind, **limits})


@dataclass
class FieldSpec:
    """The type, default, help text and limits of one `Config` field."""

    name: str
    value_type: Any = None
    container: Any = None  # tuple or list, if the field holds several values
    default: Any = None
    help: str = ""
    kind: str = "train"
    low: float | None = None
    high: float | None = None
    choices: Any = None

    def validate(self, value: Any) -> Any:
        """Return `value` in the field's type. Raise InputError if it has another type, or is outside the limits."""
        value = value.tolist() if hasattr(value, "tolist") else convert_numpy_scalars(value)
        if self.container is None:
            return self.validate_value(value)
        values = value if isinstance(value, list | tuple | range) else [value]
        if not values and self.name in ("k_test", "step_size_test", "test_dataset"):
            raise InputError(f"--{self.name} needs a value")
        return self.container(self.validate_value(item) for item in values)

    def validate_value(self, value: Any) -> Any:
        if {type(value), self.value_type} == {int, float} and value % 1 == 0:
            value = self.value_type(value)
        accepted_types = {bool: bool, int: int, float: float, str: str | os.PathLike}.get(self.value_type, object)
        is_valid = isinstance(value, accepted_types) and not (self.value_type is int and isinstance(value, bool))
        if not is_valid and value != self.default:  # a script's default may contradict its annotation
            raise InputError(f"--{self.name} must be of type {self.value_type.__name__}, not {value!r:.60}")
        if self.choices is not None and not self.is_choice(value):
            raise InputError(f"--{self.name} must be one of {format_list(self.choices)}, not {value!r}")
        if self.low is not None or self.high is not None:
            low = -math.inf if self.low is None else self.low
            if not low <= value <= (sys.float_info.max if self.high is None else self.high):
                high = "any finite number" if self.high is None else self.high
                raise InputError(f"--{self.name} must be from {low} to {high}, not {value}")
        if self.name in ("eps_train", "eps_test") and 0 < value < 0.5:
            raise InputError(f"--{self.name} is in units of 1/255, so {value} is almost no attack: multiply it by 255")
        return value

    def is_choice(self, value: Any) -> bool:
        return value in self.choices or (self.name == "backbone" and str(value).startswith(TIMM_PREFIX))

    def convert_from_json(self, value: Any) -> Any:
        convert = self.container or (Path if self.value_type is Path else None)
        return convert(value) if convert and value is not None else value


def format_list(values: Iterable) -> str:
    return ", ".join(map(str, values))


def convert_numpy_scalars[T](tree: T) -> T:
    """Replace NumPy scalars by Python's, because `torch.load(weights_only=True)` rejects them."""
    return map_leaves(lambda scalar: scalar.item(), np.generic, tree)


def convert_to_json(tree: Any) -> Any:
    """Return `tree` with JSON's types only."""
    return json.loads(json.dumps(tree, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def seed_global_generators(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def save_random_state() -> Callable[[], None]:
    """Return a function that restores the current state of the global generators of torch, random and NumPy."""
    torch_states = {g: g.get_state() for g in (torch.default_generator, *torch.cuda.default_generators)}
    python_state = random.getstate()
    numpy_state = np.random.get_state()

    def restore_random_state() -> None:
        for generator, state in torch_states.items():
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    return restore_random_state


@dataclass(kw_only=True)
class Config:
    """The settings that all methods have. Each field is a command-line flag, which `--help` describes.

    A script subclasses this, sets `method`, and lists the fields that it ignores in `unused_settings`. None means the
    default, which may depend on the dataset or on other settings. With `eval` or `resume`, omitted settings come from
    the checkpoint. Constructing a Config seeds the global generators of torch, `random` and NumPy.

    `dataset` may also be a dict of "train", "val" and "test" splits from `data.make_split`, and `test_dataset` a split.
    """

    method: ClassVar[str]
    unused_settings: ClassVar[tuple[str, ...]] = ()  # omitted from --help, and rejected if given
    architecture_settings: ClassVar[tuple[str, ...]] = ("backbone",)  # --init supplies their defaults
    script: ClassVar[str] = ""  # the file that defines this class; "" in a notebook
    source_name: ClassVar[str]  # the key of that file, or of the notebook cell, in `linecache`

    dataset: str = flag("cifarfs", f"{format_list(data.DATASETS)}, or a directory of class directories")
    backbone: str = flag("conv4", "encoder; timm/NAME for a pretrained one, or built in", choices=BACKBONES)
    head: str | None = flag("random", "initialization of the linear head", choices=("zero", "random"))
    init: str = flag("", "start from the weights of this checkpoint, run directory or pretrained model")
    image_size: int = flag(None, "image side in pixels; the dataset's by default", low=16, high=512)
    n_way: int = flag(5, "classes per task; --eval may change it", low=2, high=1000)
    k_train: int = flag(1, "shots in training: support images per class", low=1, high=1000)
    n_query: int = flag(None, "queries per class: 15, or on Omniglot 9 (5 from 5 shots up)", low=1, high=1000)
    meta_batch: int = flag(4, "tasks per outer step", low=1, high=1024)
    meta_lr: float = flag(0.001, "outer learning rate; 0.003 with muon, lower if pretrained", low=0, high=100)
    optimizer: str = flag("adam", "outer optimizer; muon needs far fewer steps", choices=("adam", "muon", "sgd"))
    muon_lr: float = flag(0.02, "learning rate of muon for convolutions; lower if pretrained", low=0, high=100)
    weight_decay: float = flag(0.0, "L2 penalty in the outer optimizer", low=0, high=100)
    clip: float = flag(None, "maximum meta-gradient norm: 5 with muon or a zero head, else 0 for no clipping", low=0)
    schedule: str = flag("constant", "outer LR schedule; linear with muon", choices=("constant", "cosine", "linear"))
    inner_steps: int = flag(5, "gradient steps on the support set in training", low=0, high=1000)
    inner_lr: float = flag(0.01, "learning rate of the inner loop; lower for a pretrained transformer", low=0, high=100)
    first_order: bool = flag(False, "treat the inner gradients as constants")
    eps_train: float = flag(None, "eps of the training attack, in 1/255; the dataset's by default", low=0, high=255)
    attack_steps_train: int = flag(1, "steps of the training attack; 1 is FGSM from a random start", low=1, high=1000)
    step_size_train: float = flag(
        None, "step size of the training attack, as a fraction of eps_train: 1.25 / steps, min. 0.25", low=0, high=10
    )
    select: str = flag(
        "robust", "choose best.pt by clean accuracy, or by its mean with robust accuracy", choices=("clean", "robust")
    )
    bf16: bool = flag(False, "train with bfloat16 autocast; tests use float32")
    seed: int = flag(0, "seed of the weights and the training tasks; test tasks ignore it", low=0, high=2**63 - 1)

    steps: int = flag(30_000, "outer steps; 0 tests the initial weights", "test", low=0, high=10**8)
    k_test: tuple[int, ...] = flag((1,), "shots in tests; validation uses the first", "test", low=1, high=1000)
    n_query_test: int = flag(None, "queries per class in tests; 0 is the dataset's", "test", low=0, high=1000)
    inner_steps_test: int = flag(10, "gradient steps on the support set in tests", "test", low=0, high=1000)
    attacks: tuple[str, ...] = flag(("fgsm", "pgd", "cw"), "test attacks", "test", choices=("fgsm", "pgd", "cw"))
    eps_test: float = flag(None, "eps of test attacks, in 1/255; the dataset's by default", "test", low=0, high=255)
    attack_steps_test: int = flag(10, "steps of PGD and CW in tests", "test", low=1, high=10_000)
    step_size_test: tuple[float, ...] = flag(
        None, "step sizes of PGD and CW, as fractions of eps_test: 2 / steps, min. 0.25", "test", low=1e-4, high=10
    )
    bn: str = flag("batch", "source of BatchNorm statistics in tests", "test", choices=("batch", "support"))
    test_dataset: tuple[str, ...] = flag(None, "datasets to test on; the training dataset by default", "test")
    test_tasks: int = flag(None, "tasks per test; the dataset's by default", "test", low=2, high=10**6)
    val_every: int = flag(1000, "steps between validations", "test", low=1)
    val_tasks: int = flag(200, "tasks per validation", "test", low=2, high=10**6)

    data_root: str = flag(None, "directory of datasets: $ROBUST_MAML_DATA, else ~/.cache/robust-maml", "machine")
    device: str = flag("auto", "cpu, cuda or cuda:N; auto prefers CUDA", "machine")
    out: str = flag(None, "output directory; by default under runs/, named after the experiment", "machine")
    resume: bool = flag(False, "resume from last.pt in the output directory, if it exists", "machine")
    eval: str = flag("", "test this checkpoint, run directory or pretrained model, with no training", "machine")
    log_every: int = flag(20, "steps between lines of log.jsonl", "machine", low=1)
    plain: bool = flag(False, "use the eager loop over tasks instead of the fast path", "machine")

    # Not a setting: the values that were not given. It is a field so that dataclasses.replace passes it on.
    implicit_values: dict | None = field(default=None, repr=False, compare=False)

    def __init_subclass__(cls) -> None:
        frame = sys._getframe(1)
        cls.script = frame.f_globals.get("__file__", "")
        cls.source_name = frame.f_code.co_filename

    def __new__(cls, **settings: object) -> "Config":
        config = super().__new__(cls)
        config.explicit_fields = {name for name, value in settings.items() if value is not None} - {"implicit_values"}
        return config

    def __post_init__(self) -> None:
        self.explicit_fields: set[str]  # the fields that were given, as opposed to defaults
        self.derived_defaults: Settings = {}  # the defaults that differ from the class's
        self.checkpoint_settings: Settings = {}  # of the checkpoint to test or resume
        self.loads_weights = False  # whether a checkpoint will replace the initial weights
        self.in_memory_splits: dict[str, Mapping[str, data.Split]] = {}  # by dataset name
        replaced_values = self._reset_implicit_values()
        self._name_in_memory_splits()
        self._validate_fields()
        self.data_root = self.data_root or data.get_default_root()
        self.dataset = data.resolve_dataset_name(self.dataset, self.data_root)
        if self.test_dataset:
            self.test_dataset = tuple(data.resolve_dataset_name(name, self.data_root) for name in self.test_dataset)
        self._use_muon_defaults()
        resolve_paths(self)  # the only call to a later section: a checkpoint supplies the omitted settings
        self.resolve_defaults()
        for name, value in replaced_values.items():
            if name != "out" and getattr(self, name) != value:
                raise InputError(
                    f"dataclasses.replace passed {name}={value!r}, but its default is now {getattr(self, name)!r}: "
                    "construct a new Config instead"
                )
        # From Python, the loop may change other settings later, so only those that can never apply are rejected.
        unused = self._get_unused_settings()
        self.reject_settings({name: unused[name] for name in unused if getattr(self, name) != self.get_default(name)})
        self.implicit_values = {
            name: getattr(self, name) for name in self.get_field_specs() if name not in self.explicit_fields
        }
        seed_global_generators(self.seed)  # so that --seed also determines an encoder that is built outside `main`

    # ---------------------------------------------------------------------------------------------- fields

    @classmethod
    @cache
    def get_field_specs(cls) -> dict[str, FieldSpec]:
        """The specification of each setting. A subclass that only changes a default inherits the help and limits."""
        specs: dict[str, FieldSpec] = {}
        type_hints = get_type_hints(cls)
        for owner in reversed(cls.__mro__[:-1]):
            for declared in fields(owner):
                spec = specs.setdefault(declared.name, FieldSpec(declared.name))
                hint = type_hints[declared.name]
                if NoneType in get_args(hint):
                    hint = next(option for option in get_args(hint) if option is not NoneType)
                spec.container = get_origin(hint) if get_origin(hint) in (tuple, list) else None
                spec.value_type = get_args(hint)[0] if spec.container else hint
                if get_origin(spec.value_type) is Literal:
                    spec.choices = get_args(spec.value_type)
                    spec.value_type = type(spec.choices[0])
                spec.default = declared.default if declared.default_factory is MISSING else declared.default_factory()
                for key, value in declared.metadata.items():
                    setattr(spec, key, value)
        del specs["implicit_values"]
        return specs

    @classmethod
    def get_field_names(cls, kind: str) -> list[str]:
        return [name for name, spec in cls.get_field_specs().items() if spec.kind == kind]

    def to_dict(self) -> Settings:
        """The settings as files store them: with JSON's types, and with ~ for the user's home directory."""
        settings = {name: getattr(self, name) for name in self.get_field_specs()}
        for name in ("data_root", "out", "eval"):
            if os.path.isabs(settings[name] or ""):
                settings[name] = data.normalize_path(settings[name])
        return convert_to_json(settings)

    def get_test_query_count(self, k_shot: int) -> int:
        return self.n_query_test or data.info(self.dataset).query_counts[k_shot >= 5]

    def _validate_fields(self) -> None:
        for name, spec in self.get_field_specs().items():
            value = getattr(self, name)
            setattr(self, name, spec.default if value is None else spec.validate(value))
        if self.eval and self.resume:
            raise InputError("--eval tests a checkpoint and --resume continues training: give one of them")

    def _reset_implicit_values(self) -> Settings:
        """Reset the defaults that dataclasses.replace passed as if they were given, and return their old values."""
        values = {name: value for name, value in (self.implicit_values or {}).items() if getattr(self, name) == value}
        for name in values:
            self.explicit_fields.discard(name)
            setattr(self, name, self.get_field_specs()[name].default)
        return {name: value for name, value in values.items() if value is not None}

    def _name_in_memory_splits(self) -> None:
        """Move each Split in `dataset` and `test_dataset` to `in_memory_splits`, and leave its name in the field."""

        def store_splits(value: Any) -> Any:
            splits = {"test": value} if isinstance(value, data.Split) else value
            if not isinstance(splits, dict):
                return value
            if not splits or not all(k in data.SPLIT_PATTERNS and isinstance(v, data.Split) for k, v in splits.items()):
                raise InputError(f"a dataset must map train, val and test to data.Split, not {value!r:.60}")
            first_split = next(iter(splits.values()))
            suffix = data.IN_MEMORY_SUFFIXES[first_split.images.shape[-1]]
            name = first_split.name + suffix
            if name in self.in_memory_splits:
                name = f"{first_split.name} {len(self.in_memory_splits) + 1}{suffix}"
            self.in_memory_splits[name] = splits
            return name

        self.dataset = store_splits(self.dataset)
        if isinstance(self.test_dataset, tuple | list):
            self.test_dataset = tuple(map(store_splits, self.test_dataset))
        else:
            self.test_dataset = store_splits(self.test_dataset)

    # ---------------------------------------------------------------------------------------------- defaults

    def resolve_defaults(self) -> None:
        """Set the fields that are None. A subclass may extend this with further calls to `set_default`."""
        dataset = data.info(self.dataset)
        in_memory_sizes = [split.images.shape[1] for split in self.in_memory_splits.get(self.dataset, {}).values()]
        if self.backbone.startswith(TIMM_PREFIX):
            self.override_defaults(PRETRAINED_LRS)
        self.set_default("head", "zero" if self.backbone.startswith(TIMM_PREFIX) else dataset.head)
        # With a zero head, a rare task has a very large gradient, from which Adam needs thousands of steps to recover.
        self.set_default("clip", 5.0 if self.optimizer == "muon" or self.head == "zero" else 0.0)
        self.set_default("image_size", max(in_memory_sizes, default=dataset.size))
        self.set_default("n_query_test", self.n_query or 0)
        self.set_default("n_query", dataset.query_counts[self.k_train >= 5])
        self.set_default("eps_train", float(dataset.eps_train))
        self.set_default("eps_test", float(dataset.eps_test))
        self.set_default("step_size_train", max(0.25, 1.25 / self.attack_steps_train))
        self.set_default("step_size_test", (get_default_test_step_size(self.attack_steps_test),))
        self.set_default("test_dataset", (self.dataset,))
        self.set_default("test_tasks", dataset.test_tasks)

    def set_default(self, name: str, value: object) -> None:
        """Set the field `name` to `value` if it is None."""
        if self.get_field_specs()[name].default is None:
            self.derived_defaults.setdefault(name, value)
        if getattr(self, name) is None:
            setattr(self, name, value)

    def get_default(self, name: str) -> Any:
        """The value that the field `name` would have if it alone had been omitted."""
        return self.derived_defaults.get(name, self.get_field_specs()[name].default)

    def override_default(self, name: str, value: object) -> None:
        """Replace the default of `name`, unless a subclass has chosen another value than the base class."""
        if self.get_field_specs()[name].default not in (None, getattr(Config, name)):
            return
        is_default = name not in self.explicit_fields and getattr(self, name) in (None, self.get_default(name))
        self.derived_defaults[name] = value
        if is_default and name not in self.checkpoint_settings:
            setattr(self, name, value)

    def override_defaults(self, defaults: Mapping[str, object]) -> None:
        for name, value in defaults.items():
            self.override_default(name, value)

    def _use_muon_defaults(self) -> None:
        declared = vars(type(self))
        for name, value in {"meta_lr": 0.003, "schedule": "linear"}.items():
            is_declared_for_muon = declared.get("optimizer") == "muon" and declared.get(name) is not None
            if self.optimizer == "muon" and not is_declared_for_muon:
                self.override_default(name, value)

    # ---------------------------------------------------------------------------------------------- inactive settings

    def get_inactive_settings(self) -> dict[str, str]:
        """Map each setting that has no effect to the reason. `parse` rejects them, and a subclass may extend this."""
        inactive: dict[str, str] = {}
        if self.eval:
            inactive |= dict.fromkeys(TRAINING_LOOP_SETTINGS, "with --eval")
        if not self.steps:
            optimizer_settings = ("meta_batch", "meta_lr", "optimizer", "muon_lr", "weight_decay", "clip", "schedule")
            training_settings = ("k_train", "inner_steps", "first_order", "bf16", "select", "val_every", "val_tasks")
            names = (*optimizer_settings, *training_settings, *TRAINING_ATTACK_SETTINGS)
            inactive |= dict.fromkeys(names, "with --steps 0")
        if not self.eps_train:
            inactive |= dict.fromkeys(("attack_steps_train", "step_size_train"), "with --eps_train 0")
        if not getattr(self, "w_adv", True):
            inactive |= dict.fromkeys((*TRAINING_ATTACK_SETTINGS, "adv_loss"), "with --w_adv 0")
        if not self.inner_steps:
            inactive["first_order"] = "with --inner_steps 0"
        if not self.inner_steps and not self.inner_steps_test:
            inactive["inner_lr"] = "with --inner_steps 0 and --inner_steps_test 0"
        validates_under_attack = self.select != "clean" and self.steps > 0 and not self.eval
        if not validates_under_attack and not {"pgd", "cw"} & set(self.attacks):
            inactive |= dict.fromkeys(("attack_steps_test", "step_size_test"), "without pgd or cw in --attacks")
        if not validates_under_attack and not self.attacks:
            inactive["eps_test"] = "with empty --attacks"
        return inactive | self._get_unused_settings()

    def _get_unused_settings(self) -> dict[str, str]:
        unused = dict.fromkeys(self.unused_settings, f"in {self.method}, which lists it in unused_settings")
        if self.optimizer != "muon":
            unused["muon_lr"] = "without --optimizer muon"
        return unused

    def reject_settings(self, reasons: dict[str, str]) -> None:
        """Raise for a given setting in `reasons`, unless it repeats the checkpoint's value, as a resumed job does."""
        for name, value in self.to_dict().items():
            if name in reasons and name in self.explicit_fields and self.checkpoint_settings.get(name) != value:
                raise InactiveSettingError(name, reasons[name])


def get_default_test_step_size(attack_steps: int) -> float:
    """A fraction of eps that is large enough to cross the ball from any random start."""
    return max(0.25, 2 / attack_steps)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises InputError, and that does not accept abbreviated flags."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")

    def print_help(self, file: object = None) -> None:
        say(self.format_help(), end="", file=sys.stdout)


def parse[C: Config](config_type: type[C], argv: Sequence[str] | None = None) -> C:
    """Construct `config_type` from the flags in `argv` (default: the command line), and reject those with no effect."""
    parser = Parser(getattr(sys.modules.get(config_type.__module__), "__doc__", None))
    parser.usage = "%(prog)s [--FLAG X ...]"
    parser.epilog = """A task has a few labeled images per class (its support set), and queries to classify.
An attack may change each pixel of a query by eps/255. FGSM takes one gradient step, PGD takes several, and CW is PGD
on the logit margin. "worst" is the robust accuracy: the fraction of queries that are correct under all attacks.
docs/methods.md defines every term."""
    titles = {
        "script": config_type.method,
        "train": "training, fixed once a run starts",
        "test": "length and tests, which may change with --resume or --eval",
        "machine": "execution",
    }
    groups = {kind: parser.add_argument_group(title) for kind, title in titles.items()}
    for name, spec in config_type.get_field_specs().items():
        text = spec.help if spec.choices is None else f"{spec.help}: {format_list(spec.choices)}"
        if spec.default not in (None, "", MISSING):
            text += f" (default: {format_list(spec.default if spec.container else [spec.default])})"
        options: dict = {"type": spec.value_type, "nargs": "*" if spec.container else None, "metavar": "X"}
        if spec.value_type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        options["help"] = argparse.SUPPRESS if name in config_type.unused_settings else text.replace("%", "%%")
        group = groups["script" if name in vars(config_type) else spec.kind]
        group.add_argument(f"--{name}", default=argparse.SUPPRESS, **options)
    config = config_type(**vars(parser.parse_args(argv)))
    config.reject_settings(config.get_inactive_settings())
    return config


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Wrap a command's `main`: on an error that the user can fix, exit with its message and no traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except (MemoryError, RuntimeError) as error:
        if not re.search("MemoryError|allocate memory", repr(error)):
            raise
        sys.exit("error: out of memory: add --plain, or lower --n_query, --inner_steps or --image_size")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()


# ============================================================================== 3. optimizers


def make_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    if config.optimizer == "muon":
        return Muon(model, config.muon_lr, config.meta_lr, config.weight_decay)
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), config.meta_lr, momentum=0.9, weight_decay=config.weight_decay)
    # Not fused: the fused kernel gives a wrong update if a gradient's strides differ from its parameter's.
    return torch.optim.Adam(model.parameters(), config.meta_lr, weight_decay=config.weight_decay)


def get_optimizer_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


class Muon(torch.optim.Optimizer):
    """Muon at `muon_lr` for the convolution weights of `model`, and Adam at `lr` with `weight_decay` for the rest.

    `rounds` is the number of Newton-Schulz steps. `torch.optim.Muon` computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, model: nn.Module, muon_lr: float, lr: float, weight_decay: float = 0, rounds: int = 5) -> None:
        conv_weights = {layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)}
        adam_group: dict = {"params": [p for p in model.parameters() if p not in conv_weights]}
        muon_group: dict = {"params": [p for p in model.parameters() if p in conv_weights]}
        muon_group |= {"lr": muon_lr, "rounds": rounds, "weight_decay": 0.1}
        super().__init__([adam_group, muon_group], {"lr": lr, "weight_decay": weight_decay, "rounds": 0})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from `.grad`. If `closure` is given, call it first, and return its loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(self._compute_update(p, p.grad, group), alpha=group["lr"])
        return loss

    def _compute_update(self, p: Tensor, gradient: Tensor, group: dict) -> Tensor:
        state = self.state[p]
        if not state:
            state.update(step=0, mean=torch.zeros_like(p), square=torch.zeros_like(p))
        state["step"] += 1
        if group["rounds"]:  # Muon, with Nesterov momentum 0.9 and decoupled weight decay
            nesterov = gradient.lerp(state["mean"].lerp_(gradient, 0.1), 0.9)
            update = orthogonalize_newton_schulz(nesterov.flatten(1), group["rounds"]).reshape(p.shape)
            return update + group["weight_decay"] * p
        gradient = gradient + group["weight_decay"] * p  # Adam, with betas (0.9, 0.999)
        mean = state["mean"].lerp_(gradient, 0.1) / (1 - 0.9 ** state["step"])
        square = state["square"].lerp_(gradient.square(), 0.001) / (1 - 0.999 ** state["step"])
        return mean / (square.sqrt() + 1e-8)


def orthogonalize_newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    """Move the singular values of `matrix` towards 1. A tall matrix is then scaled by sqrt(rows / columns)."""
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return orthogonalize_newton_schulz(matrix.T, steps).T * (row_count / column_count) ** 0.5
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


class BuiltinScheduler:
    """Applies `config.schedule`, and changes of `meta_lr` and `muon_lr`, unless the script sets `lr` itself."""

    WARMUP_STEPS = 30  # of the linear schedule

    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_enabled = config.schedule != "constant"
        self.base_lrs = {"meta_lr": float(config.meta_lr), "muon_lr": float(config.muon_lr)}  # one per param group
        self.scheduled_lrs: list[float] = []

    def update(self, optimizer: torch.optim.Optimizer, completed_steps: int) -> None:
        groups = optimizer.param_groups
        if self.scheduled_lrs and self.scheduled_lrs != [group["lr"] for group in groups[: len(self.scheduled_lrs)]]:
            self.disable()
        for group, name in zip(groups, self.base_lrs, strict=False):
            lr = float(getattr(self.config, name))
            if lr != self.base_lrs[name]:
                self.base_lrs[name] = lr
                group.update(lr=lr, initial_lr=lr)
        if self.is_enabled:
            for group in groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * self._compute_factor(completed_steps)
            self.scheduled_lrs = [group["lr"] for group in groups]

    def disable(self) -> None:
        """Disable the schedule because the script sets `lr`. Raise InputError if --schedule was explicit."""
        if self.is_enabled and "schedule" in self.config.explicit_fields:
            raise InputError("the script sets the outer learning rate itself: remove --schedule")
        if self.is_enabled:
            say("note: the script sets the outer learning rate itself, so the built-in schedule is disabled")
        self.is_enabled = False

    def _compute_factor(self, completed_steps: int) -> float:
        if self.config.schedule == "cosine":
            return (1 + math.cos(math.pi * completed_steps / self.config.steps)) / 2
        return min((completed_steps + 1) / self.WARMUP_STEPS, 1) * (1 - completed_steps / self.config.steps)


# ============================================================================== 4. distributed


def get_world_size() -> int:
    """The number of processes that torchrun started, or 1."""
    world_size = os.environ.get("WORLD_SIZE") or "1"
    if not world_size.isdecimal():
        raise InputError(f"the environment variable WORLD_SIZE must be a positive integer, not {world_size!r}")
    return max(int(world_size), 1)


def init_distributed() -> bool:
    """Return whether there are several processes. If so, the first call initializes the process group."""
    if get_world_size() == 1:
        return False
    if not dist.is_initialized():
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise InputError(
                f"WORLD_SIZE is {get_world_size()}, but {format_list(missing)} is not set: "
                "launch with torchrun, or unset WORLD_SIZE"
            )
        # Optimizers import this module. Imported later, it keeps the process group, whose threads can abort the exit.
        importlib.import_module("torch.distributed.nn")
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=3))  # another node may still be downloading
    return True


def get_rank() -> int:
    return dist.get_rank() if init_distributed() else 0


def get_rank_indices(task_count: int) -> range:
    """This rank's shard of `range(task_count)`."""
    return range(get_rank(), task_count, get_world_size())


def run_on_rank_zero[T](function: Callable[..., T], *args: object) -> T:
    """Call `function` on rank 0, and broadcast its result or its error. Nodes then need no common file system."""
    if not init_distributed():
        return function(*args)
    outcome: list = [None]
    try:
        if get_rank() == 0:
            outcome[0] = function(*args)
    except (InputError, OSError) as error:
        outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    if init_distributed():
        dist.all_reduce(tensor)
    return tensor


def all_reduce_gradients(parameters: list[Tensor], losses: Losses, model: nn.Module) -> Losses:
    """Sum `.grad` and `losses` over ranks, and broadcast the buffers of rank 0, as DistributedDataParallel does."""
    # Tasks on other ranks may use other parameters, and return other loss terms.
    gathered: list = [None] * get_world_size()
    has_gradient = [p.grad is not None for p in parameters]
    dist.all_gather_object(gathered, (has_gradient, {name: value.cpu() for name, value in losses.items()}))
    masks, losses_by_rank = zip(*gathered, strict=True)
    for index, p in enumerate(parameters):
        if any(mask[index] for mask in masks):
            p.grad = all_reduce_sum(torch.zeros_like(p) if p.grad is None else p.grad)
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    return average_losses(losses_by_rank, task_count=1)  # each rank has already divided by meta_batch


# ============================================================================== 5. checkpoints and results

FORMAT_VERSION = 5  # of checkpoints and results files. docs/runs.md describes their keys
PROJECT_ROOT = Path(__file__).resolve().parent
RUNTIME_FIELDS = {*Config.get_field_names("machine"), "task_chunk", "compile", "cuda_graph"}  # old files have these 3

TrainingHashes = dict[tuple[int, int], Tensor]  # by (image size, channels): truncated digests of all training images


class Identity(TypedDict):
    """What defines an experiment. Runs that differ only in their seed have equal identities. "" means unknown."""

    settings: Settings
    sources: list[str]  # a hash of the script's code, and a further one for each edit before a resume
    lengths: list[int]  # --steps, and each other value that a resume gave it
    steps: int  # completed
    network: str
    train: str  # the fingerprint of the split
    val: str
    init: str  # a hash of the identity of --init


class SettingChange(TypedDict, total=False):
    """A setting that the script changed after it created the Run."""

    initial: Any
    current: Any
    dtype: str  # if the current value is a tensor


class ResultRow(TypedDict, total=False):
    dataset: str
    k_test: int
    bn: str
    attack: str
    eps: float
    tasks: int
    accuracy: float
    ci95: float
    synthetic: bool
    imagenet_overlap: bool  # the encoder is pretrained, and the test classes are ImageNet classes
    classes: int  # of the test split, if that differs from the published count or equals n_way
    no_gradient: float


class RunMetadata(TypedDict, total=False):
    format: int
    method: str
    script: str
    config: Settings
    changed_settings: dict[str, SettingChange]
    identity: Identity
    source_hashes: dict[str, str]  # from the text hashes of formats 3 and 4 to the code hashes in `identity`
    layers: str
    pretrained: bool
    train_seconds: float


class Results(RunMetadata, total=False):
    """The content of results.json, as a dict. Its key "results" holds one row per test and attack (docs/runs.md)."""

    steps: int
    tested_step: int
    test_data: dict[str, str]
    environment: Settings
    results: list[ResultRow]


class Checkpoint(RunMetadata, total=False):
    step: int
    model: Params
    extra_parameters: list[Tensor]  # those in the optimizer but not in the model
    frozen: list[str]
    seen: TrainingHashes
    # Only last.pt has the remaining keys.
    tested: Params
    optimizer: dict
    kept: dict
    validated: int
    log_bytes: int
    refused: list[str]  # the phases that fell back to the eager loop: "training" and "tests"


# ---------------------------------------------------------------------------------------------- files and formats


def read_file(path: Path) -> Any:
    """Read a JSON or .pt file, without executing any code in it."""
    content = io.BytesIO(path.read_bytes())
    try:
        if path.suffix == ".json":
            return json.load(content)
        if zipfile.ZipFile(content).testzip():  # torch.load ignores the checksums
            raise zipfile.BadZipFile
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt file can raise almost any exception
        raise InputError(
            f"cannot load {path}: the file is truncated, corrupt or in an unknown format ({type(error).__name__})"
        ) from error


def serialize_with_torch(content: object) -> io.BytesIO:
    buffer = io.BytesIO()  # torch.save on a file would hide why a write failed
    torch.save(convert_numpy_scalars(content), buffer)
    buffer.seek(0)
    return buffer


def write_file(path: Path, content: object) -> None:
    """Write a JSON or .pt file atomically."""
    if path.suffix == ".json":
        buffer = io.BytesIO(json.dumps(content, indent=1).encode() + b"\n")
    else:
        buffer = serialize_with_torch(content)
    with data.atomic_write(path) as file:
        file.write(buffer.getbuffer())


def check_loadable(state: object, name: str) -> None:
    """Raise InputError unless `read_file` could load `state`, so that no checkpoint is written that cannot resume."""
    try:
        torch.load(serialize_with_torch(state), map_location="cpu", weights_only=True)
    except Exception as error:  # pickling can raise almost any exception
        unsupported_global = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a {unsupported_global[1]}" if unsupported_global else get_first_line(error)
        raise InputError(
            f"the state of {name} cannot be loaded safely ({cause}): use only tensors and Python's built-in types"
        ) from error


def list_pretrained_models() -> dict[str, Path]:
    """The run directories of the pretrained models, by name. They are in the installed package, or in results/."""
    package_file = getattr(importlib.util.find_spec("studies"), "origin", None) or __file__
    for directory in Path(package_file).parents[:2]:
        index_file = directory / "results" / "models.json"
        if index_file.exists():
            return {name: index_file.parent / run for name, run in read_file(index_file).items()}
    return {}


def find_checkpoint(path: str | Path) -> Path:
    """Resolve a file, a run directory or, if no such path exists, the name of a pretrained model."""
    resolved = Path(path).expanduser()
    if not resolved.exists():
        resolved = list_pretrained_models().get(str(path), resolved)
    return resolved / "best.pt" if resolved.is_dir() else resolved


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Load a checkpoint of any release as a dict. `path` is a file, a run directory or a pretrained model's name."""
    path = find_checkpoint(path)
    if not path.is_file():
        names = format_list(list_pretrained_models())
        raise InputError(f"{path} is not a file: give a checkpoint, a run directory, or one of {names}")
    saved = read_file(path)
    if not isinstance(saved, dict) or not {"format", "method", "config", "model", "step"} <= saved.keys():
        raise InputError(f"{path} is not a checkpoint of this project")
    return migrate_format(saved, path)


def migrate_format(saved: Any, path: Path) -> Any:
    """Convert a checkpoint or the content of results.json to the current format. Format 5 only added optional keys."""
    version = saved["format"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    settings = saved["config"]
    if version == 1 and settings["backbone"] == "conv4" and settings["image_size"] < 32:
        settings["backbone"] = "conv4_rmaml"
    if "k_test" not in settings:  # a study's model that is not few-shot
        return saved
    if version < 2:
        migrate_format_1(saved)
    if version < 3:
        migrate_format_2(saved)
    if version < 4:
        migrate_format_3(saved)
    return saved


def migrate_format_1(saved: Any) -> None:
    settings = saved["config"]
    # It had one query count for training and tests, and a minimum for the attack's step size.
    has_default_queries = {settings["n_query"]} == set(data.info(settings["dataset"]).query_counts)
    settings["n_query_test"] = 0 if has_default_queries else settings["n_query"]
    settings["step_size_test"] = [max(size, 2 / settings["attack_steps_test"]) for size in settings["step_size_test"]]
    datasets = [settings["dataset"], *settings["test_dataset"]]
    datasets = [name if name in data.DATASETS else data.normalize_path(name) for name in datasets]
    settings.update(dataset=datasets[0], test_dataset=datasets[1:])
    weights = saved.get("model", {})
    for name, weight in weights.items():  # weights of the form a + b were saved as two terms
        second_term = weights.get("b." + name.replace(".", "_"))
        if second_term is not None:
            weight += second_term
            second_term.zero_()
    if "validated" in saved:  # last.pt had the learning rate with the schedule applied
        saved["kept"] = {}
        saved["optimizer"]["param_groups"][0]["lr"] = settings["meta_lr"]


def migrate_format_2(saved: Any) -> None:
    settings = saved["config"]
    settings["head"] = "random"
    saved["identity"] = Identity(
        settings=select_identity_settings(settings),
        sources=[""],
        lengths=[settings["steps"]],
        steps=0 if settings["eval"] else saved.get("steps", 0),  # a checkpoint did not record the run's last step
        network="",
        train=saved.get("data", ""),
        val="",
        init=settings.get("init", ""),
    )
    if "seen" in saved:
        saved["seen"] = {(settings["image_size"], 3): data.truncate_digests(saved["seen"].tolist())}
    for group in saved.get("optimizer", {}).get("param_groups", []):
        group["fused"] = None


def migrate_format_3(saved: Any) -> None:
    """Give each setting that was added later the value that was hard-coded before."""
    settings = saved["config"]
    if "image_only" in settings:  # it trained on augmented views
        settings.setdefault("crop", 0.08)
    saved["config"] = {"init": "", "muon_lr": 0.02, "clip": 5.0 if settings["optimizer"] == "muon" else 0.0} | settings


# ---------------------------------------------------------------------------------------------- identity


def select_identity_settings(settings: Settings) -> Settings:
    """The training settings. The dataset and --init are represented by hashes, because their paths may change."""
    excluded = {"seed", "dataset", "init", "backbone_flag", "bf16", *Config.get_field_names("test"), *RUNTIME_FIELDS}
    return {name: value for name, value in sorted(settings.items()) if name not in excluded}


class ScriptSource:
    """The source of an experiment: the files that define its Config, that hold its `main` and that create its Run."""

    def __init__(self, config: Config, caller: FrameType) -> None:
        self.caller_file = caller.f_code.co_filename
        self.main_file = self._find_main_file(caller) or self.caller_file
        config_files = [vars(cls)["source_name"] for cls in type(config).__mro__ if "source_name" in vars(cls)]
        source_files = {self.caller_file, self.main_file, *config_files}
        self.code_hash = data.compute_short_hash(sorted({self._hash_code(file) for file in source_files}))
        self.text_hash = data.compute_short_hash(self._read_lines(self.caller_file))  # as formats 3 and 4 stored it

    def get_name(self) -> str:
        """The path by which studies import the script: relative to the project or the working directory if possible."""
        for base in (PROJECT_ROOT, Path.cwd()):
            with suppress(ValueError):
                return Path(self.main_file).resolve().relative_to(base).as_posix()
        return data.normalize_path(self.main_file)

    def matches_name(self, saved_name: str) -> bool:
        """Whether this may be the script that a checkpoint names. A notebook cell has no file, and matches any."""
        paths = [Path(self.main_file), Path(self.caller_file)]
        return not saved_name or any(not path.exists() or saved_name.endswith(path.name) for path in paths)

    @staticmethod
    def _find_main_file(frame: FrameType | None) -> str:
        while frame is not None:
            config_type = frame.f_globals.get("Config")
            if frame.f_code.co_name == "main" and isinstance(config_type, type) and issubclass(config_type, Config):
                return frame.f_code.co_filename
            frame = frame.f_back
        return ""

    @staticmethod
    def _read_lines(file: str) -> list[str]:
        linecache.checkcache(file)
        return linecache.getlines(file)  # linecache also holds notebook cells

    def _hash_code(self, file: str) -> str:
        """A hash that ignores comments, docstrings and formatting. `ast.dump` would vary between Python versions."""

        def is_docstring(node: object) -> bool:
            return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

        def serialize_node(node: object) -> object:
            if isinstance(node, ast.Constant):
                return ascii(node.value)
            if isinstance(node, ast.AST):
                children = {name: serialize_node(value) for name, value in ast.iter_fields(node)}
                return type(node).__name__, {name: child for name, child in children.items() if child}
            if isinstance(node, list):
                return [serialize_node(item) for item in node if not is_docstring(item)]
            return node

        text = "".join(self._read_lines(file))
        try:
            return data.compute_short_hash(serialize_node(ast.parse(text)))
        except SyntaxError:  # a notebook cell may hold magic commands
            return data.compute_short_hash(text)


def create_identity(config: Config, source: ScriptSource, network: str, init_checkpoint: Checkpoint) -> Identity:
    """The identity of a new run. `SplitLoader` adds the fingerprints, and each save adds the settings and steps."""
    init_identity = init_checkpoint.get("identity") or init_checkpoint.get("config")
    return Identity(
        settings={},
        sources=[source.code_hash],
        lengths=[config.steps],
        steps=0,
        network=network,
        train="",
        val="",
        init=data.compute_short_hash(init_identity) if init_identity else "",
    )


def update_identity(identity: Identity, config: Config, source: ScriptSource) -> Identity:
    """The identity of a checkpoint that is resumed or tested, with any edit of the script or change of --steps."""
    sources = [source.code_hash if saved == source.text_hash else saved for saved in identity["sources"]]
    if sources[-1] not in ("", source.code_hash):
        say(
            "note: the script's code has changed since this run began, so tables will not pool it with other runs, "
            "and any new setting takes its current default"
        )
    if sources[-1] != source.code_hash:
        sources.append(source.code_hash)
    lengths = list(identity["lengths"])
    if config.steps != lengths[-1] and not config.eval:
        lengths.append(config.steps)
    return identity | {"sources": sources, "lengths": lengths}


# ---------------------------------------------------------------------------------------------- saved settings


def resolve_paths(config: Config) -> None:
    """Resolve `init`, `eval` and `out`, and take omitted settings from the checkpoint that they name."""
    if config.init:
        config.init = data.normalize_path(find_checkpoint(config.init))
    if config.eval:
        config.eval = str(find_checkpoint(config.eval))
    config.out = os.path.expanduser(config.out or run_on_rank_zero(get_default_output_directory, config))
    last_path = Path(config.out, "last.pt")
    names_experiment = not config.explicit_fields.isdisjoint(config.get_field_names("train"))
    if config.eval or (config.resume and run_on_rank_zero(last_path.exists)):
        apply_checkpoint_config(config, Path(config.eval or last_path))
    elif config.resume and "out" in config.explicit_fields and not names_experiment:
        raise InputError(f"{config.out} has no last.pt to resume: to start a run there, give its --dataset")
    elif config.init:
        apply_init_architecture(config)


def get_default_output_directory(config: Config) -> str:
    """runs/METHOD-DATASET-kSHOTS-seedSEED, with a hash of any other training settings that differ from the defaults."""
    if config.eval:
        return f"runs/{config.method}-eval"
    config = copy(config)  # the original must stay unresolved until a checkpoint has supplied its settings
    config.derived_defaults = dict(config.derived_defaults)
    config.resolve_defaults()
    script_name = config.method
    script = Path(config.script or script_name)
    search_path = (script.parent, PROJECT_ROOT, PROJECT_ROOT / "studies")
    if any((directory / f"{script_name}.py").exists() for directory in search_path):
        script_name = script.stem  # a copied script that kept its `method` must not resume the original's run
    directory = f"runs/{script_name}-{Path(config.dataset).name}-k{config.k_train}-seed{config.seed}"
    in_name = {"k_train", "seed", "dataset"} if config.dataset in data.DATASETS else {"k_train", "seed"}
    candidates = config.explicit_fields.intersection(config.get_field_names("train")) - in_name
    non_default = {
        name: value
        for name, value in config.to_dict().items()
        if name in candidates and value != convert_to_json(config.get_default(name))
    }
    return f"{directory}-{data.compute_short_hash(non_default)[:6]}" if non_default else directory


def apply_checkpoint_config(config: Config, path: Path) -> None:
    """Take omitted settings from the checkpoint at `path`. Raise InputError if a given training setting differs."""
    checkpoint = run_on_rank_zero(load_checkpoint, path)
    if checkpoint["method"] != config.method:
        raise InputError(f"{path} was trained by {checkpoint['method']}, not {config.method}: run that script")
    saved = checkpoint["config"]
    explicit = config.explicit_fields
    saved["backbone"] = saved.get("backbone_flag", saved["backbone"])
    # A custom dataset may have moved. SplitLoader checks that its images are the same.
    if checkpoint["identity"]["train"] and not {saved["dataset"], config.dataset} & set(data.DATASETS):
        saved["test_dataset"] = [config.dataset if name == saved["dataset"] else name for name in saved["test_dataset"]]
        saved["dataset"] = config.dataset
    has_default_step_size = saved["step_size_test"] == [get_default_test_step_size(saved["attack_steps_test"])]
    if "attack_steps_test" in explicit and has_default_step_size:
        del saved["step_size_test"]
    if config.eval and "n_query" in explicit:
        saved.update(n_query=config.n_query, n_query_test=config.n_query)
    if config.eval and "n_way" in explicit:
        if config.n_way > saved["n_way"] and saved["inner_steps"]:
            raise InputError(f"{path} has a head for {saved['n_way']} classes, so --n_way cannot be {config.n_way}")
        saved["n_way"] = config.n_way
    conflicts = []
    for name, value in config.to_dict().items():
        spec = config.get_field_specs()[name]
        if spec.kind == "machine" or saved.get(name, value) == value:
            continue
        if name not in explicit:
            setattr(config, name, spec.convert_from_json(saved[name]))
        elif spec.kind == "train":
            conflicts.append(f"--{name} {saved[name]}, not {value}")
    if conflicts:
        raise InputError(f"{path} was trained with {'; '.join(conflicts)}")
    config.checkpoint_settings = saved
    config.loads_weights = True
    if config.eval:
        SettingHistory(config, checkpoint).restore(checkpoint)


def apply_init_architecture(config: Config) -> None:
    """Take the omitted `architecture_settings` from --init, because its weights fit no other encoder."""
    saved = run_on_rank_zero(load_checkpoint, config.init)["config"]
    saved["backbone"] = saved.get("backbone_flag", saved["backbone"])
    for name in config.architecture_settings:
        spec = config.get_field_specs()[name]
        if name in saved and name not in config.explicit_fields and (not spec.choices or spec.is_choice(saved[name])):
            setattr(config, name, spec.convert_from_json(saved[name]))
    config.loads_weights = True


class SettingHistory:
    """The initial values of a run's settings, and the changes that its script makes to them."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config = config
        self.initial = config.to_dict()
        self.tracked_names = [*config.get_field_names("train"), *config.get_field_names("test")]
        self.tracked_names.remove("steps")
        for name, change in self._select_changes(checkpoint).items():
            self.initial[name] = change["initial"]

    def get_changes(self) -> dict[str, SettingChange]:
        changes = {}
        current = self.config.to_dict()
        for name in self.tracked_names:
            value = getattr(self.config, name)
            change = SettingChange(initial=self.initial[name], current=current[name])
            if isinstance(value, Tensor):
                change["dtype"] = str(value.dtype).removeprefix("torch.")
            if isinstance(value, Tensor) or current[name] != self.initial[name]:
                changes[name] = change
        return changes

    def restore(self, checkpoint: Checkpoint, device: torch.device | None = None) -> None:
        """Apply the changes in `checkpoint`. With a `device`, values that were tensors become tensors on it."""
        for name, change in self._select_changes(checkpoint).items():
            value = change["current"]
            if device and "dtype" in change:
                value = torch.tensor(value, dtype=getattr(torch, change["dtype"]), device=device)
            self.set_value(name, value)

    def revert_to(self, checkpoint: Checkpoint) -> None:
        """Give every tracked setting the value that it had when `checkpoint` was saved."""
        for name in self.get_changes():
            self.set_value(name, self.initial[name])
        self.restore(checkpoint)

    @torch.no_grad()
    def set_value(self, name: str, value: Any) -> None:
        current = getattr(self.config, name)
        if isinstance(current, Tensor):  # in place, because the script may hold a reference to it
            current.copy_(torch.as_tensor(value, dtype=current.dtype))
        else:
            setattr(self.config, name, self.config.get_field_specs()[name].convert_from_json(value))

    def _select_changes(self, checkpoint: Checkpoint) -> dict[str, SettingChange]:
        """The changes in `checkpoint`, except to test settings for which the user has now given another value."""
        config = self.config
        explicit_test_names = config.explicit_fields.intersection(config.get_field_names("test"))
        return {
            name: change
            for name, change in checkpoint.get("changed_settings", {}).items()
            if name in self.tracked_names
            and not (name in explicit_test_names and (config.eval or self.initial[name] != change["initial"]))
        }


# ---------------------------------------------------------------------------------------------- saved weights


def copy_state_dict_to_cpu(model: nn.Module) -> Params:
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


def describe_layer_types(model: nn.Module) -> str:
    """The class names of the encoder's layers, in order. A state dict alone would not distinguish ReLU from GELU."""
    return " ".join(type(layer).__name__ for layer in getattr(model, "encoder", model).modules())


def restore_model(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the weights of `checkpoint` into `model`, and freeze the parameters that were frozen."""
    if checkpoint.get("layers", describe_layer_types(model)) != describe_layer_types(model):
        raise InputError(f"the checkpoint does not fit this model: it has {checkpoint['layers']:.200}")
    weights = dict(checkpoint["model"])
    if checkpoint["format"] == 1 and not any("running_mean" in name for name in weights):
        torch.func.replace_all_batch_norm_modules_(model)  # format 1 removed an encoder's running statistics
    saved_n_way = checkpoint["config"]["n_way"]
    for name, p in model.named_parameters():
        p.requires_grad_(name not in checkpoint.get("frozen", ()))
        # A test with another --n_way takes the first rows of the head.
        if "head" in name and name in weights and weights[name].shape[:1] == (saved_n_way,):
            weights[name] = weights[name][torch.arange(len(p)) % saved_n_way]
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the checkpoint does not fit this model: {error}") from error


@torch.no_grad()
def restore_extra_parameters(parameters: Sequence[Tensor], checkpoint: Checkpoint) -> None:
    """Load the parameters that are in the optimizer but not in the model. Formats 1 to 4 did not store them."""
    saved = checkpoint.get("extra_parameters", parameters)
    if [p.shape for p in saved] != [p.shape for p in parameters]:
        raise InputError(
            f"the checkpoint has {len(saved)} parameters outside the model, which do not match the {len(parameters)} "
            "in run.optimizer: add the same ones before the loop"
        )
    for p, value in zip(parameters, saved, strict=True):
        p.copy_(value)


def load_pretrained_weights(model: nn.Module, checkpoint: Checkpoint, path: str) -> None:
    """For --init: load the complete encoder of `checkpoint`, and every other tensor that has a matching shape."""
    current = model.state_dict()
    saved = checkpoint["model"]
    matching = {name: value for name, value in saved.items() if name in current and value.shape == current[name].shape}
    if not matching or any(name.startswith("encoder.") and name not in matching for name in current | saved):
        flags = "--backbone {backbone} --image_size {image_size} on {dataset}".format(**checkpoint["config"])
        raise InputError(f"--init {path} has another encoder: it was trained with {flags}")
    missing = {name.split(".")[0] for name in model.load_state_dict(matching, strict=False).missing_keys}
    say(f"starting from {path}; newly initialized: {format_list(sorted(missing)) or 'nothing'}")


# ---------------------------------------------------------------------------------------------- results


def write_results(
    results: Results, scores: dict[tuple[str, int], Losses], splits: dict[str, data.Split], config: Config
) -> Results:
    """Add rows for `scores`, the per-task accuracies by (dataset, shots), to `results`. Print and write them."""
    results["test_data"] = {dataset: split.compute_fingerprint() for dataset, split in splits.items()}
    results["results"] = []
    per_task = {}
    for (dataset, k_shot), accuracies in scores.items():
        no_gradient_percentage = 100 * accuracies.pop("no_gradient", torch.zeros(1)).mean().item()
        class_count = len(splits[dataset].classes)
        for attack, values in accuracies.items():
            eps = 0 if attack == "clean" else float(config.eps_test)
            row = ResultRow(dataset=dataset, k_test=k_shot, bn=config.bn, attack=attack, eps=eps, tasks=len(values))
            row["accuracy"], row["ci95"] = compute_mean_ci95(values)
            if dataset == "glyphs":
                row["synthetic"] = True
            if results.get("pretrained") and dataset in data.IMAGENET_SUBSETS:
                row["imagenet_overlap"] = True
            if class_count == config.n_way or data.get_published_class_count(dataset, "test") not in (0, class_count):
                row["classes"] = class_count
            if no_gradient_percentage and attack == "worst":
                row["no_gradient"] = no_gradient_percentage
            results["results"].append(row)
            per_task[f"{dataset}/{k_shot}/{attack}"] = values.cpu()
    say(format_results_table(results), file=sys.stdout)  # before writing, in case the disk is full
    stem = reserve_results_path(Path(config.out), is_eval=bool(results["config"]["eval"]))
    write_file(Path(f"{stem}-tasks.pt"), per_task)
    write_file(Path(f"{stem}.json"), results)
    say(f"wrote {stem}.json")
    return results


def reserve_results_path(directory: Path, is_eval: bool) -> Path:
    """DIRECTORY/results or DIRECTORY/eval-N, such that no test overwrites another, even if they end concurrently."""

    def reserve_first_free(*preferred_names: str) -> Path:
        for name in itertools.chain(preferred_names, (f"eval-{number}" for number in itertools.count(1))):
            if not (directory / f"{name}.json").exists():
                with suppress(FileExistsError):
                    (directory / f"{name}-tasks.pt").touch(exist_ok=False)  # succeeds in only one process
                    break
        return directory / name

    if is_eval:
        return reserve_first_free() if (directory / "log.jsonl").exists() else reserve_first_free("results")
    if (directory / "results.json").exists():  # results.json is a run's latest test, so rotate the earlier one
        rotated_stem = reserve_first_free()
        with suppress(FileNotFoundError):
            for suffix in (".json", "-tasks.pt"):
                (directory / f"results{suffix}").replace(f"{rotated_stem}{suffix}")
    return directory / "results"


IMAGENET_OVERLAP_LABEL = "test classes in ImageNet pretraining"


def format_test_name(row: ResultRow) -> str:
    """The dataset and the shots, with any reason why the row is not comparable with the benchmark."""
    name = row["dataset"]
    published_count = data.get_published_class_count(row["dataset"], "test")
    if row.get("synthetic"):
        name += " (synthetic)"
    if published_count and row.get("classes", published_count) != published_count:
        name += f" ({row['classes']} of {published_count} classes)"
    if row.get("imagenet_overlap"):
        name += f" ({IMAGENET_OVERLAP_LABEL})"
    return f"{name}, {row['k_test']}-shot"


def format_results_table(results: Results) -> str:
    """A text table with a line for each dataset and shot count, followed by any caveats."""
    settings = results["config"]
    chance = 100 / settings["n_way"]
    attacks = dict.fromkeys(row["attack"] for row in results["results"])
    lines = {"": "".join(f" {attack:>15}" for attack in attacks)}
    caveats = []
    for row in results["results"]:
        name = format_test_name(row)
        cell = f"{row['accuracy']:.2f} +- {row['ci95']:.2f}"
        lines[name] = lines.get(name, "") + f" {cell:>15}"
        if row["attack"] == "clean" and row["accuracy"] - row["ci95"] < 1.1 * chance:
            caveats.append(f"{name}: it is not clearly above chance ({chance:.3g}%), so it may have learned nothing")
        if row["attack"] == "clean" and row.get("classes") == settings["n_way"]:
            caveats.append(f"{name}: all tasks have the same classes, so the interval says nothing about other classes")
        if percentage := row.get("no_gradient"):
            caveats.append(f"{name}: {percentage:.3g}% of queries had a zero or NaN input gradient, and count as wrong")
    width = max(map(len, lines))
    heading = "accuracy in % with 95% intervals; {test_tasks} tasks, eps {eps_test:g}/255, bn {bn}".format(**settings)
    return "\n".join([heading, *(name.ljust(width) + cells for name, cells in lines.items()), *caveats])


def get_environment_info(device: torch.device) -> Settings:
    """The hardware and software of a run. The commit ends in "-dirty" if the checkout has uncommitted changes."""
    commit = ""
    if (PROJECT_ROOT / ".git").exists():
        with suppress(OSError):
            command = ["git", "describe", "--always", "--dirty"]
            commit = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True).stdout.strip()
    return {
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "commit": commit,
        "threads": torch.get_num_threads(),
        "processes": get_world_size(),
    }


# ---------------------------------------------------------------------------------------------- the run directory


class RunDirectory:
    """The output directory of one run: its lock, its log and its checkpoints. Only rank 0 accesses it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.path = Path(config.out)
        self.best_path = self.path / "best.pt"
        self.last_path = self.path / "last.pt"
        self.log_file: io.FileIO | None = None  # open on rank 0 while it holds the lock

    def load_initial_checkpoint(self) -> Checkpoint:
        """The checkpoint to test or resume, or {} for a new run. Raise InputError rather than overwrite a run."""
        return run_on_rank_zero(self._load_initial_checkpoint)

    def _load_initial_checkpoint(self) -> Checkpoint:
        config = self.config
        if config.eval:
            return load_checkpoint(config.eval)
        last = load_checkpoint(self.last_path) if self.last_path.exists() else {}
        if last and config.resume:
            if "optimizer" not in last:
                raise InputError(f"{self.last_path} holds only weights, so it cannot be resumed: use --init")
            if last["step"] > config.steps:
                raise InputError(f"{self.path} is at step {last['step']}, past --steps {config.steps}")
            return last
        if last.get("step") or self.best_path.exists() or (self.path / "results.json").exists():
            raise InputError(f"{self.path} already holds a run: add --resume if it has a last.pt, or change --out")
        return {}

    def acquire_lock(self) -> None:
        """Create the directory and lock it. The lock ends with the process, so a kill leaves nothing to clean up."""
        run_on_rank_zero(self._acquire_lock)

    def _acquire_lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=self.path).close()  # a read-only directory must fail now, not after the test
        if self.config.eval or self.log_file:
            return
        log_file = (self.path / "log.jsonl").open("ab", buffering=0)
        try:
            data.lock_file(log_file)
        except BlockingIOError:
            log_file.close()
            raise InputError(f"another run is writing to {self.path}: change --out") from None
        self.log_file = log_file

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Release the lock on exit, because a notebook keeps a failed Run alive in its traceback."""
        try:
            self.acquire_lock()
            yield
        finally:
            if self.log_file:
                self.log_file.close()
            self.log_file = None

    def has_best(self) -> bool:
        return run_on_rank_zero(self.best_path.exists)

    def load_best(self) -> Checkpoint:
        return run_on_rank_zero(load_checkpoint, self.best_path)

    def save_checkpoint(self, path: Path, checkpoint: Checkpoint) -> None:
        if self.log_file:
            write_file(path, checkpoint)

    def append_log(self, record: dict[str, float]) -> None:
        if self.log_file:
            self.log_file.write(json.dumps(record).encode() + b"\n")

    def get_log_size(self) -> int:
        return self.log_file.seek(0, os.SEEK_END) if self.log_file else 0

    def truncate_log(self, byte_count: int) -> None:
        if self.log_file:
            self.log_file.truncate(min(byte_count, self.get_log_size()))


# ============================================================================== 6. fast path
# The fast path traces task_loss into a graph, and runs it for several tasks concurrently: on CPU threads, or as CUDA
# graphs on streams. Each new graph is checked against the eager loop. docs/speed.md describes it.
# Private PyTorch APIs are used only here, and looked up at call time, so that a missing one causes a fallback.

MAX_TRACE_COUNT = 3
CUDA_STREAM_COUNT = 4
CHECKED_TASK_COUNT = 2  # the tasks on which a new graph is compared with the eager loop


class FastPathUnsupported(Exception):
    """The fast path does not support what the script does. The message names the cause."""


class ExecutionPlan(NamedTuple):
    thread_count: int = 1  # concurrent tasks on a CPU
    use_cuda_graphs: bool = False

    @property
    def is_eager(self) -> bool:
        return self.thread_count == 1 and not self.use_cuda_graphs


# ---------------------------------------------------------------------------------------------- device and precision

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4


def prepare_device(config: Config) -> torch.device:
    """Validate `config.device`, and set it up."""
    name = config.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):  # MPS lacks some second derivatives
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name != "cpu":
        index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
        if index >= torch.cuda.device_count():
            raise InputError(f"cuda:{index} is missing, or not visible to PyTorch: try --device cpu")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if platform.libc_ver()[0] == "glibc" and not config.plain:
        # By default glibc returns large buffers to the kernel, and the next task page-faults on each of them again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TOP_PAD, 2**26)  # keeps the heaps of each thread
    return torch.device("cpu")


def check_bf16_support(device: torch.device) -> None:
    with suppress(AttributeError, RuntimeError):  # no public API reports this
        if device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            raise InputError("this CPU has no bfloat16 kernels, so --bf16 would be many times slower: remove it")


def wrap_autocast(function: Callable, config: Config, device: torch.device) -> Callable:
    if config.bf16:  # a CUDA graph cannot use autocast's weight cache
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(function)
    return function


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and disable TF32 and bfloat16 kernels, which are too imprecise for a reported value."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    backends = [cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn, torch.backends.cuda.matmul, mkldnn.matmul]

    def set_precisions(precisions: list[str]) -> None:
        # Reading PyTorch's legacy flags raises unless they agree with `fp32_precision`, and setting them changes it.
        cudnn.allow_tf32 = precisions[0] == "tf32"
        matmul_precisions = precisions[-2:]
        if matmul_precisions[-1] == "bf16":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.set_float32_matmul_precision("high" if "tf32" in matmul_precisions else "highest")
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision

    previous_precisions = [backend.fp32_precision for backend in backends]
    previous_modes = {layer: layer.training for layer in model.modules()}
    set_precisions(["ieee"] * len(backends))
    model.eval()
    try:
        yield
    finally:
        set_precisions(previous_precisions)
        for layer, mode in previous_modes.items():
            layer.training = mode


@contextmanager
def use_deterministic_kernels() -> Iterator[None]:
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[dD]eterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


# ---------------------------------------------------------------------------------------------- tracing


def capture_graph_backend(graph: torch.fx.GraphModule, _: object) -> Callable:
    """torch.compile backend that returns `(graph, inputs)` instead of executing `graph`."""
    output_count = len(graph.graph.output_node().all_input_nodes)
    if output_count != 1:
        raise FastPathUnsupported(f"it stores a tensor: the traced graph has {output_count} outputs, expected 1")
    if "_data_attr" in graph.code:
        raise FastPathUnsupported("it uses Tensor.data")
    if "synchronize" in graph.code:
        raise FastPathUnsupported("it calls a host-device synchronization")
    return lambda *inputs: [(graph, inputs)]


def check_compiling() -> None:
    """Call this first in a traced function, which would otherwise be executed if torch.compile is disabled."""
    if not torch.compiler.is_compiling():
        raise FastPathUnsupported("torch.compile is disabled, as with TORCHDYNAMO_DISABLE=1")


def trace_graph(function: Callable, *args: object) -> Any:
    """Trace `function(*args)` into a graph that references no module, so that concurrent tasks can all execute it.

    This uses TorchDynamo, whose guards check on each later call that nothing which `function` read has changed.
    """
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise FastPathUnsupported("it runs under torch.autocast; --bf16 is supported")
    if torch.is_anomaly_enabled():
        raise FastPathUnsupported("autograd anomaly detection is enabled")
    if nn.modules.module._has_any_global_hook():
        raise FastPathUnsupported("a global module hook is registered")
    dynamo_settings = importlib.import_module("torch._dynamo").config.patch(
        recompile_limit=MAX_TRACE_COUNT, skip_nnmodule_hook_guards=False, side_effect_replay_policy="warn"
    )
    previous_log_level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # PyTorch logs several pages for a failure that one line explains
    try:
        with dynamo_settings, warnings.catch_warnings():
            # A mutated Python object is an error, except those that functional_call and a function mode restore.
            warnings.filterwarnings("ignore", "While compiling")
            warnings.filterwarnings(
                "error", r"While compiling.*(?<!_parameters)(?<!_buffers)(?<!source>)[\"'](, [\"']|]$)"
            )
            return torch.compile(function, fullgraph=True, dynamic=False, backend=capture_graph_backend)(*args)
    except Exception as error:  # TorchDynamo has no public exception class
        raise FastPathUnsupported(describe_trace_error(error, function)) from error
    finally:
        logging.disable(previous_log_level)


def describe_trace_error(error: Exception, function: Callable) -> str:
    error = getattr(error, "inner_exception", error)
    if isinstance(error, FastPathUnsupported):
        return str(error)
    if "RecompileLimit" in type(error).__name__:
        guard = torch._dynamo.utils.guard_failures[function.__code__][-1]  # such as "0/0: config.w_adv == 0.5  # ..."
        expression = re.split(r" == |\s+#|\n", guard.partition(": ")[2])[0]
        return f"{expression:.120} changed {MAX_TRACE_COUNT} times; hold a number that changes in a 0-d tensor"
    if mutation := re.search(r"While compiling.*?(\[.*\])", str(error)):
        names = re.findall(r"\"(.*?)\"", mutation[1])
        return f"it mutates {format_list(n for n in names if not n.endswith(('_parameters', '_buffers'))):.120}"
    if "data-dependent" in str(error).lower():
        return "it reads a tensor's value in Python, as with .item() or `if tensor:`"
    explanation = re.search(r"Explanation: (.*)", str(error))
    return f"tracing failed: {explanation[1] if explanation else get_first_line(error):.160}"


@contextmanager
def guard_fast_path() -> Iterator[None]:
    """Convert any exception to FastPathUnsupported, after restoring the autograd state of the current thread."""
    try:
        functorch = importlib.import_module("torch._C._functorch")
        get_transform_depth = functorch.get_dynamic_layer_stack_depth
        pop_transform = functorch.pop_dynamic_layer_stack
    except (ImportError, AttributeError) as error:
        raise FastPathUnsupported(f"this PyTorch version lacks a private API ({error})") from error
    was_grad_enabled = torch.is_grad_enabled()
    transform_depth = get_transform_depth()
    try:
        yield
    except Exception as error:
        # A graph has no `with` blocks, so an exception leaves its thread inside torch.func.grad or torch.no_grad.
        while get_transform_depth() > transform_depth:
            pop_transform()
        torch.set_grad_enabled(was_grad_enabled)
        raise FastPathUnsupported(get_first_line(error)) from error


class TensorAlphaOverride(TorchFunctionMode):
    """Rewrite `add` and `sub` with a tensor `alpha` as `addcmul`, because PyTorch would read its value on the host."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Tensor:
        alpha = (kwargs or {}).get("alpha")
        if isinstance(alpha, Tensor) and func in (torch.add, Tensor.add):
            return torch.addcmul(args[0], args[1], alpha)
        if isinstance(alpha, Tensor) and func in (torch.sub, Tensor.sub):
            return torch.addcmul(args[0], args[1], -alpha)
        return func(*args, **(kwargs or {}))


def call_with_tensor_alpha(task_loss: TaskLoss, *args: object) -> Losses:
    with TensorAlphaOverride():
        return task_loss(*args)


def compute_stacked_losses(
    task_loss: TaskLoss, model: nn.Module, params: Params, task: Task, noise: object, config: Config
) -> tuple[Tensor, list[str]]:
    """One tensor of the task's contribution to the mean loss, followed by each term; and the names of the terms."""
    losses = task_loss(model, dict(params), task, noise, config)
    check_scalar_losses(losses)
    values = [sum_losses(losses) / config.meta_batch, *detach(losses).values()]
    return torch.stack([value.sum() for value in values]), list(losses)


def trace_stacked_losses(
    task_loss: TaskLoss, model: nn.Module, params: Params, task: Task, noise: object, config: Config
) -> tuple[Tensor, list[str]]:
    check_compiling()
    return compute_stacked_losses(task_loss, model, params, task, noise, config)


def trace_adaptation(model: nn.Module, adapt: Adapt, config: Config, task: Task) -> Tensor:
    check_compiling()
    return adapt_and_predict(model, adapt, config, task)


@torch.no_grad()
def adapt_and_predict(model: nn.Module, adapt: Adapt, config: Config, task: Task) -> Tensor:
    """The script's part of a test, with at most two inner steps."""
    steps = min(config.inner_steps_test, 2)
    adapted = adapt(model, detach(dict(model.named_parameters())), task.support, task.support_labels, steps, config)
    return functional_call(model, adapted, task.query)


def detach_as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def run_forward_backward(graph: Callable, *inputs: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """Execute the graph of `compute_stacked_losses`. Return the terms, and the gradients by the index of the input."""
    leaves = [detach_as_leaf(tensor) for tensor in inputs]
    with guard_fast_path():
        (values,) = graph(*leaves)
        values[0].backward()
    return values[1:].detach(), {index: leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}


# ---------------------------------------------------------------------------------------------- checks of a graph


def check_side_effects(function: Callable, inputs: Sequence[Tensor], sync_check: bool = False) -> list[Tensor]:
    """Call `function` on clones of `inputs`, and return the clones. Raise if concurrent calls would interfere.

    With `sync_check`, a host-device synchronization also raises.
    """
    clones = [detach_as_leaf(tensor.clone()) for tensor in inputs]
    generators = (torch.default_generator, *torch.cuda.default_generators)
    states = [generator.get_state() for generator in generators]
    if sync_check:
        torch.cuda.set_sync_debug_mode("error")
    try:
        function(*clones)
    finally:
        if sync_check:
            torch.cuda.set_sync_debug_mode("default")
    if not all(torch.equal(generator.get_state(), state) for generator, state in zip(generators, states, strict=True)):
        raise FastPathUnsupported("it samples from the global random generator, as dropout does")
    devices = {str(tensor.device) for tensor in inputs}
    if len(devices) > 1:
        raise FastPathUnsupported(f"it reads tensors on several devices: {format_list(sorted(devices))}")
    if any(clone._version for clone in clones) or not all(map(torch.equal, clones, inputs)):
        raise FastPathUnsupported("it modifies a parameter, a buffer or another input in place")
    return clones


def check_no_subgraphs(graph: torch.fx.GraphModule) -> None:
    """TorchDynamo traces the backward of an autograd.Function without gradients, which drops second-order terms."""
    if any(isinstance(child, torch.fx.GraphModule) for child in graph.children()):
        raise FastPathUnsupported("it calls a custom autograd.Function or another higher-order operator")


def check_matches_eager(function: Callable, inputs: Sequence[Tensor], run_eager: Callable, params: Params) -> None:
    """Raise unless the traced `function` gives the losses and gradients of `run_eager`. `.grad` is unchanged."""
    leaves = list(dict.fromkeys([*params.values(), *(x for x in inputs if x.is_leaf and x.requires_grad)]))
    compute_gradients = partial(torch.autograd.grad, inputs=leaves, retain_graph=True, materialize_grads=True)
    with use_deterministic_kernels():
        losses, input_gradients = function(*inputs)
        gradients = compute_gradients([inputs[i] for i in input_gradients], grad_outputs=[*input_gradients.values()])
        expected_values = run_eager()[0]
        expected_gradients = compute_gradients(expected_values[0])
    comparisons = {"losses": (losses, expected_values[1:].detach()), "gradients": (gradients, expected_gradients)}
    for name, (actual, expected) in comparisons.items():
        errors = torch.stack([(a - e).double().norm() for a, e in zip(actual, expected, strict=True)])
        norms = torch.stack([e.double().norm() for e in expected])
        # The tolerance is relative to each tensor. Its floor is for tensors that are zero up to rounding.
        tolerances = torch.finfo(expected_values.dtype).eps ** 0.5 * (norms + 0.01 * norms.norm())
        if norms.isfinite().all() and not (errors <= tolerances).all():
            relative_error = errors.norm() / norms.norm()
            raise FastPathUnsupported(f"the traced {name} differ from the eager loop's by {relative_error:.2%}")


def check_replica_isolation(model: nn.Module, adapt: Adapt, config: Config, task: Task, plan: ExecutionPlan) -> None:
    """Raise unless tests can run concurrently, with a replica of `model` for each thread.

    Tracing all steps of all attacks would take a minute, so tests execute the Python code. Only the script's part is
    traced, to verify that it has no side effects.
    """
    replica = deepcopy(model)
    graph, inputs = trace_graph(trace_adaptation, replica, adapt, config, task)
    check_side_effects(graph.forward, inputs)
    if set(inputs) & set(model.parameters()):
        raise FastPathUnsupported("a deep copy of the model still uses the original's parameters")
    if plan.thread_count == 1:
        return
    # functional_call swaps a module's tensors in place, so threads would race on a module that is not replicated.
    called_modules: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called_modules.add(module)):
        adapt_and_predict(replica, adapt, config, task)
    for module in called_modules - set(replica.modules()):
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            raise FastPathUnsupported(f"adapt calls a {type(module).__name__} that is not a submodule of the model")


# ---------------------------------------------------------------------------------------------- concurrency


class BatchNormFunction(torch.autograd.Function):
    """BatchNorm on (pixel, channel). PyTorch's second derivative of it takes nearly half of a step's CUDA kernels."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple:
        return torch.native_batch_norm(x, weight, bias, None, None, True, 0, eps)  # the output, the mean and 1 / std

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[:2], *output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Tensor, *_: None) -> tuple:
        return *BatchNormBackwardFunction.apply(g, *ctx.saved_tensors), None


class BatchNormBackwardFunction(torch.autograd.Function):
    """The gradients for x, the weight w and the bias: w P(g), Σ g z and Σ g.

    g is the output gradient, s is 1 / std, z = s (x - mean), and P(g) = s (g - mean(g) - z mean(g z)).
    """

    @staticmethod
    def forward(g: Tensor, x: Tensor, w: Tensor, mean: Tensor, s: Tensor) -> tuple:
        return torch.ops.aten.native_batch_norm_backward(g, x, w, None, None, mean, s, True, 0, [True] * 3)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, a: Tensor, b: Tensor, c: Tensor) -> tuple:
        """The gradients of Σ a w P(g) + b Σ g z + c Σ g. a, g and x are (pixel, channel); b and c are (channel,)."""
        if torch.is_grad_enabled():
            raise FastPathUnsupported("it takes a third derivative of BatchNorm")
        g, x, w, mean, s = ctx.saved_tensors
        projected_g, sum_gz, _ = BatchNormBackwardFunction.forward(g, x, torch.ones_like(w), mean, s)
        projected_a, sum_az, _ = BatchNormBackwardFunction.forward(a, x, torch.ones_like(w), mean, s)
        w_gradient = (a * projected_g).sum(0)
        z = (x - mean) * s
        k = w * s / -len(x)
        x_gradient = (projected_g * b.addcmul(k, sum_az)).addcmul(projected_a, k * sum_gz).addcmul(z, k * w_gradient)
        g_gradient = c.addcmul(z, b).addcmul(projected_a, w)
        return g_gradient, x_gradient, w_gradient, None, None


def apply_fast_batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`F.batch_norm`, with BatchNormFunction for the calls that `BatchNorm` makes."""
    if x.ndim > 2 or args[0] is not None or kwargs["bias"] is None:
        return F.batch_norm(x, *args, **kwargs)
    return BatchNormFunction.apply(x, kwargs["weight"], kwargs["bias"], kwargs["eps"])[0]


def capture_cuda_graph(function: Callable, example_inputs: Sequence[Tensor]) -> Callable:
    """Capture `function` as a CUDA graph. The result launches a replay, and returns a function that waits."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    with BatchNormOverride(apply_fast_batch_norm):  # it is no faster on a CPU
        # A host-device synchronization must raise in this dry run, because PyTorch cannot undo a failed capture.
        static_inputs = check_side_effects(function, example_inputs, sync_check=True)
        with torch.cuda.graph(graph, stream=stream):
            static_outputs = function(*static_inputs)

    @torch.no_grad()
    def launch_replay(inputs: Sequence[Tensor]) -> Callable:
        torch._foreach_copy_(static_inputs, list(inputs))
        stream.wait_stream(torch.cuda.current_stream())
        with stream:
            graph.replay()
        return wait_for_outputs

    def wait_for_outputs() -> object:
        torch.cuda.current_stream().wait_stream(stream)
        return static_outputs

    return launch_replay


@cache
def get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    # In a new thread, get_num_threads initializes the intra-op thread count from the current setting.
    return ThreadPoolExecutor(thread_count, initializer=torch.get_num_threads)


@contextmanager
def limit_intra_op_threads(concurrent_tasks: int) -> Iterator[None]:
    core_count = torch.get_num_threads()
    torch.set_num_threads(core_count // concurrent_tasks)
    try:
        yield
    finally:
        torch.set_num_threads(core_count)


def run_concurrently(jobs: Iterable[tuple[Callable, Any]], plan: ExecutionPlan, cuda_graphs: dict) -> Iterator:
    """Yield `function(*inputs)` for each job, in order, so that a sum over them is deterministic.

    On CUDA, an output is valid only until the next one is requested, because a replay overwrites it.
    """
    if plan.is_eager:
        yield from (function(*inputs) for function, inputs in jobs)
        return
    max_pending = CUDA_STREAM_COUNT if plan.use_cuda_graphs else 2 * plan.thread_count
    pending: deque[Callable] = deque()
    for index, (function, inputs) in enumerate(jobs):
        if plan.use_cuda_graphs:
            key = (function, index % CUDA_STREAM_COUNT)
            if key not in cuda_graphs:
                cuda_graphs[key] = capture_cuda_graph(function, inputs)
            pending.append(cuda_graphs[key](inputs))
        else:
            pending.append(get_thread_pool(plan.thread_count).submit(function, *inputs).result)
        if len(pending) == max_pending:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def evaluate_tasks(
    score: Callable, split: data.Split, k_shot: int, count: int, config: Config, device: Any, plan: ExecutionPlan
) -> Losses:
    """The accuracies `score(task, noise)` on the first `count` tasks of `split`, each (task,), sharded over ranks."""

    def score_tensors(*tensors: Tensor) -> Losses:
        return score(Task(*tensors[:-1]), tensors[-1])

    def make_job(index: int) -> tuple[Callable, list[Tensor]]:
        task, noise = sample_eval_task(split, index, k_shot, config, device)
        return score_tensors, [*task, noise]

    shard = get_rank_indices(count)
    indices = shard or [0]  # a rank with no task still needs the attack names
    progress_bar = data.ProgressBar(f"{split.name}, {k_shot}-shot", count)
    accuracies: Losses = defaultdict(lambda: torch.zeros(count, device=device))
    for index, scores in zip(indices, run_concurrently(map(make_job, indices), plan, {}), strict=True):
        for name, value in scores.items():
            accuracies[name][index] = value if shard else 0
        progress_bar.update(min(index + 1, count - 1))
    return {name: all_reduce_sum(values) for name, values in accuracies.items()}


class TaskExecutor:
    """Executes the tasks of a step or a test on the fastest path that is correct, or falls back to the eager loop."""

    def __init__(self, config: Config, model: nn.Module, device: torch.device, is_builtin: bool) -> None:
        self.config = config
        self.model = model
        self.device = device
        self.is_builtin = is_builtin  # only the built-in backbones are known to support channels-last
        self.is_plain = config.plain  # also set if the eager loop fails with channels-last
        self.fallback_phases: set[str] = set()  # "training" and "tests", once the fast path has failed in them
        self.graph_cache: dict = {}  # each checked graph's function, and each (function, stream)'s CUDA graph
        with suppress(Exception):  # if TorchDynamo is broken, tracing reports it
            torch.compiler.reset()  # the graphs of an earlier run would count towards MAX_TRACE_COUNT

    def backward(self, task_loss: TaskLoss, tasks: Task, noise: object, parameters: Sequence[Tensor]) -> Losses:
        """Set `.grad` of `parameters` to the meta-gradient of this rank's `tasks`, and return the mean losses."""
        config = self.config
        plan = self._make_plan(len(tasks.query))
        should_trace = not plan.is_eager and self._should_trace(config.steps)
        if any(isinstance(value, Tensor) for value in vars(config).values()):
            task_loss = partial(call_with_tensor_alpha, task_loss)

        def compute_gradients(use_fast_path: bool) -> Losses:
            for p in parameters:
                p.grad = None
            params = trainable(self.model)
            # An untraced run has the same thread count, so that it rounds identically if it is extended later.
            # Of the attention kernels, only the math kernel has a second derivative.
            with limit_intra_op_threads(plan.thread_count if use_fast_path else 1), sdpa_kernel(SDPBackend.MATH):
                if use_fast_path and should_trace:
                    return self._backward_traced(task_loss, params, tasks, noise, plan)
                return backward(wrap_autocast(task_loss, config, self.device), self.model, params, tasks, noise, config)

        return self._run_with_eager_fallback("training", self.model, compute_gradients)

    def evaluate(
        self, model: nn.Module, adapt: Adapt, config: Config, attacks: dict, split: data.Split, k_shot: int, count: int
    ) -> Losses:
        """The accuracies of `model`, each (task,), on the first `count` tasks of `split`, also under `attacks`."""
        config = copy(config)
        for name, value in vars(config).items():
            if isinstance(value, Tensor) and value.ndim == 0:  # constant during a test
                setattr(config, name, value.item())
        plan = self._make_plan(count)
        thread_state = threading.local()

        def score_with(model: nn.Module, task: Task, noise: Tensor) -> Losses:
            params: dict = {name: model.get_parameter(name) for name in trainable(self.model)}  # `model` may be frozen
            return score_task(partial(fit_predictor, model, params, adapt, config), config, attacks, task, noise)

        def score_with_replica(task: Task, noise: Tensor) -> Losses:
            if not hasattr(thread_state, "replica"):
                thread_state.replica = deepcopy(model)
            return score_with(thread_state.replica, task, noise)

        def compute_accuracies(use_fast_path: bool) -> Losses:
            evaluate = partial(evaluate_tasks, split=split, k_shot=k_shot, count=count, config=config)
            if not use_fast_path or plan.is_eager or attacks or not self._should_trace(count):
                return evaluate(partial(score_with, model), device=self.device, plan=ExecutionPlan())
            with guard_fast_path():
                task, _ = sample_eval_task(split, 0, k_shot, config, self.device)
                check_replica_isolation(model, adapt, config, task, plan)
                with limit_intra_op_threads(plan.thread_count):
                    return evaluate(score_with_replica, device=self.device, plan=plan)

        with evaluation_mode(model):
            return self._run_with_eager_fallback("tests", model, compute_accuracies)

    def _make_plan(self, task_count: int) -> ExecutionPlan:
        if self.device.type == "cuda":
            return ExecutionPlan(use_cuda_graphs=True)
        return ExecutionPlan(thread_count=min(task_count, torch.get_num_threads()))

    def _should_trace(self, repetitions: int) -> bool:
        """Tracing takes seconds, which is amortized over about 35 steps or test tasks of conv4 at 32 px."""
        pixel_count = self.config.n_query * self.config.image_size**2
        return repetitions * pixel_count * sum(map(torch.numel, self.model.parameters())) > 1e10

    @guard_fast_path()
    def _backward_traced(
        self, task_loss: TaskLoss, params: Params, tasks: Task, noise: object, plan: ExecutionPlan
    ) -> Losses:
        jobs = []
        new_graph_uses: dict = {}
        for index in range(len(tasks.query)):
            arguments = (task_loss, self.model, params, pick(tasks, index), pick(noise, index), self.config)
            (graph, inputs), loss_names = trace_graph(trace_stacked_losses, *arguments)
            if graph not in self.graph_cache:
                check_no_subgraphs(graph)
                function = partial(run_forward_backward, wrap_autocast(graph.forward, self.config, self.device))
                check_side_effects(function, inputs)
                self.graph_cache[graph] = function
                new_graph_uses[graph] = 0
            if new_graph_uses.get(graph, CHECKED_TASK_COUNT) < CHECKED_TASK_COUNT:
                new_graph_uses[graph] += 1
                run_eager = partial(wrap_autocast(compute_stacked_losses, self.config, self.device), *arguments)
                check_matches_eager(self.graph_cache[graph], inputs, run_eager, params)
            jobs.append((self.graph_cache[graph], inputs))
        losses_by_task = []
        for (_, inputs), (losses, gradients) in zip(jobs, run_concurrently(jobs, plan, self.graph_cache), strict=True):
            torch.autograd.backward([inputs[index] for index in gradients], list(gradients.values()))
            losses_by_task.append(dict(zip(loss_names, losses.clone(), strict=True)))
        return average_losses(losses_by_task, self.config.meta_batch)

    def _run_with_eager_fallback(self, phase: str, model: Any, compute: Callable[[bool], Losses]) -> Losses:
        """Call `compute(use_fast_path)`. If it fails, retry with the eager loop, and then without channels-last.

        Every attempt starts from the same random state, so an error in the script recurs, and is raised by the last.
        """
        restore_random_state = save_random_state()
        cause = ""
        while True:
            if self.is_builtin:
                model.channels_last = not self.is_plain
            try:
                result = compute(not self.is_plain and phase not in self.fallback_phases)
                break
            except (FastPathUnsupported, RuntimeError, ValueError) as error:
                if self.is_plain:
                    raise
                cause = get_first_line(error)
            self.is_plain = phase in self.fallback_phases
            self.fallback_phases.add(phase)
            self.graph_cache.clear()  # frees the memory of the CUDA graphs
            restore_random_state()
        if cause:
            say(f"note: falling back to the eager loop in {phase}, because {cause}")
        return result


# ============================================================================== 7. model validation


def identify_backbone(model: nn.Module, config: Config) -> str:
    """The name of the built-in encoder that `model` has. Otherwise `config.backbone` if custom, or else "custom"."""
    encoder = getattr(model, "encoder", model)
    # Two names can build the same network, so the configured one is tried first.
    for name in sorted(BUILTIN_BACKBONES, key=lambda name: name != config.backbone):
        with torch.device("meta"):
            reference = BUILTIN_BACKBONES[name](data.info(config.dataset).channels, config.image_size)
        torch.func.replace_all_batch_norm_modules_(reference)
        if repr(reference) == repr(encoder) and list(reference.state_dict()) == list(encoder.state_dict()):
            return name
    return "custom" if config.backbone in BUILTIN_BACKBONES else config.backbone


def is_pretrained(model: nn.Module) -> bool:
    """Whether a normalization layer's weight is not constant. It is constant only before any training."""
    weights = [p for name, p in model.named_parameters() if name.endswith(".weight") and p.ndim == 1]
    return any(weight.min() != weight.max() for weight in weights)


class Float64Override(TorchFunctionMode):
    """Turn each cast to float32 into a cast to float64, so that it remains the identity, as it is in training."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Tensor:
        def promote(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype == torch.float32 else dtype

        func = Tensor.double if func is Tensor.float else func
        return func(*map_leaves(promote, torch.dtype, args), **map_leaves(promote, torch.dtype, kwargs or {}))


def validate_model(model: nn.Module, adapt: Adapt, config: Config, task: Task) -> None:
    """Dry-run a deep copy of a custom model, and raise InputError where it would give a wrong result or fail later."""
    restore_random_state = save_random_state()
    try:
        with sdpa_kernel(SDPBackend.MATH):
            model = deepcopy(model)
            with torch.no_grad():
                for p in model.parameters():  # a zero weight would hide the layers before it
                    p.add_(0.01 * torch.randn_like(p))
            adapted = check_adaptation(model, adapt, config, task)
            if not config.eval and config.steps:
                check_training_pass(model, adapted, config, task.query[:4], task.query_labels[:4])
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"the model fails a dry run of its passes and derivatives ({get_first_line(error)})"
        ) from error
    finally:
        restore_random_state()


def check_adaptation(model: nn.Module, adapt: Adapt, config: Config, task: Task) -> Params:
    """Check the model as a test uses it, and return the output of `adapt` for zero steps."""
    parameters = set(model.parameters())
    with evaluation_mode(model), torch.no_grad():
        adapted = adapt(model, detach(trainable(model)), task.support, task.support_labels, 0, config)
        check_predictor(make_predictor(model, adapted, task.support, config.bn), task.query[:4], config)
    if set(model.parameters()) != parameters:  # functional_call does not restore the tensors of such a layer
        raise InputError("the model lists a layer twice, which would never be trained: list it once, and call it twice")
    return adapted


def check_predictor(predict: Predict, images: Tensor, config: Config) -> None:
    """Raise InputError unless `predict` is deterministic and returns logits (image, way)."""
    expected_shape = (len(images), config.n_way)
    shape = tuple(getattr(predict(images), "shape", ()))
    if shape != expected_shape:
        raise InputError(f"logits must be one tensor (image, way), here of shape {expected_shape}, not {shape}")

    def compute_output() -> Tensor:
        if not config.attacks:
            return predict(images)
        return compute_input_gradient(lambda x: predict(x).square().sum(), images, use_autograd=True)

    output = compute_output()
    if (output - compute_output()).norm() > 1e-4 * output.norm():
        raise InputError("the model is random in tests, which misleads an attack: disable its noise in eval() mode")


def check_training_pass(model: nn.Module, adapted: Params, config: Config, images: Tensor, labels: Tensor) -> None:
    """Check the model in training mode. At second order, compare its second derivative with finite differences."""
    if any(name.endswith("_u") for name, _ in model.named_buffers()):
        raise InputError("spectral_norm's estimate would carry over from task to task: compute the exact norm instead")

    def compute_loss(params: Params) -> Tensor:
        torch.manual_seed(0)  # the same dropout mask on every call
        return F.cross_entropy(functional_call(model, adapted | params, images), labels)

    def compute_squared_gradient_norm(params: Params) -> Tensor:
        return torch.stack([g.square().sum() for g in grad(compute_loss)(params).values()]).sum()

    compute_loss({})
    if not config.inner_steps or config.first_order:
        return
    grad(compute_squared_gradient_norm)(detach(trainable(model)))  # raises if there is no second derivative
    adapted = {name: p.double() for name, p in adapted.items()}
    images = images.double()
    params = detach(trainable(model.double()))
    step = {name: 1e-10 * torch.randn_like(p) for name, p in params.items()}
    with Float64Override():
        try:
            gradients = grad(compute_squared_gradient_norm)(params)
        except RuntimeError as error:
            say(f"note: the model's second derivative is unchecked, because float64 fails ({get_first_line(error)})")
            return
        upper = compute_squared_gradient_norm({name: p + step[name] for name, p in params.items()})
        lower = compute_squared_gradient_norm({name: p - step[name] for name, p in params.items()})
    terms = torch.cat([(gradient * step[name]).flatten() for name, gradient in gradients.items()])
    if abs((upper - lower) / 2 - terms.sum()) > 1e-4 * terms.norm():  # the sum itself may be close to 0
        raise InputError(
            "the model's second derivative differs from finite differences, as with weight_norm, a detach or a "
            "cast to half precision: rewrite that layer, or add --first_order"
        )


# ============================================================================== 8. training loop

# Creating a Run consumes these. It reads all other settings on each use, so a script may change them in its loop.
IMMUTABLE_FIELDS = (
    *("dataset", "test_dataset", "image_size", "n_way", "backbone", "head", "init"),
    *("optimizer", "schedule", "weight_decay", "device", "out", "plain"),
)
SAVE_INTERVAL_SECONDS = 300
SLOW_STEP_SECONDS = 15  # torchrun and clusters kill a process 30 seconds after their signal, so save after such a step


class SplitLoader:
    """Loads the splits of a Config, with the checks against changed training images and against leakage."""

    def __init__(self, config: Config, identity: Any = None, training_hashes: TrainingHashes | None = None) -> None:
        self.config = config
        self.identity = identity
        self.training_hashes = dict(training_hashes or {})
        self.shape = (config.image_size, data.info(config.dataset).channels)
        self.cache: dict[tuple, data.Split] = {}

    def load_split(self, dataset: str, split_name: str, shape: tuple[int, int] | None = None) -> data.Split:
        """Load with no checks, at `shape` (image size, channels), which defaults to the model's."""
        config = self.config
        size, channels = shape or self.shape
        key = (dataset, split_name, size, channels)
        if key not in self.cache and data.is_in_memory(dataset):
            self.cache[key] = data.load_in_memory(config.in_memory_splits.get(dataset, {}), *key)
        elif key not in self.cache:
            use_all_classes = dataset != config.dataset
            self.cache[key] = data.load(dataset, split_name, size, config.data_root, channels, use_all_classes)
        return self.cache[key]

    def check_fingerprints(self) -> None:
        """Raise InputError unless the train and val splits are the identity's. A new run records them."""
        for split_name in ("train", "val"):
            split = self.load_split(self.config.dataset, split_name)
            data.check_class_count(split, self.config.dataset, split_name)
            fingerprint = split.compute_fingerprint()
            if self.identity[split_name] not in ("", fingerprint):
                raise InputError(
                    f"{split.name} differs from the one that this run began with (in a directory with no predefined "
                    "splits, a new class moves others between splits): restore it, test on new classes with "
                    "--test_dataset, or start a new run with --init"
                )
            self.identity[split_name] = fingerprint

    def load_training_splits(self) -> tuple[data.Split, data.Split]:
        """Return the train and val splits, and add the training images to `training_hashes`."""
        config = self.config
        self.check_fingerprints()
        names = ["train", "val", "test"] if config.dataset in config.test_dataset else ["train", "val"]
        splits = [self.load_split(config.dataset, name) for name in names]
        train, val = splits[:2]
        train.check_episode_shape(config.n_way, config.k_train, config.n_query)
        val.check_episode_shape(config.n_way, config.k_test[0], config.get_test_query_count(config.k_test[0]))
        data.check_disjoint({split.name: split.classes for split in splits})
        self.add_training_hashes(train)
        return train, val

    def add_training_hashes(self, split: data.Split) -> None:
        hashes = data.truncate_digests(itertools.chain(*split.digests))
        self.training_hashes[self.shape] = torch.cat([self.training_hashes.get(self.shape, hashes), hashes]).unique()

    def load_evaluation_split(self, dataset: str, split_name: str = "test") -> data.Split:
        """Return a split that can fill the test's tasks, and that has no class on which the weights were trained."""
        config = self.config
        if self.identity and dataset == config.dataset and data.is_flat(dataset):
            self.check_fingerprints()
        split = self.load_split(dataset, split_name)
        for k_shot in config.k_test:
            split.check_episode_shape(config.n_way, k_shot, config.get_test_query_count(k_shot))
        if split_name != "train":
            for shape, hashes in self.training_hashes.items():
                data.check_no_leakage(self.load_split(dataset, split_name, shape), hashes)
        return split


class LossLog:
    """Averages the losses of several steps into one line of log.jsonl. They stay on the device until then."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.loss_buffer: dict[str, list[Tensor]] = defaultdict(list)
        self.status = ""  # the last line, for the progress bar

    def append(self, losses: dict[str, Any]) -> None:
        for name, value in losses.items():
            self.loss_buffer[name].append(torch.as_tensor(value).detach().float())

    def flush(self, step: int) -> None:
        if self.loss_buffer:
            means = {name: torch.stack(values).mean().item() for name, values in self.loss_buffer.items()}
            self.loss_buffer.clear()
            check_finite(math.isfinite(sum_losses(means)), step)
            self.write(step, {"loss": sum_losses(means)} | means)

    def write(self, step: int, values: dict[str, float]) -> None:
        self.status = "  ".join(f"{name} {value:.3g}" for name, value in values.items())
        self.directory.append_log({"step": step} | values)


def check_finite(is_finite: bool, step: int) -> None:
    if not is_finite:
        raise InputError(
            f"training gave NaN or infinity by step {step}; earlier checkpoints are kept. "
            "Start again with a lower --inner_lr or --meta_lr"
        )


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect termination signals, so that the step can finish and be saved. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {}
    with suppress(ValueError):  # only the main thread can set handlers
        for number in signal.Signals:
            handler = signal.getsignal(number)
            is_termination = number.name in ("SIGINT", "SIGTERM", "SIGHUP") and handler != signal.SIG_IGN  # nohup
            is_preemption = number.name in ("SIGUSR1", "SIGUSR2") and handler == signal.SIG_DFL
            if is_termination or is_preemption:
                previous_handlers[number] = signal.signal(number, record_signal)
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) is record_signal:  # the script may have set a handler in its loop
                signal.signal(number, handler)


class Learner:
    """All that a meta-update needs, with no files: `model`, `optimizer` and the training `split` on `device`.

    `config` gives the task shape and the optimizer. `step` seeds the tasks, so increment it for each update.
    """

    def __init__(self, config: Config, model: nn.Module, split: data.Split | None, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.step = 0
        self.split: Any = split and split.to(device)
        self.model = model.to(device)
        self.optimizer = make_optimizer(model, config)
        self.backbone = identify_backbone(model, config)
        self.executor = TaskExecutor(config, self.model, device, self.backbone in BUILTIN_BACKBONES)
        self.last_sample = (-1, 0)  # the step of the last call to `sample_tasks`, and its index within that step
        self.noise_generators: list[torch.Generator] = []

    def sample_tasks(self, n_way: int = 0) -> Task:
        """Sample `config.meta_batch` training tasks: images (task, image, C, H, W) and labels (task, image).

        Each further call within a step returns new tasks. Under torchrun, this returns the rank's shard. A method with
        no fixed head may train with another `n_way` than `config.n_way`.
        """
        config = self.config
        if self.split is None:
            raise InputError("run.sample_tasks() needs the training split, which --eval and --steps 0 do not load")
        last_step, last_index = self.last_sample
        call_index = last_index + 1 if last_step == self.step else 0
        self.last_sample = (self.step, call_index)
        offset = call_index * config.meta_batch
        keys = [(config.seed, self.step, offset + index) for index in get_rank_indices(config.meta_batch)]
        self.noise_generators = [data.generator("noise", *key, device=self.device) for key in keys]
        generators = [data.generator("task", *key, device=self.split.images.device) for key in keys]
        n_way = n_way or config.n_way
        return data.sample_tasks(self.split, generators, n_way, config.k_train, config.n_query, self.device)

    def rand(self, *shape: int) -> Tensor:
        """Return uniform noise (task, *shape) in [0, 1) for the last sampled tasks, independent of their sharding."""
        return data.uniform(self._get_noise_generators(), *shape).to(self.device)

    def rand_like(self, images: Tensor) -> Tensor:
        """Return uniform noise in [0, 1) like `images` (task, image, C, H, W), for the last sampled tasks."""
        return rand_like(images, self._get_noise_generators())

    def backward(self, task_loss: TaskLoss, tasks: Task, noise: object) -> Losses:
        """Set `.grad` to the meta-gradient, as `common.backward` computes it, and return each term's mean over tasks.

        Within one step of `Run.steps`, a further call adds to `.grad`, unless an optimizer has stepped in between.
        """
        parameters = self._get_parameters()
        losses = self.executor.backward(task_loss, tasks, noise, parameters)
        return all_reduce_gradients(parameters, losses, self.model) if init_distributed() else losses

    def _get_parameters(self) -> list[Tensor]:
        """The model's parameters, followed by any others in the optimizer."""
        return list(dict.fromkeys([*self.model.parameters(), *get_optimizer_parameters(self.optimizer)]))

    def _get_noise_generators(self) -> list[torch.Generator]:
        if not self.noise_generators:
            raise InputError("call run.sample_tasks() before run.rand() or run.rand_like(), which sample per task")
        return self.noise_generators


class GradientAccumulator:
    """Decides when `.grad` is cleared, since scripts never call `zero_grad`: after an update, and between steps."""

    def __init__(self, get_parameters: Callable[[], list[Tensor]]) -> None:
        self.get_parameters = get_parameters
        self.is_applied = True  # an optimizer has stepped since `.grad` was last cleared
        self.is_computed = False  # `accumulate` has run since then
        self.has_warned = False

    def record_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self.is_applied:  # an optimizer of an inner loop, on other tensors, does not count
            self.is_applied = not set(self.get_parameters()).isdisjoint(get_optimizer_parameters(optimizer))

    def start_step(self) -> None:
        if self.is_computed and not self.is_applied and not self.has_warned:
            self.has_warned = True
            say("note: each step clears .grad, so to accumulate gradients, call run.backward several times in one step")
        if self.is_computed or self.is_applied:
            self._clear_gradients()

    def accumulate(self, set_gradients: Callable[[], Losses]) -> Losses:
        """Call `set_gradients`, which overwrites `.grad`, and add the gradients that are still to be applied."""
        if self.is_applied:
            self._clear_gradients()
        pending = {p: p.grad for p in self.get_parameters() if p.grad is not None}
        losses = set_gradients()
        for p, gradient in pending.items():
            p.grad = gradient if p.grad is None else gradient + p.grad
        self.is_applied = False
        self.is_computed = True
        return losses

    def _clear_gradients(self) -> None:
        for p in self.get_parameters():
            p.grad = None
        self.is_applied = False
        self.is_computed = False


@dataclass
class RunProgress:
    start_step: int  # at which this process began
    last_logged_step: int
    last_validated_step: int
    train_seconds: float
    phase: Literal["created", "training", "trained", "tested"] = "created"
    best_val_score: float | None = None  # of best.pt, once this process has scored it
    final_settings: Settings = field(default_factory=dict)  # when the loop ended


class Run(Learner):
    """A `Learner` with an output directory: it logs, validates, saves, resumes and tests.

    `adapt` is the script's inner loop, and `model` defaults to `build_model(config)`. Invalid input raises here, before
    any training. Before the loop, a script may assign `optimizer`, and `tested`: the model that is validated, saved as
    best.pt and tested, such as a weight average.
    """

    def __init__(self, config: Config, adapt: Adapt, model: nn.Module | None = None) -> None:
        self.source = ScriptSource(config, sys._getframe(1))
        model = build_model(config) if model is None else model
        device = prepare_device(config)
        if init_distributed() and get_world_size() > config.meta_batch and not config.eval:
            raise InputError(f"--meta_batch {config.meta_batch} is less than the {get_world_size()} processes")
        self.directory = RunDirectory(config)
        self.initial_checkpoint = self.directory.load_initial_checkpoint()
        parent = self.initial_checkpoint  # the source of the initial weights
        if config.init and not parent:
            parent = run_on_rank_zero(load_checkpoint, config.init)
        is_builtin = identify_backbone(model, config) in BUILTIN_BACKBONES
        self.is_pretrained = bool(parent.get("pretrained")) or (not is_builtin and is_pretrained(model))
        if not self.initial_checkpoint:
            if config.bf16:
                check_bf16_support(device)
            apply_encoder_defaults(config, model, is_builtin, self.is_pretrained)
        super().__init__(config, model, None, device)
        self.adapt = adapt
        self.tested = self.model
        self.kept: dict[str, Any] = {}
        self.settings = SettingHistory(config, self.initial_checkpoint)
        self.immutable_settings = {name: getattr(config, name) for name in IMMUTABLE_FIELDS}
        self.scheduler = BuiltinScheduler(config)
        self.accumulator = GradientAccumulator(self._get_parameters)
        self.loss_log = LossLog(self.directory)
        self.step = self.initial_checkpoint.get("step", 0)
        self.progress = RunProgress(
            start_step=self.step,
            last_logged_step=self.step,
            last_validated_step=self.initial_checkpoint.get("validated", 0),
            train_seconds=self.initial_checkpoint.get("train_seconds", 0.0),
        )
        self.progress_bar = data.ProgressBar("step", config.steps, self.step)
        self._load_initial_weights(parent)
        self.identity = self._build_identity(parent)
        self.loader = SplitLoader(config, self.identity, parent.get("seen"))
        self.val_split: Any = None
        self.test_splits = self._load_splits()
        if not is_builtin or type(model) is not Classifier or len(model.head.weight) != config.n_way:
            task, _ = sample_eval_task(self.test_splits[config.test_dataset[0]], 0, config.k_test[0], config, device)
            validate_model(self.model, adapt, config, task)
        self.directory.acquire_lock()

    def keep(self, **state: Any) -> None:
        """Save and resume these objects too, such as a scheduler. Each needs `state_dict` and `load_state_dict`."""
        if self.progress.phase != "created":
            raise InputError("call run.keep() before the loop over run.steps(), which restores the saved state")
        for name, value in state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise InputError(
                    f"run.keep({name}=) needs state_dict and load_state_dict, not a {type(value).__name__}"
                )
        self.kept |= state

    def steps(self) -> Iterator[int]:
        """Yield the number of each remaining step, from 1. Between steps, validate, save, and stop on a signal.

        Each step seeds the global generators of torch, `random` and NumPy from `config.seed` and its number.
        """
        config = self.config
        progress = self.progress
        self._check_not_tested()
        if config.eval:  # the script may have assigned initial values before its loop
            self.settings.restore(self.initial_checkpoint)
            return
        with self.directory.hold_lock(), register_optimizer_step_post_hook(self.accumulator.record_optimizer_step):
            if progress.phase == "created":  # else the script left an earlier loop, and now continues
                self._start_training()
            progress.phase = "training"
            self.progress_bar = data.ProgressBar("step", config.steps, self.step)
            try:
                while progress.last_validated_step < config.steps:
                    self._apply_config_changes()
                    next_validation = (progress.last_validated_step // config.val_every + 1) * config.val_every
                    with closing(self._iterate_steps(min(next_validation, config.steps))) as steps:
                        yield from steps
                    self._validate()
            finally:
                progress.final_settings = config.to_dict()
                if progress.phase == "training":
                    progress.phase = "trained"

    def backward(self, task_loss: TaskLoss, tasks: Task, noise: object) -> Losses:
        set_gradients = partial(super().backward, task_loss, tasks, noise)
        return self.accumulator.accumulate(set_gradients) if self.progress.phase == "training" else set_gradients()

    def log(self, losses: dict[str, Any]) -> None:
        """Record a step's `losses`: scalars by name, of which those named "metric/..." are not part of the loss."""
        if self.progress.phase == "created":
            raise InputError("call run.log() inside the loop over run.steps()")
        self.loss_log.append(losses)
        self.progress.last_logged_step = self.step
        if self.step % self.config.log_every == 0 or self.step == 1:
            self.loss_log.flush(self.step)
        if self.step < self.config.steps:
            self.progress_bar.update(self.step, self.loss_log.status)

    def test(self, **attacks: Attack) -> Results:
        """Test best.pt, with the settings that it was saved with. Write results.json, print it and return it.

        Each of `attacks` is a further test attack, `attack(predict, task, noise, config)`, which returns adversarial
        queries (query, C, H, W), an `Attacked` or a complete `Task`.
        """
        config = self.config
        with self.directory.hold_lock():
            if config.eval:
                checkpoint = self.initial_checkpoint
                if self._get_extra_parameters():  # a plain test of the model has none
                    restore_extra_parameters(self._get_extra_parameters(), checkpoint)
            else:
                checkpoint = self._finish_training()
            self.progress.phase = "tested"
            restore_model(self.tested, checkpoint)
            scores = {
                (dataset, k_shot): self.executor.evaluate(
                    self.tested, self.adapt, config, attacks, split.to(self.device), k_shot, config.test_tasks
                )
                for (dataset, split), k_shot in itertools.product(self.test_splits.items(), config.k_test)
            }
            results = Results(**self._build_metadata(), steps=self.step, tested_step=checkpoint["step"])
            results["environment"] = get_environment_info(self.device)
            return run_on_rank_zero(write_results, results, scores, self.test_splits, config)

    # ---------------------------------------------------------------------------------------------- startup

    def _load_initial_weights(self, parent: Checkpoint) -> None:
        if self.initial_checkpoint:
            restore_model(self.model, parent)
            return
        if parent:
            load_pretrained_weights(self.model, parent, self.config.init)
        if init_distributed():  # an encoder that the script built may differ between ranks
            self.model.load_state_dict(run_on_rank_zero(copy_state_dict_to_cpu, self.model))

    def _build_identity(self, parent: Checkpoint) -> Identity:
        if self.initial_checkpoint:
            return update_identity(self.initial_checkpoint["identity"], self.config, self.source)
        network = self.backbone
        if network not in BUILTIN_BACKBONES:
            network = data.compute_short_hash(re.sub(r"0x\w+", "", repr(self.model)))  # without memory addresses
        return create_identity(self.config, self.source, network, parent)

    def _load_splits(self) -> dict[str, data.Split]:
        """Set `split` and `val_split` if the run trains, and return the test splits."""
        config = self.config
        for dataset in config.test_dataset:  # a missing test split should fail before the larger ones are decoded
            self.loader.load_split(dataset, "test")
        if config.steps and not config.eval:
            self.split, self.val_split = (split.to(self.device) for split in self.loader.load_training_splits())
        elif config.eval and config.dataset != self.initial_checkpoint["config"]["dataset"]:
            self.loader.check_fingerprints()
        return {dataset: self.loader.load_evaluation_split(dataset) for dataset in config.test_dataset}

    def _start_training(self) -> None:
        """This runs at the first step, by which the script has assigned its optimizer and called `keep`."""
        config = self.config
        checkpoint = self.initial_checkpoint
        if self.directory.load_initial_checkpoint().get("step") != checkpoint.get("step"):  # now under the lock
            raise InputError(f"another run wrote to {config.out} while this one was loading: start this one again")
        if "optimizer" in config.explicit_fields and config.optimizer not in repr(self.optimizer).lower():
            raise InputError("the script assigns its own optimizer: remove --optimizer")
        if config.head == "zero" and not checkpoint and "head.weight" not in trainable(self.model):
            raise InputError("the head is frozen at zero, so it would pass no gradient: add --head random")
        if "initial_lr" in self.optimizer.param_groups[0]:  # every torch.optim scheduler adds this key
            self.scheduler.disable()
        self.optimizer.register_step_pre_hook(self._clip_gradients)
        if checkpoint:
            self._resume(checkpoint)
        self.directory.truncate_log(checkpoint.get("log_bytes", 0))  # later lines will be written again
        if not checkpoint:
            self._save_last()  # so that --resume knows the experiment, however early it stops
        self.initial_checkpoint = Checkpoint(source_hashes=checkpoint.get("source_hashes", {}))  # frees the tensors

    def _resume(self, checkpoint: Checkpoint) -> None:
        config = self.config
        if "out" not in config.explicit_fields and not self.source.matches_name(checkpoint.get("script", "")):
            raise InputError(f"{config.out} holds another script's run: give this one another method name or --out")
        if missing := self.kept.keys() - checkpoint["kept"].keys():
            raise InputError(f"{config.out} holds no state for {sorted(missing)}")
        for name, kept in self.kept.items():
            kept.load_state_dict(checkpoint["kept"][name])
        if self.tested is not self.model:
            self.tested.load_state_dict(checkpoint["tested"])
        restore_extra_parameters(self._get_extra_parameters(), checkpoint)
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.settings.restore(checkpoint, self.device)
        for name in self.scheduler.base_lrs.keys() & checkpoint.get("changed_settings", {}).keys():
            self.scheduler.base_lrs[name] = float(getattr(config, name))  # the optimizer's state already has it
        if len(self.identity["sources"]) == 1:  # an unchanged script takes the same path, and so rounds identically
            self.executor.fallback_phases.update(checkpoint.get("refused", ()))
        if not self.directory.has_best():
            self.progress.last_validated_step = max(self.step - 1, 0)
        say(f"resuming {config.out} at step {self.step}")

    # ---------------------------------------------------------------------------------------------- steps

    def _iterate_steps(self, last_step: int) -> Any:
        config = self.config
        save_time = time.monotonic()
        with defer_signals() as signals:
            while self.step < last_step and not all_reduce_sum(torch.tensor(len(signals))):
                start_time = time.monotonic()
                self.step += 1
                seed_global_generators(data.generator("step", config.seed, self.step, get_rank()).initial_seed())
                self.accumulator.start_step()
                try:
                    yield self.step
                finally:
                    end_time = time.monotonic()
                    self.progress.train_seconds += end_time - start_time
                self._apply_config_changes()
                hours = (end_time - start_time) * config.steps / 3600
                if self.step == self.progress.start_step + 3 and hours > 1 and config.optimizer != "muon":
                    say(f"\nnote: this run takes about {hours:.1f} hours. --optimizer muon --steps 2500 often suffices")
                if end_time - save_time > SAVE_INTERVAL_SECONDS or end_time - start_time > SLOW_STEP_SECONDS:
                    self._save_last()
                    save_time = end_time
            self._save_last()  # before validation, which a signal may then interrupt with no loss
        if signals or self.step < last_step:
            say(f"\nstopped after step {self.step} and saved it in {config.out}; continue with --resume")
            raise SystemExit(128 + max(signals, default=signal.SIGTERM))

    def _clip_gradients(self, optimizer: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """The pre-step hook of the outer optimizer. With a closure, the gradients exist only after it is called."""

        def clip_gradients(loss: object = None) -> object:
            if self.config.clip:
                nn.utils.clip_grad_norm_(get_optimizer_parameters(optimizer), self.config.clip)
            return loss

        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if closure is None:
            clip_gradients()
            return None
        return args[:1], {"closure": lambda: clip_gradients(closure())}

    def _check_not_tested(self) -> None:
        if self.progress.phase == "tested" and not self.config.eval:
            raise InputError("run.test() ends a run, so call it after the loop; --val_every validates during training")

    def _apply_config_changes(self) -> None:
        self._check_not_tested()
        for name, value in self.immutable_settings.items():
            if getattr(self.config, name) != value:
                raise InputError(f"config.{name} cannot change after the Run is created: set it before")
        self.scheduler.update(self.optimizer, self.step)

    # ---------------------------------------------------------------------------------------------- checkpoints

    def _get_extra_parameters(self) -> list[Tensor]:
        return self._get_parameters()[len(list(self.model.parameters())) :]

    def _build_metadata(self) -> RunMetadata:
        config = self.config
        current = config.to_dict()
        settings = self.settings.initial | {name: current[name] for name in config.get_field_names("test")}
        if not self.scheduler.is_enabled:
            settings["schedule"] = "constant"
        if self.backbone != config.backbone:
            settings.update(backbone=self.backbone, backbone_flag=config.backbone)
        if not config.eval:
            self.identity["settings"] = select_identity_settings(settings)
            self.identity["steps"] = self.step
        source_hashes = {self.source.text_hash: self.source.code_hash}
        return RunMetadata(
            format=FORMAT_VERSION,
            method=config.method,
            script=self.source.get_name(),
            config=settings,
            changed_settings=self.settings.get_changes(),
            identity=self.identity,
            source_hashes=self.initial_checkpoint.get("source_hashes", {}) | source_hashes,
            layers=describe_layer_types(self.model),
            pretrained=self.is_pretrained,
            train_seconds=self.progress.train_seconds,
        )

    def _build_checkpoint(self, model: nn.Module) -> Checkpoint:
        self.loss_log.flush(self.step)
        check_finite(all(p.isfinite().all() for p in self._get_parameters()), self.step)
        return Checkpoint(
            **self._build_metadata(),
            step=self.step,
            model=copy_state_dict_to_cpu(model),
            extra_parameters=[p.detach().to("cpu", copy=True) for p in self._get_extra_parameters()],
            frozen=[name for name, p in self.model.named_parameters() if not p.requires_grad],
            seen=self.loader.training_hashes,
        )

    def _save_last(self) -> None:
        checkpoint = self._build_checkpoint(self.model)
        if self.tested is not self.model:
            checkpoint["tested"] = copy_state_dict_to_cpu(self.tested)
        checkpoint["optimizer"] = self.optimizer.state_dict()
        checkpoint["kept"] = {name: kept.state_dict() for name, kept in self.kept.items()}
        checkpoint["validated"] = self.progress.last_validated_step
        checkpoint["refused"] = sorted(self.executor.fallback_phases)
        checkpoint["log_bytes"] = self.directory.get_log_size()
        check_loadable(checkpoint["optimizer"], "run.optimizer")
        for name, state in checkpoint["kept"].items():
            check_loadable(state, f"run.keep({name}=)")
        self.directory.save_checkpoint(self.directory.last_path, checkpoint)

    def _load_tested_state(self, checkpoint: Checkpoint) -> None:
        """Load all that a test depends on: the weights, the parameters outside the model, and the settings."""
        self.tested.load_state_dict(checkpoint["model"])
        restore_extra_parameters(self._get_extra_parameters(), checkpoint)
        if "changed_settings" in checkpoint:  # formats 1 to 4 did not store them
            self.settings.revert_to(checkpoint)

    def _finish_training(self) -> Checkpoint:
        """Load the state of best.pt for the test, and record in it how the run ended."""
        progress = self.progress
        if progress.phase == "created" and self.config.steps and not self.initial_checkpoint:
            raise InputError("call run.test() after the loop over run.steps(); steps=0 tests the initial weights")
        if progress.phase == "created":
            self._start_training()
        if progress.last_validated_step < self.step:  # the script left its loop early
            self.step = max(progress.last_logged_step, self.step - 1)
            self._save_last()
            self._validate()
        if not self.directory.has_best():  # no step was trained
            self.directory.save_checkpoint(self.directory.best_path, self._build_checkpoint(self.tested))
        best = self.directory.load_best()
        settings = self.config.to_dict()
        changed_after_loop = [name for name, value in progress.final_settings.items() if value != settings[name]]
        self._load_tested_state(best)
        for name in changed_after_loop:
            self.settings.set_value(name, settings[name])
        progress.final_settings = self.config.to_dict()
        if best["format"] >= 3:  # so that a later test can distinguish a finished run from an unfinished one
            metadata: Any = self._build_metadata()
            updates: Any = {key: metadata[key] for key in ("identity", "source_hashes", "changed_settings")}
            self.directory.save_checkpoint(self.directory.best_path, best | updates)
        return best

    # ---------------------------------------------------------------------------------------------- validation

    def _compute_val_score(self) -> tuple[float, dict[str, float]]:
        """The score that selects best.pt, and the validation accuracies in percent."""
        config = copy(self.config)
        config.attacks = ("pgd", "cw") if config.select == "robust" else ()
        config.step_size_test = (max(config.step_size_test),)
        scores = self.executor.evaluate(
            self.tested, self.adapt, config, {}, self.val_split, config.k_test[0], config.val_tasks
        )
        scores.pop("no_gradient", None)
        accuracies = {f"val_{name}": compute_mean_ci95(values)[0] for name, values in scores.items()}
        return accuracies["val_clean"] + accuracies.get("val_worst", 0), accuracies

    def _validate(self) -> None:
        progress = self.progress
        current = self._build_checkpoint(self.tested)
        if progress.best_val_score is None and self.directory.has_best():  # a resume may have changed test settings
            self._load_tested_state(self.directory.load_best())
            progress.best_val_score = self._compute_val_score()[0]
            self._load_tested_state(current)
        score, accuracies = self._compute_val_score()
        self.loss_log.write(self.step, accuracies)
        self.progress_bar.update(self.step, self.loss_log.status, persist=True)
        progress.last_validated_step = self.step
        if progress.best_val_score is None or score > progress.best_val_score:
            progress.best_val_score = score
            self.directory.save_checkpoint(self.directory.best_path, current)
        self._save_last()


def apply_encoder_defaults(config: Config, model: nn.Module, is_builtin: bool, pretrained: bool) -> None:
    """For a new run: set the defaults that depend on the model, and apply --head zero to a script's model."""
    if pretrained:
        has_batch_norm = any(hasattr(layer, "running_mean") for layer in model.modules())
        defaults = dict(PRETRAINED_LRS if has_batch_norm else PRETRAINED_TRANSFORMER_LRS)
        if config.get_field_specs()["inner_lr"].default is None:  # the script derives it
            defaults.pop("inner_lr", None)
        config.override_defaults(defaults)
        say(f"note: the encoder is pretrained; meta_lr is {config.meta_lr:g}, and inner_lr is {config.inner_lr:g}")
    head = getattr(model, "head", None)
    if not (isinstance(head, nn.Linear) and head.weight.requires_grad):
        if config.head == "zero" and "head" in config.explicit_fields:
            raise InputError("--head zero needs a model whose `head` is a linear layer that is not frozen")
        config.head = "random"
        return
    # A script whose default is None leaves the choice to this code. A random head stalls most custom encoders.
    if not is_builtin and config.get_field_specs()["head"].default is None and "head" not in config.explicit_fields:
        config.head = "zero"
        config.override_default("clip", 5.0)
    if config.head == "zero" and head.weight.any():
        say("note: the head is initialized to zero; --head random keeps its current weights")
        nn.init.zeros_(head.weight)
