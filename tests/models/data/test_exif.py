"""Photographs are read the right way up, whatever their other tags hold."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from sdc_models.data.decoding import read_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
UPRIGHT = np.kron([[0, 85], [170, 255]], np.ones((16, 16))).astype(np.uint8)
TURNED = Image.fromarray(UPRIGHT).transpose(Image.Transpose.ROTATE_90)
BYTE, TEXT, SHORT, LONG, FRACTION = 1, 2, 3, 4, 5
TURN = (274, SHORT, 1, b"\6")
INCHES = (296, SHORT, 1, b"\2")


def exif_of(*tags, count=None):
    table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, count or len(tags)) + table + bytes(4)


MALFORMED = {
    "resolution as text": exif_of(TURN, (282, TEXT, 3, b"72"), INCHES),
    "resolution as a byte": exif_of(TURN, (282, BYTE, 1, b"H"), INCHES),
    "maker as a number": exif_of((271, SHORT, 1, b"\7"), TURN),
    "an earlier tag points nowhere": exif_of((271, TEXT, 99, b"\xff\xff\xff"), TURN),
    "a table points nowhere": exif_of(TURN, (34665, LONG, 1, b"\xff\xff\xff")),
    "too many entries": exif_of(TURN, count=500),
    "orientation as text": exif_of((274, TEXT, 2, b"6")),
    "orientation as a byte": exif_of((274, BYTE, 1, b"\6")),
}


def assert_upright(path):
    np.testing.assert_allclose(read_image(path, 32)[..., 0].astype(int), UPRIGHT, atol=1)


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_tag_does_not_hide_the_orientation(tmp_path, fault):
    for name in "photo.jpg", "photo.png", "photo.webp":
        TURNED.save(tmp_path / name, exif=MALFORMED[fault], quality=100, lossless=True)
        assert_upright(tmp_path / name)


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0", exif_of((274, SHORT, 1, b"\x63"))]
)
def test_an_image_with_no_readable_orientation_is_left_as_it_is(tmp_path, exif):
    for name in "photo.jpg", "photo.png", "photo.webp":
        Image.fromarray(UPRIGHT).save(tmp_path / name, exif=exif, quality=100, lossless=True)
        assert_upright(tmp_path / name)


@pytest.mark.parametrize(("name", "options"), [("photo.tif", {}), ("photo.avif", {"quality": 100})])
def test_formats_whose_tags_pillow_must_write(tmp_path, name, options):
    """So the tags are spoilt afterwards."""
    exif = Image.Exif()
    exif.update({274: 6, 282: 72, 283: 72, 296: 3, 34665: {36864: b"0230"}})
    TURNED.save(path := tmp_path / name, exif=exif.tobytes(), **options)
    sound, order = path.read_bytes(), "<" if name == "photo.tif" else ">"
    for tag, spoilt in [
        ((282, FRACTION, 1), (282, TEXT, 3, b"72")),
        ((282, FRACTION, 1), (282, FRACTION, 1, b"\x7f" * 4)),
        ((34665, LONG, 1), (34665, 9, 1, b"\xff" * 4)),  # A negative offset.
        ((34665, LONG, 1), (34665, TEXT, 3, b"no")),
        ((34665, LONG, 1), (34665, LONG, 1, b"\x7f" * 4)),
    ]:
        at = sound.index(struct.pack(f"{order}HHI", *tag))
        path.write_bytes(sound[:at] + struct.pack(f"{order}HHI4s", *spoilt) + sound[at + 12 :])
        assert_upright(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    for name in "photo.png", "photo.tif":
        TURNED.save(tmp_path / name, exif=exif)
        with Image.open(tmp_path / name) as image:
            expected = ImageOps.exif_transpose(image)
        np.testing.assert_array_equal(read_image(tmp_path / name, 32)[..., 0], expected)


def test_a_compressed_tiff_whose_makers_name_points_nowhere(tmp_path):
    TURNED.save(
        path := tmp_path / "photo.tif", compression="tiff_lzw", tiffinfo={271: "maker", 274: 6}
    )
    sound = path.read_bytes()
    at = sound.index(struct.pack("<HHI", 271, TEXT, 6)) + 8
    path.write_bytes(sound[:at] + b"\x7f" * 4 + sound[at + 4 :])
    assert_upright(path)
