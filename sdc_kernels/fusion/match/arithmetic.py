"""Rules for elementwise calls. Each has the signature of the call that it reads."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...chain.building import link_for
from ...chain.ops import Activation, Affine, Conv, Gather, Link, Product, Sum
from ...torch_private import hint_of
from .steps import Adapter, Found, Step, alike, follow, is_one, need, seen_as, setting
from .views import is_whole

_UNLIKE = "its operands differ in shape; expand the smaller one to a map, or leave it"


def _in_place(found: Found, input: Any, inplace: bool) -> Found:
    return found | {"returns": input if inplace and isinstance(input, Step) else None}


def activate(activation: Activation, input: Step, inplace: bool = False) -> Found:
    return _in_place(follow(activation, input), input, inplace)


def _with_alpha(activation: Activation, x: Step, alpha: Any, inplace: bool) -> Found:
    link = Link(Sum(), (0,), None, activation, float(setting(alpha)))
    return _in_place(follow([link], x), x, inplace)


def leaky_relu(input: Step, negative_slope: Any = 0.01, inplace: bool = False) -> Found:
    return _with_alpha(Activation.LEAKY_RELU, input, negative_slope, inplace)


def elu(input: Step, alpha: Any = 1.0, inplace: bool = False) -> Found:
    return _with_alpha(Activation.ELU, input, alpha, inplace)


def gelu(input: Step, approximate: str = "none") -> Found:
    need(approximate in ("none", "tanh"))
    return follow(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU, input)


def hardtanh(input: Step, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Found:
    need((setting(min_val), setting(max_val)) == (0, 6))
    return activate(Activation.RELU6, input, inplace)


def glu(input: Step, dim: int = -1) -> Found:
    half, odd = divmod(input.channels or 0, 2)
    need(input.axes[dim] == "c" and half and not odd, "it does not halve the channels")
    halves = [Link(Gather(tuple(range(start, start + half))), (0,)) for start in (0, half)]
    links = [*halves, link_for(Activation.SIGMOID, (-1,)), Link(Product(), (-3, -1))]
    return follow(links, input, channels=half)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_per_channel(tensor: Any, x: Any) -> bool:
    """Whether the tensor is a small one that has at most one number for each channel of ``x``."""
    if not (isinstance(tensor, Step) and isinstance(x, Step) and x.is_map and x.sizes):
        return False
    sizes = tensor.sizes or ()
    fits = tensor.has_floats and len(sizes) <= len(x.axes) and tensor.device == x.device
    triples = zip(x.axes[::-1], sizes[::-1], (x.hints or ())[::-1], strict=False)
    matches = (is_one(n) or (axis == "c" and type(n) is int and n == c) for axis, n, c in triples)
    could_overflow = not sizes and x.dtype == torch.float16 != tensor.dtype
    return tensor.aside and fits and all(matches) and not could_overflow


def _vector(channels: int, dtype: Any, change: Adapter | None, tensor: Tensor) -> Tensor:
    # A tensor with no dimensions does not promote a product's dtype, as a vector would.
    tensor = tensor.to(dtype) if tensor.dim() == 0 else tensor
    vector = (change(tensor) if change else tensor).reshape(-1)
    return vector if len(vector) == channels else vector.expand(channels)


def _affine(x: Step, affine: Affine, change: Adapter | None = None, **tensors: Step) -> Found:
    channels = int((x.sizes or ())[x.axes.index("c")])
    adapter = functools.partial(_vector, channels, x.dtype, change)
    odd = [role for role, tensor in tensors.items() if change or tensor.hints != (channels,)]
    return follow(affine, x, tensors=tensors, adapters=dict.fromkeys(odd, adapter))


def _same_size(first: Step, second: Step, axes: str = "nchwp") -> bool:
    """As far as is known. Each call checks the real sizes again."""
    if not (first.sizes or second.sizes):
        return first.channels == second.channels and (
            "h" not in axes or first.pooled == second.pooled
        )
    sizes = zip(first.sizes or (), second.sizes or (), strict=True)
    hints = zip(first.hints or (), second.hints or (), strict=True)
    triples = zip(first.axes, sizes, hints, strict=True)
    return all(
        a == b and is_one(m) == is_one(n) for axis, (m, n), (a, b) in triples if axis in axes
    )


def _operands(first: Step, second: Step) -> list[Step]:
    """A result is laid out as its first whole map is. A broadcast one could change part of that."""
    operands = alike(first, second)
    axes = operands[0].axes
    spans = zip(axes, first.hints or (), map(hint_of, first.strides), strict=False)
    strides = {axis: stride for axis, size, stride in spans if size > 1}
    is_in_order = "c" in strides or sorted(strides.values(), reverse=True) == [*strides.values()]
    need(all(strides.values()) and is_in_order, "its first operand is broadcast; swap the two")
    return operands


def _sum(first: Any, second: Any, sign: float) -> Found:
    """``first + sign * second``."""
    if _is_number(second):
        return follow(Affine(offset=float(sign * second)), first)
    if _is_number(first):
        return follow(Affine(factor=float(sign), offset=float(first)), second)
    if _is_per_channel(second, first):
        change = None if sign == 1 else functools.partial(torch.mul, other=sign)
        return _affine(first, Affine(shift=True), change, shift=second)
    if _is_per_channel(first, second):
        return _affine(second, Affine(shift=True, factor=float(sign)), shift=first)
    first, second = _operands(first, second)
    need(_same_size(first, second), _UNLIKE)
    scaled = [link_for(Affine(factor=float(sign)), (1,)), Link(Sum(), (0, -1))]
    return follow(Sum() if sign == 1 else scaled, first, second)


def add(input: Any, other: Any, *, alpha: Any = 1, inplace: bool = False) -> Found:
    need(_is_number(alpha))
    return _in_place(_sum(input, other, alpha), input, inplace)


def sub(input: Any, other: Any, *, alpha: Any = 1, inplace: bool = False) -> Found:
    return add(input, other, alpha=-alpha, inplace=inplace)


def neg(input: Step, *, inplace: bool = False) -> Found:
    return mul(input, -1, inplace=inplace)


def _is_per_sample(tensor: Step, x: Step) -> bool:
    sizes = tensor.sizes or ()
    fits = tensor.aside and len(sizes) == len(x.axes) > 1 and all(map(is_one, sizes[1:]))
    return fits and x.is_map and (tensor.hints or ())[0] == (x.hints or ())[0]


def _gated_by_pixel(x: Step, gate: Step) -> Found:
    """A 1x1 conv of ones repeats the gate's one channel."""
    need(_same_size(x, gate, "n" if x.pooled else "nhwp") and x.channels, _UNLIKE)
    shape, graph = (x.channels or 0, 1, 1, 1), x.node.graph
    options = {"dtype": gate.dtype, "device": gate.node.meta["example_value"].device}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.call_function(torch.ones, (shape,), options)
    ones = Step(node, "ones", [], aside=True, sizes=shape, dtype=gate.dtype)
    first, second = (gate, x) if x.pooled else (x, gate)
    product = Link(Product(), (-1, 1) if x.pooled else (0, -1))
    links = [Link(Conv(shape[0]), (0 if x.pooled else 1,)), product]
    return follow(links, first, second, tensors={"weight": ones})


def _product(first: Any, second: Any) -> Found:
    for x, other in (first, second), (second, first):
        if _is_number(other):
            return follow(Affine(factor=float(other)), x)
    need(isinstance(first, Step) and isinstance(second, Step))
    for x, other in (first, second), (second, first):
        if _is_per_channel(other, x):
            return _affine(x, Affine(scale=True), scale=other)
        if _is_per_sample(other, x):
            return follow(Product(), x, seen_as(other, x.axes, int(x.sizes[x.axes.index("c")])))
    first, second = _operands(first.gate or first, second.gate or second)
    for x, gate in (first, second), (second, first):
        if gate.sizes and gate.channels == 1 != x.channels and not gate.pooled:
            return _gated_by_pixel(x, gate)
    if first.pooled and not second.pooled:
        first, second = second, first
    need(_same_size(first, second, "nc" if second.pooled else "nchwp"), _UNLIKE)
    return follow(Product(), first, second)


def mul(input: Any, other: Any, *, inplace: bool = False) -> Found:
    found = _product(input, other)
    # An expanded gate may not be what gives the result its size.
    for gate, x in (input, other), (other, input):
        need(not getattr(gate, "gate", None) or (not x.gate and gate.hints == x.hints), _UNLIKE)
    need(not (inplace and isinstance(input, Step)) or found["sources"][0].node is input.node)
    return _in_place(found, input, inplace)


def div(input: Step, other: Any, *, inplace: bool = False) -> Found:
    if _is_per_channel(other, input):
        need(torch.float16 not in (other.dtype, input.dtype), "a reciprocal could overflow")
        found = _affine(input, Affine(scale=True), torch.reciprocal, scale=other)
        return _in_place(found, input, inplace)
    need(_is_number(other) and other, "chains divide only by a number, or one for each channel")
    return mul(input, 1 / other, inplace=inplace)


def addcmul(input: Step, tensor1: Step, tensor2: Step) -> Found:
    x, scale = (tensor1, tensor2) if _is_per_channel(tensor2, tensor1) else (tensor2, tensor1)
    need(_is_per_channel(scale, x) and _is_per_channel(input, x))
    return _affine(x, Affine(scale=True, shift=True), scale=scale, shift=input)


def power(input: Step, exponent: Any = 2) -> Found:
    need(_is_number(exponent) and exponent == 2)
    return follow(Product(), input, input)


def dropout(
    function: Callable[..., Tensor],
    input: Step,
    p: Any = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Found:
    need(0 <= setting(p) <= 1 and type(training) is bool)
    if not training or setting(p) == 0:
        return {"returns": input}
    whole_maps = function is not F.dropout
    need(not whole_maps or input.axes == ("ncw" if function is F.dropout1d else "nchw"))
    # On a GPU, which number goes to which element depends on gaps in memory.
    is_dense = input.name == "contiguous" or (is_whole(input) and not input.base.margins)
    need(whole_maps or is_dense, "its input is a slice")
    draw = functools.partial(function, p=setting(p), training=True, inplace=inplace)
    known: Any = {"axes": input.axes, "channels": input.channels, "dtype": input.dtype}
    mask = Step(input.node, "mask", [], mask=draw, pooled=whole_maps, **known)
    return _in_place(follow(Product(), input, mask), input, inplace)


def cast(result: Step, input: Step, *args: Any, **kwargs: Any) -> Found:
    itself = result.dtype and result.node.meta["example_value"] is input.node.meta["example_value"]
    need(itself and "memory_format" not in kwargs)
    return {"returns": input}
