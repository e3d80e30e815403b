"""Plans launches on the meta device and, run as a script, compiles them with no GPU.

Compiling needs a process of its own, since the interpreter replaces the kernels on import.
"""

import json
import re
import sys

import chains
import pytest
import torch
from chains import BATCH, RELU, SILU, depthwise
from harness import random_operands
from triton.backends.compiler import GPUTarget

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Link,
    Mean,
    Pool,
    Product,
    Resize,
    Standardise,
)
from sdc_kernels.gpu import executor, triton_private

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def launches(chain, size, dtype=torch.float32, layout=torch.contiguous_format, trained=True):
    with torch.device("meta"):
        operands = random_operands(chain, [size], layout)
    roles = ["input", *(slot.role for slot in chain.slots)]
    operands = [
        t.to(dtype).requires_grad_(trained and role not in ("mean", "variance"))
        for t, role in zip(operands, roles, strict=True)
    ]
    programs, _ = executor.prepare(describe_call(chain, operands), operands)
    passes = [programs.forward, *(program for program, _ in programs.backwards.values())]
    return [launch for program in passes for launch in program.launches]


def every_kernel(dtype):
    """An SdcBlock with large tiles, and the kernels that it does not use."""
    gated = Chain(1, (Link(Mean(), (0,)), Link(Product(), (0, 1))), (2,))
    standardised = launches(chains.single(Standardise()), (128, 96, 8, 8), dtype)
    return [
        *launches(chains.sdc(96, expansion=3), (128, 96, 16, 16), dtype),
        *launches(gated, (128, 96, 8, 8), dtype),
        *(launch for launch in standardised if launch.kernel.__name__.startswith("pixel")),
    ]


def every_option(dtype):
    """The other windows, layouts and activations, on maps too odd for vector loads."""
    links = (
        Link(Conv(32, 3, 2, 1), (0,), BATCH, Activation.HARDSWISH),
        Link(depthwise(32, 3, 2, multiplier=2), (1,), BATCH, Activation.RELU6),
        Link(depthwise(64, 5, 2), (2,), BATCH, SILU),
        Link(depthwise(64, 7), (3,), BATCH, RELU),
        Link(Conv(96, bias=True), (4,), BATCH, Activation.HARDSIGMOID),
        Link(Pool("max", 3, 1, 1), (5,)),
        Link(Pool("avg", 3, 1, 1), (6,)),
        Link(Resize(2), (7,), None, Activation.SIGMOID),
    )
    return [
        *launches(Chain(1, links, (8,)), (32, 3, 56, 56), dtype, torch.channels_last),
        *launches(chains.successive(64), (32, 64, 7, 7), dtype, torch.channels_last),
    ]


def every_window(dtype):
    """Windows in pieces or with holes, and the ops and activations that go with them."""
    both = Affine(scale=True, shift=True)
    links = (
        Link(Conv(32, (1, 35), (1, 2), (0, 0, 34, 0), 32), (0,), BATCH, Activation.ELU, 1.0),
        Link(Conv(32, 3, 1, "same", 32, dilation=(2, 24)), (1,), both, Activation.GELU_TANH),
        Link(Conv(64, (20, 1), groups=32), (2,), BATCH),
        Link(Standardise(), (3,), both),
        Link(Conv(64, bias=True, linear=True), (4,), Affine(factor=0.5), Activation.GELU),
        Link(Product(), (4, 5), None, Activation.LEAKY_RELU, 0.1),
        Link(Pool("avg", (3, 2), 2, (1, 0), True, False), (6,)),
        Link(Resize(size=(9, 31), mode="bilinear"), (7,)),
        Link(Conv(32, (3, 1), (2, 1), (0, 1, 0, 0), dilation=2), (8,)),
    )
    layouts = torch.contiguous_format, torch.channels_last
    chain = Chain(1, links, (9,))
    return [each for layout in layouts for each in launches(chain, (8, 32, 28, 64), dtype, layout)]


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])[0])
    return triton_private.stack_bytes(kernel)


def compile_all(suite, target, dtype):
    # Only NVIDIA's compiler is ever given TF32.
    planned = []
    for tf32 in (False, True) if target.backend == "cuda" else (False,):
        torch.backends.cudnn.allow_tf32 = tf32
        planned += suite(dtype)
    for variant in dict.fromkeys(launch.variant() for launch in planned):
        kernel = variant.compile(target)
        code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
        yield {
            "kernel": kernel.name,
            "constants": [value for _, value in variant.constants],
            "spilled": spilled_bytes(kernel),
            "shared": kernel.metadata.shared,
            "tensor_cores": bool(re.search(r"mma\.sync|wgmma|v_mfma", code)),
            "atomics": bool(re.search(r"\b(atom|red)\.|_atomic_", code)),
        }


if __name__ == "__main__":
    suite, target, *dtypes = sys.argv[1:]
    found = {d: list(compile_all(globals()[suite], TARGETS[target], DTYPES[d])) for d in dtypes}
    print(json.dumps(found))
