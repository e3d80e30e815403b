"""Pools and resizing: a tile of outputs from the inputs around them, and the way back.

| ``OP`` | |
|---|---|
| "max", "avg" | a pool; this average divides by the kernel's size |
| "avg_padded", "avg_inside" | an average over the taps within the padded map, or within the map |
| "nearest", "bilinear" | resizing, by PyTorch's float32 arithmetic |
"""

import triton
import triton.language as tl

from ...chain.shapes import Slide
from ..records import Geometry, Gradient, Maps, Ruler, Value
from .indexing import Site, address, input_pixel, tap_count
from .norms import Affine, GradientAffine
from .prologues import read, read_gradient


@triton.jit
def _counted(output: tl.tensor, slide: Slide, size: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """Along one axis, the taps that an average counts."""
    start = output * slide.stride - slide.before
    if OP == "avg_padded":
        count = tl.minimum(start + slide.kernel, size + slide.after) - start
    else:
        count = tl.minimum(start + slide.kernel, size) - tl.maximum(start, 0)
    return tl.maximum(count, 1)


@triton.jit
def _averaged(
    z: tl.tensor, row: tl.tensor, column: tl.tensor, shape: Geometry, OP: tl.constexpr
) -> tl.tensor:
    if OP == "avg":
        z *= 1 / tap_count(*shape.window)
    elif OP != "max":
        rows = _counted(row, shape.window.down, shape.height, OP)
        z *= 1 / (rows * _counted(column, shape.window.across, shape.width, OP)).to(tl.float32)
    return z


@triton.jit
def pool(source: Value, factors: Affine, at: Site, shape: Geometry, OP: tl.constexpr) -> tl.tuple:
    """The pooled tile, and for a maximum the tap that gave it: the first, as in PyTorch."""
    channel, image, pixel, _, mask = at
    z = tl.full(mask.shape, 0.0, tl.float32)
    winner = tl.full(mask.shape, -1, tl.int32)
    for tap in range(tap_count(*shape.window)):
        read_pixel, inside = input_pixel(shape, pixel, tap, mask)
        x = read(source, factors, Site(channel, image, read_pixel, shape.area, inside))
        if OP == "max":
            better = inside & ((x > z) | (x != x) | (winner < 0))
            z = tl.where(better, x, z)
            winner = tl.where(better, tap, winner)
        else:
            z += x
    return _averaged(z, pixel // shape.out_width, pixel % shape.out_width, shape, OP), winner


@triton.jit
def _pool_reader(pixel: tl.tensor, back: tl.tensor, slide: Slide, outputs: tl.tensor) -> tl.tuple:
    """Along one axis, the output ``back`` from a pixel's last reader, its tap, and if it reads."""
    output = (pixel + slide.before) // slide.stride - back
    tap = pixel + slide.before - output * slide.stride
    return output, tap, (output >= 0) & (output < outputs) & (tap < slide.kernel)


@triton.jit
def pool_gradient(
    gradient: Gradient,
    factors: GradientAffine,
    at: Site,
    winners: Maps,
    shape: Geometry,
    OP: tl.constexpr,
) -> tl.tensor:
    """What a tile of input pixels gets from the outputs that read it."""
    channel, image, pixel, _, mask = at
    y, x = pixel // shape.width, pixel % shape.width
    g = tl.full(mask.shape, 0.0, tl.float32)
    for up in range((shape.window.down.kernel - 1) // shape.window.down.stride + 1):
        row, down, in_rows = _pool_reader(y, up, shape.window.down, shape.out_height)
        for left in range((shape.window.across.kernel - 1) // shape.window.across.stride + 1):
            column, across, in_columns = _pool_reader(x, left, shape.window.across, shape.out_width)
            reader, inside = row * shape.out_width + column, mask & (in_rows & in_columns)
            if OP == "max":
                slot = address(winners, Site(channel, image, reader, shape.out_area, inside))
                tap = down * shape.window.across.kernel + across
                inside = inside & (tl.load(slot, inside, other=-1) == tap)
            origin = Site(channel, image, reader, shape.out_area, inside)
            g += _averaged(read_gradient(gradient, factors, origin), row, column, shape, OP)
    return g


@triton.jit
def _place(output: tl.tensor, ruler: Ruler, size: tl.tensor) -> tl.tuple:
    """Along one axis, the input at or before an output, and how far the output is past it."""
    position = tl.maximum(tl.fma(output.to(tl.float32), ruler.step, ruler.origin), 0.0)
    lower = tl.minimum(position.to(tl.int32), size - 1)
    return lower, tl.where(lower < size - 1, position - lower.to(tl.float32), 0.0)


@triton.jit
def resize(
    source: Value, factors: Affine, at: Site, rulers: tl.tuple, shape: Geometry, OP: tl.constexpr
) -> tl.tensor:
    channel, image, pixel, _, mask = at
    y, down = _place(pixel // shape.out_width, rulers[0], shape.height)
    x, across = _place(pixel % shape.out_width, rulers[1], shape.width)
    first = y * shape.width + x
    z = read(source, factors, Site(channel, image, first, shape.area, mask))
    if OP == "bilinear":
        right = tl.where(x < shape.width - 1, 1, 0)
        below = first + tl.where(y < shape.height - 1, shape.width, 0)
        beside = read(source, factors, Site(channel, image, first + right, shape.area, mask))
        under = read(source, factors, Site(channel, image, below, shape.area, mask))
        far = read(source, factors, Site(channel, image, below + right, shape.area, mask))
        z = z * (1 - across) + beside * across
        z = z * (1 - down) + (under * (1 - across) + far * across) * down
    return z


@triton.jit
def _first_from(pixel: tl.tensor, ruler: Ruler, size: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """The first output whose ``_place`` is this input or a later one.

    The estimate may round either way, so it starts early and ``_place`` itself has the last word.
    """
    estimate = tl.minimum((pixel.to(tl.float32) - ruler.origin) * ruler.inverse, outputs)
    output = tl.maximum(estimate.to(tl.int32) - 1, 0)
    for _ in tl.static_range(3):
        output += ((_place(output, ruler, size)[0] < pixel) & (output < outputs)).to(tl.int32)
    return tl.where(pixel <= 0, 0, tl.where(pixel >= size, outputs, output))


@triton.jit
def _resize_readers(
    pixel: tl.tensor, ruler: Ruler, size: tl.tensor, outputs: tl.tensor, OP: tl.constexpr
) -> tl.tuple:
    """Along one axis, the first output that reads an input, and how many do."""
    first = _first_from(pixel - 1 if OP == "bilinear" else pixel, ruler, size, outputs)
    return first, _first_from(pixel + 1, ruler, size, outputs) - first


@triton.jit
def _bilinear_weight(
    output: tl.tensor, pixel: tl.tensor, ruler: Ruler, size: tl.tensor
) -> tl.tensor:
    lower, past = _place(output, ruler, size)
    return tl.where(lower == pixel, 1 - past, past)


@triton.jit
def resize_gradient(
    gradient: Gradient,
    factors: GradientAffine,
    at: Site,
    rulers: tl.tuple,
    shape: Geometry,
    OP: tl.constexpr,
) -> tl.tensor:
    """Each input gathers from its readers, where PyTorch scatters with atomics."""
    channel, image, pixel, _, mask = at
    y, x = pixel // shape.width, pixel % shape.width
    top, rows = _resize_readers(y, rulers[0], shape.height, shape.out_height, OP)
    left, columns = _resize_readers(x, rulers[1], shape.width, shape.out_width, OP)
    most_columns = tl.max(columns)
    g = tl.full(mask.shape, 0.0, tl.float32)
    for i in range(tl.max(rows)):
        for j in range(most_columns):
            reader = (top + i) * shape.out_width + left + j
            inside = mask & ((rows > i) & (columns > j))
            dz = read_gradient(
                gradient, factors, Site(channel, image, reader, shape.out_area, inside)
            )
            if OP == "bilinear":
                down = _bilinear_weight(top + i, y, rulers[0], shape.height)
                dz *= down * _bilinear_weight(left + j, x, rulers[1], shape.width)
            g += dz
    return g
