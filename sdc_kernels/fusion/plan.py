"""One way to run a module's forward, valid for as long as its guard holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..chain import Conv
from . import codegen
from .guard import Guard
from .nodes import Node, Untraceable, nodes_in
from .regions import Region, cut
from .segments import FrozenSegment, Segment
from .trace import Signature, Tracer


class AlwaysFused(nn.Module):
    """A module whose convs are worth a chain even with one group."""


class Plan:
    def __init__(
        self,
        module: nn.Module,
        signature: Signature,
        is_left_plain: Callable[[nn.Module], bool],
        frozen: bool,
    ) -> None:
        self.run: Callable[..., Any] | None = None
        """Takes the tensors among the arguments. None where the forward should run as written."""
        self.segments: list[Segment] = []
        self.between: list[Node] = []
        """The calls that no chain can take."""
        self.dense: list[Node] = []
        """The convs that are not worth a chain."""
        self.signature, self.obstacle = signature, ""
        self.frozen, self.whole = frozen, isinstance(module, AlwaysFused)
        tracer = Tracer(is_left_plain, takes_linear=frozen)
        try:
            result = tracer.trace(module, signature)
        except Untraceable as refusal:
            self.obstacle = f"its forward is not traced, since {refusal}"
        else:
            statements = self._statements(tracer.nodes, result)
            if self.segments:
                self.run = codegen.build(tracer.arguments, statements, result)
        self.guard = Guard(tracer.evidence)

    def _is_worthwhile(self, nodes: list[Node]) -> bool:
        """Dense convs alone gain only from freezing, which folds their norms."""
        convs = [node.action for node in nodes if isinstance(node.action, Conv)]
        return any(conv.groups > 1 or self.frozen or self.whole for conv in convs)

    def _statements(self, nodes: list[Node], result: Any) -> list[codegen.Statement]:
        wanted = set(nodes_in(result))
        backwards: list[codegen.Statement] = []
        for part in reversed(list(cut(nodes))):
            first = len(backwards)
            if isinstance(part, Node):
                self.between.insert(0, part)
                backwards.append((part, None))
            elif self._is_worthwhile(part):
                region = Region(part, wanted)
                segment = (FrozenSegment if self.frozen else Segment)(region)
                self.segments.insert(0, segment)
                _accept_any_layout(region.outputs, nodes)
                backwards += [(node, None) for node in reversed(region.afterwards)]
                backwards.append((Node(segment, tuple(region.arguments)), region.outputs))
            else:
                self.dense[:0] = [node for node in part if isinstance(node.action, Conv)]
                backwards += [(node, None) for node in reversed(part)]
            wanted.update(read for node, _ in backwards[first:] for read in node.reads)
        return backwards[::-1]


def _accept_any_layout(outputs: list[Node], nodes: list[Node]) -> None:
    """A chain's outputs take its input's layout, whatever ``contiguous`` was called within it."""
    for node in nodes:
        recasts = any(isinstance(arg, torch.dtype) for arg in node.args) or node.kwargs
        if node.function == "view" and node.args[0] in outputs and not recasts:
            node.function = "reshape"
