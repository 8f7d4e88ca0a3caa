"""What release 0.3.0 wrote keeps opening, resuming and pooling. Never regenerate format3/."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, read_log, read_released_file

import common
import maml
import troba
from studies import compare
from studies._lib import results as study_results
from studies._lib import scripts

pytestmark = pytest.mark.full_network

FIXTURES = PROJECT_ROOT / "tests" / "format3"
OLD = [*PROJECT_ROOT.glob("tests/format*/**/results.json"), *PROJECT_ROOT.glob("results/**/results.json")]


def test_format_3_run_with_a_zero_head_resumes_unclipped():
    shutil.copytree(FIXTURES / "halfway", "run")
    results = maml.main(maml.Config(out="run", resume=True, steps=6, device="cpu"))
    assert (results["config"]["head"], results["config"]["clip"]) == ("zero", 0)
    losses = [line["loss"] for line in read_log("run") if "loss" in line]
    assert losses == pytest.approx(json.loads((FIXTURES / "rest.json").read_text()), rel=1e-3)


def test_format_3_seeds_pool_with_a_new_seed(monkeypatch):
    seeds = [str(FIXTURES / "seed0"), str(FIXTURES / "seed1")]  # the second had --bf16, which was no training setting
    assert [row["seeds"] for row in compare.main(seeds)] == [2]
    Path("maml.py").write_bytes(read_released_file("0d031c3", "maml.py"))
    monkeypatch.setitem(sys.modules, "script_maml", None)
    script, settings = scripts.import_script("maml.py"), study_results.read_run(seeds[0]).config
    script.main(
        script.Config(
            **{name: settings[name] for name in settings.keys() & script.Config.get_field_specs()}
            | {"seed": 2, "out": "new"}
        )
    )
    assert [row["seeds"] for row in compare.main([*seeds, "new"])] == [3]


def test_old_files_leave_no_setting_to_a_current_default():
    for file in OLD:
        results = study_results.read_results_file(file)
        flags = scripts.import_script(results["method"]).Config.get_field_specs()
        missing = {name for name in flags if flags[name].kind != "machine"} - results["config"].keys()
        assert all(flags[name].default == 0 for name in missing), file  # only a later option that is off


def test_old_troba_run_keeps_its_hard_coded_crop():
    assert troba.Config(eval=PROJECT_ROOT / "results/cifarfs/troba-sgd").crop == 0.08 != troba.Config().crop
    assert common.load_checkpoint(PROJECT_ROOT / "results/cifarfs/cheap/cifarfs-its_maml-k2")["config"]["clip"] == 5
