"""How every kernel stores: a tile is added to its norm's sums on the way out.

Forward, a kernel calls ``write`` for each tile and then ``save_moments``. Backward, it calls
``settle`` for each tile and then ``save_sums``.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Result, Sink
from .activations import activate
from .indexing import Site, load, store
from .optional import given
from .prologues import Affine, affine, finish


class Moments(NamedTuple):
    """Of the elements that a program has written, taken about the pivot."""

    pivot: tl.tensor
    seen: tl.tensor
    total: tl.tensor
    squares: tl.tensor


class GradientSums(NamedTuple):
    """Of g and of ``g * (raw - mean)``, over the elements that a program has settled."""

    plain: tl.tensor
    weighted: tl.tensor


@triton.jit
def _accumulate(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Adds a tile to totals that are kept for each lane or, to spare registers, each channel."""
    if total.shape[1] == 1:
        x = tl.sum(x, 1, keep_dims=True)
    return total + x


@triton.jit
def no_moments(CHANNELS: tl.constexpr, PIXELS: tl.constexpr, LANES: tl.constexpr) -> Moments:
    zeros = tl.full((CHANNELS, LANES), 0.0, tl.float32)
    seen = tl.full((1, PIXELS), 0.0, tl.float32)
    return Moments(tl.full((CHANNELS, 1), 0.0, tl.float32), seen, zeros, zeros)


@triton.jit
def write(
    result: Result,
    factors: Affine,
    at: Site,
    valid: tl.tensor,
    z: tl.tensor,
    moments: Moments,
    first: tl.tensor,
) -> Moments:
    """Stores a tile and adds it to the moments.

    ``valid`` is the row of pixels that exist, and ``first`` marks the program's first tile.
    """
    z = finish(result.value, factors, z).to(result.value.raw.data.dtype.element_ty)
    store(result.value.raw, at, z)
    if given(result.moments):
        pivot, seen, total, squares = moments
        z = tl.where(at.mask, z.to(tl.float32), 0.0)
        ones = valid.to(tl.float32)
        # Sums are taken about the first tile's mean, so that a large mean does not cancel.
        if first:
            pivot = tl.sum(z, 1, keep_dims=True) / tl.sum(ones)
        z = tl.where(at.mask, z - pivot, 0.0)
        moments = Moments(pivot, seen + ones, _accumulate(total, z), _accumulate(squares, z * z))
    return moments


@triton.jit
def save_moments(result: Result, channel: tl.tensor, live: tl.tensor, moments: Moments) -> None:
    if given(result.moments):
        count = tl.sum(moments.seen)
        total = tl.sum(moments.total, 1, keep_dims=True)
        squares = tl.sum(moments.squares, 1, keep_dims=True)
        drift = total / count
        plane = result.value.raw.channels * tl.num_programs(1)
        slot = result.moments + channel * tl.num_programs(1) + tl.program_id(1)
        tl.store(slot, count, live)
        tl.store(slot + plane, moments.pivot + drift, live)
        tl.store(slot + 2 * plane, squares - total * drift, live)


@triton.jit
def sink_affine(sink: Sink, channel: tl.tensor, live: tl.tensor) -> Affine:
    if not given(sink.value):
        factors = affine(None, channel, live)
    else:
        factors = affine(sink.value.norm, channel, live)
    return factors


@triton.jit
def no_sums(CHANNELS: tl.constexpr, LANES: tl.constexpr) -> GradientSums:
    zeros = tl.full((CHANNELS, LANES), 0.0, tl.float32)
    return GradientSums(zeros, zeros)


@triton.jit
def settle(sink: Sink, factors: Affine, at: Site, g: tl.tensor, sums: GradientSums) -> tl.tuple:
    """Returns what to store in the sink, and the new sums.

    The caller stores it, since loads cannot be moved ahead of a store.
    """
    if given(sink.prior):
        g += load(sink.prior, at)
    if given(sink.value):
        z = load(sink.value.raw, at)
        if given(sink.value.activation):
            g *= activate(z * factors.gain + factors.offset, sink.value.activation.name).slope
    if given(sink.sums):
        g = tl.where(at.mask, g, 0.0)
        weighted = sums.weighted
        if given(sink.value):
            weighted = _accumulate(weighted, g * (z - factors.mean))
        sums = GradientSums(_accumulate(sums.plain, g), weighted)
    return g, sums


@triton.jit
def save_sums(
    sink: Sink,
    channel: tl.tensor,
    live: tl.tensor,
    sums: GradientSums,
    part: tl.tensor,
    parts: tl.tensor,
) -> None:
    if given(sink.sums):
        slot = sink.sums + 2 * (channel * parts + part)
        tl.store(slot, tl.sum(sums.plain, 1, keep_dims=True), live)
        tl.store(slot + 1, tl.sum(sums.weighted, 1, keep_dims=True), live)
