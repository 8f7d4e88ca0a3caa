"""A torch.utils.data.Dataset works as a directory does: the same episodes, fingerprints and leakage checks."""

import pytest
import torch
from helpers import finish_run, get_accuracies, load_weights, make_run, train_and_test, write_glyph_classes
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import data
import its_maml
import studies
from data import InputError
from studies import compare

SHORT_SETTINGS = {"steps": 1, "attacks": (), "select": "clean"}
CLASS_INDICES = {"train": range(3), "val": range(3, 6), "test": range(6, 9)}


def make_splits(size=28, **options):
    directory = write_glyph_classes("all", range(9), range(6))
    return {
        name: data.make_split(ImageFolder(directory), size, labels, **options) for name, labels in CLASS_INDICES.items()
    }


def fit_nearest_mean(images, labels):
    means = torch.stack([images[labels == label].mean(0).flatten() for label in labels.unique()])
    return lambda queries: -(queries.flatten(1)[:, None] - means).square().mean(2)


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor()])
def test_split_has_the_fingerprint_of_its_directory(transform):
    write_glyph_classes("photos/test", range(3), range(6))
    split = data.make_split(ImageFolder("photos/test", transform), 20)
    expected = data.load("photos", "test", 20)
    assert (split.compute_fingerprint(), split.classes) == (expected.compute_fingerprint(), expected.classes)


def test_classes_are_selected_by_label_or_name_through_a_subset():
    dataset = Subset(ImageFolder(write_glyph_classes("all", range(4), range(6))), range(3, 24))
    split = data.make_split(dataset, 20, classes=[0, "class 2"])
    assert dict(zip(split.classes, split.sizes, strict=True)) == {"class 0": 3, "class 2": 6}


def test_run_on_splits_equals_a_run_on_directories_and_resumes():
    for name, class_indices in CLASS_INDICES.items():
        write_glyph_classes(f"photos/{name}", class_indices, range(6))
    settings = SHORT_SETTINGS | {"steps": 2, "val_every": 1}
    expected = train_and_test(**settings, dataset="photos", out="directory")
    train_and_test(**SHORT_SETTINGS | {"val_every": 1}, dataset=make_splits(), image_size=None, out="memory")
    actual = train_and_test(**settings, dataset=make_splits(size=20), out="memory", resume=True)  # decoded again
    assert torch.equal(load_weights("memory/last.pt"), load_weights("directory/last.pt"))
    assert get_accuracies(actual) == get_accuracies(expected)
    assert [actual["identity"][name] for name in ("train", "val")] == [
        expected["identity"][n] for n in ("train", "val")
    ]
    assert compare.main(["memory"])[0]["test"] == "ImageFolder (in memory), 1-shot"
    with pytest.raises(InputError, match="pass it to the Config"):
        its_maml.main(its_maml.Config(eval="memory"))


def test_grayscale_splits_train_a_grayscale_model():
    run = make_run(**SHORT_SETTINGS, dataset=make_splits(channels=1))
    assert run.sample_tasks().query.shape[2] == 1 and finish_run(run)["steps"] == 1


def test_training_classes_are_rejected_in_any_test():
    splits = make_splits()
    train = splits["train"]
    renamed = data.make_split(TensorDataset(data.to_float(train.images), torch.arange(18) // 6), 28)
    train_and_test(**SHORT_SETTINGS, dataset=splits, out="run")
    for use_split in [
        lambda: train_and_test(**SHORT_SETTINGS, dataset=splits | {"test": renamed}),
        lambda: its_maml.main(its_maml.Config(eval="run", test_dataset=renamed)),
        lambda: studies.score(fit_nearest_mean, "pixels", dataset=splits | {"test": renamed}, n_way=3, n_query=3),
    ]:
        with pytest.raises(InputError, match="is not new"):
            use_split()


def test_score_takes_a_test_split():
    settings = {"n_way": 3, "n_query": 3, "test_tasks": 4, "image_size": 28}
    directory = write_glyph_classes("photos/test", CLASS_INDICES["test"], range(6)).removesuffix("/test")
    expected = studies.score(fit_nearest_mean, "directory", dataset=directory, **settings)
    actual = studies.score(fit_nearest_mean, "memory", dataset=make_splits()["test"], **settings)
    assert get_accuracies(actual) == get_accuracies(expected)
    assert list(actual["test_data"].values()) == list(expected["test_data"].values())


def test_duplicates_are_dropped():
    images = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 1, 16, 16)
    assert data.make_split([(images[i], label) for i, label in [(0, "a"), (0, "a"), (1, "a"), (2, "b")]], 16).sizes in (
        [2, 1],
        [1, 2],
    )


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ([(torch.full((3, 4, 4), -1.0), 0)], r"floats in \[0, 1\].*normalize inside the model"),
        ([(torch.zeros(8, 8, 3), 0)], r"shape \(C, H, W\)"),
        ([(torch.zeros(3, 4, 4), [0, 1])], "a label must be an integer or a string"),
        ([{"image": torch.zeros(3, 4, 4)}], r"must be a pair \(image, label\)"),
        ([], "has no images"),
        (iter([]), "map-style"),
    ],
)
def test_invalid_dataset_error_names_the_cause(dataset, cause):
    with pytest.raises(InputError, match=cause):
        data.make_split(dataset, 16)
