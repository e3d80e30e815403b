"""The order of a map's axes in memory, as PyTorch judges it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch_private import hint_of

Order = tuple[int, ...]
"""A map's axes, outermost first."""
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def order_from(sizes: Sequence[int], strides: Sequence[int]) -> Order:
    sizes, strides = list(map(hint_of, sizes)), list(map(hint_of, strides))
    # Sizes of 1 leave the order open, and PyTorch then goes by their strides all the same.
    nested = (strides[a] >= strides[b] * sizes[b] for a, b in itertools.pairwise(NHWC))
    if all(nested) and strides[1] and strides[2] * sizes[2] != strides[1]:
        return NHWC
    order = tuple(sorted(NCHW, key=lambda axis: (-strides[axis], -sizes[axis])))
    return order if all(strides) and order != NHWC else NCHW


def order_of(x: Tensor) -> Order:
    return order_from(x.shape, x.stride())


def in_order(x: Tensor, order: Order, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=dtype or x.dtype, device=x.device).copy_(x)
