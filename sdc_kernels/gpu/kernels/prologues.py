"""How every kernel loads: norms and activations are applied to a tile on its way in.

Forward, a kernel calls ``read``, and backward ``read_gradient``. Their per-channel factors come
from ``affine`` and ``gradient_affine``, once, outside the loop over tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Gradient, Normalizer, Value
from .activations import activate
from .indexing import Site, load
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
def per_channel(pointer: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointer + channel, live, other=0.0).to(tl.float32)


@triton.jit
def inverse_deviation(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    variance = per_channel(norm.variance, channel, live) * norm.correction
    return tl.where(live, tl.rsqrt(variance + norm.eps), 0.0)


@triton.jit
def affine(norm: Normalizer, channel: tl.tensor, live: tl.tensor) -> Affine:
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
    return Affine(gain, offset, mean)


@triton.jit
def finish(value: Value, factors: Affine, x: tl.tensor) -> tl.tensor:
    """Applies a value's norm and activation to a raw tile."""
    if given(value.norm):
        x = x * factors.gain + factors.offset
    if given(value.activation):
        x = activate(x, value.activation.name).y
    return x


@triton.jit
def read(value: Value, factors: Affine, at: Site) -> tl.tensor:
    """Masked elements are zero after the activation, which is what padding needs."""
    x = load(value.raw, at)
    if given(value.norm) or given(value.activation):
        x = tl.where(at.mask, finish(value, factors, x), 0.0)
    return x


@triton.jit
def gradient_affine(gradient: Gradient, channel: tl.tensor, live: tl.tensor) -> GradientAffine:
    gain = affine(gradient.norm, channel, live).gain
    slope, offset = 0.0, 0.0
    if given(gradient.terms):
        slope = per_channel(gradient.terms, channel, live)
        offset = per_channel(gradient.terms + gradient.maps.channels, channel, live)
    return GradientAffine(gain, slope, offset)


@triton.jit
def read_gradient(gradient: Gradient, factors: GradientAffine, at: Site) -> tl.tensor:
    g = load(gradient.maps, at)
    if given(gradient.terms):
        g = g * factors.gain + (load(gradient.raw, at) * factors.slope + factors.offset)
        g = tl.where(at.mask, g, 0.0)
    elif given(gradient.norm):
        g *= factors.gain
    return g
