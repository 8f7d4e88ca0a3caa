"""The similarity of the features of two views, and of clean and adversarial images (TROBA, Figures 3 and 5).

Values are linear CKA, in percent. "one encoder" adapts once on both views of the support set, and "two encoders" adapts
on each. The two attacks are those of troba.py, with its training steps.

    python -m studies.cka RUN...
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import common
import data
import troba
from data import InputError, Task
from studies._lib import arguments, report, trained


def compute_cka(x: Tensor, y: Tensor) -> Tensor:
    """The linear centered kernel alignment of two (image, feature) matrices: 1 if they differ by rotation and scale."""

    def compute_gram(features: Tensor) -> Tensor:
        centered = features.double() - features.double().mean(0)
        return centered @ centered.T

    x_gram = compute_gram(x)
    y_gram = compute_gram(y)
    return (x_gram * y_gram).sum() / (x_gram.norm() * y_gram.norm())


def compute_similarities(run: trained.TrainedModel, task: Task, noise: Tensor, task_index: int) -> dict[str, Tensor]:
    crop = getattr(run.config, "crop", troba.Config.crop)  # a TROBA run keeps the views that it trained on

    def make_views(images: Tensor, key: str) -> list[Tensor]:
        generators = [data.generator("cka", task_index, key, view) for view in range(2)]
        samples = data.uniform(generators, len(images), data.AUGMENT_DRAWS).to(images)
        return [data.augment(images, samples[view], solarize, crop) for view, solarize in enumerate(troba.SOLARIZE)]

    def compute_features(params: common.Params, images: Tensor) -> Tensor:
        return troba.encode_images(run.model, params, images)[0]

    supports = make_views(task.support, "support")
    first_view, second_view = make_views(task.query, "query")
    joint_params = run.adapt_params(torch.cat(supports), task.support_labels.repeat(2))
    first_params, second_params = (run.adapt_params(view, task.support_labels) for view in supports)
    first_features = compute_features(first_params, first_view)
    similarities = {
        "views, one encoder": compute_cka(*(compute_features(joint_params, x) for x in (first_view, second_view))),
        "views, two encoders": compute_cka(first_features, compute_features(second_params, second_view)),
    }
    for kind in ("class", "instance"):
        config = troba.Config(train_attack=kind, eps_train=run.config.eps_test)
        labels = task.query_labels
        adversarial = troba.bilevel_attack(run.model, first_params, first_view, second_view, labels, noise, config)
        adversarial_features = compute_features(first_params, adversarial)
        similarities[f"clean and {kind}-wise attack"] = compute_cka(first_features, adversarial_features)
    return similarities


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "cka", tasks=50).parse_args(argv)
    runs = arguments.load_runs(args)
    for run in runs:
        if not isinstance(run.model, common.Classifier):
            raise InputError(f"{run.name} was trained by {run.config.method}, which adapts no common.Classifier")
    figure, axis = report.import_pyplot().subplots(figsize=(7, 3.2), layout="constrained")
    rows = []
    for run_index, run in enumerate(runs):
        tasks = enumerate(run.iterate_tasks(args.tasks))
        similarities = [compute_similarities(run, task, noise, index) for index, (task, noise) in tasks]
        cells = {name: report.summarize_tasks([task[name] for task in similarities]) for name in similarities[0]}
        means = [cell["mean"] for cell in cells.values()]
        intervals = [cell["ci95"] for cell in cells.values()]
        positions = [index + 0.8 * ((run_index + 0.5) / len(runs) - 0.5) for index in range(len(cells))]
        axis.barh(positions, means, 0.8 / len(runs), xerr=intervals, label=report.escape_legend_label(run.name))
        rows.append(run.describe_run() | cells)
    axis.set(yticks=range(len(cells)), yticklabels=list(cells), xlabel="linear CKA (%)", xlim=(0, 100))
    axis.invert_yaxis()
    axis.legend(fontsize=8)
    report.write_study(args.out, "cka", argv, rows, figure)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
