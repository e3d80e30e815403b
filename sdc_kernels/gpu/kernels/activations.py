"""Every activation that the kernels know. A new one is one more branch here."""

from typing import NamedTuple

import triton
import triton.language as tl


class Activated(NamedTuple):
    """The compiler drops whichever goes unused."""

    y: tl.tensor
    slope: tl.tensor


@triton.jit
def _clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN, as PyTorch does."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> Activated:
    if NAME == "RELU":
        y = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "RELU6":
        y = _clamp(x, 0.0, 6.0)
        slope = tl.where((x <= 0) | (x >= 6), 0.0, 1.0)
    elif NAME == "SILU":
        gate = 1 / (1 + tl.exp(-x))
        y = x * gate
        slope = gate + y * (1 - gate)
    elif NAME == "HARDSWISH":
        y = x * _clamp(x + 3, 0.0, 6.0) * (1 / 6)
        slope = tl.where(x <= -3, 0.0, tl.where(x >= 3, 1.0, x * (1 / 3) + 0.5))
    elif NAME == "SIGMOID":
        y = 1 / (1 + tl.exp(-x))
        slope = y * (1 - y)
    else:
        tl.static_assert(NAME == "HARDSIGMOID", "this activation has no kernel")
        y = _clamp(x + 3, 0.0, 6.0) * (1 / 6)
        slope = tl.where((x > -3) & (x < 3), 1 / 6, 0.0)
    return Activated(y, slope)
