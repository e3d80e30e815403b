"""What the Triton kernels leave to PyTorch. It imports no Triton, so that the matcher can ask."""

from __future__ import annotations

from ..chain.ops import Activation, Affine, Conv, Norm, Op, Pool, Resize, Standardise
from ..chain.shapes import both


def lacks(action: Op | Norm | Affine | Activation) -> str | None:
    """Why there is no kernel for it, or None if there is one."""
    missing = isinstance(action, Affine | Standardise)
    if isinstance(action, Activation):
        missing = action > Activation.HARDSIGMOID
    elif isinstance(action, Resize):
        down, across = both(action.scale or 0.5)
        missing = action.mode != "nearest" or down != across or down % 1 > 0
    elif isinstance(action, Conv | Pool):
        sizes = action.kernel, action.stride, action.padding
        missing = any(isinstance(size, tuple) and len(set(size)) > 1 for size in sizes)
        if isinstance(action, Conv):
            missing |= both(action.dilation) != (1, 1)
        else:
            missing |= action.ceil_mode or not action.count_include_pad
    return f"Triton has no kernel for {action!r}" if missing else None
