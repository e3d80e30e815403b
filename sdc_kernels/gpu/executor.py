"""The Triton executor: ``backends.Executor`` as a module."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..chain.analysis import slot_size, trains_fixed_statistics
from ..chain.call import Call, is_channels_last
from ..chain.ops import Resize
from .coverage import lacks
from .plan.backward import BackwardPlan, plan_backward
from .plan.forward import plan_forward
from .plan.interpreter_tiling import InterpreterTiling
from .plan.tiling import Tiling
from .plan.values import Setting, Tf32, memory_format

# An older Triton cannot even import the kernels, and every call is declined before it needs them.
_TRITON_IS_TOO_OLD = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6)
if not _TRITON_IS_TOO_OLD:
    from .launch import ALIGNMENT, INTERPRETED
    from .program import Program

_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_MOST_ELEMENTS = 2**30
"""In one image, one channel's batch or one weight. It keeps padded 32-bit offsets in range."""
_TF32_BY_TAG = [Tf32(conv, linear) for conv in (False, True) for linear in (False, True)]
"""TF32 decides what is saved, and may be switched before the backward pass. So the saved bytes end
in as many spare ones as the forward's index here, which takes no wait for the GPU to read."""


class Programs:
    """The programs for one call, with its inputs in one set of layouts."""

    def __init__(self, setting: Setting) -> None:
        call = setting.call
        self.setting = setting
        self.backwards: dict[tuple[bool | None, ...], tuple[Program, BackwardPlan]] = {}
        # A backward pass from every output reads all that any other would, and so decides what
        # the forward pass saves.
        if call.differentiable:
            self.backward((call.channels_last,) * len(call.chain.outputs))
            setting.saved_bytes += _TF32_BY_TAG.index(setting.tf32)
        self.forward = Program(plan_forward(setting), call.device)

    def backward(self, channels_last: tuple[bool | None, ...]) -> tuple[Program, BackwardPlan]:
        if channels_last not in self.backwards:
            plan = plan_backward(self.setting, channels_last)
            self.backwards[channels_last] = Program(plan.program, self.setting.call.device), plan
        return self.backwards[channels_last]


def setting() -> Tf32:
    """TF32 picks other kernels, which need a trial of their own."""
    return _tf32_switches()


def describe() -> str:
    interpreted = not _TRITON_IS_TOO_OLD and INTERPRETED
    return f"Triton {triton.__version__}" + (", interpreted" if interpreted else "")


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
    if others := {*call.dtypes, *call.tensor_dtypes} - _DTYPES:
        return f"there are no kernels for {others.pop()}"
    for value, link in enumerate(call.chain.links, call.chain.inputs):
        op = link.op
        if isinstance(op, Resize):  # Its limit is on the sides that this call gives it.
            op = Resize(size=max(*call.shapes[value][2:], *call.shapes[link.sources[0]][2:]))
        if problem := lacks(op) or lacks(link.activation) or (link.norm and lacks(link.norm)):
            return problem
    if trains_fixed_statistics(call):
        return "a norm's mean or variance needs a gradient"
    sizes = [max(n, c) * h * w for n, c, h, w in call.shapes]
    sizes += [slot_size(call, slot) for slot in call.chain.slots]
    if max(sizes) > _MOST_ELEMENTS:
        return "an image, one channel's batch or a weight has over 2^30 elements"
    return None


def cannot_serve(call: Call) -> str | None:
    if _TRITON_IS_TOO_OLD:
        return f"the kernels need Triton 3.6 or later, not {triton.__version__}"
    if "triton problem" not in call.plans:
        call.plans["triton problem"] = _device_problem(call.device) or _call_problem(call)
    return call.plans["triton problem"]


def would_lose(call: Call) -> None:
    """Nothing is guessed: a trial times these kernels on the GPU at hand."""


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    x = x.contiguous(memory_format=memory_format(channels_last))
    return x.clone() if x.data_ptr() % ALIGNMENT else x


def _tf32_switches() -> Tf32:
    if torch.version.hip:
        return Tf32(conv=False, linear=False)
    conv = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return Tf32(conv=conv == "tf32", linear=torch.backends.cuda.matmul.fp32_precision == "tf32")


def prepare(
    call: Call, operands: Sequence[Tensor], tf32: Tf32 | None = None
) -> tuple[Programs, list[Tensor]]:
    """The programs, and the operands as their kernels read them."""
    inputs, tensors = operands[: call.chain.inputs], operands[call.chain.inputs :]
    layouts = call.channels_last, *map(is_channels_last, inputs[1:])
    tf32 = tf32 or _tf32_switches()
    key = "triton", layouts, tf32
    if key not in call.plans:
        dtypes = tuple(operand.dtype for operand in operands)
        # Nothing runs on the meta device, whose launches are those that a GPU would get.
        interpreted = INTERPRETED and call.device.type != "meta"
        tiling = InterpreterTiling() if interpreted else Tiling()
        call.plans[key] = Programs(Setting(call, dtypes, layouts, tf32, interpreted, tiling))
    return call.plans[key], [*map(_dense, inputs, layouts), *(t.contiguous() for t in tensors)]


def forward(
    call: Call, operands: Sequence[Tensor], setting: Tf32 | None = None
) -> tuple[list[Tensor], Tensor, Tensor]:
    programs, given = prepare(call, operands)
    statistics, saved, *outputs = programs.forward.run(given)
    return outputs, statistics, saved


def backward(
    call: Call,
    operands: Sequence[Tensor],
    statistics: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    programs, given = prepare(call, operands, _TF32_BY_TAG[saved.numel() % len(_TF32_BY_TAG)])
    given += statistics.contiguous(), _dense(saved, channels_last=False)
    layouts = tuple(None if g is None else is_channels_last(g) for g in grad_outputs)
    for value, grad, layout in zip(call.chain.outputs, grad_outputs, layouts, strict=True):
        if grad is not None:
            given.append(_dense(grad.to(call.dtypes[value]), bool(layout)))
    program, plan = programs.backward(layouts)
    grads: list[Tensor | None] = [None] * len(operands)
    for index, grad in zip(plan.operands, program.run(given), strict=True):
        grads[index] = grad
    for index in plan.unreached:
        grads[index] = torch.zeros_like(given[index])
    return grads
