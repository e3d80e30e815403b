"""The shapes of a chain's values and tensors, and the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .ops import Chain, Conv, Gate, Gather, Mean, Op, Pool, Slot, Sum, Upsample


class Shape(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int


def padding_of(op: Conv | Pool, size: int) -> tuple[int, int]:
    """The padding before and after an axis of this size."""
    if op.padding != "same":
        return op.padding, op.padding
    total = max((size - 1) // op.stride * op.stride + op.kernel - size, 0)
    return total // 2, total - total // 2


def _slide(op: Conv | Pool, source: Shape, channels: int) -> Shape:
    if op.kernel < 1 or op.stride < 1:
        raise ValueError(f"kernel and stride must be positive, not {op.kernel} and {op.stride}")
    if op.padding != "same" and op.padding < 0:
        raise ValueError(f"padding must not be negative, but is {op.padding}")
    height, width = (
        (size + sum(padding_of(op, size)) - op.kernel) // op.stride + 1 for size in source[2:]
    )
    if height < 1 or width < 1:
        raise ValueError(f"kernel {op.kernel} is larger than the padded input {tuple(source)}")
    return Shape(source.batch, channels, height, width)


def check_groups(groups: int, in_channels: int, out_channels: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups must divide the {in_channels} input and {out_channels} output channels, "
            f"but is {groups}"
        )


def check_order(order: Sequence[int], channels: int) -> None:
    seen: set[int] = set()
    for index in order:
        if not 0 <= index < channels:
            raise ValueError(f"order holds {index}, which is not among {channels} channels")
        if index in seen:
            raise ValueError(f"order holds {index} twice")
        seen.add(index)


def output_shape(op: Op, sources: Sequence[Shape]) -> Shape:
    first = sources[0]
    match op:
        case Conv():
            check_groups(op.groups, first.channels, op.channels)
            return _slide(op, first, op.channels)
        case Pool():
            if op.padding > op.kernel // 2:
                raise ValueError(f"padding {op.padding} is over half of the pool's kernel")
            return _slide(op, first, first.channels)
        case Mean():
            return first._replace(height=1, width=1)
        case Upsample(factor):
            return first._replace(height=first.height * factor, width=first.width * factor)
        case Sum():
            if all(source == first for source in sources):
                return first
        case Gate():
            if sources[1] == first._replace(height=1, width=1):
                return first
        case Gather(order):
            if all(source._replace(channels=first.channels) == first for source in sources):
                channels = sum(source.channels for source in sources)
                check_order(order or (), channels)
                return first._replace(channels=channels if order is None else len(order))
    sizes = ", ".join(str(tuple(source)) for source in sources)
    raise ValueError(f"inputs of shapes {sizes} do not fit together in a {type(op).__name__}")


def value_shapes(chain: Chain, inputs: Sequence[Sequence[int]]) -> tuple[Shape, ...]:
    """The shape of every value, inputs first."""
    if len(inputs) != chain.inputs:
        raise ValueError(f"the chain takes {chain.inputs} inputs, not {len(inputs)}")
    for size in inputs:
        if len(size) != 4 or any(extent < 1 for extent in size[1:]):
            raise ValueError(f"input must be (N, C, H, W) with C, H, W > 0, not {tuple(size)}")
        if size[0] != inputs[0][0]:
            sizes = f"{tuple(inputs[0])} and {tuple(size)}"
            raise ValueError(f"inputs of shapes {sizes} differ in batch size")
    shapes = [Shape(*size) for size in inputs]
    for link in chain.links:
        shape = output_shape(link.op, [shapes[source] for source in link.sources])
        if shape.channels < 1 or shape.height < 1:
            raise ValueError(f"{link.op} has an empty output")
        if link.norm and link.norm.batch and shape.batch * shape.height * shape.width == 1:
            raise ValueError(
                "Expected more than 1 value per channel when training, "
                f"got input size torch.Size({list(shape)})"
            )
        shapes.append(shape)
    return tuple(shapes)


def normed_widths(chain: Chain, inputs: Sequence[int]) -> list[int]:
    """The channels of each value that takes batch statistics, even where maps would broadcast."""
    widths = list(inputs)
    for link in chain.links:
        given = [widths[source] for source in link.sources]
        if isinstance(link.op, Gather):
            widths.append(sum(given) if link.op.order is None else len(link.op.order))
        else:
            widths.append(link.op.channels if isinstance(link.op, Conv) else max(given))
    return [widths[chain.inputs + link] for link in chain.batch_normed]


def slot_shape(chain: Chain, shapes: Sequence[Shape], slot: Slot) -> tuple[int, ...]:
    link = chain.links[slot.link]
    channels = shapes[chain.inputs + slot.link].channels
    if slot.role == "weight" and isinstance(link.op, Conv):
        per_group = shapes[link.sources[0]].channels // link.op.groups
        return channels, per_group, link.op.kernel, link.op.kernel
    return (channels,)


def channel_origins(chain: Chain, shapes: Sequence[Shape]) -> list[list[tuple[int, int]]]:
    """For each channel of each value, the (value, channel) that holds it, with Gathers undone."""
    origins: list[list[tuple[int, int]]] = []
    for value, shape in enumerate(shapes):
        link = chain.links[value - chain.inputs] if value >= chain.inputs else None
        if link and isinstance(link.op, Gather):
            joined = [origin for source in link.sources for origin in origins[source]]
            origins.append(joined if link.op.order is None else [joined[i] for i in link.op.order])
        else:
            origins.append([(value, channel) for channel in range(shape.channels)])
    return origins
