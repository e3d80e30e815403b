"""What an executor must provide, and the choice among them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from ..chain.call import Call

_MODULES = {"cpu": "..cpu.executor", "triton": "..gpu.executor"}
BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
BACKENDS = (*_MODULES, "reference")


class Executor(Protocol):
    """A module of kernels. Operands are the chain's inputs, then its tensors, in any strides."""

    def describe(self) -> str:
        """The back end and what it runs on, for people to read."""

    def cannot_serve(self, call: Call) -> str | None:
        """Why these kernels cannot run the call, if they cannot."""

    def would_lose(self, call: Call) -> str | None:
        """Why plain PyTorch is expected to be faster, if it is. A forced back end ignores this."""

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

        Each is fresh, dense and in its operand's dtype. An input's is channels-last where the
        input is; all others are contiguous. A missing output gradient counts as zero.
        """


class Choice(NamedTuple):
    executor: Executor | None
    """None stands for plain PyTorch."""
    reason: str
    """What the executor runs on, or why there is none."""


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
    reason = executor.cannot_serve(call) if executor else "Triton is not installed"
    if executor is None or reason:
        if forced:
            raise RuntimeError(f"the {forced} back end cannot run this chain: {reason}")
        return Choice(None, str(reason))
    if not forced and (reason := executor.would_lose(call)):
        return Choice(None, reason)
    return Choice(executor, executor.describe())
