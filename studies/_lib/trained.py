"""A trained model, loaded for a study or for use from Python."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import common
import data
from common import Params, Predict
from data import InputError, Task
from studies._lib import fitted, scripts


@dataclass
class TrainedModel:
    """What `studies.load` returns: the meta-trained `model` under its `name`, with its script's inner loop."""

    name: str
    config: Any
    model: nn.Module
    params: Params
    inner_loop: common.Adapt
    device: torch.device
    checkpoint: common.Checkpoint
    class_count_note: str = ""  # set by `iterate_tasks` if the split does not have the published number of classes

    def read(self, images: Sequence[Any]) -> Tensor:
        """Decode `images`, which are paths or PIL images, to this model's input: (image, C, H, W) in [0, 1]."""
        return fitted.read_images(images, self._get_input_shape()).to(self.device)

    def fit(self, images: Any, labels: Any = None, class_names: Sequence[str] | None = None) -> fitted.FittedClassifier:
        """Adapt to labeled examples, and return the classifier as a plain `nn.Module` that stores no image.

        `images` is a directory with a subdirectory for each class, or a list of paths or PIL images, or a tensor
        (image, C, H, W) in [0, 1]. Unless it is a directory, `labels` has a class name or an index from 0 for each
        image, and `class_names` may name the indices. Classes may differ in size.
        """
        images, names = fitted.list_labeled_images(images, labels)
        labels, class_names = fitted.encode_labels(names, class_names)
        config = copy(self.config)
        config.n_way = len(class_names)
        if config.n_way < 2 or labels.unique().tolist() != list(range(config.n_way)):
            raise InputError(f"the labels must cover 2 or more classes, from 0 up, not {labels.unique().tolist()}")
        model = deepcopy(self.model)
        head = getattr(model, "head", None)
        if isinstance(head, nn.Linear):
            if config.n_way > head.out_features and config.inner_steps:
                raise InputError(f"there are {config.n_way} classes, and this model takes 2 to {head.out_features}")
            head.out_features = config.n_way
            for p in head.parameters():
                p.data = p.data[: config.n_way].clone()
        # Training had classes of equal size, so smaller classes repeat their images to match the largest.
        shot_count = int(labels.bincount().max())
        rows_by_class = [(labels == label).nonzero()[:, 0] for label in range(config.n_way)]
        rows = torch.cat([class_rows[torch.arange(shot_count) % len(class_rows)] for class_rows in rows_by_class])
        support = self.read(images)[rows]
        with torch.no_grad():
            params = {name: model.get_parameter(name).detach() for name in self.params}
            support_labels = labels[rows].to(self.device)
            adapted = self.inner_loop(model, params, support, support_labels, config.inner_steps_test, config)
        if not all(value.isfinite().all() for value in adapted.values()):
            raise InputError("adapting to these examples gave NaN")
        return fitted.FittedClassifier(model, adapted, support, class_names)

    def predictor(self, images: Tensor, labels: Tensor) -> Predict:
        """Adapt to support `images` (image, C, H, W) and `labels` as in tests, and return a predict function."""
        return common.make_predictor(self.model, self.adapt_params(images, labels), images, self.config.bn)

    def adapt_params(self, images: Tensor, labels: Tensor) -> Params:
        return self.inner_loop(self.model, self.params, images, labels, self.config.inner_steps_test, self.config)

    def load_split(self, split_name: str = "test") -> data.Split:
        dataset = self.config.test_dataset[0] if split_name == "test" else self.config.dataset
        config = copy(self.config)
        config.k_test = config.k_test[:1]
        loader = common.SplitLoader(config, self.checkpoint["identity"], self.checkpoint.get("seen"))
        split = loader.load_evaluation_split(dataset, split_name)
        published_count = data.get_published_class_count(dataset, split_name)
        if published_count not in (0, len(split.classes)):
            self.class_count_note = f" ({len(split.classes)} of {published_count} classes)"
        return split

    def iterate_tasks(self, count: int, split_name: str = "test") -> Iterator[tuple[Task, Tensor]]:
        """Yield the first `count` evaluation tasks, the same that the method scripts test on, with their noise."""
        split = self.load_split(split_name)
        progress_bar = data.ProgressBar(self.name, count)
        for index in range(count):
            yield common.sample_eval_task(split, index, self.config.k_test[0], self.config, self.device)
            progress_bar.update(index + 1)

    def describe_run(self) -> dict[str, Any]:
        """The first columns of a study's row."""
        dataset = self.config.test_dataset[0]
        note = " (synthetic)" if dataset == "glyphs" else self.class_count_note
        if self.checkpoint.get("pretrained") and dataset in data.IMAGENET_SUBSETS:
            note += f" ({common.IMAGENET_OVERLAP_LABEL})"
        return {"run": self.name, "dataset": dataset + note}

    def _get_input_shape(self) -> tuple[int, int, int]:
        return data.info(self.config.dataset).channels, self.config.image_size, self.config.image_size


def load(path: str | Path, script: str | Path | None = None, trained: bool = True, **settings: Any) -> TrainedModel:
    """Load a checkpoint, a run directory or a pretrained model's name, with the script that trained it.

    `script` names that script if it has moved. With `trained=False`, the model has its initial weights. `settings` are
    test settings, as for --eval, and None keeps the run's value.
    """
    file = common.find_checkpoint(path)
    checkpoint = common.load_checkpoint(file)
    try:
        module = scripts.import_script(script or checkpoint.get("script", checkpoint["method"]))
    except InputError as error:
        raise InputError(f"{file} needs the script that trained it, which --script can name: {error}") from error
    config_type = getattr(module, "Config", None) or scripts.import_script(checkpoint["method"]).Config
    restore_random_state = common.save_random_state()  # constructing a Config seeds the global generators
    try:
        config = config_type(eval=str(file), **{name: value for name, value in settings.items() if value is not None})
        config.loads_weights = trained
        inner_loop, model = scripts.extract_adapt_and_model(module, config)
    finally:
        restore_random_state()
    if trained:
        common.restore_model(model, checkpoint)
        common.SettingHistory(config, checkpoint).restore(checkpoint)  # `main` may have assigned initial values
    device = common.prepare_device(config)
    model.to(device)
    if isinstance(model, common.Classifier) and common.identify_backbone(model, config) in common.BUILTIN_BACKBONES:
        model.channels_last = True
    params = common.detach(common.trainable(model))
    name = str(path)  # of a pretrained model
    if Path(path).expanduser().exists():
        name = file.resolve().parent.name if file.name == "best.pt" else file.stem
    return TrainedModel(name, config, model.eval().requires_grad_(False), params, inner_loop, device, checkpoint)
