"""A GPU computes what the CPU does, on every fast path. These tests are skipped without one."""

import fallback_checks
import pytest
import torch
from helpers import (
    TRACED_SETTINGS,
    MetaStep,
    compute_relative_error,
    get_accuracies,
    load_weights,
    make_smooth_encoder,
    train_and_test,
)

import common
import its_maml
from studies import ridge
from studies._lib import scripts

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.full_network]
CUDA = torch.device("cuda")


def copy_tasks(cpu, gpu):
    """CPU and CUDA generators give different samples."""
    gpu.tasks, gpu.noises = common.map_leaves(lambda x: x.to(CUDA), torch.Tensor, (cpu.tasks, cpu.noises))


def make_cpu_and_gpu_steps(method, gpu_settings, **settings):
    """The eager step on the CPU, and the default one on the GPU."""
    cpu = MetaStep(method, **settings)
    gpu = MetaStep(method, on=CUDA, **TRACED_SETTINGS | settings | gpu_settings).force_tracing()
    copy_tasks(cpu, gpu)
    return cpu, gpu


@pytest.mark.parametrize(
    ("method", "shape"),
    [("its_maml", {"image_size": 32}), ("troba", {"backbone": "resnet12", "image_size": 16, "attack_steps_train": 1})],
)
def test_gradient_equals_the_cpu_eager_gradient(method, shape):
    cpu, gpu = make_cpu_and_gpu_steps(method, {}, channels=3, inner_steps=1, **shape)
    assert compute_relative_error(gpu.compute_gradient().cpu(), cpu.compute_gradient()) < 1e-8
    assert gpu.executor.graph_cache


@pytest.mark.parametrize("bn", ["batch", "support"])
def test_scores_equal_the_cpu_eager_scores(bn):
    settings = {"encoder": make_smooth_encoder, "bn": bn, "n_query": 10, "eps_test": 2, "inner_lr": 0.5}
    cpu, gpu = make_cpu_and_gpu_steps("its_maml", {}, **settings)
    torch.testing.assert_close(gpu.compute_scores(), cpu.compute_scores(), check_device=False)


@pytest.mark.parametrize("bn", ["batch", "support"])
def test_evaluation_in_cuda_graphs_equals_eager(bn, monkeypatch):
    assert fallback_checks.check_tests_equal_eager(bn, CUDA, monkeypatch).use_cuda_graphs


@pytest.mark.parametrize("method", scripts.METHODS)
def test_script_is_captured_once_per_stream(method, capsys):
    fallback_checks.check_traced_once(method, CUDA, capsys, cuda_graph_count=4, meta_batch=9)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("method", scripts.METHODS)
def test_script_does_not_fall_back(method, bf16, capsys):
    backbone = "resnet12" if method == "troba" else "conv4"
    settings = {"backbone": backbone, "image_size": 32, "n_way": 5, "n_query": 15, "bf16": bf16}
    fallback_checks.check_script_does_not_fall_back(method, CUDA, capsys, **settings)


def test_replay_uses_a_changed_setting(capsys):
    eager = MetaStep(on=CUDA)
    fast = MetaStep(on=CUDA, **TRACED_SETTINGS)
    for weight in (1.0, 1.0, 0.2, 1.0):
        eager.config.w_adv = fast.config.w_adv = weight
        assert compute_relative_error(fast.compute_gradient(), eager.compute_gradient()) < 1e-8
    assert capsys.readouterr().err == ""


def test_tensor_settings_stay_on_the_fast_path(capsys):
    fallback_checks.check_tensor_settings_stay_traced(CUDA, capsys)


def test_replay_does_not_overwrite_earlier_losses():
    def compute_losses(**settings):
        step = MetaStep(on=CUDA, meta_batch=6, **settings)
        losses = []
        for _ in range(3):
            losses.append(step.learner.backward(its_maml.task_loss, step.tasks, step.noises))
            step.sample_next()
        return losses

    torch.testing.assert_close(compute_losses(**TRACED_SETTINGS), compute_losses())


@pytest.mark.parametrize("edit_name", fallback_checks.CAUSES)
def test_training_falls_back_and_names_the_cause(edit_name, monkeypatch, capsys):
    fallback_checks.check_training_falls_back(edit_name, CUDA, monkeypatch, capsys)


@pytest.mark.parametrize("edit_name", fallback_checks.CUDA_CAUSES)
def test_synchronization_falls_back_and_leaves_cuda_usable(edit_name, monkeypatch, capsys):
    fallback_checks.check_training_falls_back(edit_name, CUDA, monkeypatch, capsys)
    assert torch.rand(9, device=CUDA).unique().numel() == 9
    fallback_checks.check_traced_once("maml", CUDA, capsys, cuda_graph_count=3)


def test_wrong_graph_falls_back(monkeypatch, capsys):
    fallback_checks.check_wrong_graph_falls_back(CUDA, monkeypatch, capsys)


def test_retry_has_the_same_random_state(capsys):
    fallback_checks.check_retry_has_the_same_random_state(CUDA, capsys)


def test_third_derivative_falls_back(capsys):
    fallback_checks.check_third_derivative_falls_back(CUDA, capsys)


@pytest.mark.parametrize("edit_name", ["item", "random sample", "implicit synchronization"])
def test_evaluation_falls_back(edit_name, monkeypatch, capsys):
    fallback_checks.check_tests_fall_back(edit_name, CUDA, monkeypatch, capsys)


@pytest.mark.parametrize("encoder", [make_smooth_encoder, fallback_checks.make_one_block])
@pytest.mark.parametrize(("gpu_settings", "tolerance"), [({}, 1e-3), ({"bf16": True}, 0.04)])
def test_float32_and_bf16_are_close_to_the_cpu(gpu_settings, tolerance, encoder):
    settings = {"meta_batch": 4, "inner_steps": 1, "inner_lr": 0.1, "n_query": 10}
    cpu, gpu = make_cpu_and_gpu_steps("its_maml", gpu_settings, dtype=torch.float32, encoder=encoder, **settings)
    for _ in range(3):
        with common.evaluation_mode(gpu.model):  # no TF32
            assert compute_relative_error(gpu.compute_gradient().cpu(), cpu.compute_gradient()) < tolerance
        assert gpu.executor.graph_cache
        cpu.sample_next()
        copy_tasks(cpu, gpu)
        for p in (*cpu.params.values(), *gpu.params.values()):
            p *= 0.9


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_ridge_trains_and_tests(optimizer, monkeypatch, capsys):
    monkeypatch.setattr(common.TaskExecutor, "_should_trace", lambda self, _: self.device.type == "cuda")
    settings = {"dataset": "glyphs", "widths": (8, 16, 16), "steps": 5, "val_tasks": 2, "test_tasks": 20}
    on_gpu = ridge.main(ridge.Config(**settings, optimizer=optimizer, device="cuda", out="run"))
    on_cpu = ridge.main(ridge.Config(eval="run/best.pt", device="cpu", attacks=()))
    assert get_accuracies(on_gpu)["clean"] == pytest.approx(get_accuracies(on_cpu)["clean"], abs=0.5)
    assert get_accuracies(on_gpu)["clean"] > 40 and "eager loop in tests" not in capsys.readouterr().err


def test_step_has_no_host_device_synchronization():
    step = MetaStep(on=CUDA, **TRACED_SETTINGS, dtype=torch.float32)
    step.compute_gradient()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.sample_next()
        gradient = step.compute_gradient()
        step.learner.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all()


def test_checkpoint_from_a_gpu_is_tested_on_the_cpu():
    on_gpu = train_and_test(device="cuda", plain=False, out="run")
    on_cpu = its_maml.main(its_maml.Config(eval="run/best.pt", device="cpu"))
    assert get_accuracies(on_cpu)["clean"] == pytest.approx(get_accuracies(on_gpu)["clean"], abs=3)


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_run_resumes_on_the_other_device(first, second):
    train_and_test(device=first, out="run", steps=2)
    before = load_weights("run/last.pt")
    assert train_and_test(device=second, out="run", steps=4, resume=True)["steps"] == 4
    assert not torch.equal(load_weights("run/last.pt"), before)
