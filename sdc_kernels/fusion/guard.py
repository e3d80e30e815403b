"""The facts that a trace relied on, checked before each call in a few C-level loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import nn

from .nodes import Place

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_shape = operator.attrgetter("shape")


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _HOOKS]


def snapshot(value: Any) -> Any:
    """A copy that equals ``value`` for as long as nobody changes a container in it."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) is list:
        return [snapshot(item) for item in value]
    if type(value) is tuple and any(isinstance(item, list | dict) for item in value):
        return tuple(snapshot(item) for item in value)
    return value


class Fact(NamedTuple):
    """``read(key) == value``."""

    read: Callable[[Any], Any]
    key: Any
    value: Any


class Fetch:
    """Looks tensors up where their modules keep them."""

    def __init__(self, places: Iterable[Place]) -> None:
        places = list(places)
        self.spaces = [place.space for place in places]
        self.names = [place.name for place in places]

    def __call__(self) -> list[Any]:
        return list(map(dict.get, self.spaces, self.names))


class Evidence:
    """Collects facts while a forward is traced."""

    def __init__(self) -> None:
        self.facts: dict[Hashable, Fact] = {}
        self.places: dict[Hashable, Place] = {}
        self.weights: list[Place] = []
        self.unhooked: list[nn.Module] = []

    def read(self, space: dict[str, Any], name: str) -> Any:
        return self.observe(id(space), space.get, name)

    def observe(self, subject: Hashable, read: Callable[[Any], Any], key: Hashable) -> Any:
        value = read(key)
        if (subject, key) not in self.facts:
            self.facts[subject, key] = Fact(read, key, snapshot(value))
        return value

    def locate(self, space: dict[str, Any], name: str) -> Place | None:
        """Relies on the type of a tensor, or on there being none, but not on which one it is."""
        place = self.places[id(space), name] = Place(space, name)
        return None if space[name] is None else place

    def weight_shape(self, place: Place) -> tuple[int, ...]:
        self.weights.append(place)
        return tuple(place.space[place.name].shape)

    def is_hooked(self, module: nn.Module) -> bool:
        hooks = hooks_of(module)
        if any(hooks):
            self.facts[id(module), "hooks"] = Fact(any, hooks, True)
        else:
            self.unhooked.append(module)
        return any(hooks)


class Guard:
    def __init__(self, evidence: Evidence) -> None:
        self.facts = list(evidence.facts.values())
        self.reads = [fact.read for fact in self.facts]
        self.keys = [fact.key for fact in self.facts]
        self.values = [fact.value for fact in self.facts]
        self.hooks = [hooks for module in evidence.unhooked for hooks in hooks_of(module)]
        self.tensors, self.weights = Fetch(evidence.places.values()), Fetch(evidence.weights)
        self.types = list(map(type, self.tensors()))
        self.shapes = list(map(_shape, self.weights()))

    def holds(self) -> bool:
        try:
            return (
                list(map(operator.call, self.reads, self.keys)) == self.values
                and not any(self.hooks)
                and list(map(type, self.tensors())) == self.types
                and list(map(_shape, self.weights())) == self.shapes
            )
        except (RuntimeError, ValueError):  # A number became a tensor or an array.
            return False
