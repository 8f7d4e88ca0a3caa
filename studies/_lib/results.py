"""The results of finished runs: reading them, selecting those that are comparable, and their differences."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
import data
from data import InputError
from studies._lib import report, scripts

Test = tuple[str, int]  # dataset and shots
# These determine a test's tasks and attacks. Training and adaptation are the method, so they may differ.
PROTOCOL_SETTINGS = ("n_way", "image_size", "bn", "eps_test", "attack_steps_test", "step_size_test")
# These do not distinguish experiments. `select_comparable_runs` checks those that belong to the test.
IGNORED_SETTINGS = {
    *common.RUNTIME_FIELDS,
    *PROTOCOL_SETTINGS,
    *("seed", "attacks", "test_dataset", "test_tasks", "k_test", "n_query_test", "backbone_flag"),
}


@dataclass
class RunResults:
    path: str
    results: common.Results
    tests: dict[Test, dict[str, Tensor]]  # each attack's accuracies, (task,)
    protocols: dict[Test, dict[str, Any]]
    parent_path: str = ""  # for a further test that the user did not name: the run directory that holds it

    @property
    def config(self) -> dict[str, Any]:
        return self.results["config"]

    def get_experiment_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name not in IGNORED_SETTINGS}

    def compute_experiment_key(self) -> str:
        """Equal for runs that differ only in their seed. Formats 1 and 2 have names instead of an identity."""
        identity: Any = self.results.get("identity", {})
        settings = self.get_experiment_settings()
        if identity.get("train"):  # the fingerprints replace the paths, which may differ between machines
            settings |= {"dataset": None, "init": None}
        if self.results["format"] <= 3:  # a test did not record whether its run had --bf16
            settings["bf16"] = False
        names = [self.results.get(key) for key in ("method", "layers")]
        identity_items = sorted((key, value) for key, value in identity.items() if key != "settings")
        return data.compute_short_hash([names, self.get_script_stem(), sorted(settings.items()), identity_items])

    def get_script_stem(self) -> str:
        return Path(self.results.get("script", self.results["method"])).stem

    def get_method_name(self) -> str:
        """A copied script may keep the original's `method`, so it is named after its file."""
        stem = self.get_script_stem()
        return scripts.DISPLAY_NAMES.get(stem, stem) if stem == self.results["method"] else stem

    def get_row(self, test: Test) -> common.ResultRow:
        """The first row of results.json for `test`, which has the caveats of all its rows."""
        rows = self.results.get("results", ())
        return next((row for row in rows if (row["dataset"], row["k_test"]) == test), common.ResultRow())


# ---------------------------------------------------------------------------------------------- reading


def describe_protocol(results: common.Results, test: Test) -> dict[str, Any]:
    dataset, k_shot = test
    settings = results["config"]
    training_dataset = data.info(settings["dataset"])
    protocol = {f"--{name}": settings[name] for name in PROTOCOL_SETTINGS}
    protocol["--n_query"] = settings["n_query_test"] or training_dataset.query_counts[k_shot >= 5]
    protocol["color channels"] = training_dataset.channels
    protocol["test images"] = results.get("test_data", {}).get(dataset)
    return protocol


def read_results_file(file: Path) -> common.Results:
    content = common.read_file(file)
    if not isinstance(content, dict) or not {"format", "method", "config"} <= content.keys():
        raise InputError(f"{file} does not hold a test's results")
    return common.migrate_format(content, file)


def read_run(path: str | Path) -> RunResults:
    """Read a run directory, a pretrained model's name, or one results file such as eval-1.json."""
    file = Path(path).expanduser()
    if file.suffix != ".json":
        file = (file if file.exists() else common.list_pretrained_models().get(str(path), file)) / "results.json"
    per_task_file = file.with_name(f"{file.stem}-tasks.pt")
    if not (file.is_file() and per_task_file.is_file()):
        raise InputError(f"{path} needs a finished run's {file.name} and {per_task_file.name}")
    results = read_results_file(file)
    tests: dict[Test, dict[str, Tensor]] = {}
    for key, accuracies in common.read_file(per_task_file).items():
        dataset, k_shot, attack = key.rsplit("/", 2)  # a dataset may be a path
        if results["format"] == 1 and dataset not in data.DATASETS:
            dataset = data.normalize_path(dataset)
        tests.setdefault((dataset, int(k_shot)), {})[attack] = accuracies
    for test, by_attack in tests.items():
        attacks = sorted(by_attack, key=lambda attack: (attack != "clean", attack != "worst"))
        if attacks == ["clean", "worst"]:  # format 1 wrote "worst" even with no attack
            attacks = ["clean"]
        tests[test] = {attack: by_attack[attack] for attack in attacks}
    return RunResults(str(path), results, tests, {test: describe_protocol(results, test) for test in tests})


def read_runs(paths: Iterable[str | Path], include_further_tests: bool = False) -> list[RunResults]:
    """Read each of `paths`, and with `include_further_tests` also the eval-N.json files in its directory."""
    runs = []
    for path in paths:
        runs.append(read_run(path))
        files = Path(path).expanduser().glob("eval-*.json") if include_further_tests else ()
        for file in sorted(files, key=lambda file: (len(file.name), file.name)):
            try:
                runs.append(replace(read_run(file), parent_path=str(path)))
            except InputError as error:  # a resume rotates a corrupt results.json to such a name
                common.say(f"omitted: {error}")
    convert_source_hashes(runs)
    keys = {run.path: run.compute_experiment_key() for run in runs}
    current_runs = []
    for run in runs:
        if run.parent_path and not run.config["eval"] and keys[run.path] != keys[run.parent_path]:
            common.say(f"{run.path} is omitted, because the run was trained further: name the file to use it")
        else:
            current_runs.append(run)
    return current_runs


def convert_source_hashes(runs: Sequence[RunResults]) -> None:
    """Replace the text hashes of formats 3 and 4 by code hashes, where a newer run has recorded the same text."""
    code_hashes: dict[str, set[str]] = {}
    for run in runs:
        for text_hash, code_hash in run.results.get("source_hashes", {}).items():
            code_hashes.setdefault(text_hash, set()).add(code_hash)
    unambiguous = {text_hash: min(hashes) for text_hash, hashes in code_hashes.items() if len(hashes) == 1}
    for run in runs:
        sources = run.results["identity"].get("sources", []) if "identity" in run.results else []
        sources[:] = [unambiguous.get(source, source) for source in sources]


# ---------------------------------------------------------------------------------------------- comparability


def describe_protocol_mismatch(run: RunResults, others: Sequence[RunResults], test: Test) -> str:
    """Why `run` is not comparable with `others` on `test`, or ""."""
    for other in others:
        for name, value in run.protocols[test].items():
            other_value = other.protocols[test][name]
            if None not in (value, other_value) and value != other_value:
                return f"{run.path} and {other.path} were tested with different {name} ({value} and {other_value})"
    return ""


def is_redundant(further_test: RunResults, others: Sequence[RunResults], test: Test) -> bool:
    """Whether a further test repeats one of `others`, or would remove attacks or tasks from its parent's row."""
    accuracies = further_test.tests[test]
    for other in others:
        has_same_seed = other.config["seed"] == further_test.config["seed"]
        if has_same_seed and other.compute_experiment_key() == further_test.compute_experiment_key():
            return True
        has_fewer_tasks = len(accuracies["clean"]) < len(other.tests[test]["clean"])
        if other.path == further_test.parent_path and (list(accuracies) != list(other.tests[test]) or has_fewer_tasks):
            return True
    return False


def select_comparable_runs(runs: Sequence[RunResults], test: Test) -> list[RunResults]:
    """The runs that have `test`, restricted to the attacks and tasks that all of them have.

    A run with another protocol raises InputError if the user named it, and is omitted otherwise.
    """
    selected: list[RunResults] = []
    for run in sorted((run for run in runs if test in run.tests), key=lambda run: bool(run.parent_path)):
        mismatch = describe_protocol_mismatch(run, selected, test)
        if mismatch and not run.parent_path:
            raise InputError(f"{mismatch}, so they are not comparable: test one again with --eval")
        if mismatch or (run.parent_path and is_redundant(run, selected, test)):
            common.say(
                f"{run.path} is omitted from the {test[1]}-shot rows, which it does not match: name it to use it"
            )
        else:
            selected.append(run)
    accuracies = [run.tests[test] for run in selected]
    attacks = [attack for attack in accuracies[0] if all(attack in by_attack for by_attack in accuracies)]
    if any(len(by_attack) != len(attacks) for by_attack in accuracies):
        common.say(
            "the runs were evaluated under different attacks, so only the common ones are shown, without `worst`"
        )
        attacks = [attack for attack in attacks if attack != "worst"]
    task_counts = {len(by_attack["clean"]) for by_attack in accuracies}
    task_count = min(task_counts)
    if len(task_counts) > 1:  # a task depends only on its index
        common.say(f"the runs have different --test_tasks, so each is restricted to the same first {task_count}")
    return [replace(run, tests={test: {a: run.tests[test][a][:task_count] for a in attacks}}) for run in selected]


def find_common_tests(runs: Sequence[RunResults]) -> list[Test]:
    """The tests that every named run has, in its results.json or in a further test."""
    tests_by_path: dict[str, list[Test]] = {}
    for run in runs:
        tests_by_path.setdefault(run.parent_path or run.path, []).extend(run.tests)
    first, *others = tests_by_path.values()
    tests = [test for test in dict.fromkeys(first) if all(test in other for other in others)]
    if not tests:
        raise InputError("the runs have no test in common: each needs the same --test_dataset and --k_test")
    return tests


def group_by_experiment(runs: Sequence[RunResults]) -> dict[str, list[RunResults]]:
    """The seeds of each experiment."""
    groups: dict[str, list[RunResults]] = {}
    for run in runs:
        group = groups.setdefault(run.compute_experiment_key(), [])
        for other in group:
            if other.config["seed"] == run.config["seed"]:
                raise InputError(f"{run.path} and {other.path} have the same settings and seed: try studies.paired")
        group.append(run)
    return groups


# ---------------------------------------------------------------------------------------------- labels


def find_distinguishing_settings(experiments: Sequence[dict[str, Any]]) -> list[str]:
    """A small set of settings that distinguishes `experiments`. It includes any difference in optimizer or steps."""

    def count_distinct(names: Sequence[str]) -> int:
        return len({repr([settings.get(name) for name in names]) for settings in experiments})

    selected = [name for name in ("optimizer", "steps") if count_distinct([name]) > 1]
    candidates = [*common.Config.get_field_specs(), *(name for settings in experiments for name in settings)]
    for name in dict.fromkeys(candidates):
        if count_distinct([*selected, name]) > count_distinct(selected):
            selected.append(name)
    return selected


def make_labels(runs: Sequence[RunResults], names: Sequence[str] | None = None) -> list[str]:
    """For one run of each experiment: its method, and the flags that distinguish that method's experiments.

    The user's `names` replace these.
    """
    labels = []
    experiments = [(run.get_method_name(), run.get_experiment_settings()) for run in runs]
    for method, settings in experiments:
        distinguishing = find_distinguishing_settings([other for name, other in experiments if name == method])
        labels.append(" ".join([method, *(f"--{name} {settings.get(name)}" for name in distinguishing)]))
    labels = [
        f"{label} ({run.path})" if labels.count(label) > 1 else label for label, run in zip(labels, runs, strict=True)
    ]
    if names and len(names) != len(labels):
        raise InputError(f"--names has {len(names)} names for these {len(labels)} rows: {'; '.join(labels)}")
    return list(names or labels)


def format_test_name(runs: Sequence[RunResults], test: Test, all_tests: Sequence[Test] = ()) -> str:
    """A directory is named by its last component, unless that also names a benchmark or another of `all_tests`."""
    dataset, k_shot = test
    name = Path(dataset).name
    if dataset not in data.DATASETS and name in data.DATASETS:
        name = f"./{name}"
    if any(other != dataset and Path(other).name == name for other, _ in all_tests):
        name = dataset
    row = common.ResultRow(dataset=name, k_test=k_shot, synthetic=dataset == "glyphs")
    if class_count := max(run.get_row(test).get("classes", 0) for run in runs):
        row["classes"] = class_count
    return common.format_test_name(row)


def add_overlap_note(label: str, run: RunResults, test: Test) -> str:
    """`label`, with a note if the run's pretrained encoder may have been trained on the classes of `test`."""
    return f"{label} ({common.IMAGENET_OVERLAP_LABEL})" if run.get_row(test).get("imagenet_overlap") else label


# ---------------------------------------------------------------------------------------------- statistics


def stack_accuracies(runs: Sequence[RunResults], test: Test) -> dict[str, Tensor]:
    """Each attack's accuracies, (run, task)."""
    return {attack: torch.stack([run.tests[test][attack] for run in runs]).double() for attack in runs[0].tests[test]}


def summarize_seeds(accuracies: Tensor) -> dict[str, float]:
    """Reduce (seed, task) to a cell: the mean with its interval over tasks, and the standard deviation over seeds."""
    cell = report.summarize_tasks(accuracies.mean(0))
    return cell | {"sd": 100 * accuracies.mean(1).std().item()} if len(accuracies) > 1 else cell


def compute_difference(
    baseline: Sequence[RunResults], candidate: Sequence[RunResults], test: Test, attack: str
) -> dict[str, float]:
    """`candidate` minus `baseline`, in percent. The interval covers the tasks and, if there are several, the seeds."""
    groups = [sorted(group, key=lambda run: run.config["seed"]) for group in (baseline, candidate)]
    seeds = [[run.config["seed"] for run in group] for group in groups]
    first, second = (stack_accuracies(group, test)[attack] for group in groups)  # (seed, task)
    cell = report.summarize_tasks(second.mean(0) - first.mean(0))  # paired, so that a task's difficulty cancels
    if len(first) == len(second) == 1:
        return cell
    if seeds[0] == seeds[1]:  # paired by seed too
        variance = (100 * (second - first).mean(1)).var().item() / len(first)
        degrees_of_freedom: float = len(first) - 1
    else:
        variance, degrees_of_freedom = estimate_unpaired_variance(100 * first.mean(1), 100 * second.mean(1))
    seed_half_width = common.compute_t_quantile(degrees_of_freedom) * math.sqrt(variance)
    return cell | {"ci95": math.hypot(cell["ci95"], seed_half_width)}


def estimate_unpaired_variance(first: Tensor, second: Tensor) -> tuple[float, float]:
    """The variance of the difference of two sample means, and its Welch-Satterthwaite degrees of freedom."""
    smaller, larger = sorted((first, second), key=len)
    if len(smaller) == 1:  # its variance is assumed to equal the other's
        return larger.var().item() * (1 + 1 / len(larger)), len(larger) - 1
    variances = [sample.var().item() / len(sample) for sample in (first, second)]
    denominator = variances[0] ** 2 / (len(first) - 1) + variances[1] ** 2 / (len(second) - 1)
    return sum(variances), sum(variances) ** 2 / denominator if denominator else 1


def warn_if_single_seed(*groups: Sequence[RunResults]) -> None:
    if all(len(group) == 1 for group in groups):
        common.say("with one seed per row, a difference's interval covers only the tasks: the seed may explain it")
