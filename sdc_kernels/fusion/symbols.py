"""The object that a traced forward handles in place of a tensor."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from .nodes import Node, Untraceable

CONSTANTS = frozenset({NoneType, EllipsisType, bool, int, float, str})
CONSTANTS |= {torch.dtype, torch.device, torch.memory_format}
_PROPERTIES = {"T", "mT", "data", "device", "dtype"}
_RESHAPING_IN_PLACE = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"}
_RESHAPING_IN_PLACE |= {"swapaxes_", "swapdims_", "t_", "transpose_"}
_FOREIGN = {"index", "numpy"}
"""A device's index may be None, and an array's shape is not read as a tensor's is."""


class Recorder(Protocol):
    def record(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def add(self, node: Node) -> Symbol: ...


class _Unknown:
    """Refuses whatever needs its value."""

    __slots__ = ()

    def _refuse(self, *args: Any) -> NoReturn:
        raise Untraceable("its control flow depends on a tensor's values, size, dtype or device")

    __bool__ = __len__ = __iter__ = __contains__ = __index__ = __float__ = _refuse
    __eq__ = __hash__ = __format__ = __repr__ = _refuse


class _Method(_Unknown):
    """It may only be called, since it may be no method at all, as in ``x.device.type``."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class Symbol(_Unknown):
    """Records what is done to it."""

    __slots__ = ("_node", "_recorder")

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder, self._node = recorder, node

    def __getattr__(self, name: str) -> Any:
        # A change through ``data`` would reach what PyTorch saves for backward, but not a chain.
        if name in _PROPERTIES and (name != "data" or self._node.place):
            return self._recorder.record(getattr, self, name)
        if not callable(getattr(Tensor, name, None)) or name in _RESHAPING_IN_PLACE | _FOREIGN:
            raise Untraceable(f"it uses a tensor's {name}")
        return _Method(functools.partial(self._recorder.record, name, self))

    def _has_known_axes(self) -> bool:
        node = self._node
        return node.batch is not None and node.channels is not None

    def _extent(self, axis: int) -> Any:
        node = self._node
        if axis == 1:
            return node.channels
        if axis > 1 and node.pooled:
            return 1
        source = node.batch if axis == 0 and node.batch else node
        return self._recorder.add(Node("size", (source, axis), size_of=(source, axis)))

    def dim(self) -> Any:
        if self._has_known_axes():
            return 2 if self._node.flat else 4
        return self._recorder.record("dim", self)

    def size(self, dim: Any = None) -> Any:
        if not self._has_known_axes():
            return self._recorder.record("size", self, *([] if dim is None else [dim]))
        axes = range(self.dim())
        return tuple(map(self._extent, axes)) if dim is None else self._extent(axes[dim])

    ndim = property(dim)
    shape = property(size)


def _operator(function: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return operands[0]._recorder.record(function, *(operands[::-1] if swapped else operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), swapped=True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Symbol, _method, _operator(getattr(operator, _method)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem"):
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, _name)))


def unwrap(value: Any) -> Any:
    """Turns symbols into their nodes, throughout a call's arguments or a forward's result."""
    kind = type(value)
    if kind is Symbol:
        return value._node
    if kind in CONSTANTS:
        return value
    if kind is tuple:
        return tuple(map(unwrap, value))
    if kind is slice:
        return slice(*unwrap((value.start, value.stop, value.step)))
    if issubclass(kind, list):
        return list(map(unwrap, value))
    if issubclass(kind, dict):
        items = map(unwrap, value.items())
        return OrderedDict(items) if kind is OrderedDict else dict(items)
    raise Untraceable("it passes on something other than tensors and constants")
