"""Depthwise convolution, a cell to each lane.

The windows of a cell's outputs overlap, so a lane normalises each input once for all of them.
With a ``product``, the input is a 1x1 conv's result that was never stored, and is made here.
"""

import triton
import triton.language as tl

from ..records import (
    Cell,
    Geometry,
    Product,
    Result,
    Sweep,
    Value,
)
from .cells import (
    LaneMaps,
    as_cell,
    cell_positions,
    cell_sites,
    find_cells,
    inside,
    load_cell,
    store_cell,
    unstack,
    with_halo,
)
from .epilogues import (
    as_stored,
    no_moments,
    save_moments,
    tally,
)
from .indexing import Site, channel_block, lookup, per_channel, tile_count
from .norms import Affine, affine
from .optional import given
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


@triton.constexpr_function
def taps_move_together(halo: str, channels: int, taps: int) -> bool:
    """Where threads run along the channels, each tap by itself would be a scattered access."""
    return halo == "load" and channels > 4 and taps <= 16


@triton.jit
def load_taps(
    weight: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr, cell: Cell
) -> tl.tuple:
    taps: tl.tuple = ()
    if taps_move_together(cell.halo, cell.channels, TAPS):
        tap = tl.arange(0, 16)[None, None, :]
        first = (channel * TAPS)[:, :, None]
        taps += unstack(per_channel(weight + tap, first, live[:, :, None] & (tap < TAPS)))[:TAPS]
    else:
        for i in tl.static_range(TAPS):
            taps += (per_channel(weight + i, channel * TAPS, live),)
    return taps


@triton.jit
def finish_all(value: Value, factors: Affine, raws: tl.tuple, sites: tl.tuple) -> tl.tuple:
    finished: tl.tuple = ()
    for i in tl.static_range(len(sites)):
        finished += (finish(value, factors, raws[i], Site(*sites[i]).mask),)
    return finished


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
    sweep: Sweep,
    cell: Cell,
) -> None:
    """Makes ``count`` output channels. A multiplier is only a source table that repeats."""
    K: tl.constexpr = shape.window.kernel
    S: tl.constexpr = shape.window.stride
    TOP: tl.constexpr = shape.window.pad_top
    LEFT: tl.constexpr = shape.window.pad_left
    HEIGHT: tl.constexpr = (cell.rows - 1) * S + K
    WIDTH: tl.constexpr = (cell.columns - 1) * S + K
    LOADED: tl.constexpr = WIDTH if cell.halo == "load" else cell.columns * S
    ALIKE: tl.constexpr = 1 if cell.halo == "load" else cell.columns
    index, live, prepared = own_channels(product, count, cell.channels)
    channel = lookup(table, index, live)
    source_channel = lookup(source_table, index, live)
    factors = affine(source.norm, source_channel, live)
    result_factors = affine(result.value.norm, channel, live)
    taps = load_taps(weight, channel, live, K * K, cell)
    if given(bias):
        start = per_channel(bias, channel, live)
    moments = no_moments(cell.channels, cell.lanes, cell.lanes)
    for tile in range(tl.program_id(1), tile_count(sweep.cells, sweep.step), tl.num_programs(1)):
        cells = find_cells(tile, tl.arange(0, cell.lanes)[None, :], sweep)
        y, x = cells.row * cell.rows, cells.column * cell.columns
        mask = live & cells.valid
        inputs = LaneMaps(source_channel, cells.image, mask, shape.height, shape.width)
        left = x * S - (LEFT if cell.halo == "load" else 0)
        sites = cell_sites(inputs, y * S - TOP, left, HEIGHT, LOADED, cell)
        if given(product):
            where = cell_positions(tile, sweep, cell, shape, TOP, HEIGHT, False)
            raws = as_cell(multiply(product, prepared, where), cell)
        else:
            raws = load_cell(source.raw, sites, cell, LOADED, cell.rows * S, TOP)
        patch = finish_all(source, factors, raws, sites)
        if cell.halo != "load":
            patch = with_halo(patch, cells, sweep, cell, LOADED, -LEFT, WIDTH)
        mask = live & cells.owned
        outputs = LaneMaps(channel, cells.image, mask, shape.out_height, shape.out_width)
        results: tl.tuple = ()
        for i in tl.static_range(cell.rows):
            row: tl.tuple = ()
            for j in tl.static_range(cell.columns):
                z = taps[0] * patch[(i * WIDTH + j) * S]
                if given(bias):
                    z += start
                for tap in tl.static_range(1, K * K):
                    z += taps[tap] * patch[(i * WIDTH + j) * S + tap + tap // K * (WIDTH - K)]
                row += (as_stored(result, result_factors, z),)
            results += row
            if given(result.moments):
                for j in tl.static_range(0, cell.columns, ALIKE):
                    exists = inside(cells.owned, outputs, y + i, x + j, cell)
                    first = (tile == tl.program_id(1)) & (i + j == 0)
                    moments = tally(moments, row[j : j + ALIKE], exists, first)
        places = cell_sites(outputs, y, x, cell.rows, cell.columns, cell)
        store_cell(result.value.raw, places, results, cell, cell.columns)
    save_moments(result, channel, live, moments)
