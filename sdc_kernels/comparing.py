"""``compare``: the time, memory and error of one step of a model, fused and plain."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .chain.call import autocast_dtype
from .copying import Example, KeepOut, private_copy
from .cpu import pool
from .fusion import fuse, unfuse
from .fusion.freezing import FrozenModel, model_inside
from .runtime import measuring
from .torch_private import (
    DispatchMode,
    cpu_allocations,
    tree_flatten,
    tree_map_only,
    without_compile_wrapper,
)

RACE_SECONDS = 2.0
SWAMPED = 0.25
"""If rounding explains an error as large as this, it could hide a fault as well."""
_aten = torch.ops.aten
_DRAWS = _aten.bernoulli, _aten.rand, _aten.rand_like, _aten.randn, _aten.randn_like
_FILLS = _aten.bernoulli_, _aten.uniform_, _aten.normal_

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    """Above what was held before the step."""
    errors: dict[str, float]
    """Relative to float64, for those of "outputs", "gradients" and "buffers" that a step has."""


@dataclass(frozen=True, repr=False)
class Comparison:
    fused: Measurement
    plain: Measurement
    agrees: bool | None
    """Whether rounding explains the fused model's errors. None if that cannot be told."""
    heading: str
    conclusion: str

    @property
    def speedup(self) -> float:
        return self.plain.seconds / self.fused.seconds

    def __repr__(self) -> str:
        def row(label: str, cells: list[str], note: str = "") -> str:
            return f"{label:20}{cells[0]:>12}{cells[1]:>12}  {note}".rstrip()

        sides = self.fused, self.plain
        times = [f"{side.seconds * 1e3:,.2f} ms" for side in sides]
        peaks = [f"{side.peak_bytes / 1e6:,.1f} MB" for side in sides]
        errors = {name: [f"{side.errors[name]:.1e}" for side in sides] for name in sides[0].errors}
        lines = [
            row("", ["fused", "plain"]),
            row("time", times, f"{self.speedup:.2f}x as fast"),
            row("peak memory", peaks),
            *(row(f"error of {name}", cells) for name, cells in errors.items()),
        ]
        return "\n".join([self.heading, *lines, self.conclusion])


class _SameDraws(DispatchMode):
    """Draws as the model would in its ``own`` dtype. In another, one seed gives other numbers."""

    def __init__(self, own: torch.dtype, other: torch.dtype) -> None:
        super().__init__()
        self.own, self.other = own, other

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        is_random = op.overloadpacket in (*_DRAWS, *_FILLS, _aten.native_dropout)
        if not is_random or (kwargs.get("dtype") or getattr(first, "dtype", 0)) != self.other:
            return op(*args, **kwargs)
        given = first.to(self.own) if isinstance(first, Tensor) else first
        drawn = op(given, *args[1:], **kwargs | ({"dtype": self.own} if "dtype" in kwargs else {}))
        if op.overloadpacket is _aten.native_dropout:
            return first * drawn[1] / (1 - args[1] or 1), drawn[1]
        return args[0].copy_(drawn) if op.overloadpacket in _FILLS else drawn.to(self.other)


class _Task(nn.Module):
    """Hands an example's arguments to a function, so that the example restores the generators."""

    def __init__(self, model: nn.Module, work: Callable[[Arguments], Any]) -> None:
        super().__init__()
        self.model, self.work = model, work

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.work((args, kwargs))


def _floats_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if isinstance(x, Tensor) and x.is_floating_point()]


class _Side:
    def __init__(self, model: nn.Module, device: torch.device, trains: bool) -> None:
        self.model, self.device, self.trains = model, device, trains
        self.parameters = list(model.parameters())
        self.grads: list[Tensor] = []

    def _output_gradient(self, index: int, y: Tensor) -> Tensor:
        """The same values in every dtype."""
        seeded = torch.Generator().manual_seed(index)
        values = torch.randn(y.shape, generator=seeded, dtype=torch.float32, device="cpu")
        return torch.empty_like(y).copy_(values.mul(32).round() / 2048)

    def step(self, arguments: Arguments, guard: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs, and the leaves that took gradients."""
        leaves = tree_map_only(
            Tensor, lambda x: x.detach().requires_grad_(self.trains and x.requires_grad), arguments
        )
        torch.clear_autocast_cache()  # A real step has new weights to cast.
        with torch.set_grad_enabled(self.trains), guard or contextlib.nullcontext():
            args, kwargs = tree_map_only(Tensor, Tensor.clone, leaves)
            outputs = _floats_in(self.model(*args, **kwargs))
        if not outputs:
            raise ValueError("the model returns no floating-point tensor, tuple, list or dict")
        if ys := [y for y in outputs if y.requires_grad]:
            if [y.shape for y in ys] != [grad.shape for grad in self.grads]:
                self.grads = list(itertools.starmap(self._output_gradient, enumerate(ys)))
            with torch.autocast(self.device.type, enabled=False):
                torch.autograd.backward(ys, self.grads)
        return outputs, [x for x in (*self.parameters, *_floats_in(leaves)) if x.requires_grad]

    def bare_step(self, arguments: Arguments) -> None:
        self.step(arguments)
        for parameter in self.parameters:
            parameter.grad = None

    def results(self, arguments: Arguments, guard: Any = None) -> Results:
        outputs, leaves = self.step(arguments, guard)
        results = {"outputs": outputs}
        if self.trains:
            grads = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in leaves]
            results |= {"gradients": grads, "buffers": _floats_in(list(self.model.buffers()))}
            self.model.zero_grad()
        return {name: [t.detach().clone() for t in ts] for name, ts in results.items() if ts}


def _peak_bytes(step: Callable[[], None], device: torch.device) -> int:
    torch.clear_autocast_cache()  # Or this step would free what the last one left there.
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        held = torch.accelerator.memory_allocated(device)
        step()
        return torch.accelerator.max_memory_allocated(device) - held
    pool.release_workspace()
    held, changes = pool.usage().lent, cpu_allocations(step)
    return max(itertools.accumulate(changes, initial=0)) + pool.usage().peak - held


def _errors(found: Results, exact: Results) -> dict[str, float]:
    def relative(ours: list[Tensor], wanted: list[Tensor]) -> float:
        gaps = (float(measuring.gap(a, b)) for a, b in zip(ours, wanted, strict=True))
        error = math.hypot(*gaps) / (math.hypot(*(float(b.norm()) for b in wanted)) or 1)
        return math.inf if math.isnan(error) else error

    return {name: relative(found[name], wanted) for name, wanted in exact.items()}


def _may_take_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and measuring.allows_tf32()


def _judge(fused: dict[str, float], plain: dict[str, float], eps: float) -> tuple[bool | None, str]:
    for name, error in fused.items():
        if math.isinf(plain[name]):
            return None, f"Plain PyTorch's {name} are not finite."
        if error > measuring.allowed_error(plain[name], eps, may_flip=name == "gradients"):
            return False, f"The fused {name} are further from float64 than rounding explains."
    if swamped := [name for name, error in fused.items() if error > SWAMPED]:
        advice = "Compare in float32 without TF32, and with a larger batch"
        return None, f"Rounding swamps the {swamped[0]}, in plain PyTorch too. {advice}."
    return True, "Rounding explains the difference."


def compare(model: nn.Module, example_input: Any = (), **keywords: Any) -> Comparison:
    """Measures one step on fused and plain copies of the model, and checks both in float64.

    A step is a forward pass, with a backward pass if the model is training and gradients are on.
    """
    inner, example = model_inside(model), Example(example_input, keywords)
    tensors = [*inner.parameters(), *inner.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("a lazy layer has no weights yet; call the model once before comparing")
    if not (floats := _floats_in([tensors, example.arguments])) or floats[0].is_meta:
        raise ValueError("neither the model nor the example has floating-point values")
    device, trains = floats[0].device, inner.training and torch.is_grad_enabled()
    dtype = autocast_dtype(device.type) or floats[0].dtype
    is_frozen = isinstance(outer := without_compile_wrapper(model), FrozenModel)
    plain = _Side(unfuse(private_copy(inner)), device, trains)
    fused = _Side(private_copy(outer) if is_frozen else fuse(private_copy(inner)), device, trains)

    def on_example(work: Callable[[Arguments], Any]) -> Any:
        return example.run(_Task(plain.model, work))

    def in_float64(arguments: Arguments) -> Results:
        exact = _Side(unfuse(private_copy(inner)).double(), device, trains)
        doubled = tree_map_only(Tensor, lambda x: x.double() if _floats_in(x) else x, arguments)
        with torch.autocast(device.type, enabled=False), _SameDraws(dtype, torch.float64):
            return exact.results(doubled)

    def in_tf32(arguments: Arguments) -> Results:
        """Shows what TF32 may cost, though cuDNN may pass it up. Float16 has the same digits."""
        with torch.autocast(device.type, torch.float16), _SameDraws(dtype, torch.float16):
            return _Side(unfuse(private_copy(inner)), device, trains).results(arguments)

    def costs(arguments: Arguments) -> tuple[list[float], list[int]]:
        steps = [functools.partial(side.bare_step, arguments) for side in (fused, plain)]
        seconds = measuring.race(steps, device, RACE_SECONDS)
        return seconds, [_peak_bytes(step, device) for step in steps]

    theirs = on_example(functools.partial(plain.results, guard=KeepOut(inner)))
    results = on_example(fused.results), theirs
    errors: list[dict[str, float]] = [{}, {}]
    try:
        exact = on_example(in_float64)
    except (RuntimeError, TypeError) as error:  # As for lack of memory, or a cast in the forward.
        agrees, conclusion = None, f"The model did not run in float64: {measuring.summary(error)}"
    else:
        errors = [_errors(found, exact) for found in results]
        expected, tf32 = errors[1], dtype == torch.float32 and _may_take_tf32(device)
        with contextlib.suppress(RuntimeError):  # Not every model runs under autocast.
            rounded = _errors(on_example(in_tf32), exact) if tf32 else {}
            expected = expected | {n: e for n, e in rounded.items() if expected[n] < e < math.inf}
        agrees, conclusion = _judge(errors[0], expected, measuring.epsilon([dtype], tf32))
    sides = list(map(Measurement, *on_example(costs), errors))
    step = "training step" if trains else "forward pass"
    heading = f"{type(inner).__name__}: one {step} on {device} in {str(dtype).split('.')[1]}"
    return Comparison(sides[0], sides[1], agrees, heading, conclusion)
