"""The order in memory that plain PyTorch would give a region's results, as ``view`` can tell."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...chain.ops import Activation, Conv, Gather, Norm, Product, Sum
from ...chain.order import NCHW, NHWC, Order, order_from, order_of
from ...chain.shapes import Shape
from ...torch_private import hint_of
from .regions import Region
from .steps import Step


def _standard(channels_last: bool) -> Order:
    return NHWC if channels_last else NCHW


def _order_after(step: Step, given: Sequence[Order], is_open: bool) -> Order:
    """``is_open`` says that the result has one channel or one pixel, so both layouts coincide."""
    action, first, source = step.action, given[0], step.sources[0].view
    if step.view:
        channels = source.channels if source else step.view.channels
        merges = step.view.channels.ndim < channels.ndim and len(set(np.diff(channels.flat))) > 1
        return NCHW if merges or (step.name == "contiguous" and not is_open) else first
    if step.returns:
        return first
    if isinstance(action, Conv):
        weight = step.tensors["weight"]
        of_weight = NCHW if action.linear else order_from(weight.sizes or (), weight.strides)
        return _standard(NHWC in (first, of_weight))
    if isinstance(action, Sum | Product | Activation):
        return NCHW if is_open and action is not Activation.RELU6 else first
    if isinstance(action, Gather):
        return _standard(step.name != "getitem" and set(given) == {NHWC})
    loses_order = step.name == "mean" or (isinstance(action, Norm) and is_open)
    return _standard(first == NHWC and not loses_order)


def plain_orders(region: Region, inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Order]:
    """One for each output. ``shapes`` are those of the chain's values."""
    orders = dict(zip(region.inputs, map(order_of, inputs), strict=True))
    for step in region.steps:
        value = region.values.get(step.returns or step, region.values.get(step.base))
        if step.sources and value is not None:
            _, channels, height, width = map(hint_of, shapes[value])
            given = [orders.get(source, NCHW) for source in step.sources]
            orders[step] = _order_after(step, given, 1 in (channels, height * width))
    return [orders[step] for step in region.outputs]
