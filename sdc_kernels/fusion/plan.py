"""One way to run a module's forward, valid for as long as its guard holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..chain.ops import Conv
from . import codegen
from .guard import Guard
from .nodes import Node, Untraceable, nodes_in
from .regions import Region, cut, drop_strays, exposed_nodes
from .segments import FrozenSegment, Segment
from .trace import Signature, Tracer


class AlwaysFused(nn.Module):
    """A module whose convs are all worth a chain, even those with one group."""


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
        self.frozen = frozen
        blocks = (block for block in module.modules() if isinstance(block, AlwaysFused))
        self.always_fused = {inner for block in blocks for inner in block.modules()}
        tracer = Tracer(is_left_plain, takes_linear=frozen)
        try:
            result = tracer.trace(module, signature)
        except Untraceable as refusal:
            self.obstacle = f"its forward is not traced, since {refusal}"
        else:
            drop_strays(tracer.nodes)
            # A frozen model has no gradients, and our own layers promise one chain.
            uncut = frozen or isinstance(module, AlwaysFused)
            exposed = set() if uncut else exposed_nodes(tracer.nodes, result)
            statements = self._statements(tracer.nodes, result, exposed)
            if self.segments:
                self.run = codegen.build(tracer.arguments, statements, result)
        self.guard = Guard(tracer.evidence)
        self.is_whole = not self.obstacle and tracer.last_untraced < 0
        """All the code that the forward runs was traced, so none of it changes a setting."""

    def _is_worthwhile(self, nodes: list[Node]) -> bool:
        """Dense convs alone gain only from freezing, which folds their norms."""
        return any(
            node.action.groups > 1 or self.frozen or node.owner in self.always_fused
            for node in nodes
            if isinstance(node.action, Conv)
        )

    def _statements(
        self, nodes: list[Node], result: Any, exposed: set[Node]
    ) -> list[codegen.Statement]:
        wanted = set(nodes_in(result))
        backwards: list[codegen.Statement] = []
        changed: set[Node | None] = set()
        for part in reversed(list(cut(nodes, exposed))):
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
                # A chain keeps its inputs for backward, even those that PyTorch would not.
                copies = {x: Node("clone", (x,)) for x in region.inputs if x.origin in changed}
                arguments = tuple(copies.get(x, x) for x in region.arguments)
                backwards.append((Node(segment, arguments), region.outputs))
                backwards += [(node, None) for node in copies.values()]
            else:
                self.dense[:0] = [node for node in part if isinstance(node.action, Conv)]
                backwards += [(node, None) for node in reversed(part)]
            wanted.update(read for node, _ in backwards[first:] for read in node.reads)
            changed.update(node.changed for node, _ in backwards[first:])
        return backwards[::-1]


def _accept_any_layout(outputs: list[Node], nodes: list[Node]) -> None:
    """With unusual strides, such as a transposed map's, a chain's layout may not be PyTorch's."""
    for node in nodes:
        recasts = any(isinstance(arg, torch.dtype) for arg in node.args) or node.kwargs
        if node.function == "view" and node.args[0] in outputs and not recasts:
            node.function = "reshape"
