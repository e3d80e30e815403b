"""A private copy of a model, on which an example can run without touching the model."""

import contextlib
import copy
import gc
import itertools
import random
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .torch_private import tree_flatten, tree_map_only


class Rebuilt:
    """A cache that starts empty in a copy, so what it holds is no part of the model."""


_SHARED = (type, types.ModuleType, types.CodeType, Tensor, Rebuilt)


class _DetachingCopies(TorchFunctionMode):
    """Lets ``deepcopy`` take the results of a training step, wherever a model keeps them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def parts_of(model: nn.Module) -> dict[int, Any]:
    """All that the model holds, in closures too, by id."""
    parts: dict[int, Any] = {}
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if id(part) in parts:
            continue
        parts[id(part)] = part
        if type(part) is types.FunctionType:
            waiting += part.__closure__, part.__defaults__, part.__kwdefaults__
        elif not issubclass(type(part), _SHARED):
            waiting += gc.get_referents(part)
    return parts


class _Memo(dict[int, Any]):
    """``deepcopy`` shares functions and weak references, which would lead back to the original."""

    def __init__(self, model: nn.Module) -> None:
        self.parts = parts_of(model)
        self.namespaces: list[dict[str, Any]] = []

    def get(self, key: int, default: Any = None) -> Any:
        part = self.parts.get(key)
        if key in self:
            return self[key]
        if type(part) is types.FunctionType:
            return self._copy_function(part)
        if type(part) is weakref.ref and id(part()) in self.parts:
            return weakref.ref(copy.deepcopy(part(), self))
        return part if isinstance(part, types.ModuleType) else default

    def _is_mutable_part(self, value: Any) -> bool:
        return id(value) in self.parts and isinstance(value, nn.Module | Tensor | dict | list)

    def _copy_or_share(self, value: Any) -> Any:
        known = set(self)
        try:
            return copy.deepcopy(value, self)
        except (TypeError, RuntimeError):  # Such as a file or a lock.
            for key in set(self) - known - {id(self)}:
                del self[key]
            return value

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        space = function.__globals__
        names_a_part = any(self._is_mutable_part(space.get(n)) for n in function.__code__.co_names)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not (names_a_part or function.__closure__ or any(map(self._is_mutable_part, defaults))):
            return function
        if names_a_part:
            self.namespaces.append(space := dict(space))
        originals = function.__closure__ or ()
        fresh = [cell for cell in originals if id(cell) not in self]
        self.update({id(cell): types.CellType() for cell in fresh})
        cells = tuple(self[id(cell)] for cell in originals)
        twin = types.FunctionType(function.__code__, space, function.__name__, None, cells)
        self[id(function)] = twin
        vars(twin).update(vars(function))
        twin.__defaults__ = self._copy_or_share(function.__defaults__)
        twin.__kwdefaults__ = self._copy_or_share(function.__kwdefaults__)
        for cell in fresh:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self[id(cell)].cell_contents = self._copy_or_share(cell.cell_contents)
        return twin

    def redirect_globals(self) -> None:
        for space in self.namespaces:
            copied = {n: v for n, v in space.items() if id(v) in self and self._is_mutable_part(v)}
            space.update({name: self[id(value)] for name, value in copied.items()})


def private_copy(model: nn.Module) -> nn.Module:
    """A deep copy whose closures, weak references and globals lead to the copy."""
    memo = _Memo(model)
    try:
        with torch.inference_mode(False), _DetachingCopies():
            twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"the model cannot be copied: {error}") from error
    memo.redirect_globals()
    return twin


class KeepOut(TorchFunctionMode):
    """Stops a copy's forward before any op gets a tensor of the original."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        tensors = itertools.chain(original.named_parameters(), original.named_buffers())
        self.names = {id(tensor): name for name, tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_flatten((args, kwargs))[0]:
            if id(value) in self.names:
                raise ValueError(
                    f"a copy of the model still uses the original's {self.names[id(value)]}, "
                    "as through a global variable; reach it through self instead"
                )
        return func(*args, **(kwargs or {}))


class Example:
    """A forward's arguments. A tuple holds several positional ones, as in ``torch.export``."""

    def __init__(self, example_input: Any, keywords: dict[str, Any]) -> None:
        args = example_input if type(example_input) is tuple else (example_input,)
        self.arguments = args, keywords

    def run(self, model: nn.Module) -> Any:
        """Leaves the example and the random generators as they were."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, self.arguments)
        tensors = [*tree_flatten((args, kwargs))[0], *model.parameters()]
        gpus = {t.device.index for t in tensors if isinstance(t, Tensor) and t.is_cuda}
        with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            return model(*args, **kwargs)
