"""Image files as people save them."""

import re
import struct
import zlib

import numpy as np
import pytest
from commands import load, write_pictures
from PIL import Image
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


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    picture().save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", 60000, 60000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(
        ValueError, match=r"huge\.png: 60000x60000 is over the limit of 128,000,000"
    ):
        read_image(path, 32)
