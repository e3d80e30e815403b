"""The shapes of a chain's values and tensors, and the checks on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from .ops import Chain, Conv, Gather, Mean, Op, Pool, Product, Resize, Slot, Standardise, Sum

Number = TypeVar("Number", int, float)


class Shape(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int


class Slide(NamedTuple):
    """How a window goes along one axis. By default, each pixel reads only its own."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    """The padding."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def both(value: Number | tuple[Number, Number]) -> tuple[Number, Number]:
    return value if isinstance(value, tuple) else (value, value)


def _slide(op: Conv | Pool, axis: int, size: int) -> Slide:
    dilation = both(op.dilation)[axis] if isinstance(op, Conv) else 1
    slide = Slide(both(op.kernel)[axis], both(op.stride)[axis], dilation)
    if min(slide[:3]) < 1:
        sizes = ", ".join(map(str, slide[:3]))
        raise ValueError(f"kernel, stride and dilation must be positive, not {sizes}")
    if slide.kernel == 1:
        slide = slide._replace(dilation=1)
    if isinstance(op.padding, str):
        total = max((size - 1) // slide.stride * slide.stride + slide.span - size, 0)
        return slide._replace(before=total // 2, after=total - total // 2)
    sides = op.padding if isinstance(op.padding, tuple) else both(op.padding)
    if min(sides) < 0:
        raise ValueError(f"padding must not be negative, but is {op.padding}")
    before, after = sides[2 * axis :][:2] if len(sides) == 4 else both(sides[axis])
    return slide._replace(before=before, after=after)


def slides_of(op: Op, source: Shape) -> tuple[Slide, Slide]:
    """Down, then across."""
    if isinstance(op, Conv | Pool):
        return _slide(op, 0, source.height), _slide(op, 1, source.width)
    return Slide(), Slide()


def taps_of(op: Op) -> int:
    return math.prod(both(op.kernel)) if isinstance(op, Conv | Pool) else 1


def _window_count(slide: Slide, size: int, ceil_mode: bool) -> int:
    room = slide.before + size + slide.after - slide.span
    count = (room + ceil_mode * (slide.stride - 1)) // slide.stride + 1
    # Rounding up adds no window that would start in the padding.
    return count - 1 if ceil_mode and (count - 1) * slide.stride >= slide.before + size else count


def _slid(op: Conv | Pool, source: Shape, channels: int) -> Shape:
    is_pool, (down, across) = isinstance(op, Pool), slides_of(op, source)
    if is_pool and any(slide.before > slide.kernel // 2 for slide in (down, across)):
        raise ValueError(f"padding {op.padding} is over half of the pool's kernel")
    ceil_mode = isinstance(op, Pool) and op.ceil_mode
    height = _window_count(down, source.height, ceil_mode)
    width = _window_count(across, source.width, ceil_mode)
    if height < 1 or width < 1:
        raise ValueError(f"kernel {op.kernel} is larger than the padded input {tuple(source)}")
    return Shape(source.batch, channels, height, width)


def _resized(op: Resize, source: Shape) -> Shape:
    if op.size is not None:
        height, width = both(op.size)
    else:
        scales = zip(source[2:], both(op.scale or 0.0), strict=True)
        height, width = (n * int(k) if k == int(k) else math.floor(n * k) for n, k in scales)
        for n, k, size in zip(source[2:], both(op.scale or 0.0), (height, width), strict=True):
            if op.mode == "nearest" and k != int(k) and size in (n, 2 * n):
                raise ValueError(f"PyTorch's own kernels differ on scaling {n} pixels by {k}")
    return source._replace(height=height, width=width)


def resizing_step(op: Resize, axis: int, length: int, size: int) -> float:
    """How far PyTorch moves along the source for each pixel of the result."""
    if op.align_corners:
        return (length - 1) / (size - 1) if size > 1 else 0.0
    if op.scale and op.size is None and size != length:
        return 1 / both(op.scale)[axis]
    return length / size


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
            return _slid(op, first, op.channels)
        case Pool():
            return _slid(op, first, first.channels)
        case Mean():
            return first._replace(height=1, width=1)
        case Resize():
            return _resized(op, first)
        case Sum() | Standardise():
            if all(source == first for source in sources):
                return first
        case Product():
            if sources[1] in (first, first._replace(height=1, width=1)):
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
        if shape.channels < 1 or shape.height < 1 or shape.width < 1:
            raise ValueError(f"{link.op} has an empty output")
        if link.takes_statistics and shape.batch * shape.height * shape.width == 1:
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
        return channels, per_group, *both(link.op.kernel)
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
