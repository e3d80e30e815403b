"""The plain PyTorch executor. It is the definition that the other two are tested against."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_private import has_modes, is_transforming
from .analysis import lifetimes
from .call import Call
from .ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Gather,
    Link,
    Mean,
    Norm,
    Op,
    Pool,
    Product,
    Resize,
    Role,
    Standardise,
    Sum,
)
from .shapes import Shape, slides_of


@functools.cache  # A CUDA graph goes on reading the tensor, so none is ever dropped.
def _index_on(device: torch.device, order: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(order, device=device)


def _index_for(x: Tensor, order: tuple[int, ...]) -> Tensor | list[int]:
    """A list would be sent to a GPU on every call, which a CUDA graph cannot capture."""
    if not x.is_cuda or type(x) is not Tensor or torch.compiler.is_compiling():
        return list(order)
    is_watched = torch.jit.is_tracing() or has_modes() or is_transforming()
    return list(order) if is_watched else _index_on(x.device, order)


def _apply_op(op: Op, sources: list[Tensor], tensors: dict[Role, Tensor]) -> Tensor:
    x = sources[0]
    match op:
        case Conv(linear=True):
            weight, bias = tensors["weight"].flatten(1), tensors.get("bias")
            return F.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)
        case Conv():
            down, across = slides_of(op, Shape(*x.shape))
            padding = down.before, across.before
            if op.padding == "same" or padding != (down.after, across.after):
                sides = across.before, across.after, down.before, down.after
                x, padding = F.pad(x, sides), (0, 0)
            weight, bias = tensors["weight"], tensors.get("bias")
            return F.conv2d(x, weight, bias, op.stride, padding, op.dilation, op.groups)
        case Pool(kind="max"):
            return F.max_pool2d(x, op.kernel, op.stride, op.padding, ceil_mode=op.ceil_mode)
        case Pool():
            window = op.kernel, op.stride, op.padding
            return F.avg_pool2d(x, *window, op.ceil_mode, op.count_include_pad)
        case Gather(order):
            joined = torch.cat(sources, 1) if len(sources) > 1 or order is None else x
            return joined if order is None else joined[:, _index_for(joined, order)]
        case Sum():
            return functools.reduce(torch.add, sources) if len(sources) > 1 else x.clone()
        case Mean():
            return x.mean((2, 3), keepdim=True)
        case Product():
            return x * sources[1]
        case Resize():
            return F.interpolate(x, op.size, op.scale, op.mode, op.align_corners or None)
        case Standardise(eps):
            return F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=eps).movedim(-1, 1)


def _apply_affine(affine: Affine, x: Tensor, tensors: dict[Role, Tensor]) -> Tensor:
    x = x if affine.factor == 1 else x * affine.factor
    x = x * tensors["scale"].view(-1, 1, 1) if affine.scale else x
    x = x + tensors["shift"].view(-1, 1, 1) if affine.shift else x
    return x + affine.offset if affine.offset else x


def _activate(link: Link, x: Tensor) -> Tensor:
    if link.activation == Activation.GELU_TANH:
        return F.gelu(x, approximate="tanh")
    function = getattr(F, link.activation.name.lower())
    takes_alpha = link.activation in (Activation.LEAKY_RELU, Activation.ELU)
    return function(x, link.alpha) if takes_alpha else function(x)


def _apply_norm(
    norm: Norm, x: Tensor, tensors: dict[Role, Tensor], statistics: list[Tensor]
) -> Tensor:
    scale, shift = tensors.get("scale"), tensors.get("shift")
    if not norm.batch:
        return F.batch_norm(x, tensors["mean"], tensors["variance"], scale, shift, eps=norm.eps)
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale, shift = (t if t is None else t.to(dtype) for t in (scale, shift))
    # With momentum 1, PyTorch leaves the batch's own statistics in these two.
    mean, variance = (torch.zeros(x.size(1), dtype=dtype, device=x.device) for _ in range(2))
    y = F.batch_norm(x, mean, variance, scale, shift, True, 1.0, norm.eps)
    statistics.append(torch.stack([mean, variance]))
    return y


def run(chain: Chain, operands: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Returns the outputs, differentiable by ordinary autograd, and the batch statistics."""
    values, tensors = list(operands[: chain.inputs]), iter(operands[chain.inputs :])
    statistics: list[Tensor] = []
    reads = lifetimes(link.sources for link in chain.links)
    spent = values[0].new_empty((2, 0))
    for index, link in enumerate(chain.links):
        own = {role: next(tensors) for role in link.roles}
        x = _apply_op(link.op, [values[source] for source in link.sources], own)
        if isinstance(link.norm, Affine):
            x = _apply_affine(link.norm, x, own)
        elif link.norm:
            x = _apply_norm(link.norm, x, own, statistics)
        if link.activation:
            x = _activate(link, x)
        values.append(x)
        for source in link.sources:
            if reads[source].last == index and source not in chain.outputs:
                values[source] = spent
    outputs = [values[value] for value in chain.outputs]
    return outputs, torch.cat(statistics, 1) if statistics else spent


def backward(
    call: Call, operands: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Runs the definition again, for gradients that are differentiable, batched or sparse."""
    chain = call.chain
    casts = torch.autocast(call.device.type, call.autocast, enabled=call.autocast is not None)
    # Aliases keep a tensor that fills two slots from getting its whole gradient twice.
    with torch.enable_grad(), casts:
        needs = zip(operands, call.needs_grad, strict=True)
        operands = [t.view_as(t).requires_grad_() if needed else t for t, needed in needs]
        outputs, _ = run(chain, operands)
    pairs = [(y, g) for y, g in zip(outputs, grad_outputs, strict=True) if g is not None]
    wanted = [t for t, needed in zip(operands, call.needs_grad, strict=True) if needed]
    ys, gs = [y for y, _ in pairs], [g for _, g in pairs]
    again = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(ys, wanted, gs, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in call.needs_grad]
