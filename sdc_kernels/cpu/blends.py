"""Ops that mix rows and columns apart, as the weights that do so along each axis."""

from __future__ import annotations

import numpy as np

from ..chain.ops import Pool, Resize
from ..chain.shapes import Shape, Slide, resizing_step, slides_of
from .graph import Blend

Blends = tuple[list[Blend], list[Blend]]
"""Of rows, then of columns."""
LONGEST_RESIZED = 1 << 16
"""Past this, planning a new size would take longer than many steps."""


def _windows(op: Pool, slide: Slide, source: int, size: int) -> list[tuple[range, int]]:
    """The pixels that each window holds, and its divisor."""
    found = []
    for start in range(-slide.before, size * slide.stride - slide.before, slide.stride):
        end = min(start + slide.kernel, source + slide.after)
        held = range(max(start, 0), min(end, source))
        found.append((held, end - start if op.count_include_pad else len(held)))
    return found


def divisor_varies(op: Pool, source: Shape, size: tuple[int, int]) -> bool:
    return (op.ceil_mode or not op.count_include_pad) and any(
        divisor != slide.kernel
        for slide, *lengths in zip(slides_of(op, source), source[2:], size, strict=True)
        for _, divisor in _windows(op, slide, *lengths)
    )


def averaging(op: Pool, source: Shape, size: tuple[int, int]) -> Blends:
    rows, columns = (
        [
            Blend(result, index, 1 / divisor)
            for result, (held, divisor) in enumerate(_windows(op, slide, *lengths))
            for index in held
        ]
        for slide, *lengths in zip(slides_of(op, source), source[2:], size, strict=True)
    )
    return rows, columns


def _places(op: Resize, axis: int, length: int, size: int) -> list[float]:
    """Where in the source PyTorch takes each result from."""
    step = resizing_step(op, axis, length, size)
    if op.mode == "nearest":  # Its choice depends on rounding to float32.
        return np.floor(np.arange(size, dtype=np.float32) * np.float32(step)).tolist()
    if op.align_corners:
        return (np.arange(size) * step).tolist()
    return np.maximum((np.arange(size) + 0.5) * step - 0.5, 0).tolist()


def interpolating(op: Resize, source: Shape, size: tuple[int, int]) -> Blends:
    if max(size) > LONGEST_RESIZED:
        raise OverflowError(f"a resized side is over the limit of {LONGEST_RESIZED}")
    rows, columns = (
        [
            Blend(result, min(int(place) + step, length - 1), weight)
            for result, place in enumerate(_places(op, axis, length, size[axis]))
            for step, weight in enumerate((1 - place % 1, place % 1))
            if weight > 1e-9
        ]
        for axis, length in enumerate(source[2:])
    )
    return rows, columns
