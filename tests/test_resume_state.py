"""A checkpoint holds everything that the run depends on, and the loop behaves as in PyTorch."""

import os
import random
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import TRACED_SETTINGS, compute_relative_error, finish_run, load_weights, make_config, make_run, train_step
from torch import nn

import common
import its_maml
import studies
from data import InputError

SHORT_SETTINGS = {"attacks": (), "select": "clean", "inner_steps": 1, "meta_batch": 1}


def set_weight_once(run, step):
    if step == 2:
        run.config.w_adv = 5.0


def decay_meta_lr(run, step):
    run.config.meta_lr *= 0.5


def create_and_decay_tensor(run, step):
    if step == 1:
        run.config.inner_lr = torch.tensor(0.1)
    run.config.inner_lr.mul_(0.7)


def raise_test_steps(run, step):
    if step == 1:
        run.config.inner_steps_test += 1


def sample_weights(run, step):
    run.config.w_adv = np.random.beta(1, 1)
    run.config.w_clean = random.random()


@pytest.mark.parametrize(
    "edit", [set_weight_once, decay_meta_lr, create_and_decay_tensor, raise_test_steps, sample_weights]
)
@pytest.mark.slow
def test_run_that_changes_settings_resumes_exactly(edit):
    def train_until(out, stop_step=None):
        run = make_run(**SHORT_SETTINGS, steps=6, val_every=3, out=out, resume=True)
        for step in run.steps():
            if step == stop_step:
                return None
            edit(run, step)
            train_step(run)
        return run.test()

    expected = train_until("single")
    train_until("resumed", stop_step=4)
    assert train_until("resumed")["results"] == expected["results"]
    assert torch.equal(load_weights("resumed/last.pt"), load_weights("single/last.pt"))


@pytest.mark.parametrize("use_tensor", [False, True])
@pytest.mark.parametrize("best_step", [2, 4])
def test_every_test_uses_the_settings_of_the_best_checkpoint(best_step, use_tensor, monkeypatch):
    def run_script(config):
        run = common.Run(config, its_maml.adapt)
        if use_tensor:
            config.inner_lr = torch.tensor(0.0)
        for _ in run.steps():
            config.inner_lr += 0.03125
            train_step(run)
        return run.test(), float(config.inner_lr)

    monkeypatch.setattr(common.Run, "_compute_val_score", lambda run: (run.step == best_step, {}))
    results, inner_lr = run_script(make_config(**SHORT_SETTINGS, inner_lr=0, val_every=2, out="run"))
    assert inner_lr == 0.03125 * best_step == results["changed_settings"]["inner_lr"]["current"]
    eval_results, eval_inner_lr = run_script(its_maml.Config(eval="run", device="cpu"))
    assert (eval_results["results"], eval_inner_lr) == (results["results"], inner_lr)
    assert results["config"]["inner_lr"] == eval_results["config"]["inner_lr"] == 0
    assert studies.load("run", script="its_maml").config.inner_lr == inner_lr


def test_setting_changed_after_the_loop_is_tested_and_saved():
    run = make_run(**SHORT_SETTINGS, out="run")
    for _ in run.steps():
        train_step(run)
    run.config.inner_lr = 0.2
    run.config.inner_steps_test = 3
    results = run.test()
    assert its_maml.main(its_maml.Config(eval="run", device="cpu"))["results"] == results["results"]
    assert (run.config.inner_lr, its_maml.Config(eval="run", inner_steps_test=2).inner_steps_test) == (0.2, 2)


def test_parameter_outside_the_model_is_resumed_and_tested():
    def run_script(stop_step=None, **settings):
        log_lr = nn.Parameter(torch.tensor(-3.0))

        def adapt(model, params, *arguments):
            adapted = its_maml.adapt(model, params, *arguments)
            return {name: p + 100 * log_lr.exp() * (adapted[name] - p) for name, p in params.items()}

        def task_loss(model, params, task, noise, config):
            adapted = adapt(model, params, task.support, task.support_labels, 1, config)
            logits = torch.func.functional_call(model, adapted, task.query)
            return {"clean": nn.functional.cross_entropy(logits, task.query_labels)}

        run = common.Run(make_config(**SHORT_SETTINGS, val_every=2, **settings), adapt)
        run.optimizer.add_param_group({"params": [log_lr], "lr": 0.3})
        for step in run.steps():
            if step == stop_step:
                return None
            train_step(run, task_loss)
        return run.test()["results"], log_lr.item()

    expected = run_script(out="single")
    run_script(stop_step=3, out="resumed")
    assert run_script(out="resumed", resume=True) == run_script(eval="single") == expected and expected[1] != -3


def test_seed_determines_python_and_numpy_samples_at_each_step():
    def collect_samples(seed, out):
        run = make_run(**SHORT_SETTINGS, steps=2, seed=seed, out=out)
        return [random.random(), np.random.rand()] + [
            x for _ in run.steps() for x in (random.random(), np.random.rand())
        ]

    first = collect_samples(0, "first")
    assert first == collect_samples(0, "second") and len({*first, *collect_samples(1, "third")}) == 12


@dataclass
class State:
    value: object

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("value", [np.zeros(2), {np.int64(1): 1}, State(1), lambda: 1])
def test_kept_state_that_cannot_be_loaded_is_rejected_at_once(value):
    run = make_run(out="run")
    run.keep(history=State(value))
    with pytest.raises(InputError, match=r"run.keep\(history=\) cannot be loaded safely"):
        next(run.steps())
    assert not os.path.exists("run/last.pt")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("has_handler", [False, True])
def test_user_signal_saves_and_stops_unless_handled(name, has_handler, request):
    number = getattr(signal, name)
    handled = []
    previous = signal.signal(number, (lambda *_: handled.append(name)) if has_handler else signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, previous))
    run = make_run(**SHORT_SETTINGS, out="run")
    exit_code = None
    try:
        for step in run.steps():
            if step == 2:
                signal.raise_signal(number)
    except SystemExit as error:
        exit_code = error.code
    outcome = (exit_code, common.load_checkpoint("run/last.pt")["step"], handled)
    assert outcome == ((None, 4, [name]) if has_handler else (128 + number, 2, []))


def flatten_gradients(run):
    return torch.cat([p.grad.flatten() for p in run.model.parameters()])


def backward_new_tasks(run, task_loss=its_maml.task_loss):
    tasks = run.sample_tasks()
    run.backward(task_loss, tasks, run.rand_like(tasks.query))
    return flatten_gradients(run)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("path", ["eager", "traced", "fallback"])
@pytest.mark.slow
def test_two_backward_calls_equal_one_with_twice_the_tasks(path):
    def print_and_compute(*arguments):
        print("a task")
        return its_maml.task_loss(*arguments)

    large_run = make_run(meta_batch=4, inner_steps=1, out="large")
    large_steps = large_run.steps()
    next(large_steps)
    run = make_run(meta_batch=2, inner_steps=1, out="small", **({} if path == "eager" else TRACED_SETTINGS))
    for _ in run.steps():
        backward_new_tasks(run)
        gradient = backward_new_tasks(run, print_and_compute if path == "fallback" else its_maml.task_loss)
        break
    assert compute_relative_error(gradient / 2, backward_new_tasks(large_run)) < 1e-4
    assert run.executor.fallback_phases == ({"training"} if path == "fallback" else set())


@pytest.mark.parametrize(("stepped", "factor"), [("run", 1), ("other", 1), ("unrelated", 2), ("zero_grad", 1)])
def test_optimizer_step_ends_gradient_accumulation(stepped, factor):
    run = make_run(**SHORT_SETTINGS, meta_lr=0, steps=2)
    actions = {
        "run": lambda: run.optimizer.step(),
        "other": torch.optim.SGD(run.model.head.parameters(), 0).step,
        "unrelated": torch.optim.SGD([nn.Parameter(torch.ones(1))], 0).step,
        "zero_grad": run.optimizer.zero_grad,
    }
    for _ in run.steps():
        tasks = run.sample_tasks()
        noise = run.rand_like(tasks.query)
        run.backward(its_maml.task_loss, tasks, noise)
        first_gradient = flatten_gradients(run)
        actions[stepped]()
        run.backward(its_maml.task_loss, tasks, noise)
        torch.testing.assert_close(flatten_gradients(run), factor * first_gradient)


def test_gradient_from_the_scripts_own_backward_is_kept():
    run = make_run(**SHORT_SETTINGS, steps=2)
    for _ in run.steps():
        (100 * run.model.head.bias.sum()).backward()
        backward_new_tasks(run)  # its gradient for the bias sums to 0
        assert run.model.head.bias.grad.mean().item() == pytest.approx(100)
        run.optimizer.step()


def test_muon_step_calls_a_closure_and_clips_its_gradient():
    run = make_run(**SHORT_SETTINGS, optimizer="muon", steps=1)

    def compute_loss():
        loss = 1000 * run.model.head.bias.sum()
        loss.backward()
        return loss

    for _ in run.steps():
        assert run.optimizer.step(compute_loss) == 0
    assert (run.model.head.bias < 0).all() and run.model.head.bias.grad.norm().item() == pytest.approx(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.rand(2), r"call run.sample_tasks\(\) before"),
        (lambda run: run.log({"loss": 1.0}), "inside the loop"),
        (lambda run: run.test(), "after the loop"),
        (lambda run: run.keep(count=3), "needs state_dict"),
        (lambda run: [run.keep(state=State(1)) for _ in run.steps()], "before the loop"),
        (lambda run: (finish_run(run), next(run.steps())), "ends a run"),
        (lambda _: make_run(steps=0, out="other").sample_tasks(), "needs the training split"),
    ],
)
def test_call_in_the_wrong_order_raises(call, message):
    with pytest.raises(InputError, match=message):
        call(make_run(**SHORT_SETTINGS, steps=1))
