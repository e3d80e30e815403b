"""Tells, in a few C-level loops, whether a tree of modules is as it was."""

import itertools
import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...torch_private import CALL_PATH, CHILDREN, HOOKS

_children_of, _shape_of = operator.attrgetter(CHILDREN), operator.attrgetter("shape")


def methods_of(cls: type) -> list[str]:
    """Those that a call may run."""
    members = (vars(base).items() for base in cls.__mro__ if base is not nn.Module)
    names = {name for items in members for name, member in items if type(member) is FunctionType}
    return [*names - {"__init__", "__setstate__"}, *CALL_PATH]


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(width)]


class CodeGuard:
    """Sees what Dynamo misses: a patched method of a class, or an attribute that hides a child."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = modules = list(root.modules())
        methods = [(cls, name) for cls in set(map(type, modules)) for name in methods_of(cls)]
        functions = {f for f in itertools.starmap(getattr, methods) if type(f) is FunctionType}
        parts = itertools.product(functions, ("__code__", "__defaults__"))
        self._members = _columns([*methods, *parts], 2)
        self._children = _columns([(vars(m), name) for m in modules for name in _children_of(m)], 2)
        self._expected = self._observe()

    def _observe(self) -> list[Any]:
        return [list(map(getattr, *self._members)), any(map(operator.contains, *self._children))]

    def holds(self) -> bool:
        try:
            return self._observe() == self._expected
        except (AttributeError, RuntimeError, TypeError, ValueError):  # Changed past comparing.
            return False


class TreeGuard(CodeGuard):
    """Also sees each attribute, child and hook.

    ``places`` name a module, a dict of it and a key. Each tensor there must keep its type, and a
    weight its shape and strides, but another tensor may take its place.
    """

    def __init__(self, root: nn.Module, places: Sequence[tuple[nn.Module, str, str]]) -> None:
        self._places = _columns(places, 3)
        self._is_weight = [tensor is not None and tensor.dim() > 1 for tensor in self.tensors()]
        self._parents = [module for module in root.modules() if _children_of(module)]
        super().__init__(root)
        self._expected[-1] = list(map(_snapshot, self._expected[-1]))

    def tensors(self) -> list[Any]:
        modules, homes, names = self._places
        return list(map(dict.get, map(getattr, modules, homes), names))

    def _observe(self) -> list[Any]:
        tensors = self.tensors()
        weights = list(itertools.compress(tensors, self._is_weight))
        return [
            list(map(getattr, *self._members)),
            list(map(type, self._modules + tensors)),
            [*map(_shape_of, weights), *map(Tensor.stride, weights)],
            list(map(list, map(_children_of, self._parents))),  # Equal dicts may differ in order.
            [vars(F), *map(vars, self._modules)],
        ]


def _snapshot(space: dict[str, Any]) -> dict[str, Any]:
    lists = {key: value.copy() for key, value in space.items() if type(value) is list}
    return space | lists | {key: dict(space[key]) for key in (CHILDREN, *HOOKS) if key in space}
