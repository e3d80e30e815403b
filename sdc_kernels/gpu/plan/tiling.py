"""Tile sizes and grids. They follow from shapes alone, so sums always run in the same order.

No size here depends on the batch or the map: that is what bounds the number of compilations.
A launch cuts its pixels into parts, and each program loops over the tiles of its part.
"""

from __future__ import annotations

from typing import NamedTuple

LARGEST_DEPTHWISE_KERNEL = 7
LARGEST_DEPTHWISE_STRIDE = 3


def blocks(size: int, tile: int) -> int:
    return -(-size // tile)


def gemm_side(width: int, largest: int) -> int:
    """Tensor cores take no less than 16."""
    return next((side for side in (16, 32) if width <= side < largest), largest)


class Tile(NamedTuple):
    channels: int
    pixels: int
    rows: int = 1

    @property
    def constants(self) -> dict[str, int]:
        return {"CHANNELS": self.channels, "PIXELS": self.pixels, "ROWS": self.rows}


class GemmTile(NamedTuple):
    """Rows by columns, summed over depth."""

    rows: int
    columns: int
    depth: int


class Tiling:
    most_parts = 512

    def parts(self, tiles: int, programs_per_part: int, programs: int = 2048) -> int:
        """Enough parts to give about this many programs: 16 to each multiprocessor of an H100."""
        return min(tiles, blocks(programs, programs_per_part), self.most_parts)

    def grid(self, tile: Tile, channels: int, positions: int) -> tuple[int, int]:
        across = blocks(channels, tile.channels)
        return across, self.parts(blocks(positions, tile.pixels), across)

    def totals(self) -> dict[str, int]:
        return {"ROWS": 4, "PARTS": 128, "WEIGHTS": 32, "SHARES": 32}

    def channelwise(self, channels_last: bool, windowed: bool = False) -> Tile:
        depth = 2 if windowed else 4
        return Tile(32, 4 * depth) if channels_last else Tile(4, 32 * depth)

    def depthwise(self, kernel: int, stride: int, channels_last: bool) -> Tile:
        """One cell to a thread. Maps that are not channels-last give each warp one channel."""
        rows = 1 if kernel > 5 or stride > 2 else 4 if kernel <= 3 and stride == 1 else 2
        return Tile(32, 4, rows) if channels_last else Tile(4, 32, rows)

    def over_channels(self, rows: int, depth: int, large: bool) -> GemmTile:
        """For a gemm whose columns are pixels."""
        most_rows, most_depth = (64, 32) if large else (32, 16)
        return GemmTile(gemm_side(rows, most_rows), 64, gemm_side(depth, most_depth))

    def over_pixels(self, outputs: int, inputs: int, large: bool) -> GemmTile:
        """For a weight's gradient."""
        largest = 64 if large else 32
        return GemmTile(gemm_side(outputs, largest), gemm_side(inputs, largest), 32)
