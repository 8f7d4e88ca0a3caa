"""What a researcher writes in a copied script is what runs."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY_SETTINGS,
    MetaStep,
    compute_relative_error,
    finish_run,
    get_accuracies,
    load_weights,
    make_classifier,
    make_config,
    make_run,
    read_log,
    train_and_test,
    train_step,
)
from torch import nn
from torch.func import functional_call

import common
import its_maml
from data import InputError
from studies._lib import scripts

SHORT_SETTINGS = {"plain": False, "attacks": (), "select": "clean", "inner_steps": 1}


def make_conv():
    return nn.Conv2d(1, 4, 7, 7)


def test_changed_setting_takes_effect_and_initial_value_is_saved():
    run, observed = make_run(**SHORT_SETTINGS, steps=3), []
    for step in run.steps():
        run.config.w_adv, run.config.meta_lr = step - 1.0, 0.1 / step
        observed.append((float(train_step(run)["adversarial"]) > 0, run.optimizer.param_groups[0]["lr"]))
    assert observed == [(False, 0.001), (True, 0.1), (True, 0.05)] and run.test()["config"]["w_adv"] == 1


def test_muon_lr_follows_changes_before_and_in_the_loop():
    run, lrs = make_run(**SHORT_SETTINGS, steps=2, optimizer="muon", schedule="constant"), []
    run.config.muon_lr = 0.1
    for _ in run.steps():
        lrs.append([group["lr"] for group in run.optimizer.param_groups])
        run.config.muon_lr = 0.2
    assert lrs == [[0.003, 0.1], [0.003, 0.2]]


@pytest.mark.parametrize("name", common.IMMUTABLE_FIELDS)
def test_changing_an_immutable_setting_raises(name):
    run = make_run(**SHORT_SETTINGS, steps=3)
    with pytest.raises(InputError, match=f"config.{name} cannot change"):
        for _ in run.steps():
            setattr(run.config, name, "other")


def test_replacing_an_explicit_optimizer_raises():
    run = make_run(optimizer="muon")
    run.optimizer = torch.optim.AdamW(run.model.parameters())
    with pytest.raises(InputError, match="remove --optimizer"):
        finish_run(run)


def test_run_test_inside_the_loop_raises_and_the_run_resumes():
    run = make_run(**SHORT_SETTINGS, out="interrupted", val_every=1)
    with pytest.raises(InputError, match="call it after the loop"):
        for step in run.steps():
            train_step(run)
            if step == 3:
                run.test()
    assert (
        train_and_test(**SHORT_SETTINGS, out="interrupted", resume=True)["steps"]
        == train_and_test(**SHORT_SETTINGS, out="single")["steps"]
    )
    assert torch.equal(load_weights("interrupted/last.pt"), load_weights("single/last.pt"))


@pytest.mark.parametrize(
    ("head", "frozen", "recorded"), [(None, False, "zero"), ("random", False, "random"), (None, True, "random")]
)
def test_checkpoint_records_the_custom_head_initialization(head, frozen, recorded):
    model = make_classifier(make_conv())
    model.head.requires_grad_(not frozen)
    next(make_run(model=model, head=head, out="run").steps())
    saved = common.load_checkpoint("run/last.pt")
    assert saved["config"]["head"] == recorded and saved["model"]["head.weight"].any() == (recorded == "random")


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, None),
        ({"head": "zero"}, 5),
        ({"optimizer": "muon"}, 5),
        ({"clip": 2}, 2),
        ({"head": "zero", "clip": 0}, None),
    ],
)
@pytest.mark.parametrize("custom_optimizer", [False, True])
def test_gradient_is_clipped_with_muon_or_a_zero_head(settings, limit, custom_optimizer):
    run = make_run(**SHORT_SETTINGS, steps=1, **settings)
    if custom_optimizer:
        run.optimizer = common.make_optimizer(run.model, run.config)
    for _ in run.steps():
        run.model.head.bias.grad = torch.tensor([30.0, 40, 0])
        run.optimizer.step()
    assert float(run.model.head.bias.grad.norm()) == pytest.approx(limit or 50)


def test_bf16_persists_through_a_resume(monkeypatch):
    monkeypatch.setattr(common, "check_bf16_support", lambda _: None)
    train_and_test(**SHORT_SETTINGS, bf16=True, out="single", steps=2)
    train_and_test(**SHORT_SETTINGS, bf16=True, out="resumed", steps=1)
    assert train_and_test(**SHORT_SETTINGS, out="resumed", steps=2, resume=True)["config"]["bf16"]
    assert torch.equal(load_weights("resumed/last.pt"), load_weights("single/last.pt"))


def test_task_loss_supports_ordinary_python():
    run, values, scale = make_run(**SHORT_SETTINGS, steps=2), [], nn.Parameter(torch.ones(()))
    run.optimizer.add_param_group({"params": [scale]})

    def task_loss(model, params, task, noise, config):
        patch = torch.zeros_like(task.query)
        patch[..., :14] = 0.5
        loss = F.cross_entropy(scale * model(task.query + patch), task.query_labels)
        values.append(loss.item())
        assert loss != F.cross_entropy(scale * functional_call(model, params, task.query), task.query_labels)
        return {"loss": loss, "metric/huge": 1000 * loss} if len(values) > 1 else {"loss": loss}

    means = [float(train_step(run, task_loss)["loss"]) for _ in run.steps()]
    assert means == pytest.approx([sum(values[:2]) / 2, sum(values[2:]) / 2]) and scale != 1


def test_metric_is_logged_but_not_part_of_the_loss():
    def with_metric(*args):
        losses = its_maml.task_loss(*args)
        return losses | {"metric/twice": 2 * losses["clean"]}

    run = make_run(**SHORT_SETTINGS, out="metric", steps=1)
    for _ in run.steps():
        tasks = run.sample_tasks()
        losses = run.backward(with_metric, tasks, run.rand_like(tasks.query))
        run.optimizer.step()
        run.log(losses | {"metric/number": 7})
    train_and_test(**SHORT_SETTINGS, out="none", steps=1)
    expected = read_log("none")[0]
    assert read_log("metric")[0] == expected | {"metric/twice": 2 * expected["clean"], "metric/number": 7}
    assert torch.equal(load_weights("metric/last.pt"), load_weights("none/last.pt"))


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("kind", ["a scheduler", "manual"])
def test_custom_learning_rate_is_used_also_after_a_resume(kind, optimizer, capsys):
    def record_lrs(stop):
        run, actual = (
            make_run(**SHORT_SETTINGS, steps=4, val_every=2, optimizer=optimizer, meta_lr=0.1, out="run", resume=True),
            [],
        )
        if kind == "a scheduler":
            custom = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
            run.keep(scheduler=custom)
        for step in run.steps():
            if step == stop:
                break
            if kind == "manual":
                run.optimizer.param_groups[0]["lr"] = 0.2 / 2**step
            actual.append(run.optimizer.param_groups[0]["lr"])
            train_step(run)
            if kind == "a scheduler":
                custom.step()
        return actual

    assert record_lrs(stop=3) + record_lrs(stop=None) == pytest.approx([0.1, 0.05, 0.025, 0.0125])
    assert capsys.readouterr().err.count("schedule is disabled") == (optimizer == "muon")


def test_explicit_schedule_with_a_custom_scheduler_raises():
    run = make_run(schedule="cosine")
    torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    with pytest.raises(InputError, match="remove --schedule"):
        finish_run(run)


def test_changed_meta_lr_keeps_its_schedule():
    run, lrs = make_run(**SHORT_SETTINGS, steps=3, schedule="cosine", meta_lr=0.1), []
    for _ in run.steps():
        lrs.append(run.optimizer.param_groups[0]["lr"])
        train_step(run)
        run.config.meta_lr = 0.2
    assert lrs == pytest.approx([0.1, 0.2 * 0.75, 0.2 * 0.25])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("fused", [False, True])
def test_manual_gradient_moves_each_weight_against_it(fused, layout):
    run = make_run(**SHORT_SETTINGS, steps=1, image_size=32)
    if fused:  # the fused kernel needs the weight's strides
        run.optimizer, layout = torch.optim.Adam(run.model.parameters(), fused=True), torch.contiguous_format
    for _ in run.steps():
        before = nn.utils.parameters_to_vector(run.model.parameters())
        for p in run.model.parameters():
            p.grad = torch.randn(p.shape).to(memory_format=layout if p.ndim == 4 else torch.contiguous_format)
        run.optimizer.step()
        update = nn.utils.parameters_to_vector(run.model.parameters()) - before
        assert torch.equal(update.sign(), -torch.cat([p.grad.flatten() for p in run.model.parameters()]).sign())


def test_muon_keeps_the_values_of_a_config_subclass():
    def get_lr_and_schedule(explicit, **declared):
        namespace = declared | {"__annotations__": {name: type(value) for name, value in declared.items()}}
        custom = dataclass(kw_only=True)(type("Mine", (its_maml.Config,), namespace))(**explicit)
        return custom.meta_lr, custom.schedule

    assert get_lr_and_schedule({"optimizer": "muon"}, meta_lr=0.0004, schedule="cosine") == (0.0004, "cosine")
    assert get_lr_and_schedule({}, optimizer="muon", meta_lr=0.001, schedule="constant") == (0.001, "constant")
    assert get_lr_and_schedule({}, optimizer="muon") == (0.003, "linear")


def test_numpy_scalars_give_the_same_run_and_a_valid_checkpoint():
    baseline = train_and_test(**SHORT_SETTINGS, out="plain", seed=1, meta_lr=0.01, k_test=(1, 2), k_train=3)
    run = make_run(
        **SHORT_SETTINGS,
        out="np",
        seed=np.int64(1),
        meta_lr=np.float64(0.01),
        k_test=np.arange(1, 3),
        k_train=np.float32(3),
    )
    run.keep(scheduler=torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda _: np.cos(0)))
    assert finish_run(run)["results"] == baseline["results"] and torch.equal(
        load_weights("np/last.pt"), load_weights("plain/last.pt")
    )


def test_custom_optimizer_scheduler_and_average_resume_exactly():
    def main(**settings):
        custom = make_config(**SHORT_SETTINGS, val_every=2, inner_lr=0.3, **settings)
        run = common.Run(custom, its_maml.adapt, make_classifier(make_conv(), nn.Dropout()))
        run.optimizer = torch.optim.RMSprop(run.model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: 1 / (1 + step))
        run.tested = deepcopy(run.model).requires_grad_(False)
        run.keep(scheduler=scheduler)
        for _ in run.steps():
            train_step(run)
            scheduler.step()
            for average, p in zip(run.tested.parameters(), run.model.parameters(), strict=True):
                average.data.lerp_(p.data, 0.5)
        return run.test()

    uninterrupted = main(out="single")
    main(out="resumed", steps=2)
    assert (
        main(out="resumed", resume=True)["results"]
        == uninterrupted["results"]
        == main(eval="single/best.pt")["results"]
    )
    assert all(
        torch.equal(load_weights(f"single/{name}"), load_weights(f"resumed/{name}")) for name in ("last.pt", "best.pt")
    )
    last = common.load_checkpoint("single/last.pt")
    assert not torch.equal(last["tested"]["head.weight"], last["model"]["head.weight"])
    assert main(eval="single/best.pt", inner_steps_test=0)["results"] != uninterrupted["results"]  # it adapted


@pytest.mark.parametrize("before_training", [False, True])
def test_run_tests_after_a_break(before_training):
    run = make_run(**SHORT_SETTINGS, out="early", steps=100)
    for step in run.steps():
        if before_training and step == 3:
            break
        train_step(run)
        if not before_training and step == 2:
            break
    actual = run.test()
    assert (actual["steps"], actual["results"]) == (2, train_and_test(**SHORT_SETTINGS, out="two", steps=2)["results"])


@pytest.mark.parametrize("method", ["its_maml", "troba"])
@pytest.mark.full_network
@pytest.mark.slow
def test_frozen_layers_are_updated_in_neither_loop(method):
    run = make_run(method, **SHORT_SETTINGS, out="run", weight_decay=0.1)
    frozen = [run.model.encoder[0].requires_grad_(False), run.model.head.requires_grad_(False)]
    before, used = [layer.weight.clone() for layer in frozen], []
    frozen[0].register_forward_pre_hook(lambda layer, _: used.append(torch.equal(layer.weight, before[0])))
    trainable_weight = run.model.encoder[3].weight.clone()
    for _ in run.steps():
        tasks = run.sample_tasks()
        noise = (
            scripts.import_script(method).draw_noise(run, tasks) if method == "troba" else run.rand_like(tasks.query)
        )
        run.backward(scripts.import_script(method).task_loss, tasks, noise)
        run.optimizer.step()
    run.test()
    assert used and all(used) and all(map(torch.equal, before, [layer.weight for layer in frozen]))
    assert not torch.equal(trainable_weight, run.model.encoder[3].weight)
    assert "encoder.0.weight" not in common.trainable(make_run(method, eval="run/best.pt", inner_steps=1).model)


@pytest.mark.parametrize("bn", ["batch", "support"])
def test_trained_batch_norm_statistics_are_kept_and_used(bn):
    encoder, images = nn.Sequential(make_conv(), nn.BatchNorm2d(4)), torch.rand(6, 1, 28, 28)
    encoder(5 * images)
    expected, mean = deepcopy(encoder).eval()(images).flatten(1), encoder[1].running_mean.clone()
    model = make_classifier(encoder)
    torch.testing.assert_close(model.train()(images, features=True), expected)
    torch.testing.assert_close(common.make_predictor(model, {}, images[:2], bn)(images), model.head(expected))
    finish_run(make_run(model=model, **SHORT_SETTINGS, out="run", bn=bn))
    assert torch.equal(common.load_checkpoint("run/best.pt")["model"]["encoder.0.1.running_mean"], mean)


def test_dropout_is_enabled_only_in_training():
    dropout, modes = nn.Dropout(), {}
    run = make_run(model=make_classifier(make_conv(), dropout), **SHORT_SETTINGS, steps=2, val_every=1)
    dropout.register_forward_pre_hook(lambda layer, _: modes.setdefault(phase, set()).add(layer.training))
    for _ in run.steps():
        phase = "training"
        train_step(run)
        phase = "testing"
    run.test()
    assert modes == {"training": {True}, "testing": {False}}


class Unusual(nn.Module):
    """It flattens with `.view`, attends, calls one layer twice and ties two weights."""

    def __init__(self, channels):
        super().__init__()
        self.conv, self.first, self.second = nn.Conv2d(channels, 8, 7, 7), nn.Linear(8, 8), nn.Linear(8, 8)
        self.attend = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
        self.second.weight = self.first.weight
        self.last = nn.Linear(128, 8)

    def forward(self, images):
        tokens = self.conv(images).view(len(images), -1).view(len(images), 16, 8)
        return self.last(self.second(self.first(self.first(self.attend(tokens)).tanh())).flatten(1))


@pytest.mark.parametrize("channels", [1, 3])
def test_unusual_encoder_matches_finite_differences(channels):
    step = MetaStep("maml", Unusual, channels=channels, plain=False, meta_batch=1, inner_lr=0.2)
    direction = {name: torch.randn_like(p) for name, p in step.params.items()}
    slope = step.compute_gradient() @ torch.cat([d.flatten() for d in direction.values()])
    up, down = (
        step.compute_losses({n: p + h * direction[n] for n, p in step.params.items()})["clean"] for h in (1e-6, -1e-6)
    )
    assert float(slope) == pytest.approx(float(up - down) / 2e-6, rel=1e-5)


def test_unusual_encoder_is_attacked_in_tests():
    results = finish_run(make_run(model=make_classifier(Unusual(1)), steps=1, eps_test=255, head="random"))
    assert get_accuracies(results)["worst"] < 10 and "no_gradient" not in results["results"][1]


@pytest.mark.slow
def test_run_records_its_actual_encoder():
    def make_edited_run(custom):
        model = common.build_model(custom)
        model.encoder[1] = nn.GELU()
        return common.Run(custom, its_maml.adapt, model)

    results = finish_run(make_edited_run(make_config(**SHORT_SETTINGS, out="run", backbone="conv4_rmaml")))
    assert results["config"]["backbone"] == "custom" and "GELU" in results["layers"]
    assert finish_run(make_edited_run(its_maml.Config(out="run", resume=True, steps=5)))["steps"] == 5
    with pytest.raises(InputError, match="does not fit this model.*GELU"):
        its_maml.main(its_maml.Config(eval="run/best.pt"))
    other = common.build_model(make_config(backbone="conv4_64"))
    assert finish_run(make_run(model=other, **SHORT_SETTINGS, steps=1))["config"]["backbone"] == "conv4_64"


def test_seed_determines_a_custom_encoder():
    first, repeated, other = ((make_config(seed=seed), make_conv().weight)[1] for seed in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other)


@dataclass(kw_only=True)
class CustomConfig(its_maml.Config):
    margin: float = 0.5
    smooth: bool = True
    cap: "int | None" = None
    kind: Literal["a", "b"] = "a"
    layers: list[int] = field(default_factory=lambda: [1])
    notes: Path = Path("notes.txt")


def test_dataclass_fields_are_parsed_saved_resumed_and_listed(capsys):
    arguments = [
        "--margin",
        "2",
        "--no-smooth",
        "--cap",
        "3",
        "--kind",
        "b",
        "--layers",
        "4",
        "5",
        "--notes",
        "here.txt",
        "--out",
        "run",
    ]
    explicit = {name: getattr(common.parse(CustomConfig, arguments), name) for name in CustomConfig.__annotations__}
    assert explicit == {
        "margin": 2,
        "smooth": False,
        "cap": 3,
        "kind": "b",
        "layers": [4, 5],
        "notes": Path("here.txt"),
    }
    its_maml.main(CustomConfig(**TINY_SETTINGS | SHORT_SETTINGS | explicit, out="run"))
    assert {name: getattr(CustomConfig(out="run", resume=True), name) for name in explicit} == explicit
    with pytest.raises(InputError, match="--margin 2.0, not 1"):
        CustomConfig(out="run", resume=True, margin=1)
    with pytest.raises(SystemExit):
        common.parse(CustomConfig, ["--help"])
    assert "(default: 0.5)" in capsys.readouterr().out.partition("--margin X")[2].partition("\n")[0]


def test_muon_equals_pytorch_muon_and_adam():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 8, 3), nn.Linear(3, 3)).to(
        memory_format=torch.channels_last
    )
    model.rates = nn.Parameter(torch.rand(8, 16, 3, 3))  # shaped as a convolution, but not one
    muon, params = common.Muon(model, 0.02, 0.003, weight_decay=0.01), list(model.parameters())
    is_conv = [any(p is layer.weight for layer in model[:2]) for p in params]
    clones = [(p.flatten(1) if conv else p).detach().clone() for p, conv in zip(params, is_conv, strict=True)]
    starts, groups = (
        deepcopy(clones),
        [[t for t, conv in zip(clones, is_conv, strict=True) if conv == c] for c in (1, 0)],
    )
    references = [torch.optim.Muon(groups[0], 0.02, 0.1, 0.9), torch.optim.Adam(groups[1], 0.003, weight_decay=0.01)]
    for scale in (1, 0.01, 10):
        for p, clone in zip(params, clones, strict=True):
            p.grad = scale * torch.randn(p.shape)
            clone.grad = p.grad.clone().view_as(clone)
        for optimizer in (muon, *references):
            optimizer.step()
    for p, clone, first, conv in zip(params, clones, starts, is_conv, strict=True):  # PyTorch's rounds to bfloat16
        assert compute_relative_error(p.detach().reshape(clone.shape) - first, clone - first) < (0.05 if conv else 1e-4)


@pytest.mark.parametrize("method", scripts.METHODS)
def test_muon_has_default_learning_rates_and_schedule(method):
    run = make_run(method, **SHORT_SETTINGS, optimizer="muon", steps=60)
    lrs = [[group["lr"] for group in run.optimizer.param_groups] for _ in run.steps()]
    for step, fraction in [(0, 1 / 30), (30, 0.5), (59, 1 / 60)]:
        assert lrs[step] == pytest.approx([0.003 * fraction, 0.02 * fraction])
    assert make_config(method, optimizer="muon", meta_lr=0.001).meta_lr == 0.001


def test_muon_resumes_exactly():
    train_and_test(**SHORT_SETTINGS, optimizer="muon", out="single", val_every=2)
    run = make_run(**SHORT_SETTINGS, optimizer="muon", out="resumed", val_every=2)
    for step in run.steps():
        if step == 3:
            break
        train_step(run)
    its_maml.main(its_maml.Config(out="resumed", resume=True, device="cpu"))
    assert torch.equal(load_weights("single/last.pt"), load_weights("resumed/last.pt"))
