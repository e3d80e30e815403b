"""Picks out the chains that run on channels-last tensors where they lie, without planes.

One or two depthwise convs do too little arithmetic to repay transposing their tensors.
"""

from __future__ import annotations

from types import ModuleType

from ..chain.call import Call
from .graph import Graph

PATCH_BYTES = 128 << 10
"""Of the input. The outputs' rows and the next patch should fit in L2 beside it."""
FEWEST_ROWS = 4
"""One band of the kernels."""
LEAST_LANE_USE = 0.4


def direct_rows(call: Call, graph: Graph, module: ModuleType) -> int:
    """How many rows of the results go through at a time, or 0 if the chain needs planes."""
    if not (
        call.channels_last
        and len(set(call.dtypes)) == 1
        and graph.nodes[0].channels >= LEAST_LANE_USE * module.LANES
        and module.can_run_direct(graph)
    ):
        return 0
    source, conv = graph.nodes[:2]
    row_bytes = 4 * source.channels * source.grid.width * conv.down.stride
    rows = max(PATCH_BYTES // row_bytes // FEWEST_ROWS, 1) * FEWEST_ROWS
    # A whole image needs no rows computed twice.
    height = conv.grid.height
    return height if rows < height <= 2 * rows else rows
