"""The calls that the kernels can serve, but that PyTorch is expected to run faster."""

from __future__ import annotations

import math

import torch

from ..chain.call import Call
from ..chain.ops import Conv
from ..chain.shapes import both
from .direct import FEWEST_ROWS
from .graph import Graph, Node, OpKind
from .tiling import squares_per_vector

SMALL_ELEMENTS = 100_000
"""Below this at a chain's edges, PyTorch's cost per op outweighs everything else."""
FEWEST_CHANNELS, FEWEST_NCHW_CHANNELS = 8, 128
"""With fewer, PyTorch's convs are far from the speed of memory."""
MOVES_PER_TRANSPOSE = 2.0
"""Transposing an element takes as long as PyTorch does to read or write so many."""
BFLOAT16_MACS_PER_ELEMENT, FEWEST_BFLOAT16_MACS = 96, 20_000_000
"""Past both, products that are twice as fast beat fewer passes."""


def _elements(graph: Graph, node: Node) -> int:
    return graph.batch * node.channels * node.grid.height * node.grid.width


def _transposing(call: Call, graph: Graph, lanes: int) -> float:
    """The elements at the chain's edges, spare lanes and squares that rows leave empty included."""
    total = 0.0
    edges = [(node, node.channels) for node in graph.nodes[: graph.inputs]]
    edges += [(graph.nodes[run.value], run.size) for runs in graph.outputs for run in runs]
    for node, channels in edges:
        squares = squares_per_vector(node.grid, graph.tiles, lanes, call.channels_last)
        total += channels * graph.positions(node, lanes) * lanes * (1 + squares) / 2
    return total * graph.batch / graph.pass_images


def _transposes_cost_more(call: Call, graph: Graph, lanes: int) -> bool:
    """In inference, where PyTorch's depthwise convs run at the speed of memory."""
    chain, sizes = call.chain, list(map(math.prod, call.shapes))
    edges = sum(sizes[value] for value in (*range(chain.inputs), *chain.outputs))
    # It takes NCHW tensors through a layout of its own, in which only many channels go fast.
    moved, fewest = (
        (0, FEWEST_CHANNELS) if call.channels_last else (3 * edges, FEWEST_NCHW_CHANNELS)
    )
    for value, link in enumerate(chain.links, chain.inputs):
        op, channels = link.op, call.shapes[link.sources[0]].channels
        if isinstance(op, Conv) and not fewest <= op.groups == op.channels == channels:
            return False
        if isinstance(op, Conv) and both(op.dilation) != (1, 1):  # It can be 100 times slower.
            return False
        passes = bool(link.norm) + bool(link.activation)
        moved += sum(sizes[read] for read in link.sources) + sizes[value] * (1 + 2 * passes)
    return edges > SMALL_ELEMENTS and _transposing(call, graph, lanes) * MOVES_PER_TRANSPOSE > moved


def _bfloat16_gain() -> int:
    """Roughly how much faster than float32 this CPU multiplies bfloat16 matrices."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("amx_tile"):
        return 8
    return 2 if capabilities.get("avx512_bf16") else 1


def expected_loss(call: Call, graph: Graph, lanes: int) -> str | None:
    nodes = [node for node in graph.nodes if node.macs]
    macs = [_elements(graph, node) * node.macs for node in nodes]
    in_bands = graph.direct_rows and nodes[0].grid.height >= FEWEST_ROWS
    if not (call.differentiable or in_bands) and _transposes_cost_more(call, graph, lanes):
        return "the chain is too short to repay transposing its tensors"
    if torch.bfloat16 in call.dtypes and (gain := _bfloat16_gain()) > 1:
        dense = sum(n for n, node in zip(macs, nodes, strict=True) if node.op == OpKind.DENSE)
        limit = BFLOAT16_MACS_PER_ELEMENT * 2 / gain * sum(_elements(graph, node) for node in nodes)
        if dense > max(limit, FEWEST_BFLOAT16_MACS):
            return "it is mostly matrix products, which this CPU runs faster in bfloat16"
    return None
