"""What the Triton kernels leave to PyTorch. It imports no Triton, so that the matcher can ask."""

from __future__ import annotations

from ..chain.ops import Activation, Affine, Norm, Op, Resize
from ..chain.shapes import both

LONGEST_RESIZED_SIDE = 2**21
"""Up to here, float32 finds the outputs that read an input to within one."""


def lacks(action: Op | Norm | Affine | Activation) -> str | None:
    """Why there is no kernel for it, or None if there is one."""
    if isinstance(action, Resize) and max(both(action.size or 0)) > LONGEST_RESIZED_SIDE:
        return "a resized side has over 2^21 pixels"
    return None
