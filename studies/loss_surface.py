"""Plot the loss around a query image, for several models (TROBA, Figures 2 and 6 to 12).

One axis follows the sign of the input gradient and the other a random sign, each to twice eps. A row of the figure is
the first query of one task. The table has the largest increase in loss within eps on both axes, averaged over tasks.

    python -m studies.loss_surface RUN RUN
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad

import common
import data
from studies._lib import arguments, report, trained

OFFSETS = torch.linspace(-2, 2, 21)  # in units of eps
CENTER = 10  # the index of offset 0
WITHIN_EPS = slice(5, 16)


def compute_surface(predict: common.Predict, image: Tensor, label: Tensor, eps: float, task_index: int) -> Tensor:
    """The loss at each (gradient offset, random offset). `predict` must classify each image independently."""
    gradient_sign = grad(lambda x: F.cross_entropy(predict(x[None]), label[None]))(image).sign()
    random_sign = (torch.rand(image.shape, generator=data.generator("surface", task_index)) - 0.5).sign().to(image)
    offsets = OFFSETS.to(image)[:, None, None, None] * eps / 255
    labels = label.expand(len(OFFSETS))
    logits = [predict((image + offset * gradient_sign + offsets * random_sign).clamp(0, 1)) for offset in offsets]
    return torch.stack([F.cross_entropy(row, labels, reduction="none") for row in logits]).cpu()


def compute_surfaces(run: trained.TrainedModel, task_count: int) -> Tensor:
    surfaces = []
    for index, (task, _) in enumerate(run.iterate_tasks(task_count)):
        predict = run.predictor(task.support, task.support_labels)
        surfaces.append(compute_surface(predict, task.query[0], task.query_labels[0], run.config.eps_test, index))
    return torch.stack(surfaces)


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "loss_surface", tasks=20).parse_args(argv)
    pyplot = report.import_pyplot()
    runs = arguments.load_runs(args, bn="support")
    all_surfaces = torch.stack([compute_surfaces(run, args.tasks) for run in runs])  # (run, task, offset, offset)
    figure, axes = pyplot.subplots(
        2, len(runs), figsize=(4 * len(runs), 6.5), squeeze=False, subplot_kw={"projection": "3d"}
    )
    rows = []
    for run, surfaces, column in zip(runs, all_surfaces, axes.T, strict=True):
        x, y = torch.meshgrid(OFFSETS * run.config.eps_test, OFFSETS * run.config.eps_test, indexing="ij")
        for index, axis in enumerate(column):
            max_loss = float(all_surfaces[:, index].max())  # one scale per row, so that its panels are comparable
            axis.plot_surface(x.numpy(), y.numpy(), surfaces[index].numpy(), cmap="viridis", vmin=0, vmax=max_loss)
            axis.set(xlabel="gradient (1/255)", ylabel="random (1/255)", zlabel="loss", zlim=(0, max_loss))
            axis.set_title(f"{run.name}, image {index + 1}", fontsize=10)
        increases = surfaces[:, WITHIN_EPS, WITHIN_EPS].amax((1, 2)) - surfaces[:, CENTER, CENTER]
        cell = report.summarize_tasks(increases / 100)  # which converts to percent
        rows.append(run.describe_run() | {"images": args.tasks, "rise in loss within eps": cell})
    figure.subplots_adjust(left=0.02, right=0.92, top=0.95, bottom=0.06, hspace=0.25)
    report.write_study(args.out, "loss_surface", argv, rows, figure)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
