"""The Triton executor: ``backends.Executor`` as a module."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..chain.call import Call, is_channels_last
from ..chain.ops import Conv
from ..chain.shapes import Shape, slot_shape
from .backward import Backward, plan_backward
from .forward import plan_forward
from .launch import ALIGNMENT, INTERPRETED
from .planner import Setting, is_depthwise, memory_format
from .program import Program

_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_MOST_ELEMENTS = 2**30
"""In one image, one channel's batch or one weight. It keeps padded 32-bit offsets in range."""
_STEM_CHANNELS = 4
_MACS_PER_ELEMENT = 256
"""About where an H100's tensor cores take as long over 16-bit elements as its memory does."""


class Plans:
    """The programs for one call, with its inputs in one set of layouts."""

    def __init__(self, setting: Setting) -> None:
        call = setting.call
        self.setting = setting
        self.backwards: dict[tuple[bool | None, ...], Backward] = {}
        # A backward pass from every output reads all that any other would, and so decides what
        # the forward pass saves.
        if call.differentiable:
            self.backward((call.channels_last,) * len(call.chain.outputs))
        self.forward = plan_forward(setting)

    def backward(self, channels_last: tuple[bool | None, ...]) -> Backward:
        if channels_last not in self.backwards:
            self.backwards[channels_last] = plan_backward(self.setting, channels_last)
        return self.backwards[channels_last]

    def programs(self) -> list[Program]:
        return [self.forward, *(plan.program for plan in self.backwards.values())]


def describe() -> str:
    return f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")


@functools.cache
def _device_problem(device: torch.device) -> str | None:
    if device.type == "meta" or (device.type == "cpu" and INTERPRETED):
        return None
    if device.type != "cuda":
        return f"Triton runs CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, not {device}"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    return None


def _call_problem(call: Call) -> str | None:
    chain = call.chain
    if others := {*call.dtypes, *call.tensor_dtypes} - _DTYPES:
        return f"there are no kernels for {others.pop()}"
    for slot, needed in zip(chain.slots, call.needs_grad[chain.inputs :], strict=True):
        if needed and slot.role in ("mean", "variance"):
            return f"a norm's {slot.role} needs a gradient"
    sizes = [max(n, c) * h * w for n, c, h, w in call.shapes]
    sizes += [math.prod(slot_shape(chain, call.shapes, slot)) for slot in chain.slots]
    if max(sizes) > _MOST_ELEMENTS:
        return "an image, one channel's batch or a weight has over 2^30 elements"
    return None


def cannot_serve(call: Call) -> str | None:
    if "triton problem" not in call.plans:
        call.plans["triton problem"] = _device_problem(call.device) or _call_problem(call)
    return call.plans["triton problem"]


def _is_bound_by_arithmetic(op: Conv, source: Shape) -> bool:
    """Such convs gain little from fusion, and cuDNN is tuned for them."""
    if op.kernel > 1:
        return source.channels > _STEM_CHANNELS and not is_depthwise(op, source)
    macs = source.channels * op.channels // op.groups
    return macs >= _MACS_PER_ELEMENT * (source.channels + op.channels)


def _expected_loss(call: Call) -> str | None:
    work = dense = 0
    for value, link in enumerate(call.chain.links, call.chain.inputs):
        if isinstance(op := link.op, Conv):
            source = call.shapes[link.sources[0]]
            macs = math.prod(call.shapes[value]) * source.channels // op.groups * op.kernel**2
            work += macs
            dense += macs if _is_bound_by_arithmetic(op, source) else 0
    return "over a quarter of its arithmetic is in large dense convs" if 4 * dense > work else None


def would_lose(call: Call) -> str | None:
    if "triton loss" not in call.plans:
        call.plans["triton loss"] = _expected_loss(call)
    return call.plans["triton loss"]


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    x = x.contiguous(memory_format=memory_format(channels_last))
    return x.clone() if x.data_ptr() % ALIGNMENT else x


def prepare(call: Call, operands: Sequence[Tensor]) -> tuple[Plans, list[Tensor]]:
    """The plans, and the operands as their kernels read them."""
    inputs, tensors = operands[: call.chain.inputs], operands[call.chain.inputs :]
    layouts = tuple(map(is_channels_last, inputs))
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    tf32 = precision == "tf32" and not torch.version.hip
    key = "triton", layouts, tf32
    if key not in call.plans:
        dtypes = tuple(operand.dtype for operand in operands)
        call.plans[key] = Plans(Setting(call, dtypes, layouts, tf32))
    return call.plans[key], [*map(_dense, inputs, layouts), *(t.contiguous() for t in tensors)]


def forward(call: Call, operands: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
    plans, given = prepare(call, operands)
    statistics, saved, *outputs = plans.forward.run(given)
    return outputs, statistics, saved


def backward(
    call: Call,
    operands: Sequence[Tensor],
    statistics: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    plans, given = prepare(call, operands)
    given += statistics.contiguous(), _dense(saved, channels_last=False)
    layouts = tuple(None if g is None else is_channels_last(g) for g in grad_outputs)
    for value, grad, layout in zip(call.chain.outputs, grad_outputs, layouts, strict=True):
        if grad is not None:
            given.append(_dense(grad.to(call.dtypes[value]), bool(layout)))
    plan = plans.backward(layouts)
    grads: list[Tensor | None] = [None] * len(operands)
    for index, grad in zip(plan.operands, plan.program.run(given), strict=True):
        grads[index] = grad
    for index in plan.unreached:
        grads[index] = torch.zeros_like(given[index])
    return grads
