"""Runs a captured graph with its chains fused, and a frozen model's graphs without their guards."""

import contextvars
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ..chain.call import autocast_dtype
from ..copying import parts_of
from ..torch_private import tree_flatten, tree_unflatten, versions_of
from .capture.common import MISSED, Captured, signature_of
from .match.graphs import Match
from .match.segments import FrozenSegment
from .ownership import AlwaysFused

REPLAYS_KEPT = 64
_pure_runs = contextvars.ContextVar[list[Any] | None]("pure runs", default=None)
"""Collects each run of a frozen graph that changed no tensor or object that it was given."""


class FusedGraph:
    """Called with a value for each placeholder. A frozen one folds the module's own tensors."""

    def __init__(self, captured: Captured, module: nn.Module, frozen: bool) -> None:
        own = set(map(id, [*module.parameters(), *module.buffers()])) if frozen else ()
        self._is_own = [id(value) in own for value in captured.inputs]
        placeholders = captured.graph.find_nodes(op="placeholder")
        self._own_nodes = list(itertools.compress(placeholders, self._is_own))
        # A frozen model has no gradients, and our own layers promise one chain.
        whole_gradients = not (frozen or isinstance(module, AlwaysFused))
        self.match = Match(captured.graph, set(self._own_nodes), whole_gradients)
        self._run = fx.GraphModule(captured.attributes, self.match.rewritten(bundled=True)).forward
        self._frozen, self._is_pure = frozen, captured.is_pure
        self._folded: tuple[list[Any], list[int] | None] = [], None

    def __call__(self, *values: Any) -> Any:
        if not self._frozen:
            return self._run(values)
        own = list(itertools.compress(values, self._is_own))
        versions, runs = versions_of(own), _pure_runs.get()
        if versions != self._folded[1] or not all(map(operator.is_, own, self._folded[0])):
            tensors = dict(zip(self._own_nodes, own, strict=True))
            for segment in self.match.segments:
                if isinstance(segment, FrozenSegment):
                    segment.fold(tensors)
            self._folded = own, versions
        before, outputs = runs is not None and versions_of(values), self._run(values)
        if runs is not None and self._is_pure and versions_of(values) == before:
            runs.append((self._run, values, outputs, own))
        return outputs


def _describe(value: Any) -> Any:
    """All that a graph can depend on in a tensor."""
    return value.shape, value.stride(), value.dtype, value.device, autocast_dtype(value.device.type)


def _picker(values: Sequence[Any], among: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Gives ``values`` again, with a successor for each that came from ``among``."""
    places = {id(item): index for index, item in enumerate(among)}
    kept = tuple(None if id(value) in places else value for value in values)
    picks = (places.get(id(value), index) for index, value in enumerate(values, len(among)))
    pick = operator.itemgetter(*picks, 0)
    return lambda fresh: pick(tuple(fresh) + kept)[:-1]


def _replay_of(run: Any, module: nn.Module, tensors: list[Tensor], result: Any) -> Any:
    """None if the graph reads a global tensor, or the result is not just the graph's tensors."""
    (graph, values, outputs, own), (leaves, structure) = run, tree_flatten(result)
    strays = {id(x) for x in values if isinstance(x, Tensor)} - set(map(id, own + tensors))
    if strays and strays - parts_of(module).keys():
        return None
    inputs = _picker(values, tensors)
    if outputs is result:
        return lambda given: graph(inputs(given))
    made, results = {id(x) for x in outputs if isinstance(x, Tensor)}, _picker(leaves, outputs)
    if len(made) < len(outputs) or made != {id(leaf) for leaf in leaves if leaf is not None}:
        return None
    return lambda given: tree_unflatten(results(graph(inputs(given))), structure)


class Replays:
    """Remembers which graph served which arguments, if only its forward can reach a module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.known: dict[Any, Callable[..., Any] | None] = {}
        self.is_unchanged = True
        """Every call so far ran one graph, which left the model as it was."""

    def run(self, guarded: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        key = signature_of(args, kwargs, tensors, _describe, (type(None), bool, int, float, str))
        if self.is_unchanged and (replay := self.known.get(key)):
            return replay(tensors)
        token = _pure_runs.set(runs := list[Any]())
        try:
            result = guarded(args, kwargs)
        finally:
            _pure_runs.reset(token)
        self.is_unchanged &= result is not MISSED and len(runs) == 1
        if len(self.known) >= REPLAYS_KEPT:
            self.known.clear()
        if self.is_unchanged and key and key not in self.known:
            self.known[key] = _replay_of(runs[0], self.module, tensors, result)
        return result
