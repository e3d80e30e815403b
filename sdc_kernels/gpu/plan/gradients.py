"""The backward planner's bookkeeping: what is saved, and how each gradient is put together.

Each reader of a value adds its share of that value's gradient. The last share also takes the sum
back through the activation and forms the norm's two sums, so those need no pass of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...chain.analysis import pixel_count
from ...chain.ops import Conv, Op, Pool, Role, Slot, Upsample
from ...chain.shapes import slot_shape
from ..records import Gradient, Maps, NormTotals, Sink, Value, WeightTotals
from .launches import Buffer, Draft, Fresh
from .planner import Planner, Setting, any_channels_last, geometry, memory_format, op_name
from .scratch import padded
from .tiling import blocks

_SUMMED: tuple[Role, ...] = "scale", "shift", "bias"
"""The tensors whose gradients follow from a sink's sums."""
_WORTH_RECOMPUTING = 2
"""A result this many times the size of its source is made again instead of being saved."""


@dataclass
class _Shares:
    """The sum of a value's shares so far."""

    maps: Maps
    borrowed: bool = False
    """The memory is another gradient's, or the caller's."""
    last: tuple[Draft, int] | None = None
    """The sink that wrote all of it, and its launch's number of parts."""
    zeroed: set[int] = field(default_factory=set)
    """Channels that have had no share yet."""


class GradientPlanner(Planner):
    def __init__(self, setting: Setting, given: int) -> None:
        super().__init__(setting, given)
        self.shares: dict[int, _Shares] = {}
        self.operands: list[int] = []
        """Whose gradient each fresh tensor is."""
        self._waiting: WeightTotals | None = None

    def saved(self, kind: str, value: int, dtype: torch.dtype | None = None) -> Maps:
        """Has the forward pass, which is planned later, keep a tensor."""
        setting = self.setting
        if (kind, value) not in setting.saved:
            maps = setting.saved[kind, value] = self.maps(value, slot=self.saved_slot, dtype=dtype)
            maps.data.offset = setting.saved_bytes
            setting.saved_bytes += padded(maps.data.nbytes)
        return setting.saved[kind, value]

    def _is_recomputed(self, value: int) -> bool:
        if value in self.chain.outputs and self.is_stored_finished(value):
            return True
        link, shape = self.link(value), self.shapes[value]
        grows = math.prod(shape) >= _WORTH_RECOMPUTING * math.prod(self.shapes[link.sources[0]])
        return isinstance(link.op, Conv | Upsample) and grows and shape.height * shape.width > 1

    def raw(self, value: int) -> Maps:
        if value not in self.raws:
            if self._is_recomputed(value):
                self.raws[value] = self.maps(value)
                self.compute(value, self.raws[value])
            else:
                self.raws[value] = self.saved("raw", value)
        return self.raws[value]

    def wants(self, value: int, role: Role) -> bool:
        index = self.operand_index(value, role)
        return index is not None and self.call.needs_grad[index]

    def tensor_gradient(self, value: int, role: Role) -> Buffer | None:
        index = self.operand_index(value, role)
        if index is None or not self.call.needs_grad[index]:
            return None
        shape = slot_shape(self.chain, self.shapes, Slot(value - self.chain.inputs, role))
        dtype = self.setting.dtypes[index]
        self.operands.append(index)
        return Buffer(dtype, math.prod(shape), self.add_fresh(Fresh(shape, dtype)))

    def _needs_sums(self, value: int) -> bool:
        norm = self.link(value).norm
        return bool(norm and norm.batch) or any(self.wants(value, role) for role in _SUMMED)

    def _value_to_settle(self, value: int) -> Value | None:
        if value < self.chain.inputs:
            return None
        link = self.link(value)
        needed = link.activation or (link.norm and self._needs_sums(value))
        return self.value(value) if needed else None

    def _new_maps(self, value: int) -> Maps:
        is_input = value < self.chain.inputs
        return self.maps(value, self.setting.channels_last[value] if is_input else None)

    def sink(self, value: int, channels: Sequence[int], parts: int) -> Draft:
        """Where the next launch puts its share of the gradient of these channels."""
        before = self.shares.get(value)
        prior = before.maps if before else None
        count = self.shapes[value].channels
        if len(channels) == count:
            # If this share is the last, its launch reads the value, which may need recomputing.
            self._value_to_settle(value)
            sink = Draft(Sink(self._new_maps(value), prior))
            self.shares[value] = _Shares(sink.argument.maps, last=(sink, parts))
            return sink
        if before and before.zeroed.issuperset(channels):
            prior = None
        else:
            self._copy(value)
            self.shares[value].last = None
            if before is None:
                self.shares[value].zeroed = set(range(count))
        self.shares[value].zeroed.difference_update(channels)
        return Draft(Sink(self.shares[value].maps, prior))

    def _copy(self, value: int) -> None:
        """Adds a share of zero, which moves the sum so far into memory of its own."""
        everything = range(self.shapes[value].channels)
        self.spread(None, everything, value, everything, value)

    def spread(
        self,
        gradient: Gradient | None,
        positions: Sequence[int],
        source: int,
        channels: Sequence[int],
        value: int,
        op: Op | None = None,
        gate: tuple[Any, Any] = (None, None),
    ) -> None:
        """Adds the share that a source's channels get from these positions of a channelwise op."""
        if gradient and gradient.norm is None and op_name(op) == "sum":
            whole = tuple(range(self.shapes[source].channels))
            same = tuple(positions) == tuple(channels) == whole
            if same and gradient.maps.channels == len(whole) and source not in self.shares:
                self.shares[source] = _Shares(gradient.maps, borrowed=True)
                return
        shape = geometry(self.shapes[source], self.shapes[value], op)
        read = gradient or self.shares.get(source)
        layout = any_channels_last(self._new_maps(source), *([read.maps] if read else []))
        tile = self.tiling.channelwise(layout, windowed=isinstance(op, Pool | Upsample))
        grid = self.tiling.grid(tile, len(channels), pixel_count(self.shapes[source]))
        winners = self.saved("winners", value, torch.int32) if op_name(op) == "max" else None
        self.launch(
            "channelwise_backward",
            grid,
            *(gradient, self.table(positions), len(channels)),
            *(self.sink(source, channels, grid[1]), self.table(channels), *gate, winners, shape),
            OP=op_name(op),
            **tile.constants,
        )

    def gradient(self, value: int) -> Gradient:
        """Closes a value's shares, and returns the gradient of its op's raw result."""
        link, norm = self.link(value), self.normalizer(value)
        maps, needs_sums = self.shares[value].maps, self._needs_sums(value)
        if not (link.activation or needs_sums):
            return Gradient(maps, norm)
        if self.shares[value].last is None:
            self._copy(value)
            stores = bool(link.activation)
        else:
            stores = True
        last = self.shares[value].last
        assert last is not None
        sink, parts = last
        sums = Buffer(torch.float32, 2 * maps.channels * parts) if needs_sums else None
        maps = sink.argument.maps if stores else maps
        settled = self._value_to_settle(value)
        sink.argument = Sink(maps if stores else None, sink.argument.prior, settled, sums)
        batch = link.norm and link.norm.batch
        terms = Buffer(torch.float32, 2 * maps.channels) if batch else None
        if sums:
            grads = [self.tensor_gradient(value, role) for role in _SUMMED]
            samples = float(pixel_count(self.shapes[value]))
            self.add_totals(NormTotals(sums, parts, maps.channels, samples, norm, terms, *grads))
        return Gradient(maps, norm, self.raw(value) if batch else None, terms)

    def total_later(self, weight: WeightTotals) -> None:
        """Nothing reads a weight's gradient, so its sum waits to share the next norm's launch."""
        self.add_totals()
        self._waiting = weight

    def add_totals(self, norm: NormTotals | None = None) -> None:
        weight, self._waiting = self._waiting, None
        sizes = self.tiling.totals()
        programs = blocks(norm.channels, sizes["ROWS"]) if norm else 0
        programs += blocks(weight.size, sizes["WEIGHTS"]) if weight else 0
        if programs:
            self.launch("total_gradients", (programs, 1), norm, weight, **sizes)

    def hand_over(self, value: int) -> None:
        """Makes an input's gradient one of the program's results."""
        if self.shares[value].borrowed:
            self._copy(value)
        layout = memory_format(self.setting.channels_last[value])
        fresh = Fresh(self.shapes[value], self.call.dtypes[value], layout)
        self.shares[value].maps.data.slot = self.add_fresh(fresh)
        self.operands.append(value)
