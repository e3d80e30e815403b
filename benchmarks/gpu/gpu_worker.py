"""One process of the GPU command: it prepares its workloads, waits its turn and times them."""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from gpu_workloads import DTYPES, Workload, loss
from torch import Tensor

import sdc_kernels as sk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGEST_SHARED_BATCH = 128
"""Larger steps need too much memory to be warmed up while other processes are."""
SECONDS_A_RUN = 0.03
RUNS = 5


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


class Contestant:
    """A workload on one side: ours, ours channels-last, eager, compiled or float64."""

    def __init__(self, work: Workload, side: str) -> None:
        self.work, self.side = work, side
        ours = side.startswith("ours")
        self.layout = torch.contiguous_format if side == "ours" else torch.channels_last
        self.dtype = torch.float64 if side == "float64" else None
        model: Any = work.model(fused=ours)
        model.to(DEVICE, self.dtype, memory_format=self.layout)
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        self.parameters = list(model.parameters())
        if work.kind == "freeze":
            model.eval()
            if ours:
                model = sk.freeze(model, *work.inputs(DEVICE))
        if side == "compiled":
            backend = "inductor" if DEVICE == "cuda" else "aot_eager"
            model = torch.compile(model, dynamic=False, backend=backend)
        self.model = model
        self.inputs: list[Tensor] = []
        self.grads: list[Tensor] = []

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Holds large tensors only while they are used, as many processes share the GPU."""
        inputs = [
            x.to(dtype=self.dtype, memory_format=self.layout) for x in self.work.inputs(DEVICE)
        ]
        self.inputs = [x.requires_grad_(self.work.kind == "op") for x in inputs]
        del inputs
        try:
            yield
        finally:
            self.clear()
            self.inputs, self.grads = [], []
            gc.collect()
            torch.cuda.empty_cache()

    def clear(self) -> None:
        for tensor in (*self.parameters, *self.inputs):
            tensor.grad = None

    def step(self) -> tuple[Tensor, ...]:
        work = self.work
        self.clear()
        casts = work.dtype != "fp32" and self.side != "float64"
        with (
            torch.set_grad_enabled(work.kind != "freeze"),
            torch.autocast(DEVICE, DTYPES["bf16"], enabled=casts, cache_enabled=False),
        ):
            outputs = _as_tuple(self.model(*self.inputs))
            if work.kind == "train":
                outputs = loss(outputs[0]), outputs[0]
        if work.kind == "train":
            outputs[0].backward()
            self.optimizer.step()
        elif work.kind == "op":
            self.grads = self.grads or [y.detach().sin() for y in outputs]
            torch.autograd.backward(outputs, self.grads)
        return tuple(y.detach() for y in outputs)


def _one_step(work: Workload, side: str) -> dict[str, Tensor]:
    contestant = Contestant(work, side)
    with contestant.loaded():
        found = {"outputs": list(contestant.step())}
        tensors = (*contestant.parameters, *contestant.inputs)
        found["gradients"] = [t.grad for t in tensors if t.grad is not None]
        return {k: torch.cat([t.double().flatten() for t in v]) for k, v in found.items() if v}


def check(work: Workload, side: str) -> dict[str, Any]:
    """Our error against float64, beside eager's: a ReLU that rounds across zero shows in both."""
    work = work.with_batch(min(work.size[0], 8))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact, eager, ours = (_one_step(work, name) for name in ("float64", "eager", side))
    errors = {
        what: [float((each[what] - wanted).norm() / wanted.norm()) for each in (ours, eager)]
        for what, wanted in exact.items()
    }
    slack = {"outputs": 1e-5, "gradients": 2e-2 if work.kind == "train" else 1e-5}
    correct = all(mine <= 4 * theirs + slack[what] for what, (mine, theirs) in errors.items())
    return {"errors (ours, eager)": errors, "correct": correct}


def _milliseconds(function: Callable[[], Any]) -> float:
    """Wall time, since the host's share counts: the median of several runs of calls."""
    synchronize = torch.get_device_module(DEVICE).synchronize

    def seconds_each(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize()
        return (time.perf_counter() - start) / calls

    first = seconds_each(1)
    if DEVICE == "cpu":
        return 1e3 * first
    calls = max(round(SECONDS_A_RUN / first), 2)
    return 1e3 * statistics.median(seconds_each(calls) for _ in range(RUNS))


def measure(contestant: Contestant) -> Iterator[dict[str, Any]]:
    with contestant.loaded():
        contestant.step()
        yield {"ms": _milliseconds(contestant.step)}
        if DEVICE == "cpu":
            return
        contestant.clear()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contestant.step()
        yield {"peak MB": (torch.cuda.max_memory_allocated() - before) / 1e6}
        graph = torch.cuda.CUDAGraph()
        contestant.clear()
        with torch.cuda.graph(graph):
            contestant.step()
        yield {"graph ms": _milliseconds(graph.replay)}
        del graph


def serve(side: str, workloads: Sequence[Workload], parent: Connection) -> None:
    """Sends (workload, side, findings) as they come, and None at the end of each of two phases."""

    @contextlib.contextmanager
    def reporting(work: Workload) -> Iterator[None]:
        try:
            yield
        except Exception:
            parent.send((str(work), side, {"error": traceback.format_exc()}))

    if side == "compiled":
        os.nice(10)
        torch._dynamo.config.recompile_limit = 64
    torch.backends.cudnn.benchmark = True
    contestants = []
    with sk.use_backend("triton") if DEVICE == "cpu" else contextlib.nullcontext():
        for work in workloads:
            with reporting(work):
                if side.startswith("ours"):
                    parent.send((str(work), side, check(work, side)))
                contestant = Contestant(work, side)
                if side == "compiled" or work.size[0] <= LARGEST_SHARED_BATCH:
                    with contestant.loaded():
                        contestant.step()
                contestants.append(contestant)
        parent.send(None)
        parent.recv()
        for contestant in contestants:
            with reporting(contestant.work):
                for findings in measure(contestant):
                    parent.send((str(contestant.work), side, findings))
    parent.send(None)
