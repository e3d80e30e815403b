"""Plans the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...chain.analysis import pixel_count
from ...chain.ops import Conv, Gate, Op
from ..records import Gradient, WeightTotals
from .gradients import GradientPlanner
from .launches import Buffer, ProgramPlan
from .planner import Setting, any_channels_last, is_depthwise
from .tiling import GemmTile, blocks

_WEIGHT_PROGRAMS = 512
"""Fewer than usual, since each one writes a whole tile of the weight's gradient."""


class BackwardPlan(NamedTuple):
    program: ProgramPlan
    """Takes the operands, statistics, saved bytes and the output gradients that there are."""
    operands: list[int]
    """Whose gradient each of its results is."""
    unreached: list[int]
    """The operands whose gradient is wanted and is zero."""


class _BackwardPlanner(GradientPlanner):
    def plan(self, arriving: dict[int, bool]) -> BackwardPlan:
        needs = self.call.value_needs_grad
        for slot, (value, channels_last) in enumerate(arriving.items(), self.saved_slot + 1):
            self._channelwise(value, None, [value], Gradient(self.maps(value, channels_last, slot)))
        for value in reversed(range(self.chain.inputs, len(self.shapes))):
            if value not in self.shares or not needs[value]:
                continue
            link, gradient = self.link(value), self.gradient(value)
            if isinstance(link.op, Gate):
                self._gate(value, link.op, gradient)
            elif not isinstance(link.op, Conv):
                self._channelwise(value, link.op, link.sources, gradient)
            elif is_depthwise(link.op, self.shapes[link.sources[0]]):
                self._depthwise_backward(value, link.op, gradient)
            else:
                self._gemm_backward(value, link.op, gradient)
        self.add_totals()
        for value in range(self.chain.inputs):
            if value in self.shares:
                self.hand_over(value)
        wanted = {index for index, needed in enumerate(self.call.needs_grad) if needed}
        return BackwardPlan(self.program(), self.operands, sorted(wanted - set(self.operands)))

    def _channelwise(
        self, value: int, op: Op | None, sources: Sequence[int], gradient: Gradient
    ) -> None:
        for source in sources:
            for positions, (origin,), (channels,) in self.strands([source]):
                if self.call.value_needs_grad[origin]:
                    self.spread(gradient, positions, origin, channels, value, op)

    def _gate(self, value: int, op: Gate, gradient: Gradient) -> None:
        needs, shape = self.call.value_needs_grad, self.geometry(value)
        strands = self.strands(self.link(value).sources)
        for positions, (maps, gate), (channels, gate_channels) in strands:
            if needs[maps]:
                factor = self.value(gate), self.table(gate_channels)
                self.spread(gradient, positions, maps, channels, value, op, factor)
            if needs[gate]:
                tile = self.tiling.channelwise(any_channels_last(gradient.maps))
                grid = self.tiling.grid(tile, len(positions), shape.batch * tile.pixels)
                self.launch(
                    "gate_backward",
                    grid,
                    *(gradient, self.table(positions), len(positions)),
                    *(self.sink(gate, gate_channels, grid[1]), self.table(gate_channels)),
                    *(self.value(maps), self.table(channels), shape),
                    **tile.constants,
                )

    def _weight_shares(self, value: int, parts: int) -> WeightTotals | None:
        grad = self.tensor_gradient(value, "weight")
        if grad is None:
            return None
        return WeightTotals(Buffer(torch.float32, parts * grad.size), parts, grad.size, grad)

    def _depthwise_backward(self, value: int, op: Conv, gradient: Gradient) -> None:
        shape, multiplier = self.geometry(value), op.channels // op.groups
        tile = self.tiling.depthwise(op.kernel, op.stride, any_channels_last(gradient.maps))
        rows = blocks(shape.height, tile.rows * op.stride)
        cells = shape.batch * rows * blocks(shape.width, op.stride)
        _, parts = self.tiling.grid(tile, op.channels, cells)
        totals = self._weight_shares(value, parts)
        weight = self.tensor(value, "weight")
        for strand in self.strands(self.link(value).sources):
            source, channels = strand.values[0], strand.channels[0]
            wanted, sink = self.call.value_needs_grad[source], None
            # With a multiplier, one sweep cannot hold every copy's weight gradient in registers.
            if wanted and multiplier > 1:
                grid = self.tiling.grid(tile, len(channels), cells)
                self.launch(
                    "depthwise_backward",
                    grid,
                    *(gradient, self.table(strand.positions), self.table(channels), len(channels)),
                    *(weight, self.sink(source, channels, grid[1]), None, None, shape),
                    MULTIPLIER=multiplier,
                    **tile.constants,
                )
            elif wanted:
                sink = self.sink(source, channels, parts)
            if sink or totals:
                table, source_table, count = self.depthwise_tables(strand, multiplier)
                shares = (self.value(source), totals.shares) if totals else (None, None)
                self.launch(
                    "depthwise_backward",
                    (blocks(count, tile.channels), parts),
                    *(gradient, table, source_table, count, weight, sink, *shares, shape),
                    MULTIPLIER=1,
                    **tile.constants,
                )
        if totals:
            self.total_later(totals)

    def _gemm_backward(self, value: int, op: Conv, gradient: Gradient) -> None:
        sources, shape, taps = self.link(value).sources, self.geometry(value), op.kernel**2
        grouping = self.grouping(value, op)
        strands = self.strands(sources)
        inputs = [self.raws[s.values[0]] for s in strands if s.values[0] < self.chain.inputs]
        large = self.takes_large_tiles(value, op, gradient.maps, *inputs)

        def weight_tiling(width: int) -> tuple[GemmTile, int]:
            tile = self.tiling.over_pixels(grouping.outputs, width * taps, large)
            down = blocks(grouping.outputs, tile.rows)
            return tile, op.groups * down * blocks(width * taps, tile.columns)

        tile, across = weight_tiling(grouping.inputs)
        tiles = blocks(pixel_count(self.shapes[value]), tile.depth)
        share_parts = self.tiling.parts(tiles, across, _WEIGHT_PROGRAMS * len(strands))
        totals = self._weight_shares(value, share_parts)
        for strand in strands:
            source = strand.values[0]
            read = self.gemm_source(strand, grouping, self.value(source) if totals else None)
            share_tile, share_across = weight_tiling(read.width)
            share_programs = share_across * share_parts if totals else 0
            tile = self.tiling.over_channels(read.width, grouping.outputs * taps, large)
            across = op.groups * blocks(read.width, tile.rows)
            sink, parts = None, 0
            if self.call.value_needs_grad[source]:
                tiles = blocks(pixel_count(self.shapes[source]), tile.columns)
                parts = self.tiling.parts(tiles, across)
                sink = self.sink(source, strand.channels[0], parts)
            if sink or totals:
                self.launch(
                    "gemm_backward",
                    (share_programs + across * parts, 1),
                    *(gradient, read, shape, grouping),
                    *(self.tensor(value, "weight"), sink, parts),
                    *(totals and totals.shares, share_parts, share_programs),
                    CHANNELS=tile.rows,
                    PIXELS=tile.columns,
                    DEPTH=tile.depth,
                    OUTPUTS=share_tile.rows,
                    INPUTS=share_tile.columns,
                    SPAN=share_tile.depth,
                    MATH=self.dot_math(value, op),
                )
        if totals:
            self.total_later(totals)


def plan_backward(setting: Setting, channels_last: Sequence[bool | None]) -> BackwardPlan:
    """``channels_last`` is the layout of each output's gradient, or None where it has none."""
    outputs = zip(setting.call.chain.outputs, channels_last, strict=True)
    arriving = {value: layout for value, layout in outputs if layout is not None}
    return _BackwardPlanner(setting, len(setting.dtypes) + 2 + len(arriving)).plan(arriving)
