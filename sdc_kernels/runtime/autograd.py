"""Running a chain under autograd: describes the call, and chooses what runs it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..chain.call import Call, autocast_dtype, checked_call, describe_call
from ..chain.ops import Chain
from .backends import Choice, choose
from .function import run_call, run_definition
from .operands import Recent, are_ordinary
from .statistics import Running
from .trial.verdicts import Source, after_trial

_recent_calls: weakref.WeakKeyDictionary[Chain, Recent] = weakref.WeakKeyDictionary()


def needs_standard_ops() -> bool:
    """Whether a tracer, a transform or a mode is at work, which cannot see inside a kernel."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch_private.is_transforming()
        or torch_private.has_modes()
    )


def describe_operands(chain: Chain, operands: Sequence[Tensor]) -> Call:
    """``describe_call``, for ordinary tensors or for a compiler's stand-ins for them."""
    recent = _recent_calls.get(chain) or _recent_calls.setdefault(chain, Recent())
    grad, autocast = torch.is_grad_enabled(), autocast_dtype(operands[0].device.type)
    if call := recent.get(operands, (grad, autocast)):
        return call
    if are_ordinary(operands):
        recent.put(operands, call := describe_call(chain, operands), (grad, autocast))
        return call
    if not all(map(torch_private.is_traced, operands)):
        raise TypeError("an operand is not an ordinary tensor")
    return checked_call(chain, operands, autocast, grad)  # No cache can hold symbolic sizes.


def choose_for(
    call: Call, operands: Sequence[Tensor], source: Source | None = None, rest: Sequence[Any] = ()
) -> Choice:
    """``source`` has the calls that a chain stands for, which take the operands and the rest."""
    if not torch_private.is_traced(operands[0]):
        choice = choose(call)
        return after_trial(choice, call, operands, source, rest) if choice.needs_trial else choice
    from .custom_ops import choose_traced

    return choose_traced(call, operands)


def run_chain(
    chain: Chain, operands: Sequence[Tensor], norms: Sequence[Running] = ()
) -> Sequence[Tensor]:
    """Runs a chain on its inputs, followed by one tensor for each of ``chain.slots``.

    ``norms`` has an entry for each of ``chain.batch_normed``, or none if nothing is to be updated.
    """
    if needs_standard_ops() or not are_ordinary(operands):
        return run_definition(chain, operands, norms)
    call = describe_call(chain, operands)
    choice = choose(call)
    if choice.needs_trial:
        choice = after_trial(choice, call, operands)
    return run_call(call, choice.executor, operands, norms)
