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
from .norms import Affine, affine
from .optional import given
from .prologues import finish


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
def as_stored(result: Result, factors: Affine, z: tl.tensor) -> tl.tensor:
    z = finish(result.value, factors, z, True)
    if given(result.value.raw.data):
        z = z.to(result.value.raw.data.dtype.element_ty)
    return z


@triton.jit
def tally(moments: Moments, tiles: tl.tuple, valid: tl.tensor, first: tl.tensor) -> Moments:
    """Adds tiles that have the same ``valid`` pixels. ``first`` marks a program's first."""
    pivot, seen, total, squares = moments
    ones = valid.to(tl.float32)
    z = tiles[0].to(tl.float32)
    # Sums are taken about the first tile's mean, so that a large mean does not cancel.
    if first:
        pivot = tl.sum(tl.where(valid, z, 0.0), 1, keep_dims=True) / tl.sum(ones)
    z -= pivot
    if len(tiles) == 1:
        added = tl.where(valid, z, 0.0)
        squared = added * added
    else:
        added, squared = z, z * z
        for i in tl.static_range(1, len(tiles)):
            z = tiles[i].to(tl.float32) - pivot
            added += z
            squared = tl.fma(z, z, squared)
        added, squared = tl.where(valid, added, 0.0), tl.where(valid, squared, 0.0)
    seen += ones * len(tiles)
    return Moments(pivot, seen, _accumulate(total, added), _accumulate(squares, squared))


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
    """Stores a tile and adds it to the moments."""
    z = as_stored(result, factors, z)
    store(result.value.raw, at, z)
    if given(result.moments):
        moments = tally(moments, (z,), valid, first)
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
def settle_loaded(
    sink: Sink, factors: Affine, mask: tl.tensor, g: tl.tensor, raw: tl.tensor, sums: GradientSums
) -> tl.tuple:
    """``settle``, given the sum of the shares and the raw value."""
    if given(sink.value):  # noqa: SIM102 (Triton evaluates both sides of an ``and``)
        if given(sink.value.activation):
            z = raw * factors.gain + tl.where(mask, factors.offset, 0.0)
            g *= activate(z, sink.value.activation).slope
    if given(sink.sums):
        g = tl.where(mask, g, 0.0)
        weighted = sums.weighted
        if given(sink.value):
            weighted = _accumulate(weighted, g * (raw - factors.mean))
        sums = GradientSums(_accumulate(sums.plain, g), weighted)
    return g, sums


@triton.jit
def settle(sink: Sink, factors: Affine, at: Site, g: tl.tensor, sums: GradientSums) -> GradientSums:
    """Stores a tile in the sink and adds it to the sums."""
    if given(sink.prior):
        g += load(sink.prior, at)
    raw = 0.0
    if given(sink.value):
        raw = load(sink.value.raw, at)
    g, sums = settle_loaded(sink, factors, at.mask, g, raw, sums)
    store(sink.maps, at, g)
    return sums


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
        slot = sink.sums + channel * parts + part
        tl.store(slot, tl.sum(sums.plain, 1, keep_dims=True), live)
        tl.store(slot + sink.channels * parts, tl.sum(sums.weighted, 1, keep_dims=True), live)
