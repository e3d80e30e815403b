"""What a cell reads through a window: its patch, and the taps that join the two.

Forward, a cell is outputs and its patch is inputs. Backward, it is the input pixels under those
outputs, a stride by a stride for each, and its patch is the outputs' gradients. Either way it is
known at compile time which tap joins which two. A patch holds only the rows and columns that some
tap reaches, so dilation leaves no holes in it.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from ..records import Cell, Pieces, Sweep, Window
from .cells import Cells, LaneMaps, cell_sites, power_of_two, remainder, unstack
from .indexing import per_channel, tap_count


@triton.constexpr_function
def _reach(slide: Sequence[int], backward: bool, pixel: int, tap: int) -> int | None:
    """Along one axis, what a cell's pixel reads at a tap, counted from the cell's own first."""
    _, stride, dilation, before, _ = slide
    if not backward:
        return pixel * stride + tap * dilation - before
    output, between = divmod(pixel + before - tap * dilation, stride)
    return None if between else output


@triton.constexpr_function
def offsets(slide: Sequence[int], outputs: int, backward: bool) -> tuple[int, ...]:
    """Along one axis, all that a cell reads."""
    kernel, stride, _, _, _ = slide
    pixels = range(outputs * stride if backward else outputs)
    found = {_reach(slide, backward, pixel, tap) for pixel in pixels for tap in range(kernel)}
    return tuple(sorted(found - {None}))


@triton.constexpr_function
def run_length(across: Sequence[int], outputs: int, backward: bool, halo: str) -> int:
    """A lane loads each row of its patch in runs of this many columns."""
    _, stride, _, _, _ = across
    if halo != "load":
        return outputs if backward else outputs * stride
    columns = offsets(across, outputs, backward)
    return len(columns) if columns[-1] - columns[0] < len(columns) else 1


@triton.constexpr_function
def _run_starts(across: Sequence[int], outputs: int, backward: bool, halo: str) -> tuple[int, ...]:
    columns, run = offsets(across, outputs, backward), run_length(across, outputs, backward, halo)
    if halo == "fetch":
        return tuple(sorted({column // run * run for column in columns}))
    return columns[::run] if halo == "load" else (0,)


@triton.constexpr_function
def _columns(across: Sequence[int], outputs: int, backward: bool, halo: str) -> tuple[int, ...]:
    if halo != "fetch":
        return offsets(across, outputs, backward)
    run = range(run_length(across, outputs, backward, halo))
    return tuple(first + i for first in _run_starts(across, outputs, backward, halo) for i in run)


@triton.constexpr_function
def joins(
    down: Sequence[int], across: Sequence[int], rows: int, columns: int, backward: bool, halo: str
) -> tuple[int, ...]:
    """For each pixel of a cell, then each tap, its place in the patch, or -1 for none."""
    height, row_stride, _, _, _ = down
    width, column_stride, _, _, _ = across
    ys, xs = offsets(down, rows, backward), _columns(across, columns, backward, halo)
    pairs = [
        (_reach(down, backward, y, row), _reach(across, backward, x, column))
        for y in range(rows * row_stride if backward else rows)
        for x in range(columns * column_stride if backward else columns)
        for row in range(height)
        for column in range(width)
    ]
    return tuple(-1 if None in (y, x) else ys.index(y) * len(xs) + xs.index(x) for y, x in pairs)


@triton.jit
def patch_sites(
    maps: LaneMaps, y: tl.tensor, x: tl.tensor, window: Window, cell: Cell, BACKWARD: tl.constexpr
) -> tl.tuple:
    """What a lane loads of its patch. ``y`` and ``x`` are where its cell starts in these maps."""
    ROWS: tl.constexpr = offsets(window.down, cell.rows, BACKWARD)
    STARTS: tl.constexpr = _run_starts(window.across, cell.columns, BACKWARD, cell.halo)
    RUN: tl.constexpr = run_length(window.across, cell.columns, BACKWARD, cell.halo)
    return cell_sites(maps, y, x, ROWS, STARTS, RUN, cell)


@triton.jit
def with_halo(
    loaded: tl.tuple, cells: Cells, sweep: Sweep, window: Window, cell: Cell, BACKWARD: tl.constexpr
) -> tl.tuple:
    """From the tiles at ``patch_sites`` to the whole patch."""
    tiles: tl.tuple = ()
    if cell.halo == "load" or cell.halo == "fetch":
        tiles += loaded
    else:
        OWN: tl.constexpr = run_length(window.across, cell.columns, BACKWARD, cell.halo)
        COLUMNS: tl.constexpr = offsets(window.across, cell.columns, BACKWARD)
        lane = tl.arange(0, cell.lanes)[None, :]
        for start in tl.static_range(0, len(loaded), OWN):
            for j in tl.static_range(len(COLUMNS)):
                x = loaded[start + remainder(COLUMNS[j], OWN)]
                if COLUMNS[j] // OWN != 0:
                    if cell.halo == "zero":
                        x = tl.full(x.shape, 0.0, tl.float32)
                    else:
                        neighbour = (lane + COLUMNS[j] // OWN) & (cell.lanes - 1)
                        exists = (cells.column + COLUMNS[j] // OWN).to(tl.uint32) < sweep.across
                        x = tl.gather(x, tl.broadcast_to(neighbour, x.shape), 1)
                        x = tl.where(exists, x, 0.0)
                tiles += (x,)
    return tiles


@triton.jit
def add_taps(
    sums: tl.tuple,
    patch: tl.tuple,
    taps: tl.tuple,
    window: Window,
    cell: Cell,
    BACKWARD: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> tl.tuple:
    """Adds to a cell's pixels, from the ``FIRST`` on, what they read of its patch."""
    JOINS: tl.constexpr = joins(*window, cell.rows, cell.columns, BACKWARD, cell.halo)
    TAPS: tl.constexpr = len(taps)
    added: tl.tuple = ()
    for pixel in tl.static_range(FIRST, FIRST + len(sums)):
        z = sums[pixel - FIRST]
        for tap in tl.static_range(TAPS):
            if JOINS[pixel * TAPS + tap] >= 0:
                z += taps[tap] * patch[JOINS[pixel * TAPS + tap]]
        added += (z,)
    return added


@triton.constexpr_function
def taps_together(halo: str, channels: int, taps: int, pieces: int) -> int:
    """The width of a tile that moves all these taps at once, or 0 to move each by itself.

    Where threads run along the channels, each by itself is a scattered access. That is the lesser
    cost only for a large window that is loaded once.
    """
    is_better = halo == "load" and channels > 4 and (taps <= 16 or pieces > 0)
    return power_of_two(max(taps, 16)) if is_better else 0


@triton.jit
def load_taps(
    weight: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    pieces: Pieces,
    piece: Window,
    number: tl.tensor,
    cell: Cell,
) -> tl.tuple:
    """Those of one piece of the window."""
    TAPS: tl.constexpr = tap_count(*piece)
    WIDTH: tl.constexpr = pieces.whole.across.kernel
    SKIP: tl.constexpr = WIDTH - piece.across.kernel
    TOGETHER: tl.constexpr = taps_together(cell.halo, cell.channels, TAPS, pieces.cut.leading)
    weight += number * (pieces.cut.rows * WIDTH + pieces.cut.columns)
    first = channel * tap_count(*pieces.whole)
    taps: tl.tuple = ()
    if TOGETHER > 0:
        tap = tl.arange(0, TOGETHER)[None, None, :]
        mask = live[:, :, None] & (tap < TAPS)
        if SKIP > 0 and piece.down.kernel > 1:
            tap += tap // piece.across.kernel * SKIP
        taps += unstack(per_channel(weight + tap, first[:, :, None], mask))[:TAPS]
    else:
        for i in tl.static_range(TAPS):
            taps += (per_channel(weight + (i + i // piece.across.kernel * SKIP), first, live),)
    return taps
