"""One step for each node of a graph: what is known of its result, and what a chain makes of it.

A chain holds only (N, C, H, W) maps. A step's ``axes`` say how its tensor lies in one, with a
letter for each dimension: "nchw", "nhwc", "ncw" for a sequence, or "nc". A missing axis has size 1,
"p" stands for "h" and "w" flattened, and "c" repeats where a view has split the channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...chain.building import Action, link_for
from ...chain.ops import Conv, Link, Role
from ...runtime.operands import ORDINARY
from ...runtime.statistics import Running
from ...torch_private import hint_of, is_traced, tree_flatten
from ..ownership import Owner

Found = dict[str, Any]
"""The fields of a step that a rule has worked out."""
Adapter = Callable[[Tensor], Tensor]
_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}
"""Strides decide which, and a fake tensor's may not be the real ones."""
_NO_MAP = "its input is no batch of maps or sequences"


class Unfit(Exception):
    """A chain cannot take this call. The message, if any, is for ``explain``."""


def need(condition: Any, reason: str = "") -> None:
    if not condition:
        raise Unfit(reason)


class View(NamedTuple):
    """Some channels of ``base``, laid out over a step's "c" axes."""

    base: Step
    channels: np.ndarray


@dataclass(eq=False)
class Step:
    node: fx.Node
    name: str
    reads: list[Step]
    owner: Owner = field(default_factory=Owner)
    position: int = 0
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The call's, with steps in place of nodes."""
    readers: list[Step] = field(default_factory=list)

    # What a chain would make of the call.
    links: tuple[Link, ...] = ()
    """They number the step's sources from 0, and count back from -1 to each other."""
    sources: tuple[Step, ...] = ()
    tensors: dict[Role, Step] = field(default_factory=dict)
    """A weight is the first link's, and a scale or a shift the last's."""
    adapters: dict[Role, Adapter] = field(default_factory=dict)
    """For the tensors that are not yet as the link takes them."""
    running: Running | None = None
    """Holds steps in place of tensors. Set for a norm that takes batch statistics."""
    size: tuple[Any, ...] = ()
    """Where a Resize's varies from call to call, its two sides, as numbers or steps."""
    preludes: tuple[Step, ...] = ()
    """The calls just before, which the links include, such as a padding."""
    margins: tuple[int, ...] = ()
    """What a slice cut from the end of each dimension, and so remains in its strides."""
    returns: Step | None = None
    """The step whose very tensor the call returns. With links, it works in place."""
    obstacle: str = ""
    """Why there are no links, where that is worth telling."""

    # Calls that compute no map. They are made only if something outside a chain needs them.
    view: View | None = None
    parts: list[np.ndarray] = field(default_factory=list)
    """The channels of each piece, if the call splits its view."""
    number: Any = None
    """A size or a setting, or a tuple of them, which may be symbolic."""
    gate: Step | None = None
    """The 1x1 maps that the call expands."""

    # Calls that need no map, and so run ahead of the chain in whose midst they are.
    aside: bool = False
    writes: bool = False
    """It changes its first argument."""
    draws: bool = False
    """It takes random numbers, or its values are arbitrary."""

    # Inputs of a chain that stand for no call.
    recasts: Step | None = None
    """The step whose tensor this is, seen with other axes."""
    recast: dict[Any, Step] = field(default_factory=dict)
    mask: Adapter | None = None
    """Makes a dropout's mask out of ones."""

    # What is known of the result.
    sizes: tuple[Any, ...] | None = None
    """Known for all tensors that Dynamo met, and for weights."""
    strides: tuple[Any, ...] = ()
    dtype: torch.dtype | None = None
    device: str = ""
    axes: str = ""
    channels: int | None = None
    plane: tuple[Any, ...] = ()
    """The height and width of its maps, where sizes are known."""
    pooled: bool = False
    """Its maps are 1x1."""
    held: bool = False
    """It is a frozen model's own tensor, or follows from those alone."""
    shares: Step | None = None
    """The earliest other step whose memory this one may share."""

    @property
    def package(self) -> str:
        return (getattr(self.node.target, "__module__", None) or "torch").partition(".")[0]

    @property
    def is_map(self) -> bool:
        return self.axes.count("c") == 1

    @property
    def conv(self) -> Conv | None:
        return op if self.links and isinstance(op := self.links[-1].op, Conv) else None

    @property
    def drops(self) -> bool:
        return any(source.mask for source in self.sources)

    @property
    def lazy(self) -> bool:
        return self.view is not None or self.number is not None or self.gate is not None

    @property
    def in_place(self) -> bool:
        return bool(self.links) and self.returns is not None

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

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.node.meta.get("example_value"), nn.Parameter)

    @property
    def has_floats(self) -> bool:
        return bool(self.dtype and self.dtype.is_floating_point and all((self.hints or ())[1:]))

    def learn(self) -> None:
        """Takes in what the capture knows of the result."""
        meta = self.node.meta
        example: Any = meta.get("example_value")
        items = example if isinstance(example, tuple) else [example]
        self.device = meta.get("device") or next((r.device for r in self.reads if r.device), "")
        if items and all(isinstance(n, _NUMBERS) and hint_of(n) is not None for n in items):
            self.number = example
        elif meta.get("channels"):
            self.axes, self.channels = "nchw", meta["channels"]
        elif is_dense(example) and None not in map(hint_of, example.shape):
            self.sizes, self.strides = tuple(example.shape), example.stride()
            self.dtype, self.device = example.dtype, example.device.type
            self.take_axes("nchw" if example.dim() == 4 and self.has_floats else "")
        elif example is not None:
            self.sizes = ()

    def take_axes(self, axes: str) -> None:
        self.axes = axes
        if self.sizes and axes:
            sizes = dict(zip(axes, self.sizes, strict=True))
            plane = sizes.get("h", 1), sizes.get("w", 1)
            self.plane = self.sources[0].plane if "p" in axes else plane
            self.pooled = all(map(is_one, self.plane))
            if self.is_map and type(sizes["c"]) is int:
                self.channels = sizes["c"]

    def find_shared_memory(self) -> None:
        """Call once the rules have run."""
        if self.links:
            return
        memory = _storages(self.node)
        for read in self.reads:
            theirs = _storages(read.node)
            if memory is None or theirs is None or memory & theirs or self.name in _VIEW_OR_COPY:
                self.shares = read.origin
                return


def is_dense(example: Any) -> bool:
    is_plain = type(example) in ORDINARY or is_traced(example)
    return is_plain and example.layout is torch.strided and not example.is_nested


def _storages(node: fx.Node) -> set[int] | None:
    """None where they are not known."""
    if node.meta.get("example_value") is None:
        return None
    tensors = [t for t in tree_flatten(node.meta["example_value"])[0] if isinstance(t, Tensor)]
    return {id(t.untyped_storage()) for t in tensors} if all(map(is_dense, tensors)) else None


def is_one(size: Any) -> bool:
    """On every call, that is."""
    return type(size) is int and size == 1


def is_fixed(sizes: Sequence[Any]) -> bool:
    """Whether they are known, and the same on every call."""
    return bool(sizes) and all(type(size) is int for size in sizes)


def always_equal(first: Any, second: Any) -> bool:
    """Comparing symbolic sizes makes Dynamo guard the answer."""
    return hint_of(first) == hint_of(second) and bool(first == second)


def setting(value: Any) -> Any:
    """A float that Dynamo made symbolic, which it then guards."""
    return float(value.number) if isinstance(value, Step) else value


def present(**tensors: Step | None) -> dict[str, Step]:
    return {role: tensor for role, tensor in tensors.items() if tensor is not None}


def seen_as(x: Step, axes: str, channels: int | None = None, plane: tuple[Any, ...] = ()) -> Step:
    """The tensor with these axes, and with its one channel repeated if ``channels`` are given.

    ``plane`` is what a "p" stands for. A chain can do so only to its inputs.
    """
    if x.axes == axes and not channels:
        return x
    plane = plane if "p" in axes and is_fixed(plane) else ()
    if x.sizes is None:
        need(not x.axes, _NO_MAP)
        x.axes = axes  # Each call checks the rank.
        return x
    need(len(x.sizes) == len(axes) and x.has_floats, _NO_MAP)
    if "p" in axes and not channels:
        need(plane and always_equal(x.sizes[axes.index("p")], math.prod(plane)), _NO_MAP)
    if (key := (axes, channels, plane)) not in x.recast:
        step = Step(x.node, x.name, [x], recasts=x, shares=x.origin, sizes=x.sizes, dtype=x.dtype)
        step.take_axes(axes.replace("p", "w"))
        step.channels = channels or step.channels
        if plane:
            step.axes, step.plane = axes, plane
        x.recast[key] = step
    return x.recast[key]


def follow(action: Action | list[Link], *sources: Step, **changes: Any) -> Found:
    """A result that is like its first source, but for ``changes``."""
    need(all(isinstance(source, Step) for source in sources))
    need(all(source.is_map for source in sources), _NO_MAP)
    links = action if isinstance(action, list) else [link_for(action, tuple(range(len(sources))))]
    known = {name: getattr(sources[0], name) for name in ("axes", "channels", "pooled")}
    return {"links": tuple(links), "sources": sources, **known, **changes}


def alike(*steps: Step) -> list[Step]:
    """The operands of one call, with the axes of the one that a chain made last."""
    need(all(isinstance(step, Step) for step in steps))
    leader = max(steps, key=lambda step: (step.is_map, bool(step.base.links), step.position))
    need(leader.is_map, _NO_MAP)
    return [seen_as(step, leader.axes, plane=leader.plane) for step in steps]
