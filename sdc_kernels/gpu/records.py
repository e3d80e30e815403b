"""The named tuples that planners fill in and kernels take.

A field holds a ``Buffer`` in a plan and a pointer in a kernel. A field that is None is settled at
compile time, so what a launch does not use costs nothing.

Every other compile-time constant goes in one of ``CONSTANT_RECORDS``, which hold nothing else.
Triton 3.6 may fix a nested tuple's type while it is half filled in, and the constants that are
still missing then read as None. A tuple of only constants has its final type from the start.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..chain.shapes import Slide

Path = tuple[int, ...]
"""Where an argument is: its index among a launch's arguments, then in each tuple around it."""


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything within nested tuples that is not itself a tuple."""
    if isinstance(node, tuple):
        for index, child in enumerate(node):
            yield from leaves(child, (*path, index))
    else:
        yield path, node


def map_leaves(function: Callable[[Any], Any], node: Any, whole: tuple[type, ...] = ()) -> Any:
    """Tuples of the ``whole`` types count as leaves."""
    if not isinstance(node, tuple) or isinstance(node, whole):
        return function(node)
    children = [map_leaves(function, child, whole) for child in node]
    return node._make(children) if hasattr(node, "_make") else tuple(children)


class MapLayout(NamedTuple):
    channels_last: bool


class NamedActivation(NamedTuple):
    name: str
    alpha: float


class Window(NamedTuple):
    down: Slide
    across: Slide


class Cut(NamedTuple):
    """Each piece of a window starts this many of its rows or columns after the one before."""

    leading: int
    """How many pieces come before the last: none, for a window that is unrolled whole."""
    rows: int
    columns: int


class Pieces(NamedTuple):
    """A depthwise kernel unrolls one piece of a large window, and loops over the pieces."""

    cut: Cut
    whole: Window
    full: Window
    last: Window


class Cell(NamedTuple):
    """A depthwise kernel's tile. Each lane of each channel has ``rows`` by ``columns`` outputs."""

    channels: int
    lanes: int
    rows: int
    columns: int
    halo: str
    """See ``kernels/cells.py``."""
    joined: bool = False
    """A cell's own rows are all in the map, and follow one another in memory."""


class Steps(NamedTuple):
    """How a matrix product goes through its depth."""

    math: str
    depth: int
    """Of each step."""
    single: bool
    """One step covers it, so the weights are loaded once for all tiles."""
    stages: int
    """How many steps' loads are under way at a time."""


class PartStep(NamedTuple):
    """A tile of partial sums is as wide as the kernel's own, or Triton would mix their layouts."""

    parts: int


class Runs(NamedTuple):
    """A table holds runs of this many channels in a row, each from a multiple of that number."""

    length: int


CONSTANT_RECORDS = MapLayout, NamedActivation, Slide, Cut, Cell, Steps, PartStep, Runs


class Maps(NamedTuple):
    """A dense (N, C, H, W) tensor."""

    data: Any
    """None for a value that is never stored."""
    channels: int
    layout: MapLayout


class Tally(NamedTuple):
    """Sums that each part of a launch has left, and that have yet to be added up."""

    sums: Any
    """(kinds of sum, channels, parts)."""
    parts: int
    channels: int
    step: PartStep


class Normalizer(NamedTuple):
    """A BatchNorm, or an ``Affine``, which has a factor and an offset in place of statistics."""

    mean: Any
    variance: Any
    scale: Any
    shift: Any
    eps: Any
    correction: Any
    """Turns the stored variance into the one to divide by: batch statistics are kept unbiased."""
    tally: Any = None
    """Set for the launch that works out the mean and variance, and stores them."""
    factor: Any = None
    offset: Any = None


class Value(NamedTuple):
    """``activation(norm(raw))``, of which only ``raw`` is in memory."""

    raw: Maps
    norm: Any = None
    activation: Any = None


class Selection(NamedTuple):
    """Some channels of a value."""

    value: Value
    table: Any
    channels: int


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
    totals: Any = None
    """Set for a launch that works out the terms itself, and stores them."""


class Sink(NamedTuple):
    """Where one reader's share of a value's gradient goes."""

    maps: Any
    channels: int
    prior: Any = None
    """The earlier readers' shares, to be added. Never the same memory as ``maps``."""
    value: Any = None
    """Set for the last share, which also goes back through the activation."""
    sums: Any = None
    """(2, channels, parts): each part's sums of g and of ``g * (raw - mean)``."""


class GemmSource(NamedTuple):
    """The input channels of a convolution that one stored value holds."""

    value: Any
    width: int
    """The most channels that it gives to any group."""
    channels: Any
    """(groups, width): the value's channels, padded with -1. None where they are in order."""
    columns: Any
    """(groups, width): the place of each within its group."""
    runs: Any = None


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


class Ruler(NamedTuple):
    """Along one axis of a resized map, an output lies at input ``output * step + origin``."""

    step: float
    origin: float
    inverse: float


class Product(NamedTuple):
    """A convolution that runs as matrix products."""

    sources: tuple[GemmSource, ...]
    weight: Any
    bias: Any
    shape: Geometry
    grouping: Grouping
    steps: Steps


class Transposed(NamedTuple):
    """A convolution's backward, from the gradient of its result to that of one source."""

    gradient: Gradient
    product: Any
    """Makes the raw result again, if that was never stored."""
    source: GemmSource
    weight: Any
    shape: Geometry
    grouping: Grouping
    steps: Steps


class GemmJob(NamedTuple):
    """How many programs make one source's gradient and its part of the weight's."""

    conv: Transposed
    weight_programs: int
    sink: Any
    sink_programs: int
    sink_parts: int


class Sweep(NamedTuple):
    """How tiles cover the cells of one channel's maps."""

    cells: int
    down: Any
    across: Any
    step: int
    """The cells that a tile owns."""
    margin: int
    """The lanes on either side of those, which only share their columns."""


class NormTotals(NamedTuple):
    """How a sink's sums become gradients, any of which may be None."""

    tally: Tally
    samples: float
    grad_scale: Any
    grad_shift: Any
    grad_bias: Any


class WeightTotals(NamedTuple):
    shares: Any
    """(parts, pitch)."""
    parts: int
    pitch: int
    size: int
    grad_weight: Any
