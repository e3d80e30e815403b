"""Picks out the chains that run on channels-last tensors where they lie, without planes.

One or two depthwise convs do too little arithmetic to repay transposing their tensors.
"""

from __future__ import annotations

from math import ceil

from ..chain.call import Call
from ..chain.ops import Activation
from .graph import Graph, Kind, Node, NormKind, Run

CHUNK_BYTES = 128 << 10
"""Of the input. The outputs' rows and the next chunk should fit in L2 beside it."""
FEWEST_ROWS = 4
"""One band of the kernels."""
LEAST_LANE_USE = 0.4


def _suits(node: Node, source: Node, training: bool) -> bool:
    if node.norm == NormKind.BATCH or (training and (node.norm or node.activation)):
        return False
    usual = (Kind.DEPTHWISE, source.channels, 3, 1, 1)
    return (
        (node.op, node.channels, node.kernel, node.pad_top, node.pad_left) == usual
        and node.stride <= (2 if source.op == Kind.INPUT else 1)
        and node.grid[:2] == tuple(ceil(side / node.stride) for side in source.grid[:2])
        and node.activation in (Activation.NONE, Activation.RELU, Activation.RELU6)
    )


def direct_rows(call: Call, graph: Graph, lanes: int) -> int:
    """How many rows of the results go through at a time, or 0 if the chain needs planes."""
    first, *convs = graph.nodes
    whole = [[Run(value, 0, first.channels)] for value in range(len(graph.nodes))]
    if not (
        call.channels_last
        and len(set(call.dtypes)) == 1
        and first.channels >= LEAST_LANE_USE * lanes
        and 1 <= len(convs) <= 2
        and [node.sources for node in convs] == whole[:-1]
        and sorted(graph.outputs) in (whole[1:], whole[-1:])
        and all(map(_suits, convs, graph.nodes, [call.differentiable] * 2))
    ):
        return 0
    row_bytes = 4 * first.channels * first.grid.width * convs[0].stride
    rows = max(CHUNK_BYTES // row_bytes // FEWEST_ROWS, 1) * FEWEST_ROWS
    # A whole image needs no rows computed twice.
    height = convs[0].grid.height
    return height if rows < height <= 2 * rows else rows
