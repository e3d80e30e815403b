"""A chain lowered to the nodes that the C++ kernels run. ``csrc/graph.h`` mirrors these classes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..call import Call
from ..chain import Conv, Gate, Gather, Mean, Pool, Sum, Upsample
from ..shapes import channel_origins, padding_of


class Kind(enum.IntEnum):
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


class Grid(NamedTuple):
    """The size of a map, and of the tile of it that one lane holds."""

    height: int
    width: int
    tile_height: int
    tile_width: int


class Run(NamedTuple):
    """Consecutive channels of one node's value."""

    value: int
    channel: int
    size: int


@dataclass
class Node:
    op: Kind
    channels: int
    grid: Grid
    sources: list[Run] = field(default_factory=list)
    """The channels that it reads, operand after operand, with every Gather undone."""
    kernel: int = 1
    stride: int = 1
    pad_top: int = 0
    pad_left: int = 0
    groups: int = 1
    norm: NormKind = NormKind.NONE
    eps: float = 0.0
    activation: int = 0
    # Indices into the call's tensors.
    weight: int = -1
    bias: int = -1
    scale: int = -1
    shift: int = -1
    mean: int = -1
    variance: int = -1
    needs_grad: bool = False
    keep: bool = True
    """Save the value if backward needs it, rather than compute it again."""

    @property
    def source_channels(self) -> int:
        return sum(run.size for run in self.sources)

    @property
    def is_depthwise(self) -> bool:
        return Kind.DEPTHWISE <= self.op <= Kind.UPSAMPLE

    @property
    def slides(self) -> bool:
        """Whether an output pixel reads other pixels than its own, through a window."""
        plain = (self.kernel, self.stride, self.pad_top, self.pad_left) == (1, 1, 0, 0)
        return self.is_depthwise or not plain

    @property
    def macs(self) -> int:
        """Per output element."""
        depth = self.source_channels // self.groups if self.op == Kind.DENSE else 1
        return depth * (1 if self.op == Kind.UPSAMPLE else self.kernel**2)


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
    outputs: list[list[Run]]
    tensor_needs_grad: list[bool]
    stages: list[Stage] = field(default_factory=list)
    tiles: tuple[int, int] = (1, 1)
    """How many lanes share an image, down and across."""
    pass_images: int = 0
    """How many images go through the whole chain together."""
    teams: int = 1
    """Each team of threads takes its own passes."""
    members: int = 1


def _as_runs(channels: Iterable[tuple[int, int]]) -> list[Run]:
    runs: list[list[int]] = []
    for value, channel in channels:
        if runs and runs[-1][0] == value and runs[-1][1] + runs[-1][2] == channel:
            runs[-1][2] += 1
        else:
            runs.append([value, channel, 1])
    return [Run(*run) for run in runs]


def lower(call: Call) -> Graph:
    """One node for each input and each link but the Gathers, with whole images as tiles."""
    chain, shapes = call.chain, call.shapes
    origins = channel_origins(chain, shapes)
    nodes: list[Node] = []
    node_of: dict[int, int] = {}

    def add(value: int, op: Kind, sources: list[Run]) -> Node:
        _, channels, height, width = shapes[value]
        node_of[value] = len(nodes)
        nodes.append(Node(op, channels, Grid(height, width, height, width), sources))
        nodes[-1].needs_grad = call.value_needs_grad[value]
        return nodes[-1]

    def runs_of(values: Iterable[int]) -> list[Run]:
        channels = [origin for value in values for origin in origins[value]]
        if len(set(channels)) < len(channels):
            raise NotImplementedError("one op reads a channel twice")
        return [run._replace(value=node_of[run.value]) for run in _as_runs(channels)]

    for value in range(chain.inputs):
        add(value, Kind.INPUT, [])
    for value, link in enumerate(chain.links, chain.inputs):
        op, source = link.op, shapes[link.sources[0]]
        if isinstance(op, Gather):
            continue
        if isinstance(op, Conv):
            kind = Kind.DEPTHWISE if op.groups == source.channels else Kind.DENSE
        elif isinstance(op, Pool):
            kind = Kind.AVERAGE if op.kind == "avg" else Kind.MAX
        else:
            kind = {Sum: Kind.SUM, Mean: Kind.MEAN, Gate: Kind.GATE, Upsample: Kind.UPSAMPLE}[
                type(op)
            ]
        node = add(value, kind, runs_of(link.sources))
        if isinstance(op, Conv | Pool):
            node.kernel, node.stride = op.kernel, op.stride
            node.pad_top, node.pad_left = (padding_of(op, size)[0] for size in source[2:])
            node.groups = op.groups if isinstance(op, Conv) else 1
        elif isinstance(op, Upsample):
            node.kernel = node.stride = op.factor
        if link.norm:
            node.norm = NormKind.BATCH if link.norm.batch else NormKind.FIXED
            node.eps = link.norm.eps
        node.activation = link.activation
    needs_grad = list(call.needs_grad[chain.inputs :])
    for index, slot in enumerate(chain.slots):
        if needs_grad[index] and slot.role in ("mean", "variance"):
            raise NotImplementedError("a norm's running statistics need a gradient")
        setattr(nodes[node_of[chain.inputs + slot.link]], slot.role, index)
    outputs = [runs_of([value]) for value in chain.outputs]
    return Graph(shapes[0].batch, chain.inputs, nodes, outputs, needs_grad)
