"""Two threat models that the papers' tests omit: an L2 attack on the queries, and an attack on the support set.

"l2" is PGD on the margin. "support" is PGD on the support images, within the run's eps, that maximizes the loss on the
clean queries through the entire inner loop. ADML claims robustness to an adversarial support set.

    python -m studies.threats RUN...
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.func import grad

import common
from common import Predict
from data import InputError, Task
from studies._lib import arguments, report, trained


def attack_l2(radius: float, predict: Predict, task: Task, noise: Tensor, config: common.Config) -> common.Attacked:
    """An image with a zero or NaN input gradient is marked, and counts as misclassified."""
    compute_norm = partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True)
    images = task.query
    steps = 2 * config.attack_steps_test
    has_no_gradient = torch.zeros_like(compute_norm(images), dtype=torch.bool)
    for _ in range(steps):
        gradient = grad(partial(common.attack_loss, "cw", predict, task.query_labels))(images)
        has_no_gradient = has_no_gradient | ~(compute_norm(gradient) > 0)
        direction = (gradient / compute_norm(gradient)).masked_fill(has_no_gradient, 0)
        perturbation = images - task.query + 2.5 * radius / steps * direction
        images = (task.query + perturbation * radius / compute_norm(perturbation).clamp(min=radius)).clamp(0, 1)
    return common.Attacked(images, has_no_gradient.flatten())


def attack_support(run: trained.TrainedModel, _: Predict, task: Task, noise: Tensor, config: common.Config) -> Task:
    def compute_query_loss(support: Tensor) -> Tensor:
        return common.attack_loss("pgd", run.predictor(support, task.support_labels), task.query_labels, task.query)

    attack_settings = (config.eps_test, config.attack_steps_test, max(config.step_size_test))
    adversarial_support = common.ascend(compute_query_loss, task.support, None, *attack_settings)
    if adversarial_support.blind.any():
        raise InputError(f"{run.name} gives a support image a zero or NaN gradient, so the attack would be invalid")
    return task._replace(support=adversarial_support.images)


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = arguments.make_study_parser(__doc__, "threats", tasks=50)
    parser.add_argument("--l2", type=float, default=0.5, help="the L2 radius, for pixels in [0, 1] (default: 0.5)")
    args = parser.parse_args(argv)
    if not 0 < args.l2 <= 1000:
        raise InputError(f"--l2 must be above 0 and at most 1000, not {args.l2}")
    rows = []
    for run in arguments.load_runs(args, attacks=()):
        run.config.first_order = False  # the attacker differentiates through the inner loop, however it was trained
        attacks: dict[str, common.Attack] = {"l2": partial(attack_l2, args.l2), "support": partial(attack_support, run)}
        scores = [
            common.score_task(run.predictor, run.config, attacks, *task) for task in run.iterate_tasks(args.tasks)
        ]
        cells = {name: report.summarize_tasks([task[name] for task in scores]) for name in ("clean", "worst", *attacks)}
        cells["clean - support"] = report.summarize_tasks([task["clean"] - task["support"] for task in scores])
        rows.append(run.describe_run() | {"tasks": args.tasks} | cells)
    report.write_study(args.out, "threats", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
