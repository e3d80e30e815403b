"""Image files as bytes, decoded on several threads within a bound on memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import reading
from . import deep, exif

MAX_PIXELS = 128_000_000
"""Of one image, and of all that are being decoded at one time."""
HEADERS_SAMPLED = 2048
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# Pillow cannot decode HEIC. It is listed so that such photographs are refused, not passed over.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif .heic .heif".split()  # noqa: SIM905
)

T = TypeVar("T")


class _PixelBudget:
    """Makes a thread wait until its image fits beside those that others are decoding."""

    def __init__(self) -> None:
        self._taken = 0
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def take(self, pixels: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: self._taken + pixels <= MAX_PIXELS)
            self._taken += pixels
        try:
            yield
        finally:
            with self._freed:
                self._taken -= pixels
                self._freed.notify_all()


_BUDGET = _PixelBudget()


@contextlib.contextmanager
def _opened(path: Path, size: int) -> Iterator[Image.Image]:
    """An image that is not yet decoded, once there is room to decode and resize it."""
    with reading(path):
        try:
            image = exif.open_despite_tags(path, FORMATS)
        except Image.DecompressionBombError as error:
            limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
            raise ValueError(f"it is over the limit of {limit:,} pixels") from error
        # Resizing takes one side at a time, so a short side grows before a long one shrinks.
        width, height = max(image.width, size), max(image.height, size)
        if width * height > MAX_PIXELS:
            image.close()
            padded = "" if (width, height) == image.size else f", which counts as {width}x{height},"
            raise ValueError(
                f"{image.width}x{image.height}{padded} is over the limit of {MAX_PIXELS:,} pixels"
            )
        with _BUDGET.take(width * height), contextlib.closing(image):
            yield image


def _twin(path: Path) -> contextlib.closing[Image.Image]:
    """A second opening of a deep image, for its low bytes."""
    return contextlib.closing(exif.open_despite_tags(path, FORMATS))


def _deep_to_bytes(path: Path, image: Image.Image, deep_range: deep.Range) -> Image.Image:
    if deep_range == deep.FULL_RANGE:
        return deep.to_bytes(image, None, deep_range)
    if not deep.has_low_bytes(image):
        raise ValueError(
            "the low 8 bits of a compressed planar TIFF cannot be read; "
            "save it interleaved or uncompressed"
        )
    with _twin(path) as twin:
        return deep.to_bytes(image, twin, deep_range)


def _over_white(image: Image.Image) -> Image.Image:
    opaque = Image.new("RGB", image.size)
    for box in deep.strips(image):
        strip = image.crop(box).convert("RGBA")
        opaque.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), box)
    return opaque


def _shown(path: Path, image: Image.Image, size: int, deep_range: deep.Range) -> Image.Image:
    """In RGB as a viewer shows it, with at least the detail that resizing to ``size`` needs."""
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range")
    image.draft(None, (2 * size, 2 * size))
    if deep.is_deep(image):
        shown = _deep_to_bytes(path, image, deep_range)
    else:
        image.load()
        shown = image
    if shown.has_transparency_data:
        shown = _over_white(shown)
    elif shown.mode != "RGB":
        shown = shown.convert("RGB")
    if (transposition := exif.upright_transposition(image)) is not None:
        shown = shown.transpose(transposition)
    return shown


def read_image(path: Path, size: int, deep_range: deep.Range = deep.FULL_RANGE) -> np.ndarray:
    """The image as a viewer shows it, resized to (size, size, 3) bytes."""
    with _opened(path, size) as image:
        shown = _shown(path, image, size, deep_range)
        return np.asarray(shown.resize((size, size), Image.Resampling.BICUBIC))


def _on_threads(function: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    with ThreadPoolExecutor() as pool:
        try:
            yield from pool.map(function, paths)
        finally:
            pool.shutdown(cancel_futures=True)  # So that Ctrl-C need not wait for the rest.


def read_images(paths: Sequence[Path], size: int, deep_range: deep.Range) -> Tensor:
    pixels = np.empty((len(paths), size, size, 3), np.uint8)
    for index, image in enumerate(_on_threads(lambda p: read_image(p, size, deep_range), paths)):
        pixels[index] = image
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def read_fitted(
    paths: Sequence[Path],
    size: int,
    deep_range: deep.Range,
    fit: Callable[[Image.Image], Image.Image],
) -> list[Tensor]:
    """Each image as (3, H, W) bytes, after ``fit`` has brought its shorter side to ``size``."""

    def read(path: Path) -> Tensor:
        with _opened(path, size) as image:
            pixels = np.array(fit(_shown(path, image, size, deep_range)))
        return torch.from_numpy(pixels).permute(2, 0, 1)

    return list(_on_threads(read, paths))


def measure_deep_range(paths: Sequence[Path], size: int) -> deep.Range:
    """One range for all the deep images among these."""

    def is_deep(path: Path) -> bool:
        with _opened(path, size) as image:
            return deep.is_deep(image)

    def extremes(path: Path) -> deep.Range | None:
        with _opened(path, size) as image:
            if not deep.is_deep(image):
                return None
            with _twin(path) as twin:
                return deep.extremes(image, twin if deep.has_low_bytes(image) else None)

    # A sample spares a large set of ordinary images from having every file opened twice.
    if not any(map(is_deep, paths[:: len(paths) // HEADERS_SAMPLED + 1])):
        return deep.FULL_RANGE
    return deep.common_range([found for found in _on_threads(extremes, paths) if found])
