"""The lab runs with its solutions, its checks name each typical mistake, and its lessons come out as its text says."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import PROJECT_ROOT
from torch.func import functional_call, grad

import common
from studies._lib import lab_checks

CELLS = json.loads((PROJECT_ROOT / "docs" / "tutorial.ipynb").read_bytes())["cells"]


def list_sources(cell):
    """A code cell's source, or the solutions in a Markdown cell."""
    source = "".join(cell["source"])
    return [source] if cell["cell_type"] == "code" else re.findall(r"```python\n(.*?)```", source, re.S)


def find_exercise(name, cell_type):
    sources = [source for cell in CELLS if cell["cell_type"] == cell_type for source in list_sources(cell)]
    return next(source for source in sources if f"select_implementation({name})" in source)


def run_exercise(source):
    """Execute one exercise's cell, with the scripts' versions of the other functions."""
    namespace = {name: reference for name, (_, reference) in lab_checks.EXERCISES.items()}
    namespace |= {"torch": torch, "F": F, "functional_call": functional_call, "grad": grad, "common": common}
    exec(
        "from __future__ import annotations\n" + source,
        namespace | {"select_implementation": lab_checks.select_implementation},
    )


@pytest.mark.parametrize("name", lab_checks.EXERCISES)
def test_solution_passes_and_the_stub_is_replaced(name, capsys):
    run_exercise(find_exercise(name, "markdown"))
    assert capsys.readouterr().out.startswith(f"{name}: correct")
    run_exercise(find_exercise(name, "code"))
    assert "not written yet. Until it is correct, the lab uses the scripts' version" in capsys.readouterr().out


UPDATE = "params = {name: p - lr * gradients[name] for name, p in params.items()}"
STEP = "(adversarial + step_size * radius * gradient.sign()).clamp(low, high)"


@pytest.mark.parametrize(
    ("name", "correct", "mistake", "diagnosis"),
    [
        ("adapt", "p - lr", "p + lr", "wrong sign"),
        ("adapt", "lr * gradients", "gradients", "ignores the learning rate"),
        ("adapt", "gradients[name]", "gradients[name].detach()", "inner gradient is detached"),
        ("adapt", "    return params\n", "    return common.detach(params)\n", "θ' is detached"),
        ("adapt", "range(steps)", "range(1)", "only one step"),
        ("adapt", UPDATE, "[p.data.sub_(lr * gradients[name]) for name, p in params.items()]", "in place"),
        (
            "adapt",
            "grad(compute_support_loss)(params)",
            "grad(compute_support_loss)(common.trainable(model))",
            "reuses",
        ),
        ("adapt", "gradients[name]", "gradients", "raises TypeError"),
        ("pgd", "adversarial + step_size", "adversarial - step_size", "wrong sign"),
        ("pgd", STEP, STEP.replace("low, high", "0, 1"), "project onto the eps ball"),
        ("pgd", ".clamp(min=0)", "", r"leave \[0, 1\]"),
        ("pgd", "eps / 255", "eps", "eps is in 1/255"),
        ("pgd", "step_size * radius", "step_size", "fraction of eps"),
        ("pgd", ".sign()", "", "sign of the gradient"),
        ("pgd", "radius * (2 * noise - 1)", "0", "ignores the random start"),
        ("pgd", ".detach()", "", "detach it"),
        ("meta_update", "    optimizer.zero_grad()\n", "", "zero_grad"),
        ("meta_update", "    optimizer.step()\n", "", "optimizer.step"),
        ("meta_update", "loss.backward()", "(-loss).backward()", "wrong sign"),
        ("meta_update", ".mean()", ".sum()", "take the mean"),
        ("meta_update", " + query_loss(adversarial)", "", "this is MAML"),
        ("meta_update", "query_loss(task.query) + ", "", "this is AQ"),
        ("meta_update", "query_loss(adversarial)", "query_loss(task.query)", "both terms use the clean"),
        ("meta_update", "(model, adapted, images)", "(model, params, images)", "classified with θ"),
        ("meta_update", "pgd(query_loss", "pgd(lambda x: F.cross_entropy(model(x), task.query_labels)", "against θ"),
        ("meta_update", "loss.item()", "loss", "Python float"),
    ],
)
def test_check_names_a_typical_mistake(name, correct, mistake, diagnosis, capsys):
    solution = find_exercise(name, "markdown")
    assert correct in solution
    run_exercise(solution.replace(correct, mistake))
    assert re.match(f"{name}: .*{diagnosis}.*Until it is correct", capsys.readouterr().out)


def test_saved_lab_has_its_figures():
    plotting_cells = [cell for cell in CELLS if cell["cell_type"] == "code" and "plt.show()" in "".join(cell["source"])]
    assert len(plotting_cells) >= 5
    assert all(any("image/png" in output.get("data", {}) for output in cell["outputs"]) for cell in plotting_cells)


@pytest.mark.full_network
@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize(
    ("seed", "use_solutions"),
    [
        pytest.param(0, True, marks=pytest.mark.slow),
        *(pytest.param(seed, False, marks=pytest.mark.more_seeds) for seed in (1, 2)),
    ],
)
def test_lessons_come_out_as_the_text_says(seed, use_solutions):
    pytest.importorskip("matplotlib").use("Agg")
    lab = {}
    for cell in CELLS:
        for source in list_sources(cell):
            if cell["cell_type"] == "code" or use_solutions or "select_implementation" not in source:
                exec(source.replace("SEED = 0", f"SEED = {seed}"), lab)
    assert (lab["meta_update"] is not lab_checks.meta_update_reference) == use_solutions
    by_steps = lab["by_steps"]
    assert by_steps["MAML"][0] < 30 and by_steps["MAML"][2] > by_steps["untrained"][2] + 10
    assert lab["cosines"][0.0001] > 0.9 and lab["cosines"][0.01] < 0.7  # over 45 degrees apart
    assert lab["first_order_accuracy"] > 90
    changes = lab["loss_changes"]
    assert changes["first order"] < min(changes["second order"] + 0.1, -0.4) and changes["random"] > -0.2
    dimensions = lab["dimensions"]
    assert dimensions["its_maml.py"] < min(dimensions["MAML"], dimensions["with 6 shots"])
    assert dimensions["untrained"] > 2 * dimensions["with 6 shots"]
    assert lab["your_losses"][:3] == pytest.approx(lab["script_losses"][:3], rel=1e-3)
    by_eps = lab["by_eps"]
    assert min(curve[0] for curve in by_eps.values()) > 90  # robustness costs little on glyphs
    assert min(by_eps["yours"][2], by_eps["its_maml.py"][2]) > by_eps["MAML"][2] + 20
    assert by_eps["yours"] == pytest.approx(by_eps["its_maml.py"], abs=10)
    clean = {name: accuracies[0] for name, accuracies in lab["published"].items()}
    assert [round(clean[name] - clean["R-MAML"]) for name in ("MAML", "ITS-MAML, 2 shots", "ITS-MAML, 6 shots")] == [
        8,
        1,
        2,
    ]
    assert lab["published_dimensions"] == [109, 39, 52, 82]
    assert lab["saturated"][-1] > lab["fixed"][-1] + 30
    assert all(fixed <= original + 5 for fixed, original in zip(lab["fixed"], by_eps["MAML"], strict=True))
