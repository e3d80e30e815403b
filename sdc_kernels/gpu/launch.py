"""One planned kernel launch: its arguments, its signature and how it reaches the GPU.

Launches bypass Triton's just-in-time front end. It would inspect every argument on every call,
and compile again whenever a size became 1 or a multiple of 16. Here a plain int is never
specialised, so the batch size causes no compilation.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret
ALIGNMENT = 16
"""Bytes. What vector loads need of a buffer's address."""
POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
}

Path = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """A range within one of the tensors that a program runs on."""

    dtype: torch.dtype
    size: int
    slot: int | None = None
    """Which tensor. None asks the program for scratch memory."""
    offset: int = 0
    """In bytes."""
    aligned: bool = True

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, tensors: Sequence[Tensor]) -> Tensor:
        assert self.slot is not None
        flat = tensors[self.slot].detach()
        flat = flat.as_strided((flat.numel(),), (1,))
        start = self.offset // flat.itemsize
        return flat[start : start + self.nbytes // flat.itemsize].view(self.dtype)


class Area(int):
    """A map's size. Kernels are compiled for whether 4 or 16 divides it, to load whole vectors."""

    @property
    def divisor(self) -> int:
        return 16 if self % 16 == 0 else 4 if self % 4 == 0 else 1


@dataclass(eq=False)
class Draft:
    """An argument that the planner may still revise."""

    argument: Any


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, Draft):
        return map_leaves(function, node.argument)
    if not isinstance(node, tuple):
        return function(node)
    children = [map_leaves(function, child) for child in node]
    return node._make(children) if hasattr(node, "_make") else tuple(children)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Draft):
        yield from leaves(node.argument, path)
    elif isinstance(node, tuple):
        for index, child in enumerate(node):
            yield from leaves(child, (*path, index))
    else:
        yield path, node


def _type_of(leaf: Any) -> str:
    if isinstance(leaf, Buffer | Tensor):
        return POINTERS[leaf.dtype]
    if leaf is None or isinstance(leaf, tl.constexpr):
        return "constexpr"
    return "fp32" if isinstance(leaf, float) else "i32"


def spilled_bytes(kernel: Any) -> int:
    """How much memory each thread of a compiled kernel uses in place of registers."""
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])[0])
    cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    return int(re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))[0])


class Variant(NamedTuple):
    """All that decides a kernel's machine code."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    divisors: tuple[tuple[Path, int], ...]

    def compile(self, target: Any) -> Any:
        source = ASTSource(
            self.kernel,
            dict(zip(self.kernel.arg_names, self.types, strict=True)),
            dict(self.constants),
            {path: [["tt.divisibility", divisor]] for path, divisor in self.divisors},
        )
        # The loops are short and their loads feed a prologue, so pipelining would only cost
        # registers and shared memory.
        options = {"num_warps": 4, "num_stages": 1}
        kernel = triton.compile(source, target, options)
        # Left to itself, ptxas sometimes spills a few registers to fit one more block.
        if target.backend == "cuda" and spilled_bytes(kernel):
            kernel = triton.compile(source, target, {**options, "maxnreg": 255})
        return kernel


def _binder(node: Any) -> Callable[[Sequence[int]], Any] | None:
    """A function from the tensors' addresses to this argument, or None if it never changes."""
    if isinstance(node, Buffer):
        slot, offset = node.slot, node.offset
        assert slot is not None
        return lambda addresses: addresses[slot] + offset
    if not isinstance(node, tuple):
        return None
    moving = [(i, bind) for i, child in enumerate(node) if (bind := _binder(child))]

    def bind_tuple(addresses: Sequence[int]) -> tuple[Any, ...]:
        bound = list(node)
        for index, bind in moving:
            bound[index] = bind(addresses)
        return tuple(bound)

    return bind_tuple if moving else None


class Launch:
    def __init__(
        self, kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any
    ) -> None:
        self.kernel, self.grid = kernel, (*grid, 1)
        names = kernel.arg_names[len(arguments) :]
        self.arguments = (*arguments, *(tl.constexpr(constants[name]) for name in names))

    def buffers(self) -> list[Buffer]:
        found = (leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, Buffer))
        return list(dict.fromkeys(found))

    def variant(self) -> Variant:
        constants, divisors = [], []
        for path, leaf in leaves(self.arguments):
            if leaf is None or isinstance(leaf, tl.constexpr):
                constants.append((path, None if leaf is None else leaf.value))
            elif isinstance(leaf, Buffer) and leaf.aligned:
                divisors.append((path, ALIGNMENT))
            elif isinstance(leaf, Area) and leaf.divisor > 1:
                divisors.append((path, leaf.divisor))
        types = map_leaves(_type_of, self.arguments)
        return Variant(self.kernel, types, tuple(constants), tuple(divisors))

    def binder(self) -> Callable[[Sequence[int]], Any]:
        """A function from the tensors' addresses to the compiled kernel's arguments."""
        bind = _binder(map_leaves(_address_if_fixed, self.arguments))
        assert bind is not None
        return bind

    def interpret(self, tensors: Sequence[Tensor]) -> None:
        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Buffer):
                return leaf.view(tensors)
            return int(leaf) if isinstance(leaf, Area) else leaf

        self.kernel[self.grid](*map_leaves(resolve, self.arguments))


def _address_if_fixed(leaf: Any) -> Any:
    return leaf.data_ptr() if isinstance(leaf, Tensor) else leaf
