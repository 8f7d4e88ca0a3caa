"""Custom datasets: no image leaks between support, query and splits, and none is dropped silently."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_config, train_and_test, write_glyph_classes
from PIL import Image

import data
import its_maml
from data import InputError

SHORT_SETTINGS = {"steps": 1, "attacks": (), "select": "clean"}


def write_photos(path="photos"):
    for split, first in (("train", 0), ("val", 3), ("test", 6)):
        write_glyph_classes(Path(path, split), range(first, first + 3), range(6))
    return Path(path)


def get_class_sizes(split="test", path="photos"):
    loaded = data.load(path, split, 32)
    return dict(zip(loaded.classes, loaded.sizes, strict=True))


def test_duplicates_are_dropped_and_counted(capsys):
    test, before = write_photos() / "test", data.load("photos", "test", 32).compute_fingerprint()
    shutil.copy(test / "class 6/0.png", test / "class 6/0 (1).png")
    Image.open(test / "class 7/1.png").save(test / "class 7/again.bmp")
    assert data.load("photos", "test", 32).compute_fingerprint() == before
    assert "dropped 2 of 20 images" in capsys.readouterr().err
    shutil.copy(test / "class 8/0.png", test / "class 7/stray.png")  # it now has two labels
    assert get_class_sizes() == {"class 6": 6, "class 7": 6, "class 8": 5}


def test_benchmark_keeps_its_duplicates(tmp_path):
    test = write_photos(tmp_path / "root" / "flowers") / "test"
    shutil.copy(test / "class 6/0.png", test / "class 6/copy.png")
    assert get_class_sizes(path="flowers")["class 6"] == 7


def test_test_image_is_dropped_from_the_train_split():
    shutil.copy(write_photos() / "test/class 6/0.png", "photos/train/class 0/stray.png")
    assert get_class_sizes("train")["class 0"] == 6 and get_class_sizes()["class 6"] == 6


@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_duplicate_of_a_training_class_is_rejected(split):
    shutil.copytree(write_photos() / "train/class 1", f"photos/{split}/renamed")
    with pytest.raises(InputError, match=f"'renamed' of the {split} split .* 6 of its images are in the train split"):
        train_and_test(dataset="photos", **SHORT_SETTINGS)


def test_flat_test_dataset_uses_all_classes_unless_trained_on():
    flat = write_glyph_classes("flat", range(10, 13), range(6))
    results = train_and_test(dataset=write_photos(), test_dataset=(flat,), out="run", **SHORT_SETTINGS)
    assert results["test_data"] == {
        data.normalize_path(flat): data.load(flat, "test", 28, use_all_classes=True).compute_fingerprint()
    }
    for settings in ({"eval": "run/best.pt"}, {"dataset": "photos", "out": "other"}):
        with pytest.raises(InputError, match="is not new"):
            train_and_test(**SHORT_SETTINGS | {"dataset": "photos", "test_dataset": ("photos/train",)} | settings)


def test_dataset_is_recognized_under_any_path(tmp_path, monkeypatch):
    home = tmp_path / "home"
    write_photos(home / "photos")
    monkeypatch.chdir(home)
    monkeypatch.delenv("ROBUST_MAML_DATA")
    first = train_and_test(dataset="./photos", test_dataset=("photos/",), out=home / "run", **SHORT_SETTINGS)
    assert first["config"]["test_dataset"] == [first["config"]["dataset"]] == ["~/photos"]
    assert all(str(home).encode() not in file.read_bytes() for file in Path("run").iterdir())
    monkeypatch.chdir(tmp_path)
    assert its_maml.main(its_maml.Config(out=home / "run", resume=True, steps=2))["steps"] == 2
    shutil.move(home / "photos", "moved")
    assert its_maml.main(its_maml.Config(out=home / "run", dataset="moved", resume=True, steps=3))["steps"] == 3
    os.remove("moved/train/class 0/0.png")
    with pytest.raises(InputError, match="differs from the one that this run began with"):
        its_maml.main(its_maml.Config(out=home / "run", resume=True, steps=4))
    assert json.loads((home / "run/results.json").read_text())["steps"] == 3


def test_directory_named_like_a_benchmark_is_not_ignored():
    write_photos("cub")
    with pytest.raises(InputError, match=r"write \./cub"):
        make_config(dataset="cub")
    assert (
        make_config(dataset="./cub").dataset == make_config(dataset=Path("cub")).dataset == data.normalize_path("cub")
    )
    assert len(get_class_sizes(path="./cub")) == 3 and make_config(dataset="cub", data_root=".").dataset == "cub"


@pytest.mark.parametrize(("dtype", "white"), [(np.float32, 1), (np.uint16, 65535), (np.int32, 65535)])
def test_high_bit_depth_tiff_keeps_its_gray_levels(dtype, white):
    ramp = np.tile(np.arange(0, 256, 8), (32, 1))
    Image.fromarray((ramp / 255 * white).astype(dtype)).save("ramp.tif")
    assert np.array_equal(data.decode_image(Path("ramp.tif"), 32, 1)[..., 0], ramp)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [(np.float32, 255), (np.float32, np.nan), (np.uint16, 255), (np.uint16, 4095)]
)
def test_tiff_with_an_ambiguous_white_level_is_rejected(dtype, max_value):
    Image.fromarray(np.tile(np.linspace(0, max_value, 32), (32, 1)).astype(dtype)).save("ramp.tif")
    with pytest.raises(InputError, match="ramp.tif.*save it with 8 bits"):
        data.decode_image(Path("ramp.tif"), 32, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs links")
@pytest.mark.parametrize(
    ("link", "target"), [("class 6/x", "."), ("class 6/x", ".."), ("class 6/x", "../.."), ("x", ".")]
)
def test_symlink_cycle_adds_no_images(link, target, capsys):
    (write_photos() / "test" / link).symlink_to(target)
    assert get_class_sizes() == {"class 6": 6, "class 7": 6, "class 8": 6} and "dropped" not in capsys.readouterr().err


def test_directories_that_differ_by_case_are_two_classes():
    test = write_photos() / "test"
    if (test / "CLASS 6").exists():
        pytest.skip("this file system ignores case")
    (test / "class 7").rename(test / "CLASS 6")
    assert get_class_sizes() == {"class 6": 6, "CLASS 6": 6, "class 8": 6}


@pytest.mark.parametrize("content", [[], ["photo.cr2"]])
@pytest.mark.parametrize("flat", [False, True])
def test_class_with_no_readable_image_is_named(content, flat):
    directory = Path(write_glyph_classes("photos", range(9), range(6)) if flat else write_photos() / "test", "new")
    directory.mkdir()
    for name in content:
        (directory / name).touch()
    with pytest.raises(InputError, match="new holds no image"):
        get_class_sizes()


@pytest.mark.parametrize("prefix", [True, False])
def test_csv_files_beside_class_directories_define_the_splits(prefix):
    write_glyph_classes("flat", range(9), range(2))
    for split, classes in (("train", range(4)), ("test", range(4, 9))):
        rows = [f"{f'class {c}/' if prefix else ''}{i}.png,class {c}" for c in classes for i in range(2)]
        Path(f"flat/{split}.csv").write_text("\n".join(["filename,label", *rows]))
    assert sorted(get_class_sizes(path="flat")) == [f"class {c}" for c in range(4, 9)]
    with pytest.raises(InputError, match="val split of flat was not found"):  # a guess could overlap the lists
        get_class_sizes("val", "flat")


def test_csv_files_beside_split_directories_are_ignored():
    (write_photos() / "images").mkdir()
    Path("photos/test.csv").write_text("filename,label\nmoved.png,class 6")
    assert get_class_sizes() == {"class 6": 6, "class 7": 6, "class 8": 6}


def test_replaced_file_with_equal_size_and_mtime_is_decoded_again():
    file = write_photos() / "test/class 6/extra.bmp"
    actual = []
    for gray in (10, 20):
        Image.new("L", (32, 32), gray).save(file)
        os.utime(file, (0, 0))
        actual.append(data.load("photos", "test", 32).compute_fingerprint())
    assert actual[0] != actual[1]


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_split_larger_than_memory_is_mapped_read_only(monkeypatch):
    def load(path, mode=None):
        if mode == "c":
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return original_load(path, mode)

    original_load = np.load
    monkeypatch.setattr(np, "load", load)
    assert get_class_sizes(path=write_photos()) == {"class 6": 6, "class 7": 6, "class 8": 6}


def test_to_float_returns_contiguous_strides():
    for channels in (1, 3):
        images = data.to_float(torch.zeros(2, 4, 4, channels, dtype=torch.uint8))
        assert images.stride() == torch.empty(images.shape).stride()
