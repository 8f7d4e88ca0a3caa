"""Draw one test task, a query, and each model's prediction for it before and after an attack.

It shows the first query that every model classifies correctly, and on which they disagree under attack. The example
is selected to show the difference, and says nothing about its frequency.

    python -m studies.episode maml its_maml
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import common
from data import InputError, Task
from studies._lib import arguments, report, scripts, trained


class Panel(NamedTuple):
    title: str
    image: Tensor
    caption: str
    color: str = "black"


def find_class_names(run: trained.TrainedModel, task: Task) -> list[str]:
    """A task has only the labels 0, 1, ..., so each class is identified by its first support image."""
    split = run.load_split()
    names = []
    for image in task.support[:: run.config.k_test[0]]:
        pixels = (255 * image).round().byte().movedim(0, -1).cpu()
        index = (split.images == pixels).flatten(1).all(1)[split.rows].nonzero()[0]
        names.append(split.classes[int(torch.searchsorted(split.starts, index, right=True)) - 1].replace("_", " "))
    return names


def predict_and_attack(run: trained.TrainedModel, task: Task, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The predictions for the clean queries, the adversarial queries, and the predictions for those."""
    predict = run.predictor(task.support, task.support_labels)
    adversarial_queries = common.attack_queries(predict, task, noise, run.config)["cw"].images
    return predict(task.query).argmax(1), adversarial_queries, predict(adversarial_queries).argmax(1)


def find_disagreement(runs: Sequence[trained.TrainedModel], task_count: int) -> tuple[Task, int, Tensor, Tensor]:
    """The task, the query's index, and for each run that query's adversarial example and its prediction."""
    for samples in zip(*(run.iterate_tasks(task_count) for run in runs), strict=True):
        task, noise = samples[0]
        if not all(torch.equal(other.query, task.query) for other, _ in samples):
            raise InputError("the runs are tested on different tasks: give one --test_dataset and --n_query_test")
        outputs = [predict_and_attack(run, task, noise) for run in runs]
        clean_predictions, images, predictions = map(torch.stack, zip(*outputs, strict=True))  # each (run, query, ...)
        is_robust = predictions == task.query_labels
        is_candidate = (clean_predictions == task.query_labels).all(0) & is_robust.any(0) & ~is_robust.all(0)
        if is_candidate.any():
            index = int(is_candidate.nonzero()[0])
            return task, index, images[:, index], predictions[:, index]
    raise InputError("the runs disagree on no adversarial query: give two or more runs, or more --tasks")


def draw_figure(support_panels: list[Panel], query_panels: list[Panel]) -> Any:
    figure = report.import_pyplot().figure(figsize=(7, 4.1), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(1, 1.35))
    top.suptitle("The support set: one labeled image of each of these new classes", fontsize=11)
    for subfigure, panels in ((top, support_panels), (bottom, query_panels)):
        for axis, panel in zip(subfigure.subplots(1, len(panels)), panels, strict=True):
            report.show_image(axis, panel.image)
            axis.set(xticks=[], yticks=[])
            axis.set_title(panel.title, fontsize=10)
            axis.set_xlabel(panel.caption, color=panel.color)
    return figure


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "episode", tasks=20).parse_args(argv)
    runs = arguments.load_runs(args, attacks=("cw",), bn="support")
    model_names = [scripts.DISPLAY_NAMES.get(run.name, run.name) for run in runs]
    task, index, adversarial_images, predictions = find_disagreement(runs, args.tasks)
    class_names = find_class_names(runs[0], task)
    true_name = class_names[task.query_labels[index]]
    support_images = task.support[:: runs[0].config.k_test[0]]
    support_panels = [Panel("", image, name) for image, name in zip(support_images, class_names, strict=True)]
    panels = [Panel("A query", task.query[index], f"{' and '.join(model_names)}: {true_name} ✓", "darkgreen")]
    rows = []
    for model_name, image, prediction in zip(model_names, adversarial_images, predictions, strict=True):
        symbol, color = ("✓", "darkgreen") if prediction == task.query_labels[index] else ("✗", "firebrick")
        caption = f"{model_name}: {class_names[prediction]} {symbol}"
        panels.append(Panel(f"Adversarial, for {model_name}", image, caption, color))
        rows.append({"model": model_name, "clean": true_name, "attacked": class_names[prediction]})
    report.write_study(args.out, "episode", argv, rows, draw_figure(support_panels, panels))
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
