"""Kernels that only add up what each part of another launch left, always in the same order."""

import triton
import triton.language as tl

from ..records import Normalizer, NormTotals, WeightTotals
from .indexing import channel_block, per_channel, put, tile_count
from .norms import merge_moments, merge_sums
from .optional import given, length


@triton.jit
def total_statistics(norm: Normalizer, ROWS: tl.constexpr) -> None:
    channel, live = channel_block(norm.tally.channels, ROWS)
    merge_moments(norm, channel, live)


@triton.jit
def _total_weight(
    job: WeightTotals, block: tl.tensor, WEIGHTS: tl.constexpr, SHARES: tl.constexpr
) -> None:
    index = block * WEIGHTS + tl.arange(0, WEIGHTS)[None, :]
    total = tl.full((SHARES, WEIGHTS), 0.0, tl.float32)
    for start in range(0, job.parts, SHARES):
        part = start + tl.arange(0, SHARES)[:, None]
        mask = (part < job.parts) & (index < job.size)
        total += per_channel(job.shares, part * job.pitch + index, mask)
    put(job.grad_weight, index, index < job.size, tl.sum(total, 0, keep_dims=True))


@triton.jit
def total_gradients(
    job: NormTotals,
    norm: Normalizer,
    terms: tl.tensor,
    weights: tl.tuple,
    ROWS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """Unrelated small jobs in one launch: a norm's, then some weights'. Either may be None."""
    block = tl.program_id(0)
    if given(job):
        block -= tile_count(job.tally.channels, ROWS)
        if block < 0:
            channel, live = channel_block(job.tally.channels, ROWS)
            merge_sums(job, norm, terms, channel, live)
    if given(weights):
        for i in tl.static_range(length(weights)):
            count = tile_count(weights[i].size, WEIGHTS)
            if (block >= 0) & (block < count):
                _total_weight(weights[i], block, WEIGHTS, SHARES)
            block -= count
