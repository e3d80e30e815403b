"""Tile sizes and grids. They follow from shapes alone, so sums always run in the same order.

No tile depends on the batch, and each depends on the map in a few ways only: that is what bounds
the number of compilations. A launch cuts its pixels into parts, and each program loops over the
tiles of its part.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..records import Cell, Geometry, Maps, PartStep, Steps, Sweep
from .windows import is_long, pieces_of

PROGRAMS = 1056
"""Eight to each multiprocessor of an H100."""
VECTOR_BYTES = 16
SECTOR_BYTES = 32
_SHARED_BYTES = 44 * 1024
_STAGES = 2
_WIDEST_MARGIN = 4
"""Lanes on each side of a tile that only share their columns."""
_TILES_PER_PROGRAM = 8
"""Enough to repay loading a program's weights and norms."""


def blocks(size: int, tile: int) -> int:
    return -(-size // tile)


def gemm_side(width: int, largest: int) -> int:
    """Tensor cores take no less than 16."""
    return next((side for side in (16, 32) if width <= side < largest), largest)


def fills_rows(shape: Geometry) -> bool:
    """Whether cells can divide the input's rows and the output's alike."""
    stride = shape.window.across.stride
    return stride <= 2 and shape.width == shape.out_width * stride


def _in_rows(cell: Cell, shape: Geometry, itemsize: int, least_rows: int) -> Cell:
    """Adapts a cell to maps whose rows are shorter than a sector, so as not to waste the rest."""
    kernel, stride, dilation, top, _ = shape.window.down
    whole = cell.columns == shape.out_width
    cell = cell._replace(halo="zero") if whole else cell
    if cell.columns == 1 or shape.out_width * itemsize >= SECTOR_BYTES:
        return cell
    rows = cell.rows & -cell.rows
    regular = (kernel, dilation) == (3, 1) and top <= 1 and stride <= 2
    if (
        whole
        and regular
        and shape.height == shape.out_height * stride
        and shape.out_height % rows == 0
    ):
        return cell._replace(rows=rows, joined=True)
    return cell._replace(rows=least_rows)


def _margin(shape: Geometry, columns: int) -> int:
    """How many cells away a cell reads."""
    across = shape.window.across
    return blocks(max(across.before, across.span - 1 - across.before), columns * across.stride)


def _in_channels(maps: Maps, rows: int, columns: int, each: int = 1) -> Cell:
    """For channels-last maps, with ``each`` channels to a thread."""
    channels = 16 if 0 < maps.channels % 32 <= 16 else 32
    return Cell(channels, 128 * each // channels, rows, columns, "load")


def _is_flat(shape: Geometry, backward: bool) -> bool:
    """Whether a second row of a cell would always be idle."""
    return (shape.height if backward else shape.out_height) == 1


def _for_long_window(shape: Geometry, maps: Maps, itemsize: int, backward: bool) -> Cell:
    """A cell runs along the pieces, so that it loads little more than once for all their taps."""
    cut, _, (down, across), _ = pieces_of(shape.window, maps.layout.channels_last)
    is_tall = down.kernel > across.kernel
    _, stride, dilation, _, _ = down if is_tall else across
    is_crowded = maps.layout.channels_last and down.kernel * across.kernel > 16
    length = max((4 if is_crowded else 8) // stride, 1) if dilation <= 2 else 1
    rows = length if is_tall and not _is_flat(shape, backward) else 1
    columns = 1 if is_tall else length
    if maps.layout.channels_last:
        # Each piece's taps take a turn through shared memory, which a longer cell repays.
        doubles = cut.columns and down.kernel == stride == dilation == 1
        return _in_channels(maps, rows, 2 * columns if doubles else columns)
    inputs = math.gcd(shape.width, 4 if is_tall else VECTOR_BYTES // itemsize, cut.columns)
    if fills_rows(shape) and inputs >= 4 and across.dilation <= 2:
        return Cell(4, 32, min(rows, 4), inputs // across.stride, "fetch")
    return Cell(4, 32, rows, columns, "load")


def sweep(cell: Cell, shape: Geometry, backward: bool) -> Sweep:
    if backward:
        down = blocks(shape.height, cell.rows * shape.window.down.stride)
        across = blocks(shape.width, cell.columns * shape.window.across.stride)
    else:
        down, across = blocks(shape.out_height, cell.rows), blocks(shape.out_width, cell.columns)
    step, margin = cell.lanes, 0
    if cell.halo == "share":
        # A tile of whole rows needs no neighbours. Otherwise, tiles overlap.
        margin = _margin(shape, cell.columns)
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
        down, across = shape.window
        kernel, stride = max(down.kernel, across.kernel), max(down.stride, across.stride)
        if is_long(shape.window, maps.layout.channels_last):
            return _for_long_window(shape, maps, itemsize, backward)
        # Under dilation, neighbouring outputs have few inputs in common.
        is_dense = down.span * across.span == down.kernel * across.kernel
        small = kernel <= 3 and stride == 1 and is_dense
        rows = 1 if kernel > 5 or stride > 2 or not is_dense else 4 if small else 2
        rows = 1 if _is_flat(shape, backward) else rows
        if maps.layout.channels_last:
            if small:  # With registers to spare, a thread takes two channels.
                return _in_channels(maps, min(rows, 2) if backward else rows, 4, each=2)
            return _in_channels(maps, rows, 1, each=2 if kernel <= 3 and stride <= 2 else 1)
        if not fills_rows(shape) or (kernel > 5 and not is_dense):
            return Cell(4, 32, rows, 1, "load")
        inputs = math.gcd(shape.width, VECTOR_BYTES // itemsize if kernel <= 3 else 4)
        if backward and inputs * stride >= 8 and inputs < shape.width:
            rows = max(rows // 2, 1)
        columns = inputs // across.stride
        if _margin(shape, columns) > _WIDEST_MARGIN:
            return Cell(4, 32, rows, columns, "fetch")
        return _in_rows(Cell(4, 32, rows, columns, "share"), shape, itemsize, 1)

    def fits_in_cells(self, rows: int, loads: int, math: str) -> bool:
        """Whether a depthwise kernel should make a product itself, 16 of its rows at a time.

        Each 16 load all of a group's narrow channels, ``loads`` in all, so those must be few.
        """
        return rows >= 12 and loads <= (16 if math == "ieee" else 32)

    def with_product(self, shape: Geometry, itemsize: int, backward: bool) -> Cell:
        """With its halo, a forward cell has about a power of two of input rows."""
        stride = shape.window.across.stride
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
