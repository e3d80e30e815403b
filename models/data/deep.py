"""Deep images, which have more than 8 bits a value, and the range that maps them to bytes."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image

Range = tuple[int, int]
"""The values that are shown as black and as white."""
Box = tuple[int, int, int, int]

FULL_RANGE = (0, 65535)
PIXELS_PER_STRIP = 1 << 16
PIXELS_PER_OUTLIER = 10_000
_BYTE_ORDERS = {"B": "big", "L": "little", "N": sys.byteorder}
_PLANAR = 2


def strips(image: Image.Image) -> Iterator[Box]:
    """Bands of rows, so that a conversion needs no more copies of a whole large image."""
    rows = max(PIXELS_PER_STRIP // image.width, 1)
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def is_deep(image: Any) -> bool:
    """For an image that is not yet loaded. Pillow's modes do not show deep colour."""
    if image.mode not in ("RGB", "RGBA"):
        return image.mode.startswith("I")
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":
        return (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535))
    return image.format == "PNG" and ";16" in _raw_mode(image.tile[0])


def has_low_bytes(image: Any) -> bool:
    """Pillow gives only the high bytes of a compressed TIFF that keeps each colour apart."""
    if image.format != "TIFF" or image.mode.startswith("I"):
        return True
    planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _PLANAR
    return not (planar and image.tile[0].codec_name == "libtiff")


def _load_bytes(image: Any, low: bool) -> Image.Image:
    """Pillow keeps the high byte of deep colour. Told the other byte order, it keeps the low."""
    if _raw_mode(image.tile[0]) == "LA;16B":
        # Grey with alpha has no other order, but as RGBA its second band is the low byte.
        image.tile = [tile._replace(args="RGBA" if low else tile.args) for tile in image.tile]
        return image.getchannel("G") if low else image
    if image.format == "PPM":
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    for index, tile in enumerate(image.tile):
        bands, _, order = _raw_mode(tile).partition(";16")
        order = order or ("B" if image.tag_v2.prefix == b"MM" else "L")  # One plane of a TIFF.
        if low:
            bands, order = bands.upper(), "L" if _BYTE_ORDERS[order] == "big" else "B"
        mode = f"{bands};16{order}"
        args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
        image.tile[index] = tile._replace(args=args)
    image.load()
    return image


def _values(image: Image.Image, twin: Image.Image | None) -> Iterator[tuple[Box, np.ndarray]]:
    """Each strip, as (rows, columns, 1 or 3). Deep colour takes its low bytes from ``twin``."""
    grey = image.mode.startswith("I")
    high = image if grey else _load_bytes(image, low=False)
    low = _load_bytes(twin, low=True) if twin and not grey else None
    for box in strips(high):
        values = np.atleast_3d(np.asarray(high.crop(box), np.int64))[..., :3]
        if not grey:
            values = values << 8
        if low:
            values |= np.atleast_3d(np.asarray(low.crop(box)))[..., :3]
        yield box, values


def extremes(image: Image.Image, twin: Image.Image | None) -> Range:
    """The least and greatest values, but for a few pixels that may be dead or hot."""
    pixels = image.width * image.height
    outliers = min(math.ceil(pixels / PIXELS_PER_OUTLIER), (pixels - 1) // 2)
    ends = np.empty(0, np.int64)
    for _, values in _values(image, twin):
        spared = outliers * values.shape[2]
        ends = np.concatenate([ends, values.ravel()])
        ends.partition([spared, -1 - spared] if len(ends) > spared else 0)
        if len(ends) > 2 * (spared + 1):
            ends = np.concatenate([ends[: spared + 1], ends[-1 - spared :]])
    return int(ends[spared]), int(ends[-1 - spared])


def common_range(found: Sequence[Range]) -> Range:
    """From 0 to the top of the fewest bits that hold these extremes, if that shows the detail."""
    least, greatest = min(low for low, _ in found), max(high for _, high in found)
    white = (1 << max(greatest.bit_length(), 8)) - 1
    narrow_band = white > 255 and 0 < greatest - least < white // 16
    if least < 0 or narrow_band:
        return least, max(greatest, least + 255)
    return 0, white


def to_bytes(image: Image.Image, twin: Image.Image | None, deep_range: Range) -> Image.Image:
    """As an RGB image, or RGBA if it has alpha. Values beyond the range turn black or white."""
    black, white = deep_range

    def levels(values: np.ndarray) -> np.ndarray:
        return ((values.clip(black, white) - black) * 256 // (white - black + 1)).astype(np.uint8)

    shown, clipped = Image.new("RGB", image.size), 0.0
    for box, values in _values(image, twin):
        clipped += ((values < black) | (values > white)).sum() / values.shape[2]
        shown.paste(Image.fromarray(np.broadcast_to(levels(values), (*values.shape[:2], 3))), box)
    if deep_range != FULL_RANGE and 2 * clipped > image.width * image.height:
        raise ValueError(
            f"most of its values are outside {black} to {white}, the range that was trained on"
        )
    if image.mode == "RGBA":
        shown.putalpha(image.getchannel("A"))
    elif image.mode == "RGB" and "transparency" in image.info:
        shown.info["transparency"] = tuple(levels(np.array(image.info["transparency"])).tolist())
    return shown
