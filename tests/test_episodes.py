import numpy as np
import pytest
import torch
from helpers import load_glyphs

import data


def make_numbered_split(sizes):
    """A split whose images are one pixel: (class, number in the class)."""
    images = np.array([[[[c, i]]] for c, size in enumerate(sizes) for i in range(size)], dtype=np.uint8)
    return data._build_split(
        "numbered", images, [str(c) for c in images[:, 0, 0, 0]], list(map(data.compute_digest, images))
    )


def sample_images(split, count, *shape):
    tasks = data.sample_tasks(split, [data.generator(i) for i in range(count)], *shape)
    images = (255 * torch.cat([tasks.support, tasks.query], 1)).round().long().flatten(2)
    return images, torch.cat([tasks.support_labels, tasks.query_labels], 1)


@pytest.mark.parametrize("seed", range(10))
def test_episodes_are_valid_for_any_class_sizes(seed):
    way, shot, query = (rng := np.random.default_rng(seed)).integers(2, 6, 3).tolist()
    sizes = rng.integers(shot + query, 20, way + seed).tolist()
    for images, labels in zip(*sample_images(make_numbered_split(sizes), 20, way, shot, query), strict=True):
        assert labels.dtype == torch.int64
        assert (
            labels[: way * shot].bincount().tolist() == [shot] * way
            and labels.bincount().tolist() == [shot + query] * way
        )
        assert len(images.unique(dim=0)) == len(images)  # support and query never overlap
        assert len(set(zip(images[:, 0].tolist(), labels.tolist(), strict=True))) == len(images[:, 0].unique()) == way


def test_labels_and_images_are_sampled_uniformly():
    images, labels = sample_images(make_numbered_split([4, 4, 8, 8]), 3000, 3, 1, 1)
    counts = (images[:, :3, 0] * 3 + labels[:, :3]).flatten().bincount()
    assert len(counts) == 12 and (counts - 750).abs().max() < 4 * 750**0.5
    support = images[:, :3].flatten(0, 1)
    sample_counts = support[support[:, 0] == 3, 1].bincount().float()
    assert (
        len(sample_counts) == 8 and (sample_counts - sample_counts.mean()).abs().max() < 4 * sample_counts.mean().sqrt()
    )


def test_glyphs_are_deterministic_and_in_the_unit_range():
    assert torch.equal(load_glyphs().images, data.load("glyphs", "val", 28).images)
    assert not torch.equal(load_glyphs().images, data.load("glyphs", "test", 28).images)
    assert data.to_float(torch.tensor([[[0, 255]]], dtype=torch.uint8)).flatten().tolist() == [0, 1]


def test_split_too_large_for_the_gpu_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (load_glyphs().images.nbytes, 2**40))
    split = load_glyphs().to(torch.device("cuda"))
    tasks = data.sample_tasks(split, [data.generator(0)], 5, 1, 1, torch.device("meta"))
    assert split is load_glyphs() and {part.device.type for part in tasks} == {"meta"}
