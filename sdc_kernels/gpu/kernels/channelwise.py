"""The ops without weights, named by ``OP``: "sum", "product", "gate", "mean", "standardise" and
those of ``resampling.py``.

A launch covers ``count`` channels. Each operand has a table that says which of its own those are.
``notes`` holds a max pool's winning taps, or what ``pixel_sums.py`` has worked out.
"""

import triton
import triton.language as tl

from ..records import Geometry, Gradient, Maps, Result, Sink, Value
from .epilogues import no_moments, no_sums, save_moments, save_sums, settle, sink_affine, write
from .indexing import Site, channel_block, locate, lookup, store, tile_count
from .norms import Affine, GradientAffine, affine, gradient_affine
from .optional import given, length
from .pixel_sums import note
from .prologues import read, read_gradient
from .resampling import pool, pool_gradient, resize, resize_gradient


@triton.constexpr_function
def _is_pool(op: str) -> bool:
    return op.startswith(("max", "avg"))


@triton.jit
def _read_other(value: Value, factors: Affine, at: Site, OP: tl.constexpr) -> tl.tensor:
    """A gate has one pixel for all."""
    if OP == "gate":
        x = read(value, factors, Site(at.channel, at.image, 0, 1, at.mask))
    else:
        x = read(value, factors, at)
    return x


@triton.jit
def channelwise_forward(
    sources: tl.tuple,
    source_tables: tl.tuple,
    table: tl.tensor,
    count: tl.tensor,
    result: Result,
    notes: Maps,
    rulers: tl.tuple,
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
        where = locate(tile, shape.batch, shape.out_area, PIXELS)
        image, pixel, valid = where
        mask = live & valid
        at = Site(channel, image, pixel, shape.out_area, mask)
        origin = Site(channels[0], image, pixel, shape.area, mask)
        if _is_pool(OP):
            z, winner = pool(sources[0], Affine(*factors[0]), origin, shape, OP)
            store(notes, at, winner)
        elif given(rulers):
            z = resize(sources[0], Affine(*factors[0]), origin, rulers, shape, OP)
        else:
            z = read(sources[0], Affine(*factors[0]), origin)
            if OP == "standardise":
                z = (z - note(notes, 1, where, shape)) * note(notes, 0, where, shape)
            for j in tl.static_range(1, length(sources)):
                site = Site(channels[j], image, pixel, shape.area, mask)
                x = _read_other(sources[j], Affine(*factors[j]), site, OP)
                z = z + x if OP == "sum" else z * x
        first = tile == tl.program_id(1)
        moments = write(result, result_factors, at, valid, z, moments, first)
    save_moments(result, channel, live, moments)


@triton.jit
def _spread(
    gradient: Gradient,
    factors: GradientAffine,
    at: Site,
    notes: Maps,
    rulers: tl.tuple,
    shape: Geometry,
    OP: tl.constexpr,
) -> tl.tensor:
    """What a tile of input pixels gets from the outputs that read it."""
    if _is_pool(OP):
        g = pool_gradient(gradient, factors, at, notes, shape, OP)
    elif given(rulers):
        g = resize_gradient(gradient, factors, at, rulers, shape, OP)
    elif OP == "mean":
        g = read_gradient(gradient, factors, Site(at.channel, at.image, 0, 1, at.mask)) / shape.area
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
    other: Value,
    other_table: tl.tensor,
    notes: Maps,
    rulers: tl.tuple,
    shape: Geometry,
    OP: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The gradient of one of an op's sources. With no ``gradient``, the sink only gets its prior.

    ``other`` is a product's other factor, or the standardised result.
    """
    index, live = channel_block(count, CHANNELS)
    sink_channel = lookup(sink_table, index, live)
    sink_factors = sink_affine(sink, sink_channel, live)
    if given(gradient):
        channel = lookup(table, index, live)
        factors = gradient_affine(gradient, channel, live)
    if given(other):
        other_channel = lookup(other_table, index, live)
        other_factors = affine(other.norm, other_channel, live)
    sums = no_sums(CHANNELS, PIXELS)
    tiles = tile_count(shape.batch * shape.area, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        where = locate(tile, shape.batch, shape.area, PIXELS)
        image, pixel, valid = where
        mask = live & valid
        if not given(gradient):
            g = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
        else:
            origin = Site(channel, image, pixel, shape.area, mask)
            g = _spread(gradient, factors, origin, notes, rulers, shape, OP)
        if given(other):
            site = Site(other_channel, image, pixel, shape.area, mask)
            x = _read_other(other, other_factors, site, OP)
            if OP == "standardise":
                g -= note(notes, 1, where, shape) + x * note(notes, 2, where, shape)
                g *= note(notes, 0, where, shape)
            else:
                g *= x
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
    """The gradient of 1x1 maps that were spread over whole ones, and multiplied any ``source``."""
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live)
    sink_channel = lookup(sink_table, index, live)
    factors = gradient_affine(gradient, channel, live)
    if given(source):
        source_channel = lookup(source_table, index, live)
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
            if given(source):
                origin = Site(source_channel, image, pixel, shape.area, mask)
                dz *= read(source, source_factors, origin)
            total += dz
        at = Site(sink_channel, image, 0, 1, live)
        sums = settle(sink, sink_factors, at, tl.sum(total, 1, keep_dims=True), sums)
    save_sums(sink, sink_channel, live, sums, tl.program_id(1), tl.num_programs(1))
