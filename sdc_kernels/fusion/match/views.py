"""Views that only move channels: slices, chunks, and shuffles by reshape and transpose.

Each is followed on an array of channel numbers. The batch and map axes must stay where they are.
"""

from typing import Any

import numpy as np

from ...torch_private import hint_of
from .steps import Found, Step, View, need

EVERYTHING = slice(None)


def always_equal(first: Any, second: Any) -> bool:
    """Comparing symbolic sizes makes Dynamo guard the answer."""
    return hint_of(first) == hint_of(second) and bool(first == second)


def _view_of(x: Step) -> View:
    if x.view and not x.parts:
        return x.view
    need((x.is_map or x.flat) and x.channels)
    return View(x, np.arange(x.channels or 0))


def _found(x: Step, channels: np.ndarray, flat: bool) -> Found:
    need(channels.size and channels.ndim and not (flat and channels.ndim > 1))
    base = x.base
    width = len(channels) if channels.ndim == 1 else None
    known = {"channels": width, "pooled": base.pooled, "is_map": bool(width) and not flat}
    return {"view": View(base, channels), "sources": (x,), "flat": flat, **known}


def reshape(result: Step, x: Step, *args: Any, **kwargs: Any) -> Found:
    """Goes by the result's sizes, so it serves any call that keeps the elements in order."""
    base, channels = _view_of(x)
    need(result.sizes and base.sizes and result.dtype == x.dtype)
    (batch, *middle), wanted = result.sizes or (), base.sizes or ()
    flat = base.pooled and len(middle) == 1
    if not flat:
        *middle, height, width = middle
        need(always_equal(height, wanted[2]) and always_equal(width, wanted[3]))
    need(always_equal(batch, wanted[0]))
    return _found(x, channels.reshape([int(size) for size in middle]), flat)


def flatten(result: Step, x: Step, start_dim: int = 0, end_dim: int = -1) -> Found:
    if result.sizes:
        return reshape(result, x)
    need((start_dim, end_dim) == (1, -1) and x.pooled)
    return _found(x, _view_of(x).channels.reshape(-1), True)


def split(result: Step, x: Step, sections: Any, dim: int = 0) -> Found:
    need(x.is_map and dim in (1, -3))
    channels = _view_of(x).channels
    widths = [int(part.size(1)) for part in result.node.meta["example_value"]]
    need(all(widths))
    parts = np.split(channels, np.cumsum(widths[:-1], dtype=int))
    return {"view": View(x.base, channels), "sources": (x,), "parts": parts}


def permute(x: Step, *dims: Any) -> Found:
    channels = _view_of(x).channels
    rank = channels.ndim + 3
    axes = [range(rank)[dim] for dim in (dims[0] if len(dims) == 1 else dims)]
    need(not x.flat and len(axes) == rank and [axes[0], *axes[-2:]] == [0, rank - 2, rank - 1])
    return _found(x, channels.transpose([axis - 1 for axis in axes[1:-2]]), False)


def transpose(x: Step, dim0: int, dim1: int) -> Found:
    dims = list(range(_view_of(x).channels.ndim + 3))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(x, dims)


def contiguous(x: Step) -> Found:
    return _found(x, _view_of(x).channels, x.flat)


def channel_index(index: Any) -> Any:
    """The ``i`` of ``x[:, i]``, however many whole axes follow it."""
    need(type(index) is tuple and 2 <= len(index) <= 4 and index[0] == EVERYTHING)
    need(index[2:] == (...,) or all(rest == EVERYTHING for rest in index[2:]))
    return index[1]


def take(x: Step, index: Any) -> Found:
    if x.parts:
        need(type(index) is int)
        return _found(x, x.parts[index], False)
    part = channel_index(index)
    need(type(part) is slice and x.is_map)
    return _found(x, _view_of(x).channels[part], False)
