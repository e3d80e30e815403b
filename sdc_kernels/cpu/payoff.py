"""The calls that the kernels can serve, but that PyTorch is expected to run faster."""

from __future__ import annotations

import torch

from ..chain.call import Call
from .direct import FEWEST_ROWS
from .graph import Graph, Node, NormKind, OpKind

SMALL_MACS = 2_000_000
"""Below this, PyTorch's cost per op outweighs everything else."""
FULL_VECTOR = 16
"""With fewer channels, PyTorch's channels-last convs leave lanes idle."""
BFLOAT16_MACS_PER_ELEMENT, FEWEST_BFLOAT16_MACS = 96, 20_000_000
"""Past both, products that are twice as fast beat fewer passes."""


def _elements(graph: Graph, node: Node) -> int:
    return graph.batch * node.channels * node.grid.height * node.grid.width


def _is_bare_depthwise(node: Node) -> bool:
    bare = node.norm == NormKind.NONE and not node.activation
    return bare and node.op == OpKind.DEPTHWISE and node.channels == node.source_channels


def _bfloat16_gain() -> int:
    """Roughly how much faster than float32 this CPU multiplies bfloat16 matrices."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("amx_tile"):
        return 8
    return 2 if capabilities.get("avx512_bf16") else 1


def expected_loss(call: Call, graph: Graph) -> str | None:
    nodes = [node for node in graph.nodes if node.macs]
    macs = [_elements(graph, node) * node.macs for node in nodes]
    if sum(macs) < SMALL_MACS or not nodes:
        return None
    if call.channels_last and not call.differentiable and all(map(_is_bare_depthwise, nodes)):
        in_bands = graph.direct_rows and nodes[0].grid.height >= FEWEST_ROWS
        if not in_bands and nodes[0].channels >= FULL_VECTOR:
            return "PyTorch runs this bare channels-last depthwise conv as fast"
    if torch.bfloat16 in call.dtypes and (gain := _bfloat16_gain()) > 1:
        dense = sum(n for n, node in zip(macs, nodes, strict=True) if node.op == OpKind.DENSE)
        limit = BFLOAT16_MACS_PER_ELEMENT * 2 / gain * sum(_elements(graph, node) for node in nodes)
        if dense > max(limit, FEWEST_BFLOAT16_MACS):
            return "it is mostly matrix products, which this CPU runs faster in bfloat16"
    return None
