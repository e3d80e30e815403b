"""The parts of one trial: building the kernels, checking them and racing them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch

from ...chain.call import Call
from ..backends import Kernels
from ..measuring import allowed_error, allows_tf32, epsilon, race, summary, synchronize
from . import device
from .samples import CLEAR, WIDE, Sampler, Situation, Spread, few_images, meets_kinks, shortage
from .steps import GRADIENT, Forward, Results, Step, Yardstick

RACE_SECONDS = 0.2
GROSS_ERROR = 0.05
"""Less than this is never a fault where plain PyTorch's own error is unknown or a poor guide."""
OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError

Bounds = dict[str, float]
"""For each result, the relative error that rounding explains."""


class Broken(Exception):
    """The kernels did not build or run. The cause may be gone in another process."""


class Wrong(Exception):
    """The kernels gave wrong results."""


def plain_bytes(call: Call) -> int:
    """Roughly the memory that plain PyTorch takes for a call."""
    sizes = [math.prod(s) * d.itemsize for s, d in zip(call.shapes, call.dtypes, strict=True)]
    links = zip(call.chain.links, sizes[call.chain.inputs :], strict=True)
    saved = sum(size * (1 + bool(link.norm) + bool(link.activation)) for link, size in links)
    return saved * call.differentiable + 8 * max(sizes)


def _fault(errors: dict[str, float], bounds: Bounds) -> str:
    name = max(errors, key=lambda name: errors[name] / bounds[name])
    if errors[name] <= bounds[name]:
        return ""
    return f"{name} is off by {errors[name]:.1e}, where rounding explains {bounds[name]:.1e}"


def _confirm(fault_on: Callable[[int], str]) -> None:
    """A rare draw can round badly, so a fault is forgiven if two more draws show none."""
    if (fault := fault_on(0)) and (fault_on(1) or fault_on(2)):
        raise Wrong(fault)


class Examination:
    def __init__(self, situation: Situation, kernels: Kernels) -> None:
        self.kernels, self.device = kernels, situation.call.device
        self.real, self.small = situation, few_images(situation)
        self.spreads = [CLEAR, WIDE] if situation.call.differentiable else [WIDE, CLEAR]

    @contextlib.contextmanager
    def _blaming_kernels(self) -> Iterator[None]:
        try:
            yield
            synchronize(self.device)
        except OUT_OF_MEMORY:
            raise
        except Exception as error:
            raise Broken(summary(error)) from error

    def _fused(self, step: Step) -> Results:
        with self._blaming_kernels():
            return step.results(self.kernels)

    def _untuned(self) -> contextlib.AbstractContextManager[None]:
        is_wasted = (
            torch.backends.cudnn.benchmark and self.small.call.shapes != self.real.call.shapes
        )
        return device.without_tuning() if is_wasted else contextlib.nullcontext()

    def _draw(self, situation: Situation, seed: int, spread: Spread) -> Step:
        sampler = Sampler(self.device, seed, spread)
        inputs = sampler.inputs(self.small)
        tensors = sampler.tensors(self.small, balanced_on=inputs)
        inputs = inputs if situation is self.small else sampler.inputs(situation)
        if situation.call.frozen:  # Its plans may hold on to the first tensors that they see.
            situation = situation.with_shapes(situation.call.shapes)
        return Step(situation, inputs + tensors, sampler.output_gradients(situation.call))

    def build(self) -> None:
        """Runs the kernels once. No record can say that they will build in this process."""
        sampler, small = Sampler(self.device, 0, WIDE), self.small
        operands = sampler.inputs(small) + sampler.tensors(small)
        self._fused(Step(small, operands, sampler.output_gradients(small.call)))

    def check(self) -> Bounds:
        """Compares with float64 on a few images. Returns the bounds for the first spread."""
        call, tf32 = self.small.call, allows_tf32()
        eps, bounds = epsilon([*call.dtypes, *call.tensor_dtypes], tf32), Bounds()

        def fault_on(spread: Spread, seed: int) -> str:
            step, flips = self._draw(self.small, seed, spread), meets_kinks(call.chain, spread)
            fused = self._fused(step)
            exact = Yardstick(step, step.in_float64().results(None))
            plain = exact.errors((step.in_tf32() if tf32 else step).results(None))
            if not all(map(math.isfinite, plain.values())):
                raise ArithmeticError("plain PyTorch overflows on the trial's operands")
            allowed = {
                name: shortage(call) * allowed_error(error, eps, flips and GRADIENT in name)
                for name, error in plain.items()
            }
            if flips and spread is WIDE:  # On a small map, one flip weighs more than usual.
                allowed |= {n: max(e, GROSS_ERROR) for n, e in allowed.items() if GRADIENT in n}
            if spread is self.spreads[0]:
                bounds.update(allowed)
            return _fault(exact.errors(fused), allowed)

        with self._untuned():
            for spread in self.spreads:
                _confirm(functools.partial(fault_on, spread))
        return bounds

    def race(self, bounds: Bounds, as_written: Forward | None) -> list[float]:
        """Returns our seconds and plain PyTorch's at the real size, where they must agree too."""
        slack = shortage(self.real.call)
        loose = {name: slack * max(2 * bound, GROSS_ERROR) for name, bound in bounds.items()}

        @functools.lru_cache(1)
        def draw(seed: int) -> Step:
            with self._untuned():
                return self._draw(self.real, seed, self.spreads[0])

        def fault_on(seed: int) -> str:
            step = draw(seed)
            fused, plain = self._fused(step), Yardstick(step, step.results(None))
            fault = _fault(plain.errors(fused), loose) if plain.is_finite else ""
            return fault and f"at the real size, {fault}"

        _confirm(fault_on)
        step = draw(0)
        ours = step.forward_on(self.kernels, step.fresh_norms())
        theirs = as_written or step.forward_on(None, step.fresh_norms())

        def take_ours() -> None:
            with self._blaming_kernels():
                step.take(ours)

        return race([take_ours, lambda: step.take(theirs)], self.device, RACE_SECONDS)
