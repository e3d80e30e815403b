"""Moves a norm and an activation that follow a concatenation into the ops that it joins.

Both act on each channel by itself, so the joined value then needs no copy.
"""

from __future__ import annotations

from .graph import ChannelRun, Graph, Node, NormKind, OpKind

_SETTINGS = "norm", "eps", "factor", "offset", "activation", "alpha", "needs_grad"
_ROLES = "scale", "shift", "mean", "variance"


def _can_divide(graph: Graph, index: int, readers: dict[int, list[int]]) -> bool:
    node = graph.nodes[index]
    if node.op != OpKind.SUM or node.source_channels != node.channels:
        return False
    values = [run.value for run in node.sources]
    # Batch statistics are laid out in the order of the nodes.
    if values != sorted(set(values)) or any(
        other.norm == NormKind.BATCH for other in graph.nodes[values[0] : index]
    ):
        return False
    return all(
        run.size == part.channels
        and part.op not in (OpKind.INPUT, OpKind.SUM)
        and not (part.norm or part.activation)
        and set(readers[run.value]) == {index}
        for run in node.sources
        for part in [graph.nodes[run.value]]
    )


def _divide(graph: Graph, node: Node) -> None:
    parts = [graph.nodes[run.value] for run in node.sources]
    for part in parts:
        for name in _SETTINGS:
            setattr(part, name, getattr(node, name))
    for role in _ROLES:
        if (tensor := getattr(node, role)) >= 0:
            graph.divided.append((tensor, [part.channels for part in parts]))
            for part in parts:
                setattr(part, role, len(graph.tensor_needs_grad))
                graph.tensor_needs_grad.append(graph.tensor_needs_grad[tensor])


def _remove(graph: Graph, index: int) -> None:
    """Its readers then read its sources."""
    pieces = graph.nodes.pop(index).sources

    def rewired(run: ChannelRun) -> list[ChannelRun]:
        if run.value != index:
            return [run._replace(value=run.value - 1)] if run.value > index else [run]
        found, at = [], 0
        for piece in pieces:
            begin, end = max(run.channel - at, 0), min(run.channel + run.size - at, piece.size)
            if begin < end:
                found.append(ChannelRun(piece.value, begin, end - begin))
            at += piece.size
        return found

    for node in graph.nodes[index:]:
        node.sources = [part for run in node.sources for part in rewired(run)]
    graph.outputs = [[part for run in runs for part in rewired(run)] for runs in graph.outputs]


def divide_norms(graph: Graph) -> None:
    readers = graph.readers()
    for index in reversed(range(len(graph.nodes))):
        if _can_divide(graph, index, readers):
            _divide(graph, graph.nodes[index])
            _remove(graph, index)
            readers = graph.readers()
