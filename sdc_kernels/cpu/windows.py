"""Chooses the expansions that exist only a window of rows at a time, just ahead of their reader.

That spares the widest value of a block its trips through memory, but backward computes it twice.
"""

from __future__ import annotations

import itertools

from .graph import Graph, NormKind, OpKind, Stage
from .slicing import CHEAP_MACS

PLANE_BYTES_PER_INPUT = 160 << 10
"""A channel of the whole batch must be this large, for each multiply-add of an element. A stride
shrinks the rest of the block, so that the expansion counts for more."""
WINDOW_BYTES = 1 << 18
FEWEST_POSITIONS = 128
ROWS_PER_HALO_ROW = 4
"""Forward's windows overlap, and each computes the shared rows again."""


def _fewest_forward_rows(graph: Graph, stage: Stage) -> int:
    node, reader = graph.nodes[stage.begin : stage.begin + 2]
    # Halos from the tiles above and below are at the far end of a block.
    if graph.tiles.down > 1:
        return node.grid.tile_height
    return min(
        max(ROWS_PER_HALO_ROW * (reader.down.span - reader.down.stride), 1), node.grid.tile_height
    )


def least_window(graph: Graph, stage: Stage, lanes: int) -> float:
    """The share of the expansion that must exist at a time."""
    rows = graph.blocks(lanes) * graph.nodes[stage.begin].grid.tile_height
    return _fewest_forward_rows(graph, stage) / rows


def suits_windows(graph: Graph, stage: Stage, lanes: int, readers: dict[int, list[int]]) -> bool:
    if stage.end - stage.begin - stage.projects < 2 or graph.team_size > 1:
        return False
    node, reader = graph.nodes[stage.begin : stage.begin + 2]
    if node.op != OpKind.DENSE or node.slides or reader.op != OpKind.DEPTHWISE:
        return False
    if node.macs > CHEAP_MACS or set(readers[stage.begin]) != {stage.begin + 1}:
        return False
    # The reader's norm keeps a large mean out of the gradients, whose sums would then cancel.
    if node.norm == NormKind.BATCH and reader.norm != NormKind.BATCH:
        return False
    if least_window(graph, stage, lanes) == 1:
        return False
    plane = graph.positions(node, lanes) * 4 * lanes
    return plane * graph.teams * reader.stride_area >= PLANE_BYTES_PER_INPUT * node.macs


def choose_windows(graph: Graph, stage: Stage, lanes: int) -> None:
    node, reader = graph.nodes[stage.begin : stage.begin + 2]
    blocks, (_, _, height, width) = graph.blocks(lanes), node.grid
    slice_width = max(end - begin for begin, end in itertools.pairwise(stage.cuts))
    row_bytes = slice_width * node.channels // stage.cuts[-1] * width * 4 * lanes
    rows = max(WINDOW_BYTES // row_bytes, FEWEST_POSITIONS // width, 1)

    def count(rows: int) -> int:
        """No window ends in the middle of another block than it starts in."""
        if rows < height:
            return blocks * min(height // rows, reader.grid.tile_height)
        return min(
            n for n in range(1, blocks + 1) if blocks % n == 0 and blocks * height <= n * rows
        )

    node.forward_windows = count(max(rows, _fewest_forward_rows(graph, stage)))
    node.backward_windows = count(rows)
    # Computing a strided reader again would take a third pass over the expansion.
    node.keep, reader.keep = False, reader.keep or reader.stride_area > 1
