"""A planned pass, ready to run: it allocates its tensors, compiles once and launches in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from . import triton_private
from .launch import INTERPRETED, Launch, Variant
from .plan.launches import Fresh, ProgramPlan

_compiled: dict[tuple[torch.device, Variant], Any] = {}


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


class Program:
    """Its tensors are those given to ``run``, then the fresh ones, then the scratch memory."""

    def __init__(self, plan: ProgramPlan, device: torch.device) -> None:
        self.launches = [Launch(launch) for launch in plan.launches]
        self.fresh, self.device = plan.fresh, device

    @functools.cached_property
    def _steps(self) -> list[tuple[Callable[..., None], tuple[Any, ...], Callable[..., Any]]]:
        variants = [launch.variant() for launch in self.launches]
        missing = [v for v in dict.fromkeys(variants) if (self.device, v) not in _compiled]
        target = triton_private.current_target()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            kernels = pool.map(lambda variant: variant.compile(target), missing)
            _compiled.update(zip([(self.device, v) for v in missing], kernels, strict=True))
        return [
            (
                *triton_private.launcher(_compiled[self.device, variant], launch.grid),
                launch.binder(),
            )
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
        stream = triton_private.current_stream(self.device.index)
        for start, settings, bind in self._steps:
            start(stream, *settings, *bind(addresses))
