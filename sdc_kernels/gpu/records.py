"""The named tuples that planners fill in and kernels take.

A field holds a ``Buffer`` in a plan and a pointer in a kernel. A field that is None is settled at
compile time, so what a launch does not use costs nothing.

Every other compile-time constant goes in one of ``CONSTANT_RECORDS``, which hold nothing else.
Triton 3.6 may fix a nested tuple's type while it is half filled in, and the constants that are
still missing then read as None. A tuple of only constants has its final type from the start.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..chain.analysis import Window

Path = tuple[int, ...]
"""Where an argument is: its index among a launch's arguments, then in each tuple around it."""


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything within nested tuples that is not itself a tuple."""
    if isinstance(node, tuple):
        for index, child in enumerate(node):
            yield from leaves(child, (*path, index))
    else:
        yield path, node


class MapLayout(NamedTuple):
    channels_last: bool


class NamedActivation(NamedTuple):
    name: str


CONSTANT_RECORDS = MapLayout, NamedActivation, Window


class Maps(NamedTuple):
    """A dense (N, C, H, W) tensor."""

    data: Any
    channels: int
    layout: MapLayout


class Normalizer(NamedTuple):
    mean: Any
    variance: Any
    scale: Any
    shift: Any
    eps: float
    correction: float
    """Turns the stored variance into the one to divide by: batch statistics are kept unbiased."""


class Value(NamedTuple):
    """``activation(norm(raw))``, of which only ``raw`` is in memory."""

    raw: Maps
    norm: Any = None
    activation: Any = None


class Result(NamedTuple):
    """Where an op's result goes. The norm and activation of ``value`` apply before the store."""

    value: Value
    moments: Any = None
    """(3, channels, parts): the count, mean and squared deviations that each part saw."""


class Gradient(NamedTuple):
    """The gradient of an op's raw result, formed on load from that of its norm's output."""

    maps: Maps
    norm: Any = None
    raw: Any = None
    terms: Any = None
    """(2, channels): batch statistics add ``terms[0] * raw + terms[1]``."""


class Sink(NamedTuple):
    """Where one reader's share of a value's gradient goes."""

    maps: Any
    prior: Any = None
    """The earlier readers' shares, to be added. Never the same memory as ``maps``."""
    value: Any = None
    """Set for the last share, which also goes back through the activation."""
    sums: Any = None
    """(channels, parts, 2): each part's sums of g and of ``g * (raw - mean)``."""


class GemmSource(NamedTuple):
    """The input channels of a convolution that one stored value holds."""

    value: Any
    width: int
    """The most channels that it gives to any group."""
    channels: Any
    """(groups, width): the value's channels, padded with -1. None where they are in order."""
    columns: Any
    """(groups, width): the place of each within its group."""


class Grouping(NamedTuple):
    """A convolution's number of groups, and the input and output channels of each."""

    groups: int
    inputs: int
    outputs: int


class Geometry(NamedTuple):
    """A window that slides over input maps."""

    batch: int
    height: int
    width: int
    area: int
    out_height: int
    out_width: int
    out_area: int
    window: Window


class NormTotals(NamedTuple):
    """How a sink's sums become gradients. Any of the last four may be None."""

    sums: Any
    parts: int
    channels: int
    samples: float
    norm: Any
    terms: Any
    grad_scale: Any
    grad_shift: Any
    grad_bias: Any


class WeightTotals(NamedTuple):
    shares: Any
    """(parts, size)."""
    parts: int
    size: int
    grad_weight: Any
