"""Regenerate the tables of README.md, docs/ and results/README.md from results/, and docs/api.md from the docstrings.

A generated block is between a directive such as `<!-- study cka -->` and `<!-- end -->`. A run is given by its path in
results/, and `PATH=NAME` names its row. A test checks that every block is current.

    python -m docs.refresh
"""

import inspect
import pkgutil
import re
import shlex
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import common
import data
from studies import compare
from studies._lib import report, results, scripts
from studies._lib.paper_tables import TABLE_BY_DATASET, TABLES
from studies._lib.results import RunResults, Test
from studies._lib.table_formats import Row, format_cell, format_markdown

PROJECT_ROOT = Path(__file__).parent.parent
RESULTS = PROJECT_ROOT / "results"
ARXIV_IDS = {
    "maml": "1703.03400",
    "adml": "1806.03316",
    "aq": "1910.00982",
    "rmaml": "2102.10454",
    "its_maml": "2211.15180",
    "troba": "2210.10485",
}


def read_named_run(argument: str) -> tuple[str, RunResults]:
    """Read `PATH` or `PATH=NAME`. The default name is the method's, with its training shots."""
    path, _, name = argument.partition("=")
    run = results.read_run(RESULTS / path)
    method = run.results["method"]
    default_name = scripts.DISPLAY_NAMES[method]
    if run.config["k_train"] > 1 and method not in ("troba", "ridge"):
        default_name += f", {run.config['k_train']} shots"
    return name or default_name, run


def find_paper_value(run: RunResults, test: Test, attack: str) -> float | None:
    """The ITS-MAML paper's value for this method, shot count and test. For ridge, the best of any method."""
    dataset, k_shot = test
    method = run.results["method"]
    row = f"{scripts.DISPLAY_NAMES[method]}, conv4, K={run.config['k_train']}"
    cells = [
        cell for cell in TABLES.get(TABLE_BY_DATASET.get(dataset, ""), []) if cell.column == f"{k_shot}-shot {attack}"
    ]
    return max((cell.paper for cell in cells if cell.paper and (cell.row == row or method == "ridge")), default=None)


def expand_paths(pattern: str) -> list[str]:
    """The run directories that match the glob `pattern`, such as the seeds of one experiment."""
    paths = sorted(map(str, RESULTS.glob(pattern)))
    if not paths:
        raise data.InputError(f"no run in {RESULTS} matches {pattern}")
    return paths


def pair_seeds(baseline_pattern: str, pattern: str) -> list[list[RunResults]]:
    """The two runs of each seed that both globs match. The runs of one glob must differ only in their seed."""
    groups = []
    for paths in map(expand_paths, (baseline_pattern, pattern)):
        (runs,) = results.group_by_experiment(results.read_runs(paths)).values()
        groups.append({run.config["seed"]: run for run in runs})
    pairs = [[group[seed] for group in groups] for seed in sorted(groups[0].keys() & groups[1].keys())]
    return [results.select_comparable_runs(pair, results.find_common_tests(pair)[0]) for pair in pairs]


def get_training_results_file(checkpoint: str) -> Path:
    """The results file of the run that an --eval tested. A checkpoint that is not in results/ has a path in runs/."""
    return RESULTS.joinpath(*Path(checkpoint).parts[1:]).with_name("results.json")


# ---------------------------------------------------------------------------------------------- tables


def format_runs(*arguments: str) -> str:
    """Test results, with the paper's in parentheses where the protocol is the paper's. `-1` omits 1-shot tests."""
    rows = []
    for name, run in (read_named_run(argument) for argument in arguments if not argument.startswith("-")):
        for test, accuracies in run.tests.items():
            if f"-{test[1]}" in arguments:
                continue
            row: Row = {"method": name, "test shots": test[1]}
            for attack, values in accuracies.items():
                row[attack] = format_cell(report.summarize_tasks(values))
                paper_value = find_paper_value(run, test, attack)
                if paper_value is not None and run.config["bn"] == "batch":
                    row[attack] += f" ({paper_value})"
            rows.append(row)
    return format_markdown(sorted(rows, key=lambda row: row["test shots"]))


def format_training_cost(run: RunResults) -> str:
    checkpoint = run.config["eval"]
    training = results.read_results_file(get_training_results_file(checkpoint)) if checkpoint else run.results
    environment = training["environment"]
    if environment["device"] != "cpu":
        return f"GPU, {training['train_seconds'] / 60:.1f} min"
    return f"{training['train_seconds'] * environment['threads'] * environment['processes'] / 3600:.1f}"


def format_costs(shots: str, *arguments: str) -> str:
    """The tests at `shots`, such as "1,5", with each run's training cost."""
    rows = []
    for k_shot in map(int, shots.split(",")):
        for name, run in map(read_named_run, arguments):
            if accuracies := run.tests.get((run.config["dataset"], k_shot)):
                row: Row = {"method": name, "steps": f"{run.config['steps']:,}", "test shots": k_shot}
                row["tasks"] = f"{run.config['test_tasks']:,}"
                row |= {attack: report.summarize_tasks(accuracies[attack]) for attack in ("clean", "worst", "pgd")}
                rows.append(row | {"core-hours": format_training_cost(run)})
    return format_markdown(rows)


def format_headline(*paths: str) -> str:
    """The README's table. It has links, which `format_markdown` would escape."""
    lines = ["| method | script | clean | worst | PGD | paper: clean / PGD |", "|" + " --- |" * 6]

    def add_line(method: str, *cells: str) -> None:
        title = f"[{scripts.DISPLAY_NAMES[method]}](https://arxiv.org/abs/{ARXIV_IDS[method]})"
        lines.append(f"| {' | '.join([title, f'[{method}.py]({method}.py)', *cells])} |")

    test = ("cifarfs", 1)
    for run in results.select_comparable_runs(results.read_runs(RESULTS / path for path in paths), test):
        cells = [format_cell(report.summarize_tasks(run.tests[test][attack])) for attack in ("clean", "worst", "pgd")]
        paper_values = [str(find_paper_value(run, test, attack)) for attack in ("clean", "pgd")]
        add_line(run.results["method"], *cells, " / ".join(paper_values))
    add_line("troba", "[5-shot tests only](docs/troba.md#results)", "", "", "")
    return "\n".join(lines)


def format_models(*_: str) -> str:
    """The pretrained models, each with its first test."""
    rows = []
    for name, directory in common.list_pretrained_models().items():
        run = results.read_run(directory)
        (dataset, k_shot), accuracies = next(iter(run.tests.items()))
        row = {"name": name, "dataset": dataset, "px": run.config["image_size"], "eps": run.config["eps_test"]}
        row["test shots"] = k_shot
        rows.append(row | {attack: report.summarize_tasks(accuracies[attack]) for attack in ("clean", "worst")})
    return format_markdown(rows)


def format_differences(*arguments: str) -> str:
    """Pairs of runs, each as `BASELINE RUN=NAME`: the second minus the first. Pairs with one name form one row."""
    rows: dict[str, Row] = {}
    for baseline, argument in zip(arguments[::2], arguments[1::2], strict=True):
        path, _, name = argument.partition("=")
        for comparison in compare.build_rows([str(RESULTS / baseline), str(RESULTS / path)])[0]:
            if "Δ clean" in comparison:
                row = rows.setdefault(name, {"change": name, "tasks": comparison["tasks"]})
                shots = comparison["test"].split(", ")[1]
                row |= {f"{shots} {key[2:]}": cell for key, cell in comparison.items() if key.startswith("Δ")}
    return format_markdown(list(rows.values()))


def format_means(*arguments: str) -> str:
    """Experiments, each as `GLOB=NAME`: the mean over its seeds."""
    patterns, names = zip(*(argument.split("=") for argument in arguments), strict=True)
    rows = compare.build_rows([path for pattern in patterns for path in expand_paths(pattern)], names=names)[0]
    return format_markdown(compare.select_columns(rows, ["seeds", "clean", "worst", "pgd"]))


def format_gains(*arguments: str) -> str:
    """Pairs of globs, each as `BASELINE RUN=NAME`: the second minus the first, for each seed of both and on average."""
    rows = []
    for baseline_pattern, argument in zip(arguments[::2], arguments[1::2], strict=True):
        pattern, _, name = argument.partition("=")
        pairs = pair_seeds(baseline_pattern, pattern)
        baselines, candidates = zip(*pairs, strict=True)
        (test,) = baselines[0].tests
        row: Row = {"change": name}
        for attack in ("clean", "worst"):
            gains = [results.compute_difference([first], [second], test, attack) for first, second in pairs]
            row[f"{attack}, by seed"] = ", ".join(map(format_cell, gains))
            row[f"{attack}, mean"] = results.compute_difference(baselines, candidates, test, attack)
        rows.append(row)
    return format_markdown(rows)


def format_seeds(*arguments: str) -> str:
    """Groups of runs, each as `RUN,RUN,...=NAME`: the mean, and each seed's gain over the previous group."""
    groups = {name: paths.split(",") for paths, _, name in (argument.partition("=") for argument in arguments)}
    runs = results.read_runs(RESULTS / path for paths in groups.values() for path in paths)
    test = results.find_common_tests(runs)[0]
    comparable = iter(results.select_comparable_runs(runs, test))
    rows = []
    previous: dict = {}
    for name, paths in groups.items():
        accuracies = results.stack_accuracies([next(comparable) for _ in paths], test)  # each (seed, task)
        row: Row = {"run": name}
        row |= {attack: results.summarize_seeds(accuracies[attack]) for attack in ("clean", "worst")}
        for attack in ("clean", "worst") if previous else ():
            gains = 100 * (accuracies[attack] - previous[attack]).mean(1)
            row[f"Δ {attack}, by seed"] = ", ".join(f"{round(gain, 1) + 0:+.1f}" for gain in gains.tolist())
        rows.append(row)
        previous = accuracies
    return format_markdown(rows)


def format_domains(*arguments: str) -> str:
    """Runs with a column for each domain. A directory RUN-on-DOMAIN adds a test to RUN, and `+ATTACK` adds rows."""
    extra_attacks = [argument[1:] for argument in arguments if argument.startswith("+")]
    rows: dict[str, list[Row]] = {attack: [] for attack in ("worst", *extra_attacks, "clean")}
    for name, run in (read_named_run(argument) for argument in arguments if not argument.startswith("+")):
        directory = Path(run.path)
        runs = [run, *results.read_runs(directory.parent.glob(f"{directory.name}-on-*"))]
        tests = {domain: accuracies for each in runs for (domain, _), accuracies in each.tests.items()}
        for attack in rows:
            cells = {name: report.summarize_tasks(tests[name][attack]) for name in data.DATASETS if name in tests}
            rows[attack].append({"accuracy": attack, "method": name, **cells})
    return format_markdown([row for group in rows.values() for row in group])


def format_study(*arguments: str) -> str:
    """The rows of studies' JSON files. `-NAME` omits a column, and `FILE=NAME` names the run in a file."""

    def get_display_name(name: str) -> str:  # a study names a run by its directory, in a cell or in the header
        checkpoints = sorted(RESULTS.glob(f"**/{name}/best.pt")) if re.fullmatch(r"[\w-]+", name) else []
        return read_named_run(str(checkpoints[0].parent))[0] if checkpoints else scripts.DISPLAY_NAMES.get(name, name)

    rows = []
    for path, _, name in (argument.partition("=") for argument in arguments if not argument.startswith("-")):
        for saved_row in report.read_output(RESULTS / f"{path}.json")["rows"]:
            row = {}
            for column, value in (saved_row | {"run": name} if name else saved_row).items():
                if f"-{column}" not in arguments:
                    row[get_display_name(column)] = get_display_name(value) if column in ("run", "method") else value
            rows.append(row)
    return format_markdown(rows)


# ---------------------------------------------------------------------------------------------- commands


@cache
def parse_flags(config_type: type[common.Config], flags: str) -> common.Config:
    return common.parse(config_type, scripts.select_flags(config_type, shlex.split(flags)))


def reconstruct_flags(file: Path) -> list[str]:
    """The flags that give a results file's settings with no checkpoint. Those of an --eval follow its run's."""
    content = results.read_results_file(file)
    saved = content["config"]
    config_type = scripts.import_script(content["method"]).Config
    flags = reconstruct_flags(get_training_results_file(saved["eval"])) if saved["eval"] else []
    flags = flags or [f"--dataset {saved['dataset']}"]
    for _ in saved:  # one at a time, because a flag can change later defaults, as --optimizer changes --clip
        missing = report.list_differing_flags(saved, parse_flags(config_type, " ".join(flags)))
        if not missing:
            break
        flags.append(min(missing, key=lambda flag: not flag.startswith("--optimizer")))
    return flags


def reconstruct_command(file: Path) -> str:
    """The command that produces a results file."""
    content = results.read_results_file(file)
    method = content["method"]
    checkpoint = content["config"]["eval"]
    process_count = content["environment"]["processes"]
    launcher = "python" if process_count == 1 else f"torchrun --nproc_per_node={process_count}"
    script = f"{method}.py" if method in scripts.METHODS else f"-m studies.{method}"
    flags = reconstruct_flags(file)
    if checkpoint:
        flags[: len(reconstruct_flags(get_training_results_file(checkpoint)))] = [f"--eval {checkpoint}"]
    if process_count > 1:  # with one GPU, the second process would have none
        flags.append("--device cpu")
    return " ".join([launcher, script, *flags, f"--out runs/{file.parent.relative_to(RESULTS).as_posix()}"])


def format_commands(*patterns: str) -> str:
    """The commands of the results files that match the glob `patterns`."""
    files = [file for pattern in patterns for file in sorted(RESULTS.glob(pattern))]
    lines = [common.read_file(file).get("command") or reconstruct_command(file) for file in files]
    return "\n".join(["```sh", *dict.fromkeys(lines), "```"])


# ---------------------------------------------------------------------------------------------- API reference


def format_signature(value: Any) -> str:
    """The parameters with their defaults. The docstrings give the types and shapes."""
    if inspect.isclass(value) and (issubclass(value, dict | Exception | common.Config)):
        return ""
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def format_api(*arguments: str) -> str:
    """A section for each dotted name, or for `DOTTED_NAME=TITLE`, with its signature and its docstring."""
    sections = []
    for name, _, title in (argument.partition("=") for argument in arguments):
        value = pkgutil.resolve_name(name)
        signature = "" if title.endswith(")") or (title and inspect.isclass(value)) else format_signature(value)
        sections.append(f"### `{title or name}{signature}`\n\n{inspect.cleandoc(value.__doc__)}\n")
    return "\n" + "\n".join(sections)


DIRECTIVES: dict[str, Callable[..., str]] = {
    "runs": format_runs,
    "costs": format_costs,
    "headline": format_headline,
    "models": format_models,
    "differences": format_differences,
    "seeds": format_seeds,
    "means": format_means,
    "gains": format_gains,
    "domains": format_domains,
    "study": format_study,
    "commands": format_commands,
    "api": format_api,
}


def render_page(page: Path) -> str:
    def render_block(match: re.Match[str]) -> str:
        return f"{match[1]}\n{DIRECTIVES[match[2]](*shlex.split(match[3]))}\n<!-- end -->"

    text = page.read_text(encoding="utf-8")
    return re.sub(r"(<!-- (\w+) ([^\n]+) -->)\n.*?<!-- end -->", render_block, text, flags=re.S)


def list_pages() -> list[Path]:
    docs = sorted((PROJECT_ROOT / "docs").glob("*.md"))
    return [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", RESULTS / "README.md", *docs]


if __name__ == "__main__":
    with common.one_line_errors():
        common.Parser(__doc__).parse_args()
        for page in list_pages():
            page.write_text(render_page(page), encoding="utf-8")
