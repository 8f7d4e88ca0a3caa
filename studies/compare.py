"""Make a paper's table from finished runs. Runs that differ only in their seed form one row.

A cell is the mean accuracy in percent with its 95% interval over tasks, then the standard deviation over seeds.
"Δ" is the difference to the baseline. Its interval covers the tasks and the seeds.
Each training setting in which the rows differ is listed below the table.

    python -m studies.compare runs/rmaml-* runs/mine-* --format booktabs --error sd --columns clean worst --bold
"""

from collections.abc import Sequence
from typing import Any

import common
import data
from data import InputError
from studies._lib import results, table_formats
from studies._lib.results import RunResults
from studies._lib.table_formats import Row


def build_rows(
    paths: Sequence[str], baseline: str | None = None, names: Sequence[str] | None = None
) -> tuple[list[Row], list[str]]:
    """The rows of the table, and the notes below it."""
    baseline = baseline or paths[0]
    unique_paths = {data.normalize_path(path): path for path in [*paths, baseline]}
    runs = results.read_runs(unique_paths.values(), include_further_tests=True)
    baseline_key = next(run for run in runs if run.path == baseline).compute_experiment_key()
    tests = results.find_common_tests(runs)
    groups_by_test = {test: results.group_by_experiment(results.select_comparable_runs(runs, test)) for test in tests}
    experiments = {key: group[0] for groups in groups_by_test.values() for key, group in groups.items()}
    labels = dict(zip(experiments, results.make_labels(list(experiments.values()), names), strict=True))
    first_groups = groups_by_test[tests[0]]
    single_seed_groups = [group for key, group in first_groups.items() if key != baseline_key and len(group) == 1]
    if single_seed_groups:
        results.warn_if_single_seed(first_groups.get(baseline_key, []), *single_seed_groups)

    rows = []
    notes = list_setting_differences([(labels[key], run) for key, run in experiments.items()])
    for test, groups in groups_by_test.items():
        all_runs = [run for group in groups.values() for run in group]
        title = results.format_test_name(all_runs, test, tests)
        if any(run.get_row(test).get("classes") == run.config["n_way"] for run in all_runs):
            notes.append(f"{title}: every task has the same classes, so the intervals say nothing about other classes.")
        for key, group in groups.items():
            accuracies = results.stack_accuracies(group, test)
            label = type(labels[key])(results.add_overlap_note(labels[key], group[0], test))  # it may be Verbatim
            row = {"run": label, "test": title, "seeds": len(group), "tasks": accuracies["clean"].shape[1]}
            row |= {attack: results.summarize_seeds(values) for attack, values in accuracies.items()}
            if key != baseline_key and baseline_key in groups:
                for attack in list(accuracies)[:2]:
                    row[f"Δ {attack}"] = results.compute_difference(groups[baseline_key], group, test, attack)
            rows.append(row)
    return rows, notes


def describe_training(run: RunResults) -> dict[str, Any]:
    """All that is recorded about how a run was trained and how it adapts. An external model has nothing."""
    identity: Any = run.results.get("identity")
    if not identity:
        return {}
    settings = run.get_experiment_settings()
    description = {f"--{name}": value for name, value in settings.items() if not name.startswith("val_")}
    description["--n_way"] = identity["settings"].get("n_way", run.config["n_way"])  # a test may have had another
    description["completed steps"] = "all" if identity["steps"] in (0, run.config["steps"]) else identity["steps"]
    if run.config["backbone"] not in common.BUILTIN_BACKBONES and identity["network"]:
        description["custom network"] = identity["network"][:6]
    return description


def list_setting_differences(labeled_runs: Sequence[tuple[str, RunResults]]) -> list[str]:
    """A line for each setting in which rows differ, because it may explain a gain that seems to be the method's."""
    labels_by_setting: dict[str, dict[str, list[str]]] = {}
    for label, run in labeled_runs:
        for setting, value in describe_training(run).items():
            text = f"{value:g}" if isinstance(value, float) else str(value) or "none"
            labels_by_setting.setdefault(setting, {}).setdefault(text, []).append(label)
    lines = []
    for setting, labels_by_value in labels_by_setting.items():
        if len(labels_by_value) > 1:
            values = "; ".join(f"{value} for {', '.join(labels)}" for value, labels in labels_by_value.items())
            lines.append(f"The rows differ in {setting}: {values}.")
    return lines


def list_accuracy_columns(row: Row) -> list[str]:
    return [column for column, cell in row.items() if isinstance(cell, dict) and not column.startswith("Δ")]


def mark_best_cells(rows: Sequence[Row]) -> None:
    """Mark the highest accuracy of each test and column, and any that is equal to it after rounding."""
    for row in rows:
        for column in list_accuracy_columns(row):
            maximum = max(other[column]["mean"] for other in rows if other["test"] == row["test"])
            row[column]["best"] = round(row[column]["mean"], 1) == round(maximum, 1)


def select_columns(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """Keep only the columns `names`, after the run's label, and after its test if there are several."""
    columns = {column.replace("Δ ", "delta_"): column for row in rows for column in row}
    if unknown := [name for name in names if name not in columns]:
        raise InputError(f"there is no column '{unknown[0]}': choose from {', '.join(columns)}")
    leading = ["run", "test"] if len({row["test"] for row in rows}) > 1 else ["run"]
    return [{column: row.get(column) for column in [*leading, *(columns[name] for name in names)]} for row in rows]


def main(argv: Sequence[str] | None = None) -> list[Row]:
    """Print the table for the arguments `argv`, and return its rows. A cell is a dict of "mean", "ci95" and "sd"."""
    parser = common.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, a results file or a pretrained model")
    parser.add_argument("--format", choices=table_formats.FORMATTERS, default="markdown", help="default: markdown")
    parser.add_argument("--error", choices=("ci95", "sd"), default="ci95", help="sd prints only mean ± sd over seeds")
    parser.add_argument("--baseline", metavar="RUN", help="any run of the baseline's row (default: the first)")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="a name for each row, in order")
    parser.add_argument("--latex_names", action="store_true", help="--names are LaTeX, and are not escaped")
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="keep these, such as: clean worst delta_worst")
    parser.add_argument("--bold", action="store_true", help="set each column's best accuracy in bold")
    args = parser.parse_args(argv)
    if args.latex_names and not (args.names and args.format in table_formats.LATEX_FORMATS):
        raise InputError("--latex_names needs --names and --format latex or booktabs")
    if args.bold and args.format == "csv":
        raise InputError("CSV has no bold: remove --bold")
    names = list(map(table_formats.Verbatim, args.names)) if args.latex_names else args.names
    rows, notes = build_rows(args.runs, args.baseline, names)
    if args.error == "sd":
        notes.append("Accuracies are mean ± sd over seeds, with no sd for one seed. A difference has its 95% interval.")
        for row in rows:
            for column in list_accuracy_columns(row):
                del row[column]["ci95"]
    if args.bold:
        mark_best_cells(rows)
    if args.columns:
        rows = select_columns(rows, args.columns)
    table_formats.print_table(table_formats.FORMATTERS[args.format](rows))
    table_formats.print_notes(notes, args.format)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
