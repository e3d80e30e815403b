"""A chain as a pair of custom ops, for ``torch.compile``. Imported only while compiling.

Eager calls avoid these ops, whose dispatch costs several times that of an autograd Function.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..chain import reference
from .backends import BY_DEVICE, Executor, choose, forced_backend, load
from ..chain.call import Call, autocast_dtype, checked_call, describe_call, is_channels_last
from ..chain.ops import Activation, Chain, Link, Norm, Op
from .autograd import update_running_statistics
from ..chain.shapes import Shape, normed_widths

_CLASSES = {cls.__name__: cls for cls in (Chain, Link, Norm, *typing.get_args(Op))}


def encode(chain: Chain) -> str:
    def fields(part: Any) -> dict[str, Any]:
        return {type(part).__name__: [getattr(part, f.name) for f in dataclasses.fields(part)]}

    return json.dumps(chain, default=fields, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def decode(text: str) -> Chain:
    def part(entry: dict[str, list[Any]]) -> Any:
        ((name, fields),) = entry.items()
        if name == "Link":
            fields[-1] = Activation(fields[-1])
        return _CLASSES[name](*(tuple(f) if isinstance(f, list) else f for f in fields))

    return json.loads(text, object_hook=part)


def _prepare(
    text: str,
    backend: str,
    autocast: torch.dtype | None,
    needs_grad: Sequence[bool],
    operands: Sequence[Tensor],
) -> tuple[Executor, Call]:
    """A compiled graph runs without autocast or autograd, so their state comes as arguments."""
    casts = torch.autocast(operands[0].device.type, autocast, enabled=autocast is not None)
    with torch.no_grad(), casts:
        bare = describe_call(decode(text), operands)
    key = ("compiled", *needs_grad)
    if key not in bare.plans:
        bare.plans[key] = dataclasses.replace(bare, needs_grad=tuple(needs_grad), plans={})
    executor, call = load(backend), bare.plans[key]
    reason = executor.cannot_serve(call) if executor else "it is not installed"
    if executor is None or reason:
        raise RuntimeError(f"the {backend} back end cannot run this compiled chain: {reason}")
    return executor, call


@torch.library.custom_op("sdc_kernels::chain_forward", mutates_args=())
def chain_forward(
    text: str,
    backend: str,
    autocast: torch.dtype | None,
    needs_grad: list[bool],
    operands: list[Tensor],
) -> tuple[list[Tensor], Tensor, Tensor]:
    executor, call = _prepare(text, backend, autocast, needs_grad, operands)
    outputs, statistics, saved = executor.forward(call, operands)
    # An executor may share its empty results between calls, which a custom op must not.
    statistics, saved = (t if t.numel() else t.clone() for t in (statistics, saved))
    return outputs, statistics, saved


@torch.library.custom_op("sdc_kernels::chain_backward", mutates_args=())
def chain_backward(
    text: str,
    backend: str,
    autocast: torch.dtype | None,
    needs_grad: list[bool],
    operands: list[Tensor],
    statistics: Tensor,
    saved: Tensor,
    grad_outputs: list[Tensor | None],
) -> list[Tensor]:
    """Returns only the gradients that are needed."""
    executor, call = _prepare(text, backend, autocast, needs_grad, operands)
    grads = executor.backward(call, operands, statistics, saved, grad_outputs)
    found = zip(grads, operands, needs_grad, strict=True)
    return [torch.zeros_like(x) if g is None else g for g, x, needed in found if needed]


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


@chain_forward.register_fake
def _fake_forward(
    text: str, backend: str, autocast: Any, needs_grad: list[bool], operands: list[Tensor]
) -> tuple[list[Tensor], Tensor, Tensor]:
    call, x = checked_call(decode(text), operands, autocast, False), operands[0]
    outputs = [
        _empty(x, tuple(call.shapes[value]), call.dtypes[value], call.channels_last)
        for value in call.chain.outputs
    ]
    channels = sum(shape.channels for shape in call.normed_shapes)
    size = _unknown_size() if any(needs_grad) else 0
    statistics = x.new_empty((2, channels), dtype=torch.float32)
    return outputs, statistics, x.new_empty(size, dtype=torch.uint8)


def _unknown_size() -> Any:
    """``new_dynamic_size`` breaks the graph unless users opt in, but they never see this."""
    context = torch.library.get_ctx()
    return torch._library.fake_impl.allocate_size(context._shape_env)


@chain_backward.register_fake
def _fake_backward(
    text: str, backend: str, autocast: Any, needs_grad: list[bool], operands: list[Tensor], *_: Any
) -> list[Tensor]:
    inputs = decode(text).inputs
    return [
        _empty(x, x.shape, x.dtype, index < inputs and is_channels_last(x))
        for index, x in enumerate(operands)
        if needs_grad[index]
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *ctx.settings, operands = inputs
    ctx.save_for_backward(*output[1:], *operands)


def _differentiate(ctx: Any, grad_outputs: list[Tensor | None], *_: Any) -> tuple[Any, ...]:
    statistics, saved, *operands = ctx.saved_tensors
    grads = iter(chain_backward(*ctx.settings, operands, statistics, saved, grad_outputs))
    return None, None, None, None, [next(grads) if needed else None for needed in ctx.settings[-1]]


chain_forward.register_autograd(_differentiate, setup_context=_keep)


def _backend_for(
    chain: Chain, operands: Sequence[Tensor], autocast: Any
) -> tuple[str, Call] | None:
    """Decides once, on the sizes that the compiler first saw."""
    try:
        call = checked_call(chain, operands, autocast, torch.is_grad_enabled())
    except (ValueError, TypeError):
        return None
    hints = (
        Shape(*(size if isinstance(size, int) else size.node.hint for size in shape))
        for shape in typing.cast(Any, call.shapes)
    )
    call = dataclasses.replace(call, shapes=tuple(hints))
    if choose(call).executor is None:
        return None
    return forced_backend() or BY_DEVICE[call.device.type], call


@torch.compiler.allow_in_graph
def _traced_chain(text: str, *operands: Tensor) -> tuple[Tensor, ...]:
    """Dynamo keeps this call whole, and it is then traced as ordinary Python on fake tensors."""
    chain, kind = decode(text), operands[0].device.type
    autocast = autocast_dtype(kind)
    found = None if torch.compiler.is_exporting() else _backend_for(chain, operands, autocast)
    if found is None:
        outputs, statistics = reference.run(chain, operands)
        return statistics, statistics.new_empty(0), *outputs
    backend, call = found
    outputs, statistics, saved = chain_forward(
        text, backend, autocast, list(call.needs_grad), list(operands)
    )
    needs = [call.value_needs_grad[value] for value in chain.outputs]
    outputs = [y if needed else y.detach() for y, needed in zip(outputs, needs, strict=True)]
    # Dynamo must see the tensor whose size is unknown, though nothing reads it.
    return statistics.detach(), saved, *outputs


@torch.compiler.assume_constant_result
def _built_text(build: Callable[..., Chain], description: tuple[Any, ...]) -> str:
    return encode(build(*description))


def concrete(value: Any) -> Any:
    if isinstance(value, dict):
        return concrete(tuple(value.items()))
    if isinstance(value, tuple | list):
        return tuple([concrete(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


def text_of(build: Callable[..., Chain], description: tuple[Any, ...]) -> str:
    """Builds a chain outside Dynamo, which then guards the numbers that describe it."""
    return _built_text(build, concrete(description))


@torch.compiler.assume_constant_result
def _normed_widths(text: str, inputs: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(normed_widths(decode(text), inputs))


@torch.compiler.assume_constant_result
def _input_count(text: str) -> int:
    return decode(text).inputs


def run_chain(
    text: str, operands: Sequence[Tensor], norms: Sequence[nn.BatchNorm2d]
) -> Sequence[Tensor]:
    """What ``function.run_chain`` does, in a form that Dynamo can trace."""
    statistics, _, *outputs = _traced_chain(text, *operands)
    if norms:
        # Not num_features, which PyTorch never reads and pruning may leave stale.
        inputs = operands[: _input_count(text)]
        widths = _normed_widths(text, concrete([x.size(1) for x in inputs]))
        update_running_statistics(norms, statistics, widths, empty=operands[0].size(0) == 0)
    return outputs
