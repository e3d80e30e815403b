"""What every planner works out about a chain: who reads what, windows, sizes and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from .call import Call
from .ops import Conv, Gather, Op, Pool, Slot, Upsample
from .shapes import Shape, padding_of, slot_shape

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


class Window(NamedTuple):
    """The input pixels that an output pixel reads. By default, only its own."""

    kernel: int = 1
    stride: int = 1
    pad_top: int = 0
    pad_left: int = 0


def window_of(op: Op, source: Shape) -> Window:
    """An upsampling's window is that of the pool that would undo it."""
    if isinstance(op, Conv | Pool):
        top, left = padding_of(op, source.height)[0], padding_of(op, source.width)[0]
        return Window(op.kernel, op.stride, top, left)
    return Window(op.factor, op.factor) if isinstance(op, Upsample) else Window()


def pixel_count(shape: Shape) -> int:
    """Over the whole batch, which is also the number of elements in one channel."""
    return shape.batch * shape.height * shape.width


def slot_size(call: Call, slot: Slot) -> int:
    """The number of elements in one of the call's tensors."""
    return math.prod(slot_shape(call.chain, call.shapes, slot))


def macs_per_element(op: Op, source: Shape) -> int:
    """Multiply-adds for each output element. An op with no weight counts one for each tap."""
    if isinstance(op, Conv):
        return source.channels // op.groups * op.kernel**2
    if isinstance(op, Pool):
        return op.kernel**2
    return 0 if isinstance(op, Gather) else 1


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
