"""The fused operations as functions. Each docstring gives its equivalent in plain PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .chain.ops import Activation, Chain, Conv, Gather, Link, Norm
from .chain.shapes import check_groups, check_order
from .runtime.autograd import run_chain
from .runtime.statistics import running_of

__all__ = ["depthwise_conv2d", "reorder_group_conv1x1", "successive_depthwise_conv2d"]

Padding = int | Literal["same"] | None
_ACTIVATIONS = {a.name.lower(): a for a in Activation if a and a is not Activation.GELU_TANH}
_DEFAULT_ALPHAS = {Activation.LEAKY_RELU: 0.01, Activation.ELU: 1.0}
_CHAINS_KEPT = 512


def _check_tensor(name: str, tensor: object, form: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != form.count(",") + 1:
        raise ValueError(f"{name} must be {form}, not {tuple(tensor.shape)}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}")


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    # Compilers and tracers hand out symbolic sizes, which a chain's description cannot hold.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return tuple([operator.index(size) for size in tensor.shape])
    return tuple(tensor.shape)


def _conv_operands(
    suffix: str, weight: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d | None
) -> tuple[list[Tensor], tuple[Any, ...]]:
    """One link's tensors, and what its description needs: weight shape, bias, and Norm's fields."""
    _check_tensor(f"weight{suffix}", weight, "(out channels, in channels per group, K, K)")
    tensors, shape = [weight], _sizes(weight)
    if bias is not None:
        _check_tensor(f"bias{suffix}", bias, "(out channels)")
        if bias.size(0) != shape[0]:
            raise ValueError(f"bias{suffix} must have shape ({shape[0]},), not {tuple(bias.shape)}")
        tensors.append(bias)
    if norm is None:
        return tensors, (shape, bias is not None, None)
    if not isinstance(norm, nn.BatchNorm2d) or type(norm).forward is not nn.BatchNorm2d.forward:
        raise TypeError(f"norm{suffix} must be an nn.BatchNorm2d, not {type(norm).__name__}")
    if norm.num_features != shape[0]:
        raise ValueError(f"norm{suffix} must have {shape[0]} features, not {norm.num_features}")
    batch = _takes_batch_statistics(norm)
    own = [norm.weight, norm.bias, *(() if batch else (norm.running_mean, norm.running_var))]
    tensors += [tensor for tensor in own if tensor is not None]
    return tensors, (shape, bias is not None, (batch, norm.eps, *[t is not None for t in own[:2]]))


def _takes_batch_statistics(norm: nn.BatchNorm2d) -> bool:
    return norm.training or norm.running_mean is None


def activation_named(name: str | None) -> Activation:
    if name is not None and name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {name!r}")
    return _ACTIVATIONS[name] if name else Activation.NONE


def _link(op: Conv, source: int, norm: tuple[Any, ...] | None, activation: str | None) -> Link:
    kind = activation_named(activation)
    return Link(op, (source,), Norm(*norm) if norm else None, kind, _DEFAULT_ALPHAS.get(kind, 0.0))


def one_integer(name: str, value: Any, least: int) -> int:
    """Takes ``2`` or ``(2, 2)``."""
    sides = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    if not all(hasattr(side, "__index__") and side == sides[0] >= least for side in sides):
        raise ValueError(f"{name} must be one integer of at least {least}, not {value!r}")
    return operator.index(sides[0])


@functools.lru_cache(_CHAINS_KEPT)
def _depthwise_chain(
    channels: int, convs: tuple[Any, ...], stride: int, padding: Padding, activation: str | None
) -> Chain:
    links = []
    for index, (shape, bias, norm) in enumerate(convs):
        name = f"weight{index + 1}" if len(convs) > 1 else "weight"
        out, per_group, kernel, width = shape
        if min(channels, *shape) < 1 or out % channels or per_group != 1 or kernel != width:
            raise ValueError(
                f"{name} must be (multiplier * {channels}, 1, K, K) "
                f"for an input of {channels} channels, not {shape}"
            )
        pad = kernel // 2 if padding is None else padding
        op = Conv(out, kernel, 1 if index else stride, pad, channels, bias)
        links.append(_link(op, index, norm, activation))
        channels = out
    return Chain(1, tuple(links), tuple(range(1, len(links) + 1)))


def checked_permutation(order: tuple[int, ...], channels: int) -> tuple[int, ...]:
    if not all(hasattr(index, "__index__") and type(index) is not bool for index in order):
        raise TypeError("order must hold integers")
    order = tuple(map(operator.index, order))
    check_order(order, channels)
    if len(order) != channels:
        raise ValueError(f"order must list all {channels} channels, but has {len(order)}")
    return order


@functools.lru_cache(_CHAINS_KEPT)
def _reorder_chain(
    widths: tuple[int, ...],
    conv: tuple[Any, ...],
    order: tuple[int, ...] | None,
    groups: int,
    activation: str | None,
) -> Chain:
    (shape, bias, norm), channels = conv, sum(widths)
    if order is not None:
        order = checked_permutation(order, channels)
    check_groups(groups, channels, shape[0])
    if shape[1:] != (channels // groups, 1, 1):
        raise ValueError(
            f"weight must be (out channels, {channels // groups}, 1, 1) "
            f"for {channels} input channels in {groups} groups, not {shape}"
        )
    count = len(widths)
    project = _link(Conv(shape[0], groups=groups, bias=bias), count, norm, activation)
    return Chain(count, (Link(Gather(order), tuple(range(count))), project), (count + 1,))


def _run(
    build: Callable[..., Chain],
    description: tuple[Any, ...],
    operands: list[Tensor],
    *norms: nn.BatchNorm2d | None,
) -> Sequence[Tensor]:
    updated = [
        running_of(norm) for norm in norms if norm is not None and _takes_batch_statistics(norm)
    ]
    if torch.compiler.is_dynamo_compiling():
        from .runtime.in_dynamo import run_captured_chain

        uncached = build.__wrapped__  # type: ignore[attr-defined]
        return run_captured_chain(uncached, description, operands, updated)
    return run_chain(build(*description), operands, updated)


def _channels(name: str, x: Tensor) -> int:
    _check_tensor(name, x, "(N, C, H, W)")
    return operator.index(x.size(1))


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: Padding = None,
    *,
    norm: nn.BatchNorm2d | None = None,
    activation: str | None = None,
) -> Tensor:
    """``activation(norm(conv2d(x, weight, bias, stride, padding, groups=C)))``.

    ``weight`` is (multiplier * C, 1, K, K). ``padding`` defaults to K // 2, and "same" is
    TensorFlow's. ``activation`` names a function of ``torch.nn.functional``.
    """
    channels = _channels("x", x)
    tensors, conv = _conv_operands("", weight, bias, norm)
    if padding is not None and padding != "same":
        padding = one_integer("padding", padding, 0)
    description = channels, (conv,), one_integer("stride", stride, 1), padding, activation
    return _run(_depthwise_chain, description, [x, *tensors], norm)[0]


def successive_depthwise_conv2d(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    stride: int = 1,
    *,
    norm1: nn.BatchNorm2d | None = None,
    norm2: nn.BatchNorm2d | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns X' and X'' of two depthwise convs in a row. Only the first takes the stride.

    X' is ``depthwise_conv2d(x, weight1, bias1, stride, norm=norm1, activation=activation)``, and
    X'' is ``depthwise_conv2d(X', weight2, bias2, norm=norm2, activation=activation)``.
    """
    channels = _channels("x", x)
    tensors1, conv1 = _conv_operands("1", weight1, bias1, norm1)
    tensors2, conv2 = _conv_operands("2", weight2, bias2, norm2)
    description = channels, (conv1, conv2), one_integer("stride", stride, 1), None, activation
    once, twice = _run(_depthwise_chain, description, [x, *tensors1, *tensors2], norm1, norm2)
    return once, twice


def as_order(order: Any) -> tuple[int, ...] | None:
    if hasattr(order, "tolist"):
        if order.ndim != 1:
            raise ValueError(f"order must have one dimension, not {order.ndim}")
        order = order.tolist()
    if order is None:
        return None
    if not isinstance(order, Sequence) or (order and not hasattr(order[0], "__index__")):
        raise TypeError("order must be a sequence of integers")
    return tuple(order)


def reorder_group_conv1x1(
    inputs: Tensor | Sequence[Tensor],
    weight: Tensor,
    order: Sequence[int] | Tensor | None,
    groups: int,
    bias: Tensor | None = None,
    *,
    norm: nn.BatchNorm2d | None = None,
    activation: str | None = None,
) -> Tensor:
    """``activation(norm(conv2d(cat(inputs, 1)[:, order], weight, bias, groups=groups)))``.

    ``order`` is a permutation of all the inputs' channels, or None to leave them as they are.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not inputs:
        raise ValueError("inputs must hold at least one tensor")
    widths = tuple([_channels("each of inputs", x) for x in inputs])
    tensors, conv = _conv_operands("", weight, bias, norm)
    description = widths, conv, as_order(order), one_integer("groups", groups, 1), activation
    return _run(_reorder_chain, description, [*inputs, *tensors], norm)[0]
