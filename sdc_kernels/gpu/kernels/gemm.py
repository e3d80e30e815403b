"""Grouped and dense convolution, as one gemm for each group.

The gemm runs over (channel, tap) pairs, so a 1x1 conv is the case of one tap, and a stem with
three input channels still fills its tile.
"""

import triton
import triton.language as tl

from ..records import GemmSource, Geometry, Gradient, Grouping, Result, Sink
from .epilogues import no_moments, no_sums, save_moments, save_sums, settle, sink_affine, write
from .indexing import Positions, Site, input_pixel, locate, output_pixel, store, tile_count
from .optional import given
from .prologues import affine, gradient_affine, per_channel, read, read_gradient


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """To the nearest, with ties away from zero, as PTX's ``cvt.rna`` does.

    Tensor cores would drop the low 13 bits instead, which shrinks every product.
    """
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    # The carry can take a NaN through the sign bit to zero.
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    if MATH == "fp16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif MATH == "bf16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    elif MATH == "tf32":
        a, b = round_to_tf32(a.to(tl.float32)), round_to_tf32(b.to(tl.float32))
        total = tl.dot(a, b, total, input_precision="tf32")
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    return total


@triton.jit
def _members(source: GemmSource, group: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The channels that a source gives a group, their places in the group, and which exist."""
    channel = group * source.width + index
    live = index < source.width
    if given(source.channels):
        index = tl.load(source.columns + channel, live, other=0)
        channel = tl.load(source.channels + channel, live, other=-1)
        live = channel >= 0
    return channel, index, live


@triton.jit
def _add_source(
    z: tl.tensor,
    source: GemmSource,
    group: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    where: Positions,
    shape: Geometry,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
) -> tl.tensor:
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    image, pixel, valid = where
    for start in range(0, source.width * TAPS, DEPTH):
        down = start + tl.arange(0, DEPTH)[:, None]
        across = start + tl.arange(0, DEPTH)[None, :]
        channel, _, present = _members(source, group, down // TAPS)
        read_pixel, mask = input_pixel(shape, pixel, down % TAPS, present & valid)
        factors = affine(source.value.norm, channel, present)
        x = read(source.value, factors, Site(channel, image, read_pixel, shape.area, mask))
        _channel, column, used = _members(source, group, across // TAPS)
        w = tl.load(rows + (column * TAPS + across % TAPS), live & used, other=0.0)
        z = _dot(w, x, z, MATH)
    return z


@triton.jit
def gemm_forward(
    sources: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    result: Result,
    shape: Geometry,
    grouping: Grouping,
    SOURCES: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """``SOURCES`` is given because Triton 3.6 cannot take the length of a tuple that holds None."""
    _, group_in, group_out = grouping
    blocks = tile_count(group_out, CHANNELS)
    group = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    live = index < group_out
    channel = group * group_out + index
    rows = weight + channel * (group_in * shape.window.kernel * shape.window.kernel)
    factors = affine(result.value.norm, channel, live)
    moments = no_moments(CHANNELS, PIXELS, 1)
    tiles = tile_count(shape.batch * shape.out_area, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        where = locate(tile, shape.batch, shape.out_area, PIXELS)
        z = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for i in tl.static_range(SOURCES):
            z = _add_source(z, sources[i], group, rows, live, where, shape, DEPTH, MATH)
        if given(bias):
            z += per_channel(bias, channel, live)
        at = Site(channel, where.image, where.pixel, shape.out_area, live & where.valid)
        first = tile == tl.program_id(1)
        moments = write(result, factors, at, where.valid, z, moments, first)
    save_moments(result, channel, live, moments)


@triton.jit
def _input_gradient(
    program: tl.tensor,
    parts: tl.tensor,
    grouping: Grouping,
    weight: tl.tensor,
    sink: Sink,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
    gradient: Gradient,
    source: GemmSource,
    shape: Geometry,
) -> None:
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    groups, group_in, group_out = grouping
    blocks = tile_count(source.width, CHANNELS)
    group = program // blocks % groups
    part = program // blocks // groups
    index = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    channel, column, live = _members(source, group, index)
    columns = weight + (group * group_out * group_in + column) * TAPS
    sink_factors = sink_affine(sink, channel, live)
    sums = no_sums(CHANNELS, 1)
    for tile in range(part, tile_count(shape.batch * shape.area, PIXELS), parts):
        image, pixel, valid = locate(tile, shape.batch, shape.area, PIXELS)
        g = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for start in range(0, group_out * TAPS, DEPTH):
            down = start + tl.arange(0, DEPTH)[:, None]
            across = start + tl.arange(0, DEPTH)[None, :]
            present = down < group_out * TAPS
            output = group * group_out + down // TAPS
            reader, mask = output_pixel(shape, pixel, down % TAPS, present & valid)
            factors = gradient_affine(gradient, output, present)
            origin = Site(output, image, reader, shape.out_area, mask)
            dz = read_gradient(gradient, factors, origin)
            offset = across // TAPS * (group_in * TAPS) + across % TAPS
            w = tl.load(columns + offset, live & (across < group_out * TAPS), other=0.0)
            g = _dot(w, dz, g, MATH)
        at = Site(channel, image, pixel, shape.area, live & valid)
        g, sums = settle(sink, sink_factors, at, g, sums)
        store(sink.maps, at, g)
    save_sums(sink, channel, live, sums, part, parts)


@triton.jit
def _weight_gradient(
    program: tl.tensor,
    parts: tl.tensor,
    grouping: Grouping,
    shares: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    MATH: tl.constexpr,
    gradient: Gradient,
    source: GemmSource,
    shape: Geometry,
) -> None:
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    groups, group_in, group_out = grouping
    in_blocks = tile_count(source.width * TAPS, INPUTS)
    blocks = in_blocks * tile_count(group_out, OUTPUTS)
    group = program // blocks % groups
    part = program // blocks // groups
    index = program % blocks // in_blocks * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    live = index < group_out
    output = group * group_out + index
    down = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[:, None]
    channel, _, present = _members(source, group, down // TAPS)
    factors = gradient_affine(gradient, output, live)
    source_factors = affine(source.value.norm, channel, present)
    total = tl.full((OUTPUTS, INPUTS), 0.0, tl.float32)
    for tile in range(part, tile_count(shape.batch * shape.out_area, PIXELS), parts):
        image, pixel, valid = locate(tile, shape.batch, shape.out_area, PIXELS)
        at = Site(output, image, pixel, shape.out_area, live & valid)
        dz = read_gradient(gradient, factors, at)
        read_pixel, mask = input_pixel(shape, pixel, down % TAPS, present & valid)
        x = read(source.value, source_factors, Site(channel, image, read_pixel, shape.area, mask))
        total = _dot(dz, tl.trans(x), total, MATH)
    across = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[None, :]
    _channel, column, used = _members(source, group, across // TAPS)
    rows = shares + (part * groups * group_out + output) * (group_in * TAPS)
    tl.store(rows + (column * TAPS + across % TAPS), total, live & used)


@triton.jit
def gemm_backward(
    gradient: Gradient,
    source: GemmSource,
    shape: Geometry,
    grouping: Grouping,
    weight: tl.tensor,
    sink: Sink,
    sink_parts: tl.tensor,
    shares: tl.tensor,
    share_parts: tl.tensor,
    share_programs: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """For one source, the weight's gradient (``shares``) and, in later programs, the input's.

    Either may be None.
    """
    program = tl.program_id(0)
    if program < share_programs:
        if given(shares):
            _weight_gradient(
                program, share_parts, grouping, shares, OUTPUTS, INPUTS, SPAN, MATH,
                gradient, source, shape,
            )  # fmt: skip
    elif given(sink):
        _input_gradient(
            program - share_programs, sink_parts, grouping, weight, sink, CHANNELS, PIXELS, DEPTH,
            MATH, gradient, source, shape,
        )  # fmt: skip
