"""Ops that mix rows and columns apart, as the weights that do so along each axis."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..chain.ops import Pool, Resize
from ..chain.shapes import Shape, Slide, both, slides_of
from .graph import Blend

Blends = tuple[list[Blend], list[Blend]]
"""Of rows, then of columns."""


def unchanged(size: int) -> list[Blend]:
    return [Blend(index, index, 1.0) for index in range(size)]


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


def _interpolating(op: Resize, axis: int, length: int) -> list[Blend]:
    """Interpolating a ramp shows where PyTorch takes each result from."""
    # Its choice of a nearest pixel depends on the dtype's rounding.
    dtype = torch.float32 if op.mode == "nearest" else torch.float64
    ramp = torch.arange(length, dtype=dtype, device="cpu").view(1, 1, -1)
    size = None if op.size is None else both(op.size)[axis]
    scale = None if op.scale is None else both(op.scale)[axis]
    mode = op.mode.removeprefix("bi")
    places = F.interpolate(ramp, size, scale, mode, op.align_corners or None).flatten().tolist()
    return [
        Blend(result, min(int(place) + step, length - 1), weight)
        for result, place in enumerate(places)
        for step, weight in enumerate((1 - place % 1, place % 1))
        if weight > 1e-9
    ]


def interpolating(op: Resize, source: Shape) -> Blends:
    return _interpolating(op, 0, source.height), _interpolating(op, 1, source.width)
