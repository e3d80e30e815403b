"""Image files as people save them."""

import re
import struct
import threading
import time
import zlib

import numpy as np
import pytest
from commands import load, write_pictures
from PIL import Image
from sdc_models.data import decoding, deep
from sdc_models.data.decoding import read_image


def picture():
    """Grey, with no symmetry."""
    return Image.fromarray(np.kron([[0, 85], [170, 255]], np.ones((16, 16))).astype(np.uint8))


def sixteen_bit():
    return Image.fromarray(np.asarray(picture()).astype(np.uint16) * 257)


def with_clear_corner(mode):
    """Where the picture is white, this is transparent over black."""
    grey = np.asarray(picture())
    layers = np.stack([grey * (grey < 255), 255 * (grey < 255)], -1).astype(np.uint8)
    return Image.fromarray(layers).convert(mode)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", picture),
        ("grey.JPG", picture),
        ("rgb.bmp", lambda: picture().convert("RGB")),
        ("rgb.webp", lambda: picture().convert("RGB")),
        ("palette.png", lambda: picture().convert("RGB").quantize(4)),
        ("palette.gif", lambda: picture().convert("RGB").quantize(4)),
        ("clear_palette.png", lambda: with_clear_corner("RGBA").quantize(4)),
        ("cmyk.jpeg", lambda: picture().convert("CMYK")),
        ("cmyk.tif", lambda: picture().convert("CMYK")),
        ("rgba.png", lambda: with_clear_corner("RGBA")),
        ("grey_alpha.png", lambda: with_clear_corner("LA")),
        ("deep.png", sixteen_bit),
        ("deep.tiff", sixteen_bit),
        ("deep.pgm", sixteen_bit),
    ],
)
def test_every_kind_of_image_reads_the_same(tmp_path, name, make):
    make().save(tmp_path / name, quality=100, lossless=True)
    expected = np.asarray(picture().convert("RGB"))
    np.testing.assert_allclose(read_image(tmp_path / name, 32).astype(int), expected, atol=1)


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = picture().transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / name, exif=exif, quality=100)
    np.testing.assert_allclose(
        read_image(tmp_path / name, 32)[..., 0].astype(int), picture(), atol=1
    )


@pytest.mark.parametrize("kept", [0, 20, 60])
def test_a_damaged_image_is_named(tmp_path, kept):
    path = write_pictures(tmp_path, 2) / "red/1.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load(None, tmp_path).splits["train"].load()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "subject"),
    [((60000, 60000), "it"), ((12000, 12000), "12000x12000"), ((1, 5_000_000), ".*32x5000000,")],
)
def test_a_huge_image_is_refused_from_its_header(tmp_path, size, subject):
    picture().save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", *size) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ValueError, match=rf"huge\.png: {subject} is over the limit of 128,000,000"):
        read_image(path, 32)


def test_pillows_own_size_limit_is_left_alone(tmp_path, monkeypatch):
    picture().save(tmp_path / "small.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    read_image(tmp_path / "small.png", 32)
    assert Image.MAX_IMAGE_PIXELS == 5000


def test_images_are_decoded_together_only_while_their_pixels_fit(tmp_path, monkeypatch):
    picture().save(tmp_path / "small.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2 * 32 * 32 + 1)
    resized, pair, under_way, counts = decoding._shown, threading.Barrier(2), [], []

    def in_pairs(*arguments):
        under_way.append(arguments)
        pair.wait(timeout=30)
        time.sleep(0.01)  # For a third to join, if it can.
        counts.append(len(under_way))
        under_way.pop()
        return resized(*arguments)

    monkeypatch.setattr(decoding, "_shown", in_pairs)
    pixels = decoding.read_images([tmp_path / "small.png"] * 8, 32, deep.FULL_RANGE)
    assert max(counts) == 2
    np.testing.assert_array_equal(pixels[7, 0], picture())


def test_transparency_is_the_same_in_strips(tmp_path, monkeypatch):
    monkeypatch.setattr(deep, "PIXELS_PER_STRIP", 100)
    with_clear_corner("RGBA").quantize(4).save(tmp_path / "clear.png")
    np.testing.assert_array_equal(read_image(tmp_path / "clear.png", 32)[..., 0], picture())
