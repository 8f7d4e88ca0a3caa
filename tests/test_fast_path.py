"""The default execution path on a CPU, and its fallback to the eager loop. test_cuda.py checks the same on a GPU."""

import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import fallback_checks
import pytest
import torch
from helpers import (
    CPU,
    PROJECT_ROOT,
    TRACED_SETTINGS,
    Lambda,
    MetaStep,
    compute_relative_error,
    load_weights,
    make_run,
    make_smooth_encoder,
    run_python,
    train_step,
)
from torch import nn
from torch.func import functional_call

import common
from data import InputError
from studies._lib import scripts

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.full_network
@pytest.mark.parametrize(
    "method",
    [m if m == "its_maml" else pytest.param(m, marks=pytest.mark.slow) for m in (*scripts.METHODS, "protonet")],
)
def test_script_is_traced_once(method, capsys):
    fallback_checks.check_traced_once(method, CPU, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "bf16"), [("adml", True), ("troba", True), ("troba", False)])
def test_rounding_does_not_cause_a_fallback(method, bf16, capsys):
    settings = {"bf16": bf16, "inner_steps": 1, "attack_steps_train": 1}
    fallback_checks.check_script_does_not_fall_back(method, CPU, capsys, **settings)


def make_unusual_encoder(channels):
    return nn.Sequential(
        *(nn.Conv2d(channels, 4, 3, padding="same"), nn.BatchNorm2d(4, affine=False), nn.GELU()),
        *(nn.Conv2d(4, 4, 3, 2, dilation=2, groups=2), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
        *(nn.Flatten(), nn.Linear(576, 8), nn.LayerNorm(8), nn.BatchNorm1d(8)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "resnet12", "image_size": 16, "n_query": 1, "n_way": 2, "meta_batch": 2},
        {"encoder": make_unusual_encoder},
        {"first_order": True},
        {"inner_steps": 0},
    ],
)
def test_other_encoders_and_inner_loops_are_traced_once(settings, capsys):
    fallback_checks.check_traced_once("maml", CPU, capsys, **settings)


@pytest.mark.slow
def test_traced_bf16_equals_untraced_bf16(capsys):
    settings = {"encoder": make_smooth_encoder, "dtype": torch.float32, "inner_steps": 1, "bf16": True, "plain": False}
    traced = MetaStep(**settings).force_tracing()
    assert torch.equal(traced.compute_gradient(), MetaStep(**settings).compute_gradient())
    assert traced.executor.graph_cache and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("core_count", "task_count", "thread_count", "cores_per_thread"), [(2, 5, 2, 1), (8, 4, 4, 2), (7, 3, 3, 2)]
)
def test_cores_are_divided_among_task_threads(core_count, task_count, thread_count, cores_per_thread, monkeypatch):
    def record_thread(*args):
        if threading.current_thread() is not threading.main_thread():  # which runs the checks
            cores_by_thread[threading.current_thread()] = torch.get_num_threads()
            time.sleep(0.1)  # otherwise one thread would take all tasks
        return run_forward_backward(*args)

    cores_by_thread = {}
    run_forward_backward = common.run_forward_backward
    monkeypatch.setattr(common, "run_forward_backward", record_thread)
    torch.set_num_threads(core_count)
    step = MetaStep(**TRACED_SETTINGS, meta_batch=task_count)
    external = torch.ones((), requires_grad=True)
    step.learner.backward(lambda *_: {"loss": 3 * external}, step.tasks, None)
    torch.set_num_threads(2)
    assert list(cores_by_thread.values()) == [cores_per_thread] * thread_count
    assert float(external.grad) == pytest.approx(3)


@pytest.mark.parametrize("edit_name", fallback_checks.CAUSES)
@pytest.mark.slow
def test_training_falls_back_and_names_the_cause(edit_name, monkeypatch, capsys):
    fallback_checks.check_training_falls_back(edit_name, CPU, monkeypatch, capsys)


def test_wrong_graph_falls_back(monkeypatch, capsys):
    fallback_checks.check_wrong_graph_falls_back(CPU, monkeypatch, capsys)


def test_graph_with_a_wrong_loss_on_the_second_task_falls_back(capsys):
    def task_loss(model, params, task, noise, config):
        offset = noise if torch.compiler.is_compiling() else 0 * noise
        return {"loss": functional_call(model, params, task.query).square().mean() + offset}

    step = MetaStep(**TRACED_SETTINGS)
    step.learner.backward(task_loss, step.tasks, torch.tensor([0.0, 1.0]))
    assert "the traced losses differ" in capsys.readouterr().err


@pytest.mark.slow
def test_tensor_settings_stay_on_the_fast_path(capsys):
    fallback_checks.check_tensor_settings_stay_traced(CPU, capsys)


def test_retry_has_the_same_random_state(capsys):
    fallback_checks.check_retry_has_the_same_random_state(CPU, capsys)


@pytest.mark.parametrize("name", ["margin", "metric/margin"])
@pytest.mark.parametrize("settings", [{}, TRACED_SETTINGS])
def test_non_scalar_term_raises(name, settings):
    def task_loss(model, params, task, *_):
        margins = common.margins(functional_call(model, params, task.query), task.query_labels)
        return {"loss": margins.mean(), name: margins}

    with pytest.raises(InputError, match=rf"'{name}' of task_loss must be a scalar tensor, not of shape \(9,\)"):
        MetaStep(**settings).compute_gradient(task_loss)


@pytest.mark.parametrize(
    "missing_api",
    [
        "torch._C._functorch.pop_dynamic_layer_stack",
        "torch.nn.modules.module._has_any_global_hook",
        "torch._dynamo.config.patch",
        "",
    ],
)
def test_unavailable_tracing_falls_back(missing_api, monkeypatch, capsys):
    expected = MetaStep("maml").compute_gradient()
    step = MetaStep("maml", **TRACED_SETTINGS)
    if missing_api.endswith("patch"):
        monkeypatch.setattr(type(torch._dynamo.config), "patch", None)
    elif missing_api:
        monkeypatch.delattr(missing_api)
    else:
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert compute_relative_error(step.compute_gradient(), expected) < 1e-8
    assert capsys.readouterr().err.count("eager loop in training") == 1


@pytest.mark.slow
def test_import_needs_no_private_pytorch_api(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    remove = "del torch._C._functorch.pop_dynamic_layer_stack, torch.utils._pytree.tree_map_only"
    process = run_python("-c", f"import torch; {remove}; import its_maml")
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_changing_setting_is_traced_three_times(monkeypatch):
    graphs = []
    monkeypatch.setattr(common, "check_no_subgraphs", graphs.append)
    fallback_checks.compute_gradients("changing weight", CPU, monkeypatch, **TRACED_SETTINGS)
    assert len(graphs) == 3


def test_autocast_around_the_step_takes_effect():
    def compute_gradient(step):
        with torch.autocast("cpu"):
            return step.compute_gradient()

    settings = {"method": "maml", "encoder": make_smooth_encoder, "dtype": torch.float32, "inner_steps": 0}
    actual = compute_gradient(MetaStep(**TRACED_SETTINGS, **settings).force_tracing())
    assert compute_relative_error(actual, compute_gradient(MetaStep(**settings))) < 1e-6


@pytest.mark.slow
@pytest.mark.full_network
def test_extended_untraced_run_equals_a_traced_run():
    def train_until(out, steps, stop_step):
        run = make_run("maml", plain=False, steps=steps, inner_steps=1, out=out, resume=True, val_every=2, meta_batch=3)
        for step in run.steps():
            if step == stop_step:
                break
            train_step(run)
        return bool(run.executor.graph_cache)

    was_traced = [train_until("resumed", 2, None), train_until("resumed", 999, 5), train_until("single", 999, 5)]
    assert was_traced == [False, True, True]
    assert torch.equal(load_weights("resumed/last.pt"), load_weights("single/last.pt"))


@pytest.mark.parametrize("use_tensor", [False, True])
@pytest.mark.slow
def test_run_with_an_annealed_setting_resumes_exactly(use_tensor, capsys):
    def task_loss(model, params, task, noise, config):
        return {"loss": config.w_adv * functional_call(model, params, task.query).square().mean()}

    for out, stop_step in [("resumed", 5), ("resumed", 9), ("single", 9)]:
        run = make_run(**TRACED_SETTINGS, out=out, resume=True, val_every=4, attacks=(), select="clean")
        if use_tensor:
            run.config.w_adv = torch.tensor(1.0)
        for step in run.steps():
            if step == stop_step:
                break
            run.config.w_adv *= 0.9
            train_step(run, task_loss)
    assert torch.equal(load_weights("resumed/last.pt"), load_weights("single/last.pt"))
    assert ("eager loop" in capsys.readouterr().err) != use_tensor


@pytest.mark.parametrize("bn", ["batch", "support"])
@pytest.mark.slow
def test_evaluation_on_threads_equals_eager(bn, monkeypatch):
    assert fallback_checks.check_tests_equal_eager(bn, CPU, monkeypatch).thread_count == 2


@pytest.mark.parametrize("edit_name", ["print", "list of losses", "counter", "random sample"])
@pytest.mark.slow
def test_evaluation_falls_back(edit_name, monkeypatch, capsys):
    fallback_checks.check_tests_fall_back(edit_name, CPU, monkeypatch, capsys)


def test_evaluation_falls_back_if_a_replica_calls_the_original(monkeypatch, capsys):
    def make_encoder(channels):
        conv = nn.Conv2d(channels, 4, 7, 7)
        layer = Lambda(lambda x: conv(x))
        layer.conv = conv
        return layer

    _, plan = fallback_checks.evaluate_nine_tasks(CPU, monkeypatch, plain=False, encoder=make_encoder, attacks=())
    assert plan.is_eager and "the original's parameters" in capsys.readouterr().err


@pytest.mark.parametrize(("module", "is_eager"), [(nn.Conv2d(1, 1, 1, bias=False), True), (nn.Tanh(), False)])
@pytest.mark.slow
def test_evaluation_falls_back_for_an_external_module_with_state(module, is_eager, monkeypatch, capsys):
    def transform_support(images):
        return functional_call(module, {name: images.new_ones(1, 1, 1, 1) for name in module.state_dict()}, images)

    _, plan = fallback_checks.evaluate_nine_tasks(CPU, monkeypatch, transform_support, plain=False, attacks=())
    assert plan.is_eager == is_eager == ("Conv2d that is not a submodule" in capsys.readouterr().err)


def test_support_statistics_can_be_traced(capsys):
    def make_encoder(channels):
        return nn.Sequential(
            *(nn.Conv2d(channels, 4, 7, 7), nn.BatchNorm2d(4), nn.Tanh()),
            Lambda(lambda x: nn.functional.batch_norm(x, None, None, None, None, True, 0.1)),  # no eps
        )

    def task_loss(model, params, task, *_):
        return {"loss": common.make_predictor(model, params, task.support, "support")(task.query).square().mean()}

    actual = MetaStep(encoder=make_encoder, plain=False).force_tracing().compute_gradient(task_loss)
    assert compute_relative_error(actual, MetaStep(encoder=make_encoder).compute_gradient(task_loss)) < 1e-8
    assert capsys.readouterr().err == ""


def test_error_in_the_script_is_raised_unchanged(capsys):
    with pytest.raises(RuntimeError, match="size of tensor a"):
        MetaStep(**TRACED_SETTINGS).compute_gradient(lambda m, p, task, *_: {"loss": task.query + task.support[:2]})
    assert capsys.readouterr().err == ""


def test_error_inside_a_graph_restores_the_autograd_state(monkeypatch, capsys):
    def fail_once(*args, **kwargs):
        if not torch.compiler.is_compiling() and not transform_depths:
            transform_depths.append(torch._C._functorch.get_dynamic_layer_stack_depth())
            raise torch.OutOfMemoryError("out of memory")
        return batch_norm(*args, **kwargs)

    step = MetaStep("maml", **TRACED_SETTINGS)
    transform_depths = []
    batch_norm = torch.batch_norm
    expected = MetaStep("maml").compute_gradient()
    monkeypatch.setattr(torch, "batch_norm", fail_once)
    assert compute_relative_error(step.compute_gradient(), expected) < 1e-8
    assert transform_depths == [1] and "out of memory" in capsys.readouterr().err


# ------------------------------------------------------------------------------ the CUDA plan, with mocks on a CPU


@pytest.fixture
def mock_cuda_graphs(monkeypatch):
    """Mock CUDA graphs and streams, and return the list of CUDA calls.

    As on a GPU, a replay reads and writes the tensors of its capture, and has run only after a wait for its stream.
    """

    class Stream(nullcontext):
        def wait_stream(self, other):
            if other in pending:
                pending.pop(other)()

    def capture(function, example_inputs):
        def record_tensors(*inputs):
            captured.update(inputs=inputs, outputs=function(*inputs))
            return captured["outputs"]

        def replay():
            with common.BatchNormOverride(common.apply_fast_batch_norm), torch.enable_grad():
                new_tensors = []
                common.map_leaves(new_tensors.append, torch.Tensor, function(*captured["inputs"]))
                common.map_leaves(lambda x: x.copy_(new_tensors.pop(0)), torch.Tensor, captured["outputs"])

        def launch():
            assert stream not in pending
            pending[stream] = replay
            calls.append(len(pending))

        captured = {}
        stream = Stream()
        monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=launch))
        return capture_cuda_graph(record_tensors, example_inputs)

    calls = []
    pending = {}
    capture_cuda_graph = common.capture_cuda_graph
    monkeypatch.setattr(common, "capture_cuda_graph", capture)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext(calls.append("capture")))
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", calls.append)
    monkeypatch.setattr(common.TaskExecutor, "_make_plan", lambda *_: common.ExecutionPlan(use_cuda_graphs=True))
    return calls


@pytest.mark.full_network
@pytest.mark.slow
def test_cuda_graphs_are_captured_once_per_stream(mock_cuda_graphs, capsys):
    fallback_checks.check_traced_once("maml", CPU, capsys, cuda_graph_count=4, meta_batch=5, n_query=1, n_way=2)
    first_step = [call for pending_count in (1, 2, 3, 4) for call in ("error", "default", "capture", pending_count)]
    assert mock_cuda_graphs == [*first_step, 4] + [1, 2, 3, 4, 4] * 2


@pytest.mark.slow
def test_evaluation_in_cuda_graphs_equals_eager(mock_cuda_graphs, monkeypatch):
    fallback_checks.check_tests_equal_eager("support", CPU, monkeypatch)
    assert mock_cuda_graphs.count("capture") == 4


def test_synchronizing_call_is_never_captured(mock_cuda_graphs, monkeypatch, capsys):
    def synchronize_in_dry_run(*args):
        if mock_cuda_graphs == ["error"]:
            raise RuntimeError("called a synchronizing CUDA operation")
        return run_forward_backward(*args)

    run_forward_backward = common.run_forward_backward
    monkeypatch.setattr(common, "run_forward_backward", synchronize_in_dry_run)
    actual = MetaStep("maml", **TRACED_SETTINGS).compute_gradient()
    assert compute_relative_error(actual, MetaStep("maml").compute_gradient()) < 1e-8
    assert mock_cuda_graphs == ["error", "default"] and "synchronizing" in capsys.readouterr().err


def test_third_derivative_falls_back(mock_cuda_graphs, capsys):
    fallback_checks.check_third_derivative_falls_back(CPU, capsys)
