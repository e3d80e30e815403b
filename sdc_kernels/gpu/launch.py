"""One planned kernel launch: its arguments, its signature and how it reaches the GPU.

Launches bypass Triton's just-in-time front end. It would inspect every argument on every call,
and compile again whenever a size became 1 or a multiple of 16. Here a plain int is never
specialised, so the batch size causes no compilation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from . import triton_private
from .kernels import channelwise, depthwise, depthwise_gradients, gemm, pixel_sums, totals
from .plan.launches import Buffer, LaunchPlan, Size, buffers_in
from .records import CONSTANT_RECORDS, Path, leaves, map_leaves

KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        channelwise.channelwise_forward,
        channelwise.channelwise_backward,
        channelwise.mean_forward,
        channelwise.gate_backward,
        depthwise.depthwise_forward,
        depthwise_gradients.depthwise_backward,
        gemm.gemm_forward,
        gemm.gemm_backward,
        pixel_sums.pixel_moments,
        pixel_sums.pixel_gradient_sums,
        totals.total_statistics,
        totals.total_gradients,
    )
}
INTERPRETED = triton_private.is_interpreting()
WARPS = 4
ALIGNMENT = 16
"""Bytes. What vector loads need of a buffer's address."""
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
}


def _mark_constants(leaf: Any) -> Any:
    return map_leaves(tl.constexpr, leaf) if isinstance(leaf, CONSTANT_RECORDS) else leaf


def _type_of(leaf: Any) -> str:
    if isinstance(leaf, Buffer | Tensor):
        return _POINTERS[leaf.dtype]
    if leaf is None or isinstance(leaf, tl.constexpr):
        return "constexpr"
    return "fp32" if isinstance(leaf, float) else "i32"


def view(buffer: Buffer, tensors: Sequence[Tensor]) -> Tensor:
    assert buffer.slot is not None
    flat = tensors[buffer.slot].detach()
    flat = flat.as_strided((flat.numel(),), (1,))
    start = buffer.offset // flat.itemsize
    return flat[start : start + buffer.nbytes // flat.itemsize].view(buffer.dtype)


class Variant(NamedTuple):
    """All that decides a kernel's machine code."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    divisors: tuple[tuple[Path, int], ...]

    def compile(self, target: Any) -> Any:
        source = self.kernel, self.types, dict(self.constants), dict(self.divisors), target
        # Loops that gain from pipelining ask for it themselves. Triton 3.9 warns unless fused
        # multiply-adds are asked for.
        options = {"num_warps": WARPS, "num_stages": 1, "enable_fp_fusion": True}
        compiled = triton_private.compile_kernel(*source, options)
        # Left to itself, ptxas sometimes spills a few registers to fit one more block.
        if triton_private.is_nvidia(target) and triton_private.stack_bytes(compiled):
            compiled = triton_private.compile_kernel(*source, {**options, "maxnreg": 255})
        return compiled


def _expression(node: Any) -> str:
    """Python that makes an argument from ``addresses``. The launcher skips constants unread."""
    if isinstance(node, tuple):
        return f"({''.join(f'{_expression(child)},' for child in node)})"
    if isinstance(node, Buffer):
        return f"addresses[{node.slot}]" + (f"+{node.offset}" if node.offset else "")
    if isinstance(node, Tensor):
        return str(node.data_ptr())
    return "None" if isinstance(node, tl.constexpr) else repr(node)


class Launch:
    def __init__(self, plan: LaunchPlan) -> None:
        self.kernel, self.grid = KERNELS[plan.kernel], (*plan.grid, 1)[:3]
        arguments = map_leaves(_mark_constants, plan.arguments, whole=CONSTANT_RECORDS)
        names = triton_private.parameter_names(self.kernel)[len(arguments) :]
        self.arguments = (*arguments, *(tl.constexpr(plan.constants[name]) for name in names))

    def buffers(self) -> list[Buffer]:
        return buffers_in(self.arguments)

    def variant(self) -> Variant:
        constants, divisors = [], []
        for path, leaf in leaves(self.arguments):
            if leaf is None or isinstance(leaf, tl.constexpr):
                constants.append((path, None if leaf is None else leaf.value))
            elif isinstance(leaf, Buffer) and leaf.aligned:
                divisors.append((path, ALIGNMENT))
            elif isinstance(leaf, Size) and leaf.divisor > 1:
                divisors.append((path, leaf.divisor))
        types = map_leaves(_type_of, self.arguments)
        return Variant(self.kernel, types, tuple(constants), tuple(divisors))

    def binder(self) -> Callable[[Sequence[int]], Any]:
        """A function from the tensors' addresses to the compiled kernel's arguments.

        It is one expression, since walking the tuples would take longer than the launch itself.
        """
        source = f"lambda addresses: {_expression(self.arguments)}"
        return eval(source, {"inf": math.inf, "nan": math.nan})

    def interpret(self, tensors: Sequence[Tensor]) -> None:
        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Buffer):
                return view(leaf, tensors)
            return int(leaf) if isinstance(leaf, Size) else leaf

        self.kernel[self.grid](*map_leaves(resolve, self.arguments))
