"""One step for each node of a graph: what is known of its result, and what a chain makes of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ...chain.ops import Activation, Norm, Op, Role
from ...runtime.operands import ORDINARY
from ...runtime.statistics import Running
from ...torch_private import hint_of, is_traced, tree_flatten
from ..ownership import OWNER, Owner

Found = dict[str, Any]
"""The fields of a step that a rule has worked out."""
_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}
"""Strides decide which, and a fake tensor's may not be the real ones."""


class Unfit(Exception):
    """A chain cannot take this call. The message, if any, is for ``explain``."""


def need(condition: Any, reason: str = "") -> None:
    if not condition:
        raise Unfit(reason)


class View(NamedTuple):
    """Some channels of ``base``, laid out over the axes between the batch and the map."""

    base: Step
    channels: np.ndarray


@dataclass(eq=False)
class Step:
    node: fx.Node
    name: str
    reads: list[Step]

    # What a chain would make of the call.
    action: Op | Norm | Activation | None = None
    sources: tuple[Step, ...] = ()
    tensors: dict[Role, Step] = field(default_factory=dict)
    running: Running | None = None
    """Holds steps in place of tensors. Set for a norm that takes batch statistics."""
    prelude: Step | None = None
    """The call just before, which the action includes: a padding, or the count of a batch."""
    returns: Step | None = None
    """The step whose very tensor the call returns. With an action, it works in place."""
    obstacle: str = ""
    """Why there is no action, where that is worth telling."""

    # Calls that compute no map. They are made only if something outside a chain needs them.
    view: View | None = None
    parts: list[np.ndarray] = field(default_factory=list)
    """The channels of each piece, if the call splits its view."""
    number: Any = None
    """A size or a setting, or a tuple of them, which may be symbolic."""

    # What is known of the result.
    sizes: tuple[Any, ...] | None = None
    """Known for all tensors that Dynamo met, and for weights."""
    strides: tuple[Any, ...] = ()
    dtype: torch.dtype | None = None
    is_map: bool = False
    channels: int | None = None
    pooled: bool = False
    """Its maps are 1x1."""
    flat: bool = False
    """It is (N, C), and a chain holds it as (N, C, 1, 1)."""
    held: bool = False
    """It is a frozen model's own tensor."""
    shares: Step | None = None
    """The earliest other step whose memory this one may share."""

    @property
    def owner(self) -> Owner:
        return self.node.meta.get(OWNER) or Owner()

    @property
    def lazy(self) -> bool:
        return self.view is not None or self.number is not None

    @property
    def in_place(self) -> bool:
        return self.action is not None and self.returns is not None

    @property
    def base(self) -> Step:
        return self.view.base if self.view else self

    @property
    def origin(self) -> Step:
        return self.shares or self

    @property
    def hints(self) -> tuple[int, ...] | None:
        """The sizes at capture. Each call checks the real ones again."""
        return self.sizes and tuple(map(hint_of, self.sizes))

    def learn(self) -> None:
        """Takes in what the capture knows of the result."""
        example: Any = self.node.meta.get("example_value")
        items = example if isinstance(example, tuple) else [example]
        if items and all(isinstance(n, _NUMBERS) and hint_of(n) is not None for n in items):
            self.number = example
        elif self.node.meta.get("channels"):
            self.is_map, self.channels = True, self.node.meta["channels"]
        elif _is_dense(example) and None not in (hints := tuple(map(hint_of, example.shape))):
            self.sizes, self.strides = tuple(example.shape), example.stride()
            self.dtype = example.dtype
            if example.dim() == 4 and example.is_floating_point() and all(hints[1:]):
                known = [size if type(size) is int else None for size in self.sizes]
                self.is_map, self.pooled = True, known[2:] == [1, 1]
                self.channels = known[1] or self.channels
        elif example is not None:
            self.sizes = ()

    def find_shared_memory(self) -> None:
        """Call once the rules have run."""
        if self.action is not None:
            return
        memory = _storages(self.node)
        for read in self.reads:
            theirs = _storages(read.node)
            if memory is None or theirs is None or memory & theirs or self.name in _VIEW_OR_COPY:
                self.shares = read.origin
                return


def _is_dense(example: Any) -> bool:
    is_plain = type(example) in ORDINARY or is_traced(example)
    return is_plain and example.layout is torch.strided and not example.is_nested


def _storages(node: fx.Node) -> set[int] | None:
    """None where they are not known."""
    if node.meta.get("example_value") is None:
        return None
    tensors = [t for t in tree_flatten(node.meta["example_value"])[0] if isinstance(t, Tensor)]
    return {id(t.untyped_storage()) for t in tensors} if all(map(_is_dense, tensors)) else None
