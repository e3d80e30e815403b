"""Kernels that add up what each part of another launch left, always in the same order."""

import triton
import triton.language as tl

from ..records import NormTotals, WeightTotals
from .indexing import channel_block, tile_count
from .optional import given
from .prologues import affine, inverse_deviation, per_channel


@triton.jit
def total_statistics(
    moments: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Merges the parts' moments into a mean and an unbiased variance."""
    channel, live = channel_block(channels, ROWS)
    plane = channels * parts
    pivot = per_channel(moments + plane, channel * parts, live)
    count = tl.full((ROWS, PARTS), 0.0, tl.float32)
    total = count
    squares = count
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[None, :]
        slot = channel * parts + part
        mask = live & (part < parts)
        seen = per_channel(moments, slot, mask)
        drift = per_channel(moments + plane, slot, mask) - pivot
        count += seen
        total += seen * drift
        squares += per_channel(moments + 2 * plane, slot, mask) + seen * drift * drift
    samples = tl.where(live, tl.sum(count, 1, keep_dims=True), 2.0)
    centre = tl.sum(total, 1, keep_dims=True) / samples
    spread = tl.sum(squares, 1, keep_dims=True) - samples * centre * centre
    tl.store(mean + channel, pivot + centre, live)
    tl.store(variance + channel, tl.where(spread < 0, 0.0, spread) / (samples - 1), live)


@triton.jit
def _put(pointer: tl.tensor, index: tl.tensor, live: tl.tensor, x: tl.tensor) -> None:
    if given(pointer):
        tl.store(pointer + index, x.to(pointer.dtype.element_ty), live)


@triton.jit
def _total_norm(job: NormTotals, ROWS: tl.constexpr, PARTS: tl.constexpr) -> None:
    channel, live = channel_block(job.channels, ROWS)
    plain = tl.full((ROWS, PARTS), 0.0, tl.float32)
    weighted = plain
    for start in range(0, job.parts, PARTS):
        part = start + tl.arange(0, PARTS)[None, :]
        slot = 2 * (channel * job.parts + part)
        plain += per_channel(job.sums, slot, live & (part < job.parts))
        weighted += per_channel(job.sums + 1, slot, live & (part < job.parts))
    grad_shift = tl.sum(plain, 1, keep_dims=True)
    _put(job.grad_shift, channel, live, grad_shift)
    gain, _, mean = affine(job.norm, channel, live)
    grad_bias = gain * grad_shift
    if given(job.norm):
        inverse = inverse_deviation(job.norm, channel, live)
        grad_scale = tl.sum(weighted, 1, keep_dims=True) * inverse
        _put(job.grad_scale, channel, live, grad_scale)
        if given(job.terms):
            slope = -gain * inverse * grad_scale / job.samples
            _put(job.terms, channel, live, slope)
            _put(job.terms + job.channels, channel, live, -grad_bias / job.samples - slope * mean)
            # Batch statistics take any bias out again.
            grad_bias = tl.full((ROWS, 1), 0.0, tl.float32)
    _put(job.grad_bias, channel, live, grad_bias)


@triton.jit
def _total_weight(
    job: WeightTotals, block: tl.tensor, WEIGHTS: tl.constexpr, SHARES: tl.constexpr
) -> None:
    index = block * WEIGHTS + tl.arange(0, WEIGHTS)[None, :]
    total = tl.full((SHARES, WEIGHTS), 0.0, tl.float32)
    for start in range(0, job.parts, SHARES):
        part = start + tl.arange(0, SHARES)[:, None]
        mask = (part < job.parts) & (index < job.size)
        total += per_channel(job.shares, part * job.size + index, mask)
    _put(job.grad_weight, index, index < job.size, tl.sum(total, 0, keep_dims=True))


@triton.jit
def total_gradients(
    norm: NormTotals,
    weight: WeightTotals,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """Two unrelated small jobs in one launch, the norm's programs first. Either may be None."""
    block = tl.program_id(0)
    if given(norm):
        block -= tile_count(norm.channels, ROWS)
        if block < 0:
            _total_norm(norm, ROWS, PARTS)
    if given(weight):  # noqa: SIM102 (this test is made at compile time, the next is not)
        if block >= 0:
            _total_weight(weight, block, WEIGHTS, SHARES)
