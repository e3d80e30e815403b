"""What both passes' planners share: where each value and tensor is, and launching a link's op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...chain.analysis import Window, pixel_count, slot_size, window_of
from ...chain.call import Call
from ...chain.ops import Conv, Gate, Gather, Link, Mean, Op, Pool, Role, Slot, Upsample
from ...chain.shapes import Shape, channel_origins
from ..records import (
    GemmSource,
    Geometry,
    Grouping,
    MapLayout,
    Maps,
    NamedActivation,
    Normalizer,
    Result,
    Value,
)
from . import channels
from .channels import Strand
from .launches import Area, Buffer, Fresh, LaunchPlan, ProgramPlan
from .scratch import place_scratch
from .tiling import LARGEST_DEPTHWISE_KERNEL, LARGEST_DEPTHWISE_STRIDE, Tiling, blocks


def is_depthwise(op: Op, source: Shape) -> bool:
    """Whether the depthwise kernels take it. They unroll the window, so it must be small."""
    return (
        isinstance(op, Conv)
        and op.groups == source.channels
        and op.kernel <= LARGEST_DEPTHWISE_KERNEL
        and op.stride <= LARGEST_DEPTHWISE_STRIDE
    )


def op_name(op: Op | None) -> str:
    """The channelwise kernels' name for an op."""
    if isinstance(op, Pool):
        return op.kind
    return type(op).__name__.lower() if isinstance(op, Gate | Mean | Upsample) else "sum"


def geometry(source: Shape, result: Shape, op: Op | None = None) -> Geometry:
    window = window_of(op, source) if op else Window()
    # Only a tile that reads its own pixels can load vectors.
    area = Area if window == Window() else int
    return Geometry(
        source.batch,
        source.height,
        source.width,
        area(source.height * source.width),
        result.height,
        result.width,
        area(result.height * result.width),
        window,
    )


def any_channels_last(*maps: Maps) -> bool:
    return any(each.layout.channels_last for each in maps)


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


class Tf32(NamedTuple):
    """Which float32 gemms may round their operands to TF32."""

    conv: bool
    linear: bool


@dataclass
class Setting:
    """What a call's plans depend on beyond the call itself, and what they agree on."""

    call: Call
    dtypes: tuple[torch.dtype, ...]
    """Of the operands."""
    channels_last: tuple[bool, ...]
    """Of the inputs."""
    tf32: Tf32
    interpreted: bool
    tiling: Tiling
    saved: dict[tuple[str, int], Maps] = field(default_factory=dict)
    """What the backward pass reads from the forward pass, by kind and value."""
    saved_bytes: int = 0


class Planner:
    """A program's tensors begin with the operands, the statistics and the saved bytes."""

    def __init__(self, setting: Setting, given: int) -> None:
        self.setting, self.call, self.chain = setting, setting.call, setting.call.chain
        self.shapes, self.tiling = self.call.shapes, setting.tiling
        self.statistics_slot = len(setting.dtypes)
        self.saved_slot = self.statistics_slot + 1
        self.origins = channel_origins(self.chain, self.shapes)
        self.launches: list[LaunchPlan] = []
        self.fresh: list[Fresh] = []
        self._given = given
        self._slots = {slot: i for i, slot in enumerate(self.chain.slots, self.chain.inputs)}
        self.raws = {
            value: self.maps(value, channels_last, slot=value)
            for value, channels_last in enumerate(setting.channels_last)
        }
        # Whole planes suit channel tables and odd group widths. A chain with neither keeps the
        # caller's layout, and so transposes nothing.
        self.inner_channels_last = self.call.channels_last and not any(
            isinstance(link.op, Conv | Gather)
            and not is_depthwise(link.op, self.shapes[link.sources[0]])
            for link in self.chain.links
        )

    def program(self) -> ProgramPlan:
        launches = [launch.without_drafts() for launch in self.launches]
        scratch = Fresh((place_scratch(launches),), torch.uint8)
        return ProgramPlan(launches, [*self.fresh, scratch])

    def launch(self, kernel: str, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
        self.launches.append(LaunchPlan(kernel, grid, arguments, constants))

    def add_fresh(self, fresh: Fresh) -> int:
        self.fresh.append(fresh)
        return self._given + len(self.fresh) - 1

    def link(self, value: int) -> Link:
        return self.chain.links[value - self.chain.inputs]

    def table(self, entries: Sequence[int]) -> Tensor | None:
        return channels.table(entries, self.call.device)

    def strands(self, sources: Sequence[int]) -> list[Strand]:
        return channels.strands([self.origins[source] for source in sources])

    def maps(
        self,
        value: int,
        channels_last: bool | None = None,
        slot: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> Maps:
        """A tensor of a value's shape: by default scratch memory, in the value's dtype."""
        shape = self.shapes[value]
        buffer = Buffer(dtype or self.call.dtypes[value], math.prod(shape), slot)
        if channels_last is None:
            channels_last = self.inner_channels_last
        return Maps(buffer, shape.channels, MapLayout(channels_last and shape.channels > 1))

    def operand_index(self, value: int, role: Role) -> int | None:
        return self._slots.get(Slot(value - self.chain.inputs, role))

    def tensor(self, value: int, role: Role) -> Buffer | None:
        """Parameters may be slices of a flat buffer, so their alignment is not assumed."""
        index = self.operand_index(value, role)
        if index is None:
            return None
        size = slot_size(self.call, Slot(value - self.chain.inputs, role))
        return Buffer(self.setting.dtypes[index], size, index, aligned=False)

    def normalizer(self, value: int) -> Normalizer | None:
        norm = self.link(value).norm
        if norm is None:
            return None
        mean, variance = self.tensor(value, "mean"), self.tensor(value, "variance")
        correction = 1.0
        if norm.batch:
            widths = [shape.channels for shape in self.call.normed_shapes]
            place = self.chain.batch_normed.index(value - self.chain.inputs)
            start = sum(widths[:place])
            mean, variance = (
                Buffer(torch.float32, widths[place], self.statistics_slot, 4 * first, False)
                for first in (start, start + sum(widths))
            )
            correction = 1 - 1 / pixel_count(self.shapes[value])
        scale, shift = self.tensor(value, "scale"), self.tensor(value, "shift")
        return Normalizer(mean, variance, scale, shift, float(norm.eps), correction)

    def is_stored_finished(self, value: int) -> bool:
        """Whether its norm and activation come before the store, as nothing needs it raw."""
        if value < self.chain.inputs:
            return True
        link = self.link(value)
        if link.norm and link.norm.batch:
            return False
        return not (self.call.value_needs_grad[value] and (link.norm or link.activation))

    def _finishing(self, value: int, raw: Maps) -> Value:
        activation = self.link(value).activation
        name = NamedActivation(activation.name) if activation else None
        return Value(raw, self.normalizer(value), name)

    def raw(self, value: int) -> Maps:
        return self.raws[value]

    def value(self, value: int) -> Value:
        """How a kernel reads a value."""
        raw = self.raw(value)
        return Value(raw) if self.is_stored_finished(value) else self._finishing(value, raw)

    def dot_math(self, value: int, op: Conv) -> str:
        dtype = self.call.dtypes[value]
        if dtype == torch.float16:
            return "fp16"
        if dtype == torch.bfloat16:
            # The interpreter multiplies bfloat16 matrices as if they held integers.
            return "ieee" if self.setting.interpreted else "bf16"
        tf32 = self.setting.tf32.linear if op.linear else self.setting.tf32.conv
        return "tf32" if tf32 else "ieee"

    def takes_large_tiles(self, value: int, op: Conv, *maps: Maps) -> bool:
        """Scalar loads need registers for every address, and so does a gemm in full fp32."""
        area = self.geometry(value).area
        vectors = isinstance(area, Area) and area.divisor > 1 and not any_channels_last(*maps)
        return vectors and self.dot_math(value, op) != "ieee"

    def geometry(self, value: int) -> Geometry:
        link = self.link(value)
        return geometry(self.shapes[link.sources[0]], self.shapes[value], link.op)

    def grouping(self, value: int, op: Conv) -> Grouping:
        source = self.shapes[self.link(value).sources[0]]
        return Grouping(op.groups, source.channels // op.groups, op.channels // op.groups)

    def gemm_source(self, strand: Strand, grouping: Grouping, value: Value | None) -> GemmSource:
        if strand.channels[0] == tuple(range(grouping.groups * grouping.inputs)):
            return GemmSource(value, grouping.inputs, None, None)
        width, *tables = channels.by_group(strand, grouping.groups, grouping.inputs)
        on_device = (channels.on_device(tuple(table), self.call.device) for table in tables)
        return GemmSource(value, width, *on_device)

    def depthwise_tables(self, strand: Strand, multiplier: int) -> tuple[Any, Any, int]:
        """For each output channel of a strand, itself and its source channel; and their count."""
        outputs = [p * multiplier + copy for p in strand.positions for copy in range(multiplier)]
        sources = [channel for channel in strand.channels[0] for _ in range(multiplier)]
        return self.table(outputs), self.table(sources), len(outputs)

    def compute(
        self, value: int, raw: Maps, tally: bool = False, winners: Maps | None = None
    ) -> tuple[Buffer | None, int]:
        """Launches a link's op. With ``tally``, returns its moments and their number of parts."""
        link = self.link(value)
        moments = Buffer(torch.float32, 0) if tally else None
        stored = self._finishing(value, raw) if self.is_stored_finished(value) else Value(raw)
        result = Result(stored, moments)
        if not isinstance(link.op, Conv):
            parts = self.channelwise(link.op, link.sources, value, result, winners)
        elif is_depthwise(link.op, self.shapes[link.sources[0]]):
            parts = self._depthwise(value, link.op, result)
        else:
            parts = self._gemm(value, link.op, result)
        if moments:
            moments.size = 3 * raw.channels * parts
        return moments, parts

    def channelwise(
        self,
        op: Op | None,
        sources: Sequence[int],
        value: int,
        result: Result,
        winners: Maps | None = None,
    ) -> int:
        shape = geometry(self.shapes[sources[0]], self.shapes[value], op)
        strands = self.strands(sources)
        layout = any_channels_last(result.value.raw, *map(self.raw, strands[0].values))
        tile = self.tiling.channelwise(layout, windowed=isinstance(op, Pool))
        positions = shape.batch * (tile.pixels if isinstance(op, Mean) else shape.out_area)
        _, parts = self.tiling.grid(tile, result.value.raw.channels, positions)
        for strand in strands:
            values = tuple(map(self.value, strand.values))
            tables = tuple(map(self.table, strand.channels))
            count = len(strand.positions)
            grid = blocks(count, tile.channels), parts
            common = self.table(strand.positions), count, result
            if isinstance(op, Mean):
                self.launch(
                    "mean_forward", grid, *values, *tables, *common, shape, **tile.constants
                )
            else:
                arguments = values, tables, *common, winners, shape
                constants = {"SOURCES": len(sources), "OP": op_name(op), **tile.constants}
                self.launch("channelwise_forward", grid, *arguments, **constants)
        return parts

    def _depthwise(self, value: int, op: Conv, result: Result) -> int:
        shape, strands = self.geometry(value), self.strands(self.link(value).sources)
        layout = any_channels_last(self.raw(strands[0].values[0]))
        tile = self.tiling.depthwise(op.kernel, op.stride, layout)
        cells = shape.batch * blocks(shape.out_height, tile.rows) * shape.out_width
        _, parts = self.tiling.grid(tile, op.channels, cells)
        for strand in strands:
            table, source_table, count = self.depthwise_tables(strand, op.channels // op.groups)
            self.launch(
                "depthwise_forward",
                (blocks(count, tile.channels), parts),
                *(self.value(strand.values[0]), source_table, table, count),
                *(self.tensor(value, "weight"), self.tensor(value, "bias"), result, shape),
                **tile.constants,
            )
        return parts

    def _gemm(self, value: int, op: Conv, result: Result) -> int:
        shape, grouping = self.geometry(value), self.grouping(value, op)
        sources = tuple(
            self.gemm_source(strand, grouping, self.value(strand.values[0]))
            for strand in self.strands(self.link(value).sources)
        )
        large = self.takes_large_tiles(value, op, result.value.raw, *(s.value.raw for s in sources))
        depth = max(source.width for source in sources) * op.kernel**2
        tile = self.tiling.over_channels(grouping.outputs, depth, large)
        across = op.groups * blocks(grouping.outputs, tile.rows)
        parts = self.tiling.parts(blocks(pixel_count(self.shapes[value]), tile.columns), across)
        self.launch(
            "gemm_forward",
            (across, parts),
            *(sources, self.tensor(value, "weight"), self.tensor(value, "bias"), result),
            *(shape, grouping),
            SOURCES=len(sources),
            CHANNELS=tile.rows,
            PIXELS=tile.columns,
            DEPTH=tile.depth,
            MATH=self.dot_math(value, op),
        )
        return parts
