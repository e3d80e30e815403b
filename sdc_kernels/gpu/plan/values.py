"""What both passes' planners share: where each value and tensor is, and how a kernel reads it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...chain.analysis import pixel_count, readers, slot_size
from ...chain.call import Call
from ...chain.ops import Affine, Conv, Link, Op, Pool, Product, Resize, Role, Slot
from ...chain.shapes import both, channel_origins
from ..records import (
    Geometry,
    Grouping,
    MapLayout,
    Maps,
    NamedActivation,
    Normalizer,
    PartStep,
    Tally,
    Value,
)
from . import channels
from .channels import Strand
from .launches import Buffer, Channels, Fresh, LaunchPlan, ProgramPlan
from .scratch import place_scratch
from .tiling import Tiling, blocks, fills_rows
from .windows import OWN_PIXEL, geometry, is_depthwise

_LANES_OF_CHANNELS = 16
"""Fewer channels than this leave lanes idle in a channels-last tile."""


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


class ValuePlanner:
    """A program's tensors begin with the operands, the statistics and the saved bytes."""

    def __init__(self, setting: Setting, given: int) -> None:
        self.setting, self.call, self.chain = setting, setting.call, setting.call.chain
        self.shapes, self.tiling = self.call.shapes, setting.tiling
        self.statistics_slot = len(setting.dtypes)
        self.saved_slot = self.statistics_slot + 1
        self.origins = channel_origins(self.chain, self.shapes)
        self.launches: list[LaunchPlan] = []
        self.fresh: list[Fresh] = []
        self.tallies: dict[int, Tally] = {}
        """The values whose moments no launch has added up yet."""
        self._given = given
        self._slots = {slot: i for i, slot in enumerate(self.chain.slots, self.chain.inputs)}
        self.readers = readers([()] * self.chain.inputs + [x.sources for x in self.chain.links])
        """For each value, those that are made from it."""
        self.raws = {
            value: self.maps(value, channels_last, slot=value)
            for value, channels_last in enumerate(setting.channels_last)
        }
        self.channels_last = self._choose_layouts()
        """Of each value, unless it is made straight into an output."""

    def _choose_layouts(self) -> list[bool]:
        """Only a gemm transposes for nothing, so other ops keep their sources' layout."""
        gemms = {
            value
            for value, link in enumerate(self.chain.links, self.chain.inputs)
            if isinstance(link.op, Conv) and not is_depthwise(link.op, self.shapes[link.sources[0]])
        }
        # What is saved follows the call alone, since a hook may return inputs in other strides.
        layouts = [
            self.call.channels_last and (not gemms or shape.channels >= _LANES_OF_CHANNELS)
            for shape in self.shapes[: self.chain.inputs]
        ]
        for value, link in enumerate(self.chain.links, self.chain.inputs):
            _, count, _, width = self.shapes[value]
            if value in gemms:
                # Whole planes are best, unless their rows are too odd for vectors.
                layouts.append(width % 4 > 0 and count % 2 == 0 and count >= _LANES_OF_CHANNELS)
            else:
                sources = link.sources[:1] if isinstance(link.op, Product) else link.sources
                layouts.append(all(layouts[source] for source in sources))
        return layouts

    def program(self) -> ProgramPlan:
        launches = [launch.without_drafts() for launch in self.launches]
        scratch = Fresh((place_scratch(launches),), torch.uint8)
        return ProgramPlan(launches, [*self.fresh, scratch])

    def launch(self, kernel: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.launches.append(LaunchPlan(kernel, grid, arguments, constants))

    def add_fresh(self, fresh: Fresh) -> int:
        self.fresh.append(fresh)
        return self._given + len(self.fresh) - 1

    def link(self, value: int) -> Link:
        return self.chain.links[value - self.chain.inputs]

    def op_name(self, value: int, op: Op | None) -> str:
        """The channelwise kernels' name for the op that makes a value. None only copies."""
        match op:
            case Pool(kind="avg", count_include_pad=False) if op.ceil_mode or max(both(op.padding)):
                return "avg_inside"
            case Pool(kind="avg", ceil_mode=True):
                return "avg_padded"
            case Pool():
                return op.kind
            case Resize():
                return op.mode
            case Product() if self.shapes[self.link(value).sources[1]][2:] == (1, 1):
                return "gate"
        return type(op).__name__.lower() if op else "sum"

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
            channels_last = self.channels_last[value]
        if channels_last and shape.channels > 1:
            return Maps(buffer, Channels(shape.channels), MapLayout(True))
        return Maps(buffer, shape.channels, MapLayout(False))

    def pixel_notes(self, value: int, planes: int) -> Maps:
        """Scratch memory for a few numbers about each of a value's pixels."""
        size = planes * pixel_count(self.shapes[value])
        return Maps(Buffer(torch.float32, size), planes, MapLayout(False))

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
        scale, shift = self.tensor(value, "scale"), self.tensor(value, "shift")
        if isinstance(norm, Affine):
            numbers = float(norm.factor), float(norm.offset)
            return Normalizer(None, None, scale, shift, None, None, None, *numbers)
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
        return Normalizer(mean, variance, scale, shift, float(norm.eps), correction)

    def is_stored_finished(self, value: int) -> bool:
        """Whether its norm and activation come before the store, as nothing needs it raw."""
        if value < self.chain.inputs:
            return True
        link = self.link(value)
        if link.takes_statistics:
            return False
        return not (self.call.value_needs_grad[value] and (link.norm or link.activation))

    def finishing(self, value: int, raw: Maps) -> Value:
        link = self.link(value)
        name = NamedActivation(link.activation.name, float(link.alpha)) if link.activation else None
        return Value(raw, self.normalizer(value), name)

    def raw(self, value: int) -> Maps:
        return self.raws[value]

    def value(self, value: int, lanes: int = 0) -> Value:
        """How the next launch reads a value. Given its ``lanes``, it adds up any moments too."""
        raw = self.raw(value)
        if raw.data is not None and self.is_stored_finished(value):
            return Value(raw)
        read = self.finishing(value, raw)
        if tally := self.tallies.pop(value, None):
            norm = read.norm._replace(tally=tally)
            if lanes:
                tally = tally._replace(step=PartStep(lanes))
                return read._replace(norm=norm._replace(tally=tally))
            rows = self.tiling.totals()["ROWS"]
            self.launch("total_statistics", (blocks(raw.channels, rows), 1), norm, ROWS=rows)
        return read

    def can_merge(self, maps: Maps, channels: Sequence[int]) -> bool:
        """Whether a launch over these channels should add up their sums itself.

        It must cover them all. A channels-last tile has too many for each program to do so.
        """
        return len(set(channels)) == maps.channels and not maps.layout.channels_last

    def geometry(self, value: int) -> Geometry:
        link = self.link(value)
        return geometry(self.shapes[link.sources[0]], self.shapes[value], link.op)

    def grouping(self, value: int, op: Conv, *maps: Maps) -> Grouping:
        """For a launch that touches these tensors."""
        source = self.shapes[self.link(value).sources[0]]
        size = Channels if any_channels_last(*maps) else int
        inputs, outputs = source.channels // op.groups, op.channels // op.groups
        return Grouping(op.groups, size(inputs), size(outputs))

    def is_pointwise(self, value: int) -> bool:
        op, source = self.link(value).op, self.shapes[self.link(value).sources[0]]
        if not isinstance(op, Conv) or is_depthwise(op, source):
            return False
        return self.geometry(value).window == OWN_PIXEL

    def can_host_product(self, value: int) -> bool:
        """Whether it is a depthwise conv whose kernels can make a 1x1 conv's tiles on the way."""
        op, source = self.link(value).op, self.link(value).sources[0]
        count = self.shapes[source].channels
        return (
            isinstance(op, Conv)
            and (both(op.kernel), both(op.dilation)) == ((3, 3), (1, 1))
            and both(op.stride)[0] == both(op.stride)[1]
            and op.groups == op.channels == count
            and fills_rows(self.geometry(value))
            and not self.channels_last[source]
        )

    def is_unstored(self, value: int) -> bool:
        """Whether it is a 1x1 expansion that its one reader, a depthwise conv, makes for itself."""
        if value < self.chain.inputs or value in self.chain.outputs:
            return False
        op, users = self.link(value).op, self.readers.get(value, [])
        if not (isinstance(op, Conv) and self.is_pointwise(value) and len(users) == 1):
            return False
        _, inputs, outputs = self.grouping(value, op)
        fits = self.tiling.fits_in_cells(outputs, inputs, self.dot_math(value, op))
        return fits and outputs >= 2 * inputs and self.can_host_product(users[0])

    def unstored(self, value: int) -> Maps:
        return self.maps(value)._replace(data=None)

    def dot_math(self, value: int, op: Conv) -> str:
        # Not the value's own, which a scale may have promoted.
        dtype = self.call.autocast or self.call.dtypes[self.link(value).sources[0]]
        if dtype == torch.float16:
            return "fp16"
        if dtype == torch.bfloat16:
            # The interpreter multiplies bfloat16 matrices as if they held integers.
            return "ieee" if self.setting.interpreted else "bf16"
        tf32 = self.setting.tf32.linear if op.linear else self.setting.tf32.conv
        return "tf32" if tf32 else "ieee"
