"""Which PyTorch calls a chain can take. Each rule has the signature of the call that it reads."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F

from ..chain.ops import Activation, Conv, Gate, Gather, Mean, Norm, Op, Pool, Sum, Upsample
from . import views
from .guard import Evidence
from .nodes import Node
from .views import Found, Unfit, need

_UNLIKE = "its operands are not known to have shapes that suit a chain"


def follow(action: Op | Norm | Activation, *sources: Node, **changes: Any) -> Found:
    """A result that is like its first source, but for ``changes``."""
    need(all(isinstance(source, Node) for source in sources))
    need(not any(source.place for source in sources), "it acts on a parameter or a buffer")
    first = sources[0]
    need(all(not source.view or source.channels for source in sources))
    need(isinstance(action, Activation) or "flat" in changes or not any(s.flat for s in sources))
    batch = first.batch if all(source.batch is first.batch for source in sources) else None
    known = {"channels": first.channels, "batch": batch, "pooled": first.pooled, "flat": first.flat}
    return {"action": action, "sources": sources, **known, **changes}


def _square(value: Any, name: str) -> int:
    sides = list(value) if isinstance(value, tuple | list) else [value]
    need(len(sides) in (1, 2) and all(type(side) is int for side in sides), f"its {name} varies")
    need(sides[0] == sides[-1], f"its {name} is not square")
    return sides[0]


def _weights(evidence: Evidence, weight: Any, bias: Any) -> tuple[tuple[int, ...], Found]:
    given = {"weight": weight} | ({} if bias is None else {"bias": bias})
    stored = all(isinstance(node, Node) and node.place for node in given.values())
    need(stored, "its weight or bias is computed")
    # A chain updates running statistics only once it has run.
    need(bias is None or not bias.place.name.startswith("running_"), "its bias is a statistic")
    return evidence.weight_shape(weight.place), {role: n.place for role, n in given.items()}


def convolve(
    evidence: Evidence,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Found:
    """A ``padding`` of None stands for TensorFlow's "same"."""
    (channels, per_group, *sides), tensors = _weights(evidence, weight, bias)
    need(len(sides) == 2 and type(groups) is int)
    kernel, stride = _square(sides, "kernel"), _square(stride, "stride")
    need(_square(dilation, "dilation") == 1, "it is dilated")
    if padding is None or (padding == "same" and stride == 1):
        padding = kernel // 2 if stride == 1 and kernel % 2 else "same"
    else:
        padding = 0 if padding == "valid" else _square(padding, "padding")
    op = Conv(channels, kernel, stride, padding, groups, bias is not None)
    found = follow(op, input, channels=channels, tensors=tensors)
    if input.channels is None:
        input.channels = per_group * groups
    return found | {"pooled": input.pooled and kernel == 1 and padding == 0}


def linear(evidence: Evidence, input: Node, weight: Node, bias: Node | None = None) -> Found:
    need(input.flat)
    (channels, _), tensors = _weights(evidence, weight, bias)
    op = Conv(channels, bias=bias is not None)
    return follow(op, input, channels=channels, tensors=tensors, flat=True)


def _activate(activation: Activation, input: Node, inplace: bool = False) -> Found:
    return follow(activation, input, in_place=bool(inplace))


def _hardtanh(input: Node, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Found:
    need((min_val, max_val) == (0, 6))
    return _activate(Activation.RELU6, input, inplace)


def _pool(kind: Literal["avg", "max"], x: Node, kernel: Any, stride: Any, padding: Any) -> Found:
    sizes = _square(kernel, "kernel"), _square(stride or kernel, "stride")
    return follow(Pool(kind, *sizes, _square(padding, "padding")), x, pooled=False)


def _avg_pool(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Found:
    counted = count_include_pad or _square(padding, "padding") == 0
    need(counted and not ceil_mode and divisor_override is None, "it has unusual options")
    return _pool("avg", input, kernel_size, stride, padding)


def _max_pool(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    unusual = _square(dilation, "dilation") != 1 or ceil_mode or return_indices
    need(not unusual, "it has unusual options")
    return _pool("max", input, kernel_size, stride, padding)


def _adaptive_avg_pool(input: Node, output_size: Any) -> Found:
    need(_square(output_size, "output size") == 1, "its output is not 1x1")
    return follow(Mean(), input, pooled=True)


def _mean(input: Node, dim: Sequence[int], keepdim: bool = False) -> Found:
    need(sorted(range(4)[axis] for axis in dim) == [2, 3] and not input.flat)
    return follow(Mean(), input, pooled=True, flat=not keepdim)


def _interpolate(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: None = None,
    recompute_scale_factor: bool | None = None,
) -> Found:
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
    whole = size is None and len(factors) == 2 and factors[0] == factors[1] == int(factors[0])
    need(whole and mode == "nearest" and align_corners is None, "it is not a nearest enlargement")
    return follow(Upsample(int(factors[0])), input, pooled=False)


def _add(input: Any, other: Node, *, inplace: bool = False) -> Found:
    if type(input) is int and input == 0:  # How ``sum`` and running totals start.
        need(other.is_tensor)
        return follow(Sum(), other)
    found = follow(Sum(), input, other, in_place=inplace)
    alike = (input.channels, input.pooled) == (other.channels, other.pooled)
    need(input.channels and alike, _UNLIKE)
    return found


def _mul(input: Node, other: Node, *, inplace: bool = False) -> Found:
    if isinstance(input, Node) and input.pooled and not inplace:
        input, other = other, input
    found = follow(Gate(), input, other, in_place=inplace)
    need(other.pooled and other.channels and input.channels == other.channels, _UNLIKE)
    return found


def _cat(tensors: Sequence[Node], dim: int = 0) -> Found:
    need(dim == 1)
    found = follow(Gather(), *tensors)
    widths = [x.channels or 0 for x in tensors]
    return found | {"channels": sum(widths) if all(widths) else None}


def _index(input: Node, index: Any) -> Found:
    order = views.channel_index(index)
    if not isinstance(order, tuple | list):
        return views.take(input, index)
    inside = all(type(i) is int and 0 <= i < (input.channels or 0) for i in order)
    need(order and inside and len(set(order)) == len(order))
    return follow(Gather(tuple(order)), input, channels=len(order))


def _channel_shuffle(input: Node, groups: int) -> Found:
    total = input.channels or 0
    need(total and groups > 0 and total % groups == 0)
    width = total // groups
    return follow(Gather(tuple(g * width + i for i in range(width) for g in range(groups))), input)


_RULES: dict[str, Callable[..., Found]] = {
    **{a.name.lower(): functools.partial(_activate, a) for a in Activation if a},
    "relu_": functools.partial(_activate, Activation.RELU, inplace=True),
    "sigmoid_": functools.partial(_activate, Activation.SIGMOID, inplace=True),
    "hardtanh": _hardtanh,
    "avg_pool2d": _avg_pool,
    "max_pool2d": _max_pool,
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "mean": _mean,
    "interpolate": _interpolate,
    "add": _add,
    **dict.fromkeys(("add_", "iadd"), functools.partial(_add, inplace=True)),
    "mul": _mul,
    **dict.fromkeys(("mul_", "imul"), functools.partial(_mul, inplace=True)),
    **dict.fromkeys(("cat", "concat"), _cat),
    "getitem": _index,
    "channel_shuffle": _channel_shuffle,
    **dict.fromkeys(("view", "reshape"), views.reshape),
    "permute": views.permute,
    "transpose": views.transpose,
    "flatten": views.flatten,
    "contiguous": views.contiguous,
}
_WITH_WEIGHTS: dict[str, Callable[..., Found]] = {"conv2d": convolve, "linear": linear}
DROPOUTS = ("dropout", "dropout2d")
_NAMES = {
    getattr(space, name): name
    for space in (torch, F, operator)
    for name in (*_RULES, *_WITH_WEIGHTS, *views.SPLITS, *DROPOUTS)
    if hasattr(space, name)
}


def name_of(function: Any) -> str:
    """The name under which the rules know a function or method, if they do."""
    return function if isinstance(function, str) else _NAMES.get(function, "")


def attempt(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Arguments of a form that the rule does not expect make the call unfit, like any other."""
    try:
        return rule(*args, **kwargs)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise Unfit from error


def recognise(name: str, args: Any, kwargs: dict[str, Any], evidence: Evidence) -> Found:
    try:
        if name in _WITH_WEIGHTS:
            return attempt(_WITH_WEIGHTS[name], evidence, *args, **kwargs)
        return attempt(_RULES[name], *args, **kwargs) if name in _RULES else {}
    except Unfit as error:
        return {"obstacle": str(error)}
