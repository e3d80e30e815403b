"""Turns a call into a graph of nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from math import ceil, prod
from typing import NamedTuple

from ..chain import analysis
from ..chain.call import Call
from ..chain.ops import (
    Affine,
    Chain,
    Conv,
    Gather,
    Link,
    Mean,
    Op,
    Pool,
    Product,
    Resize,
    Standardise,
)
from ..chain.shapes import Shape, channel_origins, slides_of
from .blends import averaging, divisor_varies, interpolating
from .graph import ChannelRun, Graph, Grid, Node, NormKind, OpKind


def _as_runs(channels: Iterable[tuple[int, int]]) -> list[ChannelRun]:
    runs: list[list[int]] = []
    for node, channel in channels:
        if runs and runs[-1][0] == node and runs[-1][1] + runs[-1][2] == channel:
            runs[-1][2] += 1
        else:
            runs.append([node, channel, 1])
    return [ChannelRun(*run) for run in runs]


class _Wiring(NamedTuple):
    node_of: dict[int, int]
    sources: dict[int, tuple[list[ChannelRun], list[int]]]
    """By value: the runs that its link reads, and a dense conv's columns."""
    outputs: list[list[ChannelRun]]


@functools.lru_cache(maxsize=256)
def _wiring(
    inputs: int, links: tuple[Link, ...], outputs: tuple[int, ...], widths: tuple[int, ...]
) -> _Wiring:
    """Goes channel by channel, so it is worked out once for all batch and image sizes."""
    origins = channel_origins(Chain(inputs, links, outputs), [Shape(1, w, 1, 1) for w in widths])
    stored = {v: link for v, link in enumerate(links, inputs) if not isinstance(link.op, Gather)}
    node_of = {value: node for node, value in enumerate([*range(inputs), *stored])}

    def channels_of(values: Iterable[int]) -> list[tuple[int, int]]:
        channels = [(node_of[v], channel) for value in values for v, channel in origins[value]]
        if len(set(channels)) < len(channels):
            raise NotImplementedError("one op reads a channel twice")
        return channels

    sources = {}
    for value, link in stored.items():
        channels, columns = channels_of(link.sources), []
        if isinstance(link.op, Conv) and link.op.groups < len(channels):
            # The order within a group is only a matter of weights, so it can be that of memory.
            size = len(channels) // link.op.groups
            ranked = sorted((i // size, channel, i % size) for i, channel in enumerate(channels))
            channels, columns = [entry[1] for entry in ranked], [entry[2] for entry in ranked]
        sources[value] = _as_runs(channels), columns
    return _Wiring(node_of, sources, [_as_runs(channels_of([value])) for value in outputs])


def _describe_op(node: Node, op: Op, sources: list[Shape]) -> None:
    source, size = sources[0], node.grid[:2]
    node.macs = analysis.macs_per_element(op, source)
    match op:
        case Conv():
            node.op, node.groups = OpKind.DENSE if node.columns else OpKind.DEPTHWISE, op.groups
            node.down, node.across = slides_of(op, source)
        case Pool(kind="avg") if divisor_varies(op, source, size):
            node.op = OpKind.RESAMPLE
            node.row_blends, node.column_blends = averaging(op, source, size)
        case Pool():
            node.op = OpKind.AVERAGE if op.kind == "avg" else OpKind.MAX
            node.down, node.across = slides_of(op, source)
        case Resize():
            node.op = OpKind.RESAMPLE
            node.row_blends, node.column_blends = interpolating(op, source, size)
        case Standardise(eps):
            if not eps > 1e-30:
                raise NotImplementedError("a LayerNorm's eps is not positive")
            node.op, node.op_eps = OpKind.STANDARDISE, eps
        case Product():
            node.op = OpKind.PRODUCT if sources[1] == source else OpKind.GATE
        case _:
            node.op = OpKind.MEAN if isinstance(op, Mean) else OpKind.SUM
    if node.op == OpKind.RESAMPLE:
        node.macs = ceil(len(node.row_blends) * len(node.column_blends) / prod(size))


def _describe_ending(node: Node, link: Link) -> None:
    if isinstance(link.norm, Affine):
        node.norm, node.factor, node.offset = NormKind.FIXED, link.norm.factor, link.norm.offset
    elif link.norm:
        node.norm, node.eps = NormKind.BATCH if link.norm.batch else NormKind.FIXED, link.norm.eps
    node.activation, node.alpha = link.activation, link.alpha


def lower(call: Call) -> Graph:
    """One node for each input and each link but the Gathers, with whole images as tiles."""
    if analysis.trains_fixed_statistics(call):
        raise NotImplementedError("a norm's running statistics need a gradient")
    chain, shapes = call.chain, call.shapes
    wiring = _wiring(chain.inputs, chain.links, chain.outputs, tuple(s.channels for s in shapes))
    nodes = []
    for value in wiring.node_of:
        _, channels, height, width = shapes[value]
        nodes.append(node := Node(OpKind.INPUT, channels, Grid(height, width, height, width)))
        node.needs_grad = call.value_needs_grad[value]
        if value >= chain.inputs:
            link = chain.links[value - chain.inputs]
            node.sources, node.columns = wiring.sources[value]
            _describe_op(node, link.op, [shapes[source] for source in link.sources])
            _describe_ending(node, link)
    for index, slot in enumerate(chain.slots):
        setattr(nodes[wiring.node_of[chain.inputs + slot.link]], slot.role, index)
    needs_grad = list(call.needs_grad[chain.inputs :])
    return Graph(shapes[0].batch, chain.inputs, nodes, wiring.outputs, needs_grad)
