"""Reuses large buffers. Taking them fresh from the system costs a page fault every 4 kB, which
would be much of a training step."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

SMALLEST = 1 << 18
"""In bytes. The C library already reuses smaller blocks."""
POISON = os.environ.get("SDC_KERNELS_POISON") == "1"
_CPU = torch.device("cpu")


class _Pool:
    """Holds at most twice the bytes that were ever in use at once."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[mmap.mmap] = []  # Longest idle first.
        # Finalisers may run inside any allocation, so they take no lock.
        self.returned: collections.deque[mmap.mmap] = collections.deque()
        self.used = self.peak = 0

    def _collect(self) -> None:
        while self.returned:
            self.idle.append(self.returned.popleft())
            self.used -= len(self.idle[-1])

    def take(self, size: int) -> mmap.mmap:
        with self.lock:
            self._collect()
            fitting = [block for block in reversed(self.idle) if size <= len(block) <= 2 * size]
            if fitting:
                block = min(fitting, key=len)
                self.idle.remove(block)
            else:
                spare = 2 * max(self.peak, self.used + size) - self.used - size
                while sum(map(len, self.idle)) > spare:
                    del self.idle[0]
                block = self._map(size)
            self.used += len(block)
            self.peak = max(self.peak, self.used)
            return block

    def _map(self, size: int) -> mmap.mmap:
        try:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            self.idle.clear()
            raise MemoryError(f"cannot allocate {size:,} bytes for the CPU kernels") from error
        with contextlib.suppress(OSError):  # Not every kernel has huge pages.
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def release(self) -> None:
        with self.lock:
            self._collect()
            self.idle.clear()
            self.peak = self.used


_pool = _Pool()
os.register_at_fork(after_in_child=lambda: setattr(_pool, "lock", threading.Lock()))


def release_workspace() -> None:
    """Returns the CPU kernels' idle buffers to the system. Later calls allocate them again."""
    _pool.release()


def borrow(size: int) -> mmap.mmap:
    """Page-aligned bytes, for ``give_back`` to return."""
    block = _pool.take(size)
    if POISON:
        torch.frombuffer(block, dtype=torch.uint8).fill_(0xFF)
    return block


give_back = _pool.returned.append


def empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """An uninitialised tensor whose memory returns to the pool when its storage is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST:
        layout = torch.channels_last if channels_last else None
        # PyTorch parses a plain tuple, given by keyword, in half the time.
        tensor = torch.empty(size=(*shape,), dtype=dtype, device=_CPU, memory_format=layout)
        return tensor.fill_(math.nan if dtype.is_floating_point else 0xFF) if POISON else tensor
    strides = [1] * len(shape)
    axes = (1, 3, 2, 0) if channels_last else range(len(shape) - 1, -1, -1)
    for inner, outer in itertools.pairwise(axes):
        strides[outer] = strides[inner] * shape[inner]
    block = borrow(size)
    lease = memoryview(block)[:size]
    weakref.finalize(lease, give_back, block)
    # Not a view, which autograd would not let users change in place.
    tensor = torch.frombuffer(lease, dtype=dtype)
    return tensor.set_(tensor.untyped_storage(), 0, shape, strides)
