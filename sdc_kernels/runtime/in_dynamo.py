"""The functions' chains while Dynamo traces them. Imported only then."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..chain.ops import Chain
from ..torch_private import is_traced
from .autograd import describe_operands, run_chain
from .custom_ops import choose_traced, decode, encode
from .function import run_call
from .statistics import Running


@torch.compiler.allow_in_graph
def _whole_chain(text: str, operands: list[Tensor], fields: list[Any]) -> tuple[Tensor, ...]:
    """Dynamo keeps this call whole. Its back end then traces it on fake tensors, or runs it."""
    chain, norms = decode(text), [Running(*norm) for norm in fields]
    nothing = operands[0].new_empty(0, dtype=torch.uint8)
    if not all(map(is_traced, operands)) or torch.compiler.is_exporting():
        return nothing, *run_chain(chain, operands, norms)
    call = describe_operands(chain, operands)
    kernels = choose_traced(call, operands).executor
    outputs = run_call(call, kernels, operands, norms)
    # Dynamo must see the tensor whose size is unknown, though nothing reads it.
    return getattr(kernels, "saved", nothing), *outputs


@torch.compiler.assume_constant_result
def _built_text(build: Callable[..., Chain], description: tuple[Any, ...]) -> str:
    return encode(build(*description))


def _concrete(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple([_concrete(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


def run_captured_chain(
    build: Callable[..., Chain],
    description: tuple[Any, ...],
    operands: list[Tensor],
    norms: Sequence[Running],
) -> Sequence[Tensor]:
    """``run_chain(build(*description), ...)``, in a form that Dynamo can trace.

    The chain is built outside Dynamo, which guards the numbers that describe it.
    """
    text = _built_text(build, _concrete(description))
    return _whole_chain(text, operands, [_concrete(list(norm)) for norm in norms])[1:]
