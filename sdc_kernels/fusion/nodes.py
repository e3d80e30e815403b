"""What tracing records: one node for each call that a forward makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..chain import Activation, Norm, Op, Role

_ASSIGNMENTS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem")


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
    def changed(self) -> Node | None:
        """The tensor whose memory the call writes to, whether or not a chain could take it."""
        writes = self.in_place or self.name.endswith("_") or self.name in _ASSIGNMENTS
        if not (writes or self.kwargs.get("inplace")):
            return None
        return next((node.base for node in self.reads), None)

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
