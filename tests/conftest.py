"""Fixtures that run one test on every executor that this machine has."""

import importlib.util
import os

# Both are read on import. Spinning threads would starve each other on shared cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Makes executors fill outputs and workspace with NaN first, so that a missed write shows.
os.environ.setdefault("SDC_KERNELS_POISON", "1")

import pytest
import torch
from harness import Backend
from hypothesis import HealthCheck, settings

import sdc_kernels as sk
from sdc_kernels.cpu import isa

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _forced(name, monkeypatch):
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            pytest.skip("Triton is not installed")
        backend = Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    else:
        if name not in isa.supported():
            pytest.skip(f"this CPU has no {name}")
        monkeypatch.setenv("SDC_KERNELS_ISA", name)
        backend = Backend("cpu", "cpu")
    with sk.use_backend(backend.name):
        yield backend


@pytest.fixture(params=[*isa.NAMES, "triton"])
def backend(request, monkeypatch):
    """Forces each instruction set, then Triton."""
    yield from _forced(request.param, monkeypatch)


@pytest.fixture(params=isa.NAMES)
def cpu_backend(request, monkeypatch):
    """Forces each instruction set."""
    yield from _forced(request.param, monkeypatch)


@pytest.fixture
def never_loses(monkeypatch):
    """Takes the CPU kernels wherever they can serve, even for sizes too small to gain."""
    monkeypatch.setattr("sdc_kernels.cpu.executor.would_lose", lambda call: None)


@pytest.fixture
def threads(monkeypatch):
    """Sets the thread count, and lets even the smallest chain use it."""
    monkeypatch.setattr("sdc_kernels.cpu.schedule.MACS_PER_THREAD", 1)
    monkeypatch.setattr("sdc_kernels.cpu.schedule.MACS_PER_MEETING", 1)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)
