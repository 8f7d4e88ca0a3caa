"""Plot learning curves (OUT.png), and one test episode of each run with its adversarial queries (OUT-episode-N.png).

Finished runs that differ only in their seed are drawn as their mean, with a band of one standard deviation.

    python -m studies.plot RUN... --out figure.pdf
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import common
from data import InputError
from studies._lib import arguments, report, results, trained

Log = list[dict[str, float]]
CURVES = {"loss": "training loss", "val_clean": "validation, clean (%)", "val_worst": "validation, robust (%)"}


def read_log(directory: Path) -> Log:
    file = directory / "log.jsonl"
    try:  # the last line of a running or killed process may be incomplete
        return [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{file} is corrupt: {error}") from error


def group_logs(directories: dict[str, Path]) -> dict[str, list[Log]]:
    """The logs of each experiment's seeds, by label. An unfinished run, or a single seed, keeps its name."""
    finished = [name for name, directory in directories.items() if (directory / "results-tasks.pt").exists()]
    runs = dict(zip(finished, results.read_runs(directories[name] for name in finished), strict=True))
    names_by_key: dict[str, list[str]] = {}
    for name in directories:
        key = runs[name].compute_experiment_key() if name in runs else name
        seeds = [runs[other].config["seed"] for other in names_by_key.get(key, [])]
        names_by_key.setdefault(name if name in runs and runs[name].config["seed"] in seeds else key, []).append(name)
    first_names = [names[0] for names in names_by_key.values() if names[0] in runs]
    labels = dict(zip(first_names, results.make_labels([runs[name] for name in first_names]), strict=True))
    logs = {}
    for names in names_by_key.values():
        label = names[0] if len(names) == 1 else f"{labels[names[0]]}, {len(names)} seeds"
        logs[label] = [read_log(directories[name]) for name in names]
    return logs


def extract_curve(logs: Sequence[Log], key: str) -> tuple[list[float], np.ndarray]:
    """The steps at which every log has `key`, and the values (seed, step)."""
    curves = [{line["step"]: line[key] for line in log if key in line} for log in logs]
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    if key == "loss" and len(steps) > 1:  # the loss of step 1, at random weights, would compress the y axis
        steps = [step for step in steps if step > 1]
    return steps, np.array([[curve[step] for step in steps] for curve in curves])


def draw_curves(logs_by_label: dict[str, list[Log]]) -> Any:
    height = 3.3 + 0.06 * len(logs_by_label)
    figure, axes = report.import_pyplot().subplots(1, 3, figsize=(11, height), layout="constrained")
    curves = list(CURVES.items())
    lines = [line for logs in logs_by_label.values() for log in logs for line in log]
    if any("val_pgd" in line and "val_worst" not in line for line in lines):  # format 1
        curves[-1] = ("val_pgd", "validation, PGD (%)")
    for axis, (key, title) in zip(axes, curves, strict=True):
        for label, logs in logs_by_label.items():
            steps, values = extract_curve(logs, key)
            mean = values.mean(0)
            style = "-" if key == "loss" and len(steps) > 1 else "o-"  # a single point needs a marker
            (line,) = axis.plot(steps, mean, style, label=report.escape_legend_label(label))
            if len(logs) > 1 and steps:
                sd = values.std(0, ddof=1)
                # A band over a single step has no width, so its outline is drawn instead.
                outline_width = 0 if len(steps) > 1 else 8
                axis.fill_between(steps, mean - sd, mean + sd, color=line.get_color(), alpha=0.25, lw=outline_width)
        axis.set(xlabel="step", ylabel=title)
        axis.locator_params(axis="x", nbins=4)
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return figure


def draw_episode(run: trained.TrainedModel, query_count: int = 2) -> Any:
    """A row per class: a support image, then clean and adversarial queries, each titled with its predicted class."""
    config = run.config
    task, noise = next(run.iterate_tasks(2))
    predict = run.predictor(task.support, task.support_labels)
    queries_per_class = len(task.query) // config.n_way
    query_count = min(query_count, queries_per_class)
    queries = {"clean": task.query, "adversarial": common.attack_queries(predict, task, noise, config)["cw"].images}
    predictions = {name: predict(images).argmax(1).tolist() for name, images in queries.items()}
    column_count = 1 + 2 * query_count
    figure_size = (1.3 * column_count, 1.4 * config.n_way)
    figure, axes = report.import_pyplot().subplots(
        config.n_way, column_count, figsize=figure_size, layout="constrained"
    )
    for label, row in enumerate(axes):
        panels = [(task.support[label * config.k_test[0]], f"support: {label}", "black")]
        for index in range(label * queries_per_class, label * queries_per_class + query_count):
            for name, images in queries.items():
                symbol, color = ("✓", "green") if predictions[name][index] == label else ("✗", "red")
                panels.append((images[index], f"{name}: {predictions[name][index]} {symbol}", color))
        for axis, (image, title, color) in zip(row, panels, strict=True):
            report.show_image(axis, image)
            axis.set_title(title, color=color, fontsize=9)
            axis.axis("off")
    figure.suptitle(f"{run.name} on {run.describe_run()['dataset']}, CW at eps {config.eps_test:g}/255", fontsize=10)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory or a pretrained model")
    parser.add_argument("--out", default="runs/plot", help="NAME.pdf or NAME.svg sets the format (default: runs/plot)")
    args = arguments.add_checkpoint_flags(parser).parse_args(argv)
    stem, suffix = report.split_figure_suffix(args.out)
    checkpoints = {name: common.find_checkpoint(name) for name in args.runs}
    for name, file in checkpoints.items():
        if not (Path(name).expanduser().exists() or file.exists()):
            raise InputError(
                f"{name} is neither a run directory nor one of {', '.join(common.list_pretrained_models())}"
            )
    stem.parent.mkdir(parents=True, exist_ok=True)

    def write_figure(figure: Any, stem: str) -> None:
        report.rotate_outputs(Path(stem), suffix)
        report.save_figure(figure, Path(stem + suffix))
        common.say(f"wrote {stem}{suffix}")

    write_figure(draw_curves(group_logs({name: file.parent for name, file in checkpoints.items()})), str(stem))
    for number, (name, file) in enumerate(checkpoints.items(), 1):
        try:
            (run,) = arguments.load_runs(args, [name], attacks=("cw",))
            write_figure(draw_episode(run), f"{stem}-episode-{number}")
        except InputError as error:  # the curves need neither the dataset nor a finished run
            common.say(f"no episode is drawn for {name}: {error if file.exists() else 'it has no best.pt yet'}")


if __name__ == "__main__":
    with common.one_line_errors():
        main()
