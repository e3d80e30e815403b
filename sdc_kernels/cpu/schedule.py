"""Decides how the C++ kernels run a call: which nodes share a stage, how wide its slices are, what
backward recomputes, and how threads divide the images."""

from __future__ import annotations

from math import ceil
from types import ModuleType

from ..chain.call import Call
from ..chain.shapes import Slide
from .direct import direct_rows
from .graph import ChannelRun, Graph, Node, OpKind, Stage
from .joins import divide_norms
from .lowering import lower
from .slicing import CHEAP_MACS, choose_slices
from .tiling import apply_tiles, choose_tiles
from .windows import choose_windows, least_window, suits_windows

MACS_PER_THREAD = 200_000
"""Less work than this does not pay for waking a thread."""
MACS_PER_MEETING = 1_200_000
"""Threads that share images meet after each node, and fetch what the others wrote. Each needs this
much work in between, about 10 microseconds, to be sure to gain."""
WINOGRAD_CHANNELS, WINOGRAD_POSITIONS = 16, 64
"""With fewer, the transforms of the values or of the weights cost more than they save."""
UNSLICED = {OpKind.MAX, OpKind.STANDARDISE}


def _extends(graph: Graph, stage: Stage, node: Node) -> bool:
    """Whether each slice of the stage yields the same slice of the node."""
    first, last = graph.nodes[stage.begin], graph.nodes[stage.end - 1]
    if stage.projects or {first.op, node.op} & UNSLICED or last.op == OpKind.MEAN:
        return False
    if not (node.is_depthwise or (node.op == OpKind.MEAN and last.is_depthwise)):
        return False
    if first.op == OpKind.SUM or (
        first.op == OpKind.DENSE and first.slides and first.macs > CHEAP_MACS
    ):
        return False
    value = node.sources[0].value
    if value < stage.begin or node.sources != [ChannelRun(value, 0, graph.nodes[value].channels)]:
        return False
    # Tiles line up for one change of size.
    nodes = [*graph.nodes[stage.begin : stage.end], node]
    return sum(other.stride_area > 1 for other in nodes) <= 1


def _projects(graph: Graph, stage: Stage, index: int, readers: dict[int, list[int]]) -> bool:
    """Whether the node is a 1x1 conv that lets the stage's last value exist a slice at a time."""
    node, last = graph.nodes[index], graph.nodes[index - 1]
    if stage.projects or node.op != OpKind.DENSE or node.slides:
        return False
    if readers.get(index - 1) != [index]:
        return False
    if last.op in (*UNSLICED, OpKind.MEAN, OpKind.SUM):
        return False
    if last.op == OpKind.DENSE and (last.slides or last.channels < 2 * node.channels):
        return False
    # Tiles may differ on the two sides of a stride, even where a 1x1 map stays 1x1.
    strided = [i for i in range(stage.begin, index) if graph.nodes[i].stride_area > 1]
    return all(run.value >= max(strided, default=stage.begin) for run in node.sources)


def _find_stages(graph: Graph) -> None:
    readers = graph.readers()
    for index, node in enumerate(graph.nodes[graph.inputs :], graph.inputs):
        stage = graph.stages[-1] if graph.stages else None
        if stage and _extends(graph, stage, node):
            stage.end += 1
        elif stage and _projects(graph, stage, index, readers):
            stage.end, stage.projects = index + 1, True
        else:
            width = node.source_channels if node.is_depthwise else node.channels
            graph.stages.append(Stage(index, index + 1, [0, width]))


def _suits_winograd(graph: Graph, node: Node, lanes: int) -> bool:
    if not (node.op == OpKind.DENSE and node.down == node.across == Slide(3, 1, 1, 1, 1)):
        return False
    _, _, height, width = node.grid
    return (
        height % 2 == width % 2 == 0
        and min(node.channels, node.source_channels) >= WINOGRAD_CHANNELS * node.groups
        and graph.positions(node, lanes) >= WINOGRAD_POSITIONS * graph.team_size
    )


def schedule(call: Call, module: ModuleType, threads: int) -> Graph:
    """For one instruction set's module. Raises NotImplementedError if it has no way to run it."""
    graph, lanes = lower(call), module.LANES
    divide_norms(graph)
    macs = sum(n.channels * n.grid.height * n.grid.width * (n.macs + 8) for n in graph.nodes)
    threads = max(min(threads, graph.batch * macs // MACS_PER_THREAD), 1)
    sharers = (
        graph.batch
        * macs
        * (3 if call.differentiable else 1)
        // (MACS_PER_MEETING * len(graph.nodes))
    )
    threads = min(threads, max(sharers, graph.batch))
    _find_stages(graph)
    graph.direct_rows = direct_rows(call, graph, module)
    if graph.direct_rows:
        graph.pass_images, graph.team_size = graph.batch, threads
        return graph
    choose_tiles(graph, lanes, threads, call.channels_last)
    apply_tiles(graph)
    graph.teams = min(ceil(graph.batch / graph.pass_images), threads)
    graph.team_size = threads // graph.teams
    readers = graph.readers()
    for stage in graph.stages:
        windowed = suits_windows(graph, stage, lanes, readers)
        choose_slices(graph, stage, lanes, least_window(graph, stage, lanes) if windowed else 1)
        if windowed:
            choose_windows(graph, stage, lanes)
        first = graph.nodes[stage.begin]
        first.winograd = stage.end == stage.begin + 1 and _suits_winograd(graph, first, lanes)
    return graph
