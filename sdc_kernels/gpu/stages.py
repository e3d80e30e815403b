"""The prologues and epilogues that all kernels share.

Forward, a kernel calls ``read``, does its op and calls ``write``. Backward, it calls
``read_gradient``, does the op's transpose and calls ``settle``. Per-channel factors come from
``affine`` and ``gradient_affine``, once, outside the loop over tiles.
"""

import triton
import triton.language as tl

from .activations import activate
from .indexing import load, store
from .records import Gradient, Normalizer, Result, Sink, Value, given


@triton.jit
def per_channel(pointer: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointer + channel, live, other=0.0).to(tl.float32)


@triton.jit
def inverse_deviation(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    variance = per_channel(norm.variance, channel, live) * norm.correction
    return tl.where(live, tl.rsqrt(variance + norm.eps), 0.0)


@triton.jit
def affine(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A norm's gain and offset, and its mean."""
    if not given(norm):
        gain = tl.full((1, 1), 1.0, tl.float32)
        mean = tl.full((1, 1), 0.0, tl.float32)
        offset = mean
    else:
        gain = inverse_deviation(norm, channel, live)
        if given(norm.scale):
            gain *= per_channel(norm.scale, channel, live)
        mean = per_channel(norm.mean, channel, live)
        offset = -mean * gain
        if given(norm.shift):
            offset += per_channel(norm.shift, channel, live)
    return gain, offset, mean


@triton.jit
def _finished(value: Value, factors: tl.tuple, x: tl.tensor) -> tl.tensor:
    if given(value.norm):
        x = x * factors[0] + factors[1]
    if given(value.activation):
        x = activate(x, value.activation)[0]
    return x


@triton.jit
def read(value: Value, factors: tl.tuple, at: tl.tuple) -> tl.tensor:
    """Masked elements are zero after the activation, which is what padding needs."""
    x = load(value.raw, at)
    if given(value.norm) or given(value.activation):
        x = tl.where(at[4], _finished(value, factors, x), 0.0)
    return x


@triton.jit
def _gathered(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Adds a tile to totals that are kept for each lane or, to spare registers, each channel."""
    if total.shape[1] == 1:
        x = tl.sum(x, 1, keep_dims=True)
    return total + x


@triton.jit
def no_moments(CHANNELS: tl.constexpr, PIXELS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The pivot, count, total and squares before the first tile."""
    zeros = tl.full((CHANNELS, LANES), 0.0, tl.float32)
    count = tl.full((1, PIXELS), 0.0, tl.float32)
    return tl.full((CHANNELS, 1), 0.0, tl.float32), count, zeros, zeros


@triton.jit
def write(
    result: Result,
    factors: tl.tuple,
    at: tl.tuple,
    valid: tl.tensor,
    z: tl.tensor,
    moments: tl.tuple,
    first: tl.tensor,
) -> tl.tuple:
    """Stores a tile and adds it to the moments.

    ``valid`` is the row of pixels that exist, and ``first`` marks the program's first tile.
    """
    z = _finished(result.value, factors, z).to(result.value.raw.data.dtype.element_ty)
    store(result.value.raw, at, z)
    if given(result.moments):
        pivot, count, total, squares = moments
        z = tl.where(at[4], z.to(tl.float32), 0.0)
        ones = valid.to(tl.float32)
        # Sums are taken about the first tile's mean, so that a large mean does not cancel.
        if first:
            pivot = tl.sum(z, 1, keep_dims=True) / tl.sum(ones)
        z = tl.where(at[4], z - pivot, 0.0)
        moments = pivot, count + ones, _gathered(total, z), _gathered(squares, z * z)
    return moments


@triton.jit
def save_moments(result: Result, channel: tl.tensor, live: tl.tensor, moments: tl.tuple) -> None:
    if given(result.moments):
        count = tl.sum(moments[1])
        total = tl.sum(moments[2], 1, keep_dims=True)
        squares = tl.sum(moments[3], 1, keep_dims=True)
        drift = total / count
        plane = result.value.raw.channels * tl.num_programs(1)
        slot = result.moments + channel * tl.num_programs(1) + tl.program_id(1)
        tl.store(slot, count, live)
        tl.store(slot + plane, moments[0] + drift, live)
        tl.store(slot + 2 * plane, squares - total * drift, live)


@triton.jit
def gradient_affine(gradient: Gradient, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    factors = affine(gradient.norm, channel, live)
    if given(gradient.terms):
        slope = per_channel(gradient.terms, channel, live)
        offset = per_channel(gradient.terms + gradient.maps.channels, channel, live)
        factors = factors[0], slope, offset
    return factors


@triton.jit
def read_gradient(gradient: Gradient, factors: tl.tuple, at: tl.tuple) -> tl.tensor:
    g = load(gradient.maps, at)
    if given(gradient.terms):
        g = g * factors[0] + (load(gradient.raw, at) * factors[1] + factors[2])
        g = tl.where(at[4], g, 0.0)
    elif given(gradient.norm):
        g *= factors[0]
    return g


@triton.jit
def sink_affine(sink: Sink, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    if not given(sink.value):
        factors = affine(None, channel, live)
    else:
        factors = affine(sink.value.norm, channel, live)
    return factors


@triton.jit
def no_sums(CHANNELS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    zeros = tl.full((CHANNELS, LANES), 0.0, tl.float32)
    return zeros, zeros


@triton.jit
def settle(sink: Sink, factors: tl.tuple, at: tl.tuple, g: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Returns what to store in the sink, and the new sums.

    The caller stores it, since loads cannot be moved ahead of a store.
    """
    if given(sink.prior):
        g += load(sink.prior, at)
    if given(sink.value):
        z = load(sink.value.raw, at)
        if given(sink.value.activation):
            g *= activate(z * factors[0] + factors[1], sink.value.activation)[1]
    if given(sink.sums):
        g = tl.where(at[4], g, 0.0)
        weighted = sums[1]
        if given(sink.value):
            weighted = _gathered(weighted, g * (z - factors[2]))
        sums = _gathered(sums[0], g), weighted
    return g, sums


@triton.jit
def save_sums(
    sink: Sink,
    channel: tl.tensor,
    live: tl.tensor,
    sums: tl.tuple,
    part: tl.tensor,
    parts: tl.tensor,
) -> None:
    if given(sink.sums):
        slot = sink.sums + 2 * (channel * parts + part)
        tl.store(slot, tl.sum(sums[0], 1, keep_dims=True), live)
        tl.store(slot + 1, tl.sum(sums[1], 1, keep_dims=True), live)
