"""`studies.score` takes any differentiable PyTorch model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, get_accuracies
from torch import nn

import studies


class LegacyTanh(torch.autograd.Function):
    """It has no setup_context, so torch.func rejects it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.tanh())
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def score_network(name, norm=None, activation=None, use_higher=False):
    torch.manual_seed(0)
    norm = norm or nn.BatchNorm2d(4, track_running_stats=False)
    network = nn.Sequential(nn.Conv2d(1, 4, 4, 4), norm, activation or nn.Tanh(), nn.Flatten(), nn.Linear(100, 3))

    def fit(images, labels):
        if use_higher:
            higher = pytest.importorskip("higher")
            with higher.innerloop_ctx(network, torch.optim.SGD(network.parameters(), 0.5)) as (model, optimizer):
                optimizer.step(F.cross_entropy(model(images), labels))
            return model
        model = copy.deepcopy(network)
        F.cross_entropy(model(images), labels).backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
        return model

    settings = {"dataset": "glyphs", "image_size": 20, "n_way": 3, "test_tasks": 3, "attack_steps_test": 2}
    return get_accuracies(studies.score(fit, name, **settings, eps_test=4, device="cpu"))


@pytest.mark.parametrize(
    "options", [{"norm": nn.BatchNorm2d(4)}, {"activation": Lambda(LegacyTanh.apply)}, {"use_higher": True}]
)
def test_score_equals_that_of_an_equivalent_plain_model(options):
    expected = score_network("plain")
    assert score_network("external", **options) == pytest.approx(expected)
    assert expected["clean"] > expected["worst"] > 0
