"""Depthwise convolution.

Each lane takes a cell: ``ROWS`` outputs, one above another. Their windows overlap, so the lane
loads and normalises each input once for all of them and keeps it in a register.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...chain.analysis import Window
from ..records import Geometry, Gradient, Result, Sink, Value
from .epilogues import no_moments, no_sums, save_moments, save_sums, settle, sink_affine, write
from .indexing import Site, channel_block, locate, lookup, store, tile_count
from .optional import given
from .prologues import GradientAffine, affine, gradient_affine, per_channel, read, read_gradient


class _LaneMaps(NamedTuple):
    """The map that each lane works on."""

    channel: tl.tensor
    image: tl.tensor
    mask: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def _taps(weight: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (per_channel(weight + tap, channel * TAPS, live),)
    return taps


@triton.jit
def _site(maps: _LaneMaps, y: tl.tensor, x: tl.tensor, ACROSS: tl.constexpr) -> Site:
    """The site of pixel (y, x + ACROSS), written to cost few instructions.

    As unsigned numbers, pixels before the map are beyond it too. Added in 64 bits, ``ACROSS``
    becomes part of the load instruction.
    """
    channel, image, mask, height, width = maps
    mask = mask & (y.to(tl.uint32) < height) & ((x + ACROSS).to(tl.uint32) < width)
    return Site(channel, image, (y * width + x).to(tl.int64) + ACROSS, height * width, mask)


@triton.jit
def depthwise_forward(
    source: Value,
    source_table: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: Result,
    shape: Geometry,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Makes ``count`` output channels. A multiplier is only a source table that repeats."""
    K: tl.constexpr = shape.window.kernel
    S: tl.constexpr = shape.window.stride
    TOP: tl.constexpr = shape.window.pad_top
    LEFT: tl.constexpr = shape.window.pad_left
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live)
    source_channel = lookup(source_table, index, live)
    factors = affine(source.norm, source_channel, live)
    result_factors = affine(result.value.norm, channel, live)
    taps = _taps(weight, channel, live, K * K)
    start = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
    if given(bias):
        start += per_channel(bias, channel, live)
    moments = no_moments(CHANNELS, PIXELS, PIXELS)
    cells = tile_count(shape.out_height, ROWS) * shape.out_width
    tiles = tile_count(shape.batch * cells, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        image, cell, valid = locate(tile, shape.batch, cells, PIXELS)
        y = cell // shape.out_width * ROWS
        x = cell % shape.out_width
        inputs = _LaneMaps(source_channel, image, live & valid, shape.height, shape.width)
        outputs = _LaneMaps(channel, image, live & valid, shape.out_height, shape.out_width)
        patch: tl.tuple = ()
        for i in tl.static_range((ROWS - 1) * S + K):
            for j in tl.static_range(K):
                at = _site(inputs, y * S + (i - TOP), x * S, j - LEFT)
                patch += (read(source, factors, at),)
        for row in tl.static_range(ROWS):
            z = start
            for tap in tl.static_range(K * K):
                z += taps[tap] * patch[row * S * K + tap]
            at = _site(outputs, y + row, x, 0)
            first = (tile == tl.program_id(1)) & (row == 0)
            exists = valid & (y + row < shape.out_height)
            moments = write(result, result_factors, at, exists, z, moments, first)
    save_moments(result, channel, live, moments)


# Backward, a cell is the (ROWS * stride, stride) input pixels under ROWS outputs, numbered row by
# row. Which tap joins which of them to which output is then known at compile time.


@triton.constexpr_function
def _nearest(kernel: int, stride: int, padding: int) -> int:
    """Along one axis, the first output that reads a cell, counted from the cell's own."""
    return -((kernel - 1 - padding) // stride)


@triton.constexpr_function
def _reach(kernel: int, stride: int, padding: int, outputs: int) -> int:
    """Along one axis, how many outputs read a cell."""
    return (outputs * stride - 1 + padding) // stride + (kernel - 1 - padding) // stride + 1


@triton.constexpr_function
def _reader(kernel: int, stride: int, top: int, left: int, pixel: int, tap: int) -> int:
    """Which of the patch's outputs reads a cell's pixel at this tap, or -1 for none."""
    y, off_row = divmod(pixel // stride + top - tap // kernel, stride)
    x, off_column = divmod(pixel % stride + left - tap % kernel, stride)
    if off_row or off_column:
        return -1
    row, column = y - _nearest(kernel, stride, top), x - _nearest(kernel, stride, left)
    return row * _reach(kernel, stride, left, 1) + column


@triton.jit
def _gradient_patch(
    gradient: Gradient,
    factors: GradientAffine,
    outputs: _LaneMaps,
    y: tl.tensor,
    x: tl.tensor,
    window: Window,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The gradients of all the outputs that read a cell, row by row."""
    y += _nearest(window.kernel, window.stride, window.pad_top)
    x += _nearest(window.kernel, window.stride, window.pad_left)
    patch: tl.tuple = ()
    for i in tl.static_range(_reach(window.kernel, window.stride, window.pad_top, ROWS)):
        for j in tl.static_range(_reach(window.kernel, window.stride, window.pad_left, 1)):
            patch += (read_gradient(gradient, factors, _site(outputs, y + i, x, j)),)
    return patch


@triton.jit
def _add_to_pixels(grads: tl.tuple, patch: tl.tuple, taps: tl.tuple, window: Window) -> tl.tuple:
    added: tl.tuple = ()
    for pixel in tl.static_range(len(grads)):
        g = grads[pixel]
        for tap in tl.static_range(len(taps)):
            if _reader(*window, pixel, tap) >= 0:
                g += taps[tap] * patch[_reader(*window, pixel, tap)]
        added += (g,)
    return added


@triton.jit
def _add_to_taps(totals: tl.tuple, patch: tl.tuple, xs: tl.tuple, window: Window) -> tl.tuple:
    added: tl.tuple = ()
    for tap in tl.static_range(len(totals)):
        total = totals[tap]
        for pixel in tl.static_range(len(xs)):
            if _reader(*window, pixel, tap) >= 0:
                total += xs[pixel] * patch[_reader(*window, pixel, tap)]
        added += (total,)
    return added


@triton.jit
def _zeros(COUNT: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr) -> tl.tuple:
    zeros: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.full((CHANNELS, PIXELS), 0.0, tl.float32),)
    return zeros


@triton.jit
def depthwise_backward(
    gradient: Gradient,
    table: tl.tensor,
    source_table: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    sink: Sink,
    source: Value,
    shares: tl.tensor,
    shape: Geometry,
    MULTIPLIER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One sweep gives the input's gradient (``sink``) and the weight's (``shares``).

    Either may be None. Each index stands for ``MULTIPLIER`` outputs, which the weight's gradient
    needs to be 1.
    """
    TAPS: tl.constexpr = shape.window.kernel * shape.window.kernel
    S: tl.constexpr = shape.window.stride
    index, live = channel_block(count, CHANNELS)
    channel = lookup(table, index, live) * MULTIPLIER
    source_channel = lookup(source_table, index, live)
    factors = gradient_affine(gradient, channel, live)
    if given(sink):
        taps = _taps(weight, channel, live, TAPS)
        sink_factors = sink_affine(sink, source_channel, live)
        sums = no_sums(CHANNELS, PIXELS)
    if given(shares):
        source_factors = affine(source.norm, source_channel, live)
        totals = _zeros(TAPS, CHANNELS, PIXELS)
    across = tile_count(shape.width, S)
    cells = tile_count(shape.height, ROWS * S) * across
    tiles = tile_count(shape.batch * cells, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        image, cell, valid = locate(tile, shape.batch, cells, PIXELS)
        y = cell // across * ROWS
        x = cell % across
        inputs = _LaneMaps(source_channel, image, live & valid, shape.height, shape.width)
        outputs = _LaneMaps(channel, image, live & valid, shape.out_height, shape.out_width)
        sites: tl.tuple = ()  # Triton 3.6 drops the field names of what is appended to a tuple.
        for i in tl.static_range(ROWS * S):
            for j in tl.static_range(S):
                sites += (_site(inputs, y * S + i, x * S, j),)
        patch = _gradient_patch(gradient, factors, outputs, y, x, shape.window, ROWS)
        if given(shares):
            xs: tl.tuple = ()
            for pixel in tl.static_range(len(sites)):
                xs += (read(source, source_factors, Site(*sites[pixel])),)
            totals = _add_to_taps(totals, patch, xs, shape.window)
        if given(sink):
            grads = _add_to_pixels(_zeros(len(sites), CHANNELS, PIXELS), patch, taps, shape.window)
            if MULTIPLIER > 1:
                for copy in range(1, MULTIPLIER):
                    output = channel + copy
                    own = gradient_affine(gradient, output, live)
                    maps = _LaneMaps(output, image, live & valid, shape.out_height, shape.out_width)
                    more = _gradient_patch(gradient, own, maps, y, x, shape.window, ROWS)
                    own_taps = _taps(weight, output, live, TAPS)
                    grads = _add_to_pixels(grads, more, own_taps, shape.window)
            settled: tl.tuple = ()
            for pixel in tl.static_range(len(sites)):
                g, sums = settle(sink, sink_factors, Site(*sites[pixel]), grads[pixel], sums)
                settled += (g,)
            for pixel in tl.static_range(len(sites)):
                store(sink.maps, Site(*sites[pixel]), settled[pixel])
    if given(sink):
        save_sums(sink, source_channel, live, sums, tl.program_id(1), tl.num_programs(1))
    if given(shares):
        slot = shares + (tl.program_id(1) * gradient.maps.channels + channel) * TAPS
        for tap in tl.static_range(TAPS):
            tl.store(slot + tap, tl.sum(totals[tap], 1, keep_dims=True), live)
