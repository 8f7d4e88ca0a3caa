"""The intrinsic dimension of a meta-model's features, on training classes (ITS-MAML, Tables 1 and 5).

"clean" is f(x). The paper's "features of the adversarial noise" has two readings, and both are given: "noise" is
f(δ), and "shift" is f(x + δ) - f(x). δ is FGSM against the adapted model, and f is the encoder before adaptation.

    python -m studies.intrinsic_dimension RUN...
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from studies._lib import arguments, report, trained


def estimate_pca_dimension(points: Tensor, variance_fraction: float = 0.9) -> int:
    """The number of principal components of `points` (point, feature) that hold `variance_fraction` of the variance."""
    variances = torch.linalg.eigvalsh(torch.cov(points.double().T)).flip(0)
    return int((variances.cumsum(0) < variance_fraction * variances.sum()).sum()) + 1


def estimate_twonn_dimension(points: Tensor, dropped_fraction: float = 0.1) -> float:
    """TwoNN: in d dimensions, the ratio μ of a point's two nearest distances has -log(1 - F(μ)) = d log μ."""
    points = points.double().unique(dim=0)  # a duplicate has no ratio
    distances = torch.cat([torch.cdist(chunk, points).topk(3, largest=False).values for chunk in points.split(1000)])
    ratios = distances[:, 2] / distances[:, 1]  # column 0 is the point itself
    x = ratios.log().sort().values[: int(len(points) * (1 - dropped_fraction))]
    y = -torch.log1p(-torch.arange(1, len(x) + 1, device=x.device) / len(points)).double()
    return float(x @ y / (x @ x))


def compute_cross_entropy(predict: common.Predict, labels: Tensor, images: Tensor) -> Tensor:
    return F.cross_entropy(predict(images), labels)


def collect_features(run: trained.TrainedModel, task_count: int) -> dict[str, Tensor]:
    features: dict[str, list[Tensor]] = {"clean": [], "noise": [], "shift": []}
    first_task_by_image: dict[bytes, int] = {}
    for index, (task, _) in enumerate(run.iterate_tasks(task_count, "train")):
        loss = partial(compute_cross_entropy, run.predictor(task.support, task.support_labels), task.query_labels)
        adversarial_queries = common.pgd(loss, task.query, None, run.config.eps_test, 1, 1.0)
        # An image that recurs in a later task would be its own nearest neighbor.
        is_new = [first_task_by_image.setdefault(image.cpu().numpy().tobytes(), index) == index for image in task.query]
        clean = run.model(task.query, features=True)
        features["clean"].append(clean[is_new])
        features["noise"].append(run.model(adversarial_queries - task.query, features=True)[is_new])
        features["shift"].append((run.model(adversarial_queries, features=True) - clean)[is_new])
    return {name: torch.cat(batches) for name, batches in features.items()}


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "intrinsic_dimension", tasks=100).parse_args(argv)
    rows = []
    for run in arguments.load_runs(args, bn="batch"):
        features = collect_features(run, args.tasks)
        row = {"run": run.name, "k_train": run.config.k_train, "images": len(features["clean"])}
        row |= {f"PCA {name}": estimate_pca_dimension(points) for name, points in features.items()}
        row |= {f"TwoNN {name}": estimate_twonn_dimension(points) for name, points in features.items()}
        rows.append(row)
    report.write_study(args.out, "intrinsic_dimension", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
