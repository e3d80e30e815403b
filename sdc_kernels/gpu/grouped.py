"""Grouped and dense convolution, as one matrix product for each group.

The product runs over (channel, tap) pairs, so a 1x1 conv is the case of one tap, and a stem with
three input channels still fills its tile.
"""

import triton
import triton.language as tl

from . import stages
from .indexing import input_pixel, locate, output_pixel, store, tile_count
from .records import Geometry, Gradient, Piece, Result, Sink, given


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    if MATH == "fp16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif MATH == "bf16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=MATH)
    return total


@triton.jit
def _members(piece: Piece, group: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The channels that a piece gives a group, their places in the group, and which exist."""
    channel = group * piece.width + index
    live = index < piece.width
    if given(piece.channels):
        index = tl.load(piece.columns + channel, live, other=0)
        channel = tl.load(piece.channels + channel, live, other=-1)
        live = channel >= 0
    return channel, index, live


@triton.jit
def _add_piece(
    z: tl.tensor,
    piece: Piece,
    group: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    where: tl.tuple,
    shape: Geometry,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
) -> tl.tensor:
    TAPS: tl.constexpr = shape.kernel * shape.kernel
    image, pixel, valid = where
    for start in range(0, piece.width * TAPS, DEPTH):
        down = start + tl.arange(0, DEPTH)[:, None]
        across = start + tl.arange(0, DEPTH)[None, :]
        channel, _, present = _members(piece, group, down // TAPS)
        read_pixel, mask = input_pixel(shape, pixel, down % TAPS, present & valid)
        factors = stages.affine(piece.value.norm, channel, present)
        x = stages.read(piece.value, factors, (channel, image, read_pixel, shape.area, mask))
        _channel, column, used = _members(piece, group, across // TAPS)
        w = tl.load(rows + (column * TAPS + across % TAPS), live & used, other=0.0)
        z = _dot(w, x, z, MATH)
    return z


@triton.jit
def grouped_forward(
    pieces: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    result: Result,
    shape: Geometry,
    group_in: tl.tensor,
    group_out: tl.tensor,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """``PIECES`` is given because Triton 3.6 cannot take the length of a tuple that holds None."""
    blocks = tile_count(group_out, CHANNELS)
    group = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    live = index < group_out
    channel = group * group_out + index
    rows = weight + channel * (group_in * shape.kernel * shape.kernel)
    factors = stages.affine(result.value.norm, channel, live)
    moments = stages.no_moments(CHANNELS, PIXELS, 1)
    tiles = tile_count(shape.batch * shape.out_area, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        where = locate(tile, shape.batch, shape.out_area, PIXELS)
        z = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for i in tl.static_range(PIECES):
            z = _add_piece(z, pieces[i], group, rows, live, where, shape, DEPTH, MATH)
        if given(bias):
            z += stages.per_channel(bias, channel, live)
        at = channel, where[0], where[1], shape.out_area, live & where[2]
        moments = stages.write(result, factors, at, where[2], z, moments, tile == tl.program_id(1))
    stages.save_moments(result, channel, live, moments)


@triton.jit
def _input_gradient(
    program: tl.tensor,
    parts: tl.tensor,
    conv: tl.tuple,
    weight: tl.tensor,
    sink: Sink,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
    gradient: Gradient,
    piece: Piece,
    shape: Geometry,
) -> None:
    TAPS: tl.constexpr = shape.kernel * shape.kernel
    groups, group_in, group_out = conv
    blocks = tile_count(piece.width, CHANNELS)
    group = program // blocks % groups
    part = program // blocks // groups
    index = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    channel, column, live = _members(piece, group, index)
    columns = weight + (group * group_out * group_in + column) * TAPS
    sink_factors = stages.sink_affine(sink, channel, live)
    sums = stages.no_sums(CHANNELS, 1)
    for tile in range(part, tile_count(shape.batch * shape.area, PIXELS), parts):
        image, pixel, valid = locate(tile, shape.batch, shape.area, PIXELS)
        g = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for start in range(0, group_out * TAPS, DEPTH):
            down = start + tl.arange(0, DEPTH)[:, None]
            across = start + tl.arange(0, DEPTH)[None, :]
            present = down < group_out * TAPS
            output = group * group_out + down // TAPS
            reader, mask = output_pixel(shape, pixel, down % TAPS, present & valid)
            factors = stages.gradient_affine(gradient, output, present)
            origin = output, image, reader, shape.out_area, mask
            dz = stages.read_gradient(gradient, factors, origin)
            offset = across // TAPS * (group_in * TAPS) + across % TAPS
            w = tl.load(columns + offset, live & (across < group_out * TAPS), other=0.0)
            g = _dot(w, dz, g, MATH)
        at = channel, image, pixel, shape.area, live & valid
        g, sums = stages.settle(sink, sink_factors, at, g, sums)
        store(sink.maps, at, g)
    stages.save_sums(sink, channel, live, sums, part, parts)


@triton.jit
def _weight_gradient(
    program: tl.tensor,
    parts: tl.tensor,
    conv: tl.tuple,
    shares: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    MATH: tl.constexpr,
    gradient: Gradient,
    piece: Piece,
    shape: Geometry,
) -> None:
    TAPS: tl.constexpr = shape.kernel * shape.kernel
    groups, group_in, group_out = conv
    in_blocks = tile_count(piece.width * TAPS, INPUTS)
    blocks = in_blocks * tile_count(group_out, OUTPUTS)
    group = program // blocks % groups
    part = program // blocks // groups
    index = program % blocks // in_blocks * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    live = index < group_out
    output = group * group_out + index
    down = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[:, None]
    channel, _, present = _members(piece, group, down // TAPS)
    factors = stages.gradient_affine(gradient, output, live)
    source_factors = stages.affine(piece.value.norm, channel, present)
    total = tl.full((OUTPUTS, INPUTS), 0.0, tl.float32)
    for tile in range(part, tile_count(shape.batch * shape.out_area, PIXELS), parts):
        image, pixel, valid = locate(tile, shape.batch, shape.out_area, PIXELS)
        at = output, image, pixel, shape.out_area, live & valid
        dz = stages.read_gradient(gradient, factors, at)
        read_pixel, mask = input_pixel(shape, pixel, down % TAPS, present & valid)
        x = stages.read(piece.value, source_factors, (channel, image, read_pixel, shape.area, mask))
        total = _dot(dz, tl.trans(x), total, MATH)
    across = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[None, :]
    _channel, column, used = _members(piece, group, across // TAPS)
    rows = shares + (part * groups * group_out + output) * (group_in * TAPS)
    tl.store(rows + (column * TAPS + across % TAPS), total, live & used)


@triton.jit
def grouped_backward(
    gradient: Gradient,
    piece: Piece,
    shape: Geometry,
    conv: tl.tuple,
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
    """For one piece, the weight's gradient (``shares``) and, in later programs, the input's.

    Either may be None. ``conv`` is the number of groups and each one's input and output width.
    """
    program = tl.program_id(0)
    if program < share_programs:
        if given(shares):
            _weight_gradient(
                program, share_parts, conv, shares, OUTPUTS, INPUTS, SPAN, MATH,
                gradient, piece, shape,
            )  # fmt: skip
    elif given(sink):
        _input_gradient(
            program - share_programs, sink_parts, conv, weight, sink, CHANNELS, PIXELS, DEPTH, MATH,
            gradient, piece, shape,
        )  # fmt: skip
