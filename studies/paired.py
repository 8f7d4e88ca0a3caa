"""The paired difference in accuracy between two groups of runs.

Every run is tested on the same tasks, so a task's difficulty cancels, and the interval is much narrower than either
run's. Runs are paired in the order given. The interval of the groups' difference also covers the seeds, which are
paired if both groups have the same ones. `studies.compare` makes a table of many groups.

    python -m studies.paired --first A0 A1 A2 --second B0 B1 B2
"""

from collections.abc import Sequence

import common
from data import InputError
from studies._lib import report, results


def main(argv: Sequence[str] | None = None) -> list[report.Row]:
    parser = common.Parser(__doc__)
    parser.add_argument("--first", nargs="+", required=True, metavar="RUN", help="the baseline's run directories")
    parser.add_argument("--second", nargs="+", required=True, metavar="RUN", help="as many directories to compare")
    parser.add_argument("--out", default="runs/paired", help="writes OUT.json (default: runs/paired)")
    args = parser.parse_args(argv)
    pair_count = len(args.first)
    if len(args.second) != pair_count:
        raise InputError(f"--first has {pair_count} runs and --second has {len(args.second)}: give as many of each")
    runs = results.read_runs(args.first + args.second)
    results.warn_if_single_seed(runs[:pair_count], runs[pair_count:])
    selections = {"second - first": slice(None)}
    if pair_count > 1:
        selections |= {f"pair {index + 1} alone": slice(index, index + 1) for index in range(pair_count)}
    rows = []
    tests = results.find_common_tests(runs)
    for test in tests:
        comparable = results.select_comparable_runs(runs, test)
        first = comparable[:pair_count]
        second = comparable[pair_count:]
        attacks = first[0].tests[test]
        labels = {"test": results.format_test_name(comparable, test, tests), "tasks": len(attacks["clean"])}
        for name, group in (("first", first), ("second", second)):
            accuracies = results.stack_accuracies(group, test)
            cells = {attack: results.summarize_seeds(values) for attack, values in accuracies.items()}
            rows.append({"runs": results.add_overlap_note(name, group[0], test)} | labels | cells)
        for name, pairs in selections.items():
            cells = {
                attack: results.compute_difference(first[pairs], second[pairs], test, attack) for attack in attacks
            }
            rows.append({"runs": name} | labels | cells)
    report.write_study(args.out, "paired", argv, rows)
    return rows


if __name__ == "__main__":
    with common.one_line_errors():
        main()
