"""The papers' tables have working commands, and the docs say what results/ holds."""

import re
import shlex
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import PROJECT_ROOT, make_flags

import common
from data import InputError
from docs import draw_control, refresh
from studies import gpu, plot, reproduce
from studies._lib import report, scripts
from studies._lib import results as study_results
from studies._lib.paper_tables import TABLES, make_five_shot_job

RUNS = sorted((PROJECT_ROOT / "results").glob("**/results.json"))
TOO_LARGE = ("cifarfs/gpu/ridge-wider", "cifarfs/resnet12/")  # their checkpoints are 20 MB or more


@pytest.mark.parametrize("page", refresh.list_pages(), ids=lambda page: page.name)
def test_docs_match_the_results_and_link_to_existing_files(page):
    text = page.read_text(encoding="utf-8")
    assert text == refresh.render_page(page), "run python -m docs.refresh"
    assert [link for link in re.findall(r"\]\((?!https:)([^)#]+)", text) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", refresh.list_pages(), ids=lambda page: page.name)
def test_section_links_match_a_heading(page):
    def list_anchors(file):
        headings = re.findall(r"^#+ (.+)", file.read_text(encoding="utf-8"), flags=re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8"))
    assert [(file, name) for file, name in links if name not in list_anchors(page.parent / (file or page.name))] == []


def test_render_page_replaces_a_stale_table():
    Path("page.md").write_text("above\n<!-- runs cifarfs-its_maml-k2 -->\n| 99.9 |\n<!-- end -->\nbelow\n")
    text = refresh.render_page(Path("page.md"))
    assert "99.9" not in text and text.startswith("above\n") and text.endswith("-->\nbelow\n")
    assert "| ITS-MAML, 2 shots | 1 | 43.3 ± 0.3 (42.55) | 23.5 ± 0.3 |" in text


@pytest.mark.parametrize("name", ["cifarfs/cheap/cifarfs-5shot-troba", "cifarfs/ridge-wide-domains"])
def test_domain_table_matches_the_results_files(name):
    header, _, *lines = (line.strip("| ").split(" | ") for line in refresh.format_domains(name, "+pgd").splitlines())
    cells = {(line[0], domain): cell for line in lines for domain, cell in zip(header[2:], line[2:], strict=True)}
    assert len(cells) == 3 * 5 and cells == {
        (row["attack"], row["dataset"]): f"{row['accuracy']:.1f} ± {row['ci95']:.1f}"
        for file in refresh.RESULTS.glob(f"{name}*/results.json")
        for row in report.read_output(file)["results"]
        if row["attack"] in ("clean", "worst", "pgd")
    }


@pytest.mark.parametrize("domain", ["", "-on-miniimagenet", "-on-cub", "-on-flowers", "-on-cars"])
def test_domain_table_runs_have_the_same_protocol(domain):
    troba, aq = (
        study_results.read_run(refresh.RESULTS / f"cifarfs/cheap/cifarfs-5shot-{method}{domain}")
        for method in ("troba", "aq")
    )
    (test,) = troba.tests
    assert troba.protocols[test] == aq.protocols[test] and len(troba.tests[test]["worst"]) == len(
        aq.tests[test]["worst"]
    )
    ridge = study_results.read_run(refresh.RESULTS / "cifarfs/ridge-wide-domains").protocols[test]
    assert {name for name, value in troba.protocols[test].items() if ridge[name] not in (value, None)} == {"--n_query"}


def test_resnet12_troba_and_aq_have_the_same_protocol():
    directories = sorted(refresh.RESULTS.glob("cifarfs/resnet12/*-troba*"))
    assert directories
    for directory in directories:
        troba, aq = (
            study_results.read_run(directory),
            study_results.read_run(directory.with_name(directory.name.replace("troba", "aq"))),
        )
        (test,) = troba.tests
        assert troba.protocols == aq.protocols
        assert len(troba.tests[test]["worst"]) == len(aq.tests[test]["worst"])


def test_seed_table_matches_the_results_files():
    def get_clean_accuracy(name):
        return common.read_file(refresh.RESULTS / name / "results.json")["results"][0]["accuracy"]

    one = ["cifarfs/cheap/cifarfs-rmaml-k1", "cifarfs/seeds/k1-seed1"]
    two = ["cifarfs/cheap/cifarfs-its_maml-k2", "cifarfs/seeds/k2-seed1"]
    last = (
        refresh.format_seeds(f"{','.join(one)}=one", f"{','.join(two)}=two").splitlines()[-1].strip("| ").split(" | ")
    )
    assert float(last[1].split()[0]) == pytest.approx(sum(map(get_clean_accuracy, two)) / 2, abs=0.051)
    gains = [get_clean_accuracy(b) - get_clean_accuracy(a) for a, b in zip(one, two, strict=True)]
    assert list(map(float, last[3].split(", "))) == pytest.approx(gains, abs=0.051)


def test_control_tables_and_figure_match_the_results_files():
    patterns = [f"cifarfs/cheap/cifarfs-maml-k{shots}-seed*" for shots in (1, 2)]
    one, two = (
        [common.read_file(file)["results"][0]["accuracy"] for file in sorted(refresh.RESULTS.glob(f"{x}/results.json"))]
        for x in patterns
    )
    expected = [second - first for first, second in zip(one, two, strict=True)]
    _, by_seed, mean, *_ = refresh.format_gains(patterns[0], f"{patterns[1]}=two").splitlines()[-1].split(" | ")
    assert [float(cell.split()[0]) for cell in by_seed.split(", ")] == pytest.approx(expected, abs=0.051)
    assert float(mean.split()[0]) == pytest.approx(statistics.mean(expected), abs=0.051)
    _, seed_count, clean, *_ = refresh.format_means(f"{patterns[1]}=two").splitlines()[-1].split(" | ")
    assert (int(seed_count), float(clean.split()[0])) == (len(two), pytest.approx(statistics.mean(two), abs=0.051))
    assert draw_control.compute_gains("maml", "maml", 2) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("file", RUNS, ids=lambda file: file.parent.relative_to(refresh.RESULTS).as_posix())
def test_published_run_has_its_checkpoint_and_its_command(file, monkeypatch):
    monkeypatch.chdir(PROJECT_ROOT)  # for --eval's path
    results, command = study_results.read_results_file(file), refresh.reconstruct_command(file)
    saved, arguments = results["config"], shlex.split(command)
    arguments = arguments[arguments.index("--eval" if saved["eval"] else "--dataset") :]
    if not file.relative_to(refresh.RESULTS).as_posix().startswith(TOO_LARGE):
        assert common.load_checkpoint(saved["eval"] or file.with_name("best.pt"))["step"] == results["tested_step"]
    elif saved["eval"]:  # the run's command writes the checkpoint, and gives its settings
        trained = refresh.get_training_results_file(saved["eval"])
        assert refresh.reconstruct_command(trained).endswith(f"--out {Path(saved['eval']).parent.as_posix()}")
        assert results["tested_step"] == study_results.read_results_file(trained)["tested_step"]
        arguments[:2] = shlex.split(" ".join(refresh.reconstruct_flags(trained)))
    config = common.parse(scripts.import_script(results["method"]).Config, arguments)
    assert report.list_differing_flags(saved, config) == [] and ("torchrun" in command) == ("--device cpu" in command)
    assert command in (refresh.RESULTS / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("dataset", ["cifarfs", "miniimagenet", "omniglot"])
def test_pretrained_ridge_model_has_the_default_settings(dataset):
    assert refresh.reconstruct_flags(refresh.RESULTS / dataset / "ridge" / "results.json") == [f"--dataset {dataset}"]


def test_pretrained_omniglot_model_is_default_and_validates_best():
    def get_best_val_score(directory):
        return max(line["val_clean"] + line["val_worst"] for line in plot.read_log(directory) if "val_clean" in line)

    pretrained = common.list_pretrained_models()["its_maml-omniglot"]
    assert refresh.reconstruct_flags(pretrained / "results.json") == ["--dataset omniglot"]
    assert get_best_val_score(pretrained) > get_best_val_score(
        refresh.RESULTS / "omniglot" / "cheap" / "omniglot-its_maml-k2"
    )


def test_ridge_is_compared_with_the_best_paper_value():
    row = refresh.format_runs("cifarfs/ridge").splitlines()[-1]
    assert re.findall(r"\((.*?)\)", row) == ["49.93", "38.52", "26.96", "27.6"]  # MAML's, and then ITS-MAML's


def test_gpu_time_is_not_shown_as_core_hours():
    on_gpu, on_cpu = refresh.format_costs("1", "cifarfs/gpu/its_maml-k2-h100", "cifarfs-its_maml-k2").splitlines()[2:]
    assert on_gpu.endswith("| GPU, 7.5 min |") and on_cpu.endswith("| 3.7 |")


def test_job_names_are_unique():
    jobs = reproduce.sort_topologically([cell.job for cells in TABLES.values() for cell in cells])
    assert len({job.name for job in jobs}) == len(jobs)


@pytest.mark.parametrize("table", TABLES)
def test_every_table_has_valid_commands_and_marks_missing_runs(table, capsys):
    for cheap in (False, True):
        reproduce.main([table, "--commands", *["--cheap"] * cheap])
        for line in capsys.readouterr().out.splitlines():
            assert line.startswith("python -m ") and ("--out runs/cheap/" in line) == cheap
            uses_muon = cheap and "--resume" in line and table not in ("its4", "its-ratios")
            assert ("--optimizer muon" in line) == uses_muon
    reproduce.main([table, "--show"])
    assert capsys.readouterr().out.count("not run") == len(TABLES[table]) and not Path("runs").exists()


def test_reproduce_uses_the_troba_paper_settings_and_warns(capsys):
    for flags, has_warning in [([], True), (["--cheap"], False), (["--optimizer", "muon"], False)]:
        reproduce.main(["troba7", "--commands", *flags])
        assert ("stayed at chance" in capsys.readouterr().err) == has_warning
    module, *arguments = reproduce.build_command(make_five_shot_job("cifarfs", "troba"), Path("runs"))
    actual = common.parse(scripts.import_script(module).Config, arguments)
    assert (actual.optimizer, actual.meta_lr, actual.inner_lr, actual.crop) == ("sgd", 0.005, 0.005, 0.08)


def test_reproduce_shows_the_published_cheap_runs(capsys):
    reproduce.main(["its4", "--show", "--cheap", "--results", str(refresh.RESULTS)])
    output = capsys.readouterr().out
    assert "95.0 +- 0.3 (93.56, +1.4)" in output and "--steps 5000" in output and "not run" not in output


def test_reproduce_reads_a_domain_from_a_run_that_was_tested_on_several(capsys):
    shutil.copytree(refresh.RESULTS / "cifarfs/ridge-wide-domains", "runs/cifarfs-5shot-troba")
    file = Path("runs/cifarfs-5shot-troba/results.json")
    content = common.read_file(file)
    content["results"].reverse()  # the training dataset need not be the first of --test_dataset
    common.write_file(file, content)
    reproduce.main(["troba-ablations", "--only", "TROBA, from"])  # a missing job would raise
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[:3])
    cells = dict(zip(header[-16:], row[-16:], strict=True))
    for expected in report.read_output(file)["results"]:
        if expected["attack"] != "cw":
            assert cells[f"{expected['dataset']} {expected['attack']}"].startswith(f"{expected['accuracy']:.1f} +-")


def test_reproduce_shows_the_fine_tuning_control(capsys):
    reproduce.main(["troba2", "--show", "--cheap", "--results", str(refresh.RESULTS)])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| control")]
    assert [row.count("+-") for row in rows] == [3, 3]
    for job in {cell.job for cell in TABLES["troba2"] if cell.row.startswith("control")}:
        recorded_command = common.read_file(reproduce.get_output_file(job, refresh.RESULTS / "cheap"))["command"]
        assert job.cheap_flags in recorded_command and ("--scratch" in recorded_command) == ("--scratch" in job.command)


def test_reproduce_shows_every_published_miniimagenet_row(capsys):
    reproduce.main(["its2", "--show", "--cheap", "--results", str(refresh.RESULTS)])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if ", conv4, " in line]
    one_shot = [row[1:6] for row in rows if not row[0].endswith("K=5")]
    assert len(one_shot) == 6 and all("+-" in cell for row in one_shot for cell in row)
    five_shot = [row[6:11] for row in rows if "ITS-MAML" in row[0]]
    assert len(five_shot) == 2 and all("+-" in cell for row in five_shot for cell in row)


@pytest.mark.parametrize(
    "job", reproduce.sort_topologically([cell.job for cell in TABLES["its4"]]), ids=lambda job: job.name
)
def test_cheap_omniglot_run_differs_only_in_its_steps(job):
    module, *arguments = reproduce.build_command(job, Path("runs"), cheap=True)
    script = scripts.import_script(module)
    cheap = common.parse(script.Config, arguments)
    default = script.Config(dataset="omniglot", k_train=cheap.k_train, k_test=cheap.k_test)
    assert report.list_differing_flags(cheap.to_dict(), default) == ["--steps 5000"]


def test_cheap_troba_and_aq_have_the_same_budget():
    def parse_cheap_job(label):
        job = make_five_shot_job("cifarfs", label)
        module, *arguments = reproduce.build_command(job, Path("runs"), cheap=True)
        return common.parse(scripts.import_script(module).Config, arguments)

    names = ["backbone", "steps", "meta_batch", "k_train", "n_query", "inner_steps", "inner_lr"]
    names += ["eps_train", "attack_steps_train", "step_size_train"]
    troba, aq = ({name: getattr(parse_cheap_job(method), name) for name in names} for method in ("troba", "aq"))
    assert troba == aq and troba["backbone"] == "conv4_64"
    assert parse_cheap_job("troba --backbone resnet18").backbone == "resnet18"


@pytest.mark.parametrize(("table", "row"), [("its2", "ITS-MAML, resnet12, K=2"), ("troba7", "TROBA, from cifarfs")])
def test_reproduce_runs_missing_jobs_and_marks_deviations(table, row, capsys, monkeypatch):
    def run(command, check):
        module = scripts.import_script(command[2])
        calls.append(module.main(common.parse(module.Config, command[3:])))

    calls = []
    monkeypatch.setattr(reproduce, "subprocess", SimpleNamespace(run=run))
    small = make_flags(backbone="conv4_64", image_size=16, steps=2, meta_batch=1, test_tasks=2, n_way=2, n_query=1)
    for _ in range(2):
        reproduce.main([table, "--only", row, *small, "--inner_steps", "1", "--attack_steps_train", "1"])
    (line,) = {line for line in capsys.readouterr().out.splitlines() if line.startswith(f"| {row}")}
    (results, *tests), paper = calls, next(cell.paper for cell in TABLES[table] if cell.row == row)
    assert [(test["config"]["k_test"], test["config"]["device"]) for test in tests] == [([5], "cpu")] * (
        table == "its2"
    )
    assert results["config"]["out"].startswith("runs") and not Path("results").exists()
    clean = results["results"][0]
    assert f"{clean['accuracy']:.1f} +- {clean['ci95']:.1f} ({paper}, {clean['accuracy'] - paper:+.1f})" in line
    assert "--dataset glyphs" in line and "--steps 2" in line.split(" | ")[-1]


@pytest.mark.slow
def test_reproduce_names_a_failed_job(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    with pytest.raises(InputError, match="not finished.*miniimagenet-its-protonet"):
        reproduce.main(["its6", "--only", "ITS"])
    assert "miniimagenet was not found" in capfd.readouterr().err


def test_gpu_command_runs_its_stages_and_stops_at_a_failure(monkeypatch):
    def run(command, check):
        calls.append(command[2])
        if "--resume" in command:
            common.parse(scripts.import_script(command[2].removeprefix("studies.")).Config, command[3:])
        return SimpleNamespace(returncode=command[2] in failing)

    calls, failing = [], ()
    monkeypatch.setattr(gpu, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA device"):
        gpu.main([])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu.main([])
    assert calls == ["pytest", "studies.benchmark", "its_maml", "troba", "aq", "studies.ridge"]
    calls, failing = [], ("troba",)
    with pytest.raises(InputError, match="stage 'large' failed"):
        gpu.main(["main", "large"])
    assert calls == ["its_maml", "troba"]


def test_intervals_of_earlier_formats_are_converted_to_students_t():
    file = refresh.RESULTS / "cifarfs" / "troba-sgd" / "results.json"
    expected = report.summarize_tasks(study_results.read_run(file).tests["cifarfs", 5]["clean"])["ci95"]
    assert (
        common.read_file(file)["results"][0]["ci95"]
        < report.read_output(file)["results"][0]["ci95"]
        == pytest.approx(expected)
    )
