"""A chain as a pair of custom ops, for ``torch.compile``. Imported only while compiling.

Eager calls avoid these ops, whose dispatch costs several times that of the autograd Function.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..chain.call import Call, autocast_dtype, checked_call, describe_call, is_channels_last
from ..chain.ops import Activation, Affine, Chain, Link, Norm, Op
from ..chain.shapes import Shape
from ..torch_private import hint_of, unknown_size
from .backends import (
    BY_DEVICE,
    ON_TRIAL,
    CheckedKernels,
    Choice,
    Kernels,
    choose,
    forced_backend,
    load,
)
from .trial.verdicts import after_trial

_CLASSES = {cls.__name__: cls for cls in (Chain, Link, Norm, Affine, *typing.get_args(Op))}


def encode(chain: Chain) -> str:
    def fields(part: Any) -> dict[str, Any]:
        return {type(part).__name__: [getattr(part, f.name) for f in dataclasses.fields(part)]}

    return json.dumps(chain, default=fields, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def decode(text: str) -> Chain:
    def part(entry: dict[str, list[Any]]) -> Any:
        ((name, fields),) = entry.items()
        if name == "Link":
            fields[-2] = Activation(fields[-2])
        return _CLASSES[name](*(tuple(f) if isinstance(f, list) else f for f in fields))

    return json.loads(text, object_hook=part)


def _prepare(
    text: str,
    backend: str,
    autocast: torch.dtype | None,
    needs_grad: Sequence[bool],
    operands: Sequence[Tensor],
) -> tuple[Kernels, Call]:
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
    return CheckedKernels(executor, as_tried=backend in ON_TRIAL), call


@torch.library.custom_op("sdc_kernels::chain_forward", mutates_args=())
def chain_forward(
    text: str,
    backend: str,
    autocast: torch.dtype | None,
    needs_grad: list[bool],
    operands: list[Tensor],
) -> tuple[list[Tensor], Tensor, Tensor]:
    kernels, call = _prepare(text, backend, autocast, needs_grad, operands)
    outputs, statistics, saved = kernels.forward(call, operands)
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
    kernels, call = _prepare(text, backend, autocast, needs_grad, operands)
    # A compiler may give one forward two backwards, so the kernels get an alias and leave it alone.
    grads = kernels.backward(call, operands, statistics, saved.detach(), grad_outputs)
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
    size = unknown_size() if any(needs_grad) else 0
    statistics = x.new_empty((2, channels), dtype=torch.float32)
    return outputs, statistics, x.new_empty(size, dtype=torch.uint8)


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


class CustomOpKernels:
    """Stands in for an executor while a compiler traces ``ChainFunction``."""

    def __init__(self, call: Call, backend: str) -> None:
        autocast = autocast_dtype(call.device.type)
        self.settings = encode(call.chain), backend, autocast, list(call.needs_grad)

    def forward(
        self, call: Call, operands: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        outputs, statistics, self.saved = chain_forward(*self.settings, list(operands))
        return outputs, statistics, self.saved

    def backward(
        self,
        call: Call,
        operands: Sequence[Tensor],
        statistics: Tensor,
        saved: Tensor,
        grad_outputs: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        given = list(operands), statistics, saved, list(grad_outputs)
        grads = iter(chain_backward(*self.settings, *given))
        return [next(grads) if needed else None for needed in call.needs_grad]


def choose_traced(call: Call, operands: Sequence[Tensor]) -> Choice:
    """Decides once, on the sizes that the compiler first saw."""
    hints = tuple(Shape(*map(hint_of, shape)) for shape in call.shapes)
    first = dataclasses.replace(
        call, shapes=hints, channels_last=bool(call.channels_last), plans={}
    )
    choice = choose(first)
    if choice.needs_trial:
        choice = after_trial(choice, first, operands)
    backend = choice.executor and (forced_backend() or BY_DEVICE[call.device.type])
    return Choice(CustomOpKernels(call, backend) if backend else None, choice.reason)
