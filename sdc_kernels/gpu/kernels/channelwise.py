"""The ops without weights: sums, gates, pools, means and upsampling, named by ``OP``.

A launch covers ``count`` channels. Each operand has a table that says which of its own those are.
"""

import triton
import triton.language as tl

from ..records import Geometry, Gradient, Maps, Result, Sink, Value
from .epilogues import no_moments, no_sums, save_moments, save_sums, settle, sink_affine, write
from .indexing import (
    Site,
    address,
    channel_block,
    input_pixel,
    locate,
    lookup,
    output_pixel,
    store,
    tap_offsets,
    tile_count,
)
from .norms import Affine, GradientAffine, affine, gradient_affine
from .optional import given, length
from .prologues import read, read_gradient


@triton.jit
def _pool(source: Value, factors: Affine, at: Site, shape: Geometry, OP: tl.constexpr) -> tl.tuple:
    """The pooled tile, and for a maximum the tap that gave it: the first, as in PyTorch."""
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    channel, image, pixel, _, mask = at
    z = tl.full(mask.shape, 0.0, tl.float32)
    winner = tl.full(mask.shape, -1, tl.int32)
    for tap in range(TAPS):
        read_pixel, inside = input_pixel(shape, pixel, tap, mask)
        x = read(source, factors, Site(channel, image, read_pixel, shape.area, inside))
        if OP == "max":
            better = inside & ((x > z) | (x != x) | (winner < 0))
            z = tl.where(better, x, z)
            winner = tl.where(better, tap, winner)
        else:
            z += x * (1 / TAPS)
    return z, winner


@triton.jit
def channelwise_forward(
    sources: tl.tuple,
    source_tables: tl.tuple,
    table: tl.tensor,
    count: tl.tensor,
    result: Result,
    winners: Maps,
    shape: Geometry,
    OP: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live)
    result_factors = affine(result.value.norm, channel, live)
    channels: tl.tuple = ()
    factors: tl.tuple = ()  # Triton 3.6 drops the field names of what is appended to a tuple.
    for i in tl.static_range(length(sources)):
        channels += (lookup(source_tables[i], index, live),)
        factors += (affine(sources[i].norm, channels[i], live),)
    moments = no_moments(CHANNELS, PIXELS, PIXELS)
    tiles = tile_count(shape.batch * shape.out_area, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        image, pixel, valid = locate(tile, shape.batch, shape.out_area, PIXELS)
        mask = live & valid
        at = Site(channel, image, pixel, shape.out_area, mask)
        if OP == "avg" or OP == "max":
            origin = Site(channels[0], image, pixel, shape.area, mask)
            z, winner = _pool(sources[0], Affine(*factors[0]), origin, shape, OP)
            store(winners, at, winner)
        else:
            if OP == "resize":
                y = pixel // shape.out_width // shape.window.stride
                pixel = y * shape.width + pixel % shape.out_width // shape.window.stride
            origin = Site(channels[0], image, pixel, shape.area, mask)
            z = read(sources[0], Affine(*factors[0]), origin)
            for j in tl.static_range(1, length(sources)):
                own = Affine(*factors[j])
                if OP == "product":
                    z *= read(sources[j], own, Site(channels[j], image, 0, 1, mask))
                else:
                    z += read(sources[j], own, Site(channels[j], image, pixel, shape.area, mask))
        first = tile == tl.program_id(1)
        moments = write(result, result_factors, at, valid, z, moments, first)
    save_moments(result, channel, live, moments)


@triton.jit
def _spread(
    gradient: Gradient,
    factors: GradientAffine,
    at: Site,
    winners: Maps,
    shape: Geometry,
    OP: tl.constexpr,
) -> tl.tensor:
    """What a tile of input pixels gets from the outputs that read it."""
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    channel, image, pixel, _, mask = at
    if OP == "avg" or OP == "max" or OP == "resize":
        g = tl.full(mask.shape, 0.0, tl.float32)
        for tap in range(TAPS):
            if OP == "resize":
                down, across = tap_offsets(tap, shape.window)
                y = pixel // shape.width * shape.window.stride + down
                x = pixel % shape.width * shape.window.stride + across
                reader, inside = y * shape.out_width + x, mask
            else:
                reader, inside = output_pixel(shape, pixel, tap, mask)
            if OP == "max":
                slot = address(winners, Site(channel, image, reader, shape.out_area, inside))
                inside = inside & (tl.load(slot, inside, other=-1) == tap)
            origin = Site(channel, image, reader, shape.out_area, inside)
            g += read_gradient(gradient, factors, origin)
        if OP == "avg":
            g *= 1 / TAPS
    elif OP == "mean":
        g = read_gradient(gradient, factors, Site(channel, image, 0, 1, mask)) / shape.area
    else:
        g = read_gradient(gradient, factors, at)
    return g


@triton.jit
def channelwise_backward(
    gradient: Gradient,
    table: tl.tensor,
    count: tl.tensor,
    sink: Sink,
    sink_table: tl.tensor,
    gate: Value,
    gate_table: tl.tensor,
    winners: Maps,
    shape: Geometry,
    OP: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The gradient of an op's first source. With no ``gradient``, the sink only gets its prior."""
    index, live = channel_block(count, CHANNELS)
    sink_channel = lookup(sink_table, index, live)
    sink_factors = sink_affine(sink, sink_channel, live)
    if given(gradient):
        channel = lookup(table, index, live)
        factors = gradient_affine(gradient, channel, live)
    if given(gate):
        gate_channel = lookup(gate_table, index, live)
        gate_factors = affine(gate.norm, gate_channel, live)
    sums = no_sums(CHANNELS, PIXELS)
    tiles = tile_count(shape.batch * shape.area, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        image, pixel, valid = locate(tile, shape.batch, shape.area, PIXELS)
        mask = live & valid
        if not given(gradient):
            g = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        else:
            origin = Site(channel, image, pixel, shape.area, mask)
            g = _spread(gradient, factors, origin, winners, shape, OP)
        if given(gate):
            g *= read(gate, gate_factors, Site(gate_channel, image, 0, 1, mask))
        at = Site(sink_channel, image, pixel, shape.area, mask)
        sums = settle(sink, sink_factors, at, g, sums)
    save_sums(sink, sink_channel, live, sums, tl.program_id(1), tl.num_programs(1))


@triton.jit
def mean_forward(
    source: Value,
    source_table: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    result: Result,
    shape: Geometry,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live)
    source_channel = lookup(source_table, index, live)
    factors = affine(source.norm, source_channel, live)
    result_factors = affine(result.value.norm, channel, live)
    moments = no_moments(CHANNELS, 1, 1)
    for number in range(tl.program_id(1), shape.batch, tl.num_programs(1)):
        image = tl.full((1, 1), number, tl.int32)
        total = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for start in range(0, shape.area, PIXELS):
            pixel = start + tl.arange(0, PIXELS)[None, :]
            origin = Site(source_channel, image, pixel, shape.area, live & (pixel < shape.area))
            total += read(source, factors, origin)
        z = tl.sum(total, 1, keep_dims=True) / shape.area
        at = Site(channel, image, 0, 1, live)
        first = number == tl.program_id(1)
        moments = write(result, result_factors, at, image >= 0, z, moments, first)
    save_moments(result, channel, live, moments)


@triton.jit
def gate_backward(
    gradient: Gradient,
    table: tl.tensor,
    count: tl.tensor,
    sink: Sink,
    sink_table: tl.tensor,
    source: Value,
    source_table: tl.tensor,
    shape: Geometry,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The gradient of a Product's second source, given its first."""
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live)
    source_channel = lookup(source_table, index, live)
    sink_channel = lookup(sink_table, index, live)
    factors = gradient_affine(gradient, channel, live)
    source_factors = affine(source.norm, source_channel, live)
    sink_factors = sink_affine(sink, sink_channel, live)
    sums = no_sums(CHANNELS, 1)
    for number in range(tl.program_id(1), shape.batch, tl.num_programs(1)):
        image = tl.full((1, 1), number, tl.int32)
        total = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        for start in range(0, shape.area, PIXELS):
            pixel = start + tl.arange(0, PIXELS)[None, :]
            mask = live & (pixel < shape.area)
            dz = read_gradient(gradient, factors, Site(channel, image, pixel, shape.area, mask))
            origin = Site(source_channel, image, pixel, shape.area, mask)
            total += dz * read(source, source_factors, origin)
        at = Site(sink_channel, image, 0, 1, live)
        sums = settle(sink, sink_factors, at, tl.sum(total, 1, keep_dims=True), sums)
    save_sums(sink, sink_channel, live, sums, tl.program_id(1), tl.num_programs(1))
