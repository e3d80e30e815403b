"""How the depthwise kernels load and store. Each lane takes a cell, a small rectangle of a map.

A cell is a tuple of tiles, one for each of its pixels, row by row, and so lies in registers.
Neighbouring lanes have neighbouring cells. ``Cell.halo`` says where a lane gets the columns on
either side of its own:

- "load": from memory, like all its other pixels, one at a time.
- "share": from the lanes beside it. Cells fill a row exactly, and load each row as one vector.
- "fetch": as "share", but from memory, as the vectors of the cells beside it, however far off.
- "zero": as "share", but a cell is as wide as the map, so there is only padding.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Cell, Geometry, Maps, Sweep
from .indexing import Positions, Site, address


class Cells(NamedTuple):
    """Each lane's cell, counted in cells."""

    image: tl.tensor
    row: tl.tensor
    column: tl.tensor
    valid: tl.tensor
    owned: tl.tensor
    """False also for the lanes that are only there to share their columns."""


class LaneMaps(NamedTuple):
    """The map that each lane works on."""

    channel: tl.tensor
    image: tl.tensor
    mask: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def find_cells(tile: tl.tensor, lane: tl.tensor, sweep: Sweep) -> Cells:
    """Tiles run on from one image into the next."""
    # As an unsigned number, a cell before the first is beyond the last.
    number = (tile * sweep.step - sweep.margin + lane).to(tl.uint32)
    strip = number // sweep.across.to(tl.uint32)
    image = strip // sweep.down.to(tl.uint32)
    row, column = strip - image * sweep.down, number - strip * sweep.across
    valid = (number < sweep.cells) & (lane < sweep.step + 2 * sweep.margin)
    owned = valid & ((lane - sweep.margin).to(tl.uint32) < sweep.step)
    return Cells(image.to(tl.int32), row.to(tl.int32), column.to(tl.int32), valid, owned)


@triton.jit
def inside(mask: tl.tensor, maps: LaneMaps, y: tl.tensor, x: tl.tensor, cell: Cell) -> tl.tensor:
    """As unsigned numbers, pixels before the map are beyond it too."""
    mask = mask & (y.to(tl.uint32) < maps.height)
    if cell.halo == "load" or cell.halo == "fetch":
        mask = mask & (x.to(tl.uint32) < maps.width)
    return mask


@triton.jit
def cell_sites(
    maps: LaneMaps,
    y: tl.tensor,
    x: tl.tensor,
    ROWS: tl.constexpr,
    STARTS: tl.constexpr,
    RUN: tl.constexpr,
    cell: Cell,
) -> tl.tuple:
    """In each of these rows, a run of pixels from each of these columns.

    Triton 3.6 drops the field names of what is appended to a tuple, so use ``Site(*each)``.
    """
    sites: tl.tuple = ()
    area = maps.height * maps.width
    for i in tl.static_range(len(ROWS)):
        for run in tl.static_range(len(STARTS)):
            row, start = y + ROWS[i], x + STARTS[run]
            for j in tl.static_range(RUN):
                # A vector is in the map or out of it as a whole.
                mask = inside(maps.mask, maps, row, start + j * (cell.halo == "load"), cell)
                sites += (Site(maps.channel, maps.image, row * maps.width + start + j, area, mask),)
    return sites


@triton.constexpr_function
def _below(count: int) -> tuple[int, ...]:
    return tuple(range(count))


@triton.jit
def own_sites(
    maps: LaneMaps, cells: Cells, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, cell: Cell
) -> tl.tuple:
    """A cell's own pixels, in maps where it has this many."""
    y, x = cells.row * HEIGHT, cells.column * WIDTH
    return cell_sites(maps, y, x, _below(HEIGHT), _below(1), WIDTH, cell)


@triton.jit
def filled(x: tl.tensor, COUNT: tl.constexpr, cell: Cell) -> tl.tuple:
    """This many tiles of ``x``."""
    tile = tl.full((cell.channels, cell.lanes), 0.0, tl.float32) + x
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles += (tile,)
    return tiles


@triton.jit
def unstack(x: tl.tensor) -> tl.tuple:
    """From (channels, lanes, n) to n tiles. Both directions only rename registers."""
    tiles: tl.tuple = ()
    if x.shape[2] == 1:
        tiles += (tl.reshape(x, (x.shape[0], x.shape[1])),)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        evens, odds = unstack(even), unstack(odd)
        for i in tl.static_range(len(evens)):
            tiles += (evens[i], odds[i])
    return tiles


@triton.jit
def stack(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    if N == 1:
        x = tl.reshape(tiles[FIRST], (tiles[FIRST].shape[0], tiles[FIRST].shape[1], 1))
    else:
        even = stack(tiles, FIRST, 2 * STEP, N // 2)
        x = tl.join(even, stack(tiles, FIRST + STEP, 2 * STEP, N // 2))
        x = tl.reshape(x, (x.shape[0], x.shape[1], N))
    return x


@triton.jit
def _pixel_address(maps: Maps, first: Site, COLUMN: tl.constexpr) -> tl.tensor:
    """Counted from the row's first, so that the step is a constant or the same for all rows."""
    return address(maps, first) + (COLUMN * maps.channels if maps.layout.channels_last else COLUMN)


@triton.jit
def _run_address(maps: Maps, at: Site, LENGTH: tl.constexpr) -> tl.tensor:
    BYTES: tl.constexpr = LENGTH * maps.data.dtype.element_ty.primitive_bitwidth // 8
    run = address(maps, at)[:, :, None] + tl.arange(0, LENGTH)[None, None, :]
    return tl.multiple_of(run, (1, 1, BYTES if BYTES < 16 else 16))


@triton.constexpr_function
def remainder(dividend: int, divisor: int) -> int:
    """The interpreter's ``%`` cannot take a loop's counter and a constant."""
    return dividend % divisor


@triton.constexpr_function
def _run(index: int, width: int, start: int, rows: int, joined: bool) -> int:
    """How many pixels from this one on move together: none, if it moves with an earlier one."""
    if joined and start * width <= index < (start + rows) * width:
        return rows * width if index == start * width else 0
    return 0 if index % width else width


@triton.jit
def load_cell(
    maps: Maps,
    sites: tl.tuple,
    cell: Cell,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    START: tl.constexpr = 0,
) -> tl.tuple:
    """Of the rows in ``sites``, the cell's own are ``ROWS`` from ``START``."""
    tiles: tl.tuple = ()
    for i in tl.static_range(len(sites)):
        if cell.halo == "load" or WIDTH == 1 or maps.layout.channels_last:
            pixel = _pixel_address(maps, Site(*sites[i - remainder(i, WIDTH)]), remainder(i, WIDTH))
            tiles += (tl.load(pixel, Site(*sites[i]).mask, other=0.0).to(tl.float32),)
        elif _run(i, WIDTH, START, ROWS, cell.joined) > 0:
            at = Site(*sites[i])
            run = _run_address(maps, at, _run(i, WIDTH, START, ROWS, cell.joined))
            tiles += unstack(tl.load(run, at.mask[:, :, None], other=0.0).to(tl.float32))
    return tiles


@triton.jit
def store_cell(
    maps: Maps, sites: tl.tuple, tiles: tl.tuple, cell: Cell, WIDTH: tl.constexpr
) -> None:
    if cell.halo == "load" or WIDTH == 1 or maps.layout.channels_last:
        for i in tl.static_range(len(sites)):
            pixel = _pixel_address(maps, Site(*sites[i - remainder(i, WIDTH)]), remainder(i, WIDTH))
            tl.store(pixel, tiles[i].to(maps.data.dtype.element_ty), Site(*sites[i]).mask)
    else:
        RUN: tl.constexpr = len(sites) if cell.joined else WIDTH
        for i in tl.static_range(0, len(sites), RUN):
            at = Site(*sites[i])
            run = stack(tiles, i, 1, RUN).to(maps.data.dtype.element_ty)
            tl.store(_run_address(maps, at, RUN), run, at.mask[:, :, None])


@triton.constexpr_function
def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def cell_positions(
    tile: tl.tensor,
    sweep: Sweep,
    cell: Cell,
    shape: Geometry,
    TOP: tl.constexpr,
    ROWS: tl.constexpr,
    OWNED: tl.constexpr,
) -> Positions:
    """For a matrix product, ``ROWS`` rows of each cell's inputs, starting ``TOP`` above its own."""
    WIDTH: tl.constexpr = cell.columns * shape.window.across.stride
    SIZE: tl.constexpr = power_of_two(ROWS) * WIDTH
    index = tl.arange(0, cell.lanes * SIZE)[None, :]
    cells = find_cells(tile, index // SIZE, sweep)
    row = index // WIDTH % (SIZE // WIDTH)
    y = cells.row * (cell.rows * shape.window.down.stride) + row - TOP
    pixel = (y * sweep.across + cells.column) * WIDTH + index % WIDTH
    valid = cells.owned if OWNED else cells.valid
    return Positions(cells.image, pixel, valid & (row < ROWS) & (y.to(tl.uint32) < shape.height))


@triton.jit
def as_cell(z: tl.tensor, cell: Cell) -> tl.tuple:
    """Deals a product over ``cell_positions`` out to the lanes."""
    return unstack(tl.reshape(z, (cell.channels, cell.lanes, z.shape[1] // cell.lanes)))
