"""Checks of the fast path and of its fallback. test_fast_path.py runs them on a CPU, and test_cuda.py on a GPU."""

import random
import re
import sys
from contextlib import ExitStack

import torch
from helpers import TRACED_SETTINGS, MetaStep, compute_relative_error, make_smooth_encoder
from torch import nn
from torch.func import functional_call, grad

import common

CAUSES = {  # each unsupported edit of task_loss, with a pattern for the cause that the fallback names
    "print": "print",
    "item": "stores a tensor|mutates|reads a tensor's value",
    "breakpoint": "breakpoint",
    "list of losses": "stores a tensor|mutates",
    "counter": "mutates",
    "changing weight": r"config\.w_adv changed 3 times.*0-d tensor",
    "tensor on another device": "several devices",
    "random sample": "global random generator",
    "in-place update": "in place",
    "update through .data": r"Tensor\.data",
    "in-place clamp with no effect yet": "in place",
    "late hook": "stores a tensor|mutates",
    "late global hook": "global module hook",
    "out of memory": "out of memory",
    "custom autograd function": r"autograd\.Function",
}
CUDA_CAUSES = {"implicit synchronization": "synchroniz", "explicit synchronization": "synchroniz"}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def make_edits(device, monkeypatch, side_effects):
    """Each edit returns the weight of the loss or None, and appends whatever else it does to `side_effects`."""
    count = torch.zeros((), device=device)
    foreign_tensor = torch.ones((), device="cpu" if device.type == "cuda" else "meta")
    monkeypatch.setattr(sys, "breakpointhook", lambda: side_effects.append("stopped"))
    side_effects.append(0)

    def increment_counter(loss, config):
        side_effects[0] += 1

    def solve_with_synchronization(x):
        return torch.linalg.solve(1 + x.view(1, 1), 2 + x.view(1))[0]

    return {
        "print": lambda loss, config: print("a task"),
        "item": lambda loss, config: side_effects.append(loss.item()),
        "breakpoint": lambda loss, config: breakpoint(),
        "list of losses": lambda loss, config: side_effects.append(loss.detach()),
        "counter": increment_counter,
        "changing weight": lambda loss, config: config.w_adv,
        "tensor on another device": lambda loss, config: (2 * foreign_tensor).ndim + 1,
        "random sample": lambda loss, config: torch.rand((), device=device),
        "in-place update": lambda loss, config: count.add_(1).clone(),
        "update through .data": lambda loss, config: count.data.add_(1).clone(),
        "in-place clamp with no effect yet": lambda loss, config: count.clamp_(max=1) + 1,
        "custom autograd function": lambda loss, config: grad(Cube.apply)(loss),
        "implicit synchronization": lambda loss, config: grad(solve_with_synchronization)(count),  # as in `adapt`
        "explicit synchronization": lambda loss, config: torch.cuda.synchronize(),
    }


def compute_gradients(edit_name, device, monkeypatch, **settings):
    """The gradients and losses of a few steps with an edited task_loss, and its side effects."""
    step = MetaStep(on=device, meta_batch=4, **settings)
    side_effects = []
    outputs = []
    edit = make_edits(device, monkeypatch, side_effects).get(edit_name, lambda loss, config: None)

    def task_loss(model, params, task, noise, config):
        loss = functional_call(model, params, task.query).square().mean()
        weight = edit(loss, config)
        return {"loss": loss if weight is None else weight * loss}

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def record_output(layer, _, output):
        side_effects.append(output.detach().sum())

    with ExitStack() as hooks, monkeypatch.context() as patch:
        if edit_name == "out of memory":
            patch.setattr(common, "run_forward_backward", raise_out_of_memory)
        for index in range(5 if edit_name == "changing weight" else 2):
            step.config.w_adv = 1.0 + index
            if (edit_name, index) == ("late hook", 1):
                step.model.encoder[1].register_forward_hook(record_output)
            if (edit_name, index) == ("late global hook", 1):
                hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(record_output))
            losses = step.learner.backward(task_loss, step.tasks, None)
            outputs += [step.model.encoder[0].weight.grad.flatten(), losses["loss"][None]]
            step.sample_next()
    return torch.cat(outputs), [x if isinstance(x, str) else round(float(x), 6) + 0 for x in side_effects]


def check_training_falls_back(edit_name, device, monkeypatch, capsys):
    expected, expected_side_effects = compute_gradients(edit_name, device, monkeypatch)
    expected_stdout = capsys.readouterr().out
    actual, side_effects = compute_gradients(edit_name, device, monkeypatch, **TRACED_SETTINGS)
    captured = capsys.readouterr()
    assert compute_relative_error(actual, expected) < 1e-10  # so no step was lost or counted twice
    assert (side_effects, captured.out) == (expected_side_effects, expected_stdout)
    cause = (CAUSES | CUDA_CAUSES)[edit_name]
    assert re.fullmatch(f"note: falling back to the eager loop in training.*({cause}).*\n", captured.err)


def check_retry_has_the_same_random_state(device, capsys):
    def sample_in_task_loss(**settings):
        def task_loss(model, params, task, *_):
            sample = torch.rand(()).to(device) + random.random()
            features = functional_call(model, params, task.query, {"features": True})
            return {"loss": features.sum(), "metric/sample": sample}

        step = MetaStep(on=device, dtype=torch.float32, channels=3, **settings)  # cuDNN has no channels-last float64
        # `view` fails on channels-last tensors.
        step.model.encoder[0].register_forward_hook(lambda _, __, output: output.view(-1).view_as(output))
        random.seed(0)
        return step.learner.backward(task_loss, step.tasks, None)["metric/sample"]

    assert sample_in_task_loss(**TRACED_SETTINGS) == sample_in_task_loss(plain=False) == sample_in_task_loss()
    assert capsys.readouterr().err.count("eager loop") == 2


def check_third_derivative_falls_back(device, capsys):
    def task_loss(model, params, task, *_):
        def compute_gradient_norm(images):
            return grad(lambda x: functional_call(model, params, x).sin().sum())(images).square().sum()

        return {"loss": grad(compute_gradient_norm)(task.query).square().sum()}

    def compute_gradient(**settings):
        return MetaStep(encoder=make_one_block, on=device, **settings).force_tracing().compute_gradient(task_loss)

    assert compute_relative_error(compute_gradient(plain=False), compute_gradient()) < 1e-8
    assert "third derivative" in capsys.readouterr().err


def check_wrong_graph_falls_back(device, monkeypatch, capsys):
    """Without the check for subgraphs, the comparison with the eager loop must detect the dropped terms."""

    def task_loss(model, params, task, *_):
        def compute_loss(params):
            return Cube.apply(functional_call(model, params, task.query)).mean()

        return {"loss": compute_loss(params) + sum(g.square().sum() for g in grad(compute_loss)(params).values())}

    def compute_gradient(**settings):
        return MetaStep(encoder=make_one_block, on=device, **settings).force_tracing().compute_gradient(task_loss)

    monkeypatch.setattr(common, "check_no_subgraphs", lambda _: None)
    assert compute_relative_error(compute_gradient(plain=False), compute_gradient()) < 1e-8
    assert "the traced gradients differ from the eager loop's" in capsys.readouterr().err


def check_tensor_settings_stay_traced(device, capsys):
    settings = {"on": device, "inner_steps": 1}
    eager = MetaStep(**settings)
    fast = MetaStep(**TRACED_SETTINGS, **settings)
    for index in range(5):
        for name, value in {"w_adv": 0.2 * index, "inner_lr": 0.01 * (index + 1), "eps_train": 0.1 + index}.items():
            setattr(eager.config, name, value)
            setattr(fast.config, name, torch.tensor(value, dtype=torch.float64, device=device))
        assert compute_relative_error(fast.compute_gradient(), eager.compute_gradient()) < 1e-8
    assert fast.executor.graph_cache and capsys.readouterr().err == ""


def make_one_block(channels):
    """An encoder with common.BatchNorm, which has a custom derivative in CUDA graphs."""
    return nn.Sequential(nn.Conv2d(channels, 4, 7, 7), common.BatchNorm(4), nn.Tanh())


def evaluate_nine_tasks(device, monkeypatch, transform_support=None, **settings):
    """The accuracies on nine test tasks, and the plan that computed them."""
    step = MetaStep(on=device, dtype=torch.float32, **settings).force_tracing()
    plans = []
    evaluate_tasks = common.evaluate_tasks

    def adapt(model, params, images, *arguments):
        return step.module.adapt(model, params, transform_support(images) if transform_support else images, *arguments)

    def record_plan(*args, plan, **kwargs):
        plans.append(plan)
        return evaluate_tasks(*args, plan=plan, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(common, "evaluate_tasks", record_plan)
        return step.executor.evaluate(step.model, adapt, step.config, {}, step.learner.split, 1, 9), plans[-1]


def check_tests_equal_eager(bn, device, monkeypatch):
    settings = {"encoder": make_smooth_encoder, "bn": bn, "n_query": 10, "eps_test": 2, "inner_lr": 0.5}
    accuracies, plan = evaluate_nine_tasks(device, monkeypatch, plain=False, **settings)
    torch.testing.assert_close(accuracies, evaluate_nine_tasks(device, monkeypatch, **settings)[0])
    assert len(accuracies["worst"].unique()) > 3
    return plan


def check_tests_fall_back(edit_name, device, monkeypatch, capsys):
    def evaluate(**settings):
        side_effects = []
        edit = make_edits(device, monkeypatch, side_effects)[edit_name]

        def transform_support(images):
            weight = edit(images.mean(), None)
            return images if weight is None else weight * images

        accuracies, plan = evaluate_nine_tasks(device, monkeypatch, transform_support, attacks=(), **settings)
        return accuracies["clean"].tolist(), plan, list(map(str, side_effects)), capsys.readouterr()

    *expected, expected_output = evaluate()
    *actual, output = evaluate(plain=False)
    assert actual == expected and output.out == expected_output.out and output.err.count("eager loop in tests") == 1


def check_traced_once(method, device, capsys, cuda_graph_count=0, **settings):
    """With default flags, a script is traced once, and its graph then takes new tasks and weights."""
    settings = {"on": device, "meta_batch": 3, "inner_steps": 1, "attack_steps_train": 1} | settings
    eager = MetaStep(method, **settings)
    fast = MetaStep(method, **TRACED_SETTINGS | settings).force_tracing()
    for _ in range(3):
        assert compute_relative_error(fast.compute_gradient(), eager.compute_gradient()) < 1e-8
        for step in (eager, fast):
            step.sample_next()
            for p in step.params.values():
                p *= 0.9
    assert len(fast.executor.graph_cache) == 1 + cuda_graph_count and capsys.readouterr().err == ""


def check_script_does_not_fall_back(method, device, capsys, **settings):
    """In float32 or bfloat16, rounding must not make the comparison with the eager loop fail."""
    step = MetaStep(method, dtype=torch.float32, on=device, channels=3, plain=False, **settings).force_tracing()
    assert step.compute_gradient().isfinite().all()
    assert step.executor.graph_cache and capsys.readouterr().err == ""
