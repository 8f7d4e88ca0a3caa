"""A setting takes effect or is rejected."""

import dataclasses
import itertools
import shlex
from pathlib import Path

import pytest
import torch
from helpers import get_cli_error, make_config, make_flags, make_run, read_released_file, run_python, train_and_test

import common
import its_maml
import maml
from data import InputError
from studies import reproduce, sweep
from studies._lib import scripts


def parse_flags(method, flags):
    return common.parse(scripts.import_script(method).Config, shlex.split(flags))


@pytest.mark.parametrize(
    ("method", "flags", "inactive_flag"),
    [
        ("maml", "", "--eps_train 10"),
        ("maml", "", "--attack_steps_train 7"),
        ("troba", "", "--head zero"),
        ("ridge", "", "--inner_lr 0.3"),
        ("protonet", "", "--inner_steps_test 3"),
        ("class_means", "", "--k_train 3"),
        ("corruptions_train", "", "--eps_train 4"),
        ("its_maml", "", "--muon_lr 0.02"),
        ("troba", "--optimizer sgd", "--muon_lr 0.5"),
        ("its_maml", "--inner_steps 0", "--first_order"),
        ("its_maml", "--inner_steps 0 --inner_steps_test 0", "--inner_lr 0.3"),
        ("its_maml", "--eps_train 0", "--attack_steps_train 7"),
        ("rmaml", "--w_adv 0", "--eps_train 4"),
        ("rmaml", "--w_adv 0", "--adv_loss kl"),
        ("troba", "--adv_loss ce", "--beta 1"),
        ("troba", "--train_attack class", "--temperature 1"),
        ("maml", "--attacks fgsm", "--attack_steps_test 50"),
        ("maml", "--attacks", "--eps_test 4"),
        ("its_maml", "--eval its_maml", "--steps 5"),
        ("its_maml", "--steps 0", "--meta_lr 0.1"),
        ("ridge", "--backbone conv4", "--widths 4 4"),
    ],
)
def test_flag_with_no_effect_is_rejected(method, flags, inactive_flag):
    parse_flags(method, flags)
    with pytest.raises(InputError, match=f"^{inactive_flag.split()[0]} has no effect"):
        parse_flags(method, f"{flags} {inactive_flag}")


def test_attack_flags_apply_to_robust_validation():
    assert parse_flags("its_maml", "--attacks --attack_steps_test 5 --eps_test 4").eps_test == 4


def test_config_rejects_an_unused_value_but_accepts_its_default():
    for config_type, settings in [(maml.Config, {"eps_train": 30}), (its_maml.Config, {"muon_lr": 0.5})]:
        with pytest.raises(InputError, match="has no effect"):
            config_type(**settings)
    settings = maml.Config().to_dict()  # as copied from a results file
    assert maml.Config(**settings).to_dict() == settings


def test_earlier_run_with_an_unused_flag_opens_and_resumes():
    Path("maml.py").write_bytes(read_released_file("41d3fb2", "maml.py"))
    old_script = scripts.import_script("maml.py")  # it declares no unused settings
    flags = make_flags(eps_train=30, resume=True)
    out = old_script.main(common.parse(old_script.Config, flags))["config"]["out"]
    assert maml.main(maml.Config(eval=out))["config"]["eps_train"] == 30
    results = maml.main(common.parse(maml.Config, [*flags, "--steps", "5"]))
    assert (results["config"]["out"], results["steps"]) == (out, 5)


def test_reproduce_passes_each_script_only_its_own_flags(capsys):
    reproduce.main(["its3", "--commands", "--eps_train", "4", "--w_adv", "2"])
    lines = capsys.readouterr().out.splitlines()
    flags_by_method = {line.split()[2]: ("--eps_train 4" in line, "--w_adv 2" in line) for line in lines}
    assert [flags_by_method[name] for name in ("maml", "aq", "rmaml")] == [(False, False), (True, False), (True, True)]
    for flags in ("--only K=6 --beta 1", "--muon_lr 1", "--typo 1"):
        with pytest.raises(InputError, match="is unknown to all of these scripts, or has no effect"):
            reproduce.main(["its3", "--commands", *flags.split()])


def test_sweep_passes_each_script_only_its_own_flags():
    pytest.importorskip("matplotlib")
    sweep.main(["k_train", "1", "--methods", "maml", "aq", "--out", "sweep", *make_flags(steps=1, eps_train=4)])
    values = [common.load_checkpoint(f"sweep/{name}-k_train1")["config"]["eps_train"] for name in ("maml", "aq")]
    assert values == [10, 4]
    with pytest.raises(InputError, match="--eps_train is not a setting of maml"):
        sweep.main(["eps_train", "1", "2", "--methods", "maml", "aq"])


def test_dataclasses_replace_equals_a_new_config_or_raises():
    config = its_maml.Config(dataset="cifarfs", inner_lr=0.1)
    for changes in ({"seed": 1}, {"k_train": 6, "w_adv": 2}, {"eps_test": 4}, {"out": "elsewhere"}):
        assert dataclasses.replace(config, **changes) == its_maml.Config(dataset="cifarfs", inner_lr=0.1, **changes)
    for changes in ({"dataset": "omniglot"}, {"optimizer": "muon"}, {"attack_steps_train": 7}):
        with pytest.raises(InputError, match="dataclasses.replace passed .* construct a new Config"):
            dataclasses.replace(config, **changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("meta_lr", "1e-3"), ("steps", 2.5), ("steps", "10"), ("steps", True), ("first_order", "false")],
        *[("k_test", ("1",)), ("dataset", 3), ("n_way", [5]), ("backbone", ["conv4"]), ("attacks", "fgsm pgd")],
    ],
)
def test_value_of_the_wrong_type_is_rejected(name, value):
    with pytest.raises(InputError, match=f"^--{name} must be [^\n]*$"):
        its_maml.Config(**{name: value})


@pytest.mark.parametrize(("world_size", "cause"), [("2", "RANK.* is not set"), ("two", "must be a positive integer")])
def test_incomplete_distributed_environment_is_rejected(world_size, cause, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match=f"WORLD_SIZE.*{cause}"):
        make_run(out="run")


def test_bf16_training_is_rejected_on_a_cpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    assert "no bfloat16 kernels" in get_cli_error(*make_flags(bf16=True))


@pytest.mark.parametrize(
    ("eps", "steps", "step_size"), [(8 / 255, 10, 2 / 255), (8 / 255, 1, 10 / 255), (0.3, 100, 0.01), (0.3, 1, 0.3)]
)
@pytest.mark.parametrize("attack", [common.pgd, common.ascend])
def test_attack_rejects_units_of_the_0_to_1_scale(attack, eps, steps, step_size):
    with pytest.raises(InputError, match="units of 1/255"):
        attack(torch.sum, torch.full((1, 1, 2, 2), 0.5), None, eps, steps, step_size)


@pytest.mark.parametrize(("eps", "steps", "step_size"), [(0, 1, 0.01), (0.01, 1, 1.25), (0.3, 7, 0.25)])
def test_attack_accepts_the_small_eps_of_a_warm_up(eps, steps, step_size):
    images = torch.full((1, 1, 2, 2), 0.5)
    torch.testing.assert_close(common.pgd(torch.sum, images, None, eps, steps, step_size), images + eps / 255)


@pytest.mark.parametrize("value", [-0.5, 255])
def test_attack_rejects_images_outside_the_unit_range(value):
    with pytest.raises(InputError, match=r"images in \[0, 1\]"):
        common.pgd(torch.sum, torch.tensor([0.5, value]).view(2, 1, 1, 1), None, 8, 1, 1)


def test_attack_runs_under_vmap():
    images = torch.full((3, 2, 1, 2, 2), 0.5)
    adversarial = torch.vmap(lambda x: common.pgd(torch.sum, x, None, 8, 1, 1))(images)
    torch.testing.assert_close(adversarial, images + 8 / 255)


def test_zero_steps_tests_the_initial_weights():
    results = train_and_test(steps=0, out="run")
    expected = common.build_model(make_config()).state_dict()
    torch.testing.assert_close(common.load_checkpoint("run")["model"], expected, atol=0, rtol=0)
    assert (results["steps"], results["tested_step"]) == (0, 0)
    assert train_and_test(steps=2, out="run", resume=True)["steps"] == 2


DIRECTORY_FLAGS = {
    "its_maml": ["--optimizer muon", "--meta_lr 0.001", "--meta_lr 0.003", "--clip 5", "--head zero", "--n_query 9"],
    "troba": ["--inner_lr 1", "--backbone conv4", "--meta_learner fomaml", "--optimizer sgd", "--meta_lr 0.005"],
    "ridge": ["--k_train 2", "--widths 48 96 192 256", "--no-augment", "--n_query 3"],
}


@pytest.mark.slow
@pytest.mark.parametrize("method", DIRECTORY_FLAGS)
def test_default_directories_equal_those_of_release_0_4(method, monkeypatch):

    flags = ["--dataset omniglot", *DIRECTORY_FLAGS[method]]
    commands = [" ".join(selection) for count in (1, 2, 3) for selection in itertools.combinations(flags, count)]
    for path in ("common.py", "data.py", "studies/ridge.py" if method == "ridge" else f"{method}.py"):
        Path(Path(path).name).write_bytes(read_released_file("41d3fb2", path))
    script = (
        f"import common, {method}\nfor flags in {commands}: print(common.parse({method}.Config, flags.split()).out)"
    )
    assert [parse_flags(method, command).out for command in commands] == run_python("-c", script).stdout.split()
