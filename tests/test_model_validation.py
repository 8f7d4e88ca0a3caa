"""A custom model works as written, or is rejected at the start in one line that names the cause."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, finish_run, get_accuracies, make_classifier, make_config, make_run
from torch import nn
from torch.nn.utils import parametrizations

import common
import its_maml
import studies
from data import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


def make_conv():
    return nn.Conv2d(1, 4, 7, 7)


def make_repeated_layer_model():
    layer = nn.Conv2d(4, 4, 1)
    return make_classifier(make_conv(), layer, nn.Tanh(), layer)


def add_gradient_noise(x):
    return x + 1e-9 * torch.sin(1e9 * (x - x.detach()) + 6 * torch.rand_like(x))  # it shows only in the gradient


class AuxiliaryOutput(nn.Module):
    def forward(self, x):
        return (x, x) if self.training else x


def require_224_px(x):
    torch._assert(x.shape[-1] == 224, "expected 224")


def make_builtin_with_weight_norm():
    model = common.build_model(make_config(head="zero"))
    nn.utils.weight_norm(model.encoder[0])  # its repr stays the same
    model.encoder[0].weight = model.encoder[0].weight.detach()
    return model


SECOND_ORDER_ONLY = {
    "weight_norm": (lambda: make_classifier(parametrizations.weight_norm(make_conv())), "finite differences"),
    "the older weight_norm": (lambda: make_classifier(nn.utils.weight_norm(make_conv())), "finite differences"),
    "weight_norm under a zero head": (make_builtin_with_weight_norm, "finite differences"),
    "no second derivative": (lambda: make_classifier(make_conv(), nn.Hardsigmoid(), nn.Conv2d(4, 4, 1)), "hardsigmoid"),
}
ALWAYS = {
    "a layer listed twice": (make_repeated_layer_model, "lists a layer twice"),
    "spectral_norm": (lambda: make_classifier(parametrizations.spectral_norm(make_conv())), "spectral_norm's estimate"),
    "the older spectral_norm": (
        lambda: make_classifier(nn.utils.spectral_norm(make_conv())),
        "spectral_norm's estimate",
    ),
    "a tuple": (lambda: make_classifier(make_conv(), Lambda(lambda x: (x, x))), "not a tuple"),
    "auxiliary outputs in training": (lambda: make_classifier(make_conv(), AuxiliaryOutput()), "auxiliary outputs"),
    "a fixed input size": (lambda: make_classifier(Lambda(require_224_px)), "--image_size 28: expected 224"),
    "a dict": (lambda: make_classifier(make_conv(), Lambda(lambda x: {"features": x})), "not a dict"),
    "another width": (lambda: common.Classifier(make_conv(), 20, 1, 28), r"shape \(4, 3\), not \(4, 20\)"),
    "dropout that stays on": (
        lambda: make_classifier(make_conv(), Lambda(lambda x: F.dropout(x, 0.1))),
        "random in tests",
    ),
    "NumPy's noise": (lambda: make_classifier(Lambda(lambda x: x + np.random.rand()), make_conv()), "random in tests"),
    "noise only in the gradient": (lambda: make_classifier(Lambda(add_gradient_noise), make_conv()), "random in tests"),
    "a pass through NumPy": (
        lambda: make_classifier(make_conv(), Lambda(lambda x: torch.tensor(x.numpy()))),
        "fails a dry run",
    ),
}


@pytest.mark.parametrize("name", SECOND_ORDER_ONLY | ALWAYS)
def test_invalid_model_is_rejected_before_any_file_is_written(name):
    build, cause = (SECOND_ORDER_ONLY | ALWAYS)[name]
    with pytest.raises(InputError, match=rf"^[^\n]*{cause}[^\n]*$"):
        make_run(model=build(), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", SECOND_ORDER_ONLY)
def test_first_order_needs_no_second_derivative(name):
    results = finish_run(make_run(model=SECOND_ORDER_ONLY[name][0](), first_order=True, steps=1, attacks=()))
    assert results["steps"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_valid_model_passes_and_is_unchanged(seed):
    config = make_config(seed=seed, head="random")
    model = make_classifier(
        make_conv(), nn.GroupNorm(2, 4), nn.ReLU(), nn.Dropout(), nn.BatchNorm2d(4), nn.MaxPool2d(2)
    )
    weights, random_state = common.copy_state_dict_to_cpu(model), torch.get_rng_state()
    common.Run(config, its_maml.adapt, model)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(random_state, torch.get_rng_state())


def test_model_without_float64_support_trains_with_a_note(capsys):
    blur = torch.ones(1, 1, 3, 3) / 9
    finish_run(make_run(model=make_classifier(Lambda(lambda x: F.conv2d(x, blur, padding=1)), make_conv()), steps=1))
    assert "second derivative is unchecked" in capsys.readouterr().err


def test_score_rejects_a_random_model():
    with pytest.raises(InputError, match="random in tests"):
        studies.score(
            lambda *_: lambda x: add_gradient_noise(x).flatten(1)[:, :5], "noisy", dataset="glyphs", test_tasks=2
        )


def test_custom_backbone_keeps_its_weights_and_is_validated(monkeypatch):
    trained = make_conv()
    before = trained.weight.clone()
    monkeypatch.setitem(common.BACKBONES, "mine", lambda *_: trained)
    monkeypatch.setitem(common.BACKBONES, "bad", lambda *_: parametrizations.weight_norm(make_conv()))
    run = make_run(backbone="mine", steps=1)
    assert torch.equal(run.model.encoder.weight, before) and finish_run(run)["config"]["backbone"] == "mine"
    with pytest.raises(InputError, match="finite differences"):
        make_run(backbone="bad")


@pytest.mark.parametrize("training", [False, True])
def test_support_statistics_replace_only_batch_statistics(training):
    def normalize(x):
        return F.batch_norm(x, torch.full((4,), 9.0), torch.ones(4), training=training)

    model, images = make_classifier(make_conv(), Lambda(normalize)), torch.rand(6, 1, 28, 28)
    torch.testing.assert_close(common.make_predictor(model, {}, images, "support")(images[:2]), model(images)[:2])


def test_encoder_may_disable_cudnn():
    def apply_without_cudnn(x):
        with torch.backends.cudnn.flags(enabled=False):
            return x.tanh()

    assert "worst" in get_accuracies(
        finish_run(make_run(model=make_classifier(make_conv(), Lambda(apply_without_cudnn)), steps=1))
    )


@pytest.mark.parametrize(
    "cast", [lambda x: x.float(), lambda x: x.to(torch.float32), lambda x: x.softmax(1, dtype=torch.float32)]
)
def test_float32_cast_passes_the_second_derivative_check(cast, capsys):
    make_run(model=make_classifier(make_conv(), Lambda(lambda x: cast(x).to(x.dtype).tanh())))
    assert "unchecked" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make_norm", "meta_lr", "inner_lr"),
    [(lambda: nn.BatchNorm2d(4), 1e-4, 0.01), (lambda: nn.LayerNorm(4), 1e-5, 1e-4)],
)
def test_pretrained_encoder_gets_its_own_defaults(make_norm, meta_lr, inner_lr):
    def get_settings(is_trained, **settings):
        model = make_classifier(make_conv(), make_norm())
        if is_trained:
            nn.init.uniform_(model.encoder[1].weight)
        config = make_run(model=model, out=f"run{len(list(Path().iterdir()))}", **settings).config
        return config.meta_lr, config.inner_lr, config.head, config.clip

    assert get_settings(False) == (0.001, 0.01, "zero", 5)
    assert get_settings(True) == (meta_lr, inner_lr, "zero", 5)
    assert get_settings(True, meta_lr=0.001, inner_lr=0.5, head="random") == (0.001, 0.5, "random", 0)
