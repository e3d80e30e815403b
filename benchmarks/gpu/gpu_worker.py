"""One process of the GPU command. For each job it checks, compiles, waits its turn and times."""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from gpu_schedule import DONE, READY
from gpu_workloads import DTYPES, Workload, loss
from torch import Tensor, nn

import sdc_kernels as sk
from sdc_kernels.runtime import backends

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHECKED_BATCH = 8
SECONDS_A_RUN = 0.03
RUNS = 5


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _round_to_tf32(model: nn.Module) -> None:
    """cuDNN may pass up TF32 where it is allowed, and its error would then say nothing of ours."""

    def rounded(x: Tensor) -> Tensor:
        return x + (x.half().float() - x).detach()  # Float16 has the same digits.

    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.groups < conv.in_channels:
            conv.weight.data = rounded(conv.weight.data)
            conv.register_forward_pre_hook(lambda _, given: rounded(given[0]))


class Contestant:
    """A workload on one side: ours, ours channels-last, eager, compiled, plain or float64.

    Plain is eager for the check. Its other layout keeps it out of the plans that cuDNN caches.
    """

    def __init__(self, work: Workload, side: str) -> None:
        self.work, self.side = work, side
        ours = side.startswith("ours")
        layout = torch.contiguous_format if side in ("ours", "plain") else torch.channels_last
        dtype = torch.float64 if side == "float64" else None
        model: Any = work.model(fused=ours)
        model.to(DEVICE, dtype, memory_format=layout)
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        self.parameters = list(model.parameters())
        inputs = [x.to(dtype=dtype, memory_format=layout) for x in work.inputs(DEVICE)]
        self.inputs = [x.requires_grad_(work.kind == "op") for x in inputs]
        self.grads: list[Tensor] = []
        if work.kind == "freeze":
            model.eval()
            if ours:
                model = sk.freeze(model, *self.inputs)
        if side == "compiled":
            backend = "inductor" if DEVICE == "cuda" else "aot_eager"
            model = torch.compile(model, dynamic=False, backend=backend)
        self.model = model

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
    if (side, work.dtype) == ("plain", "fp32") and torch.backends.cudnn.allow_tf32:
        _round_to_tf32(contestant.model)
    found = {"outputs": list(contestant.step())}
    tensors = (*contestant.parameters, *contestant.inputs)
    found["gradients"] = [t.grad for t in tensors if t.grad is not None]
    return {k: torch.cat([t.double().flatten() for t in v]) for k, v in found.items() if v}


def check(work: Workload, side: str) -> dict[str, Any]:
    """Our error against float64 in the precision that is timed, beside eager's.

    A ReLU that rounds across zero shows in both.
    """
    work = work.with_batch(min(work.size[0], CHECKED_BATCH))
    exact, eager, ours = (_one_step(work, name) for name in ("float64", "plain", side))
    errors = {
        what: [float((each[what] - wanted).norm() / wanted.norm()) for each in (ours, eager)]
        for what, wanted in exact.items()
    }
    slack = {"outputs": 1e-5, "gradients": 2e-2 if work.kind == "train" else 1e-5}
    correct = all(mine <= 4 * theirs + slack[what] for what, (mine, theirs) in errors.items())
    return {"errors (ours, eager)": errors, "correct": correct}


def _seconds_each(function: Callable[[], Any], calls: int = 1) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def _milliseconds(function: Callable[[], Any]) -> float:
    """Wall time, since the host's share counts: the median of several runs of calls."""
    first = _seconds_each(function)
    if DEVICE == "cpu":
        return 1e3 * first
    calls = max(round(SECONDS_A_RUN / first), 2)
    return 1e3 * statistics.median(_seconds_each(function, calls) for _ in range(RUNS))


def measure(contestant: Contestant) -> Iterator[dict[str, Any]]:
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


def first_default_step(contestant: Contestant) -> dict[str, Any]:
    """What users get. The kernels are compiled by now, so the step's time is mostly its trial's."""
    contestant.clear()
    with warnings.catch_warnings():
        # Its check is far sharper than ours on a deep network in bfloat16.
        warnings.filterwarnings("error", "running in plain PyTorch")
        seconds = _seconds_each(contestant.step)
    found: dict[str, Any] = {"trial s": seconds - _seconds_each(contestant.step)}
    with torch.autocast(DEVICE, DTYPES["bf16"], enabled=contestant.work.dtype != "fp32"):
        chains = [p for p in sk.explain(contestant.model, *contestant.inputs).parts if p.convs]
    return found | {"left to plain": sorted({part.reason for part in chains if not part.fused})}


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _do(work: Workload, side: str, parent: Connection) -> None:
    ours = side.startswith("ours")
    torch.backends.cudnn.benchmark = side == "compiled"
    # Forced, or a trial might have plain PyTorch checked and timed in our name.
    with sk.use_backend("triton") if ours else contextlib.nullcontext():
        if ours:
            parent.send(check(work, side))
        contestant = Contestant(work, side)
        if side != "eager":  # It compiles nothing, and cuDNN should tune on a quiet GPU.
            contestant.step()
        _free_memory()
        parent.send(READY)
        parent.recv()
        torch.backends.cudnn.benchmark = not ours
        for findings in measure(contestant):
            parent.send(findings)
    if side == "ours" and work.kind == "train":
        parent.send(first_default_step(contestant))


def serve(parent: Connection) -> None:
    """Ends at its first error, after which its CUDA context may be unusable."""
    os.setpgid(0, 0)  # Its compilers are then paused with it.
    backends.BY_DEVICE[DEVICE] = "triton"  # For a rehearsal.
    while True:
        work, side = parent.recv()
        try:
            _do(work, side, parent)
            if side == "compiled":
                torch.compiler.reset()
            _free_memory()
        except Exception:
            parent.send({"error": traceback.format_exc()})
            return
        parent.send(DONE)
