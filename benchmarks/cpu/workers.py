"""Processes that time steps: ours with default settings, the peers' with a tuned allocator."""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from workloads import CpuWorkload, Step

import sdc_kernels as sk
from sdc_kernels.chain.analysis import link_macs
from sdc_kernels.chain.call import Call
from sdc_kernels.chain.ops import Conv
from sdc_kernels.cpu import executor

# Without these, page faults on fresh tensors take over 40% of eager PyTorch's step.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}
AVX2_ONLY = {
    "SDC_KERNELS_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

_steps: dict[str, Step] = {}


class WorkerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._start()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, self._environment):
            self(forget)

    def __call__(self, function: Any, *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            # PyTorch's bfloat16 convs crash on a few shapes. Only that benchmark should fail.
            self._start()
            raise RuntimeError(f"the worker with settings {self._environment} died") from error

    def close(self) -> None:
        self._pool.shutdown()


# The functions below run inside a worker.


def forget() -> None:
    _steps.clear()
    gc.collect()
    sk.release_workspace()


def load(workload: CpuWorkload, contender: str, threads: int) -> list[int]:
    """Builds a step and warms it up. Returns the convs' multiply-adds of each C++ chain in it."""
    torch.set_num_threads(threads)
    step = _steps[contender] = workload.build(contender)
    with mock.patch.object(executor, "forward", wraps=executor.forward) as spy:
        step()
    return [_conv_macs(made.args[0]) for made in spy.call_args_list]


def _conv_macs(call: Call) -> int:
    counted = zip(call.chain.links, link_macs(call), strict=True)
    return sum(macs for link, macs in counted if isinstance(link.op, Conv))


def seconds_per_step(contender: str, steps: int) -> float:
    step = _steps[contender]
    if steps > 1:
        step()  # The caches hold another contender's data.
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_growth(workload: CpuWorkload, contender: str, threads: int) -> int:
    """How far two steps raise resident memory, in bytes. Needs a fresh worker."""
    torch.set_num_threads(threads)
    step = workload.build(contender)
    gc.collect()
    sk.release_workspace()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    step(), step()
    return status_bytes("VmHWM") - before
