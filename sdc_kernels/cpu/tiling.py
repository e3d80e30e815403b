"""Fills the vector lanes when images are few or large, by giving each lane one tile of an image."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from math import ceil
from typing import NamedTuple

from . import costs
from .graph import ChannelRun, Graph, Grid, Node, NormKind, OpKind, Stage, Tiles

# Rough costs in cycles, per vector unless they say otherwise.
ELEMENT, HALO, MASK, RETILE, TRANSPOSE = 3.0, 2.0, 0.3, 8.0, 4.0
DRIFT = 2.0
"""For each tile along an axis, where resampling takes each from other places in their tiles."""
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


class _Cover(NamedTuple):
    """How tiles cover one axis of a map. Those of a stage line up, so that all lanes move alike."""

    size: int
    coarse: int
    """The longest of the stage's maps, counted in its strides."""
    stride: int

    def tile(self, tiles: int) -> int:
        return self.size if tiles == 1 else ceil(self.coarse / tiles) * self.stride


class _Covers(NamedTuple):
    down: _Cover
    across: _Cover

    @classmethod
    def natural(cls, grid: Grid) -> _Covers:
        return cls(*(_Cover(size, size, 1) for size in grid[:2]))

    def grid(self, tiles: Tiles) -> Grid:
        down, across = self
        return Grid(down.size, across.size, down.tile(tiles.down), across.tile(tiles.across))


def _stage_covers(graph: Graph, stage: Stage) -> list[_Covers]:
    """For the stage's sources, and then for each of its nodes. It has one stride at most."""
    staged = graph.nodes[stage.begin : stage.end]
    grids = [graph.nodes[staged[0].sources[0].value].grid, *(node.grid for node in staged)]
    is_coarse = [False]
    for node in staged:
        source = max(node.sources[0].value - stage.begin + 1, 0)
        is_coarse.append(node.stride_area > 1 or is_coarse[source])
    # A mean has one pixel, and resampling goes from any grid to any other.
    free = {index for index, node in enumerate(staged, 1) if node.op == OpKind.MEAN}
    if staged[0].op == OpKind.RESAMPLE:
        free.add(0)

    def covers(axis: int) -> list[_Cover]:
        stride = max((node.down, node.across)[axis].stride for node in staged)
        strides = [1 if coarse else stride for coarse in is_coarse]
        maps = [(grid[axis], step) for grid, step in zip(grids, strides, strict=True)]
        coarse = max(
            (ceil(n / step) for i, (n, step) in enumerate(maps) if i not in free), default=0
        )
        return [_Cover(size, coarse, step) for size, step in maps]

    lined_up = enumerate(map(_Covers, covers(0), covers(1)))
    return [_Covers.natural(grids[index]) if index in free else own for index, own in lined_up]


def _covers(graph: Graph) -> tuple[list[_Covers], list[_Covers]]:
    """Those that each stage wants its sources on, and those of each node."""
    staged = [_stage_covers(graph, stage) for stage in graph.stages]
    entries = [covers[0] for covers in staged]
    # An input can arrive on any grid, so it takes the first that is wanted for its size.
    by_size = {(entry.down.size, entry.across.size): entry for entry in reversed(entries)}
    inputs = [by_size.get(x.grid[:2], _Covers.natural(x.grid)) for x in graph.nodes[: graph.inputs]]
    return entries, inputs + [own for covers in staged for own in covers[1:]]


@dataclasses.dataclass
class _Level:
    """The work on maps of one size."""

    cycles: float = 0
    channels: int = 0
    sliding: int = 0
    """Channels that a kernel slides over."""
    halo_rows: int = 0
    halo_columns: int = 0
    halo_corners: int = 0
    whole: int = 0
    """Channels that outlast their stage."""
    widest_whole: int = 0
    transposed: int = 0


def _levels(graph: Graph, covers: list[_Covers]) -> dict[_Covers, _Level]:
    levels: dict[_Covers, _Level] = collections.defaultdict(_Level)
    edges = {run.value for runs in graph.outputs for run in runs} | {*range(graph.inputs)}
    whole = edges | {*graph.results()}
    for value, node in enumerate(graph.nodes):
        level = levels[covers[value]]
        level.cycles += node.channels * (node.macs / 2 + ELEMENT)
        level.channels += node.channels
        level.transposed += node.channels * (value in edges)
        if node.slides:
            level.sliding += node.source_channels
            rows, columns = node.down.span - 1, node.across.span - 1
            level.halo_rows += node.source_channels * rows
            level.halo_columns += node.source_channels * columns
            level.halo_corners += node.source_channels * rows * columns
        if value in whole:
            level.whole += node.channels
            level.widest_whole = max(level.widest_whole, node.channels)
    return levels


def _row_length(grid: Grid, tiles: Tiles) -> int:
    return grid.tile_width * (grid.tile_height if tiles.across == 1 else 1)


def squares_per_vector(grid: Grid, tiles: Tiles, lanes: int, channels_last: bool) -> float:
    """How much more is transposed than is there, since NCHW rows go in whole squares."""
    row = _row_length(grid, tiles)
    return 1 if channels_last else ceil(row / lanes) * lanes / row


def _drift(source: Grid, result: Grid, tiles: Tiles) -> float:
    drifts = (source[2 + axis] * result[axis] != result[2 + axis] * source[axis] for axis in (0, 1))
    return DRIFT * sum(itertools.compress(tiles, drifts))


def choose_tiles(graph: Graph, lanes: int, threads: int, channels_last: bool) -> None:
    """Sets ``tiles`` and ``pass_images`` to the cheapest that the graph allows."""
    entries, covers = _covers(graph)
    levels = _levels(graph, covers)
    at_once = any(node.norm == NormKind.BATCH for node in graph.nodes)
    training = any(node.needs_grad for node in graph.nodes)
    weight, channel = (TRAINED_WEIGHT, TRAINED_CHANNEL) if training else (WEIGHT, CHANNEL)
    per_pass = sum(node.channels * (node.macs * weight + channel) for node in graph.nodes)
    # The channels that are resampled, or that may have to change from one grid to another.
    handed = collections.Counter[tuple[_Covers, _Covers]]()
    for stage, entry in zip(graph.stages, entries, strict=True):
        first = graph.nodes[stage.begin]
        target = covers[stage.begin] if first.op == OpKind.RESAMPLE else entry
        if (source := covers[first.sources[0].value]) != target:
            handed[source, target] += first.source_channels
    vector = 4 * lanes

    def cycles(tiles: Tiles, images: int) -> float:
        blocks, passes = ceil(images / (lanes // tiles.per_image)), ceil(graph.batch / images)
        teams = min(passes, threads)
        total = per_pass
        for cover, level in levels.items():
            _, _, height, width = grid = cover.grid(tiles)
            vectors = blocks * height * width
            # A stage's input and output, a few slices between them, and the tensors in transit.
            held = min(2 * level.widest_whole + 24, level.channels) + level.transposed
            held *= vectors * vector * (1 + training)
            each = level.cycles + (
                level.channels + 3 * level.whole + 3 * level.transposed
            ) * costs.cycles_per_move(held, teams, threads // teams)
            each += level.channels * MASK * (vectors * lanes != images * grid.height * grid.width)
            each += level.sliding * LONG_ROWS * (8 * width * vector > costs.L1_BYTES)
            squares = squares_per_vector(grid, tiles, lanes, channels_last)
            each += level.transposed * (TRANSPOSE * squares + NEW_ROW / _row_length(grid, tiles))
            halo = (tiles.down > 1) * width * level.halo_rows
            halo += (tiles.across > 1) * height * level.halo_columns
            halo += (min(tiles) > 1) * level.halo_corners
            total += vectors * each + blocks * halo * HALO
        for (source, target), channels in handed.items():
            if (wanted := target.grid(tiles)) != (given := source.grid(tiles)):
                vectors = blocks * wanted.tile_height * wanted.tile_width
                total += vectors * channels * (RETILE + _drift(given, wanted, tiles))
        return total * ceil(passes / teams) / (threads // teams) ** SHARING

    choices = []
    for down, across in itertools.product(range(1, lanes + 1), repeat=2):
        per_block = lanes // (down * across)
        if 4 * per_block * down * across >= 3 * lanes or down * across == 1:
            sizes = {min(per_block << k, graph.batch) for k in range(6)}
            if at_once:
                sizes = {ceil(graph.batch / n) for n in range(1, threads + 1) if threads % n == 0}
            choices += [(Tiles(down, across), size) for size in sorted(sizes)]
    graph.tiles, graph.pass_images = costs.cheapest(choices, lambda choice: cycles(*choice))


def apply_tiles(graph: Graph) -> None:
    """Gives each node its grid, and adds a retiling wherever a stage needs another than it gets."""
    tiles, old = graph.tiles, graph.nodes
    entries, covers = _covers(graph)
    grids = [cover.grid(tiles) for cover in covers]
    nodes = [dataclasses.replace(old[value], grid=grids[value]) for value in range(graph.inputs)]
    moved = {value: value for value in range(graph.inputs)}
    stages, retiled = [], {}

    def on_grid(run: ChannelRun, grid: Grid) -> ChannelRun:
        value = moved[run.value]
        source = nodes[value]
        # A gate's second operand has another size, and keeps its own grid.
        wanted = grid if source.grid[:2] == grid[:2] else _Covers.natural(source.grid).grid(tiles)
        if source.grid != wanted:
            if (value, wanted) not in retiled:
                retiled[value, wanted] = len(nodes)
                stages.append(Stage(len(nodes), len(nodes) + 1, [0, source.channels]))
                whole = [ChannelRun(value, 0, source.channels)]
                nodes.append(node := Node(OpKind.RESAMPLE, source.channels, wanted, whole))
                node.needs_grad = source.needs_grad
            value = retiled[value, wanted]
        return run._replace(value=value)

    for stage, wanted in zip(graph.stages, entries, strict=True):
        staged = old[stage.begin : stage.end]
        first = staged[0]
        entry = grids[first.sources[0].value] if first.op == OpKind.RESAMPLE else wanted.grid(tiles)
        sources = [on_grid(run, entry) for run in first.sources]
        stages.append(dataclasses.replace(stage, begin=len(nodes), end=len(nodes) + len(staged)))
        for value, node in enumerate(staged, stage.begin):
            if node is not first:
                sources = [run._replace(value=moved[run.value]) for run in node.sources]
            moved[value] = len(nodes)
            nodes.append(dataclasses.replace(node, grid=grids[value], sources=sources))
    graph.outputs = [
        [on_grid(run, nodes[moved[runs[0].value]].grid) for run in runs] for runs in graph.outputs
    ]
    graph.nodes, graph.stages = nodes, stages
