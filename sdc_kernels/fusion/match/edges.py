"""Between a model's tensors and a chain's maps: views at its edges, and dropout's masks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...chain.call import Call
from ...chain.ops import Chain, Sum
from ...chain.order import NCHW, in_order, order_of
from .layouts import plain_orders, strides_of
from .regions import Region
from .steps import Adapter, Step


def to_map(axes: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() != len(axes):
        raise ValueError(f"input must have {len(axes)} dimensions")
    order = [axes.index(axis) for axis in "nchw" if axis in axes]
    x = x if order == sorted(order) else x.permute(order)
    x = x if "h" in axes else x.unsqueeze(2)
    return x if "w" in axes else x.unsqueeze(3)


def from_map(axes: str, y: Tensor) -> Tensor:
    if len(axes) < 4:
        y = y.flatten(len(axes) - 1)
    order = [sorted(axes, key="nchwp".index).index(axis) for axis in axes]
    return y if order == sorted(order) else y.permute(order)


def _widened(axes: str, channels: int, x: Tensor) -> Tensor:
    return to_map(axes, x).expand(-1, channels, -1, -1).contiguous()


def _unflattened(axes: str, plane: Sequence[int], x: Tensor) -> Tensor:
    return to_map(axes.replace("p", "hw"), x.unflatten(axes.index("p"), plane))


def input_adapter(step: Step) -> Adapter | None:
    if "p" in step.axes:
        return functools.partial(_unflattened, step.axes, step.plane)
    if step.recasts and (step.hints or ())[step.axes.index("c")] == 1 < (step.channels or 0):
        return functools.partial(_widened, step.axes, step.channels or 0)
    return None if step.axes == "nchw" else functools.partial(to_map, step.axes)


def _as_sliced(axes: str, margins: Sequence[int], y: Tensor) -> Tensor:
    whole = F.pad(y, (0, margins[-1], 0, margins[2] if "h" in axes else 0))
    whole = whole if order_of(whole) == order_of(y) else in_order(whole, order_of(y))
    return from_map(axes, whole[:, :, : y.size(2), : y.size(3)])


def output_adapter(step: Step) -> Adapter | None:
    if any(step.margins):
        return functools.partial(_as_sliced, step.axes, step.margins)
    return None if step.axes == "nchw" else functools.partial(from_map, step.axes)


def without_masks(chain: Chain, count: int) -> Chain:
    """The chain without its last few inputs. Its other values keep their shapes and dtypes."""
    first = chain.inputs - count
    links = []
    for link in chain.links:
        kept = (s for s in link.sources if not first <= s < chain.inputs)
        sources = tuple(s if s < first else s - count for s in kept)
        op = link.op if len(sources) == len(link.sources) else Sum()
        links.append(dataclasses.replace(link, op=op, sources=sources))
    return Chain(first, tuple(links), tuple(value - count for value in chain.outputs))


def blank_masks(region: Region, bare: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each is laid out as its map would be. ``bare`` is a call of the chain without them."""
    key, count = ("masks", *strides_of(inputs)), len(region.dropouts)
    if key not in bare.plans:
        orders, forms = plain_orders(region, bare, inputs, missing=count), []
        for step in region.dropouts:
            (x, mask), value = step.sources, region.values[step.returns or step] - count
            shape, dtype = bare.shapes[value], mask.dtype or bare.dtypes[value]
            form = ((*shape[:2], 1, 1), NCHW) if mask.pooled else (tuple(shape), orders[x])
            forms.append((*form, dtype))
        bare.plans[key] = forms
    device, forms = bare.device, bare.plans[key]
    return [torch.empty_permuted(*form, dtype=dtype, device=device) for *form, dtype in forms]


def drawn(step: Step, blank: Tensor) -> Tensor:
    """PyTorch's own dropout of ones, which takes the numbers that it would for the map."""
    mask = step.sources[1]
    assert mask.mask
    result = mask.mask(from_map(mask.axes, blank.fill_(1)))
    if "p" in mask.axes:
        return _unflattened(mask.axes, blank.shape[2:], result)
    return to_map(mask.axes, result)
