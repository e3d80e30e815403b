"""A tile of the gradient that a convolution gives to its source, as a matrix product."""

import triton
import triton.language as tl

from ..records import Transposed
from .indexing import Positions, Site, load, output_pixel, tap_count, tile_count
from .norms import GradientAffine, gradient_affine
from .optional import given
from .products import as_factor, dot, members, multiply, prepare
from .prologues import through_norm


@triton.jit
def prepare_outputs(
    conv: Transposed, group: tl.tensor, output: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """What ``output_gradient`` needs for these channels, whatever the pixels."""
    gain, slope, offset = gradient_affine(conv.gradient, output, live)
    prepared = 0
    if given(conv.product):
        prepared = prepare(conv.product, group, output, live)
    return output, live, gain, slope, offset, prepared


@triton.jit
def output_gradient(conv: Transposed, outputs: tl.tuple, where: Positions) -> tl.tensor:
    """The gradient of the conv's raw result."""
    output, live, gain, slope, offset, prepared = outputs
    at = Site(output, where.image, where.pixel, conv.shape.out_area, live & where.valid)
    g = load(conv.gradient.maps, at)
    if given(conv.product):
        raw = multiply(conv.product, prepared, where)
    else:
        raw = load(conv.gradient.raw, at)
    return through_norm(conv.gradient, GradientAffine(gain, slope, offset), g, raw, at.mask)


@triton.jit
def _step(
    conv: Transposed, group: tl.tensor, column: tl.tensor, live: tl.tensor, start: tl.tensor
) -> tl.tuple:
    TAPS: tl.constexpr = tap_count(*conv.shape.window)
    _, group_in, group_out = conv.grouping
    down = start + tl.arange(0, conv.steps.depth)[:, None]
    across = start + tl.arange(0, conv.steps.depth)[None, :]
    columns = conv.weight + (group * group_out * group_in + column) * TAPS
    offset = across // TAPS * (group_in * TAPS) + across % TAPS
    w = tl.load(columns + offset, live & (across < group_out * TAPS), other=0.0)
    output = group * group_out + down // TAPS
    outputs = prepare_outputs(conv, group, output, down < group_out * TAPS)
    return as_factor(w, conv.steps.math), down % TAPS, outputs


@triton.jit
def _add_step(g: tl.tensor, conv: Transposed, step: tl.tuple, where: Positions) -> tl.tensor:
    w, tap, outputs = step
    reader, mask = output_pixel(conv.shape, where.pixel, tap, where.valid)
    dz = output_gradient(conv, outputs, Positions(where.image, reader, mask))
    return dot(w, as_factor(dz, conv.steps.math), g, conv.steps.math)


@triton.jit
def prepare_inputs(conv: Transposed, block: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """A block of the source's channels, which of them exist, and what ``input_gradient`` needs."""
    blocks = tile_count(conv.source.width, CHANNELS)
    group = block // blocks
    index = block % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    channel, column, live = members(conv.source, group, index)
    return channel, live, (group, column, live, _step(conv, group, column, live, 0))


@triton.jit
def input_gradient(conv: Transposed, prepared: tl.tuple, where: Positions) -> tl.tensor:
    group, column, live, first = prepared
    g = tl.full((live.shape[0], where.pixel.shape[1]), 0.0, tl.float32)
    if conv.steps.single:
        g = _add_step(g, conv, first, where)
    else:
        depth = conv.grouping.outputs * tap_count(*conv.shape.window)
        for start in tl.range(0, depth, conv.steps.depth, num_stages=conv.steps.stages):
            g = _add_step(g, conv, _step(conv, group, column, live, start), where)
    return g
