"""Makes sure that a kernel gets only tensors whose values lie in memory of their own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import has_storage, is_zero_tensor, matcher_of

ORDINARY = frozenset({Tensor, nn.Parameter})
KINDS_KEPT = 4


def are_ordinary(tensors: Sequence[Tensor]) -> bool:
    """False for subclasses, and for sparse and batched tensors. Only PyTorch can read those."""
    return ORDINARY.issuperset(map(type, tensors)) and all(map(has_storage, tensors))


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor's values, written out if PyTorch had only noted a zero or a sign."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    held = tensor.untyped_storage().nbytes()
    needed = tensor.storage_offset() * tensor.itemsize + _span(tensor)
    if held < needed and tensor.numel():
        raise ValueError(
            f"the storage of a tensor of shape {tuple(tensor.shape)} was freed or shrunk: "
            f"it has {held:,} of {needed:,} bytes"
        )
    return tensor.detach().resolve_neg() if tensor.is_neg() else tensor


def in_layout(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """A copy. Unlike ``contiguous``, it sets the strides even where both layouts coincide."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty_like(tensor, dtype=dtype, memory_format=layout).copy_(tensor)


class Recent:
    """Remembers something for the latest few kinds of tensor list.

    A network has hundreds of tensors, and Python would take a fifth of a call to look at them all.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[Callable[..., bool], Hashable, Any]] = []

    def get(self, tensors: Sequence[Tensor], mode: Hashable = None) -> Any:
        for matches, its_mode, value in self._kept:
            if its_mode == mode and matches(*tensors):
                return value
        return None

    def put(self, tensors: Sequence[Tensor], value: Any, mode: Hashable = None) -> None:
        self._kept = [(matcher_of(tensors), mode, value), *self._kept[: KINDS_KEPT - 1]]


def all_in_memory(tensors: Sequence[Tensor], recent: Recent) -> Sequence[Tensor]:
    """``in_memory`` for each. Tensors like some that passed need only their storage checked."""
    if needed := recent.get(tensors):
        held = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        offsets = map(operator.mul, map(Tensor.storage_offset, tensors), needed[1])
        if all(map(operator.le, map(operator.add, offsets, needed[0]), held)):
            return tensors
    readable = list(map(in_memory, tensors))
    if all(map(operator.is_, readable, tensors)):
        recent.put(tensors, (list(map(_span, tensors)), [t.itemsize for t in tensors]))
    return readable
