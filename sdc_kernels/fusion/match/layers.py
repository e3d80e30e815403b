"""Rules for convs, norms, pools and resizing. Each has the signature of the call that it reads.

Those that serve maps and sequences alike take the axes first.
"""

import math
from itertools import starmap
from typing import Any, Literal

from torch import Tensor, fx

from ...chain.ops import Affine, Conv, Link, Mean, Norm, Pool, Resize, Sides, Standardise
from ...runtime.statistics import Running
from ...torch_private import hint_of
from .steps import Found, Step, always_equal, follow, is_fixed, need, present, seen_as, setting

_CHANNELS_FIRST = {2: "nc", 3: "ncw", 4: "nchw"}
_CHANNELS_LAST = {2: "nc", 3: "nwc", 4: "nhwc"}


def _sides(value: Any, axes: str, height: Any = 1) -> tuple[Any, Any]:
    """Down, then across, with this height for a sequence."""
    sides = list(value) if isinstance(value, tuple | list) else [value]
    need(len(sides) in (1, len(axes) - 2))
    return sides[0] if "h" in axes else height, sides[-1]


def _simplest(down: Any, across: Any) -> Any:
    return down if down == across else (down, across)


def _sizes(value: Any, axes: str, name: str, height: int = 1) -> Any:
    sides = _sides(value, axes, height)
    need(all(type(side) is int for side in sides), f"its {name} varies")
    return _simplest(*sides)


def simplest_padding(sides: Sides) -> Any:
    top, bottom, left, right = sides
    return _simplest(top, left) if (top, left) == (bottom, right) else sides


def _as_kernels(weight: Tensor) -> Tensor:
    return weight.unsqueeze(2) if weight.dim() == 3 else weight[:, :, None, None]


def _convolve(op: Conv, x: Step, weight: Step, bias: Step | None) -> Found:
    sizes = weight.sizes or ()
    x.channels = x.channels or int(sizes[1]) * op.groups
    return follow(
        op,
        x,
        channels=op.channels,
        pooled=x.pooled and op.kernel == 1 and op.padding == 0,
        tensors=present(weight=weight, bias=bias),
        adapters={"weight": _as_kernels} if len(sizes) < 4 else {},
    )


def conv(
    axes: str,
    input: Step,
    weight: Step,
    bias: Step | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Found:
    channels, _, *taps = map(int, weight.sizes or ())
    need(type(groups) is int and len(taps) == len(axes) - 2)
    kernel, stride = _sizes(taps, axes, "kernel"), _sizes(stride, axes, "stride")
    spacing = _sizes(dilation, axes, "dilation")
    if padding == "same":
        need(stride == 1)
        pairs = zip(_sides(taps, axes), _sides(dilation, axes), strict=True)
        down, across = ((size - 1) * step for size, step in pairs)
        padding = simplest_padding((down // 2, down - down // 2, across // 2, across - across // 2))
    else:
        padding = 0 if padding == "valid" else _sizes(padding, axes, "padding", 0)
    op = Conv(channels, kernel, stride, padding, groups, bias is not None, dilation=spacing)
    return _convolve(op, seen_as(input, axes), weight, bias)


def _plane_ahead(node: fx.Node, length: int, reach: int = 8) -> tuple[int, ...]:
    """The maps into which a call soon after lays out these tokens, if one does."""
    for user in node.users if reach else ():
        shape = tuple(getattr(user.meta.get("example_value"), "shape", ()))[1:]
        if not is_fixed(shape):
            continue
        if len(shape) == 3 and user.target in ("view", "reshape", "unflatten"):
            # Attention splits the channels instead, and so keeps the length.
            planes = [] if length in shape else [shape[1:], shape[:2]]
        else:
            planes = [_plane_ahead(user, length, reach - 1)] * (len(shape) == 2 and length in shape)
        if found := [plane for plane in planes if plane and math.prod(plane) == length]:
            return found[0]
    return ()


def _with_channels_last(x: Step) -> Step:
    if x.is_map and x.axes.endswith("c"):
        return x
    _, *middle, _ = x.sizes or (None, None)
    if len(middle) == 1 and is_fixed(middle) and (plane := _plane_ahead(x.node, middle[0])):
        return seen_as(x, "npc", plane=plane)
    need(len(x.sizes or ()) in _CHANNELS_LAST, "its input's last axis is not known to be channels")
    return seen_as(x, _CHANNELS_LAST[len(x.sizes or ())])


def linear(input: Step, weight: Step, bias: Step | None = None) -> Found:
    channels, _ = weight.sizes or ()
    need(bias is None or bias.sizes is None or bias.hints == (channels,))
    op = Conv(int(channels), bias=bias is not None, linear=True)
    return _convolve(op, _with_channels_last(input), weight, bias)


def layer_norm(
    input: Step,
    normalized_shape: Any,
    weight: Step | None = None,
    bias: Step | None = None,
    eps: Any = 1e-5,
) -> Found:
    need(len(normalized_shape) == 1, "it normalises more than the channels")
    need(setting(eps) > 0)
    tensors = present(scale=weight, shift=bias)
    affine = Affine(weight is not None, bias is not None) if tensors else None
    link = Link(Standardise(setting(eps)), (0,), affine)
    return follow([link], _with_channels_last(input), tensors=tensors)


def batch_norm(
    axes: str,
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
    """``axes`` are assumed where the rank is not known."""
    need(type(training) is bool and setting(eps) > 0)
    need((running_mean is None) == (running_var is None) and (training or running_mean))
    is_flat = (axes, input.axes) == ("ncw", "nc")
    x = input if is_flat else seen_as(input, _CHANNELS_FIRST.get(len(input.sizes or ()), axes))
    norm = Norm(training, setting(eps), weight is not None, bias is not None)
    tensors = present(scale=weight, shift=bias)
    if not training:
        return follow(norm, x, tensors=tensors | present(mean=running_mean, variance=running_var))
    running = Running(running_mean, running_var, counter, setting(momentum))
    return follow(norm, x, tensors=tensors, running=running)


def _pool(kind: Literal["avg", "max"], axes: str, x: Step, window: Any, *flags: bool) -> Found:
    need(all(type(flag) is bool for flag in flags))
    kernel, stride, padding = window
    sizes = _sizes(kernel, axes, "kernel"), _sizes(stride or kernel, axes, "stride")
    op = Pool(kind, *sizes, _sizes(padding, axes, "padding", 0), *flags)
    return follow(op, seen_as(x, axes), pooled=False)


def _covers(kernel: tuple[Any, Any], plane: tuple[Any, ...], may_overhang: bool) -> bool:
    """Whether one window takes the whole map."""
    pairs = list(zip((k.number if isinstance(k, Step) else k for k in kernel), plane, strict=True))
    if may_overhang and all(hint_of(side) >= hint_of(size) for side, size in pairs):
        return all(bool(side >= size) for side, size in pairs)
    return all(hint_of(a) == hint_of(b) for a, b in pairs) and all(starmap(always_equal, pairs))


def avg_pool(
    axes: str,
    input: Step,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Found:
    need(divisor_override is None, "it sets divisor_override")
    if input.sizes and _sizes(padding, axes, "padding", 0) == 0:
        x = seen_as(input, axes)
        sizes = kernel_size.number if isinstance(kernel_size, Step) else kernel_size
        if _covers(_sides(sizes, axes), x.plane, ceil_mode and stride in (None, kernel_size)):
            return follow(Mean(), x, pooled=True)
    counted = count_include_pad or _sizes(padding, axes, "padding", 0) == 0
    return _pool("avg", axes, input, (kernel_size, stride, padding), ceil_mode, counted)


def max_pool(
    axes: str,
    input: Step,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    unusual = _sizes(dilation, axes, "dilation") != 1 or return_indices
    need(not unusual, "it sets dilation or return_indices")
    return _pool("max", axes, input, (kernel_size, stride, padding), ceil_mode)


def adaptive_avg_pool(axes: str, input: Step, output_size: Any) -> Found:
    need(_sizes(output_size, axes, "output size") == 1, "its output is not 1x1")
    return follow(Mean(), seen_as(input, axes), pooled=True)


def mean(input: Step, dim: Any, keepdim: bool = False) -> Found:
    axes = input.axes
    taken = sorted(axes[index] for index in (dim if isinstance(dim, tuple | list) else [dim]))
    need(taken and taken == sorted(set(axes) - set("nc")), "it is no mean over whole maps")
    return follow(Mean(), input, pooled=True, axes=axes.replace("p", "w") if keepdim else "nc")


def interpolate(
    input: Step,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Found:
    x = seen_as(input, "ncw" if len(input.sizes or input.axes) == 3 else "nchw")
    smooth = mode == ("bilinear" if "h" in x.axes else "linear")
    is_known = smooth or (mode == "nearest" and align_corners is None)
    need(is_known and not antialias, "it is neither nearest nor bilinear without antialiasing")
    need((size is None) != (scale_factor is None) and not (size and recompute_scale_factor))
    how: Any = "bilinear" if smooth else "nearest", bool(align_corners)
    if size is None:
        scales = [setting(scale) for scale in _sides(scale_factor, x.axes)]
        scales = [int(scale) if scale == int(scale) else scale for scale in scales]
        is_whole = all(type(scale) is int for scale in scales)
        need(is_whole or not recompute_scale_factor, "it sets recompute_scale_factor")
        return follow(Resize(_simplest(*scales), None, *how), x, pooled=False)
    sides = _sides(size, x.axes)
    if is_fixed(sides):
        return follow(Resize(None, _simplest(*sides), *how), x, pooled=False)
    need(all(type(side) is int or not isinstance(side.number, tuple | None) for side in sides))
    return follow(Resize(None, 1, *how), x, pooled=False, size=sides)
