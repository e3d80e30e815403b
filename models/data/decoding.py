"""Image files as bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_PIXELS = 128_000_000


FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")


# Pillow cannot decode HEIC. It is listed so that such photographs are refused, not passed over.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif .heic .heif".split()  # noqa: SIM905
)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values instead of scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path, size: int) -> np.ndarray:
    """The picture as a viewer shows it, resized to (size, size, 3) bytes."""
    # MAX_PIXELS takes the place of Pillow's limit, which first only warns. Not on import, since a
    # program that loads a checkpoint relies on that limit for its own images.
    Image.MAX_IMAGE_PIXELS = None
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels"
                )
            image.draft(None, (2 * size, 2 * size))
            upright = _to_rgb(ImageOps.exif_transpose(image))
            return np.asarray(upright.resize((size, size), Image.Resampling.BICUBIC))
    except Exception as error:  # Decoders raise nearly anything on damaged files.
        raise ValueError(f"cannot read the image {path}: {error}") from error


def read_images(paths: Sequence[Path], size: int) -> Tensor:
    pixels = np.empty((len(paths), size, size, 3), np.uint8)
    with ThreadPoolExecutor() as pool:
        for index, image in enumerate(pool.map(functools.partial(read_image, size=size), paths)):
            pixels[index] = image
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)
