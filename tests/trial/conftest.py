"""A back end on trial for CPU tensors, which is wrong, slow or broken as a test wishes."""

import sys
import types

import pytest
import torch

from sdc_kernels.chain import reference
from sdc_kernels.runtime import backends, measuring
from sdc_kernels.runtime.trial import verdicts


class Rigged:
    """Runs the definition. On its clock a step of plain PyTorch takes a millisecond."""

    def __init__(self):
        self.version, self.time, self.now = "Rigged 1.0", 0.5, 0.0
        self.batches = []
        """Of each forward call."""
        self.spoil = lambda call, name, tensor: tensor
        self.before = lambda call: None

    def perf_counter(self):
        self.now += 1e-3
        return self.now

    def setting(self):
        return measuring.allows_tf32()

    def describe(self):
        return self.version

    def cannot_serve(self, call):
        return None

    would_lose = cannot_serve

    def forward(self, call, operands, setting=None):
        self.batches.append(len(operands[0]))
        self.now += (self.time - 1) * 1e-3
        self.before(call)
        with torch.no_grad():
            outputs, statistics = reference.run(call.chain, operands)
        outputs = [self.spoil(call, "output", y) for y in outputs]
        saved = torch.empty(0, dtype=torch.uint8)
        return outputs, self.spoil(call, "statistics", statistics.float()), saved

    def backward(self, call, operands, statistics, saved, grad_outputs):
        grads = reference.backward(call, [t.detach() for t in operands], grad_outputs)
        return [
            g if g is None else self.spoil(call, f"gradient {i}", g) for i, g in enumerate(grads)
        ]


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Forgets all that is not on disk, as a new process would."""

    def restart():
        for name in "_checked", "_raced", "_verdicts", "_warned":
            monkeypatch.setattr(verdicts, name, type(getattr(verdicts, name))())

    monkeypatch.setenv("SDC_KERNELS_CACHE", str(tmp_path / "cache"))
    restart()
    return restart


@pytest.fixture
def rigged(monkeypatch, restart):
    executor = Rigged()
    monkeypatch.setitem(sys.modules, "rigged", executor)
    monkeypatch.setitem(backends._MODULES, "rigged", "rigged")
    monkeypatch.setitem(backends.BY_DEVICE, "cpu", "rigged")
    monkeypatch.setattr(backends, "ON_TRIAL", {"rigged"})
    monkeypatch.setattr(
        measuring, "time", types.SimpleNamespace(perf_counter=executor.perf_counter)
    )
    monkeypatch.setattr(measuring, "MOST_ROUNDS", 2)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    backends.load.cache_clear()
    yield executor
    backends.load.cache_clear()
