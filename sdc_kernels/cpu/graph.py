"""The nodes that the C++ kernels run, and their schedule.

``csrc/plan/graph.h`` declares the same classes, and reads their fields by name.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from ..chain import analysis
from ..chain.ops import Activation
from ..chain.shapes import Slide

OWN_PIXEL = Slide()


class OpKind(enum.IntEnum):
    INPUT = 0
    DENSE = 1
    DEPTHWISE = 2
    AVERAGE = 3
    MAX = 4
    SUM = 5
    PRODUCT = 6
    MEAN = 7
    GATE = 8
    RESAMPLE = 9
    STANDARDISE = 10


class NormKind(enum.IntEnum):
    NONE = 0
    FIXED = 1
    BATCH = 2


def check_enums(members: dict[str, str]) -> None:
    """Enums cross as numbers, so the C++ must list the same names in the same order."""
    for kind in OpKind, NormKind, Activation:
        ours = ", ".join(f"k{member.name.title()}".replace("_", "") for member in sorted(kind))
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


class Blend(NamedTuple):
    """A resampled row or column takes so much of one of its source's."""

    result: int
    source: int
    weight: float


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
    down: Slide = OWN_PIXEL
    across: Slide = OWN_PIXEL
    row_blends: list[Blend] = field(default_factory=list)
    column_blends: list[Blend] = field(default_factory=list)
    """With none, resampling only changes the tiles."""
    op_eps: float = 0.0
    groups: int = 1
    norm: NormKind = NormKind.NONE
    eps: float = 0.0
    factor: float = 1.0
    offset: float = 0.0
    """A fixed norm's constant scale and shift. It need have no mean or variance."""
    activation: Activation = Activation.NONE
    alpha: float = 0.0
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
    macs: int = 0
    """Multiply-adds for each output element of a link. Only Python reads this."""

    @property
    def source_channels(self) -> int:
        return sum(run.size for run in self.sources)

    @property
    def is_depthwise(self) -> bool:
        return OpKind.DEPTHWISE <= self.op <= OpKind.MAX

    @property
    def slides(self) -> bool:
        """Whether an output pixel reads other pixels than its own, through a window."""
        return self.is_depthwise or not self.down == self.across == OWN_PIXEL

    @property
    def stride_area(self) -> int:
        return self.down.stride * self.across.stride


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
