"""studies/standalone.py is its_maml.py in one file."""

import ast
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROJECT_ROOT, MetaStep, compute_relative_error

import common
import data
import its_maml
from studies import standalone

pytestmark = pytest.mark.full_network

PAPER = {"channels": 3, "image_size": 32, "n_way": 5, "n_query": 15, "inner_steps": 5, "inner_steps_test": 10}


def copy_to_standalone(model):
    network = standalone.make_network().double()
    network.load_state_dict(dict(zip(network.state_dict(), model.state_dict().values(), strict=True)))
    return network


@pytest.mark.parametrize(
    ("method", "shots", "weights"),
    [("its_maml", 2, (1, 1)), ("rmaml", 1, (1, 1)), ("aq", 1, (0, 1)), ("maml", 1, (1, 0))],
)
def test_standalone_loss_and_gradient_equal_the_scripts(method, shots, weights):
    step = MetaStep(method, meta_batch=1, eps_train=10, **PAPER)
    network = copy_to_standalone(step.model)
    loss = standalone.task_loss(network, step.task, 0.5 if step.noise is None else step.noise, *weights)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))])
    assert step.config.k_train == shots and loss.item() == pytest.approx(
        float(sum(step.compute_losses().values())), rel=1e-10
    )
    assert compute_relative_error(gradient, step.compute_gradient()) < 1e-8


@pytest.mark.slow
def test_standalone_accuracies_equal_the_scripts():
    step = MetaStep(meta_batch=3, k_train=1, attacks=("pgd",), attack_steps_test=10, eps_test=8, **PAPER)
    common.restore_model(step.model, common.load_checkpoint("its_maml"))
    network, expected = copy_to_standalone(step.model), step.compute_scores()
    actual = [standalone.compute_accuracies(network, *common.pick((step.tasks, step.noises), i)) for i in range(3)]
    assert torch.equal(torch.stack(actual), torch.stack([expected["clean"], expected["pgd"]], 1))
    assert (expected["clean"] > expected["pgd"]).all() and expected["pgd"].any()


def test_standalone_constants_and_split_equal_the_scripts():
    config = its_maml.Config(dataset="cifarfs")
    names = ["n_way", "n_query", "meta_batch", "meta_lr", "inner_lr", "inner_steps", "inner_steps_test"]
    constants = ["WAYS", "QUERIES", *map(str.upper, names[2:])]
    assert [getattr(standalone, name) for name in constants] == [getattr(config, name) for name in names]
    assert (config.eps_train / 255, config.eps_test / 255) == (standalone.EPS_TRAIN, standalone.EPS_TEST)
    held_out = [standalone.VAL_CLASSES.split(), standalone.TEST_CLASSES.split()]
    assert held_out == [names.split() for names in data.HELD_OUT_CLASSES["cifarfs"]]


def test_standalone_is_short_and_imports_no_project_module():
    source = (PROJECT_ROOT / "studies" / "standalone.py").read_text(encoding="utf-8")
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert len(source.splitlines()) <= 210 and packages - sys.stdlib_module_names == {"torch", "torchvision"}


def test_standalone_trains_tests_and_saves_its_weights(monkeypatch, capsys):
    def write_cifar(root, download):  # each image is filled with its class's number
        labels = list(range(42)) * 9
        part = {"data": np.uint8(labels).repeat(3072).reshape(-1, 3072), "fine_labels": labels}
        Path(root, "cifar-100-python").mkdir(parents=True)
        for name, content in {"train": part, "test": part, "meta": {"fine_label_names": names}}.items():
            Path(root, "cifar-100-python", name).write_bytes(pickle.dumps(content))

    def sample_task(split, shots):
        sampled_classes[shots] = {names[i] for i in split.unique()}
        return sample(split, shots)

    names, sampled_classes, sample = (
        [*"abcdef", *" ".join(data.HELD_OUT_CLASSES["cifarfs"]).split()],
        {},
        standalone.sample_task,
    )
    monkeypatch.setattr(standalone, "CIFAR100", write_cifar)
    monkeypatch.setattr(standalone, "sample_task", sample_task)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(sys, "argv", ["standalone.py", "--steps", "1", "--test_tasks", "2", "--data_root", "here"])
    standalone.main()
    assert sampled_classes == {2: set("abcdef"), 1: set(standalone.TEST_CLASSES.split())}
    output = capsys.readouterr().out
    assert "accuracy under PGD: " in output
    weights = Path("weights.pt").read_bytes()
    with pytest.raises(SystemExit):
        standalone.main()
    assert Path("weights.pt").read_bytes() == weights
    monkeypatch.setattr(standalone, "train_model", None)
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--eval", "weights.pt", "--seed", "1"])
    standalone.main()
    assert capsys.readouterr().out == output


def test_standalone_help_shows_the_defaults(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["standalone.py", "--help"])
    with pytest.raises(SystemExit):
        standalone.main()
    assert "steps of the outer loop (default: 30000)" in capsys.readouterr().out
