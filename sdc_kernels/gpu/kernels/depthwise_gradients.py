"""Depthwise convolution's backward.

A cell is the input pixels under its outputs, a stride by a stride for each. Which tap joins which
of them to which output is then known at compile time.
"""

import triton
import triton.language as tl

from ..records import (
    Cell,
    Geometry,
    Gradient,
    Product,
    Sink,
    Sweep,
    Transposed,
    Value,
    WeightTotals,
    Window,
)
from .cells import (
    Cells,
    LaneMaps,
    as_cell,
    cell_positions,
    cell_sites,
    find_cells,
    load_cell,
    stack,
    store_cell,
    with_halo,
)
from .depthwise import finish_all, load_taps, own_channels, taps_move_together
from .epilogues import (
    no_sums,
    save_sums,
    settle_loaded,
    sink_affine,
)
from .indexing import Site, lookup, tile_count
from .norms import GradientAffine, affine, gradient_affine
from .optional import given
from .products import multiply
from .prologues import through_norm
from .transposed import input_gradient, prepare_inputs


@triton.constexpr_function
def _nearest(kernel: int, stride: int, padding: int) -> int:
    """Along one axis, the first output that reads a cell, counted from the cell's own."""
    return -((kernel - 1 - padding) // stride)


@triton.constexpr_function
def _reach(kernel: int, stride: int, padding: int, outputs: int) -> int:
    """Along one axis, how many outputs read a cell."""
    return (outputs * stride - 1 + padding) // stride + (kernel - 1 - padding) // stride + 1


@triton.constexpr_function
def _reader(
    kernel: int, stride: int, top: int, left: int, columns: int, pixel: int, tap: int
) -> int:
    """Which of the patch's outputs reads a cell's pixel at this tap, or -1 for none."""
    y, off_row = divmod(pixel // (columns * stride) + top - tap // kernel, stride)
    x, off_column = divmod(pixel % (columns * stride) + left - tap % kernel, stride)
    if off_row or off_column:
        return -1
    row, column = y - _nearest(kernel, stride, top), x - _nearest(kernel, stride, left)
    return row * _reach(kernel, stride, left, columns) + column


@triton.jit
def _gradient_patch(
    gradient: Gradient,
    factors: GradientAffine,
    outputs: LaneMaps,
    cells: Cells,
    window: Window,
    sweep: Sweep,
    cell: Cell,
) -> tl.tuple:
    """The gradients of all the outputs that read a cell, row by row."""
    HEIGHT: tl.constexpr = _reach(window.kernel, window.stride, window.pad_top, cell.rows)
    WIDTH: tl.constexpr = _reach(window.kernel, window.stride, window.pad_left, cell.columns)
    FIRST: tl.constexpr = _nearest(window.kernel, window.stride, window.pad_left)
    LOADED: tl.constexpr = WIDTH if cell.halo == "load" else cell.columns
    ABOVE: tl.constexpr = -_nearest(window.kernel, window.stride, window.pad_top)
    y = cells.row * cell.rows - ABOVE
    x = cells.column * cell.columns + (FIRST if cell.halo == "load" else 0)
    sites = cell_sites(outputs, y, x, HEIGHT, LOADED, cell)
    grads = load_cell(gradient.maps, sites, cell, LOADED, cell.rows, ABOVE)
    raws = grads
    if given(gradient.raw):
        raws = load_cell(gradient.raw, sites, cell, LOADED, cell.rows, ABOVE)
    patch: tl.tuple = ()
    for i in tl.static_range(len(sites)):
        patch += (through_norm(gradient, factors, grads[i], raws[i], Site(*sites[i]).mask),)
    if cell.halo != "load":
        patch = with_halo(patch, cells, sweep, cell, LOADED, FIRST, WIDTH)
    return patch


@triton.jit
def _add_to_pixels(
    grads: tl.tuple, patch: tl.tuple, taps: tl.tuple, window: Window, cell: Cell
) -> tl.tuple:
    added: tl.tuple = ()
    for pixel in tl.static_range(len(grads)):
        g = grads[pixel]
        for tap in tl.static_range(len(taps)):
            if _reader(*window, cell.columns, pixel, tap) >= 0:
                g += taps[tap] * patch[_reader(*window, cell.columns, pixel, tap)]
        added += (g,)
    return added


@triton.jit
def _add_to_taps(
    totals: tl.tuple, patch: tl.tuple, xs: tl.tuple, window: Window, cell: Cell
) -> tl.tuple:
    added: tl.tuple = ()
    for tap in tl.static_range(len(totals)):
        total = totals[tap]
        for pixel in tl.static_range(len(xs)):
            if _reader(*window, cell.columns, pixel, tap) >= 0:
                total += xs[pixel] * patch[_reader(*window, cell.columns, pixel, tap)]
        added += (total,)
    return added


@triton.jit
def _zeros(COUNT: tl.constexpr, cell: Cell) -> tl.tuple:
    zeros: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.full((cell.channels, cell.lanes), 0.0, tl.float32),)
    return zeros


@triton.jit
def _store_taps(slot: tl.tensor, shares: tl.tuple, live: tl.tensor, cell: Cell) -> None:
    """Adds up the lanes' shares of each tap's gradient."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(shares)):
        sums += (tl.sum(shares[i], 1, keep_dims=True),)
    if taps_move_together(cell.halo, cell.channels, len(shares)):
        for _ in tl.static_range(len(shares), 16):
            sums += (sums[0],)
        tap = tl.arange(0, 16)[None, None, :]
        mask = live[:, :, None] & (tap < len(shares))
        tl.store(slot[:, :, None] + tap, stack(sums, 0, 1, 16), mask)
    else:
        for i in tl.static_range(len(shares)):
            tl.store(slot + i, sums[i], live)


@triton.jit
def depthwise_backward(
    gradient: Gradient,
    table: tl.tensor,
    source_table: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    sink: Sink,
    source: Value,
    product: Product,
    other: Transposed,
    totals: WeightTotals,
    shape: Geometry,
    sweep: Sweep,
    cell: Cell,
    MULTIPLIER: tl.constexpr,
) -> None:
    """One sweep gives the input's gradient (``sink``) and the weight's (``totals``).

    Either may be None. Each index stands for ``MULTIPLIER`` outputs, which the weight's gradient
    needs to be 1. ``other`` is a 1x1 conv that reads the input too, and whose share is made here.
    """
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    S: tl.constexpr = shape.window.stride
    HEIGHT: tl.constexpr = cell.rows * S
    WIDTH: tl.constexpr = cell.columns * S
    if given(other):
        index, live, prepared = prepare_inputs(other, tl.program_id(0), cell.channels)
    else:
        index, live, prepared = own_channels(product, count, cell.channels)
    channel = lookup(table, index, live) * MULTIPLIER
    source_channel = lookup(source_table, index, live)
    factors = gradient_affine(gradient, channel, live)
    if given(sink):
        taps = load_taps(weight, channel, live, TAPS, cell)
        sink_factors = sink_affine(sink, source_channel, live)
        sums = no_sums(cell.channels, cell.lanes)
    if given(totals):
        source_factors = affine(source.norm, source_channel, live)
        shares = _zeros(TAPS, cell)
    tiles = tile_count(sweep.cells, sweep.step)
    if given(other):  # A shuffle gives some groups fewer channels, which leaves blocks empty.
        tiles *= tl.max(live.to(tl.int32))
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        cells = find_cells(tile, tl.arange(0, cell.lanes)[None, :], sweep)
        image, mask = cells.image, live & cells.valid
        outputs = LaneMaps(channel, image, mask, shape.out_height, shape.out_width)
        patch = _gradient_patch(gradient, factors, outputs, cells, shape.window, sweep, cell)
        inputs = LaneMaps(source_channel, image, live & cells.owned, shape.height, shape.width)
        sites = cell_sites(inputs, cells.row * HEIGHT, cells.column * WIDTH, HEIGHT, WIDTH, cell)
        raws = patch  # Unread, unless one of the next steps replaces it.
        if given(product):
            where = cell_positions(tile, sweep, cell, shape, 0, HEIGHT, True)
            raws = as_cell(multiply(product, prepared, where), cell)
        if given(totals):
            if not given(product):
                raws = load_cell(source.raw, sites, cell, WIDTH, HEIGHT)
            xs = finish_all(source, source_factors, raws, sites)
            shares = _add_to_taps(shares, patch, xs, shape.window, cell)
        if given(sink):
            if given(other):
                where = cell_positions(tile, sweep, cell, shape, 0, HEIGHT, True)
                grads = as_cell(input_gradient(other, prepared, where), cell)
            elif given(sink.prior):
                grads = load_cell(sink.prior, sites, cell, WIDTH, HEIGHT)
            else:
                grads = _zeros(len(sites), cell)
            grads = _add_to_pixels(grads, patch, taps, shape.window, cell)
            if MULTIPLIER > 1:
                for copy in range(1, MULTIPLIER):
                    output = channel + copy
                    own = gradient_affine(gradient, output, live)
                    maps = LaneMaps(output, image, mask, shape.out_height, shape.out_width)
                    more = _gradient_patch(gradient, own, maps, cells, shape.window, sweep, cell)
                    own_taps = load_taps(weight, output, live, TAPS, cell)
                    grads = _add_to_pixels(grads, more, own_taps, shape.window, cell)
            if not given(sink.value):
                raws = grads
            elif not given(product):
                raws = load_cell(sink.value.raw, sites, cell, WIDTH, HEIGHT)
            settled: tl.tuple = ()
            for i in tl.static_range(len(sites)):
                there = Site(*sites[i]).mask
                g, sums = settle_loaded(sink, sink_factors, there, grads[i], raws[i], sums)
                settled += (g,)
            store_cell(sink.maps, sites, settled, cell, WIDTH)
    if given(sink):
        save_sums(sink, source_channel, live, sums, tl.program_id(1), tl.num_programs(1))
    if given(totals):
        slot = totals.shares + tl.program_id(1) * totals.pitch + channel * TAPS
        _store_taps(slot, shares, live, cell)
