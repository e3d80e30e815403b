"""Every activation that the kernels know. A new one is one more branch here."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import NamedActivation


class Activated(NamedTuple):
    """The compiler drops whichever goes unused."""

    y: tl.tensor
    slope: tl.tensor


@triton.jit
def _clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps NaN, as PyTorch does."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def activate(x: tl.tensor, activation: NamedActivation) -> Activated:
    NAME: tl.constexpr = activation.name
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
    elif NAME == "LEAKY_RELU":
        slope = tl.where(x > 0, 1.0, activation.alpha)
        y = x * slope
    elif NAME == "ELU":
        power = tl.exp(tl.where(x > 0, 0.0, x))
        # Near zero, taking 1 from the power would leave few of its digits.
        series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
        y = tl.where(x > 0, x, tl.where(x > -1 / 16, series, power - 1) * activation.alpha)
        slope = tl.where(x > 0, 1.0, power * activation.alpha)
    elif NAME == "GELU":
        # ``tl.erf`` branches for each element. This is Abramowitz and Stegun's formula 7.1.26,
        # within 1.5e-7 of it, and its exponential serves the slope too.
        bell, t = tl.exp(-0.5 * x * x), 1 / (1 + tl.abs(x) * (0.3275911 * 0.5**0.5))
        series = -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
        tail = 0.5 * bell * t * (0.254829592 + t * series)
        gate = tl.where(x > 0, 1 - tail, tail)
        y = x * gate
        slope = gate + x * bell * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif NAME == "GELU_TANH":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        GAIN: tl.constexpr = 1.5957691216057308  # sqrt(8 / pi)
        gate = 1 / (1 + tl.exp(x * (-GAIN - GAIN * 0.044715 * x * x)))
        y = x * gate
        slope = gate + y * (1 - gate) * (GAIN + GAIN * 3 * 0.044715 * x * x)
    else:
        tl.static_assert(NAME == "HARDSIGMOID", "this activation has no kernel")
        y = _clamp(x + 3, 0.0, 6.0) * (1 / 6)
        slope = tl.where((x > -3) & (x < 3), 1 / 6, 0.0)
    return Activated(y, slope)
