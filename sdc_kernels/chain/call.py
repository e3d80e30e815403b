"""One way of calling a chain: everything that an executor may plan for, checked once."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .ops import Affine, Chain
from .shapes import Shape, slot_shape, value_shapes

CALLS_KEPT_PER_CHAIN = 16


@dataclass(frozen=True, eq=False)
class Call:
    chain: Chain
    device: torch.device
    shapes: tuple[Shape, ...]
    """Of every value, inputs first."""
    dtypes: tuple[torch.dtype, ...]
    """Of every value, as eager PyTorch would make it."""
    tensor_dtypes: frozenset[torch.dtype]
    channels_last: bool
    """The layout of the outputs."""
    needs_grad: tuple[bool, ...]
    """For the inputs, then the tensors. All false where no backward can follow."""
    autocast: torch.dtype | None
    frozen: bool = False
    """Whether every use of this call passes the same, unchanging tensors."""
    plans: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """Where executors keep what they work out for this call."""

    @functools.cached_property
    def differentiable(self) -> bool:
        return any(self.needs_grad)

    @functools.cached_property
    def normed_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the values that take batch statistics."""
        return tuple(self.shapes[self.chain.inputs + link] for link in self.chain.batch_normed)

    @functools.cached_property
    def value_needs_grad(self) -> tuple[bool, ...]:
        """Whether a gradient is wanted for anything that each value depends on."""
        chain = self.chain
        wanted = zip(chain.slots, self.needs_grad[chain.inputs :], strict=True)
        trained = {slot.link for slot, needed in wanted if needed}
        needs = list(self.needs_grad[: chain.inputs])
        for index, link in enumerate(chain.links):
            needs.append(index in trained or any(needs[source] for source in link.sources))
        return tuple(needs)


def is_channels_last(tensor: Tensor) -> bool:
    """True also for slices of a channels-last tensor, as with PyTorch's own convolutions."""
    return tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.stride(3) >= tensor.size(1) > 1


def value_dtypes(
    chain: Chain, operands: Sequence[torch.dtype], autocast: torch.dtype | None
) -> tuple[torch.dtype, ...]:
    dtypes = list(operands[: chain.inputs])
    tensors = dict(zip(chain.slots, operands[chain.inputs :], strict=True))
    for index, link in enumerate(chain.links):
        dtype = functools.reduce(torch.promote_types, (dtypes[s] for s in link.sources))
        for role in link.roles:
            given = tensors[index, role]  # type: ignore[index]
            if role in ("weight", "bias"):
                if autocast and torch.float64 not in (dtype, given):
                    dtype = autocast
                elif given != dtype:
                    raise TypeError(f"{role} is {given}, but its input is {dtype}")
            elif isinstance(link.norm, Affine):
                dtype = torch.promote_types(dtype, given)
        dtypes.append(dtype)
    return tuple(dtypes)


def checked_call(
    chain: Chain, operands: Sequence[Tensor], autocast: torch.dtype | None, grad: bool
) -> Call:
    inputs, tensors = operands[: chain.inputs], operands[chain.inputs :]
    shapes = value_shapes(chain, [x.shape for x in inputs])
    if len(tensors) != len(chain.slots):
        raise ValueError(f"the chain takes {len(chain.slots)} tensors, not {len(tensors)}")
    device = inputs[0].device
    names = ["input"] * chain.inputs + [slot.role for slot in chain.slots]
    for name, operand in zip(names, operands, strict=True):
        if not operand.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, not {operand.dtype}")
        if operand.device != device:
            raise ValueError(f"{name} is on {operand.device}, but the first input is on {device}")
    for slot, tensor in zip(chain.slots, tensors, strict=True):
        if tensor.shape != (expected := slot_shape(chain, shapes, slot)):
            raise ValueError(f"{slot.role} must have shape {expected}, not {tuple(tensor.shape)}")
    return Call(
        # A copy, so that the cache's entry does not keep its own key alive.
        Chain(chain.inputs, chain.links, chain.outputs),
        device,
        shapes,
        value_dtypes(chain, [operand.dtype for operand in operands], autocast),
        frozenset(tensor.dtype for tensor in tensors),
        is_channels_last(inputs[0]),
        tuple(grad and operand.requires_grad for operand in operands),
        autocast,
    )


_calls: weakref.WeakKeyDictionary[Chain, dict[Hashable, Call]] = weakref.WeakKeyDictionary()
_calls_lock = threading.Lock()
_traits_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def remember(known: dict[Hashable, Call], key: Hashable, call: Call) -> Call:
    """Keeps only the latest few, so that memory stays flat as sizes change."""
    with _calls_lock:
        if len(known) >= CALLS_KEPT_PER_CHAIN:
            del known[next(iter(known))]
        known[key] = call
    return call


def autocast_dtype(kind: str) -> torch.dtype | None:
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else None


def describe_call(chain: Chain, operands: Sequence[Tensor]) -> Call:
    """Checks the operands (inputs, then tensors), raising ValueError or TypeError on a bad one."""
    autocast = autocast_dtype(operands[0].device.type)
    grad = torch.is_grad_enabled()
    key = (autocast, grad, is_channels_last(operands[0]), *map(_traits_of, operands))
    known = _calls.setdefault(chain, {})
    return known.get(key) or remember(known, key, checked_call(chain, operands, autocast, grad))
