"""When a call needs a trial, what is remembered of one, and what follows from it."""

from __future__ import annotations

import functools
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ...chain.call import Call, is_channels_last
from ..backends import CheckedKernels, Choice
from ..measuring import summary
from . import device, records
from .examination import Bounds, Broken, Examination, Wrong, plain_bytes
from .samples import FEW_IMAGES, Situation, kinds_of_maps, resizing_to
from .steps import Forward

MARGIN = 1.05
"""Plain PyTorch takes more memory, so it must be this much faster to be kept."""


class Source(Protocol):
    @property
    def plain(self) -> Callable[..., Sequence[Tensor]]:
        """Makes the calls that the user wrote."""


class Verdict(NamedTuple):
    """Why a call runs in plain PyTorch. Empty if it does not."""

    trouble: str = ""
    """What users are warned of, once for each kind."""
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


class Passed(NamedTuple):
    """A chain's checks so far. Each size counts by itself, which bounds how many there can be."""

    sizes: frozenset[str]
    bounds: Bounds

    def merged(self, other: Passed) -> Passed:
        wider = {name: max(own, other.bounds.get(name, 0)) for name, own in self.bounds.items()}
        return Passed(self.sizes | other.sizes, other.bounds | wider)


_WRONG = "the kernels gave wrong results in their trial"
_BROKEN = "the kernels failed to build or run"
_UNTRIED = "the kernels could not be checked"
_CAPTURING = Verdict("the kernels cannot be tried during CUDA graph capture", "run one step first")

_lock = threading.Lock()
_checked: dict[str, Passed | Verdict] = {}
_raced: dict[str, Verdict] = {}
_verdicts: dict[Hashable, Verdict] = {}
"""None changes once it is given, since a checkpoint's recomputation must take the same way."""
_warned: set[str] = set()


def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


class _Trial:
    def __init__(self, choice: Choice, situation: Situation, as_written: Forward | None) -> None:
        self.kernels = cast(CheckedKernels, choice.executor)
        self.situation, self.as_written = situation, as_written
        call, chain = situation.call, situation.call.chain
        where = device.model_of(call.device), choice.reason, self.kernels.setting
        # A model may resize to its input's size, which counts as that of any other map does.
        unsized = resizing_to(chain, [s._replace(height=1, width=1) for s in call.shapes])
        what = unsized, [s.channels for s in call.shapes], call.needs_grad, call.frozen
        self.check_key = records.key_of(where, what, situation[1:])
        images = f"{min(call.shapes[0].batch, FEW_IMAGES)} images"
        self.sizes = kinds_of_maps(chain, call.shapes) | {images}
        self.races = not _is_deterministic()
        # Sizes within a factor of two share a race.
        size = call.shapes[0].batch.bit_length(), math.prod(call.shapes[0]).bit_length()
        peer = as_written is not None, torch.backends.cudnn.benchmark
        self.race_key = records.key_of(self.check_key, size, self.races, peer)

    def hold(self) -> Verdict:
        exam = Examination(self.situation, self.kernels)
        try:
            checked = _checked[self.check_key] = self._check(exam)
            if isinstance(checked, Verdict):
                return checked
            if self.race_key not in _raced:
                _raced[self.race_key] = self._race(exam, checked.bounds)
            return _raced[self.race_key]
        except Wrong as error:
            verdict = Verdict(_WRONG, str(error))
            records.write(self.check_key, list(verdict))
        except Exception as error:
            detail = str(error) if isinstance(error, Broken) else summary(error)
            if device.is_lost(exam.device):
                records.write(self.check_key, [_BROKEN, detail])
                raise RuntimeError(
                    "a GPU fault in the trial of sdc_kernels' kernels has left CUDA unusable in "
                    "this process. Start again: that chain will then run in plain PyTorch"
                ) from error
            if not isinstance(error, Broken):
                return Verdict(_UNTRIED, detail)  # As for lack of memory. Another size may do.
            verdict = Verdict(_BROKEN, detail)
        _checked[self.check_key] = verdict
        return verdict

    def _recorded(self) -> Passed | Verdict:
        record = records.read(self.check_key) or {"sizes": [], "bounds": {}}
        if isinstance(record, list):
            return Verdict(*record)
        return Passed(frozenset(record["sizes"]), record["bounds"])

    def _check(self, exam: Examination) -> Passed | Verdict:
        known = _checked.get(self.check_key, Passed(frozenset(), {}))
        if isinstance(known, Verdict) or self.sizes <= known.sizes:
            return known
        if isinstance(recorded := self._recorded(), Verdict):
            return recorded
        if self.sizes <= recorded.sizes:
            exam.build()
            return known.merged(recorded)
        passed = known.merged(Passed(self.sizes, exam.check()))
        # A fault that another process has seen meanwhile outweighs our pass.
        if isinstance(recorded := self._recorded(), Verdict):
            return recorded
        passed = passed.merged(recorded)
        records.write(self.check_key, {"sizes": sorted(passed.sizes), "bounds": passed.bounds})
        return passed

    def _race(self, exam: Examination, bounds: Bounds) -> Verdict:
        if not self.races:
            return Verdict()
        if (seconds := records.read(self.race_key)) is None:
            if 2 * plain_bytes(self.situation.call) > device.free_bytes(exam.device):
                return Verdict()
            try:
                seconds = exam.race(bounds, self.as_written)
            except (RuntimeError, MemoryError):  # cuDNN has its own errors for a lack of memory.
                if device.is_lost(exam.device):
                    raise
                return Verdict()
            # The first to finish decides, so that the ranks of a job agree.
            seconds = records.read(self.race_key) or seconds
            records.write(self.race_key, seconds)
        if (gain := seconds[0] / seconds[1]) > MARGIN:
            return Verdict(detail=f"plain PyTorch was {gain:.1f}x as fast in a trial")
        return Verdict()


def _on_copies(source: Source, rest: Sequence[Any]) -> Forward:
    """The original calls update running statistics, which are among the rest of their arguments."""

    @functools.cache
    def copies() -> list[Any]:
        return [x.detach().clone() if isinstance(x, Tensor) else x for x in rest]

    return lambda operands: source.plain(*operands, *copies())


def _verdict(trial: _Trial) -> Verdict:
    key, place = (trial.race_key, trial.sizes), trial.situation.call.device
    if key not in _verdicts:
        if device.is_capturing(place):
            return _CAPTURING
        with _lock:  # Two races at once would spoil each other.
            if key not in _verdicts:
                _verdicts[key] = device.run_apart(place, trial.hold)
    return _verdicts[key]


def after_trial(
    choice: Choice,
    call: Call,
    operands: Sequence[Tensor],
    source: Source | None = None,
    rest: Sequence[Any] = (),
) -> Choice:
    """The choice if its kernels are right and no slower here, and otherwise plain PyTorch.

    Only the operands' dtypes and layouts are read.
    """
    layouts = [bool(is_channels_last(x)) for x in operands[1 : call.chain.inputs]]
    key: Any = "trial", choice.executor, _is_deterministic(), *layouts
    if known := call.plans.get(key):
        return known
    as_written = _on_copies(source, rest) if source and not call.frozen else None
    verdict = _verdict(_Trial(choice, Situation.of(call, operands), as_written))
    final = Choice(None, str(verdict)) if any(verdict) else choice._replace(needs_trial=False)
    if verdict is not _CAPTURING:
        call.plans[key] = final
    if verdict.trouble and verdict.trouble not in _warned:
        _warned.add(verdict.trouble)
        where = "sdc_kernels.explain(model, example) says where"
        warnings.warn(f"running in plain PyTorch ({where}), since {verdict}", stacklevel=1)
    return final
