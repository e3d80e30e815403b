"""The calls that the kernels can serve, but that PyTorch is expected to run faster."""

from __future__ import annotations

import math

import torch

from ..chain.call import Call
from ..chain.ops import Conv
from .direct import FEWEST_ROWS
from .graph import Graph, Node, OpKind

SMALL_ELEMENTS = 100_000
"""Below this at a chain's edges, PyTorch's cost per op outweighs everything else."""
FEWEST_CHANNELS = 8
"""With fewer, PyTorch's channels-last convs leave most lanes idle."""
MOVES_PER_TRANSPOSE = 2.2
"""Transposing an element takes as long as PyTorch does to read or write so many."""
BFLOAT16_MACS_PER_ELEMENT, FEWEST_BFLOAT16_MACS = 96, 20_000_000
"""Past both, products that are twice as fast beat fewer passes."""


def _elements(graph: Graph, node: Node) -> int:
    return graph.batch * node.channels * node.grid.height * node.grid.width


def _transposes_cost_more(call: Call) -> bool:
    """In channels-last inference, where PyTorch's depthwise convs run at the speed of memory."""
    chain, sizes = call.chain, list(map(math.prod, call.shapes))
    transposed = sum(sizes[value] for value in (*range(chain.inputs), *chain.outputs))
    moved = 0
    for value, link in enumerate(chain.links, chain.inputs):
        op, source = link.op, call.shapes[link.sources[0]]
        if (
            isinstance(op, Conv)
            and not FEWEST_CHANNELS <= op.groups == op.channels == source.channels
        ):
            return False
        passes = bool(link.norm) + bool(link.activation)
        moved += sum(sizes[read] for read in link.sources) + sizes[value] * (1 + 2 * passes)
    return transposed > max(SMALL_ELEMENTS, moved / MOVES_PER_TRANSPOSE)


def _bfloat16_gain() -> int:
    """Roughly how much faster than float32 this CPU multiplies bfloat16 matrices."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("amx_tile"):
        return 8
    return 2 if capabilities.get("avx512_bf16") else 1


def expected_loss(call: Call, graph: Graph) -> str | None:
    nodes = [node for node in graph.nodes if node.macs]
    macs = [_elements(graph, node) * node.macs for node in nodes]
    in_bands = graph.direct_rows and nodes[0].grid.height >= FEWEST_ROWS
    if call.channels_last and not (call.differentiable or in_bands) and _transposes_cost_more(call):
        return "the chain is too short to repay transposing its channels-last tensors"
    if torch.bfloat16 in call.dtypes and (gain := _bfloat16_gain()) > 1:
        dense = sum(n for n, node in zip(macs, nodes, strict=True) if node.op == OpKind.DENSE)
        limit = BFLOAT16_MACS_PER_ELEMENT * 2 / gain * sum(_elements(graph, node) for node in nodes)
        if dense > max(limit, FEWEST_BFLOAT16_MACS):
            return "it is mostly matrix products, which this CPU runs faster in bfloat16"
    return None
