"""The order in memory that plain PyTorch would give a region's results, as ``view`` can tell."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...chain.call import Call
from ...chain.ops import Activation, Conv, Gather, Norm, Pool, Product, Standardise, Sum
from ...chain.order import NCHW, NHWC, Order, order_from, order_of
from ...torch_private import hint_of, is_traced
from .regions import Region
from .steps import Step


def _standard(channels_last: bool) -> Order:
    return NHWC if channels_last else NCHW


def _contiguous(axes: str) -> Order:
    letters = axes if "h" in axes else axes.replace("w", "hw").replace("p", "hw")
    return tuple(dict.fromkeys(map("nchw".index, letters + "hw")))


def _order_after(step: Step, given: Sequence[Order], is_open: bool, keeps_indices: bool) -> Order:
    """``is_open`` says that the result has one channel or one pixel, so both layouts coincide."""
    first, source, own = given[0], step.sources[0].view, _contiguous(step.axes)
    if step.name == "contiguous" and not is_open:
        return own
    if step.view:
        channels = source.channels if source else step.view.channels
        merges = step.view.channels.ndim < channels.ndim and len(set(np.diff(channels.flat))) > 1
        return own if merges else first
    if step.returns:
        return first
    link = step.links[-1]
    op, is_image = link.op, step.axes == "nchw"
    if isinstance(op, Conv):
        weight = step.tensors["weight"]
        if not is_image:
            return own
        return _standard(NHWC in (first, order_from(weight.sizes or (), weight.strides)))
    if step.name == "layer_norm":
        return own
    if isinstance(op, Sum | Product | Standardise) and not isinstance(link.norm, Norm):
        return own if is_open and link.activation is not Activation.RELU6 else first
    if isinstance(op, Gather):
        return _standard(step.name != "getitem" and set(given) == {NHWC}) if is_image else own
    if step.name == "mean" or (isinstance(link.norm, Norm) and is_open):
        return own
    is_kept = is_image or (isinstance(op, Pool) and (op.kind == "avg" or keeps_indices))
    return _standard(first == NHWC) if is_kept else own


def strides_of(inputs: Sequence[Tensor]) -> list[Any]:
    """All that the orders of one call depend on."""
    return [] if is_traced(inputs[0]) else list(map(Tensor.stride, inputs))


def plain_orders(
    region: Region, call: Call, inputs: Sequence[Tensor], missing: int = 0
) -> dict[Step, Order]:
    """``missing`` counts the masks that the call's chain lacks."""
    orders = dict(zip(region.inputs, map(order_of, inputs), strict=False))
    for step in region.steps:
        value = region.values.get(step.returns or step, region.values.get(step.base))
        if step.sources and value is not None:
            value -= missing if value >= len(region.inputs) else 0
            _, channels, height, width = map(hint_of, call.shapes[value])
            given = [orders.get(source, NCHW) for source in step.sources]
            # Without them, the CPU has a max pool of its own for sequences.
            keeps_indices = call.value_needs_grad[value] or call.device.type != "cpu"
            orders[step] = _order_after(step, given, 1 in (channels, height * width), keeps_indices)
    return orders
