"""Run the standard AutoAttack on each adapted model, beside this project's attacks on the same model (TROBA, C.5).

AutoAttack drops misclassified images from its batch, so BatchNorm takes its statistics from the support set.

    python -m studies.autoattack RUN... --tasks 20
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import common
from data import InputError, Task
from studies._lib import arguments, report, trained


class PredictorModule(nn.Module):
    def __init__(self, predict: common.Predict) -> None:
        super().__init__()
        self.predict = predict

    def forward(self, images: Tensor) -> Tensor:
        return self.predict(images)


def run_autoattack(predict: common.Predict, images: Tensor, labels: Tensor, eps: float, seed: int = 0) -> Tensor:
    """Return adversarial examples at `eps`, in 1/255. `predict` must classify each image independently."""
    n_way = predict(images[:1]).shape[1]
    if n_way < 4:
        raise InputError(f"AutoAttack's targeted loss needs at least 4 classes, and this model has {n_way}")
    library = report.import_optional("pyautoattack")
    attack = library.AutoAttack(PredictorModule(predict), eps=eps / 255, seed=seed, device=images.device)
    for targeted_attack in (attack.apgd_targeted, attack.fab):
        targeted_attack.n_target_classes = min(n_way - 1, 9)
    with torch.random.fork_rng(devices=[images.device] if images.is_cuda else []):  # it reseeds the global generator
        return attack.run_standard_evaluation(images.contiguous(), labels)[0].detach()


def score_task(run: trained.TrainedModel, task: Task, noise: Tensor, seed: int) -> dict[str, Tensor]:
    scores = common.score_task(run.predictor, run.config, {}, task, noise)
    del scores["no_gradient"]
    predict = run.predictor(task.support, task.support_labels)
    adversarial_queries = run_autoattack(predict, task.query, task.query_labels, run.config.eps_test, seed)
    accuracy = common.compute_correct(predict, task, adversarial_queries).mean()
    return scores | {"autoattack": accuracy, "worst - autoattack": scores["worst"] - accuracy}


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    args = arguments.make_study_parser(__doc__, "autoattack", tasks=20).parse_args(argv)
    report.import_optional("pyautoattack")
    rows = []
    for run in arguments.load_runs(args, bn="support", attacks=("pgd", "cw")):
        scores = [score_task(run, task, noise, i) for i, (task, noise) in enumerate(run.iterate_tasks(args.tasks))]
        cells = {name: report.summarize_tasks([task[name] for task in scores]) for name in scores[0]}
        rows.append(run.describe_run() | {"k_test": run.config.k_test[0], "tasks": args.tasks} | cells)
    report.write_study(args.out, "autoattack", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
