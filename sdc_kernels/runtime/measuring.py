"""Times and errors of a step, as the trial and ``compare`` both take them."""

from __future__ import annotations

import math
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FEWEST_ROUNDS, MOST_ROUNDS = 2, 7
NOISE_FACTOR = 4
"""Ours may be this many times as far from float64 as plain PyTorch is."""
ONE_FLIP = 2e-2
"""What a single value that rounds across a ReLU's kink can do to a gradient."""


def summary(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def synchronize(device: torch.device) -> None:
    """Waits for the current stream alone. Others may be waiting for another process."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def race(steps: Sequence[Callable[[], Any]], device: torch.device, seconds: float) -> list[float]:
    """Each step's best wall time, in seconds. They take turns, so that noise hits all alike."""
    best, deadline = [math.inf] * len(steps), time.perf_counter() + seconds
    synchronize(device)
    for done in range(MOST_ROUNDS):
        if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for index, step in enumerate(steps):
            start = time.perf_counter()
            step()
            synchronize(device)
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def gap(found: Tensor, wanted: Tensor, order: float = 2) -> Tensor:
    """The norm of the difference, left on the device."""
    if found.shape != wanted.shape:
        return wanted.new_full((), math.inf)
    dtype = torch.promote_types(wanted.dtype, torch.float32)
    return torch.linalg.vector_norm(found.to(dtype) - wanted.to(dtype), order)


def as_floats(numbers: Mapping[Any, Tensor]) -> dict[Any, float]:
    """Waits for the device only once. NaN becomes infinity, so that it passes no bound."""
    values = torch.stack([n.double() for n in numbers.values()]).tolist() if numbers else []
    return {key: math.inf if math.isnan(v) else v for key, v in zip(numbers, values, strict=True)}


def allows_tf32() -> bool:
    backends: Any = torch.backends
    return "tf32" in (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)


def epsilon(dtypes: Sequence[torch.dtype], tf32: bool) -> float:
    """That of the coarsest type. TF32 has the digits of float16."""
    return max(torch.finfo(dtype).eps for dtype in (*dtypes, *[torch.float16] * tf32))


def allowed_error(plain_error: float, eps: float, may_flip: bool) -> float:
    """The largest relative error that rounding explains, given plain PyTorch's own.

    ``may_flip`` is for a gradient through kinks. About ``eps`` of the values round across one, and
    each is then wholly wrong.
    """
    least = max(math.sqrt(eps), ONE_FLIP) if may_flip else max(2 * eps, 1e-4)
    return NOISE_FACTOR * plain_error + least
