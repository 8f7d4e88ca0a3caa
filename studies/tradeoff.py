"""Plot clean accuracy against accuracy under PGD, with a point for each experiment and a color for each method.

Runs that differ only in their seed form one point. The figure shows the first test that all runs have, and a tick below
a point marks its robust accuracy. If that test is the ITS-MAML paper's at 1 shot, a dotted line leads to the paper's
value for the same method and training shots.

    python -m studies.tradeoff RUN... --out tradeoff.pdf
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import common
import data
from data import InputError
from studies._lib import arguments, report, results, scripts
from studies._lib.paper_tables import TABLE_BY_DATASET, TABLES
from studies._lib.results import RunResults

MARKERS = "os^Dv<>PX*hp"  # distinguish the experiments of one method


def list_paper_rows(run: RunResults, test: results.Test) -> list[report.Row]:
    """The paper's conv4 rows, if it has this test."""
    dataset, k_shot = test
    if (k_shot, run.config["n_way"], run.config["eps_test"]) != (1, 5, data.info(dataset).eps_test):
        return []
    rows: dict[str, report.Row] = {}
    for cell in TABLES.get(TABLE_BY_DATASET.get(dataset, ""), []):
        if ", conv4" in cell.row and cell.column in ("1-shot clean", "1-shot pgd"):
            row = rows.setdefault(cell.row, {"source": "paper", "model": cell.row.replace(", conv4", "")})
            row[cell.selector["attack"]] = cell.paper
    return list(rows.values())


def get_paper_label(run: RunResults) -> str:
    """The label of the paper's row that corresponds to `run`, or "" if the run has another network or length."""
    if (run.config["backbone"], run.config["optimizer"], run.config["steps"]) != ("conv4", "adam", 30_000):
        return ""
    return f"{run.get_method_name()}, K={run.config['k_train']}"


def draw_figure(rows: list[report.Row], runs: Sequence[RunResults], paper_rows: list[report.Row], title: str) -> Any:
    """`runs` has one run for each of `rows`. The legend is below the axes, so that it covers no point."""
    figure, axis = report.import_pyplot().subplots(figsize=(6, 4 + 0.1 * len(rows)), layout="constrained")
    methods = [run.get_method_name() for run in runs]
    fixed_colors = [scripts.DISPLAY_NAMES[name] for name in (*scripts.METHODS, "ridge")]  # the same in every figure
    palette = list(dict.fromkeys(fixed_colors + methods))
    paper_points = {row["model"]: (row["clean"], row["pgd"]) for row in paper_rows}
    handles = []
    for index, (row, run, method) in enumerate(zip(rows, runs, methods, strict=True)):
        x = row["clean"]["mean"]
        y = row["pgd"]["mean"]
        color = f"C{palette.index(method)}"
        style = {"color": color, "marker": MARKERS[methods[:index].count(method) % len(MARKERS)], "linestyle": ""}
        axis.errorbar(x, y, row["pgd"]["ci95"], row["clean"]["ci95"], color=color, elinewidth=0.8)
        handles += axis.plot(x, y, label=report.escape_legend_label(textwrap.fill(row["model"], 75)), **style)
        if "worst" in row:
            axis.plot(x, row["worst"]["mean"], "_", color=color, markersize=9)
        if paper_point := paper_points.get(get_paper_label(run)):
            axis.plot([paper_point[0], x], [paper_point[1], y], ":", color=color, linewidth=1)
            axis.plot(*paper_point, fillstyle="none", **style)
    if "worst" in rows[0]:
        handles += axis.plot([], "_", color="black", markersize=9, label="worst case of all attacks")
    if paper_points.keys() & set(map(get_paper_label, runs)):
        handles += axis.plot([], "o", color="black", fillstyle="none", label="the ITS-MAML paper")
    axis.set(xlabel="clean accuracy (%)", ylabel="accuracy under PGD (%)", title=title)
    column_count = 2 if max(len(row["model"]) for row in rows) < 40 else 1
    figure.legend(handles=handles, loc="outside lower center", ncols=column_count, fontsize=9, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = common.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a finished run's directory, or a pretrained model")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="a name for each point, in order")
    arguments.add_output_flag(parser, "tradeoff")
    args = parser.parse_args(argv)
    runs = results.read_runs(args.runs)
    test = results.find_common_tests(runs)[0]
    for run in runs:
        if "pgd" not in run.tests[test]:
            raise InputError(f"{run.path} has no test under PGD")
    groups = list(results.group_by_experiment(results.select_comparable_runs(runs, test)).values())
    first_runs = [group[0] for group in groups]
    rows = []
    for label, group in zip(results.make_labels(first_runs, args.names), groups, strict=True):
        accuracies = results.stack_accuracies(group, test)
        row = {"source": "ours", "model": results.add_overlap_note(label, group[0], test), "seeds": len(group)}
        attacks = [attack for attack in ("clean", "worst", "pgd") if attack in accuracies]
        rows.append(row | {attack: results.summarize_seeds(accuracies[attack]) for attack in attacks})
    settings = runs[0].config
    paper_rows = list_paper_rows(runs[0], test)
    title = f"{results.format_test_name(runs, test)}, {settings['n_way']}-way, eps {settings['eps_test']:g}/255"
    report.write_study(args.out, "tradeoff", argv, rows + paper_rows, draw_figure(rows, first_runs, paper_rows, title))
    return rows + paper_rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
