"""A classifier that is adapted to a user's examples: its prediction, its evaluation and its export."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import common
import data
from common import Params
from data import InputError

BATCH_SIZE = 64
ATTACK_SETTINGS = {"attacks": ("fgsm", "pgd", "cw"), "attack_steps_test": 20, "step_size_test": (0.25,)}
BatchNormLayer = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


def list_images(images: Any) -> Any:
    """Convert a directory, a path or a PIL image to a list of images. A list or a tensor is returned unchanged."""
    if isinstance(images, Image.Image):
        return [images]
    if not isinstance(images, str | os.PathLike):
        return images if isinstance(images, Tensor) else list(images)
    path = Path(images).expanduser()
    if not path.exists():
        raise InputError(f"{images} does not exist")
    files = data.list_image_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{images} holds no images")
    return files


def list_labeled_images(images: Any, labels: Any) -> tuple[Any, list]:
    """Return the images and a label for each. With no `labels`, `images` is a directory of class directories."""
    if labels is not None:
        images = list_images(images)
        labels = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        if len(labels) != len(images):
            raise InputError(f"there are {len(images)} images and {len(labels)} labels")
        return images, labels
    if not isinstance(images, str | os.PathLike):
        raise InputError("labels are needed, unless images is a directory with a subdirectory for each class")
    directory = Path(images).expanduser()
    if not directory.is_dir():
        raise InputError(f"{images} is not a directory" if directory.exists() else f"{images} does not exist")
    examples = data.list_examples(data.list_class_directories([directory]))
    if not examples:
        raise InputError(f"{images} has no class directories: put the images of each class in {images}/CLASS")
    return [file for _, file in examples], [name for name, _ in examples]


def encode_labels(labels: list, class_names: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """Convert `labels`, which are all names or all indices, to indices (image,). Also return the class names."""
    are_names = all(isinstance(label, str) for label in labels)
    if not are_names and not all(isinstance(label, int | float) and label % 1 == 0 for label in labels):
        raise InputError(f"labels must be all class names or all integers, not {labels!r:.60}")
    if class_names is None:
        class_names = sorted(set(labels)) if are_names else [str(index) for index in range(len(set(labels)))]
    if len(set(class_names)) != len(class_names):
        raise InputError(f"class_names must be unique, not {class_names!r:.60}")
    index_by_label: dict = {name if are_names else index: index for index, name in enumerate(class_names)}
    if unknown := [label for label in labels if label not in index_by_label]:
        expected = common.format_list(index_by_label) if are_names else f"the indices from 0 to {len(class_names) - 1}"
        raise InputError(f"the label {unknown[0]!r} is not one of {expected}")
    return torch.tensor([index_by_label[label] for label in labels], dtype=torch.int64), list(class_names)


def read_images(images: Any, shape: tuple[int, ...]) -> Tensor:
    """Decode `images` to (image, *shape) in [0, 1], where `shape` is (C, H, W). A tensor is only checked."""
    images = list_images(images)
    if len(images) == 0:
        raise InputError("the list of images is empty")
    if not isinstance(images, Tensor):
        arrays = data.decode_images([("", image) for image in images], shape[1], shape[0])
        return data.to_float(torch.from_numpy(np.stack(list(arrays))))
    if images.shape[1:] != shape or not images.is_floating_point() or not 0 <= images.min() <= images.max() <= 1:
        raise InputError(
            f"images must be floats in [0, 1] of shape {(len(images), *shape)}, not {images.dtype} of shape "
            f"{tuple(images.shape)} from {images.min():.3g} to {images.max():.3g}"
        )
    return images.detach().float()


def write_params(model: nn.Module, params: Params) -> None:
    """Replace parameters and buffers of `model`, whose shapes may change. Tied weights stay tied."""
    new_parameters = {}
    for name, value in params.items():
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        current = getattr(layer, attribute)
        if isinstance(current, nn.Parameter):
            new_parameters[current] = value.detach().clone()
        else:
            delattr(layer, attribute)
            layer.register_buffer(attribute, value.detach().clone())
    for parameter, value in new_parameters.items():
        parameter.data = value


def write_batch_norm_statistics(model: nn.Module, support: Tensor) -> bool:
    """Store the statistics of `support` as running statistics. Return False if no layer can hold some of them.

    That is the case if one layer is called twice, or if the model calls F.batch_norm directly.
    """
    statistics = []
    batch_statistics_calls = []

    def record_statistics(layer: nn.Module, inputs: tuple) -> None:
        statistics.append((layer, *torch.var_mean(inputs[0], [0, *range(2, inputs[0].ndim)], correction=0)))

    def count_call(x: Tensor, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("training") or any(args[2:3]):  # F.batch_norm's arguments are weight, bias, training
            batch_statistics_calls.append(x.shape)
        return nn.functional.batch_norm(x, mean, variance, *args, **kwargs)

    layers = [layer for layer in model.modules() if isinstance(layer, BatchNormLayer) and layer.running_mean is None]
    hooks = [layer.register_forward_pre_hook(record_statistics) for layer in layers]
    with common.BatchNormOverride(count_call):
        model(support)
    for hook in hooks:
        hook.remove()
    if not len(batch_statistics_calls) == len(statistics) == len({layer for layer, _, _ in statistics}):
        return False
    for layer, variance, mean in statistics:
        if isinstance(layer, common.BatchNorm):  # it ignores running statistics
            layer.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
        layer.running_mean = mean
        layer.running_var = variance
    return True


class FittedClassifier(nn.Module):
    """What `fit` returns: a module from images (image, C, H, W) in [0, 1] to logits (image, class).

    It holds the adapted weights and fixed BatchNorm statistics, so each image's logits are independent of its batch.
    It is always in eval mode. `class_names` has the name of each column, and `input_shape` is (C, H, W).
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, params: Params, support: Tensor, class_names: list[str]) -> None:
        super().__init__()
        self.model = model.eval()
        self.class_names = class_names
        self.input_shape = tuple(support.shape[1:])
        write_params(model, params)
        self.affines = nn.ParameterList()  # each BatchNorm call's scale and shift, if its layer cannot hold them
        if not write_batch_norm_statistics(model, support):
            self.affines.extend(map(torch.stack, common.compute_batch_norm_affines(model, {}, support)))
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "FittedClassifier":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if not self.affines:
            return self.model(images)
        with common.replay_batch_norm((affine[0], affine[1]) for affine in self.affines):
            return self.model(images)

    def predict(self, images: Any) -> list[tuple[str, float]]:
        """Return the most probable class name, with its probability, for each of `images`.

        `images` is a directory, a path, a PIL image, a list of paths or PIL images, or a tensor (image, C, H, W).
        """
        return [(name, probability) for name, probability, _ in self.iterate_predictions(images)]

    def evaluate(self, images: Any, labels: Any = None, eps: float = 8) -> dict[str, Any]:
        """Return the accuracies on labeled images, in percent: {"images", "clean", "robust", "classes"}.

        `images` and `labels` are as for `fit`. "robust" is the per-image worst case over FGSM and 20 steps of PGD and
        of CW, at `eps` in 1/255. "classes" maps each class name to a dict with the other three keys.
        """
        images, labels = list_labeled_images(images, labels)
        names = [self.class_names[index] for index in encode_labels(labels, self.class_names)[0]]
        return summarize_accuracy(names, list(self.iterate_predictions(images, eps)))

    def export(self, path: str | Path) -> None:
        """Write a `torch.export` file for the CPU to `path`, with a dynamic batch size.

        Its extra file "metadata.json" holds "class_names" and "input_shape". Loading it needs only PyTorch.
        """
        device = self._get_example().device
        try:
            self.cpu()
            for weight in self.parameters():  # torch.export.save expects contiguous weights
                weight.data = weight.data.contiguous()
            example = self._get_example().expand(2, -1, -1, -1).contiguous()
            program = torch.export.export(self, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            metadata = json.dumps({"class_names": self.class_names, "input_shape": self.input_shape})
            buffer = io.BytesIO()
            torch.export.save(program, buffer, extra_files={"metadata.json": metadata})
        except RuntimeError as error:
            raise InputError(f"torch.export does not support this model: {common.get_first_line(error)}") from error
        finally:
            self.to(device)
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with data.atomic_write(path) as file:
            file.write(buffer.getbuffer())

    def iterate_predictions(self, images: Any, eps: float | None = None) -> Iterator[tuple[str, float, bool]]:
        """Yield each image's predicted name, its probability, and whether no attack at `eps` changes that name."""
        if eps is not None:
            eps = common.Config.get_field_specs()["eps_test"].validate(eps)
        images = list_images(images)
        for start in range(0, len(images), BATCH_SIZE):
            batch = read_images(images[start : start + BATCH_SIZE], self.input_shape).to(self._get_example())
            with torch.no_grad():
                probabilities, predictions = self(batch).softmax(1).max(1)
            if not probabilities.isfinite().all():
                raise InputError("the adapted model gives NaN logits")
            is_robust = self._compute_robust_mask(batch, predictions, eps) if eps else probabilities.isfinite()
            names = [self.class_names[index] for index in predictions.tolist()]
            yield from zip(names, probabilities.tolist(), is_robust.tolist(), strict=True)

    def _compute_robust_mask(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        """Each random start is seeded by the image's pixels, so that the result is independent of the batch."""
        generators = [data.generator("classify", image.cpu().numpy().tobytes()) for image in images]
        noise = common.rand_like(images[:, None], generators)[:, 0]
        task = data.Task(images[:0], labels[:0], images, labels)
        config: Any = SimpleNamespace(eps_test=eps, **ATTACK_SETTINGS)
        attacks = common.attack_queries(self, task, noise, config).values()
        return torch.stack([common.compute_robust_correct(self, task, queries) == 1 for queries in attacks]).all(0)

    def _get_example(self) -> Tensor:
        """One black image, on the model's device and in its dtype."""
        return next(self.parameters()).new_zeros(1, *self.input_shape)


def summarize_accuracy(true_names: Sequence[str], predictions: Sequence[tuple[str, float, bool]]) -> dict[str, Any]:
    """Clean and robust accuracy, overall and by class. A wrong prediction is never robustly correct."""
    outcomes_by_class: dict[str, list[tuple[bool, bool]]] = {}
    for true_name, (name, _, is_robust) in zip(true_names, predictions, strict=True):
        outcomes_by_class.setdefault(true_name, []).append((name == true_name, name == true_name and is_robust))

    def average_outcomes(outcomes: list[tuple[bool, bool]]) -> dict[str, Any]:
        clean, robust = (100 * np.mean(outcomes, 0)).tolist()
        return {"images": len(outcomes), "clean": clean, "robust": robust}

    overall = average_outcomes([outcome for outcomes in outcomes_by_class.values() for outcome in outcomes])
    return overall | {"classes": {name: average_outcomes(outcomes) for name, outcomes in outcomes_by_class.items()}}
