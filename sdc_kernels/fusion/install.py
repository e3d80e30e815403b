"""``fuse`` and ``unfuse``: the forward that a fused module carries, and its cache of plans."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..runtime.autograd import needs_standard_ops
from .guard import has_global_hooks
from .plan import AlwaysFused, Plan
from .sandbox import Override
from .trace import Signature, describe_arguments

Model = TypeVar("Model", bound=nn.Module)
PLANS_KEPT = 8
FREE_PLANS, CALLS_PER_PLAN = 32, 100
"""Past its free plans, a module that keeps changing earns a new one only this often."""
FORWARDS: weakref.WeakValueDictionary[str, FusedForward] = weakref.WeakValueDictionary()
"""By key, since Dynamo in torch 2.11 can hand only constants to code outside it."""


class FusedForward(Override):
    """Stands in an instance's ``forward``, and plans on the first call."""

    def __init__(self, module: nn.Module, frozen: bool) -> None:
        self.module, self.frozen = module, frozen
        self.key = str(id(self))
        FORWARDS[self.key] = self
        self.is_sealed = False
        """No code but the forward itself can reach the module."""
        self.plans: list[Plan] = []
        self.credit = FREE_PLANS * CALLS_PER_PLAN

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module, self.frozen)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, which is also where ``inspect`` finds the signature and source."""
        return type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """``torch.export`` reads this from a forward."""
        return type(self.module).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .compiling import is_exporting, run_compiling

            if not (self.frozen or is_exporting()):
                return run_compiling(self, args, kwargs)
        elif not (needs_standard_ops() or has_global_hooks()):
            tensors: list[Tensor] = []
            key = describe_arguments((*args, *kwargs.values()), tensors)
            plan = key and self.plan_for((key, *kwargs))
            if plan and plan.run:
                return plan.run(*tensors)
        return type(self.module).forward(self.module, *args, **kwargs)

    def plan_for(self, signature: Signature) -> Plan | None:
        # None is earned in backward, where a checkpoint must retake the path that forward took.
        if self.credit < FREE_PLANS * CALLS_PER_PLAN and torch._C._current_graph_task_id() < 0:
            self.credit += 1
        plans = self.plans
        for plan in plans:
            trusted = self.is_sealed and plan.is_whole
            if plan.signature == signature and (trusted or plan.guard.holds()):
                if plan is not plans[0]:
                    self.plans = [plan, *(other for other in plans if other is not plan)]
                return plan
        if self.credit < CALLS_PER_PLAN:
            return None
        self.credit -= CALLS_PER_PLAN
        plan = self.make_plan(signature)
        self.plans = [plan, *plans[: PLANS_KEPT - 1]]
        return plan

    def make_plan(self, signature: Signature) -> Plan:
        return Plan(self.module, signature, _is_left_plain, self.frozen)


def fused_forward_of(module: nn.Module) -> FusedForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, FusedForward) else None


def holds_work(module: nn.Module, frozen: bool = False) -> bool:
    return any(
        isinstance(m, AlwaysFused) or (isinstance(m, nn.Conv2d) and (frozen or m.groups > 1))
        for m in module.modules()
    )


def _is_block(module: nn.Module, frozen: bool = False) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and bool(module._modules) and holds_work(module, frozen)


def _is_left_plain(module: nn.Module) -> bool:
    return "forward" not in vars(module) and _is_block(module)


def _bare(module: nn.Module) -> nn.Module:
    """A shallow copy with the original forward."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))
    _uninstall(bare)
    return bare


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    make, args, *rest = cast(tuple[Any, ...], _bare(module).__reduce_ex__(protocol))
    forward = fused_forward_of(module)
    return (_remake, (make, args, forward.frozen), *rest) if forward else (make, args, *rest)


def _remake(make: Any, args: tuple[Any, ...], frozen: bool) -> nn.Module:
    return _install(make(*args), frozen)


def _scriptable(module: nn.Module) -> nn.Module:
    # TorchScript goes on to replace the children in the same way, so they get a dict of their own.
    bare = _bare(module)
    vars(bare)["_modules"] = module._modules.copy()
    return bare


def _replicate(module: nn.Module) -> nn.Module:
    # A replica lasts for one step, which would never repay a plan.
    replica = type(module)._replicate_for_data_parallel(module)
    _uninstall(replica)
    return replica


# PyTorch copies a module's attributes wholesale, which would leave a shallow copy or a DataParallel
# replica running the original's forward. TorchScript needs a forward that has source code.
_COPIERS: dict[str, Callable[..., Any]] = {
    "__prepare_scriptable__": _scriptable,
    "__reduce_ex__": _reduce,
    "_replicate_for_data_parallel": _replicate,
}


def _install(module: nn.Module, frozen: bool) -> nn.Module:
    vars(module)["forward"] = FusedForward(module, frozen)
    vars(module).update({name: functools.partial(f, module) for name, f in _COPIERS.items()})
    return module


def _uninstall(module: nn.Module) -> None:
    for name in [*_COPIERS, *(["forward"] if fused_forward_of(module) else [])]:
        vars(module).pop(name, None)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def install_throughout(model: nn.Module, frozen: bool) -> None:
    for module in model.modules():
        if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
            continue
        lone = module is model and isinstance(module, nn.Conv2d) and holds_work(module, frozen)
        if lone or _is_block(module, frozen):
            _install(module, frozen)


def fuse(model: Model) -> Model:
    """Makes the model run its depthwise and grouped convs, and all around them, as fused chains.

    Works in place and returns the model, whose class, parameters and state dict do not change.
    """
    check_model(model)
    install_throughout(model, frozen=False)
    return model


def unfuse(model: Model) -> Model:
    """Leaves the model and every module in it plain PyTorch. Works in place and returns it."""
    check_model(model)
    for module in model.modules():
        _uninstall(module)
    return model
