"""Tables from finished runs: their arithmetic, what they reject, and names that stay text."""

import csv
import io
import json
import math
from pathlib import Path

import pytest
import torch
from helpers import make_config, train_and_test, write_glyph_classes

from data import InputError
from studies import compare, paired, plot
from studies._lib import report
from studies._lib import results as study_results


def write_results(name, clean, method="its_maml", images="same", **settings):
    """A run directory with the given accuracy on each task."""
    Path(name).mkdir()
    saved = make_config(method, **{"test_tasks": len(clean), "attacks": ("pgd",)} | settings).to_dict()
    identity = {"settings": {}, "steps": saved["steps"], "network": saved["backbone"]}
    metadata = {
        "format": 3,
        "method": method,
        "config": saved,
        "identity": identity,
        "test_data": {"/my/photos": images},
    }
    Path(name, "results.json").write_text(json.dumps(metadata))
    per_task = {f"/my/photos/1/{attack}": torch.tensor(clean) for attack in ("clean", *saved["attacks"], "worst")}
    torch.save(per_task, Path(name, "results-tasks.pt"))
    return name


def test_paired_difference_cancels_task_difficulty(capsys):
    first = [write_results("a0", [0.1, 0.5, 0.8]), write_results("a1", [0.1, 0.5, 0.8, 0.0])]
    second = [write_results("b0", [0.2, 0.6, 0.9]), write_results("b1", [0.1, 0.6, 1.0], attacks=("pgd", "cw"))]
    rows = {row["runs"]: row for row in paired.main(["--first", *first, "--second", *second])}
    assert rows["pair 1 alone"]["clean"] == pytest.approx({"mean": 10, "ci95": 0}, abs=1e-4)
    assert rows["second - first"]["clean"] == pytest.approx({"mean": 10, "ci95": 4.30265 * 5 / 3**0.5}, abs=1e-3)
    assert rows["first"]["clean"]["ci95"] > 30 and rows["first"]["tasks"] == 3 and "worst" not in rows["first"]
    assert "restricted to the same first 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *[({"bn": "support"}, "--bn"), ({"eps_test": 4}, "--eps_test"), ({"n_query": 4}, "--n_query")],
        *[({"n_way": 4}, "--n_way"), ({"step_size_test": 0.1}, "--step_size_test"), ({"images": "x"}, "test images")],
    ],
)
def test_runs_with_different_protocols_are_rejected(settings, cause):
    first, second = write_results("a", [0.1, 0.2]), write_results("b", [0.1, 0.2], **settings)
    for main, argv in [(paired.main, ["--first", first, "--second", second]), (compare.main, [first, second])]:
        with pytest.raises(InputError, match=f"different {cause}"):
            main(argv)


def test_paired_reads_real_runs_and_names_invalid_paths(short_run):
    run = str(short_run)
    assert paired.main(["--first", run, "--second", run])[-1]["worst"] == {"mean": 0, "ci95": 0}
    for second, cause in [
        ([run, run], "as many of each"),
        (["nowhere"], "nowhere needs a finished run"),
        ([write_results("other domain", [0.1, 0.2])], "no test in common"),
    ]:
        with pytest.raises(InputError, match=cause):
            paired.main(["--first", run, "--second", *second])


def test_compare_groups_seeds_and_subtracts_the_baseline():
    runs = [
        write_results("a0", [0.2, 0.6]),
        write_results("b", [0.4, 0.9], k_train=6),
        write_results("a1", [0.4, 0.8], seed=1),
    ]
    two_shot, six_shot, aq = compare.main([*runs, write_results("c", [0.3, 0.7], "aq")])
    assert [row["run"] for row in (two_shot, six_shot, aq)] == ["ITS-MAML --k_train 2", "ITS-MAML --k_train 6", "AQ"]
    assert list(six_shot)[4:] == ["clean", "worst", "pgd", "Δ clean", "Δ worst"] and "Δ clean" not in two_shot
    assert two_shot["seeds"] == 2 and two_shot["clean"] == pytest.approx({"mean": 50, "ci95": 254.124, "sd": 200**0.5})
    assert six_shot["Δ worst"] == pytest.approx({"mean": 15, "ci95": 12.7062 * math.hypot(5, 300**0.5)}, abs=1e-2)
    assert compare.main([*runs, "--baseline", "./b/"])[0]["Δ clean"]["mean"] == pytest.approx(-15)
    with pytest.raises(InputError, match="same settings and seed"):
        compare.main([*runs, write_results("again", [0.2, 0.6])])


@pytest.mark.parametrize(
    ("seeds", "same_seeds"), [((n, n), same) for n in (2, 3, 8) for same in (False, True)] + [((3, 10), False)]
)
def test_difference_interval_has_95_percent_coverage(seeds, same_seeds):
    def make_group(seed_count, first_seed):
        sd = 0.02 if seed_count == seeds[0] else 0.002  # with unequal groups, the smaller one varies more
        values = sd * torch.randn(seed_count, 1, generator=generator) + tasks
        configs = [{"config": {"seed": first_seed + index}} for index in range(seed_count)]
        return [study_results.RunResults("", c, {0: {"clean": x}}, {}) for c, x in zip(configs, values, strict=True)]

    generator, inside = torch.Generator().manual_seed(seeds[0]), 0
    for _ in range(400):
        tasks = torch.rand(50, generator=generator)
        cell = study_results.compute_difference(
            make_group(seeds[0], 0), make_group(seeds[1], 0 if same_seeds else 9), 0, "clean"
        )
        inside += abs(cell["mean"]) < cell["ci95"]
    assert 0.92 < inside / 400 < 0.99


def test_equal_seeds_are_paired_in_any_order():
    first = [write_results(f"a{seed}", [0.2 + 0.1 * seed] * 2, seed=seed) for seed in range(3)]
    gains = {2: 0.0, 0: 0.004, 1: 0.004}
    second = [write_results(f"b{seed}", [0.2 + 0.1 * seed + gain] * 2, "aq", seed=seed) for seed, gain in gains.items()]
    expected = pytest.approx({"mean": 0.8 / 3, "ci95": 4.30265 * 0.4 / 3}, abs=1e-4)
    assert compare.main(first + second)[1]["Δ clean"] == expected
    assert paired.main(["--first", *first, "--second", *second])[2]["clean"] == expected


@pytest.mark.parametrize(("table_format", "prefix"), [("markdown", "- "), ("latex", "% ")])
def test_compare_lists_differing_training_settings(table_format, prefix, capsys):
    runs = [write_results("a", [0.1, 0.2], "rmaml"), write_results("b", [0.3, 0.4], "aq", backbone="resnet12", steps=9)]
    compare.main([*runs, "--format", table_format])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"{prefix}The rows differ in --backbone: conv4 for R-MAML; resnet12 for AQ.",
        f"{prefix}The rows differ in --steps: 4 for R-MAML; 9 for AQ.",
    ]


def test_compare_selects_columns_and_formats_bold_and_latex(capsys):
    runs = [write_results("a", [0.1, 0.3], "rmaml"), write_results("b", [0.3, 0.5], "aq"), "--names", "$a_1$", "b"]
    compare.main([*runs, "--format", "latex", "--latex_names", "--bold", "--columns", "worst", "delta_worst"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == r"run & worst & $\Delta$ worst \\"
    assert lines[4:6] == [r"$a_1$ & 20.0 $\pm$ 127.1 &  \\", r"b & \textbf{40.0 $\pm$ 127.1} & 20.0 $\pm$ 0.0 \\"]
    for arguments, cause in [
        ("--columns best", "choose from run, test"),
        ("--latex_names", "needs --names and --format"),
    ]:
        with pytest.raises(InputError, match=cause):
            compare.main(runs + arguments.split())


def test_compare_notes_if_all_tasks_have_the_same_classes(capsys):
    for count in (3, 4):
        directory = write_glyph_classes(f"classes{count}", range(count), range(6))
        train_and_test(test_dataset=directory, steps=1, attacks=(), out=f"run{count}")
        assert compare.main([f"run{count}"])[0]["test"] == f"{directory}, 1-shot"
        assert capsys.readouterr().out.count("nothing about other classes") == (2 if count == 3 else 0)


@pytest.mark.parametrize(
    ("name", "markdown", "latex", "spreadsheet"),
    [
        ("a|b $x$", r"a\|b \$x\$", r"a\textbar{}b \$x\$", "a|b $x$"),
        ("=1+1", "=1+1", "=1+1", "'=1+1"),
        ("1-2", "1-2", "1-2", "'1-2"),
        ('[5%] & k_2, "x" --y', r'\[5%\] \& k_2, "x" --y', r'{[}5\%] \& k\_2, "x" -{}-y', '[5%] & k_2, "x" --y'),
        ("_a_ \\b", r"\_a\_ \\b", r"\_a\_ \textbackslash{}b", "_a_ \\b"),
    ],
)
def test_names_are_escaped_in_every_table_format(name, markdown, latex, spreadsheet, capsys):
    def print_table(format):
        compare.main([run, f"--names={name}", "--format", format])
        return capsys.readouterr().out

    run = write_results("run", [0.2, 0.6])
    assert print_table("markdown").splitlines()[2].startswith(f"| {markdown} | photos")
    assert print_table("latex").splitlines()[4].startswith(f"{latex} & photos, 1-shot & 1 & 2 & 40.0 $\\pm$ 254.1")
    (row,) = csv.DictReader(io.StringIO(print_table("csv")))
    assert (row["run"], float(row["clean"]), float(row["clean ci95"])) == (spreadsheet, 40, pytest.approx(254.124))


def test_names_are_not_parsed_as_math_in_a_plot():
    pytest.importorskip("matplotlib")
    figure = plot.draw_curves({r"_a $\nonsense$": [[{"step": 2, "loss": 1.0}]]})
    figure.canvas.draw()  # as mathematics it would not parse
    assert [text.get_text().strip() for text in figure.legends[0].texts] == [r"_a $\nonsense$"]
    report.import_pyplot().close(figure)


def test_compare_prints_mean_and_sd_in_a_booktabs_table(capsys):
    runs = [write_results("a0", [0.2, 0.6]), write_results("a1", [0.4, 0.8], seed=1)]
    compare.main([*runs, "--format", "booktabs", "--error", "sd", "--columns", "clean"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:6] == [r"\toprule", r"run & clean \\", r"\midrule", r"ITS-MAML & 50.0 $\pm$ 14.1 \\", r"\bottomrule"]


def test_plot_draws_the_mean_of_seeds_with_a_band_and_single_points():
    pytest.importorskip("matplotlib")
    directories = {}
    for seed, loss in enumerate([1.0, 3.0]):
        directory = directories[f"run{seed}"] = Path(write_results(f"run{seed}", [0.1, 0.2], seed=seed))
        lines = [{"step": 2, "loss": loss}, {"step": 4, "loss": 2 * loss}, {"step": 4, "val_clean": 10 * loss}]
        (directory / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    figure = plot.draw_curves(plot.group_logs(directories))
    loss_axis, validation_axis, _ = figure.axes
    assert [text.get_text() for text in figure.legends[0].texts] == ["ITS-MAML, 2 seeds"]
    assert loss_axis.lines[0].get_xydata().tolist() == [[2, 2], [4, 4]]
    assert loss_axis.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(4 + 8**0.5)
    assert (validation_axis.lines[0].get_marker(), list(validation_axis.lines[0].get_ydata())) == ("o", [20])
    assert plot.draw_curves({"one step": [[{"step": 1, "loss": 1.0}]]}).axes[0].lines[0].get_marker() == "o"
