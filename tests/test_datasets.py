"""Every layout on disk, on small fixtures made here."""

import codecs
import hashlib
import io
import os
import pickle
import shutil
import tarfile
import threading
import time
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import train_and_test
from PIL import Image
from torchvision import transforms
from torchvision.datasets import CIFAR100, Omniglot, utils

import data
import studies
from data import InputError
from studies import compare

SPLITS = ("train", "val", "test")
NAMES = {
    "cifarfs": (["apple", "bear", "bee"], ["beaver", "sea", "lamp"], ["baby", "worm", "man"]),
    "miniimagenet": (
        ["n01", "n02", "n03"],
        ["n01855672", "n09256479", "n02091244"],
        ["n01930112", "n07613480", "n03127925"],
    ),
    "tieredimagenet": (["a", "b", "c"], ["d", "e", "f"], ["g", "h", "i"]),
    "cub": (["001.A", "003.B", "199.C"], ["002.D", "006.E", "198.F"], ["004.G", "008.H", "200.I"]),
    "cars": (["001", "003", "195"], ["002", "006", "194"], ["004", "008", "196"]),
    "flowers": (["1", "2", "101"], ["010", "16", "102"], ["5", "009", "98"]),
    "omniglot": (
        ["Greek/character01", "Latin/character01", "Gurmukhi/character41"],
        ["Armenian/character01", "Hebrew/character01", "Mkhedruli_(Georgian)/character02"],
        ["ULOG/character01", "Gurmukhi/character42", "Gurmukhi/character45"],
    ),
}


def make_pixels(name, count=4):
    return np.random.default_rng(list(name.encode())).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def encode_png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_classes(path, names, count=4):
    for name in names:
        for i, image in enumerate(make_pixels(name, count)):
            write_file(path / name / f"{i}.png", encode_png(image))
    return path


def make_arrays(names):
    """Rows in another order than in the directories."""
    labels = [i for i in range(len(names)) for _ in range(4)]
    return np.concatenate([make_pixels(name) for name in names])[::-1], labels[::-1]


def write_cifar100(path):
    all_names = [name for names in NAMES["cifarfs"] for name in names]
    images, labels = make_arrays(all_names)
    for part, rows in [("train", slice(0, None, 2)), ("test", slice(1, None, 2))]:
        content = {b"data": images[rows].transpose(0, 3, 1, 2).reshape(-1, 3072), b"fine_labels": labels[rows]}
        write_file(path / "cifar-100-python" / part, pickle.dumps(content, protocol=2))
    write_file(
        path / "cifar-100-python" / "meta", pickle.dumps({"fine_label_names": [name.encode() for name in all_names]})
    )


def write_layout(layout, dataset, root):
    for split, names in zip(SPLITS, NAMES[dataset], strict=True):
        images, labels = make_arrays(names)
        if layout == "split directories":
            write_classes(root / dataset / split, names)
        elif layout == "class directories":
            write_classes(root / dataset.upper(), names)
        elif layout == "Bertinetto":
            write_classes(root / "cifar100" / "data", names)
            write_file(root / "cifar100" / "splits" / "bertinetto" / f"{split}.txt", "\n".join(names).encode())
        elif layout == "learn2learn":
            write_classes(root / "cifarfs" / "processed" / split, names)
            write_file(root / "cifarfs" / "cifar100" / "splits" / f"{split}.txt", b"")
        elif layout == "CUB_200_2011":
            write_classes(root / layout / "images", names)
        elif layout == "cubirds200":
            write_classes(root / layout / "CUB_200_2011" / "images", names)
        elif layout == "omniglot-py":
            write_classes(root / layout / "images_background", names[:2])
            write_classes(root / layout / "images_evaluation", names[2:])
        elif layout == "MAML-Pytorch":
            write_classes(root / "omniglot" / "processed" / "images_background", names[:2])
            write_classes(root / "omniglot" / "processed" / "images_evaluation", names[2:])
            write_file(root / "omniglot" / "raw" / "images_background.zip", b"")
        elif layout == "prototypical-networks":
            write_classes(root / "omniglot" / "data", names)
            write_file(root / "omniglot" / "splits" / "vinyals" / f"{split}.txt", b"")
        elif layout == "DeepEMD":
            write_classes(root / "cifar_fs" / f"meta-{split}", names)
        elif layout == "FEAT":
            write_classes(root / dataset / "images", names)
            rows = "".join(f"{name}/{i}.png,{name},0,1,0\n" for name in names for i in range(4))
            write_file(root / dataset / "split" / f"{split}.csv", f"filename, label, concept_label\n{rows}".encode())
        elif layout == "list":
            files = [f"{split}{i}.png" for i in range(len(images))]
            for file, image in zip(files, images, strict=True):
                write_file(root / "mini-imagenet" / "images" / file, encode_png(image))
            rows = "".join(f"{file},{names[label]}\n" for file, label in zip(files, labels, strict=True))
            write_file(root / "mini-imagenet" / f"{split}.csv", f"filename,label\n{rows}".encode())
        elif layout == "cifar-100-python":
            write_cifar100(root)
        elif layout == "cache":
            index = {name: [i for i, y in enumerate(labels) if names[y] == name] for name in names}
            file = f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
            write_file(root / file, pickle.dumps({"image_data": images, "class_dict": index}, protocol=5))
        elif layout == "CIFAR_FS":
            write_file(root / layout / f"CIFAR_FS_{split}.pickle", pickle.dumps({b"data": images, b"labels": labels}))
        elif layout == "category_split":
            stem = str(root / "MiniImagenet" / "miniImageNet_category_split_")
            content = pickle.dumps({"data": images, "labels": np.array(labels)})
            parts = [f"train_phase_{phase}" for phase in SPLITS] if split == "train" else [split]
            for part in parts:
                write_file(Path(f"{stem}{part}.pickle"), content)
        elif layout == "encoded":
            buffers = [np.frombuffer(encode_png(image), np.uint8)[:, None] for image in images]
            write_file(root / "tiered-imagenet" / f"{split}_images_png.pkl", pickle.dumps(buffers))
            write_file(
                root / "tiered-imagenet" / f"{split}_labels.pkl", pickle.dumps({"label_specific": np.array(labels)})
            )
    return root


def sample_queries(dataset, split="train", root=None):
    loaded = data.load(str(dataset), split, 32, root, 3)
    return data.sample_tasks(loaded, [data.generator(i) for i in range(4)], 2, 1, 3).query


@pytest.mark.parametrize(
    ("dataset", "layout"),
    [
        *[
            ("cifarfs", layout)
            for layout in ("cifar-100-python", "CIFAR_FS", "class directories", "Bertinetto", "learn2learn")
        ],
        *[("miniimagenet", layout) for layout in ("list", "cache", "category_split", "class directories")],
        *[("tieredimagenet", "encoded"), ("omniglot", "omniglot-py"), ("cub", "CUB_200_2011")],
        *[("cub", "cubirds200"), ("cub", "FEAT"), ("miniimagenet", "FEAT"), ("cifarfs", "DeepEMD")],
        *[("omniglot", "MAML-Pytorch"), ("omniglot", "prototypical-networks")],
        *[(dataset, "class directories") for dataset in ("cub", "cars", "flowers", "omniglot")],
    ],
)
def test_every_layout_gives_the_same_episodes_and_trains(dataset, layout, tmp_path, monkeypatch):
    monkeypatch.setitem(data.DATASETS, dataset, data.info(dataset)._replace(class_counts=(3, 3, 3)))
    original, other = (
        write_layout("split directories", dataset, tmp_path / "a"),
        write_layout(layout, dataset, tmp_path / "b"),
    )
    for split in SPLITS:
        assert torch.equal(sample_queries(dataset, split, other), sample_queries(dataset, split, original))
    results = train_and_test("maml", dataset=dataset, data_root=other, steps=1, attacks=())
    assert results["results"][0]["dataset"] == dataset


def test_complete_copy_takes_precedence_over_a_partial_one(tmp_path, monkeypatch):
    monkeypatch.setitem(data.DATASETS, "omniglot", data.info("omniglot")._replace(class_counts=(3, 3, 3)))
    root = write_layout("omniglot-py", "omniglot", tmp_path / "root")
    write_classes(root / "omniglot" / "unpacked" / "images_background", ["Greek/character09"])
    write_classes(root / "omniglot" / "unpacked" / "images_evaluation", ["ULOG/character09"])
    assert sorted(data.load("omniglot", "train", 28).classes) == sorted(NAMES["omniglot"][0])


@pytest.mark.parametrize("split", ["train", "val"])
def test_wrong_class_count_trains_only_as_a_custom_dataset(split, tmp_path, monkeypatch):
    monkeypatch.setitem(data.DATASETS, "cifarfs", data.info("cifarfs")._replace(class_counts=(3, 3, 3)))
    copy = write_layout("split directories", "cifarfs", tmp_path / "root") / "cifarfs"
    write_classes(copy / split, ["pickup truck"])
    with pytest.raises(InputError, match=f"{split} split of cifarfs has 4 classes here.* has 3.*path as --dataset"):
        train_and_test("maml", dataset="cifarfs", steps=1, attacks=())
    assert train_and_test("maml", dataset=copy, steps=1, attacks=())["results"][0]["dataset"] == data.normalize_path(
        copy
    )


def test_wrong_test_class_count_is_named_in_every_output(tmp_path, capsys):
    write_classes(tmp_path / "root" / "cub" / "test", [*NAMES["cub"][2], "012.J"])
    results = train_and_test("maml", test_dataset=("glyphs", "cub"), steps=1, attacks=(), out="run")
    assert [row.get("classes") for row in results["results"]] == [None, 4]
    assert "cub (4 of 50 classes), 1-shot" in capsys.readouterr().out
    assert compare.main(["run"])[1]["test"] == "cub (4 of 50 classes), 1-shot"
    run = studies.load("run", test_dataset="cub")
    next(run.iterate_tasks(2))
    assert run.describe_run()["dataset"] == "cub (4 of 50 classes)"


def test_lock_file_of_another_user_is_ignored(tmp_path, monkeypatch):
    def open_path(path, *args, original_open=Path.open, **options):
        if path.name == ".lock":
            raise PermissionError
        return original_open(path, *args, **options)

    monkeypatch.setattr(Path, "open", open_path)
    assert len(data.load("cub", "test", 32, write_layout("split directories", "cub", tmp_path / "root")).classes) == 3


def test_published_split_sizes():

    def count_splits(dataset, names):
        return [[data._get_published_split(dataset, name) for name in names].count(split) for split in SPLITS]

    assert (
        count_splits("cub", [f"{i:03}.Bird" for i in range(1, 201)])
        == [100, 50, 50]
        == list(data.info("cub").class_counts)
    )
    assert count_splits("cars", [str(i) for i in range(1, 197)]) == [98, 49, 49] == list(data.info("cars").class_counts)
    assert (
        count_splits("flowers", [str(i) for i in range(1, 103)])
        == [71, 15, 16]
        == list(data.info("flowers").class_counts)
    )
    for dataset in ("cifarfs", "miniimagenet"):
        assert count_splits(dataset, set(" ".join(data.HELD_OUT_CLASSES[dataset]).split())) == [0, 16, 20]


@pytest.mark.parametrize("dataset", ["cub", "cars", "flowers"])
def test_classes_numbered_from_zero_are_rejected(dataset, tmp_path):
    write_classes(tmp_path / "root" / dataset, ["0", "4", "5"])
    with pytest.raises(InputError, match="counts from 1"):
        sample_queries(dataset, "test")


def test_test_dataset_needs_only_its_test_split(tmp_path):
    write_classes(tmp_path / "root" / "cars" / "test", NAMES["cars"][2], count=8)
    custom = write_classes(tmp_path / "mine" / "test", "abc", count=8).parent
    results = train_and_test(
        "troba", test_dataset=("cars", custom), steps=1
    )  # trained on grayscale 28 px, from color 32 px
    assert {row["dataset"] for row in results["results"]} == {"cars", str(custom)}


def test_flat_directory_gets_a_fixed_split_that_is_printed(tmp_path, capsys):
    for i in range(16):
        write_classes(tmp_path / "mine", [f"class {i}"], count=4 + i)
    actual = [data.load("mine", split, 32).classes for split in SPLITS]
    assert [len(names) for names in actual] == [6, 5, 5] and len(set(sum(actual, []))) == 16
    assert sorted(actual[2]) == ["class 0", "class 15", "class 3", "class 8", "class 9"]
    assert f"classes of the test split of mine: {', '.join(sorted(actual[2]))}" in capsys.readouterr().err
    assert train_and_test(dataset="mine", k_train=1, steps=1)["steps"] == 1


def test_system_files_and_file_names_do_not_change_episodes(tmp_path):
    clean, cluttered = write_classes(tmp_path / "clean" / "train", "abc").parent, tmp_path / "mes données"
    for name, saved_as in zip("abc", ["Zèbre à pois", unicodedata.normalize("NFD", "éa"), "B [1]"], strict=True):
        for i, image in enumerate(make_pixels(name)):
            write_file(cluttered / "Train" / saved_as / f"photo n°{9 - i}.PNG", encode_png(image))
        for unrelated_name in (".DS_Store", "._photo.PNG", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/x.png"):
            write_file(cluttered / "Train" / saved_as / unrelated_name, b"junk")
    write_file(cluttered / "Train" / "__MACOSX" / "a" / "x.png", b"junk")
    assert torch.equal(sample_queries(cluttered), sample_queries(clean))


def test_color_modes_and_exif_rotation_give_the_same_pixels():
    def encode_and_decode(image, kind="PNG", **options):
        image.save(buffer := io.BytesIO(), kind, **options)
        return data.decode_image(buffer.getvalue(), 16, 3)

    color = Image.fromarray(make_pixels("a")[0, :, :24]).quantize(64)
    gray, exif = color.convert("L"), Image.Exif()
    exif[0x0112] = 6
    expected = encode_and_decode(color.convert("RGB"))
    for actual in (
        encode_and_decode(color),
        encode_and_decode(color.convert("RGBA")),
        encode_and_decode(color.convert("RGB").convert("CMYK"), "TIFF"),
        encode_and_decode(color.convert("RGB").transpose(Image.Transpose.ROTATE_90), exif=exif),
    ):
        assert np.array_equal(actual, expected)
    for image in (gray, gray.convert("LA"), Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)):
        assert np.array_equal(encode_and_decode(image), encode_and_decode(gray.convert("RGB")))
    assert (encode_and_decode(Image.new("RGBA", (4, 4))) == 255).all()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", ";").encode(),
        lambda text: text.replace(",", "\t").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("n01\n", "n01\u00a0\n", 1).replace(",n02", ",\u200bn02", 1).encode(),
        lambda text: text.replace(",n0", ",my n0").replace("my n01", "my\u00a0n01", 1).encode(),
        lambda text: ("sep=;\nMy photos, 2024\n\n" + text.replace(",", ";")).encode(),
        lambda text: text.upper().replace(",", " , ").strip().encode(),
        lambda text: (text.replace("\n", ",,\n") + ",,,\n\n").encode(),
        lambda text: "\n".join('"{1}","{0}"'.format(*line.split(",")) for line in text.split()).encode(),
    ],
)
def test_csv_variants_give_the_same_episodes(save, tmp_path):
    csv_file = write_layout("list", "miniimagenet", tmp_path / "root") / "mini-imagenet" / "train.csv"
    expected = sample_queries("miniimagenet")
    csv_file.write_bytes(save(csv_file.read_text()))
    assert torch.equal(sample_queries("miniimagenet"), expected)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: text.encode("utf-16"), "save it as CSV UTF-8"),
        (lambda text: text.partition("\n")[2].encode(), "needs the header"),
        (lambda text: b"", "needs the header"),
        (lambda text: text.replace("n01", "N01", 1).encode(), "only by case"),
        (lambda text: text.replace("n01", "n01.", 1).encode(), "only by case, width or a dot"),
        (lambda text: text.replace("n01", "ｎ０１", 1).encode(), "only by case, width or a dot"),
        (lambda text: (text + "gone.png,n01\n").encode(), "line 14: 'gone.png' is not in"),
        (lambda text: (text + "train0.png,n01\n").encode(), "line 14: 'train0.png' is listed twice"),
        (lambda text: (text + "val0.png\n").encode(), "line 14: expected a filename and a label"),
    ],
)
def test_invalid_csv_error_names_the_cause(save, cause, tmp_path):
    csv_file = write_layout("list", "miniimagenet", tmp_path / "root") / "mini-imagenet" / "train.csv"
    csv_file.write_bytes(save(csv_file.read_text()))
    with pytest.raises(InputError, match=f"train.csv.*{cause}"):
        sample_queries("miniimagenet")


def test_corrupt_image_is_named_and_nothing_is_cached(tmp_path):
    write_file(
        write_classes(tmp_path / "mine" / "train", "ab") / "b" / "cut.png", encode_png(make_pixels("a")[0])[:200]
    )
    with pytest.raises(InputError, match="cut.png"):
        sample_queries("mine")
    assert os.listdir(tmp_path / "root" / "decoded") == [".lock"]


def test_class_in_two_splits_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(data.DATASETS, "miniimagenet", data.info("miniimagenet")._replace(class_counts=(3, 3, 3)))
    write_classes(tmp_path / "mine" / "train", ["Café", "b"])
    write_classes(tmp_path / "mine" / "test", [unicodedata.normalize("NFD", "café"), "c"])
    with pytest.raises(InputError, match="in both .*train and .*test.*move all class directories into one"):
        sample_queries("mine")
    csv_file = write_layout("list", "miniimagenet", tmp_path / "root") / "mini-imagenet" / "val.csv"
    csv_file.write_text(csv_file.read_text().replace("n01855672", "n01"))
    with pytest.raises(InputError, match="'n01' is in both"):
        train_and_test("maml", dataset="miniimagenet")


def test_pickles_cannot_run_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    file = tmp_path / "root" / "CIFAR_FS_train.pickle"
    for content, cause in [
        (pickle.dumps(Code()), "would run .*mkdir"),
        (b"<html>", "not a complete pickle"),
        (pickle.dumps({}), "does not hold"),
    ]:
        write_file(file, content)
        with pytest.raises(InputError, match=f"CIFAR_FS_train.pickle.*{cause}"):
            sample_queries("cifarfs")
    assert not Path("ran").exists()


def test_python_2_pickle_is_read():
    array = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I2\ntcnumpy\ndtype\n(S'u1'\nI0\nI1\ntRI00\nS'\\xff\\x01'\ntb"  # noqa: E501
    Path("old").write_bytes(b"(dS'data'\n" + array + b"s.")
    assert data.read_pickle(Path("old"))["data"].tolist() == [255, 1]


@pytest.mark.parametrize("file", ["flowers/imagelabels.mat", "cars/test_data.hdf5", "tieredimagenet/train_images.npz"])
def test_unsupported_layouts_are_named(file, tmp_path):
    write_file(tmp_path / "root" / file, b"")
    write_classes(tmp_path / "root" / Path(file).parent, ["jpg"])
    with pytest.raises(InputError, match="train/CLASS.*mat, HDF5 and .npz files are not read"):
        sample_queries(Path(file).parent)


def test_split_is_decoded_once_until_its_source_changes(tmp_path, capsys):
    source = write_classes(tmp_path / "mine" / "train", "ab")
    first = sample_queries("mine")
    assert "decoding the train split of mine 8/8" in capsys.readouterr().err
    assert torch.equal(sample_queries("mine"), first) and "decoding" not in capsys.readouterr().err
    write_file(source / "a" / "0.png", encode_png(np.zeros((32, 32, 3), np.uint8)))
    assert not torch.equal(sample_queries("mine"), first)
    (source / "b" / "0.png").unlink()
    assert sorted(data.load("mine", "train", 32).sizes) == [3, 4]
    assert len(list((tmp_path / "root" / "decoded").glob("*.np?"))) == 2  # the outdated files are deleted


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_truncated_cache_is_rebuilt(suffix, tmp_path):
    write_classes(tmp_path / "mine" / "train", "ab")
    first = sample_queries("mine")
    (file,) = (tmp_path / "root" / "decoded").glob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:300])
    assert torch.equal(sample_queries("mine"), first)


def run_twice_concurrently(work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: work(), range(2)))


def test_concurrent_loads_decode_once(tmp_path, monkeypatch):
    write_classes(tmp_path / "mine" / "train", "ab")
    decode, calls = data.decode_image, []
    monkeypatch.setattr(data, "decode_image", lambda *args: (calls.append(time.sleep(0.01)), decode(*args))[1])
    assert torch.equal(*run_twice_concurrently(lambda: sample_queries("mine"))) and len(calls) == 8


def test_full_disk_while_decoding_raises_input_error(tmp_path):
    resource = pytest.importorskip("resource")
    write_classes(tmp_path / "mine" / "train", "ab", count=20)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(InputError, match="could not write"):
            sample_queries("mine")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path / "root" / "decoded") == [".lock"]


def test_read_only_root_uses_the_home_cache(tmp_path, monkeypatch):
    root = write_layout("split directories", "cars", tmp_path / "root")
    mkdir = Path.mkdir

    def mkdir_read_only(path, *args, **kwargs):  # permission bits would not stop the superuser
        if root in Path(path).parents:
            raise PermissionError(13, "Read-only file system")
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", mkdir_read_only)
    assert sample_queries("cars").shape == (4, 6, 3, 32, 32)
    assert os.listdir(root) == ["cars"] and list((tmp_path / "home").rglob("*.npy"))


def test_split_over_the_size_limit_is_rejected_before_decoding(tmp_path, monkeypatch):
    write_file(write_classes(tmp_path / "mine" / "train", "ab") / "a" / "broken.png", b"")
    monkeypatch.setattr(data, "MAX_SPLIT_BYTES", 9 * 3072 - 1)
    with pytest.raises(InputError, match="lower --image_size"):
        sample_queries("mine")


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serves the directory `server` on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "server")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def archive(server_url, tmp_path, monkeypatch):
    write_cifar100(tmp_path / "server")
    file = tmp_path / "server" / "cifar-100-python.tar.gz"
    with tarfile.open(file, "w:gz") as packed:
        packed.add(tmp_path / "server" / "cifar-100-python", "cifar-100-python")
    monkeypatch.setattr(CIFAR100, "url", f"{server_url}/{file.name}")
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(file.read_bytes()).hexdigest())
    return file


def test_concurrent_loads_download_once(archive, tmp_path, monkeypatch):
    download, calls = utils.download_and_extract_archive, []
    monkeypatch.setattr(utils, "download_and_extract_archive", lambda *a, **k: calls.append(download(*a, **k)))
    assert (
        run_twice_concurrently(lambda: sorted(data.load("cifarfs", "val", 32).classes))
        == [["beaver", "lamp", "sea"]] * 2
    )
    assert len(calls) == 1
    archive.unlink()
    assert len(data.load("cifarfs", "test", 32).classes) == 3
    assert sorted(os.listdir(tmp_path / "root")) == [".lock", "cifar-100-python", "decoded"]


def test_omniglot_downloads_both_archives(server_url, tmp_path, monkeypatch):
    server, sums = write_layout("omniglot-py", "omniglot", tmp_path / "server") / "omniglot-py", {}
    for name in Omniglot.zips_md5:
        file = Path(shutil.make_archive(str(server / name), "zip", server, name))
        assert zipfile.is_zipfile(file)
        sums[name] = hashlib.md5(file.read_bytes()).hexdigest()
    monkeypatch.setattr(Omniglot, "download_url_prefix", f"{server_url}/omniglot-py")
    monkeypatch.setattr(Omniglot, "zips_md5", sums)
    assert sorted(data.load("omniglot", "test", 28).classes) == sorted(NAMES["omniglot"][2])


@pytest.mark.parametrize(
    ("fault", "cause"), [("html", "corrupted"), ("interrupted", "corrupted"), ("unreachable", "404")]
)
def test_failed_download_leaves_no_files_and_names_the_fix(fault, cause, archive, tmp_path):
    archive.write_bytes(b"<html>Quota exceeded</html>" if fault == "html" else archive.read_bytes()[:500])
    if fault == "unreachable":
        archive.unlink()
    with pytest.raises(InputError, match=f"download cifarfs.*{cause}.*root.cifar-100-python.*--dataset glyphs"):
        data.load("cifarfs", "train", 32)
    assert os.listdir(tmp_path / "root") == [".lock"]


def encode_white_box(width, height, box):
    """A black image with a white box."""
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    return encode_png(image)


def test_cub_center_crop_equals_torchmeta(tmp_path):
    photo = Image.fromarray(make_pixels("bird")[0, :6, :9]).resize((288, 192), Image.Resampling.BICUBIC)
    write_file(tmp_path / "root" / "cub" / "test" / "004.A" / "0.png", encode_png(np.asarray(photo)))
    expected = transforms.CenterCrop(32)(transforms.Resize(48)(photo))
    assert np.abs(data.load("cub", "test", 32).images[0].numpy() - np.asarray(expected, int)).max() <= 1


def test_cars_are_cropped_to_their_boxes_or_rejected(tmp_path):
    write_file(tmp_path / "root" / "cars" / "004" / "a.png", encode_white_box(300, 200, (40, 10, 210, 130)))
    write_file(tmp_path / "root" / "cars" / "008" / "b.png", encode_white_box(300, 200, (90, 70, 300, 200)))
    with pytest.raises(InputError, match="a.png needs a bounding box in .*boxes.csv"):
        data.load("cars", "test", 32)
    write_file(
        tmp_path / "root" / "cars" / "boxes.csv", b"filename,x1,y1,x2,y2\n004/a.png,50,20,200,120\nb.png,100,80,300,201"
    )
    assert (data.load("cars", "test", 32).images == 255).all()


@pytest.mark.parametrize("parents", [("images_background", "images_evaluation"), ("", ""), ("test", "test")])
def test_omniglot_given_by_path_has_a_class_per_character(parents, tmp_path):
    names = ["Greek/character01", "Greek/character02", "Latin/character01"]
    write_classes(tmp_path / "handwriting" / parents[0], names[:2])
    write_classes(tmp_path / "handwriting" / parents[1], names[2:])
    assert sorted(data.load("handwriting", "test", 32, use_all_classes=True).classes) == names


@pytest.mark.parametrize(
    "prefix", ["images/", "./images/", "../images/", "../../photos/images/", "{root}/images/", ".\\images\\"]
)
def test_csv_names_images_by_any_path_that_resolves(prefix, tmp_path):
    write_classes(tmp_path / "photos" / "images", "ab")
    csv_file = tmp_path / "photos" / "split" / "train.csv"

    def load_with_prefix(prefix):
        rows = [f"{prefix}{name}/{index}.png,{name}" for name in "ab" for index in range(4)]
        write_file(csv_file, "\n".join(["filename,label", *rows]).encode())
        return data.load("photos", "train", 32).compute_fingerprint()

    assert load_with_prefix(prefix.format(root=tmp_path / "photos")) == load_with_prefix("")


def test_csv_names_images_outside_its_directory(tmp_path):
    write_classes(tmp_path / "elsewhere", "a")
    write_file(tmp_path / "lists" / "test.csv", b"filename,label\n../elsewhere/a/0.png,a\n../elsewhere/a/1.png,a")
    assert data.load("lists", "test", 32).sizes == [2]


@pytest.mark.parametrize("layout", ["split directories", "list"])
def test_data_root_with_any_name_is_its_benchmark_and_no_other(layout, tmp_path, monkeypatch):
    for name in ("miniimagenet", "cifarfs", "cub"):
        monkeypatch.setitem(data.DATASETS, name, data.info(name)._replace(class_counts=(3, 3, 3)))
    monkeypatch.setattr(data, "_download_dataset", lambda *_: False)
    (directory,) = write_layout(layout, "miniimagenet", tmp_path / "a").iterdir()
    root = directory.rename(tmp_path / "ravi--2017")
    assert sorted(data.load("miniimagenet", "train", 32, root).classes) == NAMES["miniimagenet"][0]
    for other in ("cifarfs", "cub"):
        with pytest.raises(InputError, match="was not found"):
            data.load(other, "test", 32, root)


@pytest.mark.usefixtures("two_threads")
def test_images_are_decoded_concurrently_and_in_order(monkeypatch):
    def decode_slowly(*args):
        threads.add(threading.current_thread())
        time.sleep(0.002)
        return decode_image(*args)

    threads = set()
    decode_image = data.decode_image
    monkeypatch.setattr(data, "decode_image", decode_slowly)
    images = make_pixels("a", 70)
    decoded = data.decode_images([("", encode_png(image)) for image in images], 32, 3)
    assert np.array_equal(list(decoded), images) and len(threads - {threading.main_thread()}) == 2
