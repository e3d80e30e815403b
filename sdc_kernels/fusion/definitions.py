"""Library functions that the tracer knows by name, since it could not see through their code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..chain.ops import Gather, Norm, Role
from ..padding import pad_to_multiple
from ..reorder import Reorder
from .nodes import Node, Place
from .rules import Unfit, convolve, follow
from .symbols import Symbol, unwrap

if TYPE_CHECKING:
    from .sandbox import Sandbox


def qualified_name(function: Any) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args: value


def _batch_norm(sandbox: Sandbox, norm: Any, x: Symbol) -> Symbol:
    module, source = sandbox.real(norm), unwrap(x)
    node = Node(nn.modules.batchnorm._BatchNorm.forward, (module, source))
    if not isinstance(module, nn.BatchNorm2d) or source.flat or source.place:
        return sandbox.add(node)
    names: dict[Role, str] = {"scale": "weight", "shift": "bias"}
    if not norm.training:
        names |= {"mean": "running_mean", "variance": "running_var"}
    places = {role: sandbox.evidence.locate(module, name) for role, name in names.items()}
    tensors: dict[Role, Place] = {role: place for role, place in places.items() if place}
    action = Norm("mean" not in tensors, norm.eps, "scale" in tensors, "shift" in tensors)
    if ("mean" in tensors) == ("variance" in tensors) and action.eps > 0:
        node = dataclasses.replace(node, **follow(action, source), tensors=tensors)
    return sandbox.add(node)


def _batch_norm_act(sandbox: Sandbox, norm: Any, x: Symbol) -> Symbol:
    return norm.act(norm.drop(_batch_norm(sandbox, norm, x)))


def _same_conv(sandbox: Sandbox, conv: Any, x: Symbol) -> Symbol:
    module = sandbox.real(conv)
    x, weight, bias, stride, dilation = unwrap(
        (x, conv.weight, conv.bias, conv.stride, conv.dilation)
    )
    forward = next(
        vars(cls)["forward"] for cls in type(module).__mro__ if cls.__name__ == "Conv2dSame"
    )
    call = forward, (module, x)
    try:
        found = convolve(sandbox.evidence, x, weight, bias, stride, None, dilation, conv.groups)
    except Unfit as error:
        return sandbox.add(Node(*call, obstacle=str(error)))
    return sandbox.add(Node(*call, **found))


def _reorder(sandbox: Sandbox, reorder: Any, x: Symbol) -> Symbol:
    module, source = sandbox.real(reorder), unwrap(x)
    order = sandbox.evidence.read(vars(module), "order")
    fits = source.channels == len(order) and not source.flat
    found = follow(Gather(order), source) if fits else {}
    return sandbox.add(Node(Reorder.forward, (module, source), **found))


def _assert(sandbox: Sandbox, condition: Any, message: str) -> None:
    assert condition, message


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "torch.nn.modules.batchnorm._BatchNorm.forward": _batch_norm,
    "timm.layers.norm_act.BatchNormAct2d.forward": _batch_norm_act,
    "timm.layers.conv2d_same.Conv2dSame.forward": _same_conv,
    qualified_name(Reorder.forward): _reorder,
    qualified_name(pad_to_multiple): lambda sandbox, *args: sandbox.record(pad_to_multiple, *args),
    "torch._assert": _assert,
    qualified_name(torch._C._get_tracing_state): _constant(None),
    "torch._jit_internal.is_scripting": _constant(False),
    "torch.jit._trace.is_tracing": _constant(False),
    "torchvision.utils._log_api_usage_once": _constant(None),
}
