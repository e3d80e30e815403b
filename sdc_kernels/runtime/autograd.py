"""Running a chain: the one autograd Function, and the running statistics above it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..chain import reference
from .backends import Executor, choose
from ..chain.call import Call, describe_call
from ..chain.ops import Chain, Conv


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, executor: Executor, call: Call, norms: Sequence[nn.BatchNorm2d], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, statistics, saved = executor.forward(call, operands)
        # Here, since a checkpoint's recomputation stops as soon as the tensors below are saved.
        _update_norms(call, norms, statistics)
        ctx.executor, ctx.call = executor, call
        ctx.save_for_backward(statistics, saved, *operands)
        ctx.set_materialize_grads(False)
        needs = [call.value_needs_grad[value] for value in call.chain.outputs]
        constant = [y for y, needed in zip(outputs, needs, strict=True) if not needed]
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        statistics, saved, *operands = ctx.saved_tensors
        if torch.is_grad_enabled() or any(map(_is_batched, grads)):
            return None, None, None, *_differentiable_backward(ctx.call, operands, grads)
        found = ctx.executor.backward(ctx.call, operands, statistics, saved, grads)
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


def _is_batched(grad: Tensor | None) -> bool:
    """True under ``is_grads_batched`` and ``vmap``, where a gradient has no memory of its own."""
    return grad is not None and not torch._C._has_storage(grad)


def _differentiable_backward(
    call: Call, operands: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Serves ``create_graph=True`` and batched gradients by running the definition again."""
    chain = call.chain
    links = enumerate(chain.links, chain.inputs)
    dtype = next((call.dtypes[v] for v, link in links if isinstance(link.op, Conv)), torch.float32)
    # Aliases keep a tensor that fills two slots from getting its whole gradient twice.
    with torch.enable_grad(), torch.autocast(call.device.type, dtype, enabled=dtype.itemsize == 2):
        operands = [operand.view_as(operand) for operand in operands]
        outputs, _ = reference.run(chain, operands)
    pairs = [(y, g) for y, g in zip(outputs, grad_outputs, strict=True) if g is not None]
    wanted = [t for t, needed in zip(operands, call.needs_grad, strict=True) if needed]
    ys, gs = [y for y, _ in pairs], [g for _, g in pairs]
    again = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(ys, wanted, gs, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in call.needs_grad]


def update_running_statistics(
    norms: Sequence[nn.BatchNorm2d], statistics: Tensor, widths: Sequence[int], empty: bool
) -> None:
    """Does to each BatchNorm's buffers what its own forward would, in a few batched calls."""
    counters, running, observed, momenta = [], [], [], []
    parts = statistics.view(-1).split_with_sizes([*widths, *widths])
    for index, norm in enumerate(norms):
        if not (norm.training and norm.track_running_stats):
            continue
        momentum, counter = norm.momentum, norm.num_batches_tracked
        if counter is not None and momentum is None:
            counter.add_(1)
        elif counter is not None:
            counters.append(counter)
        pair = (norm.running_mean, parts[index]), (norm.running_var, parts[index + len(widths)])
        for buffer, batch in pair:
            if buffer is None or empty:
                continue
            batch = batch if batch.dtype == buffer.dtype else batch.to(buffer.dtype)
            # Through .data, since PyTorch's own update leaves the version counter alone.
            if counter is not None and momentum is None:
                # The count stays a tensor, which torch.compile can follow.
                buffer.data.add_((batch - buffer) / counter)
            else:
                running.append(buffer.data)
                observed.append(batch)
                momenta.append(momentum or 0.0)
    if counters:
        torch._foreach_add_(counters, 1)
    if running:
        torch._foreach_lerp_(running, observed, momenta)


def needs_standard_ops() -> bool:
    """Whether a tracer or a transform is at work, which would not see inside the kernels."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_dispatch_stack() > 0 and _is_tracing_dispatch())
    )


def _is_tracing_dispatch() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def run_chain(
    chain: Chain, operands: Sequence[Tensor], norms: Sequence[nn.BatchNorm2d] = ()
) -> Sequence[Tensor]:
    """Runs a chain on its inputs, followed by one tensor for each of ``chain.slots``.

    ``norms`` are the modules behind ``chain.batch_normed``, whose running statistics to update.
    """
    if needs_standard_ops():
        outputs, statistics = reference.run(chain, operands)
        widths = [norm.num_features for norm in norms]
        update_running_statistics(norms, statistics, widths, empty=operands[0].size(0) == 0)
        return outputs
    call = describe_call(chain, operands)
    return run_call(call, choose(call).executor, operands, norms)


def run_call(
    call: Call,
    executor: Executor | None,
    operands: Sequence[Tensor],
    norms: Sequence[nn.BatchNorm2d],
) -> Sequence[Tensor]:
    """The rest of ``run_chain``, for a caller that has chosen the executor itself."""
    if executor is None:
        outputs, statistics = reference.run(call.chain, operands)
    elif call.differentiable:
        return ChainFunction.apply(executor, call, norms, *operands)
    else:
        outputs, statistics, _ = executor.forward(call, operands)
    _update_norms(call, norms, statistics)
    return outputs


def _update_norms(call: Call, norms: Sequence[nn.BatchNorm2d], statistics: Tensor) -> None:
    if norms:
        widths = [shape.channels for shape in call.normed_shapes]
        update_running_statistics(norms, statistics, widths, empty=call.shapes[0].batch == 0)
