"""Rewrites a graph so that each region that is worth a chain is one call."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from ...torch_private import GET_DATA
from .cutting import cut, is_anchor
from .regions import Region
from .rules import recognise
from .segments import FrozenSegment, Segment
from .steps import Step

_WATCHERS = ("register_hook", "retain_grad", "grad", GET_DATA)
_LIBRARIES = ("torch", "_operator", "math", "builtins", "sdc_kernels", "sdc_models")


def _shows_its_reads(step: Step) -> bool:
    """Whether other code gets the tensors, and may ask for their gradients as Grad-CAM does."""
    node = step.node
    is_foreign = node.op == "call_function" and step.package not in _LIBRARIES
    return node.op == "output" or is_foreign or step.name in _WATCHERS


class Match:
    """The chains of a graph.

    Args:
        held: The placeholders that a frozen model owns.
        whole_gradients: False lets one chain both return a tensor and go on from it.
        compiled: Whether a compiler will trace the result.
    """

    def __init__(
        self,
        graph: fx.Graph,
        held: set[fx.Node],
        whole_gradients: bool = True,
        compiled: bool = False,
    ) -> None:
        self.source = graph
        self.segments: list[Segment] = []
        self.left: list[tuple[Step, str]] = []
        """The calls that run in PyTorch, each with the reason."""
        steps = recognise(graph, held, compiled)
        self._constants = {step.node for step in steps if step.held} - held
        shown = {read.origin for step in steps if _shows_its_reads(step) for read in step.reads}
        changing = shown | {step for step in steps if step.node.op in ("placeholder", "get_attr")}
        changing |= {step.origin for step in steps if step.aside and step.writes}
        for part in reversed(cut(steps, shown if whole_gradients else set())):
            if isinstance(part, Step):  # It may change what it reads.
                changing.update(read.origin for read in part.reads)
                if part.node.op != "output":
                    self.left.append((part, _reason(part)))
            elif any(map(is_anchor, part)):
                region = Region(part)
                folds = region.tensors[0].held and not region.dropouts
                self.segments.append((FrozenSegment if folds else Segment)(region, changing))
            else:
                self.left += [(step, _DENSE) for step in reversed(part) if step.conv]
        self.segments.reverse()
        self.left.reverse()

    def rewritten(self, bundled: bool = False) -> fx.Graph:
        """``bundled`` takes all inputs as one tuple, which is quicker where there are hundreds."""
        graph = fx.Graph()
        bundle = graph.placeholder("inputs") if bundled else None
        places = enumerate(self.source.find_nodes(op="placeholder") if bundled else ())
        inputs = {node: index for index, node in places}
        copies: dict[Any, Any] = {None: None}

        def copy_of(node: Any) -> fx.Node:
            if node in self._constants and node not in copies:  # No chain has folded it.
                copies[node] = graph.node_copy(node, copy_of)
            elif node not in copies:
                copies[node] = graph.call_function(operator.getitem, (bundle, inputs[node]))
            return copies[node]

        ends = {segment.region.nodes[-1]: segment for segment in self.segments}
        skipped = {*inputs, *(node for segment in self.segments for node in segment.region.nodes)}
        skipped |= self._constants
        for node in self.source.nodes:
            if node not in skipped:
                copies[node] = graph.node_copy(node, copy_of)
            elif segment := ends.get(node):
                others = list(dict.fromkeys(a for a in segment.arguments if a not in inputs))
                places = enumerate(others, len(inputs))
                call = _caller(segment, inputs | {node: index for index, node in places})
                outputs = graph.call_function(call, (bundle or (), *map(copy_of, others)))
                for index, step in enumerate(segment.region.outputs):
                    copies[step.node] = graph.call_function(operator.getitem, (outputs, index))
                    copies[step.node].meta.update(step.node.meta)
                for step in segment.region.afterwards:
                    same = step.returns and copy_of(step.returns.node)
                    copies[step.node] = same or graph.node_copy(step.node, copy_of)
        return graph


def _caller(segment: Segment, places: dict[Any, int]) -> Callable[..., Any]:
    pick = operator.itemgetter(*map(places.__getitem__, segment.arguments), 0)

    def chain(inputs: tuple[Any, ...], *others: Any) -> Any:
        return segment(pick(inputs + others)[:-1])  # With one index, it would give no tuple.

    return chain


_DENSE = "no depthwise or grouped conv can share its chain, and PyTorch runs dense convs well"


def _reason(step: Step) -> str:
    if step.obstacle:
        return step.obstacle
    if step.in_place:
        return "it overwrites a tensor from outside its chain; write it out of place"
    if step.drops:
        return "it would gain nothing at the edge of a chain"
    if step.links or step.view:
        return "its input was flattened or reshaped in an earlier chain"
    return f"chains have no {step.name}, or none of this form"
