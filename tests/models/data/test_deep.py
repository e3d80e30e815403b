"""Images of more than 8 bits a value."""

import functools
import itertools
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from commands import assert_same_bits, refused, run, run_json, saved, write_deep_pictures
from PIL import Image, TiffImagePlugin
from sdc_models.data import deep
from sdc_models.data.decoding import measure_deep_range, read_image


def write_png(path, values):
    """Pillow cannot write deep colour."""
    height, width, bands = values.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in b"IHDR" + header, b"IDAT" + rows, b"IEND":
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_tiff(path, values, dtype="<u2", compressed=False, planar=False):
    height, width, bands = values.shape
    planar = planar and bands > 1
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [(zlib.compress if compressed else bytes)(p.astype(dtype).tobytes()) for p in planes]
    order, prefix = dtype[0], {"<": b"II", ">": b"MM"}[dtype[0]]
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=prefix)
    tags.update({256: width, 257: height, 258: (8 * int(dtype[2]),) * bands, 277: bands})
    tags.update({259: 8 if compressed else 1, 262: 2 if bands == 3 else 1, 278: height})
    tags.update({284: 1 + planar, 339: 1 + (dtype[1] == "i"), 279: tuple(map(len, strips))})
    tags[273] = tuple(itertools.accumulate(map(len, strips[:-1]), initial=0))
    path.write_bytes(prefix + struct.pack(f"{order}HI", 42, 8) + tags.tobytes(8) + b"".join(strips))


def write_ppm(path, values):
    height, width, bands = values.shape
    header = f"P{5 if bands == 1 else 6} {width} {height} 65535\n".encode()
    path.write_bytes(header + values.astype(">u2").tobytes())


def write_opaque_png(path, values):
    write_png(path, np.concatenate([values, np.full_like(values[..., :1], 65535)], -1))


def read_alone(path):
    return read_image(path, 16, measure_deep_range([path], 16))


BYTES = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
WRITERS = {
    "png": write_png,
    "png with alpha": write_opaque_png,
    "ppm": write_ppm,
    "tiff": write_tiff,
    "big-endian tiff": functools.partial(write_tiff, dtype=">u2"),
    "compressed tiff": functools.partial(write_tiff, compressed=True),
    "compressed big-endian tiff": functools.partial(write_tiff, dtype=">u2", compressed=True),
    "planar tiff": functools.partial(write_tiff, planar=True),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("kind", WRITERS)
def test_any_number_of_low_bits_reads_as_the_same_bytes(tmp_path, monkeypatch, kind, bands):
    monkeypatch.setattr(deep, "PIXELS_PER_STRIP", 48)
    path, expected = tmp_path / "deep", BYTES[..., :bands]
    for bits in 8, 10, 12, 16:
        WRITERS[kind](path, expected << (bits - 8))
        assert measure_deep_range([path], 16) == (0, 2**bits - 1)
        np.testing.assert_array_equal(read_alone(path), np.broadcast_to(expected, BYTES.shape))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("<i2", 8, -1024), ("<u2", 1, 32768), ("<i4", 4096, 0)],
    ids=["signed", "a narrow band", "32 bits"],
)
def test_values_that_no_low_bits_hold_keep_their_detail(tmp_path, dtype, scale, offset):
    grey = BYTES[..., :1].copy()
    grey[0, :2], grey[1, :2] = 0, 255
    write_tiff(tmp_path / "deep", grey * scale + offset, dtype)
    np.testing.assert_allclose(read_alone(tmp_path / "deep")[..., :1], grey, atol=1)


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    values = BYTES.copy()
    values[3, 4] = 65535
    write_png(tmp_path / "deep", values)
    np.testing.assert_array_equal(read_alone(tmp_path / "deep"), values.clip(max=255))


def test_deep_transparency_is_laid_over_white(tmp_path):
    clear = BYTES[..., :1] % 2
    write_png(tmp_path / "deep", np.concatenate([BYTES << 4, 65535 * (1 - clear)], -1))
    np.testing.assert_array_equal(read_alone(tmp_path / "deep"), np.where(clear, 255, BYTES))


def test_low_bits_that_cannot_be_read_are_not_passed_off_as_black(tmp_path):
    path = tmp_path / "deep"
    write_tiff(path, BYTES << 8, compressed=True, planar=True)
    np.testing.assert_array_equal(read_alone(path), BYTES)
    write_tiff(path, BYTES, compressed=True, planar=True)
    with pytest.raises(ValueError, match="compressed planar TIFF"):
        read_alone(path)


def test_a_set_trains_as_its_bytes_do_and_one_image_gets_the_sets_range(train):
    for path in write_deep_pictures(Path("deep"), 12).glob("*/*"):
        Path("bytes", path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            Image.fromarray((np.asarray(image) >> 4).astype("u1")).save(
                f"bytes/{path.parent.name}/{path.name}"
            )
    for name in "deep", "bytes":
        run(*train, "--dataset", name, "--normalise", "--out", f"{name}-run")
    assert_same_bits(Path("deep-run"), Path("bytes-run"))
    assert saved("deep-run/best.pt")["preprocessing"]["deep_range"] == (0, 4095)

    # By itself, this image would pass for a bright one of 11 bits.
    (alone,) = run_json("predict", "deep-run", "deep/dim/0.pgm")
    (as_bytes,) = run_json("predict", "bytes-run", "bytes/dim/0.pgm")
    assert alone["top"] == as_bytes["top"] and alone["class"] == "dim"
    write_deep_pictures(Path("full"), 16)
    assert "outside 0 to 4095" in refused("predict", "deep-run", "full/dim/0.pgm")
