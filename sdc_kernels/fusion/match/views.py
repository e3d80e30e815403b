"""Rules for calls that only move channels or axes: slices, joins, reshapes and permutations.

A view is followed on an array of channel numbers, and on the letters of its axes.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...chain.ops import Gather, Sum
from .steps import Found, Step, View, alike, always_equal, follow, is_one, need

EVERYTHING = slice(None)
_NOT_CHANNELS = "it does not go by channels"


def _view_of(x: Step) -> View:
    if x.view and not x.parts:
        return x.view
    need(x.is_map and x.channels and not x.parts)
    return View(x, np.arange(x.channels or 0))


def _found(x: Step, channels: np.ndarray, axes: str) -> Found:
    need(channels.size)
    known = {"channels": len(channels) if channels.ndim == 1 else None, "pooled": x.pooled}
    return {"view": View(x.base, channels), "sources": (x,), "axes": axes, **known}


def is_whole(x: Step) -> bool:
    """Whether it has all the channels of its base, in order."""
    return not x.view or x.view.channels.tolist() == list(range(x.base.channels or 0))


def _element_order(axes: str, plane: Sequence[Any]) -> str:
    """The axes that matter to a reshape."""
    units = [axis for axis, size in zip("hw", plane, strict=True) if is_one(size)]
    return re.sub("c+", "c", "".join(a for a in axes.replace("p", "hw") if a not in units))


def reshape(result: Step, x: Step, *args: Any, **kwargs: Any) -> Found:
    """Goes by the result's sizes, so it serves any call that keeps the elements in order."""
    channels, sizes = _view_of(x).channels, result.sizes or ()
    need(sizes and x.sizes and result.dtype == x.dtype)
    (height, width), order = x.plane, _element_order(x.axes, x.plane)
    wanted = {"n": (x.sizes or ())[0], "h": height, "w": width, "p": height * width}
    for pixels, are_last in itertools.product(("hw", "w", "p", ""), (True, False)):
        split = "c" * (len(sizes) - 1 - len(pixels))
        axes = "n" + (split + pixels if are_last else pixels + split)
        pairs = list(zip(axes, sizes, strict=False))
        fits = split and _element_order(axes, x.plane) == order
        if fits and all(axis == "c" or always_equal(size, wanted[axis]) for axis, size in pairs):
            return _found(x, channels.reshape([int(n) for axis, n in pairs if axis == "c"]), axes)
    raise ValueError


def flatten(result: Step, x: Step, start_dim: int = 0, end_dim: int = -1) -> Found:
    if result.sizes:
        return reshape(result, x)
    need((start_dim, end_dim) == (1, -1) and x.pooled)
    return _found(x, _view_of(x).channels.reshape(-1), "nc")


def expand(result: Step, input: Step, *sizes: Any) -> Found:
    """A gate, as hand-written squeeze-and-excitation spreads it over the maps."""
    pairs = zip(input.axes, input.hints or (), result.hints or (), strict=True)
    need(input.is_map and input.pooled and all(a == b for axis, a, b in pairs if axis in "nc"))
    return {"gate": input}


def split(result: Step, x: Step, sections: Any, dim: int = 0) -> Found:
    need(x.is_map and x.axes[dim] == "c", _NOT_CHANNELS)
    channels = _view_of(x).channels
    widths = [int(part.size(dim)) for part in result.node.meta["example_value"]]
    need(all(widths))
    parts = np.split(channels, np.cumsum(widths[:-1], dtype=int))
    return _found(x, channels, x.axes) | {"parts": parts}


def permute(input: Step, *order: Any, dims: Any = None) -> Found:
    channels, axes = _view_of(input).channels, input.axes
    order = tuple(range(len(axes))[d] for d in dims or (order[0] if len(order) == 1 else order))
    need(len(order) == len(axes) and order[0] == 0)
    splits = [axes[:dim].count("c") for dim in order if axes[dim] == "c"]
    return _found(input, channels.transpose(splits), "".join(axes[dim] for dim in order))


def transpose(input: Step, dim0: int, dim1: int) -> Found:
    dims = list(range(len(input.axes)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(input, dims)


def movedim(input: Step, source: int, destination: int) -> Found:
    dims = list(range(len(input.axes)))
    dims.insert(dims[destination], dims.pop(source))
    return permute(input, dims)


def contiguous(x: Step) -> Found:
    return _found(x, _view_of(x).channels, x.axes)


def indices_of(index: Any, rank: int) -> list[Any]:
    """One for each dimension, and a None for each new one."""
    items = list(index) if type(index) is tuple else [index]
    place = items.index(...) if ... in items else len(items)
    items = [item for item in items if item is not ...]
    rest = [EVERYTHING] * (rank - sum(item is not None for item in items))
    return items[:place] + rest + items[place:]


def take(result: Step, x: Step, index: Any) -> Found:
    if x.parts:
        need(type(index) is int)
        return _found(x, x.parts[index], x.axes)
    items = indices_of(index, len(x.axes))
    if (None in items or 0 in items) and all(item in (EVERYTHING, None, 0) for item in items):
        return reshape(result, x)  # It fails unless the axes that went had size 1.
    pairs = list(zip(x.axes, items, strict=True))
    need(x.is_map and all(axis == "c" or item == EVERYTHING for axis, item in pairs), _NOT_CHANNELS)
    if type(order := dict(pairs)["c"]) is slice:
        return _found(x, _view_of(x).channels[order], x.axes)
    need(isinstance(order, tuple | list) and x.axes == "nchw")
    inside = all(type(i) is int and 0 <= i < (x.channels or 0) for i in order)
    need(order and inside and len(set(order)) == len(order))
    return follow(Gather(tuple(order)), x, channels=len(order))


def cat(tensors: Sequence[Step], dim: int = 0) -> Found:
    tensors = alike(*tensors)
    need(tensors[0].axes[dim] == "c", "it does not join channels")
    widths = [x.channels or 0 for x in tensors]
    return follow(Gather(), *tensors, channels=sum(widths) if all(widths) else None)


def channel_shuffle(input: Step, groups: int) -> Found:
    total = input.channels or 0
    need(input.axes == "nchw" and total and groups > 0 and total % groups == 0)
    width = total // groups
    order = tuple(g * width + i for i in range(width) for g in range(groups))
    return follow(Gather(order), input)


def permute_channels(x: Step, index: Step, groups: int | None, order: str) -> Found:
    need(x.axes == "nchw" and x.channels == order.count(" ") + 1)
    return follow(Gather(tuple(map(int, order.split()))), x)


def _is_read_only_by(step: Step, reader: Step) -> bool:
    """Calls that ask its size or hand it on do not count, and no more may be to come."""
    same = [step, *(other for other in step.readers if other.returns is step)]
    met = {other.node for other in step.readers}
    others = [other for other in step.readers if other.number is None and other not in same]
    return others == [reader] and all(met.issuperset(other.node.users) for other in same)


def make_private(view: Step, writer: Step) -> None:
    """A view that is about to be overwritten becomes a map of its own, if nothing else shows it."""
    if not (view.is_map and is_whole(view) and view.base.links) or view.parts:
        return
    if any(reader is not writer and reader.number is None for reader in view.readers):
        return
    step = view
    while step.view:
        if not _is_read_only_by(step.sources[0], step):
            return
        step = step.sources[0]
    if view.sources[0].is_map and is_whole(view.sources[0]) and not view.sources[0].parts:
        view.links, view.view, view.shares = follow(Sum(), view.sources[0])["links"], None, None
