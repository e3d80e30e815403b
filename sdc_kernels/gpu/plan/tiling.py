"""Tile sizes and grids. They follow from shapes alone, so sums always run in the same order.

No tile depends on the batch, and each depends on the map in a few ways only: that is what bounds
the number of compilations. A launch cuts its pixels into parts, and each program loops over the
tiles of its part.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..records import Cell, Geometry, Maps, PartStep, Steps, Sweep

LARGEST_DEPTHWISE_KERNEL = 7
LARGEST_DEPTHWISE_STRIDE = 3
PROGRAMS = 1056
"""Eight to each multiprocessor of an H100."""
VECTOR_BYTES = 16
SECTOR_BYTES = 32
_SHARED_BYTES = 44 * 1024
_STAGES = 2
_TILES_PER_PROGRAM = 8
"""Enough to repay loading a program's weights and norms."""


def blocks(size: int, tile: int) -> int:
    return -(-size // tile)


def gemm_side(width: int, largest: int) -> int:
    """Tensor cores take no less than 16."""
    return next((side for side in (16, 32) if width <= side < largest), largest)


def fills_rows(shape: Geometry) -> bool:
    """Whether cells can divide the input's rows and the output's alike."""
    return shape.window.stride <= 2 and shape.width == shape.out_width * shape.window.stride


def _in_rows(cell: Cell, shape: Geometry, itemsize: int, least_rows: int) -> Cell:
    """Adapts a cell to maps whose rows are shorter than a sector, so as not to waste the rest."""
    kernel, stride, top, _ = shape.window
    whole = cell.columns == shape.out_width
    cell = cell._replace(halo="zero") if whole else cell
    if cell.columns == 1 or shape.out_width * itemsize >= SECTOR_BYTES:
        return cell
    rows = cell.rows & -cell.rows
    regular = kernel == 3 and top <= 1 and shape.height == shape.out_height * stride
    if whole and regular and shape.out_height % rows == 0:
        return cell._replace(rows=rows, joined=True)
    return cell._replace(rows=least_rows)


def sweep(cell: Cell, shape: Geometry, backward: bool) -> Sweep:
    kernel, stride, _, left = shape.window
    if backward:
        down = blocks(shape.height, cell.rows * stride)
        across = blocks(shape.width, cell.columns * stride)
    else:
        down, across = blocks(shape.out_height, cell.rows), blocks(shape.out_width, cell.columns)
    step, margin = cell.lanes, 0
    if cell.halo == "share":
        # A tile of whole rows needs no neighbours. Otherwise, tiles overlap.
        margin = blocks(max(left, kernel - 1 - left), cell.columns * stride)
        step, whole = cell.lanes - 2 * margin, cell.lanes // across * across
        if 8 * whole >= 7 * step:
            step, margin = whole, 0
    return Sweep(shape.batch * down * across, down, across, step, margin)


class Tile(NamedTuple):
    channels: int
    pixels: int

    @property
    def constants(self) -> dict[str, int]:
        return {"CHANNELS": self.channels, "PIXELS": self.pixels}


class GemmTile(NamedTuple):
    """Rows by columns, summed over depth."""

    rows: int
    columns: int
    depth: int
    stages: int = 1

    def steps(self, math: str, depth: int) -> Steps:
        return Steps(math, self.depth, depth <= self.depth, self.stages)


IN_CELLS = GemmTile(16, 0, 16)
"""For a product within a depthwise kernel, whose cells give the columns."""


class Tiling:
    most_parts = 256
    part_step = PartStep(32)
    least_weight_pixels = 512
    """For each part of a weight's gradient, since each writes a copy of the whole weight."""

    def parts(self, tiles: int, programs_per_part: int, programs: int = PROGRAMS) -> int:
        """Enough parts for up to this many programs, or down to half if each had few tiles."""
        most = max(programs // programs_per_part, 1)
        return min(tiles, most, max(tiles // _TILES_PER_PROGRAM, blocks(most, 2)), self.most_parts)

    def grid(self, tile: Tile, channels: int, positions: int) -> tuple[int, int]:
        across = blocks(channels, tile.channels)
        return across, self.parts(blocks(positions, tile.pixels), across)

    def totals(self) -> dict[str, int]:
        return {"ROWS": 4, "WEIGHTS": 32, "SHARES": 32}

    def channelwise(self, channels_last: bool, windowed: bool = False) -> Tile:
        depth = 2 if windowed else 4
        return Tile(32, 4 * depth) if channels_last else Tile(4, 32 * depth)

    def depthwise(self, shape: Geometry, maps: Maps, itemsize: int, backward: bool) -> Cell:
        """Maps that are not channels-last give each warp one channel."""
        kernel, stride, _, _ = shape.window
        small = kernel <= 3 and stride == 1
        rows = 1 if kernel > 5 or stride > 2 else 4 if small else 2
        if maps.layout.channels_last:
            channels = 16 if 0 < maps.channels % 32 <= 16 else 32
            # With registers to spare, a thread takes two channels.
            lanes = (256 if kernel <= 3 and stride <= 2 else 128) // channels
            if small:
                return Cell(channels, lanes, 2 if backward else 4, 4, "load")
            return Cell(channels, lanes, rows, 1, "load")
        if not fills_rows(shape):
            return Cell(4, 32, rows, 1, "load")
        inputs = math.gcd(shape.width, VECTOR_BYTES // itemsize if kernel <= 3 else 4)
        if backward and inputs * stride >= 8 and inputs < shape.width:
            rows = max(rows // 2, 1)
        return _in_rows(Cell(4, 32, rows, inputs // stride, "share"), shape, itemsize, 1)

    def fits_in_cells(self, rows: int, loads: int, math: str) -> bool:
        """Whether a depthwise kernel should make a product itself, 16 of its rows at a time.

        Each 16 load all of a group's narrow channels, ``loads`` in all, so those must be few.
        """
        return rows >= 12 and loads <= (16 if math == "ieee" else 32)

    def with_product(self, shape: Geometry, itemsize: int, backward: bool) -> Cell:
        """With its halo, a forward cell has about a power of two of input rows."""
        stride = shape.window.stride
        inputs = math.gcd(shape.width, VECTOR_BYTES // itemsize)
        least = 2 // stride
        if backward:
            rows = least if inputs == 8 and inputs < shape.width else 2 * least
        else:
            rows = 3 * least if shape.height > 8 else least
        return _in_rows(
            Cell(IN_CELLS.rows, 8, rows, inputs // stride, "share"), shape, itemsize, least
        )

    def over_channels(self, rows: int, depth: int, itemsize: int | None) -> GemmTile:
        """For a gemm whose columns are pixels. ``itemsize`` is None unless it loads vectors."""
        if itemsize is None:
            return GemmTile(gemm_side(rows, 32), 64, 16)
        rows = gemm_side(rows, 64)
        # A single step keeps its weights for all tiles. Else, wider tiles load them less often.
        if depth <= (64 if rows == 16 and itemsize == 2 else 32):
            return GemmTile(rows, 64, gemm_side(depth, 64), _STAGES)
        if rows <= 32:
            return GemmTile(rows, 128, 64 // itemsize, _STAGES)
        return GemmTile(rows, 64, 32, _STAGES)

    def for_gradient(self, tile: GemmTile, itemsize: int | None) -> GemmTile:
        """A source's gradient loads up to four tensors, which in 32 bits need a smaller tile."""
        crowded = itemsize == 4 and tile.rows * tile.columns > 2048
        return tile._replace(columns=tile.columns // 2) if crowded else tile

    def for_moments(self, tile: GemmTile) -> GemmTile:
        """For a result that is not stored. More blocks of channels mean fewer parts to add up."""
        return tile._replace(rows=16, columns=128 if tile.stages > 1 else 64)

    def over_pixels(self, outputs: int, inputs: int, itemsize: int | None) -> GemmTile:
        """For a weight's gradient: as many pixels a step as shared memory has room for."""
        if itemsize is None:
            return GemmTile(gemm_side(outputs, 32), gemm_side(inputs, 32), 32)
        rows, columns = gemm_side(outputs, 64), gemm_side(inputs, 64)
        room = _SHARED_BYTES // ((3 * rows + 2 * columns) * itemsize)
        return GemmTile(rows, columns, 128 if room >= 128 else 64 if room >= 64 else 32)
