"""Views that only move channels: slices, chunks, and shuffles by reshape and transpose.

Each is followed on an array of channel numbers. The batch and map axes must stay where they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .nodes import Node, View

Found = dict[str, Any]
"""The fields of a node that a rule has worked out."""
EVERYTHING = slice(None)


class Unfit(Exception):
    """A chain cannot take this call. The message, if any, is for ``explain``."""


def need(condition: Any, reason: str = "") -> None:
    if not condition:
        raise Unfit(reason)


def _view_of(x: Node) -> View:
    if x.view:
        return x.view
    need(x.batch and x.channels)
    return View(x, np.arange(x.channels or 0))


def _found(x: Node, channels: np.ndarray, flat: bool) -> Found:
    need(channels.size and channels.ndim and not (flat and channels.ndim > 1))
    base = _view_of(x).base
    width = len(channels) if channels.ndim == 1 else None
    known = {"channels": width, "batch": base.batch, "pooled": base.pooled, "flat": flat}
    return {"view": View(base, channels), "sources": (x,), **known}


def _integers(*values: Any) -> bool:
    return all(type(value) is int for value in values)


def _spread(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes both ``view(a, b)`` and ``view((a, b))``."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], tuple | list) else values


def _is_size(size: Any, of: Node, axis: int) -> bool:
    if axis > 1 and of.pooled:
        return type(size) is int and size == 1
    if not isinstance(size, Node) or size.size_of is None:
        return False
    return size.size_of[0].base is of and size.size_of[1] == axis


def reshape(x: Node, *sizes: Any) -> Found:
    base, channels = _view_of(x)
    batch, *middle = _spread(sizes)
    flat = base.pooled and len(middle) == 1
    if not flat:
        *middle, height, width = middle
        need(_is_size(height, base, 2) and _is_size(width, base, 3))
    need(_integers(*middle) and min(middle) >= -1)
    inferred = type(batch) is int and batch == -1 and -1 not in middle
    need(inferred or (base.batch and _is_size(batch, base.batch, 0)))
    return _found(x, channels.reshape(middle), flat)


def permute(x: Node, *dims: Any) -> Found:
    channels = _view_of(x).channels
    rank = channels.ndim + 3
    axes = [range(rank)[dim] for dim in _spread(dims)]
    need(not x.flat and len(axes) == rank and [axes[0], *axes[-2:]] == [0, rank - 2, rank - 1])
    return _found(x, channels.transpose([axis - 1 for axis in axes[1:-2]]), False)


def transpose(x: Node, dim0: int, dim1: int) -> Found:
    dims = list(range(_view_of(x).channels.ndim + 3))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(x, dims)


def flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Found:
    channels = _view_of(x).channels
    need(start_dim == 1 and (end_dim == channels.ndim or (end_dim == -1 and x.pooled)))
    return _found(x, channels.reshape(-1), x.flat or end_dim == -1)


def contiguous(x: Node) -> Found:
    return _found(x, _view_of(x).channels, x.flat)


def channel_index(index: Any) -> Any:
    """The ``i`` of ``x[:, i]``, however many whole axes follow it."""
    need(type(index) is tuple and 2 <= len(index) <= 4 and index[0] == EVERYTHING)
    need(index[2:] == (...,) or all(rest == EVERYTHING for rest in index[2:]))
    return index[1]


def take(x: Node, index: Any) -> Found:
    part = channel_index(index)
    need(type(part) is slice and (part.step is None or part.step > 0) and x.channels and not x.flat)
    return _found(x, _view_of(x).channels[part], False)


def chunk_widths(x: Node, chunks: int, dim: int = 0) -> list[int]:
    need(x.channels and _integers(chunks) and chunks > 0)
    return split_widths(x, -(-(x.channels or 0) // chunks), dim)


def split_widths(x: Node, split_size: Any, dim: int = 0) -> list[int]:
    total = x.channels or 0
    need(x.batch and total and dim == 1 and not x.flat)
    if type(split_size) is int:
        return [min(split_size, total - start) for start in range(0, total, split_size)]
    need(_integers(*split_size) and min(split_size) > 0 and sum(split_size) == total)
    return list(split_size)


SPLITS: dict[str, Callable[..., list[int]]] = {"chunk": chunk_widths, "split": split_widths}
