"""Chains under the user's own ``torch.compile``.

Dynamo traces a fused module's original forward, and so guards it as it would any other. The graph
then gets its chains on the way to the back end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..torch_private import Translation, run_while_capturing
from .capture.blind_spots import check_sizes
from .capture.dynamo import mark_owners, sdc_capture
from .capture.reader import LEAVES
from .match.graphs import Match
from .ownership import OWNER


def _fuse_graphs(graph_module: fx.GraphModule, only_fused_blocks: bool = True) -> None:
    Translation().guard_hooks()
    # A checkpoint's body is a graph of its own.
    for part in graph_module.modules():
        if isinstance(part, fx.GraphModule):
            mark_owners(part.graph)
            for node in () if only_fused_blocks else part.graph.nodes:
                node.meta[OWNER] = node.meta[OWNER]._replace(left_plain=False)
            match = Match(part.graph, set(), compiled=True)
            if match.segments:
                part.graph = match.rewritten()


def sdc(graph_module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The back end of ``torch.compile(model, backend="sdc")``. Other ops run eagerly."""
    _fuse_graphs(graph_module, only_fused_blocks=False)
    return graph_module.forward


@run_while_capturing
def request_chains() -> None:
    """Called by a fused forward that Dynamo is tracing."""
    translation = Translation()
    if not translation.is_export:
        torch.compiler.allow_in_graph(LEAVES)
        if translation.backend_name == sdc_capture.__name__:
            check_sizes()
        elif translation.backend_name != sdc.__name__:
            translation.before_backend(_fuse_graphs)
