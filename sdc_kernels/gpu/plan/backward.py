"""Plans the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...chain.analysis import pixel_count
from ...chain.ops import Conv, Gather, Op, Product, Resize, Standardise
from ...chain.shapes import taps_of
from ..records import GemmJob, Gradient, PartStep, Transposed, Value, WeightTotals
from .channels import Strand
from .gradients import GradientPlanner
from .launches import Buffer, ProgramPlan
from .tiling import IN_CELLS, PROGRAMS, SECTOR_BYTES, blocks
from .values import Setting, any_channels_last
from .windows import geometry, is_depthwise, pieces_of

_WEIGHT_PROGRAMS = PROGRAMS // 2
"""Fewer than usual, since each one writes a whole tile of the weight's gradient."""


class BackwardPlan(NamedTuple):
    program: ProgramPlan
    """Takes the operands, statistics, saved bytes and the output gradients that there are."""
    operands: list[int]
    """Whose gradient each of its results is."""
    unreached: list[int]
    """The operands whose gradient is wanted and is zero."""


class _BackwardPlanner(GradientPlanner):
    def __init__(self, setting: Setting, given: int) -> None:
        super().__init__(setting, given)
        self._handed: dict[int, Transposed] = {}
        """By depthwise conv, the share of its source's gradient that it makes for a 1x1 conv."""

    def plan(self, arriving: dict[int, bool]) -> BackwardPlan:
        needs = self.call.value_needs_grad
        for slot, (value, channels_last) in enumerate(arriving.items(), self.saved_slot + 1):
            self._channelwise(value, None, [value], Gradient(self.maps(value, channels_last, slot)))
        for value in reversed(range(self.chain.inputs, len(self.shapes))):
            if value not in self.shares or not needs[value]:
                continue
            link = self.link(value)
            if isinstance(link.op, Product):
                self._product(value, link.op, self.gradient(value))
            elif isinstance(link.op, Standardise):
                self._standardise(value, link.op, self.gradient(value))
            elif not isinstance(link.op, Conv):
                self._channelwise(value, link.op, link.sources, self.gradient(value))
            elif is_depthwise(link.op, self.shapes[link.sources[0]]):
                self._depthwise_backward(value, link.op)
            else:
                self._gemm_backward(value, link.op)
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
            for strand in self.strands([source]):
                (origin,), (channels,) = strand.values, strand.channels
                if not self.call.value_needs_grad[origin]:
                    continue
                if isinstance(op, Resize) and self.shapes[origin][2:] == (1, 1):
                    self._add_up(value, gradient, strand.positions, origin, channels)
                else:
                    self.spread(gradient, strand.positions, origin, channels, value, op)

    def _add_up(
        self,
        value: int,
        gradient: Gradient,
        positions: Sequence[int],
        source: int,
        channels: Sequence[int],
        factor: tuple[Any, Any] = (None, None),
    ) -> None:
        """``spread`` for a source of 1x1 maps, which every pixel of the value reads."""
        shape = geometry(self.shapes[value], self.shapes[value])
        tile = self.tiling.channelwise(any_channels_last(gradient.maps))
        grid = self.tiling.grid(tile, len(positions), shape.batch * tile.pixels)
        self.launch(
            "gate_backward",
            grid,
            *(gradient, self.table(positions), len(positions)),
            *(self.sink(source, channels, grid[1]), self.table(channels), *factor, shape),
            **tile.constants,
        )

    def _product(self, value: int, op: Product, gradient: Gradient) -> None:
        is_gate = self.op_name(value, op) == "gate"
        for positions, values, channels in self.strands(self.link(value).sources):
            for own, other in (0, 1), (1, 0):
                if not self.call.value_needs_grad[values[own]]:
                    continue
                share = gradient, positions, values[own], channels[own]
                factor = self.value(values[other]), self.table(channels[other])
                if is_gate and own == 1:
                    self._add_up(value, *share, factor)
                else:
                    self.spread(*share, value, op, factor)

    def _standardise(self, value: int, op: Standardise, gradient: Gradient) -> None:
        strands = self.strands(self.link(value).sources)
        wanted = [strand for strand in strands if self.call.value_needs_grad[strand.values[0]]]
        if not wanted:
            return
        result, notes = self.raw(value), self.pixel_notes(value, 3)
        moments = self.saved("notes", value, self.pixel_notes(value, 2))
        self.over_pixels("pixel_gradient_sums", value, result, gradient, result, moments, notes)
        for positions, (source,), (channels,) in wanted:
            other = Value(result), self.table(positions)
            self.spread(gradient, positions, source, channels, value, op, other, notes)

    def _weight_shares(self, value: int, parts: int) -> WeightTotals | None:
        grad = self.tensor_gradient(value, "weight")
        if grad is None:
            return None
        pitch = blocks(4 * grad.size, SECTOR_BYTES) * SECTOR_BYTES // 4
        return WeightTotals(Buffer(torch.float32, parts * pitch), parts, pitch, grad.size, grad)

    def _depthwise_backward(self, value: int, op: Conv) -> None:
        shape, multiplier = self.geometry(value), op.channels // op.groups
        strands, weight = self.strands(self.link(value).sources), self.tensor(value, "weight")
        # Only a launch over planes merges sums, so it is their pieces that count here.
        is_whole = pieces_of(shape.window).cut.leading == 0
        one_launch = multiplier == len(strands) == 1 and is_whole and self.wants(value, "weight")
        gradient = self.gradient(value, merges=one_launch)
        pieces = pieces_of(shape.window, gradient.maps.layout.channels_last)
        depth = pieces.cut.leading + 1
        other = self._handed.pop(value, None)
        product, cells, cell = self.cells(value, gradient.maps, True, other)
        if gradient.totals:
            tally = gradient.totals.tally._replace(step=PartStep(cell.lanes))
            gradient = gradient._replace(totals=gradient.totals._replace(tally=tally))
        _, parts = self.cell_grid(op.channels, product or other, cells, cell, depth)
        totals = self._weight_shares(value, parts)
        for strand in strands:
            source, channels = strand.values[0], strand.channels[0]
            wanted, sink = self.call.value_needs_grad[source], None
            # One sweep cannot hold the weight gradient of every copy or piece in registers.
            if wanted and multiplier * depth > 1:
                grid = self.cell_grid(len(channels), None, cells, cell)
                self.launch(
                    "depthwise_backward",
                    grid,
                    *(gradient, self.table(strand.positions), self.table(channels), len(channels)),
                    *(weight, self.sink(source, channels, grid[1]), None, None, None, None),
                    *(shape, pieces, cells, cell),
                    MULTIPLIER=multiplier,
                )
            elif wanted:
                sink = self.sink(source, channels, parts)
            if sink or totals:
                table, source_table, count = self.depthwise_tables(
                    strand, multiplier, gradient.maps
                )
                self.launch(
                    "depthwise_backward",
                    (self.cell_grid(count, product or other, cells, cell)[0], parts, depth),
                    *(gradient, table, source_table, count, weight, sink),
                    *(totals and self.value(source), product, other, totals),
                    *(shape, pieces, cells, cell),
                    MULTIPLIER=1,
                )
        if totals:
            self.total_later(totals)

    def _hands_over(self, value: int, strand: Strand, conv: Transposed) -> bool:
        """Leaves a projection's share of a wide gradient to the depthwise conv that adds the next.

        That is the case of an SdcBlock, which projects both the input and the result of that conv.
        """
        (source,), (channels,) = strand.values, strand.channels
        strands = self.strands(self.link(value).sources)
        hosts = [each.values[0] for each in strands if each.values[0] in self.readers[source]]
        # It loads the narrow gradient and, for the norm's sake, the narrow result.
        loads, math = 2 * conv.grouping.outputs, conv.steps.math
        if not (
            self.is_pointwise(value)
            and conv.product is None
            and len(hosts) == 1
            and self.can_host_product(hosts[0])
            and self.tiling.fits_in_cells(conv.source.width, loads, math)
            and len(channels) == self.shapes[source].channels
            and self._is_read_only_by(source, value, hosts[0])
            and [each.values for each in strands].count(strand.values) == 1
        ):
            return False
        self._handed[hosts[0]] = conv._replace(
            source=conv.source._replace(value=None),
            steps=IN_CELLS.steps(math, conv.grouping.outputs),
        )
        return True

    def _is_read_only_by(self, source: int, *users: int) -> bool:
        """Through any Gathers, too. Their shares of its gradient are then the only ones."""
        reading = {
            value
            for value, link in enumerate(self.chain.links, self.chain.inputs)
            if not isinstance(link.op, Gather)
            and any(origin == source for each in link.sources for origin, _ in self.origins[each])
        }
        return source not in self.shares and reading == set(users)

    def _gemm_backward(self, value: int, op: Conv) -> None:
        gradient, product = self.gradient(value), None
        if gradient.raw and gradient.raw.data is None:
            gradient, product = gradient._replace(raw=None), self.product(value)[0]
        maps = gradient.maps, *self.stored_sources(value)
        shape, grouping, taps = self.geometry(value), self.grouping(value, op, *maps), taps_of(op)
        strands = self.strands(self.link(value).sources)
        itemsize = self.vector_itemsize(value, op, *maps)
        widths = [self.gemm_source(strand, op, grouping, None).width for strand in strands]
        tile = self.tiling.over_channels(max(widths), grouping.outputs * taps, itemsize)
        tile = self.tiling.for_gradient(tile, itemsize)
        share_tile = self.tiling.over_pixels(grouping.outputs, max(widths) * taps, itemsize)

        def share_programs(width: int) -> int:
            down = blocks(grouping.outputs, share_tile.rows)
            return op.groups * down * blocks(width * taps, share_tile.columns)

        least = max(share_tile.depth, self.tiling.least_weight_pixels)
        runs = blocks(pixel_count(self.shapes[value]), least)
        share_parts = self.tiling.parts(runs, sum(map(share_programs, widths)), _WEIGHT_PROGRAMS)
        totals = self._weight_shares(value, share_parts)

        weight = self.tensor(value, "weight")
        steps = tile.steps(self.dot_math(value, op), grouping.outputs * taps)

        def job(strand: Strand) -> GemmJob:
            source = strand.values[0]
            read = self.gemm_source(strand, op, grouping, self.value(source) if totals else None)
            weight_programs = share_programs(read.width) * share_parts if totals else 0
            conv = Transposed(gradient, product, read, weight, shape, grouping, steps)
            if not self.call.value_needs_grad[source] or self._hands_over(value, strand, conv):
                return GemmJob(conv, weight_programs, None, 0, 0)
            across = op.groups * blocks(read.width, tile.rows)
            tiles = blocks(pixel_count(self.shapes[source]), tile.columns)
            parts = self.tiling.parts(tiles, across * len(strands))
            sink = self.sink(source, strand.channels[0], parts)
            return GemmJob(conv, weight_programs, sink, across * parts, parts)

        for together in _in_pairs(strands):
            jobs = tuple(map(job, together))
            if programs := sum(each.weight_programs + each.sink_programs for each in jobs):
                self.launch(
                    "gemm_backward",
                    (programs, 1),
                    *(jobs, totals),
                    CHANNELS=tile.rows,
                    PIXELS=tile.columns,
                    OUTPUTS=share_tile.rows,
                    INPUTS=share_tile.columns,
                    SPAN=share_tile.depth,
                )
        if totals:
            self.total_later(totals)


def _in_pairs(strands: Sequence[Strand]) -> list[list[Strand]]:
    """Two strands can share a launch, unless they add to the same gradient."""
    pairs: list[list[Strand]] = []
    for strand in strands:
        if pairs and len(pairs[-1]) == 1 and pairs[-1][0].values != strand.values:
            pairs[-1].append(strand)
        else:
            pairs.append([strand])
    return pairs


def plan_backward(setting: Setting, channels_last: Sequence[bool | None]) -> BackwardPlan:
    """``channels_last`` is the layout of each output's gradient, or None where it has none."""
    outputs = zip(setting.call.chain.outputs, channels_last, strict=True)
    arriving = {value: layout for value, layout in outputs if layout is not None}
    return _BackwardPlanner(setting, len(setting.dtypes) + 2 + len(arriving)).plan(arriving)
