"""Tensors whose memory is reused. The pool itself is ``csrc/runtime/pool.h``."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from . import isa

SMALLEST = 1 << 18
"""In bytes. The C library already reuses smaller blocks."""
POISON = os.environ.get("SDC_KERNELS_POISON") == "1"
_CPU = torch.device("cpu")
_DLPACK_CODES = {torch.uint8: 1, torch.float16: 2, torch.float32: 2, torch.bfloat16: 4}


class PoolUsage(NamedTuple):
    """In bytes."""

    lent: int
    idle: int
    peak: int
    """The most that was lent at once since the last release."""


def usage() -> PoolUsage:
    return PoolUsage(*isa.host().usage())


def release_workspace() -> None:
    """Returns the CPU kernels' idle buffers to the system. Later calls allocate them again."""
    isa.host().release()


def _poisoned(tensor: Tensor) -> Tensor:
    # Bytes of 255 are NaN in every floating-point type.
    return tensor.fill_(math.nan if tensor.is_floating_point() else 0xFF)


def borrow(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """An uninitialised tensor whose memory returns to the pool when its storage is freed."""
    try:
        capsule = isa.host().lend(shape, _DLPACK_CODES[dtype], 8 * dtype.itemsize, channels_last)
    except MemoryError:
        size = math.prod(shape) * dtype.itemsize
        raise MemoryError(f"cannot allocate {size:,} bytes for the CPU kernels") from None
    return _poisoned(from_dlpack(capsule)) if POISON else from_dlpack(capsule)


def empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """An uninitialised tensor, which is borrowed if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        return borrow(shape, dtype, channels_last)
    layout = torch.channels_last if channels_last else None
    try:
        # PyTorch parses a plain tuple, given by keyword, in half the time.
        tensor = torch.empty(size=(*shape,), dtype=dtype, device=_CPU, memory_format=layout)
    except RuntimeError:
        # PyTorch's allocator is out of memory, but the pool may have some to spare.
        return borrow(shape, dtype, channels_last)
    return _poisoned(tensor) if POISON else tensor


def copy(tensor: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """A dense and aligned copy."""
    return empty(tensor.shape, dtype, channels_last).copy_(tensor.detach())
