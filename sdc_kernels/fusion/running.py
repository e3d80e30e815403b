"""Runs a captured graph with its chains fused, and a frozen model's graphs without their guards."""

import contextvars
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..chain.call import autocast_dtype
from ..runtime.operands import ORDINARY
from ..torch_private import tree_flatten, tree_unflatten, version_of
from .capture.common import MISSED, Captured
from .match.graphs import Match
from .match.segments import FrozenSegment
from .ownership import AlwaysFused

REPLAYS_KEPT = 64
_CONSTANTS = types.NoneType, bool, int, float, str
_pure_runs = contextvars.ContextVar[list[Any] | None]("pure runs", default=None)
"""Collects the function, inputs and outputs of each frozen graph that left its model as it was."""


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
        versions = list(map(version_of, own))
        if versions != self._folded[1] or not all(map(operator.is_, own, self._folded[0])):
            tensors = dict(zip(self._own_nodes, own, strict=True))
            for segment in self.match.segments:
                if isinstance(segment, FrozenSegment):
                    segment.fold(tensors)
            self._folded = own, versions
        outputs, runs = self._run(values), _pure_runs.get()
        if runs is not None and self._is_pure and list(map(version_of, own)) == versions:
            runs.append((self._run, values, outputs))
        return outputs


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """All that a graph can depend on in an argument, or None if that cannot be told."""
    kind = type(value)
    if kind in ORDINARY and value.layout is torch.strided and not value.is_nested:
        # A graph has one input for a tensor that is passed twice.
        is_repeat = id(value) in map(id, tensors)
        tensors.append(value)
        place = (device := value.device), autocast_dtype(device.type)
        return None if is_repeat else (value.shape, value.stride(), value.dtype, place)
    if kind is tuple or kind is list:
        items = [_describe(item, tensors) for item in value]
        return None if None in items else (kind, *items)
    return (kind, value) if kind in _CONSTANTS else None


def _picker(values: Sequence[Any], among: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Gives ``values`` again, with a successor for each that came from ``among``."""
    places = {id(item): index for index, item in enumerate(among)}
    kept = tuple(None if id(value) in places else value for value in values)
    picks = (places.get(id(value), index) for index, value in enumerate(values, len(among)))
    pick = operator.itemgetter(*picks, 0)
    return lambda fresh: pick(tuple(fresh) + kept)[:-1]


def _replay_of(run: Any, tensors: list[Tensor], result: Any) -> Callable[..., Any] | None:
    """None unless the result is just the graph's tensors and constants, in plain containers."""
    (graph, values, outputs), (leaves, structure) = run, tree_flatten(result)
    inputs = _picker(values, tensors)
    if outputs is result:
        return lambda given: graph(inputs(given))
    made, results = set(map(id, outputs)), _picker(leaves, outputs)
    is_plain = all(id(leaf) in made or type(leaf) in _CONSTANTS for leaf in leaves)
    if not is_plain or not ORDINARY.issuperset(map(type, outputs)):
        return None
    return lambda given: tree_unflatten(results(graph(inputs(given))), structure)


class Replays:
    """Remembers which graph served which arguments, if only its forward can reach a module."""

    def __init__(self) -> None:
        self.known: dict[Any, Callable[..., Any] | None] = {}
        self.is_unchanged = True
        """Every call so far ran one graph, which left the model as it was."""

    def run(self, guarded: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        key = _describe((*args, *kwargs.values()), tensors), *kwargs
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
        if self.is_unchanged and key[0] and key not in self.known:
            self.known[key] = _replay_of(runs[0], tensors, result)
        return result
