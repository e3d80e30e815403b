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
from ...chain.ops import Conv, Op, Pool, Resize, Role, Slot
from ...chain.shapes import slot_shape
from ..records import Gradient, Maps, NormTotals, Sink, Tally, Value, WeightTotals
from .launches import Buffer, Channels, Draft, Fresh
from .planner import Planner
from .scratch import padded
from .tiling import blocks
from .values import Setting, any_channels_last, memory_format
from .windows import geometry, rulers

_SUMMED: tuple[Role, ...] = "scale", "shift", "bias"
"""The tensors whose gradients follow from a sink's sums."""
_WORTH_RECOMPUTING = 2
"""A result this many times the size of its source is made again instead of being saved."""
_SMALL = 8
"""Unless it is this many times smaller than the largest, and so not worth a launch."""
_MOST_WAITING = 3
"""Weights whose sums share a launch. Each number of them is a compilation."""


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
    lent_by: tuple[Draft, int] | None = None
    """The sink that wrote the borrowed memory."""


class GradientPlanner(Planner):
    def __init__(self, setting: Setting, given: int) -> None:
        super().__init__(setting, given)
        self.shares: dict[int, _Shares] = {}
        self.operands: list[int] = []
        """Whose gradient each fresh tensor is."""
        self._largest = max(math.prod(self.shapes[own[0][0]]) for own in self.origins)
        self._waiting: list[WeightTotals] = []

    def saved(self, kind: str, value: int, maps: Maps) -> Maps:
        """Has the forward pass, which is planned later, keep a tensor like this scratch one."""
        setting = self.setting
        if (kind, value) not in setting.saved:
            setting.saved[kind, value] = maps
            maps.data.slot, maps.data.offset = self.saved_slot, setting.saved_bytes
            setting.saved_bytes += padded(maps.data.nbytes)
        return setting.saved[kind, value]

    def _is_recomputed(self, value: int) -> bool:
        if value in self.chain.outputs and self.is_stored_finished(value):
            return True
        link, shape = self.link(value), self.shapes[value]
        source = math.prod(self.shapes[link.sources[0]])
        grows = math.prod(shape) >= max(_WORTH_RECOMPUTING * source, self._largest / _SMALL)
        return isinstance(link.op, Conv | Resize) and grows and shape.height * shape.width > 1

    def raw(self, value: int) -> Maps:
        if value not in self.raws:
            if self.is_unstored(value):
                self.raws[value] = self.unstored(value)
            elif self._is_recomputed(value):
                self.raws[value] = self.maps(value)
                self.compute(value, self.raws[value])
            else:
                self.raws[value] = self.saved("raw", value, self.maps(value))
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
        batch = self.link(value).takes_statistics
        return batch or any(self.wants(value, role) for role in _SUMMED)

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
            sink = Draft(Sink(self._new_maps(value), count, prior))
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
        return Draft(Sink(self.shares[value].maps, count, prior))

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
        other: tuple[Any, Any] = (None, None),
        notes: Maps | None = None,
    ) -> None:
        """Adds the share that a source's channels get from these positions of a channelwise op."""
        name = self.op_name(value, op)
        if gradient and gradient.norm is None and name == "sum":
            whole = tuple(range(self.shapes[source].channels))
            same = tuple(positions) == tuple(channels) == whole
            if same and gradient.maps.channels == len(whole) and source not in self.shares:
                lender = self.shares.get(value)
                writer = lender.last if lender and lender.maps is gradient.maps else None
                self.shares[source] = _Shares(gradient.maps, borrowed=True, lent_by=writer)
                return
        shape = geometry(self.shapes[source], self.shapes[value], op)
        read = gradient or self.shares.get(source)
        layout = any_channels_last(self._new_maps(source), *([read.maps] if read else []))
        tile = self.tiling.channelwise(layout, windowed=isinstance(op, Pool | Resize))
        grid = self.tiling.grid(tile, len(channels), pixel_count(self.shapes[source]))
        if name == "max":
            notes = self.saved("notes", value, self.maps(value, dtype=torch.int32))
        self.launch(
            "channelwise_backward",
            grid,
            *(gradient, self.table(positions), (Channels if layout else int)(len(channels))),
            *(self.sink(source, channels, grid[1]), self.table(channels), *other),
            *(notes, rulers(op, shape), shape),
            OP=name,
            **tile.constants,
        )

    def _lender_can_settle(self, value: int) -> bool:
        """Whether the launch that wrote a Sum's gradient can form this term's sums as well."""
        writer = self.shares[value].lent_by
        if writer is None or self.link(value).activation or self._is_recomputed(value):
            return False
        return writer[0].argument.value is None and writer[0].argument.sums is None

    def gradient(self, value: int, merges: bool = False) -> Gradient:
        """Closes a value's shares, and returns the gradient of its op's raw result.

        ``merges`` lets the one launch that reads the gradient add up the sums.
        """
        link, norm = self.link(value), self.normalizer(value)
        maps, needs_sums = self.shares[value].maps, self._needs_sums(value)
        if not (link.activation or needs_sums):
            return Gradient(maps, norm)
        last, stores = self.shares[value].last, True
        if last is None and self._lender_can_settle(value):
            last = self.shares[value].lent_by
        elif last is None:
            self._copy(value)
            last, stores = self.shares[value].last, bool(link.activation)
        assert last is not None
        sink, parts = last
        sums = Buffer(torch.float32, 2 * maps.channels * parts) if needs_sums else None
        maps = sink.argument.maps if stores else maps
        settled = self._value_to_settle(value)
        sink.argument = sink.argument._replace(
            maps=maps if stores else None, value=settled, sums=sums
        )
        batch = link.takes_statistics
        terms = Buffer(torch.float32, 2 * maps.channels) if batch else None
        gradient = Gradient(maps, norm, self.raw(value) if batch else None, terms)
        if sums:
            tally = Tally(sums, parts, maps.channels, self.tiling.part_step)
            grads = [self.tensor_gradient(value, role) for role in _SUMMED]
            totals = NormTotals(tally, float(pixel_count(self.shapes[value])), *grads)
            if merges and self.can_merge(maps, range(maps.channels)):
                return gradient._replace(totals=totals)
            self.add_totals(totals, gradient)
        return gradient

    def total_later(self, weight: WeightTotals) -> None:
        """Nothing reads a weight's gradient, so its sum waits to share the next norm's launch."""
        if len(self._waiting) == _MOST_WAITING:
            self.add_totals()
        self._waiting.append(weight)

    def add_totals(self, job: NormTotals | None = None, gradient: Gradient | None = None) -> None:
        weights, self._waiting = tuple(self._waiting), []
        sizes = self.tiling.totals()
        programs = blocks(job.tally.channels, sizes["ROWS"]) if job else 0
        programs += sum(blocks(weight.size, sizes["WEIGHTS"]) for weight in weights)
        norm, terms = (gradient.norm, gradient.terms) if gradient else (None, None)
        if programs:
            self.launch(
                "total_gradients", (programs, 1), job, norm, terms, weights or None, **sizes
            )

    def hand_over(self, value: int) -> None:
        """Makes an input's gradient one of the program's results."""
        if self.shares[value].borrowed:
            self._copy(value)
        layout = memory_format(self.setting.channels_last[value])
        fresh = Fresh(self.shapes[value], self.call.dtypes[value], layout)
        self.shares[value].maps.data.slot = self.add_fresh(fresh)
        self.operands.append(value)
