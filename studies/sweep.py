"""Train methods over the values of one setting, and plot accuracy against it (ITS-MAML, Figures 1, 3, 4 and 5).

Each other flag goes to the methods that use it. Finished runs are reused and unfinished ones are resumed, so the
command can be repeated. A run that was made with other flags, another script or other images is rejected.

    python -m studies.sweep k_train 1 2 3 4 5 6 7 --methods maml rmaml
    python -m studies.sweep w_adv 0.1 0.2 0.5 1 2 5 --methods rmaml its_maml
    python -m studies.sweep inner_steps 1 2 3 4 5 --methods adml aq rmaml its_maml
"""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import common
from data import InputError
from studies._lib import report, results, scripts


class SweepJob(NamedTuple):
    module: ModuleType
    method: str
    value: str
    arguments: list[str]
    config: common.Config


def make_job(method: str, setting: str, value: str, flags: list[str], out: str) -> SweepJob:
    module = scripts.import_script(method)
    name = Path(method).stem
    swept_flags = [f"--{setting}", value, "--out", str(Path(out, f"{name}-{setting}{value}"))]
    arguments = scripts.select_flags(module.Config, flags + swept_flags)
    if f"--{setting}" not in arguments:
        raise InputError(f"--{setting} is not a setting of {name}, or has no effect on it")
    return SweepJob(module, name, value, arguments, common.parse(module.Config, arguments))


def load_finished_results(module: ModuleType, config: common.Config) -> common.Results | None:
    """The results in `config.out`, if that run is finished. Raise InputError if it is another experiment."""
    last_file = Path(config.out, "last.pt")
    results_file = Path(config.out, "results.json")
    finished = results.read_results_file(results_file) if results_file.exists() else None
    saved = common.load_checkpoint(last_file) if last_file.exists() else finished
    if saved is None:
        return None
    settings = dict(saved["config"])
    settings["backbone"] = settings.get("backbone_flag", settings["backbone"])
    if config.schedule == "constant" and settings["steps"] < config.steps:  # resuming it gives the longer run
        settings["steps"] = config.steps
    differences = report.list_differing_flags(settings, config)
    if last_file.exists() and not differences:
        config.resume = True  # only now, because omitted flags would otherwise have come from the checkpoint
        run = scripts.extract_run(module, config)  # this checks the train and val splits
        if len(set(run.identity["sources"]) - {""}) > 1:
            differences.append("another version of the script")
        fingerprints = {name: split.compute_fingerprint() for name, split in run.test_splits.items()}
        if finished and finished.get("test_data", fingerprints) != fingerprints:
            differences.append("other test images")
    if differences:
        raise InputError(f"{config.out} holds a run that was made with {' and '.join(differences)}: change --out")
    return finished if finished and finished["config"]["steps"] == config.steps else None


def draw_figure(rows: list[report.Row], setting: str) -> Any:
    figure, axes = report.import_pyplot().subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    axis_labels = {"clean": "clean accuracy (%)", "worst": "robust accuracy (%)"}
    for method, k_shot in dict.fromkeys((row["method"], row["k_test"]) for row in rows):
        curve = [row for row in rows if (row["method"], row["k_test"]) == (method, k_shot)]
        values = [row[setting] for row in curve]
        means = {name: [row[name]["mean"] for row in curve] for name in axis_labels}
        for axis, name in zip(axes[:2], axis_labels, strict=True):
            axis.errorbar(values, means[name], [row[name]["ci95"] for row in curve], marker="o", capsize=3)
            axis.set(xlabel=setting, ylabel=axis_labels[name])
        label = report.escape_legend_label(f"{scripts.DISPLAY_NAMES.get(method, method)}, {k_shot}-shot test")
        axes[2].plot(*means.values(), marker="o", label=label)
        for value, *point in zip(values, *means.values(), strict=True):
            axes[2].annotate(value, point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes[2].set(xlabel=axis_labels["clean"], ylabel=axis_labels["worst"])
    axes[2].margins(0.12)  # for the annotations
    axes[2].locator_params(axis="x", nbins=5)
    axes[2].legend(fontsize=8)
    return figure


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = common.Parser(__doc__)
    parser.add_argument("setting", help="a flag of the methods, without its dashes")
    parser.add_argument("values", nargs="+")
    parser.add_argument("--methods", nargs="+", default=["rmaml"], help="methods or script paths (default: rmaml)")
    parser.add_argument("--out", help="directory of the runs; also writes OUT.json and OUT.png")
    args, flags = parser.parse_known_args(argv)
    out = args.out or f"runs/sweep-{args.setting}"
    report.import_pyplot()  # a missing package or an invalid flag must fail now, not after hours of training
    jobs = [make_job(method, args.setting, value, flags, out) for method in args.methods for value in args.values]
    scripts.check_flags_used(flags, [job.arguments for job in jobs])
    if not all(job.config.attacks for job in jobs):
        raise InputError("a sweep plots robust accuracy, so --attacks needs a value")
    finished_results = [load_finished_results(job.module, job.config) for job in jobs]
    rows: dict[tuple[str, str, int], report.Row] = {}
    for job, finished in zip(jobs, finished_results, strict=True):
        common.seed_global_generators(job.config.seed)  # for a script that builds its encoder without seeding
        for result in (finished or job.module.main(job.config))["results"]:
            if result["dataset"] == job.config.test_dataset[0]:
                labels = {"method": job.method, args.setting: job.value, "k_test": result["k_test"]}
                row = rows.setdefault((job.method, job.value, result["k_test"]), labels)
                row[result["attack"]] = {"mean": result["accuracy"], "ci95": result["ci95"]}
    report.write_study(out, "sweep", argv, list(rows.values()), draw_figure(list(rows.values()), args.setting))
    return list(rows.values())


if __name__ == "__main__":
    with common.one_line_errors():
        main()
