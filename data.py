"""Episodes, augmentation, then datasets and their layouts on disk.

    split = data.load("cifarfs", "train", size=32)
    tasks = data.sample_tasks(split, [data.generator("demo", i) for i in range(4)], 5, 2, 15)

A split is decoded once into one uint8 array, and an episode is an index into it.
docs/datasets.md lists the layouts that `load` reads. `make_split` converts a `torch.utils.data.Dataset`.
"""

import csv
import hashlib
import io
import itertools
import math
import os
import pickle
import re
import shutil
import sys
import tempfile
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

API_VERSION = 5  # studies/ checks this, because it may import a user's copy of this file


class InputError(Exception):
    """An invalid setting, file or model, which the user can fix. A command prints it as one line."""


# ---------------------------------------------------------------------------------------------- episodes


class Task(NamedTuple):
    """One episode: `support` and `query` images (image, C, H, W) in [0, 1], and their int64 labels (image,).

    Images are ordered by class. A batch of tasks has a leading task dimension on each field.
    """

    support: Tensor  # (way * shot, C, H, W)
    support_labels: Tensor  # (way * shot,)
    query: Tensor  # (way * query, C, H, W)
    query_labels: Tensor  # (way * query,)


@dataclass(frozen=True)
class Split:
    """The decoded images of one split, from `load` or `make_split`.

    `classes` holds the class names, and `images` is (image, H, W, C) uint8. The images of class c are
    `images[rows[starts[c] : starts[c] + counts[c]]]`.
    """

    name: str
    classes: list[str]
    images: Tensor  # (image, H, W, C), uint8
    rows: Tensor  # (image,)
    starts: Tensor  # (class,)
    counts: Tensor  # (class,)
    sizes: list[int]  # `counts` on the host, so that sampling needs no host-device synchronization
    digests: list[list[int]]  # a hash of each image's pixels, by class
    redecode: "Callable[[int, int], Split] | None" = None  # from `make_split`: decodes at another size and channels

    def to(self, device: torch.device) -> "Split":
        """Move the split to `device`. It stays memory-mapped if it would take over half of the free GPU memory."""
        if device.type == "cuda" and self.images.nbytes > torch.cuda.mem_get_info(device)[0] / 2:
            return self
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def compute_fingerprint(self) -> str:
        """A hash of the pixels of each class. It is independent of class names, file names and the layout."""
        return compute_short_hash(self.digests)

    def check_episode_shape(self, n_way: int, k_shot: int, n_query: int) -> None:
        """Raise InputError unless there are `n_way` classes, each with at least `k_shot + n_query` images."""
        if len(self.classes) < n_way:
            raise InputError(f"{self.name} has {len(self.classes)} classes, but --n_way is {n_way}")
        size, class_name = min(zip(self.sizes, self.classes, strict=True))
        if size < k_shot + n_query:
            raise InputError(
                f"class '{class_name}' of {self.name} has {size} images, but an episode needs {k_shot + n_query} "
                f"({k_shot} shots + {n_query} queries): lower the shots, --n_query or --n_query_test"
            )


def generator(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a random generator on `device`, seeded by a hash of `key`, which is any strings and numbers.

    With one generator per task, samples are independent of batching, of the process count and of a restart.
    """
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
    return torch.Generator(device if torch.device(device).type == "cuda" else "cpu").manual_seed(seed)


def uniform(generators: Sequence[torch.Generator], *shape: int) -> Tensor:
    """Return uniform samples in [0, 1) of shape (task, *shape), with one of `generators` for each task."""
    return torch.stack([torch.rand(shape, generator=g, device=g.device) for g in generators])


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 `images` (..., H, W, C) to contiguous float32 (..., C, H, W) in [0, 1]."""
    return images.movedim(-1, -3).clone(memory_format=torch.contiguous_format) / 255


def sample_tasks(
    split: Split, generators: Sequence[torch.Generator], n_way: int, k_shot: int, n_query: int, device: Any = None
) -> Task:
    """Sample one task from `split` for each of `generators`, and return the batch on `device` (default: the split's).

    A task has `n_way` classes, each with `k_shot` support images and `n_query` queries. Images are
    (task, image, C, H, W) in [0, 1], and labels are (task, image).
    """
    split.check_episode_shape(n_way, k_shot, n_query)
    split_device = split.images.device
    max_class_size = max(split.sizes)
    # The top k of random keys are a sample without replacement, in random order.
    classes = uniform(generators, len(split.classes)).to(split_device).topk(n_way).indices  # (task, way)
    keys = uniform(generators, n_way, max_class_size).to(split_device)
    keys = keys.masked_fill(torch.arange(max_class_size, device=split_device) >= split.counts[classes, None], -1)
    offsets = keys.topk(n_query + k_shot).indices  # (task, way, query + shot)
    rows = split.rows[split.starts[classes, None] + offsets]

    def gather_examples(rows: Tensor) -> tuple[Tensor, Tensor]:
        images = to_float(split.images[rows.flatten(1)].to(device or split_device))
        labels = torch.arange(n_way, device=images.device)[:, None].expand_as(rows)
        return images, labels.flatten(1).contiguous()

    # Queries take the first offsets, so that 1-shot and 5-shot tests have the same queries.
    return Task(*gather_examples(rows[..., n_query:]), *gather_examples(rows[..., :n_query]))


# ---------------------------------------------------------------------------------------------- augmentation

AUGMENT_DRAWS = 34  # the number of uniform random samples that `augment` uses for each image


def augment(images: Tensor, samples: Tensor, solarize: float = 0.0, crop: float = 0.08) -> Tensor:
    """Apply a resized crop, horizontal flip, color jitter, grayscale and solarization, distributed as in torchvision.

    `images` is (image, C, H, W) in [0, 1], and `samples` is (image, AUGMENT_DRAWS), uniform in [0, 1).
    `solarize` is the probability of solarization, and `crop` is the minimum fraction of the area that a crop keeps.
    """
    crop_samples, jitter_samples, switches = samples.split([22, 8, 4], dim=1)
    flip, jitter, grayscale, solarization = (switches[:, i, None, None, None] for i in range(4))
    images = _crop_and_resize(images, crop_samples, flip.flatten() < 0.5, crop)
    images = _jitter_colors(images, jitter_samples, jitter < 0.8)
    images = torch.where(grayscale < 0.2, _convert_to_grayscale(images), images)
    return torch.where((solarization < solarize) & (images >= 0.5), 1 - images, images) if solarize else images


def _crop_and_resize(images: Tensor, samples: Tensor, flip: Tensor, min_area: float) -> Tensor:
    """Resize the first of ten random boxes that fits in the image, or the full image if none fits.

    A box has `min_area` to 1 of the area, and an aspect ratio of 3/4 to 4/3.
    """
    size = images.shape[-1]
    area = (min_area + (1 - min_area) * samples[:, :10]) * size**2
    aspect = (4 / 3) ** (2 * samples[:, 10:20] - 1)
    sides = torch.stack([area * aspect, area / aspect], dim=1).sqrt().round()  # (image, width and height, attempt)
    fits = (sides <= size).all(1, keepdim=True)  # (image, 1, attempt)
    first_fit = fits.float().argmax(2, keepdim=True)
    sides = torch.where(fits, sides, size).gather(2, first_fit.expand(-1, 2, 1))  # (image, 2, 1)
    corner = (samples[:, 20:, None] * (size - sides + 1)).floor()
    centers = (torch.arange(size, device=images.device, dtype=images.dtype) + 0.5) / size
    offsets = torch.minimum((centers * sides).clamp(min=0.5), sides - 0.5)  # interpolate only inside the box
    x, y = (2 * (corner + offsets) / size - 1).unbind(1)  # (image, size), in grid_sample's [-1, 1]
    x = torch.where(flip[:, None], x.flip(1), x)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False).clamp(0, 1)


def _convert_to_grayscale(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def _jitter_colors(images: Tensor, samples: Tensor, enabled: Tensor) -> Tensor:
    """Jitter brightness by 0.4, contrast by 0.4, saturation by 0.2 and hue by 0.1, in a random order per image."""
    contrast, saturation = 1, 2  # indices of the operations; brightness is 0 and hue is 3
    amounts = (2 * samples[:, :4, None, None, None] - 1) * enabled[:, None]  # (image, 4, 1, 1, 1)
    sort_keys, operations = samples[:, 4:7, None, None, None].sort(dim=1)
    hue_key = samples[:, 7, None, None, None]
    # The first three operations blend with black, the mean gray level and the grayscale image.
    for before_hue in (True, False):
        for sort_key, operation in zip(sort_keys.unbind(1), operations.unbind(1), strict=True):
            is_active = (sort_key < hue_key) == before_hue
            strength = torch.where(operation == saturation, 0.2, 0.4)
            amount = amounts.gather(1, operation[:, None])[:, 0] * strength * is_active
            gray = _convert_to_grayscale(images)
            contrast_target = (operation == contrast) * gray.mean((1, 2, 3), keepdim=True)
            target = torch.addcmul(contrast_target, gray, (operation == saturation).to(gray.dtype))
            images = torch.addcmul(-amount * target, images, 1 + amount).clamp(0, 1)
        if before_hue and images.shape[1] == 3:
            images = _shift_hue(images, 0.1 * amounts[:, 3])
    return images


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue by `turns` of 360 degrees, which preserves each pixel's maximum and minimum channel value."""
    red, green, blue = images.split(1, dim=1)
    maximum = torch.maximum(torch.maximum(red, green), blue)
    chroma = maximum - torch.minimum(torch.minimum(red, green), blue)
    hue = torch.where(maximum == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(maximum == red, green - blue, hue) / chroma.clamp(min=1e-8) + 6 * turns  # in units of 60 degrees
    sector = hue + torch.arange(5, 0, -2, device=images.device)[:, None, None]
    sector = sector - 6 * (sector / 6).floor()
    return torch.addcmul(maximum, chroma, (2 - (sector - 2).abs()).clamp(0, 1), value=-1)


# ---------------------------------------------------------------------------------------------- datasets


class DatasetSpec(NamedTuple):
    """A dataset's defaults, from the ITS-MAML paper where it gives them. `size` is in pixels, and eps in 1/255."""

    size: int = 84
    channels: int = 3
    eps_train: float = 2
    eps_test: float = 2
    test_tasks: int = 2000
    class_counts: tuple[int, int, int] = (0, 0, 0)  # of the published train, val and test splits
    directory_pattern: str = ""  # matches the directory's name, in lower case and without punctuation
    query_counts: tuple[int, int] = (15, 15)  # per class: below 5 shots, and from 5 shots up
    head: str = "zero"  # head initialization of the MAML family; "random" where R-MAML's choice is known to learn


DATASETS = {
    "cifarfs": DatasetSpec(32, 3, 10, 8, 4000, (64, 16, 20), "cifarfs|cifar100(python)?", head="random"),
    "miniimagenet": DatasetSpec(class_counts=(64, 16, 20), directory_pattern="miniimagenet", head="random"),
    "omniglot": DatasetSpec(28, 1, 10, 10, 2000, (1028, 172, 423), "omniglot(py)?", (9, 5)),
    "tieredimagenet": DatasetSpec(class_counts=(351, 97, 160), directory_pattern="tieredimagenet"),
    "cub": DatasetSpec(class_counts=(100, 50, 50), directory_pattern="cub(irds)?(200(2011)?)?"),
    "flowers": DatasetSpec(class_counts=(71, 15, 16), directory_pattern="(vgg|oxford)?flowers?(102)?"),
    "cars": DatasetSpec(class_counts=(98, 49, 49), directory_pattern="(stanford)?cars(196)?"),
    "glyphs": DatasetSpec(32, 1, 10, 10, 200, head="random"),
}
IMAGENET_SUBSETS = ("miniimagenet", "tieredimagenet")
SPLIT_PATTERNS = {"train": "(meta)?train(ing)?", "val": "(meta)?val(id|idation)?", "test": "(meta)?test(ing)?"}
LATER_SPLITS = {"train": ("val", "test"), "val": ("test",), "test": ()}
HELD_OUT_CLASSES = {  # the validation classes, then the test classes; all others are training classes
    "cifarfs": (
        "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark "
        "television tractor",
        "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper table "
        "telephone wardrobe whale woman worm",
    ),
    "omniglot": (
        "armenian bengali early_aramaic hebrew mkhedruli_(georgian)",
        "kannada keble malayalam manipuri mongolian old_church_slavonic_(cyrillic) oriya sylheti syriac_(serto) "
        "tengwar tibetan ulog gurmukhi/character42 gurmukhi/character43 gurmukhi/character44 gurmukhi/character45",
    ),
    "miniimagenet": (
        "n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370 n03417042 "
        "n03535780 n03584254 n03770439 n03773504 n03980874 n09256479",
        "n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484 n02871525 "
        "n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168 n07613480",
    ),
    "flowers": ("10 16 17 23 26 47 53 56 57 62 82 83 86 97 102", "5 9 15 19 35 40 41 42 45 46 65 85 89 94 96 98"),
}
IN_MEMORY_SUFFIXES = {3: " (in memory)", 1: " (in memory, grayscale)"}  # of a dataset's name, by channel count

ImageSource = str | Path | bytes | np.ndarray | Image.Image | Tensor
Examples = list[tuple[str, ImageSource]]  # each with its class name
Box = tuple[float, float, float, float]  # left, top, right, bottom
Crop = Callable[[Any, int, int], Box | None]  # (image file, width, height) to the region to keep


class SplitSource(NamedTuple):
    files: list[Path]  # the cache is valid while these are unchanged
    read_examples: Callable[[], Examples]
    crop: Crop | None = None


def info(dataset: str) -> DatasetSpec:
    """Return the defaults of `dataset`, a benchmark's name or a path. `.channels` is 1 for grayscale, else 3."""
    if dataset.endswith(IN_MEMORY_SUFFIXES[1]):
        return DatasetSpec(channels=1)
    return DATASETS.get(dataset, DatasetSpec())


def get_published_class_count(dataset: str, split_name: str) -> int:
    """The number of classes in a benchmark's split, or 0 for any other dataset."""
    return info(dataset).class_counts[list(SPLIT_PATTERNS).index(split_name)]


def is_in_memory(dataset: str | Path) -> bool:
    """Whether `dataset` is the name that a Config gives to splits from `make_split`."""
    return str(dataset).endswith(tuple(IN_MEMORY_SUFFIXES.values()))


def is_flat(dataset: str) -> bool:
    """Whether `dataset` is a directory of classes with no predefined splits, which `load` splits by class name."""
    if dataset in DATASETS or is_in_memory(dataset):
        return False
    directory = Path(dataset).expanduser()
    return not (list_entries(directory, SPLIT_PATTERNS["test"]) or _find_split_csvs(directory))


def get_default_root() -> str:
    return os.environ.get("ROBUST_MAML_DATA") or "~/.cache/robust-maml"


def normalize_path(path: str | Path) -> str:
    """The canonical absolute path, with ~ for the user's home directory."""
    path = Path(path).expanduser().resolve()
    home = Path.home().resolve()
    return (Path("~", path.relative_to(home)) if path.is_relative_to(home) else path).as_posix()


def resolve_dataset_name(dataset: str | Path, root: Any) -> str:
    """A benchmark's name, or the normalized path of a directory. A `Path` is always a directory."""
    if is_in_memory(dataset):
        return str(dataset)
    if dataset not in DATASETS:
        return normalize_path(dataset)
    is_root = normalize_path(root) in (normalize_path("."), normalize_path(dataset))
    if not is_root and any(list_image_files(directory) for directory in list_subdirectories(Path(dataset))):
        raise InputError(
            f"'{dataset}' names both a benchmark and a local directory: write ./{dataset} for a custom dataset, "
            "or add --data_root . if that directory is the benchmark"
        )
    return str(dataset)


def load(
    dataset: str | Path,
    split: str,
    size: int,
    root: Any = None,
    channels: int | None = None,
    use_all_classes: bool = False,
) -> Split:
    """Find or download the "train", "val" or "test" `split` of `dataset`, and return it memory-mapped.

    `dataset` is a benchmark's name or a directory, and `size` is the image side in pixels. `root` defaults to
    $ROBUST_MAML_DATA, and `channels` (1 or 3) to the dataset's. With `use_all_classes`, a directory that has no
    predefined splits is returned complete, which is valid only if nothing was trained on it.
    """
    if split not in SPLIT_PATTERNS:
        raise InputError(f"split must be one of {', '.join(SPLIT_PATTERNS)}, not {split!r}")
    display_name = dataset
    root = Path(root or get_default_root()).expanduser()
    dataset = resolve_dataset_name(dataset, root)
    channels = channels or info(dataset).channels
    name = f"the {split} split of {display_name}"
    if dataset == "glyphs":
        images, labels = _generate_glyphs(split, size, channels)
        return _build_split(name, images, labels, [compute_digest(image) for image in images])

    def load_split(split_name: str) -> Split | None:
        source = _find_source(dataset, split_name, root, use_all_classes)
        if source is None:
            return None
        title = f"the {split_name} split of {display_name}"
        cache_key = (dataset, split_name, use_all_classes)
        return _build_split(title, *_load_or_build_cache(title, source, cache_key, size, channels, root))

    loaded = load_split(split)
    if loaded is None and _download_dataset(dataset, root):
        loaded = load_split(split)
    if loaded is None:
        directory = root / dataset if dataset in DATASETS else dataset
        raise InputError(
            f"{name} was not found: put its images in {directory}/{split}/CLASS (docs/datasets.md lists other "
            "layouts; .mat, HDF5 and .npz files are not read), set --data_root, or try --dataset glyphs"
        )
    if dataset in DATASETS:  # a benchmark keeps its few duplicates, so that its episodes stay as published
        return loaded
    if not use_all_classes and is_flat(dataset):
        say(f"classes of {name}: {', '.join(sorted(loaded.classes))}")
    return _drop_duplicates(loaded, filter(None, map(load_split, LATER_SPLITS[split])))


def make_split(
    dataset: Any, size: int, classes: Collection[int | str] | None = None, channels: int = 3, name: str = ""
) -> Split:
    """Convert a map-style `torch.utils.data.Dataset` of (image, label) to a `Split` in memory.

    An image is a PIL image, a path, or a (C, H, W) tensor of uint8 or of floats in [0, 1]. It is resized to `size`
    pixels and `channels` (1 or 3) as a file would be, and duplicates are dropped. A label is an integer or a string.
    `classes` selects a subset by label, or by name in `dataset.classes`. `name` defaults to the dataset's class name.
    """
    name = name or type(dataset).__name__
    if channels not in IN_MEMORY_SUFFIXES:
        raise InputError(f"channels must be 1 or 3, not {channels}")
    if not hasattr(dataset, "__len__") or isinstance(dataset, str):
        raise InputError(f"dataset must be a map-style Dataset of (image, label), not {type(dataset).__name__}")
    base_dataset = dataset
    while isinstance(base_dataset, torch.utils.data.Subset):
        base_dataset = base_dataset.dataset
    # A target_transform changes the labels, so that they no longer index `classes`.
    class_names = () if getattr(base_dataset, "target_transform", None) else getattr(base_dataset, "classes", ())
    selection = None if classes is None else {_convert_label(label, class_names) for label in classes}
    images = []
    labels = []
    for index in range(len(dataset)):
        example = dataset[index]
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise InputError(f"item {index} of {name} must be a pair (image, label), not {example!r:.60}")
        label = _convert_label(example[1], class_names)
        if selection is None or label in selection:
            images.append(decode_image(example[0], size, channels, label))
            labels.append(label)
    missing = (selection or set()) - set(labels)
    if missing or not labels:
        raise InputError(f"{name} has no images" + (f" of class '{min(missing)}'" if missing else ""))
    split = _drop_duplicates(_build_split(name, np.stack(images), labels, list(map(compute_digest, images))))
    return replace(split, redecode=lambda size, channels: make_split(dataset, size, classes, channels, name))


def load_in_memory(splits: Mapping[str, Split], dataset: str, split_name: str, size: int, channels: int) -> Split:
    """As `load`, for `splits` from `make_split`, which are keyed by "train", "val" and "test"."""

    def load_split(split_name: str) -> Split:
        split = splits[split_name]
        if split.images.shape[1:] != (size, size, channels):
            if split.redecode is None:
                raise InputError(f"{split.name} is needed at {size} px with {channels} channels: pass its path instead")
            split = split.redecode(size, channels)
        return replace(split, name=f"the {split_name} split of {dataset}")

    if split_name not in splits:
        raise InputError(f"the {split_name} split of {dataset} is missing: pass it to the Config in `dataset`")
    later_splits = [load_split(later) for later in LATER_SPLITS[split_name] if later in splits]
    return _drop_duplicates(load_split(split_name), later_splits)


def _convert_label(label: Any, class_names: Sequence) -> str:
    if hasattr(label, "tolist"):
        label = label.tolist()
    if not isinstance(label, int | str):
        raise InputError(f"a label must be an integer or a string, not {label!r:.60}")
    if isinstance(label, int) and 0 <= label < len(class_names):
        is_unique = class_names.count(class_names[label]) == 1  # ImageNet has two classes named "crane"
        return str(class_names[label]) if is_unique else f"{class_names[label]} ({label})"
    return str(label)


def _build_split(
    name: str, images: np.ndarray, labels: Sequence[str], digests: Sequence[int], rows: Sequence[int] | None = None
) -> Split:
    """Sort images and classes by digest, so that episodes are independent of names, file order and the layout.

    `labels` and `digests` describe `images[rows]`, or all images if `rows` is None.
    """
    indices_by_class: dict[str, list[int]] = {}
    for index in sorted(range(len(labels)), key=digests.__getitem__):
        indices_by_class.setdefault(labels[index], []).append(index)
    order = list(itertools.chain(*indices_by_class.values()))
    sizes = [len(indices) for indices in indices_by_class.values()]
    counts = torch.tensor(sizes)
    return Split(
        name=name,
        classes=list(indices_by_class),
        images=torch.from_numpy(images),
        rows=torch.tensor(order if rows is None else [rows[index] for index in order]),
        starts=counts.cumsum(0) - counts,
        counts=counts,
        sizes=sizes,
        digests=[[digests[index] for index in indices] for indices in indices_by_class.values()],
    )


def compute_digest(image: np.ndarray) -> int:
    """A 63-bit hash of the pixels, which fits in int64."""
    return int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8], "big") // 2


def compute_short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _generate_glyphs(split_name: str, size: int, channels: int) -> tuple[np.ndarray, list[str]]:
    """Synthetic classes of four strokes. They have low contrast and noise, so that a small attack has an effect."""
    class_size = 30
    g = generator("glyphs", split_name)
    axis = (torch.arange(size) + 0.5) / size
    pixels = torch.cartesian_prod(axis, axis).T.contiguous()  # (2, pixel)
    images = []
    for _ in range(200 if split_name == "train" else 40):
        endpoints = 0.15 + 0.7 * torch.rand(2, 1, 4, 2, 1, generator=g)
        start, stop = endpoints + 0.035 * torch.randn(2, class_size, 4, 2, 1, generator=g)  # (image, stroke, 2, 1)
        direction = stop - start
        offset = pixels - start
        projection = ((offset * direction).sum(2) / direction.square().sum(2)).clamp(0, 1)  # onto the stroke
        squared_distance = (offset - projection[:, :, None] * direction).square().sum(2).amin(1)  # (image, pixel)
        intensity = torch.exp(-(squared_distance / 0.05**2).clamp(max=30))  # exp is slow near underflow
        images.append(0.2 + 0.5 * intensity + 0.03 * torch.randn(intensity.shape, generator=g))
    array = (255 * torch.cat(images).clamp(0, 1)).byte().view(-1, size, size, 1).repeat(1, 1, 1, channels).numpy()
    return array, [f"{split_name} glyph {i // class_size}" for i in range(len(array))]


def _download_dataset(dataset: str, root: Path) -> bool:
    """Download `dataset` into `root` atomically. Return False if it has no reliable public source."""
    if dataset not in ("cifarfs", "omniglot", "cub"):
        return False
    from torchvision.datasets import CIFAR100, Omniglot, utils  # slow to import, and needed only here

    cub_url = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
    omniglot_archives = {f"{Omniglot.download_url_prefix}/{name}.zip": md5 for name, md5 in Omniglot.zips_md5.items()}
    directory_name, archives = {
        "cifarfs": ("cifar-100-python", {CIFAR100.url: CIFAR100.tgz_md5}),
        "omniglot": ("omniglot-py", omniglot_archives),
        "cub": ("CUB_200_2011", {cub_url: "97eceeb196236b17998738112f37df78"}),
    }[dataset]
    try:
        with lock_directory(root):
            if (root / directory_name).exists():  # another process downloaded it
                return True
            with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as temporary:
                extracted = Path(temporary, directory_name)
                # Omniglot's archives have no top-level directory.
                target = extracted if dataset == "omniglot" else extracted.parent
                for url, md5 in archives.items():
                    utils.download_and_extract_archive(url, extracted.parent, target, md5=md5)
                extracted.rename(root / directory_name)
    except Exception as error:  # urllib, the checksum and the archive readers have no common base class
        raise InputError(
            f"could not download {dataset} ({error}): unpack {' and '.join(archives)} as {root / directory_name}, "
            "set --data_root, or try --dataset glyphs, which needs no download"
        ) from error
    return True


# ---------------------------------------------------------------------------------------------- leakage checks


def check_class_count(split: Split, dataset: str, split_name: str) -> None:
    """Raise InputError if a local copy of a benchmark does not have the published number of classes."""
    expected = get_published_class_count(dataset, split_name)
    if expected not in (0, len(split.classes)):
        raise InputError(
            f"{split.name} has {len(split.classes)} classes here, but the benchmark has {expected}: fix the local "
            "copy, or give its path as --dataset to train on it as a custom dataset"
        )


def check_disjoint(classes_by_split: dict[str, Sequence[str]]) -> None:
    """Raise InputError if a class name is in two splits, because a test on that class would not be few-shot."""
    split_by_class: dict[str, str] = {}
    for split_name, class_names in classes_by_split.items():
        for class_name in class_names:
            first_split = split_by_class.setdefault(_fold_name(class_name), split_name)
            if first_split != split_name:
                raise InputError(
                    f"class '{class_name}' is in both {first_split} and {split_name}, but few-shot tests need new "
                    "classes: assign each class to one split, or move all class directories into one directory, "
                    "which is then split by class"
                )


def truncate_digests(digests: Iterable[int]) -> Tensor:
    """The upper halves of `digests`, as int32. They fit in a checkpoint, and collisions are too rare to matter."""
    return (torch.tensor(list(digests)) >> 32).int()


def check_no_leakage(split: Split, training_hashes: Tensor, source: str = "the training set of these weights") -> None:
    """Raise InputError if most images of a class of `split` are in `training_hashes`, the hashes of `source`."""
    hashes = set(training_hashes.tolist())
    for class_name, digests in zip(split.classes, split.digests, strict=True):
        duplicate_count = len(hashes.intersection(truncate_digests(digests).tolist()))
        if duplicate_count > len(set(digests)) / 2:
            raise InputError(
                f"class '{class_name}' of {split.name} is not new: {duplicate_count} of its images are in {source}"
            )


def _drop_duplicates(split: Split, later_splits: Iterable[Split] = ()) -> Split:
    """Drop duplicate images, which could be both support and query, and images that have two labels.

    An image that is also in one of `later_splits` is dropped from `split`, so that test tasks never change.
    """
    digests = list(itertools.chain(*split.digests))
    labels = [name for name, size in zip(split.classes, split.sizes, strict=True) for _ in range(size)]
    held_out_digests: set[int] = set()
    for later_split in later_splits:
        check_no_leakage(later_split, truncate_digests(digests), split.name)
        held_out_digests.update(*later_split.digests)
    row_by_example = dict(zip(zip(digests, labels, strict=True), split.rows.tolist(), strict=True))
    label_counts = Counter(digest for digest, _ in row_by_example)
    kept = [
        (label, digest, row)
        for (digest, label), row in row_by_example.items()
        if label_counts[digest] == 1 and digest not in held_out_digests
    ]
    if len(kept) == len(labels):
        return split
    if empty_classes := set(labels) - {label for label, _, _ in kept}:
        raise InputError(f"class '{min(empty_classes)}' of {split.name} holds only duplicates of other classes' images")
    say(f"{split.name}: dropped {len(labels) - len(kept)} of {len(labels)} images as duplicates")
    return _build_split(split.name, split.images.cpu().numpy(), *zip(*kept, strict=True))


# ---------------------------------------------------------------------------------------------- directory layouts

IMAGE_SUFFIXES = {  # includes formats that Pillow cannot open, so that such a file is reported and not skipped
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pnm", ".pbm"),
    *(".jp2", ".tga", ".heic", ".heif", ".avif"),
}


def _normalize_name(name: str) -> str:
    """Remove zero-width characters, collapse whitespace, and apply Unicode NFC, which file systems differ in."""
    return " ".join(re.sub("[\0\u200b\u200e\u200f\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def _fold_name(name: str) -> str:
    return _normalize_name(name).casefold()


def _matches_pattern(path: Path, pattern: str) -> bool:
    """Whether the last component of `path`, in lower case and without punctuation, matches `pattern`."""
    return re.fullmatch(pattern, re.sub(r"[\W_]", "", _fold_name(path.name))) is not None


def list_entries(directory: Path, pattern: str = ".*") -> list[Path]:
    """The sorted entries of `directory` that match `pattern`, without hidden files, system files and symlink cycles."""

    def is_symlink_cycle(path: Path) -> bool:
        if not path.is_symlink():
            return False
        return any(parent.resolve().is_relative_to(path.resolve()) for parent in path.absolute().parents)

    paths = sorted(directory.iterdir(), key=str) if directory.is_dir() else []
    paths = [path for path in paths if not path.name.startswith((".", "__MACOSX", "@eaDir"))]
    return [path for path in paths if _matches_pattern(path, pattern) and not is_symlink_cycle(path)]


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_entries(directory) if path.is_dir()]


def list_image_files(directory: Path) -> list[Path]:
    """The image files in `directory`, recursively."""
    files = []
    for path in list_entries(directory):
        if path.is_dir():
            files += list_image_files(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            files.append(path)
    return files


def _find_source(dataset: str, split_name: str, root: Path, use_all_classes: bool) -> SplitSource | None:
    if dataset in DATASETS:
        directories = _list_benchmark_directories(dataset, root)
    elif Path(dataset).expanduser().is_dir():
        directories = [Path(dataset).expanduser()]
    else:
        raise InputError(f"dataset '{dataset}' is neither a directory nor one of {', '.join(DATASETS)}")
    for directory in [*directories, root]:  # a pickle's name identifies its dataset, so it may be in the root
        if pickle_source := _find_pickles(dataset, split_name, directory):
            return pickle_source
    if dataset in DATASETS and not directories and _holds_benchmark_splits(dataset, root):
        directories = [root]
    source = None
    for directory in directories:
        examples = _read_directory(dataset, split_name, directory, use_all_classes)
        is_complete = len(dict(examples)) == get_published_class_count(dataset, split_name)
        if examples and (is_complete or source is None):  # a complete copy takes precedence
            files: list = [file for _, file in examples]
            files += list_entries(directory, "boxescsv") + _find_split_csvs(directory)
            source = SplitSource(files, examples.copy, _make_crop(dataset, directory))
            if is_complete:
                break
    return source


def _list_benchmark_directories(dataset: str, root: Path) -> list[Path]:
    """The directories at or below `root` that are named after the benchmark, innermost first."""
    pattern = info(dataset).directory_pattern
    directories = list_entries(root, pattern)
    if _matches_pattern(root.resolve(), pattern):
        directories.append(root)
    for inner_pattern in (pattern, "data|python", "processed"):  # the subdirectories of other repositories' layouts
        directories = [path for parent in directories for path in list_entries(parent, inner_pattern)] + directories
    return list(filter(Path.is_dir, directories))


def _holds_benchmark_splits(dataset: str, root: Path) -> bool:
    """Whether `root` directly holds split directories or CSV files, and they are of `dataset` and no other benchmark.

    Its test classes decide: by their names, or else by their count.
    """
    if is_flat(str(root.absolute())):
        return False
    class_names = set(dict(_read_directory(dataset, "test", root, use_all_classes=False)))

    def is_identified_as(benchmark: str) -> bool:
        if _matches_pattern(root.resolve(), info(benchmark).directory_pattern):
            return True
        try:
            return {_get_published_split(benchmark, name) for name in class_names} == {"test"}
        except InputError:
            return False

    has_published_count = len(class_names) == get_published_class_count(dataset, "test")
    candidates = [name for name in DATASETS if name != "glyphs" and is_identified_as(name)]
    if candidates == [dataset]:
        return True
    return has_published_count and (dataset in candidates or not candidates)


def _get_published_split(dataset: str, class_name: str) -> str:
    """The split that the benchmark's published rule assigns to `class_name`."""
    keys = {_fold_name(class_name), _fold_name(class_name).split("/")[0]}  # Omniglot is split mostly by alphabet
    number_match = re.match(r"\d+", class_name)
    if dataset in ("cub", "cars", "flowers") and number_match:
        number = int(number_match[0])
        if number == 0:
            raise InputError(
                f"{dataset} has a class '{class_name}', but its published split counts from 1: add 1 to each"
            )
        if dataset != "flowers":
            return ("test", "train", "val", "train")[number % 4]
        keys = {str(number)}
    elif dataset not in HELD_OUT_CLASSES or dataset == "flowers":
        raise InputError(f"the split of class '{class_name}' of {dataset} is unknown: use train, val, test directories")
    for split_name, names in zip(("val", "test"), HELD_OUT_CLASSES[dataset], strict=True):
        if keys.intersection(names.split()):
            return split_name
    return "train"


def list_class_directories(parents: Sequence[Path], is_omniglot: bool = False) -> list[tuple[str, Path]]:
    """The name and the directory of each class in `parents`. Omniglot's classes are ALPHABET/characterNN."""
    classes = []
    for directory in itertools.chain(*map(list_subdirectories, parents)):
        name = unicodedata.normalize("NFC", directory.name)
        # Only the subdirectories are listed, because a class may have many files.
        children = sorted(path for path in directory.glob("*/") if not path.name.startswith((".", "@eaDir")))
        if children and (is_omniglot or all(_matches_pattern(path, r"character\d+") for path in children)):
            classes += [(f"{name}/{path.name}", path) for path in children]
        else:
            classes.append((name, directory))
    return classes


def list_examples(classes: list[tuple[str, Path]]) -> Examples:
    """The image files of each (class name, directory). Raise InputError if a class has none."""
    examples: Examples = []
    for name, directory in classes:
        files = list_image_files(directory)
        if not files:
            raise InputError(f"{directory} holds no image that can be read: remove it, or save its images as PNG")
        examples += [(name, file) for file in files]
    return examples


def _read_directory(dataset: str, split_name: str, directory: Path, use_all_classes: bool) -> Examples:
    """Read SPLIT/CLASS/*, or else SPLIT.csv, or else CLASS/* with a split rule."""
    list_classes = partial(list_class_directories, is_omniglot=dataset == "omniglot")
    by_split = {name: list_classes(list_entries(directory, pattern)) for name, pattern in SPLIT_PATTERNS.items()}
    if any(by_split.values()):  # CSV files beside split directories are what those were generated from
        if not use_all_classes:
            check_disjoint({str(directory / name): list(dict(classes)) for name, classes in by_split.items()})
        return list_examples(by_split[split_name])
    if _find_split_csvs(directory):
        csv_files = _find_split_csvs(directory, SPLIT_PATTERNS[split_name])
        return _read_split_csv(csv_files[0], directory) if csv_files else []
    parents = [path for path in list_entries(directory, "images(background|evaluation)?") if list_classes([path])]
    classes = list_classes(parents or [directory])
    if dataset in DATASETS:  # a benchmark's archive may have further directories
        classes = [(name, path) for name, path in classes if list_image_files(path)]
        if len(classes) < 2:
            return []
        return list_examples([pair for pair in classes if _get_published_split(dataset, pair[0]) == split_name])
    examples = list_examples(classes)
    if use_all_classes or not examples:
        return examples
    selection = _split_class_names({_fold_name(name) for name, _ in classes}, directory)[split_name]
    return [(name, file) for name, file in examples if _fold_name(name) in selection]


def _split_class_names(class_names: set[str], directory: Path) -> dict[str, set[str]]:
    """Hold out a fifth of the classes each for validation and test, or 5 each if there are at least 15."""
    names = sorted(class_names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    count = max(len(names) // 5, min(5, len(names) // 3))
    if count < 2:
        raise InputError(f"{directory} has {len(names)} class directories, but three splits need at least 6")
    return {"test": set(names[:count]), "val": set(names[count : 2 * count]), "train": set(names[2 * count :])}


def _make_crop(dataset: str, directory: Path) -> Crop | None:
    if dataset == "cars":
        return _make_cars_crop(directory)
    return _get_cub_crop_box if dataset == "cub" else None


def _get_cub_crop_box(file: Path, width: int, height: int) -> Box | None:
    """torchmeta resizes CUB's shorter side to 1.5 times the image size, and then takes the center crop."""
    if min(width, height) <= 84 and file.parent.parent.name != "images":  # a preprocessed copy is already cropped
        return None
    half_side = min(width, height) / 3
    return width / 2 - half_side, height / 2 - half_side, width / 2 + half_side, height / 2 + half_side


def _make_cars_crop(directory: Path) -> Crop:
    """BOIL crops Cars to the bounding boxes. With no boxes.csv, a small image is assumed to be already cropped."""
    csv_files = list_entries(directory, "boxescsv")
    rows = (row for csv_file in csv_files for row in _read_csv(csv_file, "filename", "x1", "y1", "x2", "y2"))
    boxes = {cells[0].replace("\\", "/"): cells[1:] for _, cells in rows}

    def get_box(file: Path, width: int, height: int) -> Box | None:
        relative_path = Path(os.path.relpath(file, directory)).as_posix()
        corners = boxes.get(_normalize_name(relative_path)) or boxes.get(_normalize_name(file.name))
        if corners:
            left, top, right, bottom = map(float, corners)
            return left, top, min(right, width), min(bottom, height)
        if csv_files or min(width, height) > 128:
            raise InputError(f"{file} needs a bounding box in {directory / 'boxes.csv'}, as filename,x1,y1,x2,y2")
        return None

    return get_box


# ---------------------------------------------------------------------------------------------- CSV files


def _find_split_csvs(directory: Path, split_pattern: str = "|".join(SPLIT_PATTERNS.values())) -> list[Path]:
    """The CSV files that list the images of a split, in `directory` or in its split/ subdirectory."""
    parents = [directory, *list_entries(directory, "splits?")]
    return [file for parent in parents for file in list_entries(parent, f"({split_pattern})csv")]


def _read_csv(file: Path, *columns: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location of each row and its cells in `columns`, from a CSV file as a spreadsheet saves it."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        header_line = next((line for line in text.split("\n") if all(c in line.lower() for c in columns)), "")
        reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header_line.count), skipinitialspace=True)
        rows = [(reader.line_num, [_normalize_name(cell) for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not a UTF-8 CSV file ({error}): save it as CSV UTF-8") from error
    rows = [(line_number, row) for line_number, row in rows if any(row)]
    while rows and not all([_fold_name(cell) for cell in rows[0][1]].count(column) == 1 for column in columns):
        del rows[0]  # a title above the header
    if len(rows) < 2:
        raise InputError(f"{file} needs the header '{','.join(columns)}' and a row per image; it starts {text[:40]!r}")
    header = [_fold_name(cell) for cell in rows[0][1]]
    # Cells beyond the header indicate a stray comma, unless every row has them and they extend an unused last column.
    allows_extra_cells = header[-1] not in columns and len({len(row) for _, row in rows[1:]}) == 1
    for line_number, row in rows[1:]:
        location = f"{file}, line {line_number}"
        cells = [dict(zip(header, row, strict=False)).get(column, "") for column in columns]
        if not all(cells) or (any(row[len(header) :]) and not allows_extra_cells):
            raise InputError(f"{location}: expected a {' and a '.join(columns)}, got {row}")
        yield location, cells


def _read_split_csv(csv_file: Path, directory: Path) -> Examples:
    """Read the columns filename and label. A filename is relative to images/, `directory` or the CSV file."""
    image_directory = (*list_entries(directory, "images"), directory)[0]
    files = {_normalize_name(f.relative_to(image_directory).as_posix()): f for f in list_image_files(image_directory)}
    files = {name.casefold(): file for name, file in files.items()} | files  # an exact match takes precedence

    def find_image(name: str, label: str) -> Path | None:
        if file := files.get(name) or files.get(name.casefold()) or files.get(f"{label}/{name}"):
            return file
        for parent in (csv_file.parent, directory, image_directory):
            path = parent / os.path.expanduser(name)
            relative_path = Path(os.path.relpath(path, image_directory)).as_posix()
            if file := files.get(relative_path) or files.get(relative_path.casefold()):
                return file
            if path.is_file():
                return path.resolve()
        return None

    label_by_file: dict[Path, str] = {}
    spellings: dict[str, str] = {}
    for location, (name, label) in _read_csv(csv_file, "filename", "label"):
        file = find_image(name.replace("\\", "/"), label)
        if file is None:
            raise InputError(f"{location}: {name!r} is not in {image_directory}, nor a path from the CSV file")
        if file in label_by_file:
            raise InputError(f"{location}: {name!r} is listed twice")
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            raise InputError(f"{location}: {label!r} and {first!r} differ only by case, width or a dot: use one label")
        label_by_file[file] = label
    return [(label, file) for file, label in label_by_file.items()]


# ---------------------------------------------------------------------------------------------- pickles


def _find_pickles(dataset: str, split_name: str, directory: Path) -> SplitSource | None:
    split = SPLIT_PATTERNS[split_name]
    phase = "trainphasetrain" if split_name == "train" else split  # train_phase_{val,test} hold training classes
    layouts: dict[str, list[tuple[str, ...]]] = {
        "cifarfs": [("train", "test", "meta"), (f"cifarfs{split}pickle",)],
        "miniimagenet": [(f"miniimagenetcache{split}pkl",), (f"miniimagenetcategorysplit{phase}pickle",)],
        "tieredimagenet": [(f"{split}imagespngpkl", f"{split}labelspkl")],
    }
    for patterns in layouts.get(dataset, []):
        files = [file for pattern in patterns for file in list_entries(directory, pattern)[:1] if file.is_file()]
        if len(files) == len(patterns):
            return SplitSource(files, partial(_read_pickled_examples, split_name, files))
    return None


class _RestrictedUnpickler(pickle.Unpickler):
    """A pickle can call any function. This allows only those that construct arrays and containers."""

    ALLOWED_GLOBALS = re.compile(
        r"numpy(\._?core\.(multiarray|numeric))?:(ndarray|dtype|scalar|_reconstruct|_frombuffer)"
        r"|collections:(OrderedDict|defaultdict)|(builtins|__builtin__):(list|set|bytes)|_codecs:encode"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self.ALLOWED_GLOBALS.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_pickle(path: Path) -> Any:
    """Read a dataset's pickle from Python 2 or 3, with its keys as `str`."""
    try:
        with path.open("rb") as file:
            content = _RestrictedUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise InputError(f"{path} is not a complete pickle of arrays: {error}") from error
    return {_convert_to_str(key): value for key, value in content.items()} if isinstance(content, dict) else content


def _convert_to_str(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_pickled_examples(split_name: str, files: list[Path]) -> Examples:
    contents = [read_pickle(file) for file in files]
    try:
        if len(contents) == 3:  # CIFAR-100's train, test and meta
            names = [_convert_to_str(name) for name in contents[2]["fine_label_names"]]
            is_in_split = [_get_published_split("cifarfs", name) == split_name for name in names]
            return [
                (names[label], row.reshape(3, 32, 32).transpose(1, 2, 0))
                for content in contents[:2]
                for row, label in zip(content["data"], content["fine_labels"], strict=True)
                if is_in_split[label]
            ]
        # Integer labels may restart at 0 in each split, so they are prefixed with its name.
        if len(contents) == 2:  # tieredImageNet's PNG buffers and labels
            pairs = zip(contents[0], contents[1]["label_specific"], strict=True)
            return [(f"{split_name} {label}", bytes(buffer)) for buffer, label in pairs]
        content = contents[0]
        if "class_dict" in content:
            images = content["image_data"]
            return [(_convert_to_str(name), images[i]) for name, rows in content["class_dict"].items() for i in rows]
        pairs = zip(content["data"], content["labels"], strict=True)
        return [(f"{split_name} {label}", image) for image, label in pairs]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{files[0]} does not hold the images and labels that its name implies: {error!r}") from error


# ---------------------------------------------------------------------------------------------- image decoding

TRANSPOSE_BY_ORIENTATION = {  # by the value of the EXIF Orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TIFF_SIGNED_INTEGER = (2,)  # a value of the SampleFormat tag
TIFF_WHITE_IS_ZERO = 0  # a value of the PhotometricInterpretation tag


def decode_image(source: ImageSource, size: int, channels: int, label: str = "", crop: Crop | None = None) -> Any:
    """Decode `source` to an EXIF-oriented (size, size, channels) uint8 array.

    `source` is a path, encoded bytes, a PIL image, an (H, W, C) array or a (C, H, W) tensor. `label` is for errors.
    """
    name = source if isinstance(source, str | Path) else "an image" + (f" of class '{label}'" if label else "")
    try:
        if isinstance(source, Tensor):
            source = _convert_tensor_to_array(source)
        if isinstance(source, np.ndarray):
            if source.shape == (size, size, channels) and source.dtype == np.uint8:
                return source
            source = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
        if isinstance(source, Image.Image):
            image = _convert_to_oriented_uint8(source)
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()) as file:
                image = _convert_to_oriented_uint8(file)
        if image.has_transparency_data:  # composite on white, as an image viewer does
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        box = crop(source, *image.size) if crop and image.size != (size, size) else None
        mode = "L" if channels == 1 else "RGB"
        if image.mode != mode:  # `convert` would copy the full-size image
            image = image.convert(mode)
        image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    except Exception as error:  # a corrupt image can raise almost any exception
        raise InputError(f"cannot read {name}: {str(error) or 'out of memory'}") from error
    return np.array(image).reshape(size, size, channels)


def decode_images(examples: Examples, size: int, channels: int, crop: Crop | None = None) -> Iterator[np.ndarray]:
    """Yield `decode_image` of each (label, source), in order. Each thread holds one full-size image at a time."""
    thread_count = torch.get_num_threads()

    def decode_example(example: tuple[str, ImageSource]) -> np.ndarray:
        return decode_image(example[1], size, channels, example[0], crop)

    with ThreadPoolExecutor(thread_count) as pool:
        for first, *remaining in itertools.batched(examples, 32 * thread_count):
            start_time = time.perf_counter()
            image = decode_example(first)
            # Pillow releases the GIL, but below a millisecond per image, threads cost more than they gain.
            map_function = pool.map if time.perf_counter() - start_time > 1e-3 else map
            yield image
            yield from map_function(decode_example, remaining)


def _convert_tensor_to_array(image: Tensor) -> np.ndarray:
    """Convert (C, H, W) or (H, W), of uint8 or of floats in [0, 1], to (H, W, C) uint8."""
    if image.ndim == 2:
        image = image[None]
    if image.ndim != 3 or len(image) not in (1, 3, 4):
        raise ValueError(f"a tensor must have shape (C, H, W) with 1, 3 or 4 channels, not {tuple(image.shape)}")
    if image.dtype != torch.uint8:
        levels = (255 * image.detach().float()).round()
        if not image.is_floating_point() or not 0 <= levels.min() <= levels.max() <= 255:
            raise ValueError(
                f"a tensor must be uint8 or floats in [0, 1], not {image.dtype} from {image.min():.3g} to "
                f"{image.max():.3g}: normalize inside the model"
            )
        image = levels.byte()
    return image.movedim(0, -1).cpu().numpy()


def _convert_to_oriented_uint8(image: Any) -> Image.Image:
    """Apply the EXIF orientation and reduce to 8 bits per sample. Each step corrects a case that Pillow misreads."""
    tiff_tags = getattr(image, "tag_v2", {})
    bit_depth = tiff_tags.get(ExifTags.Base.BitsPerSample)
    if tiff_tags.get(ExifTags.Base.SampleFormat) == TIFF_SIGNED_INTEGER and bit_depth != (32,):
        raise ValueError("its values are signed, so the white level is ambiguous: save it with 8 unsigned bits")
    transparent_level = image.info.get("transparency", -1)
    if image.mode == "L" and 0 < transparent_level < 16 and getattr(image, "tile", None):
        # Pillow scales the gray levels of a 2-bit or 4-bit PNG to 8 bits, but not its transparent level.
        image.info["transparency"] *= {"L;2": 85, "L;4": 17}.get(image.tile[0].args, 1)
    image.load()
    try:  # ImageOps.exif_transpose fails if any other tag is invalid
        transpose = TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # an invalid EXIF block can raise almost any exception, and image viewers ignore it
        transpose = None
    if image.mode[0] in "IF":  # `convert` would clip 16-bit values, and round floats to black
        white = 1 if image.mode == "F" else 4095 if bit_depth == (12,) else 65535
        values = np.asarray(image, np.float32)
        low, high = values.min(), values.max()
        if not 0 <= low <= high <= white or 0 < high < (white + 1) // 16:  # 12 bits or fewer, stored in 16
            raise ValueError(f"its values range from {low:g} to {high:g}, and white is {white}: save it with 8 bits")
        levels = (values * 255 / white).round().astype(np.uint8)
        levels[values == transparent_level] = 255
        is_inverted = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO
        image = Image.fromarray(255 - levels if is_inverted else levels)
    return image if transpose is None else image.transpose(transpose)


# ---------------------------------------------------------------------------------------------- cache

MAX_SPLIT_BYTES = 64 * 2**30
DecodedSplit = tuple[np.ndarray, list[str], list[int]]  # images, labels and digests


def _load_or_build_cache(name: str, source: SplitSource, key: object, size: int, channels: int, root: Path) -> Any:
    """Return the `DecodedSplit` of `source`, memory-mapped. It is decoded again only if a source file changes."""
    signatures = {}
    for file in source.files:
        status = file.stat()  # copying a file can preserve its size and mtime, but not its ctime
        signatures[os.path.abspath(file)] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    prefix = compute_short_hash((key, os.path.commonpath([min(signatures), max(signatures)]), size, channels))
    file_name = f"{prefix}-{compute_short_hash(signatures)}.npy"
    root_path = root / "decoded" / file_name
    home_path = Path.home() / ".cache" / "robust-maml" / "decoded" / file_name  # for a read-only root
    if decoded := _open_cache(root_path) or _open_cache(home_path):
        return decoded
    with suppress(OSError):
        root_path.parent.mkdir(parents=True)
    path = root_path if os.access(root_path.parent, os.W_OK) else home_path
    with lock_directory(path.parent):
        if _open_cache(path) is None:  # another process may have written it while this one waited for the lock
            for outdated_file in path.parent.glob(f"{prefix}-*"):
                with suppress(OSError):
                    outdated_file.unlink()
            _write_cache(name, source, size, channels, path)
    return _open_cache(path)


def _open_cache(path: Path) -> DecodedSplit | None:
    """Return None if the cache is missing or truncated."""
    mmap_modes: Any = ("c", "r")  # the kernel denies a copy-on-write mapping that exceeds its memory
    for mode in mmap_modes:
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path.with_suffix(".npz")) as index:
            return np.load(path, mode), index["labels"].tolist(), index["digests"].tolist()
    return None


def _write_cache(name: str, source: SplitSource, size: int, channels: int, path: Path) -> None:
    examples = source.read_examples()
    if not examples:
        raise InputError(f"{name} has no images in {source.files[0]}")
    shape = (len(examples), size, size, channels)
    if math.prod(shape) > min(MAX_SPLIT_BYTES, shutil.disk_usage(path.parent).free):
        raise InputError(
            f"{name} decodes to {math.prod(shape) / 2**30:.1f} GiB, too much for {path.parent}: lower --image_size"
        )
    progress = ProgressBar(f"decoding {name}", len(examples))
    digests = []
    # The .npy file is committed before the .npz index, so an index implies a complete array.
    with atomic_write(path.with_suffix(".npz")) as index_file, atomic_write(path) as array_file:
        np.lib.format.write_array_header_1_0(array_file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for image in decode_images(examples, size, channels, source.crop):
            array_file.write(image.tobytes())  # with a memory map, a full disk would raise SIGBUS
            digests.append(compute_digest(image))
            progress.update(len(digests))
        np.savez(index_file, labels=[label for label, _ in examples], digests=digests)


# ---------------------------------------------------------------------------------------------- output and files


def say(text: str, end: str = "\n", file: Any = None) -> None:
    """Print `text` and `end` to `file` (default: stderr), on rank 0 only. A closed or non-UTF-8 pipe is not fatal."""
    if os.environ.get("RANK", "0") != "0":
        return
    file = file or sys.stderr
    encoding = file.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


class ProgressBar:
    """One updating line with the remaining time. If stderr is not a terminal, one line every 30 seconds."""

    def __init__(self, label: str, total: int, initial: int = 0) -> None:
        self.label = label
        self.total = total
        self.initial = initial
        self.start_time = time.monotonic()
        self.print_time = self.start_time

    def update(self, completed: int, text: str = "", persist: bool = False) -> None:
        is_terminal = sys.stderr.isatty()
        persist = persist or completed == self.total
        if time.monotonic() - self.print_time < (0.2 if is_terminal else 30) and not persist:
            return
        self.print_time = time.monotonic()
        remaining = ""
        if completed > self.initial:
            seconds = (self.print_time - self.start_time) / (completed - self.initial) * (self.total - completed)
            remaining = f"{timedelta(seconds=round(seconds))} left  "
        line = f"{self.label} {completed}/{self.total}  {remaining}{text}".rstrip()
        say(f"\r{line:79}" if is_terminal else line, end="\n" if persist or not is_terminal else "")


def lock_file(file: IO[bytes], blocking: bool = False) -> None:
    """Lock `file` until it is closed, if the file system supports locks. Raise BlockingIOError if it is locked."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        pass


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Avoid duplicate work. Writes are atomic, so it is safe to proceed if the lock file belongs to another user."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with suppress(PermissionError):
            lock_file(stack.enter_context((directory / ".lock").open("ab")), blocking=True)
        yield


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete, so that a kill or a full disk loses nothing."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as directory:
            with Path(directory, path.name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        raise InputError(f"could not write {path} ({error.strerror}); any earlier version is intact") from error
