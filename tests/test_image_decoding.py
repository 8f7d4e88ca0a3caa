"""Every bit depth and polarity of PNG and TIFF gives the 8-bit image, or a message that names the file."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import data
from data import InputError

SIDE = 16


def make_samples(bits, channels=1):
    """Samples of that bit depth, (H, W, channel), and the same as bytes."""
    max_value = 2 ** min(bits, 8) - 1
    levels = np.random.default_rng(bits).integers(0, max_value + 1, (SIDE, SIDE, channels))
    levels[0, :2] = [[0], [max_value]]
    return np.round(levels * ((2**bits - 1) / max_value)).astype(np.uint64), levels * 255 // max_value


def pack_samples(row, bits, order=">"):
    if bits % 8 == 0:
        return row.astype(f"{order}u{bits // 8}").tobytes()
    return np.packbits([int(bit) for value in row.flat for bit in f"{value:0{bits}b}"]).tobytes()


def encode_png(samples, bits, color_type, **chunks):
    def make_chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    parts = {"IHDR": struct.pack(">IIBBBBB", SIDE, SIDE, bits, color_type, 0, 0, 0)} | chunks
    parts |= {"IDAT": zlib.compress(b"".join(b"\0" + pack_samples(row, bits) for row in samples)), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_chunk(name.encode(), content) for name, content in parts.items())


def encode_tiff(content, bits, photometric, order, channels=1, kind=1):
    tags = {256: SIDE, 257: SIDE, 258: bits, 259: 1, 262: photometric, 273: 8, 277: channels, 278: SIDE}
    tags |= {279: len(content), 339: kind}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return head + content + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def assert_reads_as(content, expected, may_raise=False):
    Path("sample").write_bytes(content)
    try:
        actual = data.decode_image(Path("sample"), SIDE, 3)
    except InputError as error:
        assert may_raise and "sample" in str(error)
    else:
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize(
    ("bits", "color_type"), [(bits, 0) for bits in (1, 2, 4)] + [(bits, t) for bits in (8, 16) for t in (0, 2, 4, 6)]
)
def test_png_of_any_bit_depth_is_decoded(bits, color_type):
    samples, expected = make_samples(bits, {0: 1, 2: 3, 4: 2, 6: 4}[color_type])
    if color_type > 2:  # on white
        expected = np.round(255 + (expected[..., :-1] - 255) * expected[..., -1:] / 255)
    assert_reads_as(encode_png(samples, bits, color_type), expected)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_png_with_a_palette_is_decoded(bits):
    samples, expected = make_samples(bits)
    palette = np.linspace(255, 0, 2**bits).round().astype(np.uint8).repeat(3).tobytes()
    assert_reads_as(encode_png(samples, bits, 3, PLTE=palette), 255 - expected)


@pytest.mark.parametrize(("bits", "channels"), [(bits, 1) for bits in (1, 2, 4, 8, 16)] + [(8, 3), (16, 3)])
def test_png_transparent_color_becomes_white(bits, channels):
    samples, expected = make_samples(bits, channels)
    key = samples[expected.max(2) > 0].min(0) if channels == 1 else samples[5, 5]
    expected[(samples == key).all(2)] = 255
    assert_reads_as(encode_png(samples, bits, channels - 1, tRNS=key.astype(">u2").tobytes()), expected)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16, 32, "float"])
def test_grayscale_tiff_is_decoded_or_rejected(bits, white_is_zero, order):
    samples, expected = make_samples(8 if bits == "float" else bits)
    if bits == "float":
        content = encode_tiff((samples / 255).astype(f"{order}f4").tobytes(), 32, 1 - white_is_zero, order, kind=3)
    else:
        content = encode_tiff(
            b"".join(pack_samples(row, bits, order) for row in samples), bits, 1 - white_is_zero, order
        )
    is_unsupported = bits == 32 or (bits == 12 and (white_is_zero or order == ">"))  # Pillow has no reader for these
    is_unsupported |= (bits, white_is_zero, order) == (16, True, ">")
    assert_reads_as(content, 255 - expected if white_is_zero else expected, may_raise=is_unsupported)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [8, 16])
def test_color_and_signed_tiff_is_decoded_or_rejected(bits, order):
    samples, expected = make_samples(bits, 3)
    assert_reads_as(encode_tiff(pack_samples(samples, bits, order), bits, 2, order, 3), expected)
    samples, expected = make_samples(bits)
    assert_reads_as(
        encode_tiff(pack_samples(samples // 2, bits, order), bits, 1, order, kind=2), expected, may_raise=True
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_despite_invalid_tags(orientation, kind):
    def encode_image(tags):
        Image.fromarray(make_samples(8, 3)[1].astype(np.uint8)).save(buffer := io.BytesIO(), kind, exif=tags)
        return buffer

    exif = Image.Exif()
    exif[274], exif[282] = orientation, 7.0
    expected = np.asarray(ImageOps.exif_transpose(Image.open(encode_image(exif))), int)
    invalid_exif = (
        exif.tobytes().replace(b"\x01\x1a\0\5", b"\x01\x1a\0\x0a").replace(b"\0\0\0\7\0\0\0\1", b"\xff\0\0\7\0\0\0\1")
    )
    assert_reads_as(encode_image(exif if kind == "TIFF" else invalid_exif).getvalue(), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0invalid header", b"Exif\0\0MM\0*\xff\xff\xff\xff", b"Exif\0\0II"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_invalid_exif_block_is_ignored(exif, kind):
    def encode_image(**options):
        Image.fromarray(make_samples(8, 3)[1].astype(np.uint8)).save(
            buffer := io.BytesIO(), kind, dpi=(72, 72), **options
        )
        return buffer

    assert_reads_as(encode_image(exif=exif).getvalue(), np.asarray(Image.open(encode_image()), int))
