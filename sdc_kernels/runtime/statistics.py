"""BatchNorm's running statistics, updated above the executors in a few batched calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import torch_private
from ..chain.call import Call
from .operands import are_ordinary


class Running(NamedTuple):
    """What a norm that takes batch statistics updates. Each tensor may be None."""

    mean: Any = None
    variance: Any = None
    counter: Any = None
    momentum: float | None = 0.0
    """None averages all the batches that ``counter`` has counted."""


def running_of(norm: nn.BatchNorm2d) -> Running:
    if not (norm.training and norm.track_running_stats):
        return Running()
    return Running(norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum)


def reads_what_it_updates(call: Call, operands: Sequence[Tensor], norms: Sequence[Running]) -> bool:
    """Whether a fixed norm shares statistics with one that a chain would update too late."""
    if call.frozen or not (norms and call.chain.fixed_statistics and are_ordinary(operands)):
        return False
    updated = {t.data_ptr() for norm in norms for t in norm[:2] if t is not None} - {0}
    return any(operands[index].data_ptr() in updated for index in call.chain.fixed_statistics)


def _are_distinct(tensors: Sequence[Tensor]) -> bool:
    if not are_ordinary(tensors):
        return False
    return len({tensor.data_ptr() or id(tensor) for tensor in tensors}) == len(tensors)


def _update_together(updates: Sequence[tuple[Running, Tensor, Tensor]], empty: bool) -> None:
    if counters := [norm.counter for norm, _, _ in updates if norm.counter is not None]:
        torch_private.foreach_add_(counters, 1)
    buffers, observed, momenta = [], [], []
    for norm, mean, variance in () if empty else updates:
        for buffer, batch in (norm.mean, mean), (norm.variance, variance):
            if buffer is None:
                continue
            batch = batch if batch.dtype == buffer.dtype else batch.to(buffer.dtype)
            # Outside a compiler, PyTorch's own update leaves the version counter alone.
            buffer = buffer.data if type(buffer) is Tensor else buffer
            if norm.momentum is None and norm.counter is not None:
                buffer.add_((batch - buffer) / norm.counter)
            else:
                buffers.append(buffer)
                observed.append(batch)
                momenta.append(norm.momentum or 0.0)
    if buffers:
        torch_private.foreach_lerp_(buffers, observed, momenta)


def update_running_statistics(
    norms: Sequence[Running], statistics: Tensor, widths: Sequence[int], empty: bool
) -> None:
    """Does to each norm's buffers what its own forward would."""
    parts = statistics.view(-1).split_with_sizes([*widths, *widths])
    updates = list(zip(norms, parts, parts[len(widths) :], strict=False))
    # One batched call updates its tensors at once, so those that norms share must take turns.
    if _are_distinct([t for norm in norms for t in norm[:3] if t is not None]):
        _update_together(updates, empty)
    else:
        for update in updates:
            _update_together([update], empty)
