"""BatchNorm's arithmetic on each channel, which a kernel does once, ahead of its loop over tiles.

A launch leaves partial sums. The next one that needs them may add them up itself: every program
does so for its own channels, in the same order, and those of the first part store the totals.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Gradient, Normalizer, NormTotals
from .indexing import per_channel, put
from .optional import given


class Affine(NamedTuple):
    """A norm is ``raw * gain + offset``."""

    gain: tl.tensor
    offset: tl.tensor
    mean: tl.tensor


class GradientAffine(NamedTuple):
    """A norm's backward is ``g * gain``, plus ``raw * slope + offset`` with batch statistics."""

    gain: tl.tensor
    slope: tl.tensor
    offset: tl.tensor


@triton.jit
def merge_moments(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Stores and returns the mean and the unbiased variance."""
    moments, parts, channels, _ = norm.tally
    STEP: tl.constexpr = norm.tally.step.parts
    plane = channels * parts
    pivot = per_channel(moments + plane, channel * parts, live)
    count = tl.full((channel.shape[0], STEP), 0.0, tl.float32)
    total = count
    squares = count
    for start in range(0, parts, STEP):
        part = start + tl.arange(0, STEP)[None, :]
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
    mean, variance = pivot + centre, tl.where(spread < 0, 0.0, spread) / (samples - 1)
    stores = live & (tl.program_id(1) == 0)
    put(norm.mean, channel, stores, mean)
    put(norm.variance, channel, stores, variance)
    return mean, variance


@triton.jit
def _standardising(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    """What a norm takes away, and then multiplies by, ahead of its scale and shift."""
    if given(norm.factor):
        mean, inverse = tl.full(channel.shape, 0.0, tl.float32), norm.factor
    else:
        if given(norm.tally):
            mean, variance = merge_moments(norm, channel, live)
        else:
            mean = per_channel(norm.mean, channel, live)
            variance = per_channel(norm.variance, channel, live)
        inverse = tl.rsqrt(tl.fma(variance, norm.correction, norm.eps))
    return mean, tl.where(live, inverse, 0.0)


@triton.jit
def affine(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> Affine:
    if not given(norm):
        gain = tl.full((1, 1), 1.0, tl.float32)
        mean = tl.full((1, 1), 0.0, tl.float32)
        offset = mean
    else:
        mean, gain = _standardising(norm, channel, live)
        if given(norm.scale):
            gain *= per_channel(norm.scale, channel, live)
        offset = mean + norm.offset if given(norm.offset) else -mean * gain
        if given(norm.shift):
            offset += per_channel(norm.shift, channel, live)
    return Affine(gain, offset, mean)


@triton.jit
def merge_sums(
    job: NormTotals, norm: Normalizer, terms: tl.tensor, channel: tl.tensor, live: tl.tensor
) -> GradientAffine:
    """Stores the gradients that follow from a sink's sums, and ``terms`` if it is given.

    Each is stored before anything is worked out from it, or Triton 3.6 can fail to compile this.
    """
    sums, parts, channels, _ = job.tally
    STEP: tl.constexpr = job.tally.step.parts
    plain = tl.full((channel.shape[0], STEP), 0.0, tl.float32)
    weighted = plain
    for start in range(0, parts, STEP):
        part = start + tl.arange(0, STEP)[None, :]
        slot, mask = channel * parts + part, live & (part < parts)
        plain += per_channel(sums, slot, mask)
        weighted += per_channel(sums + channels * parts, slot, mask)
    stores = live & (tl.program_id(1) == 0)
    grad_shift = tl.sum(plain, 1, keep_dims=True)
    put(job.grad_shift, channel, stores, grad_shift)
    gain, _offset, mean = affine(norm, channel, live)
    grad_bias = gain * grad_shift
    slope, offset = 0.0, 0.0
    if given(norm):
        inverse = _standardising(norm, channel, live)[1]
        grad_scale = tl.sum(weighted, 1, keep_dims=True) * inverse
        put(job.grad_scale, channel, stores, grad_scale)
        if given(terms):
            slope = -gain * inverse * grad_scale / job.samples
            put(terms, channel, stores, slope)
            offset = -grad_bias / job.samples - slope * mean
            put(terms + channels, channel, stores, offset)
            # Batch statistics take any bias out again.
            grad_bias = tl.full(channel.shape, 0.0, tl.float32)
    put(job.grad_bias, channel, stores, grad_bias)
    return GradientAffine(gain, slope, offset)


@triton.jit
def gradient_affine(gradient: Gradient, channel: tl.tensor, live: tl.tensor) -> GradientAffine:
    if given(gradient.totals):
        factors = merge_sums(gradient.totals, gradient.norm, gradient.terms, channel, live)
    else:
        slope, offset = 0.0, 0.0
        if given(gradient.terms):
            slope = per_channel(gradient.terms, channel, live)
            offset = per_channel(gradient.terms + gradient.maps.channels, channel, live)
        factors = GradientAffine(affine(gradient.norm, channel, live).gain, slope, offset)
    return factors
