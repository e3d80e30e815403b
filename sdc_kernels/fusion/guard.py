"""The facts that a trace relied on, checked before each call in a few C-level loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .nodes import Place, Untraceable

ORDINARY = frozenset({Tensor, nn.Parameter})
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_shape = operator.attrgetter("shape")


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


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
    """Looks up what is now in each of these places."""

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
        self.homes: dict[int, Place] = {}
        """Where the dicts that hold those tensors are kept."""
        self.weights: list[Place] = []
        self.unhooked: list[nn.Module] = []

    def read(self, space: dict[str, Any], name: str) -> Any:
        return self.observe(id(space), space.get, name)

    def read_presence(self, space: dict[str, Any], name: str) -> None:
        """``read`` cannot tell a missing name from one that holds None."""
        self.observe((id(space), "presence"), space.__contains__, name)

    def observe(self, subject: Hashable, read: Callable[[Any], Any], key: Hashable) -> Any:
        value = read(key)
        if (subject, key) not in self.facts:
            self.facts[subject, key] = Fact(read, key, snapshot(value))
        return value

    def locate(self, module: nn.Module, name: str) -> Place | None:
        """Relies on the type of a tensor, or on there being none, but not on which one it is."""
        space = vars(module)
        for home in ("_parameters", "_buffers"):
            if name in space[home]:
                self.homes[id(space[home])] = Place(space, home)
                space = space[home]
                break
        place = self.places[id(space), name] = Place(space, name)
        if name not in space or type(space[name]) not in (*ORDINARY, NoneType):
            raise Untraceable(f"its {name} is not an ordinary stored tensor")
        return None if space[name] is None else place

    def weight_shape(self, place: Place) -> tuple[int, ...]:
        self.weights.append(place)
        return tuple(place.space[place.name].shape)

    def read_class(self, module: nn.Module) -> None:
        self.facts[id(module), type] = Fact(type, module, type(module))

    def is_hooked(self, module: nn.Module) -> bool:
        if hooked := has_hooks(module):
            self.facts[id(module), "hooks"] = Fact(has_hooks, module, True)
        else:
            self.unhooked.append(module)
        return hooked


class Guard:
    def __init__(self, evidence: Evidence) -> None:
        self.facts = list(evidence.facts.values())
        self.reads = [fact.read for fact in self.facts]
        self.keys = [fact.key for fact in self.facts]
        self.values = [fact.value for fact in self.facts]
        self.kinds = list(map(type, map(operator.call, self.reads, self.keys)))
        """A number and a tensor can be equal."""
        self.hooks = Fetch(Place(vars(m), name) for m in evidence.unhooked for name in _HOOKS)
        self.homes = Fetch(evidence.homes.values())
        self.spaces = self.homes()
        self.tensors, self.weights = Fetch(evidence.places.values()), Fetch(evidence.weights)
        self.types = list(map(type, self.tensors()))
        self.shapes = list(map(_shape, self.weights()))

    def holds(self) -> bool:
        try:
            values = list(map(operator.call, self.reads, self.keys))
            return (
                list(map(type, values)) == self.kinds
                and values == self.values
                and not any(self.hooks())
                and all(map(operator.is_, self.homes(), self.spaces))
                and list(map(type, self.tensors())) == self.types
                and list(map(_shape, self.weights())) == self.shapes
            )
        except (RuntimeError, ValueError):  # A number became a tensor or an array.
            return False
