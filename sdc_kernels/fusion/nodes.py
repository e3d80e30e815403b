"""What tracing records: one node for each call that a forward makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..chain.ops import Activation, Norm, Op, Role

_ASSIGNMENTS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem")
_ALIASING = {"chunk", "contiguous", "detach", "flatten", "getattr", "getitem", "narrow", "permute"}
_ALIASING |= {"reshape", "select", "split", "squeeze", "transpose", "unbind", "unsqueeze", "view"}


class Untraceable(BaseException):
    """A forward does something that a recording could not repeat. It then runs as written."""


class Place(NamedTuple):
    """Where a module keeps a tensor. Plans look there on each call, so they never go stale."""

    space: dict[str, Any]
    name: str


class View(NamedTuple):
    """Some channels of ``base``, laid out over the axes between the batch and the map."""

    base: Node
    channels: np.ndarray


@dataclass(eq=False)
class Node:
    """A call and its result. Without a function, it is an argument of the forward."""

    function: Callable[..., Any] | str | None = None
    """A string names a method of the first argument."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    owner: nn.Module | None = None
    """The module whose forward made the call."""

    # What a chain would make of the call.
    action: Op | Norm | Activation | None = None
    sources: tuple[Node, ...] = ()
    tensors: dict[Role, Place] = field(default_factory=dict)
    in_place: bool = False
    """The result overwrites the first source."""
    obstacle: str = ""
    """Why there is no action, where that is worth telling."""

    # Calls that compute nothing. They are made only if something outside a chain needs them.
    view: View | None = None
    place: Place | None = None
    size_of: tuple[Node, int] | None = None

    # What is known of the result.
    channels: int | None = None
    batch: Node | None = None
    """The 4-D argument whose batch size it has. None where not even its rank is known."""
    pooled: bool = False
    """Its maps are 1x1."""
    flat: bool = False
    """It is (N, C), and a chain holds it as (N, C, 1, 1)."""

    @property
    def lazy(self) -> bool:
        return bool(self.view or self.place or self.size_of)

    @property
    def is_tensor(self) -> bool:
        return self.function is None or self.action is not None or bool(self.view or self.place)

    @property
    def name(self) -> str:
        function = self.function
        return function if isinstance(function, str) else getattr(function, "__name__", "")

    @property
    def _target(self) -> Node | None:
        """The argument that the call writes to, whether or not a chain could take it."""
        # PyTorch's modules pass ``inplace`` by position.
        names = self.function.__code__.co_varnames if type(self.function) is FunctionType else ()
        named = dict(zip(names, self.args, strict=False)) | self.kwargs
        writes = self.in_place or self.name.endswith("_") or self.name in _ASSIGNMENTS
        written = self.reads if writes or named.get("inplace") else self.kwargs.get("out")
        return next(nodes_in(written), None)

    @property
    def origin(self) -> Node:
        """The earliest tensor that may share this one's memory."""
        node = self
        while earlier := node._target or (node.name in _ALIASING and next(iter(node.reads), None)):
            node = earlier
        return node

    @property
    def changed(self) -> Node | None:
        """The origin of the memory that the call writes to."""
        return target.origin if (target := self._target) else None

    @property
    def base(self) -> Node:
        return self.view.base if self.view else self

    @property
    def reads(self) -> list[Node]:
        return list(nodes_in((self.args, self.kwargs)))


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(item)
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
