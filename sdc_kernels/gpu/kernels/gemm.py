"""Grouped and dense convolution, as one gemm for each group."""

import triton
import triton.language as tl

from ..records import GemmJob, Product, Result, Transposed, WeightTotals
from .epilogues import no_moments, no_sums, save_moments, save_sums, settle, sink_affine, write
from .indexing import Site, input_pixel, locate, tap_count, tile_count
from .norms import affine
from .optional import given, length
from .products import as_factor, dot, members, multiply, output_block, prepare
from .prologues import read
from .transposed import input_gradient, output_gradient, prepare_inputs, prepare_outputs


@triton.jit
def gemm_forward(
    product: Product, result: Result, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
) -> None:
    """With a result that has no memory, it only takes the moments."""
    batch, area = product.shape.batch, product.shape.out_area
    group, channel, live = output_block(product.grouping, tl.program_id(0), CHANNELS)
    prepared = prepare(product, group, channel, live)
    factors = affine(result.value.norm, channel, live)
    moments = no_moments(CHANNELS, PIXELS, PIXELS if CHANNELS * PIXELS <= 2048 else 1)
    tiles = tile_count(batch * area, PIXELS)
    STAGES: tl.constexpr = product.steps.stages if product.steps.single else 1
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        where = locate(tile, batch, area, PIXELS)
        z = multiply(product, prepared, where)
        at = Site(channel, where.image, where.pixel, area, live & where.valid)
        moments = write(result, factors, at, where.valid, z, moments, tile == tl.program_id(1))
    save_moments(result, channel, live, moments)


@triton.jit
def _source_gradient(
    program: tl.tensor, job: GemmJob, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
) -> None:
    batch, area = job.conv.shape.batch, job.conv.shape.area
    blocks = job.sink_programs // job.sink_parts
    part = program // blocks
    channel, live, prepared = prepare_inputs(job.conv, program % blocks, CHANNELS)
    factors = sink_affine(job.sink, channel, live)
    sums = no_sums(CHANNELS, PIXELS if CHANNELS * PIXELS <= 2048 else 1)
    STAGES: tl.constexpr = job.conv.steps.stages if job.conv.steps.single else 1
    for tile in tl.range(part, tile_count(batch * area, PIXELS), job.sink_parts, num_stages=STAGES):
        where = locate(tile, batch, area, PIXELS)
        at = Site(channel, where.image, where.pixel, area, live & where.valid)
        sums = settle(job.sink, factors, at, input_gradient(job.conv, prepared, where), sums)
    save_sums(job.sink, channel, live, sums, part, job.sink_parts)


@triton.jit
def _weight_gradient(
    program: tl.tensor,
    conv: Transposed,
    totals: WeightTotals,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = tap_count(*conv.shape.window)
    MATH: tl.constexpr = conv.steps.math
    in_blocks = tile_count(conv.source.width * TAPS, INPUTS)
    out_blocks = conv.grouping.groups * tile_count(conv.grouping.outputs, OUTPUTS)
    group, output, live = output_block(conv.grouping, program // in_blocks % out_blocks, OUTPUTS)
    part = program // in_blocks // out_blocks
    down = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[:, None]
    channel, _, present = members(conv.source, group, down // TAPS)
    outputs = prepare_outputs(conv, group, output, live)
    factors = affine(conv.source.value.norm, channel, present)
    total = tl.full((OUTPUTS, INPUTS), 0.0, tl.float32)
    tiles = tile_count(conv.shape.batch * conv.shape.out_area, PIXELS)
    for tile in tl.range(part, tiles, totals.parts, num_stages=conv.steps.stages):
        where = locate(tile, conv.shape.batch, conv.shape.out_area, PIXELS)
        pixel, mask = input_pixel(conv.shape, where.pixel, down % TAPS, present & where.valid)
        at = Site(channel, where.image, pixel, conv.shape.area, mask)
        x = as_factor(read(conv.source.value, factors, at), MATH)
        dz = as_factor(output_gradient(conv, outputs, where), MATH)
        total = dot(dz, tl.trans(x), total, MATH)
    across = program % in_blocks * INPUTS + tl.arange(0, INPUTS)[None, :]
    _channel, column, used = members(conv.source, group, across // TAPS)
    rows = totals.shares + part * totals.pitch + output * (conv.grouping.inputs * TAPS)
    tl.store(rows + (column * TAPS + across % TAPS), total, live & used)


@triton.jit
def gemm_backward(
    jobs: tl.tuple,
    totals: WeightTotals,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """For each source, some programs make the weight's gradient and the next ones the source's."""
    program = tl.program_id(0)
    for i in tl.static_range(length(jobs)):
        if given(totals):
            if (program >= 0) & (program < jobs[i].weight_programs):
                _weight_gradient(program, jobs[i].conv, totals, OUTPUTS, INPUTS, SPAN)
            program -= jobs[i].weight_programs
        if given(jobs[i].sink):
            if (program >= 0) & (program < jobs[i].sink_programs):
                _source_gradient(program, jobs[i], CHANNELS, PIXELS)
            program -= jobs[i].sink_programs
