"""Make one of the papers' tables: run the missing jobs, and print each value beside the paper's.

A cell reads "value ± interval (paper, difference)". The command can be stopped at any time, and resumes if repeated.
Each flag that is not listed below goes to the training scripts that use it.

    python -m studies.reproduce its3 --show        # run nothing
    python -m studies.reproduce its3 --commands    # print the commands, for a cluster
    python -m studies.reproduce its3 --cheap       # few steps, for a CPU
"""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import common
from data import InputError
from studies._lib import report, results, scripts, table_formats
from studies._lib.paper_tables import CHEAP_FLAGS, TABLES, Cell, Job

SGD_WARNING = (
    "note: TROBA's commands here have the paper's SGD, with which our short runs stayed at chance. Muon learns: add "
    "--optimizer muon --crop 0.5 --inner_lr 1 (0.1 with four layers), or --cheap"
)


def get_config_type(job: Job) -> type[common.Config] | None:
    """The Config of a job that runs a method script, or None for a study."""
    method = job.command.split()[0].removeprefix("studies.")
    return scripts.import_script(method).Config if method in scripts.METHODS + scripts.STUDY_METHODS else None


def get_job_path(name: str, root: Path) -> Path:
    """The output path of a job. The repository's results/ has its cheap runs in a directory for each dataset."""
    dataset_root = root.parent / name.partition("-")[0] / root.name
    return (dataset_root if root.name == "cheap" and dataset_root.is_dir() else root) / name


def get_output_file(job: Job, root: Path) -> Path:
    """The file with the job's results. That is its training run's, if that run was also tested on the job's dataset."""
    if not get_config_type(job):
        return get_job_path(f"{job.name}.json", root)
    dataset = job.command.partition("--test_dataset ")[2]
    for training_job in job.dependencies:
        file = get_output_file(training_job, root)
        if file.exists() and dataset in results.read_results_file(file)["config"]["test_dataset"]:
            return file
    return get_job_path(job.name, root) / "results.json"


def build_command(job: Job, root: Path, flags: Sequence[str] = (), cheap: bool = False) -> list[str]:
    """The job's module, followed by its arguments. A method script gets those of `flags` that it uses."""
    module, *arguments = (
        re.sub(r"\{results\}/([^/]+)", lambda match: str(get_job_path(match[1], root)), argument)
        for argument in [*job.command.split(), "--out", job.directory]
    )
    config_type = get_config_type(job)
    if config_type is None:
        return [module, *arguments, *(job.cheap_flags.split() if cheap else ())]
    if "--eval" in arguments:  # training settings come from the checkpoint, and the job's own flags take precedence
        names = {*config_type.get_field_names("test"), *config_type.get_field_names("machine")}
        names -= set(common.TRAINING_LOOP_SETTINGS)
        test_flags = [argument for name, flag in scripts.group_flags(flags) if name in names for argument in flag]
        return [module, *test_flags, *arguments]
    cheap_flags = (job.cheap_flags or CHEAP_FLAGS[job.name.partition("-")[0]]).split() if cheap else []
    return [module, *scripts.select_flags(config_type, [*arguments, *cheap_flags, *flags]), "--resume"]


def sort_topologically(jobs: Sequence[Job]) -> list[Job]:
    """Each job once, after its dependencies."""
    return list(dict.fromkeys(item for job in jobs for item in (*sort_topologically(job.dependencies), job)))


def list_deviations(job: Job, root: Path) -> list[str]:
    """The flags in which a finished training job, or one of its dependencies, differs from the table's command."""
    deviations = [flag for dependency in job.dependencies for flag in list_deviations(dependency, root)]
    config_type = get_config_type(job)
    if config_type and "--eval" not in job.command and get_output_file(job, root).exists():
        arguments = build_command(job, root)[1:-1]  # with --resume, the settings would be read from the run itself
        saved = results.read_results_file(get_output_file(job, root))["config"]
        deviations += report.list_differing_flags(saved, common.parse(config_type, arguments))
    return deviations


def format_result(cell: Cell, root: Path) -> str:
    file = get_output_file(cell.job, root)
    if not file.exists():
        return "not run" if cell.paper is None else f"not run ({cell.paper})"
    content = report.read_output(file)
    rows = content.get("results") or content["rows"]
    selector = cell.selector
    if get_config_type(cell.job):  # a cell that names no dataset is of the training dataset
        selector = {"dataset": content["config"]["dataset"]} | selector
    row = next((row for row in rows if selector.items() <= row.items()), None)
    if row is None:
        return "not tested"
    value = {"mean": row["accuracy"], "ci95": row["ci95"]} if cell.field == "accuracy" else row[cell.field]
    mean = value["mean"] if isinstance(value, dict) else value
    text = table_formats.format_cell(value)
    return text if cell.paper is None else f"{text} ({cell.paper}, {mean - cell.paper:+.1f})"


def format_table(name: str, root: Path) -> str:
    rows: dict[str, report.Row] = {}
    columns = dict.fromkeys(cell.column for cell in TABLES[name])  # so that "ran with" is the last column
    deviations = {job: list_deviations(job, root) for job in {cell.job for cell in TABLES[name]}}
    for cell in TABLES[name]:
        row = rows.setdefault(cell.row, {"": cell.row, **columns})
        row[cell.column] = format_result(cell, root)
        if deviations[cell.job]:  # a short run must not be mistaken for the paper's
            row["ran with"] = " ".join(deviations[cell.job])
    return table_formats.format_markdown(list(rows.values()))


def is_troba_with_sgd(command: Sequence[str]) -> bool:
    return command[0] == "troba" and dict(scripts.group_flags(command[1:])).get("optimizer") == ["--optimizer", "sgd"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("table", choices=TABLES, metavar="TABLE", help=f"one of {', '.join(TABLES)}")
    parser.add_argument("--show", action="store_true", help="print the table without running anything")
    parser.add_argument("--commands", action="store_true", help="print the table's commands")
    parser.add_argument("--cheap", action="store_true", help="shorter runs than the paper's, under RESULTS/cheap")
    parser.add_argument("--only", default="", help="run only the rows whose label contains this")
    parser.add_argument("--results", type=Path, default=Path("runs"), help="directory of the runs (default: runs)")
    args, flags = parser.parse_known_args(argv)
    root = args.results.expanduser() / ("cheap" if args.cheap else "")
    jobs = sort_topologically([cell.job for cell in TABLES[args.table] if args.only in cell.row])
    if not jobs:
        raise InputError(f"no row of {args.table} has '{args.only}' in its label")
    commands = {job: build_command(job, root, flags, args.cheap) for job in jobs}  # an invalid flag fails here
    scripts.check_flags_used(flags, [command[1:] for command in commands.values()])
    pending = [job for job in jobs if args.commands or not (args.show or get_output_file(job, root).exists())]
    if any(is_troba_with_sgd(commands[job]) for job in pending):
        common.say(SGD_WARNING)
    if args.commands:
        for command in commands.values():
            common.say(" ".join(["python -m", *map(report.quote_argument, command)]), file=sys.stdout)
        return
    for job in pending:
        if all(get_output_file(dependency, root).exists() for dependency in job.dependencies):
            common.say(shlex.join(["python", "-m", *commands[job]]))
            subprocess.run([sys.executable, "-m", *commands[job]], check=False)  # the other jobs can still run
    table_formats.print_table(format_table(args.table, root))
    if failed := [job.name for job in pending if not get_output_file(job, root).exists()]:
        raise InputError(f"not finished, because of the errors above: {', '.join(failed)}")


if __name__ == "__main__":
    with common.one_line_errors():
        main()
