"""Tile sizes and grids. They follow from shapes alone, so sums always run in the same order.

No size here depends on the batch or the map: that is what bounds the number of compilations.
A launch cuts its pixels into parts, and each program loops over the tiles of its part.
"""

from __future__ import annotations

from typing import NamedTuple

from .launch import INTERPRETED

# The interpreter takes as long over a large tile as over a small one.
COARSE = INTERPRETED

LARGEST_DEPTHWISE_KERNEL = 7
LARGEST_DEPTHWISE_STRIDE = 3
TOTALS = {"ROWS": 4, "PARTS": 128, "WEIGHTS": 32, "SHARES": 32}
_MOST_PARTS = 512


def blocks(size: int, tile: int) -> int:
    return -(-size // tile)


def parts(tiles: int, programs_per_part: int, programs: int = 2048) -> int:
    """Enough parts to give about this many programs: 16 to each multiprocessor of an H100."""
    return min(tiles, blocks(programs, programs_per_part), 2 if COARSE else _MOST_PARTS)


class Tile(NamedTuple):
    channels: int
    pixels: int
    rows: int = 1

    def grid(self, channels: int, positions: int) -> tuple[int, int]:
        across = blocks(channels, self.channels)
        return across, parts(blocks(positions, self.pixels), across)

    @property
    def constants(self) -> dict[str, int]:
        return {"CHANNELS": self.channels, "PIXELS": self.pixels, "ROWS": self.rows}


def totals() -> dict[str, int]:
    return {**TOTALS, "ROWS": 64, "WEIGHTS": 4096} if COARSE else TOTALS


def channelwise(channels_last: bool, windowed: bool = False) -> Tile:
    if COARSE:
        return Tile(64, 256)
    depth = 2 if windowed else 4
    return Tile(32, 4 * depth) if channels_last else Tile(4, 32 * depth)


def depthwise(kernel: int, stride: int, channels_last: bool) -> Tile:
    """One cell to a thread. Maps that are not channels-last give each warp one channel."""
    rows = 1 if kernel > 5 or stride > 2 else 4 if kernel <= 3 and stride == 1 else 2
    if COARSE:
        return Tile(64, 256, min(rows, 2))
    return Tile(32, 4, rows) if channels_last else Tile(4, 32, rows)


def _side(width: int, largest: int) -> int:
    """A side of a matrix tile. Tensor cores take no less than 16."""
    return next((side for side in (16, 32) if width <= side < largest), largest)


class Product(NamedTuple):
    """The tile of a matrix product: rows by columns, summed over depth."""

    rows: int
    columns: int
    depth: int


def over_channels(rows: int, depth: int, large: bool) -> Product:
    """For a product whose columns are pixels."""
    if COARSE:
        return Product(_side(rows, 64), 256, _side(depth, 64))
    return Product(_side(rows, 64 if large else 32), 64, _side(depth, 32 if large else 16))


def over_pixels(outputs: int, inputs: int, large: bool) -> Product:
    """For a weight's gradient."""
    largest = 64 if large or COARSE else 32
    return Product(_side(outputs, largest), _side(inputs, largest), 256 if COARSE else 32)
