import os
from functools import cache

# Some tests use two threads. By default an idle OpenMP thread spins, which is slow on busy cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# The tests replace HOME, and must still find the model hub's cache.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))

import pytest
import torch
from helpers import TINY_SETTINGS
from torch import nn

import common
import data
import its_maml

torch.set_num_threads(1)  # the networks are too small to gain from a second thread
data._generate_glyphs = cache(data._generate_glyphs)  # hundreds of runs generate the same images


@pytest.fixture(autouse=True)
def isolated_filesystem(request, tmp_path, monkeypatch):
    """No test writes to the checkout or to the user's home, and only `real_data` tests read the user's datasets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it is slow, and only matters after a power failure
    if "real_data" not in request.keywords:
        monkeypatch.setenv("ROBUST_MAML_DATA", str(tmp_path / "root"))


@pytest.fixture(autouse=True)
def one_layer_network(request, monkeypatch):
    """Replace `conv4` by one layer, unless the test is marked `full_network` or uses a checkpoint of the real one."""

    def build_encoder(channels, size):
        return nn.Sequential(nn.Conv2d(channels, 8, 7, 7), nn.ReLU(inplace=True), common.BatchNorm(8))

    if not {"full_network", "real_data"} & set(request.keywords) and "short_run" not in request.fixturenames:
        monkeypatch.setitem(common.BACKBONES, "conv4", build_encoder)
        monkeypatch.setitem(common.BUILTIN_BACKBONES, "conv4", build_encoder)


@pytest.fixture
def two_threads():
    """The CPU fast path needs more than one thread."""
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def short_run(tmp_path_factory):
    """The directory of a 60-step ITS-MAML run at 32 px, which is well above chance."""
    directory = tmp_path_factory.mktemp("runs") / "short"
    settings = {"n_way": 5, "image_size": 32, "steps": 60, "meta_lr": 0.003, "out": directory}
    its_maml.main(its_maml.Config(**TINY_SETTINGS | settings))
    return directory


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each worker trains `short_run` again, so the tests that use it are slow."""
    for item in items:
        if "short_run" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
