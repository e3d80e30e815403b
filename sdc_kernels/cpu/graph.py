"""A chain lowered to the nodes that the C++ kernels run.

``csrc/plan/graph.h`` declares the same classes, and reads their fields by name.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from ..chain import analysis
from ..chain.call import Call
from ..chain.ops import Activation, Chain, Conv, Gather, Link, Mean, Pool, Product, Resize, Sum
from ..chain.shapes import Shape, channel_origins


class OpKind(enum.IntEnum):
    INPUT = 0
    DENSE = 1
    DEPTHWISE = 2
    AVERAGE = 3
    MAX = 4
    UPSAMPLE = 5
    SUM = 6
    MEAN = 7
    GATE = 8
    RETILE = 9


class NormKind(enum.IntEnum):
    NONE = 0
    FIXED = 1
    BATCH = 2


def check_enums(members: dict[str, str]) -> None:
    """Enums cross as numbers, so the C++ must list the same names in the same order."""
    for kind in OpKind, NormKind, Activation:
        ours = ", ".join(f"k{kind(number).name.title()}" for number in range(len(kind)))
        if members[kind.__name__] != ours:
            raise ImportError(
                f"the C++ kernels were built for another {kind.__name__}: they have "
                f"{members[kind.__name__]}, but Python has {ours}"
            )


class Grid(NamedTuple):
    """The size of a map, and of the tile of it that one lane holds."""

    height: int
    width: int
    tile_height: int
    tile_width: int


class Tiles(NamedTuple):
    """How many lanes share an image."""

    down: int = 1
    across: int = 1

    @property
    def per_image(self) -> int:
        return self.down * self.across


class ChannelRun(NamedTuple):
    """Consecutive channels of one node's value."""

    value: int
    channel: int
    size: int


@dataclass
class Node:
    op: OpKind
    channels: int
    grid: Grid
    sources: list[ChannelRun] = field(default_factory=list)
    """The channels that it reads, operand after operand, with every Gather undone."""
    columns: list[int] = field(default_factory=list)
    """For each source channel of a dense conv, its index in a row of the weight."""
    kernel: int = 1
    stride: int = 1
    pad_top: int = 0
    pad_left: int = 0
    groups: int = 1
    norm: NormKind = NormKind.NONE
    eps: float = 0.0
    activation: Activation = Activation.NONE
    # Indices into the call's tensors.
    weight: int = -1
    bias: int = -1
    scale: int = -1
    shift: int = -1
    mean: int = -1
    variance: int = -1
    needs_grad: bool = False
    winograd: bool = False
    forward_windows: int = 0
    backward_windows: int = 0
    """Unless zero, the value exists only in this many windows of rows, one at a time."""
    keep: bool = True
    """Save the value if backward needs it, rather than compute it again."""
    uncached: bool = False
    """Write the value and its gradient past the caches, which could not hold them."""
    macs: int = 1
    """Multiply-adds for each output element. Only the schedule reads this."""

    @property
    def source_channels(self) -> int:
        return sum(run.size for run in self.sources)

    @property
    def is_depthwise(self) -> bool:
        return OpKind.DEPTHWISE <= self.op <= OpKind.UPSAMPLE

    @property
    def slides(self) -> bool:
        """Whether an output pixel reads other pixels than its own, through a window."""
        plain = (self.kernel, self.stride, self.pad_top, self.pad_left) == (1, 1, 0, 0)
        return self.is_depthwise or not plain


@dataclass
class Stage:
    """Nodes that run together, one slice of channels at a time."""

    begin: int
    end: int
    cuts: list[int]
    """The slices' edges, from 0 to the stage's width. A wider node takes a multiple of each."""
    projects: bool = False
    """The last node is a 1x1 conv that sums over the slices."""


@dataclass
class Graph:
    batch: int
    inputs: int
    nodes: list[Node]
    outputs: list[list[ChannelRun]]
    tensor_needs_grad: list[bool]
    stages: list[Stage] = field(default_factory=list)
    tiles: Tiles = field(default_factory=Tiles)
    pass_images: int = 0
    """How many images go through the whole chain together."""
    teams: int = 1
    """Each team of threads takes its own passes."""
    team_size: int = 1
    direct_rows: int = 0
    """Unless zero, the graph needs no planes, and goes this many rows at a time."""
    divided: list[tuple[int, list[int]]] = field(default_factory=list)
    """Tensors that several nodes share out, each with its parts' sizes. The parts come after the
    call's own tensors. Only Python reads this."""

    def readers(self) -> dict[int, list[int]]:
        """By node. Outputs count as readers past the last node."""
        reads = [*(node.sources for node in self.nodes), *self.outputs]
        return analysis.readers([run.value for run in runs] for runs in reads)

    def blocks(self, lanes: int) -> int:
        return ceil(self.pass_images / (lanes // self.tiles.per_image))

    def positions(self, node: Node, lanes: int) -> int:
        """The vectors in one of the node's planes."""
        return self.blocks(lanes) * node.grid.tile_height * node.grid.tile_width

    def results(self) -> list[int]:
        """The value that each stage is there to make. A mean after it is a by-product."""
        return [
            stage.end - 1 - (stage.end - stage.begin > 1 and last.op == OpKind.MEAN)
            for stage in self.stages
            for last in [self.nodes[stage.end - 1]]
        ]


def _as_runs(channels: Iterable[tuple[int, int]]) -> list[ChannelRun]:
    runs: list[list[int]] = []
    for node, channel in channels:
        if runs and runs[-1][0] == node and runs[-1][1] + runs[-1][2] == channel:
            runs[-1][2] += 1
        else:
            runs.append([node, channel, 1])
    return [ChannelRun(*run) for run in runs]


class _Wiring(NamedTuple):
    node_of: dict[int, int]
    sources: dict[int, tuple[list[ChannelRun], list[int]]]
    """By value: the runs that its link reads, and a dense conv's columns."""
    outputs: list[list[ChannelRun]]


@functools.lru_cache(maxsize=256)
def _wiring(
    inputs: int, links: tuple[Link, ...], outputs: tuple[int, ...], widths: tuple[int, ...]
) -> _Wiring:
    """Goes channel by channel, so it is worked out once for all batch and image sizes."""
    origins = channel_origins(Chain(inputs, links, outputs), [Shape(1, w, 1, 1) for w in widths])
    stored = {v: link for v, link in enumerate(links, inputs) if not isinstance(link.op, Gather)}
    node_of = {value: node for node, value in enumerate([*range(inputs), *stored])}

    def channels_of(values: Iterable[int]) -> list[tuple[int, int]]:
        channels = [(node_of[v], channel) for value in values for v, channel in origins[value]]
        if len(set(channels)) < len(channels):
            raise NotImplementedError("one op reads a channel twice")
        return channels

    sources = {}
    for value, link in stored.items():
        channels, columns = channels_of(link.sources), []
        if isinstance(link.op, Conv) and link.op.groups < len(channels):
            # The order within a group is only a matter of weights, so it can be that of memory.
            size = len(channels) // link.op.groups
            ranked = sorted((i // size, channel, i % size) for i, channel in enumerate(channels))
            channels, columns = [entry[1] for entry in ranked], [entry[2] for entry in ranked]
        sources[value] = _as_runs(channels), columns
    return _Wiring(node_of, sources, [_as_runs(channels_of([value])) for value in outputs])


_KINDS = {Sum: OpKind.SUM, Mean: OpKind.MEAN, Product: OpKind.GATE, Resize: OpKind.UPSAMPLE}


def _describe_link(node: Node, link: Link, source: Shape) -> None:
    op = link.op
    if isinstance(op, Conv):
        node.op, node.groups = OpKind.DENSE if node.columns else OpKind.DEPTHWISE, op.groups
    elif isinstance(op, Pool):
        node.op = OpKind.AVERAGE if op.kind == "avg" else OpKind.MAX
    else:
        node.op = _KINDS[type(op)]
    node.kernel, node.stride, node.pad_top, node.pad_left = analysis.window_of(op, source)
    node.macs = analysis.macs_per_element(op, source)
    if link.norm:
        node.norm, node.eps = NormKind.BATCH if link.norm.batch else NormKind.FIXED, link.norm.eps
    node.activation = link.activation


def lower(call: Call) -> Graph:
    """One node for each input and each link but the Gathers, with whole images as tiles."""
    if analysis.trains_fixed_statistics(call):
        raise NotImplementedError("a norm's running statistics need a gradient")
    chain, shapes = call.chain, call.shapes
    wiring = _wiring(chain.inputs, chain.links, chain.outputs, tuple(s.channels for s in shapes))
    nodes = []
    for value in wiring.node_of:
        _, channels, height, width = shapes[value]
        nodes.append(node := Node(OpKind.INPUT, channels, Grid(height, width, height, width)))
        node.needs_grad = call.value_needs_grad[value]
        if value >= chain.inputs:
            link = chain.links[value - chain.inputs]
            node.sources, node.columns = wiring.sources[value]
            _describe_link(node, link, shapes[link.sources[0]])
    for index, slot in enumerate(chain.slots):
        setattr(nodes[wiring.node_of[chain.inputs + slot.link]], slot.role, index)
    needs_grad = list(call.needs_grad[chain.inputs :])
    return Graph(shapes[0].batch, chain.inputs, nodes, wiring.outputs, needs_grad)
