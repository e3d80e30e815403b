"""Runs a call on what was chosen: the one autograd Function, for eager and compiled calls alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..chain import reference
from ..chain.call import Call
from ..chain.ops import Chain
from ..chain.shapes import normed_widths
from .backends import Kernels
from .statistics import Running, update_running_statistics


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, call: Call, norms: Sequence[Running], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, statistics, saved = kernels.forward(call, operands)
        # Here, since a checkpoint's recomputation stops as soon as the tensors below are saved.
        _update_norms(call, norms, statistics)
        ctx.kernels, ctx.call = kernels, call
        ctx.save_for_backward(statistics, saved, *operands)
        ctx.set_materialize_grads(False)
        needs = [call.value_needs_grad[value] for value in call.chain.outputs]
        constant = [y for y, needed in zip(outputs, needs, strict=True) if not needed]
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        statistics, saved, *operands = ctx.saved_tensors
        if torch.is_grad_enabled():  # As under create_graph=True.
            return None, None, None, *reference.backward(ctx.call, operands, grads)
        run = ctx.kernels.backward
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd has met an eager forward.
            run, saved = torch.compiler.disable(run), saved.detach()
        found = run(ctx.call, operands, statistics, saved, grads)
        if any(grad is None for grad in grads):
            reached = _reached_operands(ctx.call.chain, grads)
            found = [grad if used else None for grad, used in zip(found, reached, strict=True)]
        return None, None, None, *found


def _reached_operands(chain: Chain, grad_outputs: Sequence[Tensor | None]) -> list[bool]:
    """The others get no gradient, not a zero one, so that optimisers skip them as usual."""
    reached = {v for v, grad in zip(chain.outputs, grad_outputs, strict=True) if grad is not None}
    for value, link in reversed(list(enumerate(chain.links, chain.inputs))):
        if value in reached:
            reached.update(link.sources)
    values = [*range(chain.inputs), *(chain.inputs + slot.link for slot in chain.slots)]
    return [value in reached for value in values]


def run_definition(
    chain: Chain, operands: Sequence[Tensor], norms: Sequence[Running]
) -> Sequence[Tensor]:
    outputs, statistics = reference.run(chain, operands)
    if norms:
        widths = normed_widths(chain, [x.size(1) for x in operands[: chain.inputs]])
        update_running_statistics(norms, statistics, widths, empty=operands[0].size(0) == 0)
    return outputs


def run_call(
    call: Call, kernels: Kernels | None, operands: Sequence[Tensor], norms: Sequence[Running]
) -> Sequence[Tensor]:
    """The rest of ``run_chain``, for a caller that has chosen the executor itself."""
    if kernels is None:
        return run_definition(call.chain, operands, norms)
    if call.differentiable:
        return ChainFunction.apply(kernels, call, norms, *operands)
    outputs, statistics, _ = kernels.forward(call, operands)
    _update_norms(call, norms, statistics)
    return outputs


def _update_norms(call: Call, norms: Sequence[Running], statistics: Tensor) -> None:
    if norms:
        widths = [shape.channels for shape in call.normed_shapes]
        update_running_statistics(norms, statistics, widths, empty=False)
