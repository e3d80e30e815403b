"""The C++ executor: plans a call once, then hands its tensors to the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..call import Call, is_channels_last
from . import isa, pool
from .schedule import schedule

DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_TAG_BYTES = 8
"""The saved bytes end with the instruction set and thread count that they were laid out for."""


class _Plan(NamedTuple):
    module: ModuleType
    native: Any
    statistics: int
    saved_bytes: int
    workspace_bytes: int
    """Enough for either direction, so that backward reuses forward's buffer."""


def _make_plan(call: Call, name: str, threads: int) -> _Plan | str:
    if call.device.type != "cpu":
        return f"the tensors are on {call.device}"
    if unknown := {*call.dtypes, *call.tensor_dtypes} - DTYPES:
        return f"the kernels do not take {unknown.pop()}"
    module = isa.load(name)
    try:
        native = module.Plan(schedule(call, module.LANES, threads))
    except (NotImplementedError, OverflowError) as refusal:
        return str(refusal)
    workspace = max(native.workspace_bytes(False), native.workspace_bytes(call.differentiable))
    statistics = sum(shape.channels for shape in call.normed_shapes)
    return _Plan(module, native, statistics, native.saved_bytes(), workspace)


def _plan(call: Call, name: str, threads: int) -> Any:
    """A _Plan, or why there is none."""
    key = name, threads
    if key not in call.plans:
        call.plans[key] = _make_plan(call, name, threads)
    return call.plans[key]


def describe() -> str:
    return f"cpu ({isa.current()}, {torch.get_num_threads()} threads)"


def cannot_serve(call: Call) -> str | None:
    plan = _plan(call, isa.current(), torch.get_num_threads())
    return plan if isinstance(plan, str) else None


def would_lose(call: Call) -> str | None:
    return None


def _native_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def _image_capsule(x: Tensor | None, channels_last: bool) -> Any:
    if x is None:
        return None
    dtype = _native_dtype(x.dtype)
    if x.dtype != dtype or x.is_neg() or 1 not in (x.stride(1), x.stride(3)):
        x = pool.empty(x.shape, dtype, channels_last).copy_(x.detach())
    return to_dlpack(x)


def _tensor_capsules(plan: _Plan, call: Call, tensors: Sequence[Tensor]) -> Any:
    if call.tensor_dtypes != {torch.float32}:
        tensors = [tensor.detach().float() for tensor in tensors]
    return plan.module.Tensors(map(to_dlpack, map(Tensor.contiguous, tensors)))


def forward(call: Call, operands: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
    chain, name, threads = call.chain, isa.current(), torch.get_num_threads()
    plan: _Plan = _plan(call, name, threads)
    outputs = [
        pool.empty(call.shapes[value], _native_dtype(call.dtypes[value]), call.channels_last)
        for value in chain.outputs
    ]
    statistics = pool.empty((2, plan.statistics), torch.float32)
    saved = pool.empty((plan.saved_bytes + _TAG_BYTES if call.differentiable else 0,), torch.uint8)
    if call.differentiable:
        saved[-_TAG_BYTES:].numpy().view("int32")[:] = isa.NAMES.index(name), threads
    workspace = pool.empty((plan.workspace_bytes,), torch.uint8)
    plan.native.forward(
        [_image_capsule(x, call.channels_last) for x in operands[: chain.inputs]],
        _tensor_capsules(plan, call, operands[chain.inputs :]),
        map(to_dlpack, outputs),
        map(to_dlpack, (statistics, saved, workspace)),
    )
    typed = [y.to(call.dtypes[value]) for y, value in zip(outputs, chain.outputs, strict=True)]
    return typed, statistics, saved


def backward(
    call: Call,
    operands: Sequence[Tensor],
    statistics: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    count = call.chain.inputs
    name, threads = saved[-_TAG_BYTES:].numpy().view("int32").tolist()
    plan: _Plan = _plan(call, isa.NAMES[name], threads)
    inputs, tensors = operands[:count], operands[count:]
    grads = [
        pool.empty(x.shape, _native_dtype(x.dtype), is_channels_last(x)) if needed else None
        for x, needed in zip(inputs, call.needs_grad, strict=False)
    ] + [
        pool.empty(tensor.shape, torch.float32) if needed else None
        for tensor, needed in zip(tensors, call.needs_grad[count:], strict=True)
    ]
    capsules = [None if grad is None else to_dlpack(grad) for grad in grads]
    workspace = pool.empty((plan.workspace_bytes,), torch.uint8)
    plan.native.backward(
        [_image_capsule(x, call.channels_last) for x in inputs],
        _tensor_capsules(plan, call, tensors),
        [_image_capsule(grad, call.channels_last) for grad in grad_outputs],
        map(to_dlpack, (statistics, saved, workspace)),
        capsules[:count],
        capsules[count:],
    )
    return [
        grad if grad is None or grad.dtype == operand.dtype else grad.to(operand.dtype)
        for grad, operand in zip(grads, operands, strict=True)
    ]
