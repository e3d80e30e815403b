"""A planned pass: launches in order, over tensors that are known only by their place in a list."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .launch import INTERPRETED, Buffer, Launch, Variant

_CACHE_LINE = 128
_SCRATCH = -1
_compiled: dict[tuple[torch.device, Variant], Any] = {}


def padded(nbytes: int) -> int:
    return -(-nbytes // _CACHE_LINE) * _CACHE_LINE


class Fresh(NamedTuple):
    """A tensor that a pass allocates."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format


def allocate(wanted: Sequence[Fresh], device: torch.device) -> list[Tensor]:
    tensors = [
        torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        for shape, dtype, layout in wanted
    ]
    if os.environ.get("SDC_KERNELS_POISON") == "1":
        for tensor in tensors:
            # Bytes of 255 are NaN in every floating-point type.
            tensor.fill_(255 if tensor.dtype == torch.uint8 else torch.nan)
    return tensors


def _place_scratch(launches: Sequence[Launch]) -> int:
    """Gives offsets to the scratch buffers, sharing memory between those that never meet."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, launch in enumerate(launches):
        for buffer in launch.buffers():
            if buffer.slot is None:
                lives[buffer] = lives.get(buffer, (time, time))[0], time
    placed: list[Buffer] = []
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        first, last = lives[buffer]
        rivals = [b for b in placed if lives[b][0] <= last and first <= lives[b][1]]
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset < buffer.offset + buffer.nbytes:
                buffer.offset = max(buffer.offset, padded(rival.offset + rival.nbytes))
        buffer.slot = _SCRATCH
        placed.append(buffer)
    return max((padded(buffer.offset + buffer.nbytes) for buffer in placed), default=0)


class Program:
    """Its tensors are those given to ``run``, then the fresh ones, then the scratch memory."""

    def __init__(
        self, launches: Sequence[Launch], fresh: Sequence[Fresh], device: torch.device
    ) -> None:
        self.launches, self.device = launches, device
        self.fresh = [*fresh, Fresh((_place_scratch(launches),), torch.uint8)]

    @functools.cached_property
    def _steps(self) -> list[tuple[Callable[..., None], Callable[[Sequence[int]], Any]]]:
        variants = [launch.variant() for launch in self.launches]
        missing = [v for v in dict.fromkeys(variants) if (self.device, v) not in _compiled]
        target = triton.runtime.driver.active.get_current_target()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            kernels = pool.map(lambda variant: variant.compile(target), missing)
            _compiled.update(zip([(self.device, v) for v in missing], kernels, strict=True))
        return [
            (_compiled[self.device, variant][launch.grid], launch.binder())
            for launch, variant in zip(self.launches, variants, strict=True)
        ]

    def run(self, given: Sequence[Tensor]) -> list[Tensor]:
        """Returns the fresh tensors. On the meta device it only allocates."""
        fresh = allocate(self.fresh, self.device)
        tensors = [*given, *fresh]
        if self.device.type == "cuda" and not INTERPRETED:
            with torch.cuda.device(self.device):
                self.enqueue(tensors)
        elif self.device.type != "meta":
            for launch in self.launches:
                launch.interpret(tensors)
        return fresh[:-1]

    def enqueue(self, tensors: Sequence[Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        for kernel, bind in self._steps:
            kernel(*bind(addresses), stream=stream)
