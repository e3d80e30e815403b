"""How kernels are told which inputs an output reads."""

from __future__ import annotations

import math

from ...chain.ops import Conv, Op, Resize
from ...chain.shapes import Shape, Slide, both, resizing_step, slides_of
from ..records import Cut, Geometry, Pieces, Ruler, Window
from .launches import Area

OWN_PIXEL = Window(Slide(), Slide())
_PIECE_TAPS = 16
_LONGEST_ROW = 32
"""Of a piece that is whole rows of the window."""
_MOST_PIECE_TAPS = 64
_MOST_STRIDE_AREA = 9
"""Backward, a lane holds this many inputs for each of its outputs."""


def is_depthwise(op: Op, source: Shape) -> bool:
    """Whether the depthwise kernels take it, in pieces that are small enough to unroll."""
    if not isinstance(op, Conv) or op.groups != source.channels:
        return False
    down, across = pieces_of(Window(*slides_of(op, source))).full
    fits = down.kernel * across.kernel <= _MOST_PIECE_TAPS
    return fits and math.prod(both(op.stride)) <= _MOST_STRIDE_AREA


def geometry(source: Shape, result: Shape, op: Op | None = None) -> Geometry:
    window = Window(*slides_of(op, source)) if op else OWN_PIXEL
    # Only a tile that reads its own pixels can load vectors.
    area = Area if window == OWN_PIXEL and not isinstance(op, Resize) else int
    return Geometry(
        source.batch,
        source.height,
        source.width,
        area(source.height * source.width),
        result.height,
        result.width,
        area(result.height * result.width),
        window,
    )


def is_long(window: Window, channels_last: bool) -> bool:
    """Past this, one cell cannot hold enough of its patch to use each load many times.

    On planes it holds less of it, since its neighbours share their columns.
    """
    return max(window.down.kernel, window.across.kernel) > (5 if channels_last else 7)


def pieces_of(window: Window, channels_last: bool = False) -> Pieces:
    """A piece's length is a multiple of the stride, so that all pieces meet a cell alike."""
    down, across = window
    if not is_long(window, channels_last) or down.kernel * across.kernel <= _PIECE_TAPS:
        return Pieces(Cut(0, 0, 0), window, window, window)
    by_rows = down.kernel > 1 and across.kernel <= max(down.kernel, _LONGEST_ROW)
    name, long, short = ("down", down, across) if by_rows else ("across", across, down)
    room = (_PIECE_TAPS // 2 if by_rows else _PIECE_TAPS) // short.kernel
    length = max(room // long.stride, 1) * long.stride
    count, rest = divmod(long.kernel - 1, length)
    last = window._replace(**{name: long._replace(kernel=rest + 1)})
    full = window._replace(**{name: long._replace(kernel=length)}) if count else last
    return Pieces(Cut(count, length * by_rows, length * (not by_rows)), window, full, last)


def _ruler(op: Resize, axis: int, size: int, outputs: int) -> Ruler:
    step = resizing_step(op, axis, size, outputs)
    is_centred = op.mode == "bilinear" and not op.align_corners
    return Ruler(step, (step - 1) / 2 if is_centred else 0.0, 1 / step if step else float(outputs))


def rulers(op: Op | None, shape: Geometry) -> tuple[Ruler, Ruler] | None:
    """Down, then across."""
    if not isinstance(op, Resize):
        return None
    return _ruler(op, 0, shape.height, shape.out_height), _ruler(
        op, 1, shape.width, shape.out_width
    )
