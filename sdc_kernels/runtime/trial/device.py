"""What a trial asks of its device. CPU tensors come here only on Triton's interpreter."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ..measuring import synchronize

Result = TypeVar("Result")


def model_of(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.multi_processor_count} multiprocessors"


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def is_lost(device: torch.device) -> bool:
    """After a kernel's bad address, every later call to the GPU fails."""
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def without_tuning() -> Iterator[None]:
    """Suspends ``cudnn.benchmark``, whose search would be wasted on shapes that never return."""
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = True


def run_apart(device: torch.device, work: Callable[[], Result]) -> Result:
    """Runs on the caller's stream, but on a thread of its own.

    That leaves behind all that PyTorch keeps for each thread: autocast, inference mode, a
    checkpoint's hooks, a compiler's fake tensors and a backward pass under way.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> Result:
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        # The device's autograd thread may be the very caller that waits for us.
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    synchronize(device)  # An earlier fault must not count as ours.
    with ThreadPoolExecutor(1, "sdc_kernels trial") as pool:
        result = pool.submit(run).result()
    if stream is not None:
        torch.cuda.empty_cache()
    return result
