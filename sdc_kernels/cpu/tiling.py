"""Fills the vector lanes when images are few or large, by giving each lane one tile of an image."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
from math import ceil

from .graph import Graph, Grid, Kind, Node, NormKind, Run, Stage
from .slicing import L1_BYTES, L2_BYTES

# Rough costs in cycles per vector, for comparing one tiling with another.
ELEMENT_CYCLES = 3.0
HALO_CYCLES = 2.0
RETILE_CYCLES = 12.0
MASK_CYCLES = 0.3
SPILL_CYCLES = 3.0
"""Where a pass outgrows L2."""
WEIGHT_CYCLES = 0.15
"""For each pass to fetch a weight."""
CHANNEL_CYCLES = 25.0
"""For each pass to start on a channel."""


def _natural(grid: Grid, tiles: tuple[int, int]) -> Grid:
    return Grid(*grid[:2], ceil(grid.height / tiles[0]), ceil(grid.width / tiles[1]))


def _enlarged(coarse: Grid, fine: Grid, stride: int, tiles: tuple[int, int]) -> Grid:
    """The fine grid whose tiles line up with the coarse one's, so that all lanes move alike."""
    sizes = (coarse[2 + axis] * stride if tiles[axis] > 1 else fine[axis] for axis in (0, 1))
    return Grid(fine.height, fine.width, *sizes)


def _can_cut(graph: Graph, axis: int) -> bool:
    """Tiles line up only if every conv's output is its input over its stride, rounded up."""
    return all(
        node.grid[axis] == ceil(graph.nodes[node.sources[0].value].grid[axis] / node.stride)
        for node in graph.nodes
        if node.slides and node.op != Kind.UPSAMPLE
    )


@dataclasses.dataclass
class _Level:
    """The work on maps of one size."""

    cycles: float = 0
    channels: int = 0
    windows: int = 0
    halo: int = 0
    narrow: int = 0


def _levels(graph: Graph) -> dict[Grid, _Level]:
    levels: dict[Grid, _Level] = collections.defaultdict(_Level)
    for node in graph.nodes:
        level = levels[node.grid]
        level.cycles += node.channels * (node.macs / 2 + ELEMENT_CYCLES)
        level.channels += node.channels
        if node.slides:
            level.windows += node.source_channels
            level.halo += node.source_channels * (node.kernel - 1)
    whole = {run.value for runs in graph.outputs for run in runs} | {*range(graph.inputs)}
    for value in whole | {stage.end - 1 for stage in graph.stages}:
        level = levels[graph.nodes[value].grid]
        level.narrow = max(level.narrow, graph.nodes[value].channels)
    return levels


def choose_tiles(graph: Graph, lanes: int, threads: int) -> None:
    """Sets ``tiles`` and ``pass_images`` to the cheapest that the graph allows."""
    levels = _levels(graph)
    one_pass = any(node.norm == NormKind.BATCH for node in graph.nodes)
    weights = sum(node.channels * node.macs for node in graph.nodes)
    channels = sum(node.channels for node in graph.nodes)
    strided = [
        (graph.nodes[node.sources[0].value].grid, node.grid, node.stride)
        for node in graph.nodes
        if node.stride > 1 and node.op != Kind.UPSAMPLE
    ]
    vector = 4 * lanes

    def cycles(tiles: tuple[int, int], images: int) -> float:
        blocks = ceil(images / (lanes // (tiles[0] * tiles[1])))
        total = weights * WEIGHT_CYCLES + channels * CHANNEL_CYCLES
        for whole, level in levels.items():
            _, _, height, width = _natural(whole, tiles)
            vectors = blocks * height * width
            extra = MASK_CYCLES * (vectors * lanes != images * whole.height * whole.width)
            # The input and output of a block, and a few slices between them.
            if not one_pass and (2 * level.narrow + 24) * vectors * vector > L2_BYTES:
                extra += SPILL_CYCLES
            edge = (tiles[0] > 1) * width + (tiles[1] > 1) * height + 2 * (min(tiles) > 1)
            total += vectors * (level.cycles + level.channels * extra)
            total += blocks * level.halo * edge * HALO_CYCLES
            if 8 * width * vector > L1_BYTES:
                total += vectors * level.windows * SPILL_CYCLES
        for fine, coarse, stride in set(strided):
            wanted = _enlarged(_natural(coarse, tiles), fine, stride, tiles)
            if wanted != _natural(fine, tiles):
                total += blocks * wanted[2] * wanted[3] * levels[fine].narrow * RETILE_CYCLES
        passes = ceil(graph.batch / images)
        teams = min(passes, threads)
        # Threads that share a pass lose a little to barriers.
        return total * ceil(passes / teams) / (threads // teams) ** 0.9

    choices = []
    limits = (lanes if _can_cut(graph, axis) else 1 for axis in (0, 1))
    for down, across in itertools.product(*(range(1, limit + 1) for limit in limits)):
        if per_block := lanes // (down * across):
            sizes = {min(per_block << k, graph.batch) for k in range(6)}
            if one_pass:
                sizes = {ceil(graph.batch / n) for n in range(1, threads + 1) if threads % n == 0}
            choices += [((down, across), size) for size in sorted(sizes)]
    graph.tiles, graph.pass_images = min(choices, key=lambda choice: cycles(*choice))
    if forced := os.environ.get("K_TILES"):
        a, b, n = map(int, forced.split(","))
        graph.tiles, graph.pass_images = (a, b), n or graph.batch


def apply_tiles(graph: Graph) -> None:
    """Gives each node its grid, and adds a retiling wherever a stage needs another than it gets."""
    tiles, old = graph.tiles, graph.nodes
    nodes = [
        dataclasses.replace(node, grid=_natural(node.grid, tiles)) for node in old[: graph.inputs]
    ]
    moved = {value: value for value in range(graph.inputs)}
    stages, retiled = [], {}

    def on_grid(run: Run, grid: Grid) -> Run:
        value = moved[run.value]
        source = nodes[value]
        # A gate's second operand has another size, and keeps its own grid.
        wanted = grid if source.grid[:2] == grid[:2] else _natural(source.grid, tiles)
        if source.grid != wanted:
            if (value, wanted) not in retiled:
                retiled[value, wanted] = len(nodes)
                stages.append(Stage(len(nodes), len(nodes) + 1, [0, source.channels]))
                nodes.append(
                    Node(Kind.RETILE, source.channels, wanted, [Run(value, 0, source.channels)])
                )
                nodes[-1].needs_grad = source.needs_grad
            value = retiled[value, wanted]
        return run._replace(value=value)

    for stage in graph.stages:
        members = old[stage.begin : stage.end]
        first = members[0]
        source = old[first.sources[0].value].grid
        # A stage changes the size of its maps once at most.
        entry = _natural(source, tiles)
        for node in members:
            if node.stride > 1 and node.op != Kind.UPSAMPLE:
                entry = _enlarged(_natural(node.grid, tiles), source, node.stride, tiles)
        sources = [on_grid(run, entry) for run in first.sources]
        stages.append(dataclasses.replace(stage, begin=len(nodes), end=len(nodes) + len(members)))
        for value, node in enumerate(members, stage.begin):
            if node is not first:
                sources = [run._replace(value=moved[run.value]) for run in node.sources]
            grid = nodes[sources[0].value].grid
            if node.op == Kind.UPSAMPLE:
                grid = _enlarged(grid, node.grid, node.stride, tiles)
            elif node.stride > 1 or node.grid[:2] != grid[:2] or node.op == Kind.MEAN:
                grid = _natural(node.grid, tiles)
            moved[value] = len(nodes)
            nodes.append(dataclasses.replace(node, grid=grid, sources=sources))
    graph.outputs = [
        [on_grid(run, nodes[moved[runs[0].value]].grid) for run in runs] for runs in graph.outputs
    ]
    graph.nodes, graph.stages = nodes, stages
