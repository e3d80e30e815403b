"""Where Dynamo's graph or guards would part from the plain forward, with no word of warning."""

import ast
import contextlib
import functools
import linecache
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from ... import torch_private
from ...chain.call import autocast_dtype
from ...runtime.operands import ORDINARY
from .common import Obstacle, frames_of

MOST_SIZE_TERMS = 40
TANGLED = "its padding makes changing image sizes too slow to capture; its blocks are taken singly"


def check_sizes() -> None:
    """Padding that depends on a size triples its formula at each layer, and Dynamo would then take
    minutes. A block by itself starts from a plain symbol again."""
    if torch_private.Translation().latest_size_terms() > MOST_SIZE_TERMS:
        raise Obstacle(TANGLED)


@functools.lru_cache(maxsize=64)
def _special_lines(source: str) -> list[tuple[range, str]]:
    found = []
    with contextlib.suppress(SyntaxError):  # The file has been edited since it was imported.
        for part in ast.walk(ast.parse(source)):
            decorators = " ".join(map(ast.unparse, getattr(part, "decorator_list", ())))
            if isinstance(part, ast.Try) and part.handlers:  # No handler is there when an op fails.
                what = "a try block with an except clause"
            elif isinstance(part, ast.FunctionDef) and "cache" in decorators:
                what = "a cached function"  # The graph would run it on every call.
            else:
                continue
            found.append((range(part.body[0].lineno, (part.body[-1].end_lineno or 0) + 1), what))
    return found


def drop_idle_switches(graph: fx.Graph) -> None:
    """Attention often turns autocast off. That does nothing unless it is on, as Dynamo guards."""
    name = torch_private.ENTER_AUTOCAST
    entries = [node for node in graph.nodes if getattr(node.target, "__name__", "") == name]
    if not any(node.args[2] or autocast_dtype(str(node.args[0])) for node in entries):
        for entry in entries:
            for node in *entry.users, entry:
                graph.erase_node(node)


def check_graph(graph: fx.Graph, inputs: Sequence[Any]) -> None:
    """Call while Dynamo is capturing. Raises an Obstacle."""
    if any(isinstance(x, Tensor) and type(x) not in ORDINARY for x in inputs):
        raise Obstacle("it uses a subclass of Tensor; pass ordinary tensors")
    if misreading := torch_private.Translation().misreading:
        raise Obstacle(f"its forward uses {misreading}")
    special = functools.cache(lambda file: _special_lines("".join(linecache.getlines(file))))
    for node in (node for node in graph.nodes if node.op != "placeholder"):
        frames = frames_of(node)
        found = [what for file, line in frames for lines, what in special(file) if line in lines]
        if torch_private.is_higher_order(node.target):  # Its backward would be fixed at capture.
            found.append("a custom autograd Function, a checkpoint or a tensor's hook")
        if getattr(node.target, "__name__", "") in torch_private.MODE_SWITCHES:
            found.append("a switch of grad mode or autocast")  # An error would leave it switched.
        if found:
            raise Obstacle(f"its forward has {found[0]}; move its convs into blocks", frames)
