"""A tile of a grouped or dense convolution, as a matrix product.

It runs over (channel, tap) pairs, so a 1x1 conv is the case of one tap, and a stem with three
input channels still fills its tile.
"""

import triton
import triton.language as tl

from ..records import GemmSource, Grouping, Product
from .indexing import Positions, Site, input_pixel, per_channel, tap_count, tile_count
from .norms import Affine, affine
from .optional import given, length
from .prologues import read


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """To the nearest, with ties away from zero, as PTX's ``cvt.rna`` does.

    Tensor cores would drop the low 13 bits instead, which shrinks every product.
    """
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    # The carry can take a NaN through the sign bit to zero.
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def as_factor(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    if MATH == "fp16":
        x = x.to(tl.float16)
    elif MATH == "bf16":
        x = x.to(tl.bfloat16)
    elif MATH == "tf32":
        x = round_to_tf32(x.to(tl.float32))
    else:
        x = x.to(tl.float32)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Both come from ``as_factor``."""
    return tl.dot(a, b, total, input_precision="tf32" if MATH == "tf32" else "ieee")


@triton.jit
def members(source: GemmSource, group: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The channels that a source gives a group, their places in the group, and which exist."""
    channel = group * source.width + index
    live = index < source.width
    if given(source.channels):
        index = tl.load(source.columns + channel, live, other=0)
        channel = tl.load(source.channels + channel, live, other=-1)
        live = channel >= 0
        if given(source.runs) and index.shape[1] == 1:
            RUN: tl.constexpr = source.runs.length
            channel = tl.max_contiguous(tl.multiple_of(channel, (RUN, 1)), (RUN, 1))
            live = tl.max_constancy(live, (RUN, 1))
    return channel, index, live


@triton.jit
def output_block(grouping: Grouping, block: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """The group of a block of output channels, the channels, and which of them exist."""
    blocks = tile_count(grouping.outputs, CHANNELS)
    group = block // blocks
    index = block % blocks * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return group, group * grouping.outputs + index, index < grouping.outputs


@triton.jit
def _step(
    product: Product,
    source: GemmSource,
    group: tl.tensor,
    output: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
) -> tl.tuple:
    """All that one step of a product needs besides the pixels."""
    TAPS: tl.constexpr = tap_count(*product.shape.window)
    down = start + tl.arange(0, product.steps.depth)[:, None]
    across = start + tl.arange(0, product.steps.depth)[None, :]
    channel, _, present = members(source, group, down // TAPS)
    gain, offset, _mean = affine(source.value.norm, channel, present)
    _channel, column, used = members(source, group, across // TAPS)
    rows = product.weight + output * (product.grouping.inputs * TAPS)
    w = tl.load(rows + (column * TAPS + across % TAPS), live & used, other=0.0)
    return as_factor(w, product.steps.math), channel, down % TAPS, present, gain, offset


@triton.jit
def _add_step(
    z: tl.tensor, product: Product, source: GemmSource, step: tl.tuple, where: Positions
) -> tl.tensor:
    w, channel, tap, present, gain, offset = step
    pixel, mask = input_pixel(product.shape, where.pixel, tap, present & where.valid)
    at = Site(channel, where.image, pixel, product.shape.area, mask)
    x = read(source.value, Affine(gain, offset, offset), at)
    return dot(w, as_factor(x, product.steps.math), z, product.steps.math)


@triton.jit
def prepare(product: Product, group: tl.tensor, output: tl.tensor, live: tl.tensor) -> tl.tuple:
    """What ``multiply`` needs for these output channels, whatever the pixels."""
    steps: tl.tuple = ()
    for i in tl.static_range(length(product.sources)):
        steps += (_step(product, product.sources[i], group, output, live, 0),)
    bias = 0.0
    if given(product.bias):
        bias = per_channel(product.bias, output, live)
    return group, output, live, steps, bias


@triton.jit
def multiply(product: Product, prepared: tl.tuple, where: Positions) -> tl.tensor:
    """The conv's raw result, which is zero at pixels that are not valid."""
    TAPS: tl.constexpr = tap_count(*product.shape.window)
    group, output, live, steps, bias = prepared
    z = tl.full((output.shape[0], where.pixel.shape[1]), 0.0, tl.float32)
    for i in tl.static_range(length(product.sources)):
        if product.steps.single:
            z = _add_step(z, product, product.sources[i], steps[i], where)
        else:
            depth = product.sources[i].width * TAPS
            for start in tl.range(0, depth, product.steps.depth, num_stages=product.steps.stages):
                step = _step(product, product.sources[i], group, output, live, start)
                z = _add_step(z, product, product.sources[i], step, where)
    if given(product.bias):
        z += tl.where(where.valid, bias, 0.0)
    return z
