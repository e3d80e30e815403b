"""Fills the vector lanes when images are few or large, by giving each lane one tile of an image."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from math import ceil

from . import costs
from .graph import ChannelRun, Graph, Grid, Node, NormKind, OpKind, Stage, Tiles

# Rough costs in cycles, per vector unless they say otherwise.
ELEMENT, HALO, MASK, RETILE, TRANSPOSE = 3.0, 2.0, 0.3, 28.0, 4.0
NEW_ROW = 20.0
"""For each lane to move on to another row of a tensor. Rows that follow each other are one."""
LONG_ROWS = 1.0
"""Where a band of rows outgrows L1."""
WEIGHT, TRAINED_WEIGHT = 0.15, 1.0
"""For each pass to fetch a weight, and to sum its gradient over the lanes."""
CHANNEL, TRAINED_CHANNEL = 10.0, 30.0
"""For each pass to start on a channel."""
SHARING = 0.85
"""Threads that share a pass speed it up by their count to this power."""


def _natural(grid: Grid, tiles: Tiles) -> Grid:
    return Grid(*grid[:2], ceil(grid.height / tiles.down), ceil(grid.width / tiles.across))


def _enlarged(coarse: Grid, fine: Grid, stride: int, tiles: Tiles) -> Grid:
    """The fine grid whose tiles line up with the coarse one's, so that all lanes move alike."""
    sizes = (coarse[2 + axis] * stride if tiles[axis] > 1 else fine[axis] for axis in (0, 1))
    return Grid(fine.height, fine.width, *sizes)


def _can_cut(graph: Graph, axis: int) -> bool:
    """Tiles line up only if every conv's output is its input over its stride, rounded up."""
    return all(
        node.grid[axis] == ceil(graph.nodes[node.sources[0].value].grid[axis] / node.stride)
        for node in graph.nodes
        if node.slides and node.op != OpKind.UPSAMPLE
    )


@dataclasses.dataclass
class _Level:
    """The work on maps of one size."""

    cycles: float = 0
    channels: int = 0
    sliding: int = 0
    """Channels that a kernel slides over."""
    halo: int = 0
    whole: int = 0
    """Channels that outlast their stage."""
    widest_whole: int = 0
    transposed: int = 0


def _levels(graph: Graph) -> dict[Grid, _Level]:
    levels: dict[Grid, _Level] = collections.defaultdict(_Level)
    edges = {run.value for runs in graph.outputs for run in runs} | {*range(graph.inputs)}
    whole = edges | {*graph.results()}
    for value, node in enumerate(graph.nodes):
        level = levels[node.grid]
        level.cycles += node.channels * (node.macs / 2 + ELEMENT)
        level.channels += node.channels
        level.transposed += node.channels * (value in edges)
        if node.slides:
            level.sliding += node.source_channels
            level.halo += node.source_channels * (node.kernel - 1)
        if value in whole:
            level.whole += node.channels
            level.widest_whole = max(level.widest_whole, node.channels)
    return levels


def choose_tiles(graph: Graph, lanes: int, threads: int, channels_last: bool) -> None:
    """Sets ``tiles`` and ``pass_images`` to the cheapest that the graph allows."""
    levels = _levels(graph)
    at_once = any(node.norm == NormKind.BATCH for node in graph.nodes)
    training = any(node.needs_grad for node in graph.nodes)
    weight, channel = (TRAINED_WEIGHT, TRAINED_CHANNEL) if training else (WEIGHT, CHANNEL)
    per_pass = sum(node.channels * (node.macs * weight + channel) for node in graph.nodes)
    strided = {
        (graph.nodes[node.sources[0].value].grid, node.grid, node.stride)
        for node in graph.nodes
        if node.stride > 1 and node.op != OpKind.UPSAMPLE
    }
    # Inputs arrive on whichever grid is wanted, but what a stage makes may have to be retiled.
    made = {graph.nodes[value].grid for value in graph.results()}
    vector = 4 * lanes

    def cycles(tiles: Tiles, images: int) -> float:
        blocks, passes = ceil(images / (lanes // tiles.per_image)), ceil(graph.batch / images)
        teams = min(passes, threads)
        total = per_pass
        for grid, level in levels.items():
            _, _, height, width = _natural(grid, tiles)
            vectors = blocks * height * width
            # A stage's input and output, a few slices between them, and the tensors in transit.
            held = min(2 * level.widest_whole + 24, level.channels) + level.transposed
            held *= vectors * vector * (1 + training)
            each = level.cycles + (
                level.channels + 3 * level.whole + 3 * level.transposed
            ) * costs.cycles_per_move(held, teams, threads // teams)
            each += level.channels * MASK * (vectors * lanes != images * grid.height * grid.width)
            each += level.sliding * LONG_ROWS * (8 * width * vector > costs.L1_BYTES)
            row = height * width if tiles.across == 1 else width
            squares = 1 if channels_last else ceil(row / lanes) * lanes / row
            each += level.transposed * (TRANSPOSE * squares + NEW_ROW / row)
            edge = (tiles.down > 1) * width + (tiles.across > 1) * height + 2 * (min(tiles) > 1)
            total += vectors * each + blocks * level.halo * edge * HALO
        for fine, coarse, stride in strided:
            wanted = _enlarged(_natural(coarse, tiles), fine, stride, tiles)
            if wanted != _natural(fine, tiles) and fine in made:
                total += blocks * wanted[2] * wanted[3] * levels[fine].widest_whole * RETILE
        return total * ceil(passes / teams) / (threads // teams) ** SHARING

    choices = []
    limits = (lanes if _can_cut(graph, axis) else 1 for axis in (0, 1))
    for down, across in itertools.product(*(range(1, limit + 1) for limit in limits)):
        per_block = lanes // (down * across)
        if 4 * per_block * down * across >= 3 * lanes or down * across == 1:
            sizes = {min(per_block << k, graph.batch) for k in range(6)}
            if at_once:
                sizes = {ceil(graph.batch / n) for n in range(1, threads + 1) if threads % n == 0}
            choices += [(Tiles(down, across), size) for size in sorted(sizes)]
    graph.tiles, graph.pass_images = costs.cheapest(choices, lambda choice: cycles(*choice))


def _entry_grid(graph: Graph, stage: Stage) -> Grid:
    """The grid that a stage wants its sources on. It changes the size of its maps once at most."""
    source = graph.nodes[graph.nodes[stage.begin].sources[0].value].grid
    for node in graph.nodes[stage.begin : stage.end]:
        if node.stride > 1 and node.op != OpKind.UPSAMPLE:
            return _enlarged(_natural(node.grid, graph.tiles), source, node.stride, graph.tiles)
    return _natural(source, graph.tiles)


def _input_grid(graph: Graph, size: Grid) -> Grid:
    """An input can arrive on any grid, so it takes the first that is wanted for its size."""
    wanted = (_entry_grid(graph, stage) for stage in graph.stages)
    return next((grid for grid in wanted if grid[:2] == size[:2]), _natural(size, graph.tiles))


def apply_tiles(graph: Graph) -> None:
    """Gives each node its grid, and adds a retiling wherever a stage needs another than it gets."""
    tiles, old = graph.tiles, graph.nodes
    nodes = [dataclasses.replace(x, grid=_input_grid(graph, x.grid)) for x in old[: graph.inputs]]
    moved = {value: value for value in range(graph.inputs)}
    stages, retiled = [], {}

    def on_grid(run: ChannelRun, grid: Grid) -> ChannelRun:
        value = moved[run.value]
        source = nodes[value]
        # A gate's second operand has another size, and keeps its own grid.
        wanted = grid if source.grid[:2] == grid[:2] else _natural(source.grid, tiles)
        if source.grid != wanted:
            if (value, wanted) not in retiled:
                retiled[value, wanted] = len(nodes)
                stages.append(Stage(len(nodes), len(nodes) + 1, [0, source.channels]))
                whole = [ChannelRun(value, 0, source.channels)]
                nodes.append(Node(OpKind.RETILE, source.channels, wanted, whole))
                nodes[-1].needs_grad = source.needs_grad
            value = retiled[value, wanted]
        return run._replace(value=value)

    for stage in graph.stages:
        staged = old[stage.begin : stage.end]
        first, entry = staged[0], _entry_grid(graph, stage)
        sources = [on_grid(run, entry) for run in first.sources]
        stages.append(dataclasses.replace(stage, begin=len(nodes), end=len(nodes) + len(staged)))
        for value, node in enumerate(staged, stage.begin):
            if node is not first:
                sources = [run._replace(value=moved[run.value]) for run in node.sources]
            grid = nodes[sources[0].value].grid
            if node.op == OpKind.UPSAMPLE:
                grid = _enlarged(grid, node.grid, node.stride, tiles)
            elif node.stride > 1 or node.grid[:2] != grid[:2] or node.op == OpKind.MEAN:
                grid = _natural(node.grid, tiles)
            moved[value] = len(nodes)
            nodes.append(dataclasses.replace(node, grid=grid, sources=sources))
    graph.outputs = [
        [on_grid(run, nodes[moved[runs[0].value]].grid) for run in runs] for runs in graph.outputs
    ]
    graph.nodes, graph.stages = nodes, stages
