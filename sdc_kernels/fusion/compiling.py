"""A fused forward under ``torch.compile``. Imported only while compiling.

Dynamo cannot trace the planner, so planning happens outside it. Dynamo then reads the settings that
the plan relied on, which makes it guard them, and traces the plan's generated function.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import custom_ops as compiled
from ..chain.call import autocast_dtype, value_dtypes
from .guard import has_global_hooks, has_hooks
from .install import FORWARDS, FusedForward
from .plan import Plan
from .sandbox import class_attribute
from .segments import Segment
from .symbols import CONSTANTS
from .trace import Signature, describe_arguments

_serials = itertools.count()


class _CompiledPlan:
    def __init__(self, forward: FusedForward, plan: Plan) -> None:
        self.plan = plan
        for segment in plan.segments:
            segment.text = compiled.encode(segment.chain)
        modules = {id(vars(module)): module for module in forward.module.modules()}
        # Dynamo takes integers that it reads as a module's attributes to be constant. It may make
        # any other number symbolic, which is slow, so those are kept apart.
        self.constants: list[tuple[nn.Module, str]] = []
        self.entries, self.members, self.children, self.functions = [], [], [], []
        self.run = plan.run
        for read, name, value in plan.guard.facts:
            space = getattr(read, "__self__", None)
            if isinstance(space, dict) and name == "_modules":
                self.children.append((space[name], list(value.values())))
            elif isinstance(space, dict) and read == space.get and _is_setting(value):
                items = value if type(value) is tuple else (value,)
                whole = all(type(item) in (bool, int, str) for item in items)
                if whole and id(space) in modules:
                    self.constants.append((modules[id(space)], name))
                else:
                    self.entries.append((space, name))
            elif id(space) in modules and inspect.isroutine(value):
                self.functions.append((modules[id(space)], name, value))
            elif name == "cell_contents" and _is_setting(value):
                self.run = None  # Dynamo guards a closure's variable only by tracing its function.
            elif getattr(read, "func", None) is class_attribute and _is_setting(value):
                # Dynamo in torch 2.11 guards a class's attribute only when read from an instance.
                cls = read.args[0][0]  # type: ignore[attr-defined]
                instances = [module for module in modules.values() if type(module) is cls]
                self.members += [(holder, name) for holder in (cls, *instances)]
        tensors = plan.guard.tensors
        places = zip(tensors.spaces, tensors.names, tensors(), strict=True)
        self.entries += [(space, name) for space, name, tensor in places if tensor is None]
        unhooked = [module for module in modules.values() if not has_hooks(module)]
        self.hooks = [hooks for m in unhooked for hooks in (m._forward_hooks, m._forward_pre_hooks)]

    def is_current(self) -> bool:
        """Always true while compiling. Dynamo turns what this reads into guards."""
        others = [space.get(name) for space, name in self.entries]
        others += [getattr(holder, name) for holder, name in self.members]
        current = _rely_on(
            [getattr(module, name) for module, name in self.constants],
            [value if value is None else compiled.concrete(value) for value in others],
        )
        for modules, children in self.children:
            current = current and len(modules) == len(children)
            for child, known in zip(modules.values(), children, strict=False):
                current = current and child is known
        for module, name, function in self.functions:
            current = current and getattr(module, name) == function
        for hooks in self.hooks:
            current = current and len(hooks) == 0
        return current


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside Dynamo, which in torch 2.11 always answers yes."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _rely_on(*values: Any) -> bool:
    return True


def _is_setting(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return type(value) in CONSTANTS


@torch.compiler.assume_constant_result
def _plan_name(key: str, signature: Signature) -> str:
    """Keeps a plan in an attribute, which is something that Dynamo can follow and guard."""
    forward = FORWARDS[key]
    for name, kept in vars(forward).items():
        suits = isinstance(kept, _CompiledPlan) and kept.plan.signature == signature
        if suits and kept.plan.guard.holds():
            return name
    name = f"compiled{next(_serials)}"
    setattr(forward, name, _CompiledPlan(forward, forward.make_plan(signature)))
    return name


def run_compiling(forward: FusedForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = (*args, *kwargs.values())
    tensors: list[Tensor] = []
    # Dynamo may make a number symbolic, and a plan needs its value.
    numbers = [value for value in values if type(value) in (int, float)]
    description = None if numbers or has_global_hooks() else describe_arguments(values, tensors)
    if description is not None:
        kept = getattr(forward, _plan_name(forward.key, (description, *kwargs)))
        if kept.is_current() and kept.run is not None:
            return kept.run(*tensors)
    return type(forward.module).forward(forward.module, *args, **kwargs)


@torch.compiler.assume_constant_result
def _keeps_dtypes(text: str, overwrites: Any, kind: str, given: tuple[torch.dtype, ...]) -> bool:
    """Whether each in-place result has its target's dtype. Dynamo itself guards autocast."""
    try:
        dtypes = value_dtypes(compiled.decode(text), given, autocast_dtype(kind))
    except TypeError:
        return False
    return all(dtypes[new] == dtypes[old] for new, old in overwrites)


def run_segment(segment: Segment, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    # A chain's axes mean something else in a tensor of another rank, and it has one batch size.
    if any([x.dim() != 4 or x.size(0) != inputs[0].size(0) for x in inputs]):
        return None
    places = zip(segment.fetch.spaces, segment.fetch.names, strict=True)
    operands = [*inputs, *[space[name] for space, name in places]]
    if segment.overwrites:
        overwrites, kind = compiled.concrete(segment.overwrites), inputs[0].device.type
        if not _keeps_dtypes(segment.text, overwrites, kind, tuple([x.dtype for x in operands])):
            return None
    return compiled.run_chain(segment.text, operands, segment.norms)
