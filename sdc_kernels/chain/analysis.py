"""What every planner works out about a chain: who reads what, sizes and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from .call import Call
from .ops import Conv, Gather, Op, Slot
from .shapes import Shape, slot_shape, taps_of

Item = TypeVar("Item", bound=Hashable)


def readers(steps: Iterable[Iterable[Item]]) -> dict[Item, list[int]]:
    """Given what each step uses, the numbers of the steps that use each item, in rising order."""
    found: dict[Item, list[int]] = {}
    for number, items in enumerate(steps):
        for item in dict.fromkeys(items):
            found.setdefault(item, []).append(number)
    return found


class Lifetime(NamedTuple):
    """The first and the last step that use an item."""

    first: int
    last: int

    def overlaps(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(steps: Iterable[Iterable[Item]]) -> dict[Item, Lifetime]:
    return {item: Lifetime(numbers[0], numbers[-1]) for item, numbers in readers(steps).items()}


def pixel_count(shape: Shape) -> int:
    """Over the whole batch, which is also the number of elements in one channel."""
    return shape.batch * shape.height * shape.width


def slot_size(call: Call, slot: Slot) -> int:
    """The number of elements in one of the call's tensors."""
    return math.prod(slot_shape(call.chain, call.shapes, slot))


def macs_per_element(op: Op, source: Shape) -> int:
    """Multiply-adds for each output element. An op with no weight counts one for each tap."""
    if isinstance(op, Conv):
        return source.channels // op.groups * taps_of(op)
    return 0 if isinstance(op, Gather) else taps_of(op)


def link_macs(call: Call) -> list[int]:
    """The multiply-adds of each link's op, in a forward pass over the whole batch."""
    shapes = call.shapes
    return [
        math.prod(shapes[value]) * macs_per_element(link.op, shapes[link.sources[0]])
        for value, link in enumerate(call.chain.links, call.chain.inputs)
    ]


def trains_fixed_statistics(call: Call) -> bool:
    """Whether a norm's given mean or variance needs a gradient, which no kernel works out."""
    wanted = zip(call.chain.slots, call.needs_grad[call.chain.inputs :], strict=True)
    return any(needed and slot.role in ("mean", "variance") for slot, needed in wanted)
