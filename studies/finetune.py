"""Adversarially fine-tune a run's entire encoder on a complete dataset (TROBA, Tables 2 and 10, Appendix C.5).

The encoder and a new head train on PGD-10 examples, and are tested with PGD-20, CW and AutoAttack. --scratch is the
control: the same network from random weights. The same command resumes from the last finished epoch.
Test images that the run trained on are excluded, also with --scratch: CIFAR-FS trains on 6,400 of CIFAR-100's.

    python -m studies.finetune RUN --dataset cifar100
    python -m studies.finetune RUN --dataset DIRECTORY    # DIRECTORY/{train,test}/CLASS/IMAGE
"""

import math
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import data
from common import TrainingHashes
from data import InputError
from studies import autoattack
from studies._lib import arguments, report, scripts, trained

ENCODER_SETTINGS = ("dataset", "backbone", "image_size", "n_way", "seed")  # these rebuild a named encoder
STUDY_SETTINGS = ("run", "dataset", "scratch", "epochs", "lr", "eps", "train_images")
TRAIN_BATCH_SIZE = 128
TEST_BATCH_SIZE = 250
TEST_ATTACKS = {"PGD-20, eps/10": ("pgd", 0.1), "PGD-20, eps/4": ("pgd", 0.25), "CW-20": ("cw", 0.25)}


def list_examples(dataset: str, split_name: str, data_root: str) -> tuple[list[tuple[int, data.ImageSource]], int]:
    """The (label, image) pairs of a split, and the number of classes."""
    if dataset == "cifar100":
        data.load("cifarfs", "val", 32, data_root)  # downloads it if necessary
        files = sorted(Path(data_root).expanduser().glob(f"**/cifar-100-python/{split_name}"))
        if not files:
            raise InputError(f"--dataset cifar100 needs the directory cifar-100-python in {data_root}")
        content = data.read_pickle(files[0])
        images = content["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return list(zip(content["fine_labels"], images, strict=True)), 100
    directories = {name: data.list_subdirectories(Path(dataset, name).expanduser()) for name in ("train", "test")}
    train_names, test_names = ([directory.name for directory in group] for group in directories.values())
    if not train_names or train_names != test_names:
        raise InputError(f"--dataset must be cifar100, or hold train and test with the same classes: {dataset}")
    classes = enumerate(directories[split_name])
    return [(label, file) for label, directory in classes for file in data.list_image_files(directory)], len(
        train_names
    )


def load_sample(
    dataset: str, split_name: str, config: common.Config, count: int | None, training_hashes: TrainingHashes
) -> tuple[Tensor, Tensor, int]:
    """A fixed random sample without the run's training images: (image, H, W, C), the labels, and the class count."""
    examples, class_count = list_examples(dataset, split_name, config.data_root)
    shape = (config.image_size, data.info(config.dataset).channels)
    excluded_hashes = set(training_hashes[shape].tolist() if shape in training_hashes else ())
    images = []
    labels = []
    for index in torch.randperm(len(examples), generator=data.generator("finetune", split_name)).tolist():
        label, source = examples[index]
        image = data.decode_image(source, *shape)
        if int(data.truncate_digests([data.compute_digest(image)])) not in excluded_hashes:
            images.append(image)
            labels.append(label)
        if len(images) == count:
            break
    if len(images) < 2:
        raise InputError(f"the {split_name} split of {dataset} has {len(images)} images that the run did not train on")
    return torch.from_numpy(np.stack(images)), torch.tensor(labels), class_count


def build_model(encoder: nn.Module, config: common.Config, class_count: int) -> nn.Module:
    """The encoder with a new head, and with running statistics, because there is no support set to provide them."""
    encoder = deepcopy(encoder).cpu().requires_grad_()
    model = common.Classifier(encoder, class_count, data.info(config.dataset).channels, config.image_size)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and layer.running_mean is None:
                layer_type = nn.BatchNorm1d if isinstance(layer, nn.BatchNorm1d) else nn.BatchNorm2d
                replacement = layer_type(layer.num_features, layer.eps, affine=layer.affine)
                replacement.weight = layer.weight
                replacement.bias = layer.bias
                setattr(parent, name, replacement)
    for p in model.head.parameters():  # the first gradients of a random head would destroy the features
        nn.init.zeros_(p)
    return nn.Sequential(OrderedDict(encoder=encoder, flatten=nn.Flatten(), head=model.head))


def load_fine_tuned(path: str | Path, count: int, data_root: str | None = None) -> tuple[nn.Module, Tensor, Tensor]:
    """A fine-tuned model, and `count` of its test images with their labels."""
    checkpoint = common.load_checkpoint(path)
    settings = checkpoint["config"]
    if settings["backbone"] == "custom":  # only its script can build it
        source_run = trained.load(settings["finetune"]["run"], data_root=data_root)
        config = source_run.config
        encoder = source_run.model.get_submodule("encoder")
    else:
        encoder_settings = {name: settings[name] for name in ENCODER_SETTINGS}
        config = scripts.import_script("maml").Config(**encoder_settings, data_root=data_root)
        config.loads_weights = True
        encoder = common.build_model(config).encoder
    dataset = settings["finetune"]["dataset"]
    images, labels, class_count = load_sample(dataset, "test", config, count, checkpoint.get("seen", {}))
    model = build_model(encoder, config, class_count)
    model.load_state_dict(checkpoint["model"])
    return model.eval().requires_grad_(False), data.to_float(images), labels


def normalize_paths(settings: dict[str, Any]) -> dict[str, Any]:
    paths = {name: data.normalize_path(settings[name]) for name in ("run", "dataset") if settings[name] != "cifar100"}
    return settings | paths


def flip_and_crop(images: Tensor, generator: torch.Generator) -> Tensor:
    """The standard CIFAR augmentation, on (image, H, W, C): a horizontal flip, and a shift of up to 4 pixels."""
    count, size = images.shape[:2]
    y, x = torch.randint(9, (2, count, 1), generator=generator) + torch.arange(size)
    x = torch.where(torch.rand(count, 1, generator=generator) < 0.5, x.flip(1), x)
    return F.pad(images, (0, 0, 4, 4, 4, 4))[torch.arange(count)[:, None, None], y[:, :, None], x[:, None, :]]


def attack_batch(
    name: str, model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int, step_size: float, key: object
) -> common.Attacked:
    """`name` is "pgd" or "cw", and `key` seeds the random start."""
    noise = common.rand_like(images[None], [data.generator("finetune noise", key)])[0]
    return common.ascend(partial(common.attack_loss, name, model, labels), images, noise, eps, steps, step_size)


@torch.no_grad()
def compute_correct(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    predictions = torch.cat([model(batch) for batch in images.split(TEST_BATCH_SIZE)]).argmax(1)
    return (predictions == labels).float()


def train_model(
    model: nn.Module, images: Tensor, labels: Tensor, args: Namespace, settings: dict[str, Any], hashes: TrainingHashes
) -> None:
    device = next(model.parameters()).device
    file = Path(args.out, "best.pt")
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    first_epoch = 0
    if file.exists():
        saved = common.load_checkpoint(file)
        is_fine_tuned = saved["method"] == "finetune"
        if (
            not is_fine_tuned
            or saved["config"] | {"finetune": normalize_paths(saved["config"]["finetune"])} != settings
        ):
            raise InputError(f"{args.out} holds a run with other settings: change --out")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch = saved["step"]
    batch_count = math.ceil(len(images) / TRAIN_BATCH_SIZE)
    progress_bar = data.ProgressBar("batch", args.epochs * batch_count, first_epoch * batch_count)
    for epoch in range(first_epoch, args.epochs):
        generator = data.generator("finetune", epoch)
        for index, rows in enumerate(torch.randperm(len(images), generator=generator).tensor_split(batch_count)):
            completed = (epoch + index / batch_count) / args.epochs
            decay_count = sum(completed >= milestone / 110 for milestone in (100, 105))  # of the paper's 110 epochs
            optimizer.param_groups[0]["lr"] = args.lr * 0.1**decay_count
            batch = data.to_float(flip_and_crop(images[rows], generator).to(device))
            batch_labels = labels[rows].to(device)
            adversarial = attack_batch("pgd", model.eval(), batch, batch_labels, args.eps, 10, 0.25, (epoch, index))
            loss = F.cross_entropy(model.train()(adversarial.images), batch_labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            progress_bar.update(epoch * batch_count + index + 1, f"loss {loss.item():.3f}")
        if not loss.isfinite():
            raise InputError(f"fine-tuning gave NaN in epoch {epoch + 1}: lower --lr")
        metadata = {"format": common.FORMAT_VERSION, "method": "finetune", "config": settings, "seen": hashes}
        state = {"step": epoch + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        common.write_file(file, metadata | state)


def evaluate_model(model: nn.Module, images: Tensor, labels: Tensor, args: Namespace) -> report.Row:
    clean_correct = compute_correct(model, images, labels)
    correct = {}
    for column, (name, step_size) in TEST_ATTACKS.items():
        batches = enumerate(zip(images.split(TEST_BATCH_SIZE), labels.split(TEST_BATCH_SIZE), strict=True))
        outputs = [attack_batch(name, model, x, y, args.eps, 20, step_size, index) for index, (x, y) in batches]
        adversarial_images, has_no_gradient = map(torch.cat, zip(*outputs, strict=True))
        correct[column] = compute_correct(model, adversarial_images, labels) * ~has_no_gradient
    correct = {"clean": clean_correct, "worst": torch.stack([clean_correct, *correct.values()]).amin(0)} | correct
    subset = slice(args.autoattack_images)
    adversarial_images = autoattack.run_autoattack(model, images[subset], labels[subset], args.eps)
    correct["AutoAttack"] = compute_correct(model, adversarial_images, labels[subset])
    return {column: report.summarize_tasks(values) for column, values in correct.items()}


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = common.Parser(__doc__)
    parser.add_argument("run", help="a run directory, or a checkpoint")
    parser.add_argument("--dataset", default="cifar100", help="cifar100 (default), or a directory")
    parser.add_argument("--scratch", action="store_true", help="start from random weights")
    parser.add_argument("--epochs", type=arguments.make_int_type(1), default=110, help="default: 110")
    parser.add_argument("--lr", type=float, default=0.1, help="learning rate of SGD (default: 0.1)")
    parser.add_argument("--eps", type=float, default=8, help="in 1/255 (default: 8)")
    for name in ("train", "test", "autoattack"):
        text = "use a fixed sample of this size (default: all)"
        parser.add_argument(f"--{name}_images", type=arguments.make_int_type(2), help=text)
    parser.add_argument("--out", default="runs/finetune", help="the model's directory; also writes OUT.json")
    args = arguments.add_checkpoint_flags(parser).parse_args(argv)
    if not 0 < args.lr <= 100:
        raise InputError(f"--lr must be above 0 and at most 100, not {args.lr}")
    if args.eps != 0 and not 0.5 <= args.eps <= 255:
        raise InputError(f"--eps is in units of 1/255, and must be 0 or from 0.5 to 255, not {args.eps}")
    report.import_optional("pyautoattack")
    (run,) = arguments.load_runs(args, [args.run], trained=not args.scratch)
    encoder = getattr(run.model, "encoder", None)
    if not isinstance(encoder, nn.Module):
        raise InputError(f"the model of {run.name} has no `encoder` to fine-tune")
    training_hashes = run.checkpoint.get("seen", {})
    images, labels, class_count = load_sample(args.dataset, "train", run.config, args.train_images, {})
    test_images, test_labels, _ = load_sample(args.dataset, "test", run.config, args.test_images, training_hashes)
    if class_count < 4:
        raise InputError(f"AutoAttack needs at least 4 classes, and {args.dataset} has {class_count}")
    model = build_model(encoder, run.config, class_count)
    settings = {name: getattr(run.config, name) for name in ENCODER_SETTINGS}
    settings["backbone"] = common.identify_backbone(run.model, run.config)
    settings["finetune"] = normalize_paths({name: getattr(args, name) for name in STUDY_SETTINGS})
    Path(args.out).mkdir(parents=True, exist_ok=True)
    train_model(model.to(run.device), images, labels, args, settings, training_hashes)
    row = {"start": "scratch" if args.scratch else run.name, "dataset": Path(args.dataset).name, "epochs": args.epochs}
    row["test images"] = len(test_images)
    model.eval().requires_grad_(False)
    common.say(f"testing on {len(test_images)} images; AutoAttack takes longest, and --autoattack_images shortens it")
    rows = [row | evaluate_model(model, data.to_float(test_images.to(run.device)), test_labels.to(run.device), args)]
    report.write_study(Path(args.out), "finetune", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
