"""Launching a link's op, which the forward pass does for all and the backward pass for some."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...chain.analysis import pixel_count
from ...chain.ops import Conv, Mean, Op, Pool, Resize, Standardise
from ...chain.shapes import taps_of
from ..records import (
    Cell,
    GemmSource,
    Grouping,
    Maps,
    Product,
    Result,
    Runs,
    Selection,
    Sweep,
    Tally,
    Transposed,
    Value,
)
from . import channels
from .channels import Strand
from .launches import Area, Buffer, Channels
from .tiling import IN_CELLS, PROGRAMS, GemmTile, blocks, sweep
from .values import ValuePlanner, any_channels_last
from .windows import geometry, is_depthwise, pieces_of, rulers


class Planner(ValuePlanner):
    def vector_itemsize(self, value: int, op: Conv, *maps: Maps) -> int | None:
        """None where tiles must be small: scalar loads and full fp32 take many registers."""
        area, (_, inputs, outputs) = self.geometry(value).area, self.grouping(value, op)
        if not isinstance(area, Area) or self.dot_math(value, op) == "ieee":
            return None
        along_channels = inputs % 8 == outputs % 8 == 0
        if not all(along_channels if m.layout.channels_last else area.divisor > 1 for m in maps):
            return None
        return max(m.data.dtype.itemsize for m in maps if m.data)

    def stored_sources(self, value: int) -> list[Maps]:
        """Stand-ins with the layouts of what a link reads. Nothing is saved or recomputed."""
        values = [strand.values[0] for strand in self.strands(self.link(value).sources)]
        return [self.raws.get(each) or self.maps(each) for each in values]

    def gemm_source(
        self, strand: Strand, op: Conv, grouping: Grouping, value: Value | None
    ) -> GemmSource:
        if strand.channels[0] == tuple(range(grouping.groups * grouping.inputs)):
            return GemmSource(value, grouping.inputs, None, None)
        width, *tables = channels.by_group(strand, grouping.groups, grouping.inputs)
        runs = None
        if isinstance(grouping.inputs, Channels) and taps_of(op) == 1:
            runs = Runs(channels.run_length(tables[0], Channels(width).divisor))
        on_device = (channels.on_device(tuple(table), self.call.device) for table in tables)
        return GemmSource(value, width, next(on_device), next(on_device), runs)

    def depthwise_tables(self, strand: Strand, multiplier: int, maps: Maps) -> tuple[Any, Any, int]:
        """For each output channel of a strand, itself and its source channel; and their count."""
        outputs = [p * multiplier + copy for p in strand.positions for copy in range(multiplier)]
        sources = [channel for channel in strand.channels[0] for _ in range(multiplier)]
        return self.table(outputs), self.table(sources), type(maps.channels)(len(outputs))

    def product(self, value: int, *others: Maps) -> tuple[Product, GemmTile]:
        """A conv, and the tile of a launch that also touches these other tensors."""
        op = self.link(value).op
        assert isinstance(op, Conv)
        maps = *others, *self.stored_sources(value)
        grouping = self.grouping(value, op, *maps)
        sources = tuple(
            self.gemm_source(strand, op, grouping, self.value(strand.values[0]))
            for strand in self.strands(self.link(value).sources)
        )
        itemsize = self.vector_itemsize(value, op, *maps)
        depth = max(source.width for source in sources) * taps_of(op)
        tile = self.tiling.over_channels(grouping.outputs, depth, itemsize)
        tensors = self.tensor(value, "weight"), self.tensor(value, "bias")
        steps = tile.steps(self.dot_math(value, op), depth)
        return Product(sources, *tensors, self.geometry(value), grouping, steps), tile

    def cells(
        self, value: int, maps: Maps, backward: bool, other: Transposed | None = None
    ) -> tuple[Product | None, Sweep, Cell]:
        """How a depthwise conv goes through its maps, and the product that it makes, if any."""
        shape, source = self.geometry(value), self.link(value).sources[0]
        itemsize, product = self.call.dtypes[source].itemsize, None
        if self.is_unstored(source):
            product, _ = self.product(source)
            depth = max(each.width for each in product.sources)
            product = product._replace(steps=IN_CELLS.steps(product.steps.math, depth))
        if product or other:
            cell = self.tiling.with_product(shape, itemsize, backward)
        else:
            cell = self.tiling.depthwise(shape, maps, itemsize, backward)
        return product, sweep(cell, shape, backward), cell

    def cell_grid(
        self,
        count: int,
        inner: Product | Transposed | None,
        covering: Sweep,
        cell: Cell,
        pieces: int = 1,
    ) -> tuple[int, int]:
        """A block of channels stays within one group of the product that it makes."""
        groups = inner.grouping.groups if inner else 1
        width = inner.source.width if isinstance(inner, Transposed) else count // groups
        across = groups * blocks(width, cell.channels)
        return across, self.tiling.parts(blocks(covering.cells, covering.step), across * pieces)

    def compute(
        self, value: int, raw: Maps, tally: bool = False, notes: Maps | None = None
    ) -> None:
        """Launches a link's op. With ``tally``, it also takes the moments."""
        link = self.link(value)
        moments = Buffer(torch.float32, 0) if tally else None
        stored = self.finishing(value, raw) if self.is_stored_finished(value) else Value(raw)
        result = Result(stored, moments)
        if not isinstance(link.op, Conv):
            parts = self.channelwise(link.op, link.sources, value, result, notes)
        elif is_depthwise(link.op, self.shapes[link.sources[0]]):
            parts = self._depthwise(value, link.op, result)
        else:
            parts = self._gemm(value, result)
        if moments:
            moments.size = 3 * raw.channels * parts
            self.tallies[value] = Tally(moments, parts, raw.channels, self.tiling.part_step)

    def _read(self, strand: Strand, lanes: int) -> tuple[Value, ...]:
        """Each value is looked up once, so that none is read from statistics still being stored."""
        read: dict[int, Value] = {}
        for value, own in zip(strand.values, strand.channels, strict=True):
            if value not in read:
                merges = self.can_merge(self.raw(value), own)
                read[value] = self.value(value, lanes if merges else 0)
        return tuple(read[value] for value in strand.values)

    def channelwise(
        self,
        op: Op | None,
        sources: Sequence[int],
        value: int,
        result: Result,
        notes: Maps | None = None,
    ) -> int:
        shape = geometry(self.shapes[sources[0]], self.shapes[value], op)
        strands = self.strands(sources)
        layout = any_channels_last(result.value.raw, *map(self.raw, strands[0].values))
        windowed = isinstance(op, Pool) or (isinstance(op, Resize) and op.mode == "bilinear")
        tile = self.tiling.channelwise(layout, windowed)
        if isinstance(op, Standardise):
            notes = notes or self.pixel_notes(value, 2)
            self._pixel_moments(value, op, strands, notes)
        positions = shape.batch * (tile.pixels if isinstance(op, Mean) else shape.out_area)
        _, parts = self.tiling.grid(tile, result.value.raw.channels, positions)
        for strand in strands:
            values = self._read(strand, 0 if layout else self.tiling.part_step.parts)
            tables = tuple(map(self.table, strand.channels))
            count = (Channels if layout else int)(len(strand.positions))
            grid = blocks(count, tile.channels), parts
            common = self.table(strand.positions), count, result
            if isinstance(op, Mean):
                self.launch(
                    "mean_forward", grid, *values, *tables, *common, shape, **tile.constants
                )
            else:
                arguments = values, tables, *common, notes, rulers(op, shape), shape
                name = self.op_name(value, op)
                self.launch("channelwise_forward", grid, *arguments, OP=name, **tile.constants)
        return parts

    def over_pixels(self, kernel: str, value: int, maps: Maps, *arguments: Any) -> None:
        """Launches a kernel that gives each program all the channels of some pixels."""
        tile = self.tiling.channelwise(maps.layout.channels_last)
        grid = blocks(pixel_count(self.shapes[value]), tile.pixels), 1
        self.launch(kernel, grid, *arguments, self.geometry(value), **tile.constants)

    def _pixel_moments(
        self, value: int, op: Standardise, strands: Sequence[Strand], notes: Maps
    ) -> None:
        selections = []
        for _, (source,), (own,) in strands:
            read = self.value(source)
            selections.append(Selection(read, self.table(own), type(read.raw.channels)(len(own))))
        arguments = tuple(selections), self.shapes[value].channels, float(op.eps), notes
        self.over_pixels("pixel_moments", value, selections[0].value.raw, *arguments)

    def _depthwise(self, value: int, op: Conv, result: Result) -> int:
        shape, strands = self.geometry(value), self.strands(self.link(value).sources)
        maps, multiplier = self.raw(strands[0].values[0]), op.channels // op.groups
        product, cells, cell = self.cells(value, maps, backward=False)
        _, parts = self.cell_grid(op.channels, product, cells, cell)
        for strand in strands:
            table, source_table, count = self.depthwise_tables(strand, multiplier, maps)
            self.launch(
                "depthwise_forward",
                (self.cell_grid(count, product, cells, cell)[0], parts),
                *(*self._read(strand, cell.lanes), product, source_table, table, count),
                *(self.tensor(value, "weight"), self.tensor(value, "bias"), result),
                *(shape, pieces_of(shape.window, maps.layout.channels_last), cells, cell),
            )
        return parts

    def _gemm(self, value: int, result: Result) -> int:
        product, tile = self.product(value, result.value.raw)
        programs = PROGRAMS
        if result.value.raw.data is None:
            tile, programs = self.tiling.for_moments(tile), PROGRAMS // 2
        across = product.grouping.groups * blocks(product.grouping.outputs, tile.rows)
        tiles = blocks(pixel_count(self.shapes[value]), tile.columns)
        parts = self.tiling.parts(tiles, across, programs)
        self.launch(
            "gemm_forward",
            (across, parts),
            product,
            result,
            CHANNELS=tile.rows,
            PIXELS=tile.columns,
        )
        return parts
