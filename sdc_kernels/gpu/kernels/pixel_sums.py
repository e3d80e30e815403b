"""The sums over each pixel's channels that standardising needs, forward and backward.

They go in ``notes``, a few float32 planes for each image, which the channelwise kernels apply.
"""

import triton
import triton.language as tl

from ..records import Geometry, Gradient, Maps
from .indexing import Positions, Site, load, locate, lookup, store
from .norms import affine, gradient_affine
from .optional import length
from .prologues import read, read_gradient


@triton.jit
def note(notes: Maps, PLANE: tl.constexpr, where: Positions, shape: Geometry) -> tl.tensor:
    return load(notes, Site(PLANE, where.image, where.pixel, shape.area, where.valid))


@triton.jit
def _save_notes(notes: Maps, planes: tl.tuple, where: Positions, shape: Geometry) -> None:
    for i in tl.static_range(len(planes)):
        store(notes, Site(i, where.image, where.pixel, shape.area, where.valid), planes[i])


@triton.jit
def _total(
    strands: tl.tuple,
    where: Positions,
    shape: Geometry,
    mean: tl.tensor,
    SQUARED: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    total = tl.full((CHANNELS, where.pixel.shape[1]), 0.0, tl.float32)
    for i in tl.static_range(length(strands)):
        for start in range(0, strands[i].channels, CHANNELS):
            index = start + tl.arange(0, CHANNELS)[:, None]
            live = index < strands[i].channels
            channel = lookup(strands[i].table, index, live)
            at = Site(channel, where.image, where.pixel, shape.area, live & where.valid)
            x = read(strands[i].value, affine(strands[i].value.norm, channel, live), at)
            total += tl.where(live, (x - mean) * (x - mean), 0.0) if SQUARED else x
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def pixel_moments(
    strands: tl.tuple,
    channels: tl.tensor,
    eps: tl.tensor,
    notes: Maps,
    shape: Geometry,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Notes the inverse deviation and the mean. With two passes, a large mean cancels nothing."""
    where = locate(tl.program_id(0), shape.batch, shape.area, PIXELS)
    mean = _total(strands, where, shape, 0.0, False, CHANNELS) / channels
    variance = _total(strands, where, shape, mean, True, CHANNELS) / channels
    _save_notes(notes, (tl.rsqrt(variance + eps), mean), where, shape)


@triton.jit
def pixel_gradient_sums(
    gradient: Gradient,
    result: Maps,
    moments: Maps,
    notes: Maps,
    shape: Geometry,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Notes the inverse deviation again, and the means of g and of ``g * result``."""
    where = locate(tl.program_id(0), shape.batch, shape.area, PIXELS)
    plain = tl.full((CHANNELS, PIXELS), 0.0, tl.float32)
    weighted = plain
    for start in range(0, result.channels, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)[:, None]
        live = channel < result.channels
        at = Site(channel, where.image, where.pixel, shape.area, live & where.valid)
        g = read_gradient(gradient, gradient_affine(gradient, channel, live), at)
        plain += g
        weighted += g * load(result, at)
    centre = tl.sum(plain, 0, keep_dims=True) / result.channels
    slope = tl.sum(weighted, 0, keep_dims=True) / result.channels
    _save_notes(notes, (note(moments, 0, where, shape), centre, slope), where, shape)
