"""Chooses how many channels of a stage exist at a time, and which values backward recomputes.

Thin slices stay in cache, but each one goes over the stage's narrow input and output again.
"""

from __future__ import annotations

from math import ceil, inf

from . import costs
from .graph import Graph, Node, NormKind, OpKind, Stage

MICROTILE_ROWS = 6
"""Of the gemm behind the 1x1 convs. Slices are multiples of it."""
CHEAP_MACS = 50
"""Up to this many per element, recomputing a value beats fetching it from memory."""
BULKY_MACS = 120
"""The same where wide values would be most of what is saved: ahead of a squeeze-excite, and inside
an MLP. It trades about 3% of the time for a sixth of the memory."""
LARGEST_SLICE_BYTES, LARGEST_SLICE_SHARE = 48 << 20, 1 / 8
"""Whichever is more. The share is of the values that outlast their stages."""
UNCACHED_BYTES = 24 << 20
"""Larger slices are written past the caches."""
# Rough costs in cycles.
RESTART = 1.0
"""For a gemm to store and reload its sums, or to pack a vector again."""
SLICE = 1500
"""For each node to start a slice, and for threads to meet."""
CYCLES_PER_MEETING = 25_000
"""The least work between two meetings, for each of up to 16 threads. All wait for the slowest."""


def _most_slices(graph: Graph, staged: list[Node], lanes: int) -> float:
    """As many as leave each thread enough work between the meetings at their BatchNorms."""
    norms = sum(node.norm == NormKind.BATCH for node in staged[:-1] or staged)
    threads = graph.teams * graph.team_size
    if not norms or threads <= 2:
        return inf
    cycles = sum(graph.positions(n, lanes) * n.channels * (n.macs + 8) for n in staged)
    return cycles / graph.team_size / (norms * CYCLES_PER_MEETING * min(threads, 16))


def choose_slices(graph: Graph, stage: Stage, lanes: int, window: float = 1) -> None:
    """``window`` is the share of the stage's first value that exists at a time."""
    staged = graph.nodes[stage.begin : stage.end]
    if len(staged) == 1:
        (node,) = staged
        vectors = graph.positions(node, lanes)
        node.uncached = node.channels * vectors * 4 * lanes * graph.teams > UNCACHED_BYTES
        return
    first, last, width = staged[0], staged[-1], stage.cuts[-1]
    sliced = staged[: len(staged) - stage.projects]
    is_wide_mlp = (
        len(sliced) == 1 and first.op == OpKind.DENSE and width >= 4 * first.source_channels
    )
    for node in sliced:
        node.keep = node.macs > (
            BULKY_MACS if is_wide_mlp or last.op == OpKind.MEAN else CHEAP_MACS
        )
    training = last.needs_grad

    def plane(node: Node) -> int:
        return graph.positions(node, lanes)

    # Vectors that a slice holds and moves: the wide ones per channel, the narrow ones in all.
    wide: float = sum(plane(node) * node.channels // width for node in sliced)
    wide -= plane(first) * first.channels // width * (1 - window)
    wide_moves = wide * (9 if training else 2)
    narrow = narrow_moves = 0.0
    if first.op == OpKind.DENSE:
        narrow = plane(graph.nodes[first.sources[0].value]) * first.source_channels / first.groups
        narrow_moves = narrow * (5 if training else 1) * first.down.kernel
    if stage.projects:
        taps = min(len({run.value for run in last.sources}), last.groups)
        projected = plane(last) * last.channels / last.groups * taps
        narrow, narrow_moves = narrow + projected, narrow_moves + projected * (3 if training else 2)
    held = 4 * lanes * (1.7 if training else 0.8)

    def per_move(vectors: float) -> float:
        return costs.cycles_per_move(vectors * held, graph.teams, graph.team_size)

    def cycles(cuts: list[int]) -> float:
        count = len(cuts) - 1
        size = wide * width / count
        total = wide_moves * width * per_move(size + narrow / 3)
        total += narrow_moves * count * (RESTART + per_move(size + narrow))
        return total + SLICE * count * len(staged) * graph.team_size * (3 if training else 0.2)

    step = max(MICROTILE_ROWS // (sliced[-1].channels // width), 1)
    groups = first.groups if first.op == OpKind.DENSE else 1
    # Slices that straddle two groups would split into short microtiles.
    span = width // groups
    steps = ceil(span / step)
    choices = [[*range(0, width, span * k), width] for k in range(groups, 1, -1)]
    sizes = {round(1.25**power) for power in range(60)}
    for count in sorted({ceil(steps / size) for size in sizes}):
        edges = [steps * i // count * step for i in range(count)]
        choices.append([group * span + edge for group in range(groups) for edge in edges] + [width])
    ends = (graph.nodes[value] for value in graph.results())
    lasting = sum(plane(node) * node.channels for node in ends)
    largest = (
        max(LARGEST_SLICE_BYTES / (4 * lanes * graph.teams), LARGEST_SLICE_SHARE * lasting) / wide
    )
    allowed = [cuts for cuts in choices if width / (len(cuts) - 1) <= largest]
    allowed = allowed or choices[-1:]
    most = max(_most_slices(graph, staged, lanes), min(map(len, allowed)) - 1)
    stage.cuts = costs.cheapest([cuts for cuts in allowed if len(cuts) - 1 <= most], cycles)
    held_bytes = wide * width / (len(stage.cuts) - 1) * 4 * lanes * graph.teams
    for node in sliced[window < 1 :]:
        node.uncached = held_bytes > UNCACHED_BYTES
