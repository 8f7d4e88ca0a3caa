"""Accuracy under common corruptions (ITS-MAML, Table 7; TROBA, Table 11).

A few-shot run adapts on clean images, and is tested on queries with impulse noise, motion blur and snow.
A run of studies.finetune is tested on all 15 corruptions. studies.corruptions_train trains on corruptions.
Neither paper gives a severity, and the default is 3 of 5. The constants are ImageNet-C's, so that at 32 px severity 3
exceeds CIFAR-10-C's severity 5.

    python -m studies.corruptions RUN...
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import common
import data
from studies import finetune
from studies._lib import arguments, report, trained

PAPER = ("impulse_noise", "motion_blur", "snow")  # the corruptions of ITS-MAML's Table 7
ALL = (  # the 15 corruptions of ImageNet-C
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


def check(image_size: int) -> None:
    """Raise InputError unless the corruption library can be imported, and `image_size` is at least 32 pixels."""
    report.import_optional("imagecorruptions", "imagecorruptions-imaug")
    if image_size < 32:
        raise data.InputError(f"corruptions need at least 32 px, not {image_size}: train with --image_size 32")


def corrupt(image: Tensor, name: str, severity: int, seed: int) -> Tensor:
    """Apply the corruption `name` at `severity` 1 to 5 to one `image` (C, H, W) in [0, 1]. `seed` determines it."""
    library = report.import_optional("imagecorruptions", "imagecorruptions-imaug")
    np.random.seed(seed)  # most corruptions use NumPy's global generator, and two take a seed argument
    options = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
    array = (255 * image).round().byte().movedim(0, -1).cpu().numpy()
    corrupted = library.corrupt(array, severity=severity, corruption_name=name, **options)  # always (H, W, 3)
    return data.to_float(torch.tensor(corrupted[..., : len(image)])).to(image)


def corrupt_batch(images: Tensor, name: str, severity: int, first_seed: int = 0) -> Tensor:
    if name == "clean":
        return images
    return torch.stack([corrupt(image, name, severity, first_seed + index) for index, image in enumerate(images)])


def evaluate_few_shot(run: trained.TrainedModel, task_count: int, names: Sequence[str], severity: int) -> report.Row:
    accuracies: dict[str, list[Tensor]] = {name: [] for name in ("clean", *names)}
    for index, (task, _) in enumerate(run.iterate_tasks(task_count)):
        predict = run.predictor(task.support, task.support_labels)
        for name, values in accuracies.items():
            images = corrupt_batch(task.query, name, severity, index * len(task.query))
            values.append(common.compute_correct(predict, task, images).mean())
    return run.describe_run() | {name: report.summarize_tasks(values) for name, values in accuracies.items()}


def evaluate_fine_tuned(path: str, count: int, names: Sequence[str], severity: int, root: str | None) -> report.Row:
    model, images, labels = finetune.load_fine_tuned(path, count, root)
    check(images.shape[-1])
    correct = {}
    progress_bar = data.ProgressBar(path, len(names) + 1)
    for name in ("clean", *names):
        correct[name] = finetune.compute_correct(model, corrupt_batch(images, name, severity), labels)
        progress_bar.update(len(correct))
    correct["mean of corruptions"] = torch.stack([correct[name] for name in names]).mean(0)
    row: report.Row = {"run": common.find_checkpoint(path).parent.name}
    return row | {name: report.summarize_tasks(values) for name, values in correct.items()}


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = arguments.make_study_parser(__doc__, "corruptions", tasks=200)
    parser.add_argument("--corruptions", nargs="+", choices=ALL, metavar="NAME", help="default: the paper's")
    parser.add_argument("--severity", type=int, default=3, choices=range(1, 6), help="default: 3")
    parser.add_argument("--images", type=arguments.make_int_type(2), default=10_000, help="for a fine-tuned model")
    args = parser.parse_args(argv)
    if all(common.load_checkpoint(path)["method"] == "finetune" for path in args.runs):
        names = args.corruptions or ALL
        rows = [evaluate_fine_tuned(path, args.images, names, args.severity, args.data_root) for path in args.runs]
    else:
        runs = arguments.load_runs(args)
        check(min(run.config.image_size for run in runs))
        rows = [evaluate_few_shot(run, args.tasks, args.corruptions or PAPER, args.severity) for run in runs]
    report.write_study(args.out, "corruptions", argv, rows, severity=args.severity)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
