"""The C++ executor: plans a call once, then hands its tensors to the kernels."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..chain.call import Call, is_channels_last
from ..torch_private import graph_is_kept
from . import isa, pool
from .payoff import expected_loss
from .schedule import schedule

DTYPES = {torch.float32, torch.bfloat16, torch.float16}
_TAG = struct.Struct("ii")
"""Ends the saved bytes: the instruction set and the thread count that they were laid out for."""
_spendable = weakref.WeakValueDictionary[int, Tensor]()
"""Saved bytes as forward made them. What a saved-tensor hook gives may not be ours to change."""


def _native_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


class PlannedCall:
    """A call's schedule for one instruction set and thread count, and the C++ plan made from it."""

    def __init__(self, call: Call, name: str, threads: int) -> None:
        self.module = isa.load(name)
        self.graph = schedule(call, self.module, threads)
        self.native = self.module.Plan(self.graph)
        self.tag = _TAG.pack(isa.NAMES.index(name), threads)
        self.saved_bytes = self.native.saved_bytes() + _TAG.size
        # Enough for either direction, so that backward reuses forward's buffer.
        sizes = (self.native.workspace_bytes(back, False) for back in {False, call.differentiable})
        self.workspace_bytes = max(sizes)
        self.statistics = sum(shape.channels for shape in call.normed_shapes)
        self.output_shapes = [call.shapes[value] for value in call.chain.outputs]
        self.output_dtypes = [call.dtypes[value] for value in call.chain.outputs]
        self.no_statistics = torch.empty((2, 0), dtype=torch.float32, device="cpu")
        self.nothing_saved = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.frozen_tensors = None


def _try_plan(call: Call, name: str, threads: int) -> PlannedCall | str:
    if call.device.type != "cpu":
        return f"the tensors are on {call.device}"
    if unknown := {*call.dtypes, *call.tensor_dtypes} - DTYPES:
        return f"the kernels do not take {unknown.pop()}"
    try:
        try:
            return PlannedCall(call, name, threads)
        except MemoryError:
            pool.release_workspace()
            return PlannedCall(call, name, threads)
    except (NotImplementedError, OverflowError) as refusal:
        return str(refusal)


def setting() -> tuple[str, int]:
    return isa.current(), torch.get_num_threads()


def plan_for(call: Call, key: tuple[str, int] | None = None) -> Any:
    """The plan for an instruction set and a thread count, or the reason why there is none."""
    key = key or setting()
    return call.plans.get(key) or call.plans.setdefault(key, _try_plan(call, *key))


def describe() -> str:
    threads = torch.get_num_threads()
    return f"cpu ({isa.current()}, {threads} thread{'s' * (threads > 1)})"


def cannot_serve(call: Call) -> str | None:
    plan = plan_for(call)
    return plan if isinstance(plan, str) else None


def would_lose(call: Call) -> str | None:
    plan = plan_for(call)
    return expected_loss(call, plan.graph, plan.module.LANES)


# The next three copy whatever the kernels could not read. Tensors that are mapped from a file, or
# that a saved-tensor hook hands back, may have any address, strides and dtype.


def _image_capsule(plan: PlannedCall, call: Call, x: Tensor | None, dtype: torch.dtype) -> Any:
    if x is None:
        return None
    dtype = _native_dtype(dtype)
    if plan.graph.direct_rows:
        readable = x.is_contiguous(memory_format=torch.channels_last)
    else:
        readable = 1 in x.stride()[1::2]
    if not readable or x.dtype != dtype or x.data_ptr() % dtype.itemsize:
        x = pool.copy(x, dtype, call.channels_last)
    return to_dlpack(x)


def _parts(plan: PlannedCall, tensors: Sequence[Any]) -> list[Any]:
    """Views for the nodes that share out a tensor, or its gradient."""
    parts: list[Any] = []
    for index, sizes in plan.graph.divided:
        whole = tensors[index]
        parts += [None] * len(sizes) if whole is None else whole.detach().split_with_sizes(sizes)
    return parts


def _tensor_capsules(plan: PlannedCall, call: Call, tensors: Sequence[Tensor]) -> Any:
    if plan.frozen_tensors is not None:
        return plan.frozen_tensors
    float32 = torch.float32
    floats = [
        t if t.dtype is float32 and t.data_ptr() % 4 == 0 else t.detach().to(float32, copy=True)
        for t in tensors
    ]
    floats = list(map(Tensor.contiguous, floats))
    capsules = plan.module.Capsules(map(to_dlpack, floats + _parts(plan, floats)))
    plan.frozen_tensors = capsules if call.frozen else None
    return capsules


def _dense(tensor: Tensor, dtype: torch.dtype, alignment: int) -> Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        return tensor
    return pool.copy(tensor, dtype)


def _arguments(
    plan: PlannedCall,
    call: Call,
    operands: Sequence[Tensor],
    outputs: Iterable[Any],
    statistics: Tensor,
    saved: Tensor,
    workspace_bytes: int,
) -> tuple[Any, ...]:
    """Those that forward and backward have in common. The outputs are capsules already."""
    count = call.chain.inputs
    return (
        [_image_capsule(plan, call, operands[i], call.dtypes[i]) for i in range(count)],
        _tensor_capsules(plan, call, operands[count:]),
        outputs,
        to_dlpack(statistics),
        to_dlpack(saved),
        to_dlpack(pool.borrow((workspace_bytes,), torch.uint8)),
    )


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else pool.copy(tensor, dtype, is_channels_last(tensor))


def forward(
    call: Call, operands: Sequence[Tensor], setting: tuple[str, int] | None = None
) -> tuple[list[Tensor], Tensor, Tensor]:
    plan: PlannedCall = plan_for(call, setting)
    outputs = [
        pool.empty(shape, _native_dtype(dtype), call.channels_last)
        for shape, dtype in zip(plan.output_shapes, plan.output_dtypes, strict=True)
    ]
    statistics, saved = plan.no_statistics, plan.nothing_saved
    if plan.statistics:
        statistics = pool.empty((2, plan.statistics), torch.float32)
    if call.differentiable:
        saved = pool.empty((plan.saved_bytes,), torch.uint8)
        saved.numpy().data[-_TAG.size :] = plan.tag
        _spendable[id(saved)] = saved
    capsules = map(to_dlpack, outputs)
    plan.native.forward(
        *_arguments(plan, call, operands, capsules, statistics, saved, plan.workspace_bytes)
    )
    return list(map(_as, outputs, plan.output_dtypes)), statistics, saved


def _empty_gradients(
    plan: PlannedCall, call: Call, operands: Sequence[Tensor]
) -> list[Tensor | None]:
    grads: list[Tensor | None] = []
    for index, (x, needed) in enumerate(zip(operands, call.needs_grad, strict=True)):
        if not needed:
            grads.append(None)
        elif index < call.chain.inputs:
            channels_last = plan.graph.direct_rows > 0 or is_channels_last(x)
            grads.append(pool.empty(x.shape, _native_dtype(call.dtypes[index]), channels_last))
        else:
            grads.append(pool.empty(x.shape, torch.float32))
    return grads


def backward(
    call: Call,
    operands: Sequence[Tensor],
    statistics: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    statistics = _dense(statistics, torch.float32, 4)
    saved = _dense(saved, torch.uint8, 1)
    name, threads = _TAG.unpack(saved.numpy().data[-_TAG.size :])
    if not threads:
        raise RuntimeError("an interrupted backward has used up this graph; run forward again")
    plan: PlannedCall = plan_for(call, (isa.NAMES[name], threads))
    # Only now is it known which module will read them.
    saved = _dense(saved, torch.uint8, plan.module.ALIGNMENT)
    grads = _empty_gradients(plan, call, operands)
    given = [
        _image_capsule(plan, call, grad, dtype)
        for grad, dtype in zip(grad_outputs, plan.output_dtypes, strict=True)
    ]
    count = call.chain.inputs
    targets = grads + _parts(plan, grads[count:])
    wanted = [None if grad is None else to_dlpack(grad) for grad in targets]
    keeps_saved = graph_is_kept() or _spendable.pop(id(saved), None) is not saved
    size = max(plan.workspace_bytes, plan.native.workspace_bytes(True, keeps_saved))
    common = _arguments(plan, call, operands, given, statistics, saved, size)
    if not keeps_saved:
        saved.numpy().data[-_TAG.size :] = bytes(_TAG.size)
    plan.native.backward(*common, wanted[:count], wanted[count:], keeps_saved)
    return [
        None if grad is None else _as(grad, x.dtype)
        for grad, x in zip(grads, operands, strict=True)
    ]
