"""Which PyTorch calls a chain can take. Each rule has the signature of the call that it reads."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import fx

from ...chain.ops import Activation, Conv, Gather, Mean, Norm, Op, Pool, Product, Resize, Sum
from ...chain.shapes import Shape, slides_of
from ...runtime.statistics import Running
from ...torch_private import LOG_USAGE, native_pad
from . import views
from .steps import Found, Step, Unfit, need

_UNLIKE = "its operands differ in shape; expand the smaller one to a map, or leave it"


def follow(action: Op | Norm | Activation, *sources: Step, **changes: Any) -> Found:
    """A result that is like its first source, but for ``changes``."""
    need(all(isinstance(source, Step) for source in sources))
    first = sources[0]
    if isinstance(action, Conv | Norm | Pool) and first.sizes is None and not first.flat:
        first.is_map = True  # Each call checks that it is.
    takes_flat = isinstance(action, Activation) or (isinstance(action, Conv) and action.linear)
    need(all(s.is_map or (s.flat and takes_flat) for s in sources), "its input is no 4-D map")
    known = {name: getattr(first, name) for name in ("is_map", "channels", "pooled", "flat")}
    return {"action": action, "sources": sources, **known, **changes}


def _square(value: Any, name: str) -> int:
    sides = list(value) if isinstance(value, tuple | list) else [value]
    need(len(sides) in (1, 2) and all(type(side) is int for side in sides), f"its {name} varies")
    need(sides[0] == sides[-1], f"its {name} is not square")
    return sides[0]


def _setting(value: Any) -> Any:
    """A float that Dynamo made symbolic, which it then guards."""
    return float(value.number) if isinstance(value, Step) else value


def _present(**tensors: Step | None) -> dict[str, Step]:
    return {role: tensor for role, tensor in tensors.items() if tensor is not None}


def _conv(
    input: Step,
    weight: Step,
    bias: Step | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Found:
    channels, per_group, height, width = map(int, weight.sizes or ())
    need(type(groups) is int)
    kernel, stride = _square((height, width), "kernel"), _square(stride, "stride")
    need(_square(dilation, "dilation") == 1, "it is dilated")
    if padding == "same" and stride == 1:
        padding = kernel // 2 if kernel % 2 else "same"
    else:
        padding = 0 if padding == "valid" else _square(padding, "padding")
    op = Conv(channels, kernel, stride, padding, groups, bias is not None)
    found = follow(op, input, channels=channels, tensors=_present(weight=weight, bias=bias))
    input.channels = input.channels or per_group * groups
    return found | {"pooled": input.pooled and kernel == 1 and padding == 0}


def _linear(input: Step, weight: Step, bias: Step | None = None) -> Found:
    is_head = input.flat and weight.held and (bias or weight).held
    need(is_head, "chains take a linear layer only as a frozen model's head")
    channels, _ = weight.sizes or ()
    op = Conv(channels, bias=bias is not None, linear=True)
    return follow(op, input, channels=channels, tensors=_present(weight=weight, bias=bias))


def _batch_norm(
    input: Step,
    running_mean: Step | None,
    running_var: Step | None,
    weight: Step | None = None,
    bias: Step | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
    counter: Step | None = None,
) -> Found:
    need(type(training) is bool and _setting(eps) > 0)
    need((running_mean is None) == (running_var is None) and (training or running_mean))
    norm = Norm(training, _setting(eps), weight is not None, bias is not None)
    tensors = _present(scale=weight, shift=bias)
    if not training:
        return follow(
            norm, input, tensors=tensors | _present(mean=running_mean, variance=running_var)
        )
    running = Running(running_mean, running_var, counter, _setting(momentum))
    return follow(norm, input, tensors=tensors, running=running)


def _activate(activation: Activation, input: Step, inplace: bool = False) -> Found:
    return follow(activation, input, returns=input if inplace else None)


def _hardtanh(input: Step, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Found:
    need((_setting(min_val), _setting(max_val)) == (0, 6))
    return _activate(Activation.RELU6, input, inplace)


def _dropout(input: Step, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Found:
    need(0 <= _setting(p) <= 1 and (training is False or _setting(p) == 0))
    return {"returns": input}


def _cast(result: Step, input: Step, *args: Any, **kwargs: Any) -> Found:
    itself = result.sizes and result.node.meta["example_value"] is input.node.meta["example_value"]
    need(itself and "memory_format" not in kwargs)
    return {"returns": input}


def _pool(kind: Literal["avg", "max"], x: Step, kernel: Any, stride: Any, padding: Any) -> Found:
    sizes = _square(kernel, "kernel"), _square(stride or kernel, "stride")
    return follow(Pool(kind, *sizes, _square(padding, "padding")), x, pooled=False)


def _avg_pool(
    input: Step,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Found:
    counted = count_include_pad or _square(padding, "padding") == 0
    usual = counted and not ceil_mode and divisor_override is None
    need(usual, "it sets ceil_mode, count_include_pad or divisor_override")
    return _pool("avg", input, kernel_size, stride, padding)


def _max_pool(
    input: Step,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    unusual = _square(dilation, "dilation") != 1 or ceil_mode or return_indices
    need(not unusual, "it sets dilation, ceil_mode or return_indices")
    return _pool("max", input, kernel_size, stride, padding)


def _adaptive_avg_pool(input: Step, output_size: Any) -> Found:
    need(_square(output_size, "output size") == 1, "its output is not 1x1")
    return follow(Mean(), input, pooled=True)


def _mean(input: Step, dim: Sequence[int], keepdim: bool = False) -> Found:
    need(sorted(range(4)[axis] for axis in dim) == [2, 3])
    return follow(Mean(), input, pooled=True, flat=not keepdim, is_map=keepdim)


def _interpolate(
    input: Step,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Found:
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
    reason = "it is not a nearest enlargement by a whole scale_factor"
    need(size is None and mode == "nearest" and align_corners is None and not antialias, reason)
    down, across = map(_setting, factors)
    need(down == across == int(down), reason)
    return follow(Resize(int(down)), input, pooled=False)


def _add(input: Any, other: Step, *, inplace: bool = False) -> Found:
    if type(input) is int and input == 0:  # How ``sum`` and running totals start.
        return follow(Sum(), other)
    found = follow(Sum(), input, other, returns=input if inplace else None)
    if input.sizes or other.sizes:
        need(input.hints == other.hints, _UNLIKE)
    else:
        need((input.channels, input.pooled) == (other.channels, other.pooled), _UNLIKE)
    return found


def _mul(input: Step, other: Step, *, inplace: bool = False) -> Found:
    if isinstance(input, Step) and input.pooled and not inplace:
        input, other = other, input
    found = follow(Product(), input, other, returns=input if inplace else None)
    alike = input.hints and other.hints and input.hints[:2] == other.hints[:2]
    need(other.pooled and alike, "chains multiply only by a gate of shape (N, C, 1, 1)")
    return found


def _cat(tensors: Sequence[Step], dim: int = 0) -> Found:
    need(dim in (1, -3), "it does not join channels")
    widths = [x.channels or 0 for x in tensors]
    return follow(Gather(), *tensors, channels=sum(widths) if all(widths) else None)


def _index(input: Step, index: Any) -> Found:
    if input.parts or not isinstance(order := views.channel_index(index), tuple | list):
        return views.take(input, index)
    inside = all(type(i) is int and 0 <= i < (input.channels or 0) for i in order)
    need(order and inside and len(set(order)) == len(order))
    return follow(Gather(tuple(order)), input, channels=len(order))


def _channel_shuffle(input: Step, groups: int) -> Found:
    total = input.channels or 0
    need(total and groups > 0 and total % groups == 0)
    width = total // groups
    return follow(Gather(tuple(g * width + i for i in range(width) for g in range(groups))), input)


def _permute_channels(x: Step, index: Step, groups: int | None, order: str) -> Found:
    need(x.channels == order.count(" ") + 1)
    return follow(Gather(tuple(map(int, order.split()))), x)


_RULES: dict[str, Callable[..., Found]] = {
    **{a.name.lower(): functools.partial(_activate, a) for a in Activation if 0 < a < 7},
    "relu_": functools.partial(_activate, Activation.RELU, inplace=True),
    "sigmoid_": functools.partial(_activate, Activation.SIGMOID, inplace=True),
    "hardtanh": _hardtanh,
    "conv2d": _conv,
    "linear": _linear,
    "batch_norm": _batch_norm,
    **dict.fromkeys(("dropout", "dropout2d"), _dropout),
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
    "_permute_channels": _permute_channels,
    "permute": views.permute,
    "transpose": views.transpose,
    "contiguous": views.contiguous,
}
_RULES_OF_RESULTS: dict[str, Callable[..., Found]] = {
    **{name: views.reshape for name in ("view", "reshape", "unflatten", "squeeze")},
    **{name: _cast for name in ("to", "type", "type_as", "float", "half", "bfloat16")},
    **{"flatten": views.flatten, "chunk": views.split, "split": views.split},
}
"""These take the step itself first."""
_READ_WEIGHTS = "conv2d", "linear", "batch_norm"
_NAMES = {
    getattr(space, name): name
    for space in (torch, F, operator)
    for name in (*_RULES, *_RULES_OF_RESULTS, "pad")
    # ``torch.batch_norm`` has other arguments than ``F.batch_norm``.
    if hasattr(space, name) and (space, name) != (torch, "batch_norm")
} | {native_pad: "pad"}


def _name_of(node: fx.Node) -> tuple[str, bool]:
    """A call's name, and whether that is all that a rule need know of the function."""
    target = node.target
    if isinstance(target, str):
        return target, node.op == "call_method"
    if target in _NAMES:
        return _NAMES[target], True
    home = getattr(target, "__module__", None) or ""
    return getattr(target, "__name__", str(target)), home.startswith("sdc_kernels.")


def _take_count(step: Step, count: Step, counter: Step, amount: int) -> Found:
    """A BatchNorm counts the batch just before it normalises it."""
    is_counter = counter.dtype == torch.int64 and counter.sizes == () and not count.node.users
    need(step.running and not step.running.counter and is_counter and amount == 1)
    return {"running": step.running and step.running._replace(counter=counter)}


def _take_padding(
    step: Step, padded: Step, input: Step, pad: Any, mode: str = "constant", value: Any = None
) -> Found:
    """Zeros go into the conv if they are the same all round, or are TensorFlow's "same"."""
    op = step.action
    assert isinstance(op, Conv)
    need(step.sources == (padded,) and len(padded.node.users) == 1 and op.padding == 0)
    need(mode == "constant" and not _setting(value) and len(pad) == 4 and input.is_map)
    if all(type(side) is int and side == pad[0] >= 0 for side in pad):
        op = dataclasses.replace(op, padding=pad[0])
    else:
        op = dataclasses.replace(op, padding="same")
        down, across = slides_of(op, Shape(*input.sizes or ()))
        sides = [side.number if isinstance(side, Step) else side for side in pad]
        need(all(map(views.always_equal, sides, across[3:] + down[3:])))
    return {"action": op, "sources": (input,)}


def _apply(step: Step, rule: Callable[..., Found], args: Any, kwargs: Any) -> bool:
    """Arguments of a form that the rule does not expect make the call unfit, like any other."""
    try:
        vars(step).update(rule(*args, **kwargs))
    except Unfit as error:
        step.obstacle = step.obstacle or str(error)
    except (TypeError, ValueError, IndexError, AttributeError):
        pass
    else:
        return True
    return False


def recognise(graph: fx.Graph, held: set[fx.Node]) -> list[Step]:
    """The steps of a graph in order, without those that another has taken as its prelude."""
    steps: dict[fx.Node, Step] = {}
    results: dict[fx.Node, Any] = {}
    previous: tuple[Step, Any, Any] | None = None
    for node in graph.nodes:
        name, is_known = _name_of(node)
        # Any other reader might change the tensor in mid-forward.
        is_held = node in held and all(_name_of(user)[0] in _READ_WEIGHTS for user in node.users)
        step = Step(node, name, [results[read] for read in node.all_input_nodes], held=is_held)
        step.learn()
        if name == LOG_USAGE:
            continue
        steps[node] = step
        if node.op not in ("placeholder", "get_attr", "output") and step.number is None:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            if step.owner.left_plain:
                step.obstacle = "its block is not fused; call sdc_kernels.fuse on it"
            elif is_known and name in _RULES:
                _apply(step, _RULES[name], args, kwargs)
            elif is_known and name in _RULES_OF_RESULTS:
                _apply(step, _RULES_OF_RESULTS[name], (step, *args), kwargs)
            if step.action is not None:
                step.learn()
            if previous and (take := _prelude_rule(previous[0], step)):
                before, its_args, its_kwargs = previous
                if _apply(step, take, (step, before, *its_args), its_kwargs):
                    step.prelude = steps.pop(before.node)
            step.find_shared_memory()
            previous = (step, args, kwargs) if is_known else None
        results[node] = step.returns or step
    return list(steps.values())


def _prelude_rule(before: Step, step: Step) -> Callable[..., Found] | None:
    if before.name == "pad" and isinstance(step.action, Conv):
        return _take_padding
    return _take_count if before.name == "add_" and step.running else None
