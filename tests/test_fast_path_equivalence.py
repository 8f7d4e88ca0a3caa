"""Each optimization computes what the eager loop does."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, MetaStep, compute_relative_error, make_smooth_encoder
from torch import nn

import common
from studies import benchmark
from studies._lib import library_baselines, scripts

ONE_STEP_SETTINGS = {"attack_steps_train": 1, "inner_steps": 1}


def test_batch_norm_module_equals_pytorch():
    actual, reference = MetaStep(image_size=32), MetaStep(image_size=32)
    for layer in reference.model.encoder:
        if isinstance(layer, common.BatchNorm):
            layer.__class__ = nn.BatchNorm2d
    assert compute_relative_error(actual.compute_gradient(), reference.compute_gradient()) < 1e-8


@pytest.mark.parametrize("zeros", [0, 2])
def test_fast_batch_norm_has_the_first_two_derivatives(zeros):
    def compute_derivatives(norm):
        y = norm(x, None, None, weight=weight, bias=bias, training=True, eps=1e-3)
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum((g + 1).pow(3).sum() for g in first), inputs)

    torch.manual_seed(0)
    inputs = x, weight, bias = [torch.randn(shape).double() for shape in [(7, 4), 4, 4]]
    weight[:zeros] = 0  # as some residual networks start
    for tensor in inputs:
        tensor.requires_grad_()
    torch.testing.assert_close(
        compute_derivatives(common.apply_fast_batch_norm), compute_derivatives(F.batch_norm), rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("method", ["its_maml", "troba"])
def test_bf16_is_close_to_float32(method):
    settings = {
        "encoder": make_smooth_encoder,
        "dtype": torch.float32,
        "inner_lr": 0.1,
        "n_query": 10,
        **ONE_STEP_SETTINGS,
    }
    fast = MetaStep(method, plain=False, bf16=True, **settings)
    assert 1e-5 < compute_relative_error(fast.compute_gradient(), MetaStep(method, **settings).compute_gradient()) < 0.1


def test_reported_accuracy_uses_float32_with_bf16():
    step, observed = (
        MetaStep(
            "maml", make_smooth_encoder, torch.float32, plain=False, bf16=True, attacks=("fgsm",), **ONE_STEP_SETTINGS
        ),
        set(),
    )
    step.model.encoder[0].register_forward_hook(lambda _, __, output: observed.add(output.dtype))
    step.compute_scores()
    assert observed == {torch.float32}
    step.compute_gradient()
    assert observed == {torch.float32, torch.bfloat16}


@pytest.mark.parametrize("method", scripts.METHODS)
def test_step_and_evaluation_run_on_the_meta_device(method):
    """The meta device has no values, so this fails on a stray CPU tensor or an .item()."""
    meta = torch.device("meta")
    step = MetaStep(
        method, make_smooth_encoder, torch.float32, meta, channels=3, inner_steps_test=1, **ONE_STEP_SETTINGS
    )
    assert step.compute_gradient().device == meta
    step.learner.optimizer.step()
    scores = common.evaluate_tasks(
        step.make_scorer(), step.learner.split, 1, 4, step.config, meta, common.ExecutionPlan()
    )
    assert {(value.device, value.shape) for value in scores.values()} == {(meta, (4,))}


@pytest.mark.parametrize("channels", [1, 3])
def test_only_builtin_backbones_use_channels_last(channels):
    def get_layouts(**settings):
        step, actual = (
            MetaStep(
                dtype=torch.float32, image_size=32, plain=False, channels=channels, **ONE_STEP_SETTINGS, **settings
            ),
            set(),
        )
        for layer in step.model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output: actual.add(output.is_contiguous()))
        step.compute_gradient()
        return actual

    assert get_layouts() == {False} and get_layouts(encoder=make_smooth_encoder) == {True}


def test_grayscale_gradient_is_equal_in_both_memory_formats():
    assert compute_relative_error(MetaStep(plain=False).compute_gradient(), MetaStep().compute_gradient()) < 1e-8


@pytest.mark.parametrize("library", library_baselines.LIBRARIES)
def test_library_baselines_compute_the_same_gradient(library):
    pytest.importorskip(library)
    actual, reference = MetaStep(), MetaStep()
    library_baselines.LIBRARIES[library](reference.model, reference.tasks, reference.noises, reference.config)
    assert (
        compute_relative_error(
            torch.cat([p.grad.flatten() for p in reference.model.parameters()]), actual.compute_gradient()
        )
        < 1e-8
    )


def test_evaluation_memory_is_constant_in_steps_and_tasks():
    def measure_peak_memory(tasks, steps):
        step = MetaStep(dtype=torch.float32, inner_steps_test=steps)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            common.evaluate_tasks(
                step.make_scorer(), step.learner.split, 1, tasks, step.config, CPU, common.ExecutionPlan()
            )
        events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return max(itertools.accumulate(size for _, size in events))

    assert measure_peak_memory(10, 20) < 1.05 * measure_peak_memory(2, 2)


@pytest.mark.slow
def test_benchmark_compares_each_case_with_the_first():
    small = "--inner_steps 0 --inner_steps_test 1 --n_query 1 --attacks --meta_batch"
    first, second = benchmark.measure_cases([benchmark.Case(n, f"{small} {n}", test_tasks=2) for n in "14"], 1, CPU)
    assert second["speed-up"] == pytest.approx(first["step ms"] / second["step ms"])
    assert second["step ms"] != first["step ms"] and second["test task ms"] > 0
