"""What an executor must provide, and the choice among them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ..chain import reference
from ..chain.building import Action
from ..chain.call import Call, is_channels_last
from ..gpu import coverage
from .operands import Recent, all_in_memory, are_ordinary, in_layout, in_memory

_MODULES = {"cpu": "..cpu.executor", "triton": "..gpu.executor"}
BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
ON_TRIAL = {"triton"}
"""Those that must pass a trial on first use, unless they are forced."""
BACKENDS = (*_MODULES, "reference")


class Kernels(Protocol):
    """What runs a call. Operands are the chain's inputs, then its tensors, in any strides."""

    def forward(
        self, call: Call, operands: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Returns outputs, statistics and saved bytes, and changes no operand.

        Outputs are fresh, dense and no views, in the call's dtypes and layout. Statistics are
        float32 and (2, channels): the mean and the unbiased variance of each link that takes
        batch statistics, side by side. The saved bytes, a flat uint8 tensor, are the executor's
        own affair, and are empty unless the call is differentiable.
        """

    def backward(
        self,
        call: Call,
        operands: Sequence[Tensor],
        statistics: Tensor,
        saved: Tensor,
        grad_outputs: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Returns a gradient for each operand that needs one, and changes no argument.

        The saved bytes are the exception, where autograd is about to free them. Each gradient is
        fresh, dense and in its operand's dtype. An input's is channels-last where the input is;
        all others are contiguous. A missing output gradient counts as zero.
        """


class Executor(Kernels, Protocol):
    """A back end's module. Its kernels get only tensors that ``in_memory`` has passed."""

    def setting(self) -> Hashable:
        """All that its answers below depend on, besides the call."""

    def forward(
        self, call: Call, operands: Sequence[Tensor], setting: Any = None
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """As for any kernels. A caller that has just asked for the setting passes it in."""

    def describe(self) -> str:
        """The back end and what it runs on, for people to read."""

    def cannot_serve(self, call: Call) -> str | None:
        """Why these kernels cannot run the call, if they cannot."""

    def would_lose(self, call: Call) -> str | None:
        """Why plain PyTorch is expected to be faster, if it is. A forced back end ignores this."""


def _readable(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    inputs, tensors = operands[: call.chain.inputs], operands[call.chain.inputs :]
    if not call.frozen:  # Its tensors are private copies.
        recent = call.plans.get("in memory") or call.plans.setdefault("in memory", Recent())
        tensors = all_in_memory(tensors, recent)
    return [*map(in_memory, inputs), *tensors]


def _as_tried(call: Call, value: int, grad: Tensor | None) -> Tensor:
    dtype = call.dtypes[value]
    if grad is None:
        grad = torch.zeros((), dtype=dtype, device=call.device).expand(call.shapes[value])
    is_alike = is_channels_last(grad) == call.channels_last
    return grad if is_alike else in_layout(grad, dtype, call.channels_last)


class CheckedKernels:
    """An executor's kernels, behind the checks that keep a null or short buffer from them.

    ``as_tried`` gives them every output's gradient, in the call's layout, as their trial did.
    Anything else would take kernels that it has not seen.
    """

    def __init__(
        self, executor: Executor, setting: Hashable = None, as_tried: bool = False
    ) -> None:
        self.executor, self.setting, self.as_tried = executor, setting, as_tried

    def forward(
        self, call: Call, operands: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        return self.executor.forward(call, _readable(call, operands), self.setting)

    def backward(
        self,
        call: Call,
        operands: Sequence[Tensor],
        statistics: Tensor,
        saved: Tensor,
        grad_outputs: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        kept = [statistics, saved, *operands]
        if not are_ordinary(kept + [grad for grad in grad_outputs if grad is not None]):
            return reference.backward(call, operands, grad_outputs)
        statistics, saved = in_memory(statistics), in_memory(saved)
        operands = _readable(call, operands)
        grads = [None if grad is None else in_memory(grad) for grad in grad_outputs]
        if self.as_tried:
            grads = [_as_tried(call, *pair) for pair in zip(call.chain.outputs, grads, strict=True)]
        return self.executor.backward(call, operands, statistics, saved, grads)


class Choice(NamedTuple):
    executor: Kernels | None
    """None stands for plain PyTorch."""
    reason: str
    """What the executor runs on, or why there is none."""
    needs_trial: bool = False


class _Forced(threading.local):
    name: str | None = None


_forced = _Forced()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces a back end on this thread. A chain that it cannot serve raises RuntimeError."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def forced_backend() -> str | None:
    return _forced.name


@functools.cache
def load(name: str) -> Executor | None:
    """Imports an executor on first use. Only Triton may be absent; a missing build raises."""
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return None
    return cast(Executor, importlib.import_module(_MODULES[name], __package__))


def lacks(device: str, action: Action) -> str | None:
    """Why the kernels for this kind of device cannot take a part of a link, if they cannot."""
    return coverage.lacks(action) if BY_DEVICE.get(device) == "triton" else None


def choose(call: Call) -> Choice:
    forced = _forced.name
    if forced == "reference":
        return Choice(None, "the reference back end is forced")
    name = forced or BY_DEVICE.get(call.device.type)
    if name is None:
        return Choice(None, f"there are no kernels for {call.device.type} tensors")
    if call.shapes[0].batch == 0:
        return Choice(None, "the batch is empty")
    executor = load(name)
    setting = executor.setting() if executor else None
    key = "choice", name, forced, setting
    choice = call.plans.get(key) or call.plans.setdefault(key, _ask(name, call, setting))
    if forced and choice.executor is None:
        raise RuntimeError(f"the {forced} back end cannot run this chain: {choice.reason}")
    return choice


def _ask(name: str, call: Call, setting: Hashable) -> Choice:
    if (executor := load(name)) is None:
        return Choice(None, "Triton is not installed")
    if reason := executor.cannot_serve(call) or (not _forced.name and executor.would_lose(call)):
        return Choice(None, reason)
    needs_trial = name in ON_TRIAL and not _forced.name
    return Choice(CheckedKernels(executor, setting, needs_trial), executor.describe(), needs_trial)
