"""What a fused module does in place of its forward: which graph it runs, and when it makes one."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..copying import Rebuilt
from ..runtime.autograd import needs_standard_ops
from ..runtime.operands import ORDINARY
from ..torch_private import GLOBAL_HOOKS, HOOKS, is_fx_tracing, is_in_backward, tree_flatten
from .capture.common import MISSED, Captured, Obstacle, signature_of
from .capture.dynamo import CAPTURES_KEPT, Captures
from .capture.reader import Reading, is_known_throughout, is_unpatched, read
from .ownership import STATE, holds_work, is_wrapped
from .running import FusedGraph, Replays

READINGS_KEPT = 8
FREE_CREDIT, CALLS_PER_CREDIT = 12, 100
"""Past what is free, a module earns credit by using graphs, and ever more slowly by lacking one."""
READING, CAPTURE, REPEAT = 0.25, 1, 4
"""Prices. A repeat captures the same call again before any reuse, as when a hook fills a list."""
LAZY = "a lazy layer has no weights yet; call the model once"
_lock = threading.RLock()


def warn_of_nothing_fused(model: nn.Module) -> None:
    advice = "sdc_kernels.explain(model, example) says why"
    warnings.warn(f"nothing in this {type(model).__name__} runs fused; {advice}", stacklevel=3)


class FusedForward(Rebuilt):
    """Runs a graph of the module's forward where there is one, and otherwise the forward itself."""

    def __init__(self, module: nn.Module, frozen: bool) -> None:
        self.module, self.frozen = module, frozen
        self.readings: list[Reading] = []
        self.captures: Captures | None = None
        self.replays: Replays | None = None
        self.graphs: weakref.WeakKeyDictionary[FusedGraph, None] = weakref.WeakKeyDictionary()
        self.refusals: dict[Hashable, tuple[str, str]] = {}
        self.obstacle: tuple[str, str] | None = None
        """Why the latest call ran as written, and the line to blame."""
        self.is_unproven = False
        """The next call warns if nothing runs fused."""
        self._hits = self._misses = 0
        self._spent = 0.0
        self._unused: set[Hashable] = set()
        self._hooks: list[dict[int, Any]] = []
        self._groups: tuple[Any, list[Any]] = None, []

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module, self.frozen)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if needs_standard_ops() or any(GLOBAL_HOOKS):
            self.obstacle = "a mode, a tracer or a hook for all modules must see each op", ""
            return type(self.module).forward(self.module, *args, **kwargs)
        replays = self.replays
        result = replays.run(self._run, args, kwargs) if replays else self._run(args, kwargs)
        if result is MISSED:
            try:
                result = self._run_as_written(args, kwargs)
            except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):
                self.refusals.clear()  # A capture may have failed only because this call is wrong.
                raise
        if self.is_unproven and self.obstacle != (LAZY, ""):
            self.is_unproven = False
            graphs = (graph for forward in forwards_in(self.module) for graph in forward.graphs)
            if not any(segment.fused for graph in graphs for segment in graph.match.segments):
                warn_of_nothing_fused(self.module)
        return result

    def _run_as_written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In a Sequential, the known layers between the others still make chains."""
        module: Any = self.module
        is_sequence = (forward := type(module).forward) is nn.Sequential.forward and len(args) == 1
        if kwargs or not (is_sequence and self.obstacle and is_unpatched(forward)):
            return forward(module, *args, **kwargs)
        if self._groups[0] != (children := [(child, is_wrapped(child)) for child in module]):
            runs = itertools.groupby(children, lambda c: not c[1] and is_known_throughout(c[0]))
            groups = [(known, nn.Sequential(*(child for child, _ in run))) for known, run in runs]
            for known, group in groups:
                if known and len(group) < len(children) and holds_work(group, self.frozen):
                    vars(group)["forward"] = fused = FusedForward(group, self.frozen)
                    fused.graphs = self.graphs
            self._groups = children, [group for _, group in groups]
        return functools.reduce(lambda x, group: group.forward(x), self._groups[1], args[0])

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spent, self.obstacle = self._spent, None
        if is_fx_tracing():
            return MISSED
        result = self._run_known_graph(args, kwargs)
        counts = not is_in_backward()  # A checkpoint must retake the way that its forward took.
        if result is not MISSED:
            self._hits += counts
            self._unused.clear()
            return result
        self._misses += counts
        self.obstacle = self.refusals.get(self._situation(args, kwargs))
        if self.obstacle:
            return MISSED
        try:
            with _lock:
                is_overtaken = self._spent != spent  # By a thread that may have made this graph.
                result = MISSED if is_overtaken else self._make_graph(args, kwargs)
        except Obstacle as obstacle:
            self.obstacle = obstacle.reason, obstacle.location
            if self._spent != spent:
                self._hooks = [vars(m)[name] for m in self.module.modules() for name in HOOKS]
                self.refusals[self._situation(args, kwargs)] = self.obstacle
            return MISSED
        run = self._run if is_overtaken else self._run_known_graph
        return run(args, kwargs) if result is MISSED else result

    def _run_known_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if readings := self.readings:
            tensors: list[Any] = []
            signature = signature_of(args, kwargs, tensors)
            for reading in readings:
                if reading.signature == signature and reading.guard.holds():
                    if reading is not readings[0]:
                        self.readings = [reading, *(r for r in readings if r is not reading)]
                    return reading.run(*tensors, *reading.guard.tensors())
        if (captures := self.captures) and captures.guard.holds():
            return captures.run(self.module, args, kwargs)
        self.captures = None
        return MISSED

    def _situation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """Roughly what decides whether a capture fails. None is tried twice in one situation.

        A cause may pass unseen, so the situation also changes with each credit that misses earn.
        """
        modes = self.module.training, torch.is_grad_enabled(), sum(map(len, self._hooks))
        return self._patience(), *modes, *map(type, (*args, *kwargs.values())), *kwargs

    def _patience(self) -> int:
        # Nothing changes a frozen model, and a retry would stall a served one for seconds.
        return 0 if self.frozen else (self._misses // CALLS_PER_CREDIT).bit_length()

    def _pay(self, price: float) -> None:
        if self._spent + price > FREE_CREDIT + self._hits // CALLS_PER_CREDIT + self._patience():
            raise Obstacle("what its forward reads keeps changing; keep such values in tensors")
        self._spent += price

    def _make_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, signature = self.module, signature_of(args, kwargs, [])
        if signature and is_known_throughout(module):
            self._pay(READING)
            try:
                reading = read(module, args, kwargs, signature, self._finish)
            except (AttributeError, TypeError, ValueError, RuntimeError) as error:
                raise Obstacle(f"reading its forward raised {error!r}") from None
            self.readings = [reading, *self.readings][:READINGS_KEPT]
            return MISSED
        if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            raise Obstacle(LAZY)
        tensors = (x for x in tree_flatten((args, kwargs))[0] if type(x) in ORDINARY)
        call = self._situation(args, kwargs), *((x.shape, x.dtype) for x in tensors)
        self._pay(REPEAT if call in self._unused else CAPTURE)
        self._unused.add(call)
        if not self.captures or self.captures.count == CAPTURES_KEPT:
            self.captures = Captures(module)
        return self.captures.add(module, args, kwargs, self._finish)

    def _finish(self, captured: Captured) -> FusedGraph:
        self.graphs[graph := FusedGraph(captured, self.module, self.frozen)] = None
        return graph


def forward_of(module: nn.Module) -> FusedForward | None:
    return vars(module).get(STATE)


def forwards_in(model: nn.Module) -> list[FusedForward]:
    return list(filter(None, map(forward_of, model.modules())))
