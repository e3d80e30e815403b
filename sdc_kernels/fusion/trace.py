"""Records a module's forward as a list of nodes, inlining each child that can be traced."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from . import rules, views
from .guard import ORDINARY
from .nodes import Node, Untraceable, nodes_in
from .sandbox import Sandbox
from .symbols import CONSTANTS, Symbol, unwrap

Signature = tuple[Any, ...]
"""The description of all of a call's arguments, then the names of those given by keyword."""
_MAY_CHANGE = "it reads a value that a hook or an untraced child may change"


def describe_arguments(value: Any, tensors: list[Tensor]) -> Any:
    """All that a trace may rely on in its arguments, or None if it cannot take them.

    A 4-D tensor is described by its channel count, and any other by 0. Each is added to the list.
    """
    kind = type(value)
    if kind in ORDINARY:
        if value.layout is not torch.strided or value.is_nested:
            return None
        tensors.append(value)
        return operator.index(value.size(1)) if value.dim() == 4 else 0
    if kind is tuple or kind is list:
        items = [describe_arguments(item, tensors) for item in value]
        return None if None in items else (kind, *items)
    return (kind, value) if kind in CONSTANTS else None


def _drops_nothing(
    input: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> bool:
    return 0 <= p <= 1 and (p == 0 or training is False)


def _holds_container(value: Any) -> bool:
    kind = type(value)
    return any(map(_holds_container, value)) if kind is tuple else issubclass(kind, list | dict)


def _is_stock_layer(module: nn.Module) -> bool:
    """Its settings are taken to hold for a whole forward, or no conv after a hook could fuse."""
    return type(module).forward.__module__.startswith("torch.nn.")


def _is_unknown_result(node: Node) -> bool:
    """Whether this might be None, True or False, which ``is`` would tell from its symbol."""
    if node.function is operator.getitem and not node.is_tensor:
        return isinstance(node.args[0], Node) and _is_unknown_result(node.args[0])
    is_flag = node.name.startswith("is_") or node.name in ("allclose", "equal", "item")
    return is_flag or isinstance(node.function, nn.Module)


@dataclass
class _Frame:
    """One module's forward, while it is being traced."""

    owner: nn.Module | None
    first: int
    """The index of its first node."""
    holds_shared: bool = False
    """It has a copy of a list, a dict or a closure's variable."""


class Tracer(Sandbox):
    def __init__(self, is_left_plain: Callable[[nn.Module], bool], takes_linear: bool) -> None:
        super().__init__()
        self.is_left_plain, self.takes_linear = is_left_plain, takes_linear
        self.arguments: list[Node] = []
        self.nodes: list[Node] = []
        self.frame = _Frame(None, 0)
        self.last_untraced = -1
        """The index of the latest call to an untraced child, whose code may do anything."""

    def trace(self, module: nn.Module, signature: Signature) -> Any:
        """Returns the forward's result, with nodes for tensors."""
        values, names = self._symbols(signature[0]), signature[1:]
        positional = len(values) - len(names)
        args, named = values[:positional], dict(zip(names, values[positional:], strict=True))
        self.evidence.read_class(module)
        forward = self._member(type(module).__mro__, "forward")
        return unwrap(self._inline(module, lambda: self.bind(forward, module), args, named))

    def _symbols(self, description: Any) -> Any:
        if isinstance(description, int):
            node = Node()
            if description > 0:
                node.channels, node.batch = description, node
            self.arguments.append(node)
            return Symbol(self, node)
        kind, *items = description
        return self.admit(kind(map(self._symbols, items))) if kind in (tuple, list) else items[0]

    def setting(self, value: Any, holder: Any) -> Any:
        """The guard is checked before the forward, so it misses what a child or a hook then sets.

        A module that would read such a value is called instead, and so reads it at the right time.
        """
        shared = _holds_container(value)
        if shared or type(value) in CONSTANTS:
            self.frame.holds_shared |= shared or type(holder) is CellType
            own = holder is self.frame.owner and value is not None and not shared
            private = own and _is_stock_layer(holder)
            if self.last_untraced >= (self.frame.first if private else 0):
                raise Untraceable(_MAY_CHANGE)
        return self.admit(value)

    def add(self, node: Node) -> Symbol:
        node.owner = self.frame.owner
        self.nodes.append(node)
        return Symbol(self, node.sources[0] if node.in_place else node)

    def record(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = rules.name_of(function)
        given, named = unwrap((args, kwargs))
        with contextlib.suppress(views.Unfit):
            if name in rules.DROPOUTS and rules.attempt(_drops_nothing, *given, **named):
                return args[0] if args else kwargs["input"]
            if name in views.SPLITS and args:
                widths = rules.attempt(views.SPLITS[name], *given, **named)
                edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
                return tuple(args[0][:, start:stop] for start, stop in edges)
        if name == "linear" and not self.takes_linear:
            name = ""
        found = rules.recognise(name, given, named, self.evidence)
        return self.add(Node(function, given, named, **found))

    def _inline(
        self, module: nn.Module, find_forward: Callable[[], Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        outer, first = (self.frame, self.tests_none), len(self.nodes)
        self.frame, self.tests_none = _Frame(module, first), False
        try:
            result = find_forward()(*args, **kwargs)
            if self.frame.holds_shared and self.last_untraced >= first:
                raise Untraceable(_MAY_CHANGE)
            if self.tests_none:
                seen = [*nodes_in(unwrap((args, kwargs))), *self.nodes[first:]]
                if any(map(_is_unknown_result, seen)):
                    raise Untraceable("it may ask whether a result is None, True or False")
            return result
        except Exception as error:
            raise Untraceable(f"tracing it raised {type(error).__name__}: {error}") from error
        finally:
            self.frame, self.tests_none = outer

    def _obstacle(self, module: nn.Module) -> str:
        if self.evidence.is_hooked(module):
            return "it has a hook"
        if type(module).__call__ is not nn.Module.__call__:
            return "it defines __call__"
        self.evidence.read(vars(module), "forward")
        self.evidence.read_class(module)
        return "it is not fused" if self.is_left_plain(module) else ""

    def call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        obstacle = self._obstacle(module)
        facts, first = self.evidence.facts, len(self.nodes)
        known = len(facts)
        if not obstacle:
            try:
                return self._inline(module, lambda: self.attribute(module, "forward"), args, kwargs)
            except Untraceable as refusal:
                obstacle = f"its forward is not traced, since {refusal}"
            # Calling the child is right whatever it read, so none of that needs guarding.
            del self.nodes[first:]
            while len(facts) > known:
                facts.popitem()
        if _holds_container((args, tuple(kwargs.values()))):
            raise Untraceable("it hands a list or dict to a child that is not traced")
        self.last_untraced = first
        return self.add(Node(module, unwrap(args), unwrap(kwargs), obstacle=obstacle))
