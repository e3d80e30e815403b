"""``fuse`` and ``unfuse``: the forward that a fused module carries, and what copies make of it."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..torch_private import CHILDREN, REPLICATE
from .compiling import request_chains
from .forward import FusedForward, forward_of, forwards_in, warn_of_nothing_fused
from .ownership import ADDED, CONVS, STAND_INS, STATE, has_foreign_forward, holds_work, is_block

Model = TypeVar("Model", bound=nn.Module)
_stand_ins: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        request_chains()
    elif fused := vars(self).get(STATE):
        return fused(*args, **kwargs)
    return type(self).forward(self, *args, **kwargs)


def _stand_in_for(cls: type[nn.Module]) -> Callable[..., Any]:
    """A function that holds no module, so that trainers can wrap it and copies can bind it anew.

    Each class has its own, with its forward's signature and its own cache in ``torch.compile``.
    """
    if cls not in _stand_ins:
        function: Any = types.FunctionType(_forward.__code__.replace(co_name="forward"), globals())
        function.__signature__ = inspect.signature(cls.forward)
        function.__doc__ = cls.forward.__doc__
        _stand_ins[cls] = function
        STAND_INS.add(function)
    return _stand_ins[cls]


def _bare(module: nn.Module) -> nn.Module:
    """A shallow copy with the original forward."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))
    _uninstall(bare, module)
    return bare


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    make, args, *rest = cast(tuple[Any, ...], _bare(module).__reduce_ex__(protocol))
    forward = forward_of(module)
    return (_remake, (make, args, forward.frozen), *rest) if forward else (make, args, *rest)


def _remake(make: Any, args: tuple[Any, ...], frozen: bool) -> nn.Module:
    return _install(make(*args), frozen)


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    twin = memo[id(module)] = cast(Any, type(module)).__deepcopy__(module, memo)
    forward = forward_of(module)
    return _install(twin, forward.frozen) if forward and not forward_of(twin) else twin


def _scriptable(module: nn.Module) -> nn.Module:
    # TorchScript goes on to replace the children in the same way, so they get a dict of their own.
    bare = _bare(module)
    vars(bare)[CHILDREN] = copy.copy(vars(module)[CHILDREN])
    return bare


def _replicate(module: nn.Module) -> nn.Module:
    # A replica lasts for one step, which would never repay a graph.
    replica = getattr(type(module), REPLICATE)(module)
    _uninstall(replica, module)
    return replica


def _install(module: nn.Module, frozen: bool) -> nn.Module:
    # PyTorch copies a module's attributes wholesale, which would leave a shallow copy or a replica
    # running the original's forward. TorchScript needs a forward that has source code.
    copiers: dict[str, Any] = {"__reduce_ex__": _reduce, REPLICATE: _replicate}
    copiers["__prepare_scriptable__"] = _scriptable
    if hasattr(type(module), "__deepcopy__"):
        copiers["__deepcopy__"] = _deepcopy
    own = vars(module)
    own.update({name: functools.partial(copier, module) for name, copier in copiers.items()})
    own["forward"] = types.MethodType(_stand_in_for(type(module)), module)
    own[STATE] = FusedForward(module, frozen)
    return module


def _uninstall(module: nn.Module, original: nn.Module) -> None:
    """A wrapper that other code put around our forward stays, and then finds nothing to fuse."""
    for name in set(ADDED) - ({"forward"} if has_foreign_forward(original) else set()):
        vars(module).pop(name, None)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def install_throughout(model: nn.Module, frozen: bool = False) -> None:
    for module in model.modules():
        if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
            continue
        lone = module is model and isinstance(module, CONVS) and holds_work(module, frozen)
        if lone or is_block(module, frozen):
            _install(module, frozen)


def fuse(model: Model) -> Model:
    """Makes the model run its depthwise and grouped convs, and all around them, as fused chains.

    Works in place and returns the model, whose class, parameters and state dict do not change.
    """
    check_model(model)
    is_new = forward_of(model) is None
    install_throughout(model)
    forwards = forwards_in(model)
    for forward in forwards:
        forward.refusals.clear()
    if not forwards:
        warn_of_nothing_fused(model)
    elif is_new and forwards[0].module is model:
        forwards[0].is_unproven = True
    return model


def unfuse(model: Model) -> Model:
    """Leaves the model and every module in it plain PyTorch. Works in place and returns it."""
    check_model(model)
    for module in model.modules():
        _uninstall(module, module)
    return model
