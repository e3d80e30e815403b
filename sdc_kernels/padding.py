"""Padding that depends on the size of a map, as one op whose branch ``fuse`` need not trace."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Adds zeros on the right and below. Returns ``x`` itself where none are needed."""
    right, bottom = -x.size(3) % multiple, -x.size(2) % multiple
    if torch.compiler.is_exporting() or right or bottom:
        return F.pad(x, (0, right, 0, bottom))
    return x
