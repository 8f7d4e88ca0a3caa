"""Batched augmentation against torchvision's transforms."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torchvision import transforms
from torchvision.transforms import functional

import data


def make_photo():
    return F.interpolate(torch.rand(1, 3, 5, 5, generator=data.generator("photo")), 32, mode="bilinear")[0]


def make_samples(count):
    return torch.rand(count, data.AUGMENT_DRAWS, generator=data.generator("draws"))


def compute_ks_distance(a, b):
    """Kolmogorov-Smirnov: the largest gap between two samples' distribution functions."""
    points = torch.cat([a, b])
    below = [torch.searchsorted(x.sort().values, points, right=True) / len(x) for x in (a, b)]
    return float((below[0] - below[1]).abs().max())


@pytest.mark.parametrize(("solarize", "crop"), [(0.0, 0.08), (0.2, 0.08), (0.0, 0.6)])
@pytest.mark.slow
def test_statistics_match_torchvision(solarize, crop):
    reference = transforms.Compose([
        transforms.RandomResizedCrop(32, (crop, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomSolarize(0.5, solarize),
    ])  # fmt: skip
    torch.manual_seed(0)
    image, count = make_photo(), 2000
    expected = torch.stack([reference(image) for _ in range(count)])
    actual = data.augment(image.expand(count, -1, -1, -1), make_samples(count), solarize, crop)

    def compute_statistics(x):
        yield from x.mean((2, 3)).T  # color
        yield x.std((1, 2, 3))  # contrast
        yield (x.amax(1) - x.amin(1)).mean((1, 2))  # saturation and grayscale
        yield (x[..., :16] - x[..., 16:]).mean((1, 2, 3))  # flip
        yield from (x.diff(dim=d).abs().mean((1, 2, 3)) for d in (2, 3))  # zoom

    gaps = [
        compute_ks_distance(a, b) for a, b in zip(compute_statistics(actual), compute_statistics(expected), strict=True)
    ]
    assert max(gaps) < 1.95 * (2 / count) ** 0.5  # the 0.1% level
    assert actual.min() >= 0 and actual.max() <= 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_jitter_equals_torchvision_in_every_order(order):
    image, factors = make_photo(), torch.tensor([0.9, 0.2, 0.95, 0.1])
    steps = [
        lambda x: functional.adjust_brightness(x, 1.32),
        lambda x: functional.adjust_contrast(x, 0.76),
        lambda x: functional.adjust_saturation(x, 1.18),
        lambda x: functional.adjust_hue(x, -0.08),
    ]
    expected = image
    for i in order:
        expected = steps[i](expected)
    times = torch.tensor(order).argsort() / 4
    actual = data._jitter_colors(
        image[None], torch.cat([factors, times])[None], torch.ones(1, 1, 1, 1, dtype=torch.bool)
    )
    torch.testing.assert_close(actual[0], expected, atol=1e-5, rtol=0)


def test_crop_equals_torchvision():
    box = torch.tensor([(0.25 - 0.08) / 0.92] * 10 + [0.5] * 10 + [3.5 / 17, 9.5 / 17])  # 16 px at left 3, top 9
    actual = data._crop_and_resize(make_photo()[None], box[None], torch.tensor([False]), 0.08)[0]
    torch.testing.assert_close(actual, functional.resized_crop(make_photo(), 9, 3, 16, 16, [32, 32]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
def test_each_image_has_independent_samples(channels):
    images = make_photo()[:channels].expand(20, -1, -1, -1)
    batched = data.augment(images, make_samples(20), 0.2)
    assert len(batched.unique(dim=0)) == 20
    torch.testing.assert_close(batched[7:8], data.augment(images[:1], make_samples(20)[7:8], 0.2))


def test_crop_of_the_full_area_keeps_the_image():
    images = make_photo().expand(200, -1, -1, -1)
    cropped = data._crop_and_resize(images, make_samples(200)[:, :22], torch.zeros(200, dtype=torch.bool), 1)
    torch.testing.assert_close(cropped, images)
