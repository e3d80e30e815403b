"""Depthwise convolution, a cell to each lane.

The windows of a cell's outputs overlap, so a lane normalises each input once for all of them.
With a ``product``, the input is a 1x1 conv's result that was never stored, and is made here.
"""

import triton
import triton.language as tl

from ..records import Cell, Geometry, Pieces, Product, Result, Sweep, Value, Window
from .cells import (
    Cells,
    LaneMaps,
    as_cell,
    cell_positions,
    filled,
    find_cells,
    inside,
    load_cell,
    own_sites,
    store_cell,
)
from .epilogues import as_stored, no_moments, save_moments, tally
from .indexing import Site, channel_block, lookup, per_channel, tile_count
from .norms import Affine, affine
from .optional import given
from .patches import add_taps, load_taps, patch_sites, run_length, with_halo
from .products import multiply, output_block, prepare
from .prologues import finish


@triton.jit
def own_channels(product: Product, count: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's indices, which of them exist, and what its product needs."""
    if given(product):
        group, index, live = output_block(product.grouping, tl.program_id(0), CHANNELS)
        prepared = prepare(product, group, index, live)
    else:
        index, live = channel_block(count, CHANNELS)
        prepared = 0
    return index, live, prepared


@triton.jit
def finish_all(value: Value, factors: Affine, raws: tl.tuple, sites: tl.tuple) -> tl.tuple:
    finished: tl.tuple = ()
    for i in tl.static_range(len(sites)):
        finished += (finish(value, factors, raws[i], Site(*sites[i]).mask),)
    return finished


@triton.jit
def _input_patch(
    source: Value,
    factors: Affine,
    made: tl.tuple,
    inputs: LaneMaps,
    cells: Cells,
    pieces: Pieces,
    piece: Window,
    number: tl.tensor,
    sweep: Sweep,
    cell: Cell,
) -> tl.tuple:
    """What a cell reads through one piece. ``made`` holds the raw tiles, if they are not stored."""
    HEIGHT: tl.constexpr = cell.rows * piece.down.stride
    WIDTH: tl.constexpr = cell.columns * piece.across.stride
    RUN: tl.constexpr = run_length(piece.across, cell.columns, False, cell.halo)
    y = cells.row * HEIGHT + number * (pieces.cut.rows * piece.down.dilation)
    x = cells.column * WIDTH + number * (pieces.cut.columns * piece.across.dilation)
    sites = patch_sites(inputs, y, x, piece, cell, False)
    if given(source.raw.data):
        raws = load_cell(source.raw, sites, cell, RUN, HEIGHT, piece.down.before)
    else:
        raws = made
    return with_halo(finish_all(source, factors, raws, sites), cells, sweep, piece, cell, False)


@triton.jit
def depthwise_forward(
    source: Value,
    product: Product,
    source_table: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: Result,
    shape: Geometry,
    pieces: Pieces,
    sweep: Sweep,
    cell: Cell,
) -> None:
    """Makes ``count`` output channels. A multiplier is only a source table that repeats."""
    LAST: tl.constexpr = pieces.cut.leading
    TOP: tl.constexpr = shape.window.down.before
    HEIGHT: tl.constexpr = (cell.rows - 1) * shape.window.down.stride + shape.window.down.kernel
    ALIKE: tl.constexpr = 1 if cell.halo == "load" else cell.columns
    index, live, prepared = own_channels(product, count, cell.channels)
    channel = lookup(table, index, live)
    source_channel = lookup(source_table, index, live)
    factors = affine(source.norm, source_channel, live)
    result_factors = affine(result.value.norm, channel, live)
    if LAST == 0:
        taps = load_taps(weight, channel, live, pieces, pieces.last, LAST, cell)
    start = per_channel(bias, channel, live) if given(bias) else 0.0
    moments = no_moments(cell.channels, cell.lanes, cell.lanes)
    for tile in range(tl.program_id(1), tile_count(sweep.cells, sweep.step), tl.num_programs(1)):
        cells = find_cells(tile, tl.arange(0, cell.lanes)[None, :], sweep)
        y, x = cells.row * cell.rows, cells.column * cell.columns
        mask = live & cells.valid
        inputs = LaneMaps(source_channel, cells.image, mask, shape.height, shape.width)
        made = 0
        if given(product):
            where = cell_positions(tile, sweep, cell, shape, TOP, HEIGHT, False)
            made = as_cell(multiply(product, prepared, where), cell)
        sums = filled(start, cell.rows * cell.columns, cell)
        if LAST > 0:
            for number in range(LAST):
                part = _input_patch(
                    source, factors, made, inputs, cells, pieces, pieces.full, number, sweep, cell
                )
                own = load_taps(weight, channel, live, pieces, pieces.full, number, cell)
                sums = add_taps(sums, part, own, pieces.full, cell, False)
            taps = load_taps(weight, channel, live, pieces, pieces.last, LAST, cell)
        patch = _input_patch(
            source, factors, made, inputs, cells, pieces, pieces.last, LAST, sweep, cell
        )
        mask = live & cells.owned
        outputs = LaneMaps(channel, cells.image, mask, shape.out_height, shape.out_width)
        results: tl.tuple = ()
        for i in tl.static_range(cell.rows):
            zs = sums[i * cell.columns : (i + 1) * cell.columns]
            zs = add_taps(zs, patch, taps, pieces.last, cell, False, i * cell.columns)
            row: tl.tuple = ()
            for j in tl.static_range(cell.columns):
                row += (as_stored(result, result_factors, zs[j]),)
            results += row
            if given(result.moments):
                for j in tl.static_range(0, cell.columns, ALIKE):
                    exists = inside(cells.owned, outputs, y + i, x + j, cell)
                    first = (tile == tl.program_id(1)) & (i + j == 0)
                    moments = tally(moments, row[j : j + ALIKE], exists, first)
        places = own_sites(outputs, cells, cell.rows, cell.columns, cell)
        store_cell(result.value.raw, places, results, cell, cell.columns)
    save_moments(result, channel, live, moments)
