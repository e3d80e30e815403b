"""Depthwise convolution's backward. A cell is the input pixels under its outputs."""

import triton
import triton.language as tl

from ..records import (
    Cell,
    Geometry,
    Gradient,
    Pieces,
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
    filled,
    find_cells,
    load_cell,
    own_sites,
    stack,
    store_cell,
)
from .depthwise import finish_all, own_channels
from .epilogues import no_sums, save_sums, settle_loaded, sink_affine
from .indexing import Site, lookup, tap_count, tile_count
from .norms import GradientAffine, affine, gradient_affine
from .optional import given
from .patches import (
    add_taps,
    joins,
    load_taps,
    offsets,
    patch_sites,
    run_length,
    taps_together,
    with_halo,
)
from .products import multiply
from .prologues import through_norm
from .transposed import input_gradient, prepare_inputs


@triton.jit
def _first_output(cells: Cells, pieces: Pieces, number: tl.tensor, cell: Cell) -> tl.tuple:
    """Each later piece of the window is read by earlier outputs."""
    UP: tl.constexpr = pieces.cut.rows * pieces.whole.down.dilation // pieces.whole.down.stride
    LEFT: tl.constexpr = (
        pieces.cut.columns * pieces.whole.across.dilation // pieces.whole.across.stride
    )
    return cells.row * cell.rows - number * UP, cells.column * cell.columns - number * LEFT


@triton.jit
def _is_read(
    outputs: LaneMaps, cells: Cells, pieces: Pieces, number: tl.tensor, cell: Cell
) -> tl.tensor:
    """Whether any output reads the tile through this piece.

    It is worth asking of a tall window with little padding, which may be as tall as the map.
    """
    PADDING: tl.constexpr = pieces.whole.down.before + pieces.whole.down.after
    found = tl.full((), 1, tl.int1)
    if pieces.cut.rows > 0 and pieces.whole.down.kernel > 2 * PADDING:
        ROWS: tl.constexpr = offsets(pieces.full.down, cell.rows, True)
        y = _first_output(cells, pieces, number, cell)[0]
        reads = cells.valid & (y + ROWS[len(ROWS) - 1] >= 0) & (y + ROWS[0] < outputs.height)
        found = tl.max(reads.to(tl.int32)) > 0
    return found


@triton.jit
def _gradient_patch(
    gradient: Gradient,
    factors: GradientAffine,
    outputs: LaneMaps,
    cells: Cells,
    pieces: Pieces,
    piece: Window,
    number: tl.tensor,
    sweep: Sweep,
    cell: Cell,
) -> tl.tuple:
    """The gradients of all the outputs that read a cell through one piece, row by row."""
    RUN: tl.constexpr = run_length(piece.across, cell.columns, True, cell.halo)
    ABOVE: tl.constexpr = 0 - offsets(piece.down, cell.rows, True)[0]
    y, x = _first_output(cells, pieces, number, cell)
    sites = patch_sites(outputs, y, x, piece, cell, True)
    grads = load_cell(gradient.maps, sites, cell, RUN, cell.rows, ABOVE)
    raws = grads
    if given(gradient.raw):
        raws = load_cell(gradient.raw, sites, cell, RUN, cell.rows, ABOVE)
    patch: tl.tuple = ()
    for i in tl.static_range(len(sites)):
        patch += (through_norm(gradient, factors, grads[i], raws[i], Site(*sites[i]).mask),)
    return with_halo(patch, cells, sweep, piece, cell, True)


@triton.jit
def _add_output(
    grads: tl.tuple,
    gradient: Gradient,
    weight: tl.tensor,
    outputs: LaneMaps,
    live: tl.tensor,
    cells: Cells,
    pieces: Pieces,
    sweep: Sweep,
    cell: Cell,
) -> tl.tuple:
    """Adds what a cell gets from one output channel, whose taps are loaded for this tile alone."""
    LAST: tl.constexpr = pieces.cut.leading
    factors = gradient_affine(gradient, outputs.channel, live)
    if LAST > 0:
        for number in range(LAST):
            if _is_read(outputs, cells, pieces, number, cell):
                part = _gradient_patch(
                    gradient, factors, outputs, cells, pieces, pieces.full, number, sweep, cell
                )
                own = load_taps(weight, outputs.channel, live, pieces, pieces.full, number, cell)
                grads = add_taps(grads, part, own, pieces.full, cell, True)
    if _is_read(outputs, cells, pieces, LAST, cell):
        patch = _gradient_patch(
            gradient, factors, outputs, cells, pieces, pieces.last, LAST, sweep, cell
        )
        taps = load_taps(weight, outputs.channel, live, pieces, pieces.last, LAST, cell)
        grads = add_taps(grads, patch, taps, pieces.last, cell, True)
    return grads


@triton.jit
def _add_to_taps(
    totals: tl.tuple, patch: tl.tuple, xs: tl.tuple, window: Window, cell: Cell
) -> tl.tuple:
    JOINS: tl.constexpr = joins(*window, cell.rows, cell.columns, True, cell.halo)
    TAPS: tl.constexpr = len(totals)
    added: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        total = totals[tap]
        for pixel in tl.static_range(len(xs)):
            if JOINS[pixel * TAPS + tap] >= 0:
                total += xs[pixel] * patch[JOINS[pixel * TAPS + tap]]
        added += (total,)
    return added


@triton.jit
def _store_tap(
    slot: tl.tensor, tap: tl.tensor, total: tl.tensor, mask: tl.tensor, pieces: Pieces
) -> None:
    """``tap`` counts within this program's piece, which may run past the window's end."""
    if pieces.cut.leading > 0:
        row = tap // pieces.full.across.kernel
        column = tap - row * pieces.full.across.kernel + tl.program_id(2) * pieces.cut.columns
        row += tl.program_id(2) * pieces.cut.rows
        mask = mask & (row < pieces.whole.down.kernel) & (column < pieces.whole.across.kernel)
        tl.store(slot + (row * pieces.whole.across.kernel + column), total, mask)
    else:
        tl.store(slot + tap, total, mask)


@triton.jit
def _store_taps(
    slot: tl.tensor, shares: tl.tuple, live: tl.tensor, pieces: Pieces, cell: Cell
) -> None:
    """Adds up the lanes' shares of each tap's gradient."""
    TOGETHER: tl.constexpr = taps_together(cell.halo, cell.channels, len(shares), 0)
    sums: tl.tuple = ()
    for i in tl.static_range(len(shares)):
        sums += (tl.sum(shares[i], 1, keep_dims=True),)
    if TOGETHER > 0:
        for _ in tl.static_range(len(shares), TOGETHER):
            sums += (sums[0],)
        tap = tl.arange(0, TOGETHER)[None, None, :]
        mask = live[:, :, None] & (tap < len(shares))
        _store_tap(slot[:, :, None], tap, stack(sums, 0, 1, TOGETHER), mask, pieces)
    else:
        for i in tl.static_range(len(shares)):
            _store_tap(slot, i, sums[i], live, pieces)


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
    pieces: Pieces,
    sweep: Sweep,
    cell: Cell,
    MULTIPLIER: tl.constexpr,
) -> None:
    """One sweep gives the input's gradient (``sink``) and the weight's (``totals``).

    Either may be None. Each index stands for ``MULTIPLIER`` outputs, which the weight's gradient
    needs to be 1. ``other`` is a 1x1 conv that reads the input too, and whose share is made here.
    A window in pieces takes a sweep for each gradient, and for each piece of the weight's.
    """
    IS_WHOLE: tl.constexpr = pieces.cut.leading == 0
    HEIGHT: tl.constexpr = cell.rows * shape.window.down.stride
    WIDTH: tl.constexpr = cell.columns * shape.window.across.stride
    if given(other):
        index, live, prepared = prepare_inputs(other, tl.program_id(0), cell.channels)
    else:
        index, live, prepared = own_channels(product, count, cell.channels)
    channel = lookup(table, index, live) * MULTIPLIER
    source_channel = lookup(source_table, index, live)
    factors = gradient_affine(gradient, channel, live)
    if given(sink):
        if IS_WHOLE:
            taps = load_taps(weight, channel, live, pieces, pieces.last, 0, cell)
        sink_factors = sink_affine(sink, source_channel, live)
        sums = no_sums(cell.channels, cell.lanes)
    if given(totals):
        source_factors = affine(source.norm, source_channel, live)
        shares = filled(0.0, tap_count(*pieces.full), cell)
    tiles = tile_count(sweep.cells, sweep.step)
    if given(other):  # A shuffle gives some groups fewer channels, which leaves blocks empty.
        tiles *= tl.max(live.to(tl.int32))
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        cells = find_cells(tile, tl.arange(0, cell.lanes)[None, :], sweep)
        image, mask = cells.image, live & cells.valid
        outputs = LaneMaps(channel, image, mask, shape.out_height, shape.out_width)
        if IS_WHOLE:
            patch = _gradient_patch(
                gradient, factors, outputs, cells, pieces, pieces.last, 0, sweep, cell
            )
        inputs = LaneMaps(source_channel, image, live & cells.owned, shape.height, shape.width)
        sites = own_sites(inputs, cells, HEIGHT, WIDTH, cell)
        if given(product):
            where = cell_positions(tile, sweep, cell, shape, 0, HEIGHT, True)
            raws = as_cell(multiply(product, prepared, where), cell)
        if given(totals):
            if IS_WHOLE:
                if not given(product):
                    raws = load_cell(source.raw, sites, cell, WIDTH, HEIGHT)
                xs = finish_all(source, source_factors, raws, sites)
                shares = _add_to_taps(shares, patch, xs, shape.window, cell)
            elif _is_read(outputs, cells, pieces, tl.program_id(2), cell):
                number = tl.program_id(2)
                part = _gradient_patch(
                    gradient, factors, outputs, cells, pieces, pieces.full, number, sweep, cell
                )
                loaded = load_cell(source.raw, sites, cell, WIDTH, HEIGHT)
                xs = finish_all(source, source_factors, loaded, sites)
                shares = _add_to_taps(shares, part, xs, pieces.full, cell)
        if given(sink):
            if given(other):
                where = cell_positions(tile, sweep, cell, shape, 0, HEIGHT, True)
                grads = as_cell(input_gradient(other, prepared, where), cell)
            elif given(sink.prior):
                grads = load_cell(sink.prior, sites, cell, WIDTH, HEIGHT)
            else:
                grads = filled(0.0, len(sites), cell)
            if IS_WHOLE:
                grads = add_taps(grads, patch, taps, shape.window, cell, True)
            if MULTIPLIER > 1 or not IS_WHOLE:
                for copy in range(1 if IS_WHOLE else 0, MULTIPLIER):
                    maps = LaneMaps(channel + copy, image, mask, shape.out_height, shape.out_width)
                    grads = _add_output(
                        grads, gradient, weight, maps, live, cells, pieces, sweep, cell
                    )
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
        slot = totals.shares + tl.program_id(1) * totals.pitch + channel * tap_count(*shape.window)
        _store_taps(slot, shares, live, pieces, cell)
