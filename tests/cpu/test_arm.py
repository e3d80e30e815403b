"""Cross-compiles the generic kernels for aarch64, and replays real calls on them under qemu.

SDC_KERNELS_ARM_PREFIX names a folder with an aarch64 Python and NumPy, such as a conda environment.
"""

import dataclasses
import os
import pickle
import subprocess
import types
from pathlib import Path

import chains
import pytest
import torch
from comparison import assert_close
from harness import random_operands

from sdc_kernels.chain import reference
from sdc_kernels.chain.call import describe_call
from sdc_kernels.cpu import executor

REPLAY = """
import mmap, pickle, numpy, _generic

def capsules(arrays):
    return [array.__dlpack__() for array in arrays]

results = []
for graph, x, tensors, grad, statistics in pickle.load(open("calls", "rb")):
    plan = _generic.Plan(graph)
    y, *grads = [numpy.empty_like(array) for array in (grad, x, *tensors)]
    sizes = plan.saved_bytes() + 1, max(plan.workspace_bytes(back, False) for back in (0, 1))
    buffers = [numpy.empty(statistics, "float32")]
    buffers += [numpy.frombuffer(mmap.mmap(-1, size), "uint8") for size in sizes]
    held = _generic.Capsules(capsules(tensors))
    plan.forward(capsules([x]), held, capsules([y]), *capsules(buffers))
    wanted = capsules(grads[:1]), capsules(grads[1:])
    plan.backward(capsules([x]), held, capsules([grad]), *capsules(buffers), *wanted, False)
    results.append([y, *grads])
pickle.dump(results, open("results", "wb"))
"""


def without_our_classes(value):
    """The replay cannot import them, since they need PyTorch."""
    if type(value) in (list, tuple):
        return list(map(without_our_classes, value))
    if isinstance(value, tuple) or dataclasses.is_dataclass(value):
        fields = value._asdict() if isinstance(value, tuple) else vars(value)
        return types.SimpleNamespace(**{k: without_our_classes(v) for k, v in fields.items()})
    return int(value) if isinstance(value, int) else value


@pytest.mark.slow
@pytest.mark.skipif("SDC_KERNELS_ARM_PREFIX" not in os.environ, reason="needs an aarch64 Python")
def test_the_generic_kernels_on_aarch64(tmp_path):
    pybind11 = pytest.importorskip("pybind11")
    prefix = Path(os.environ["SDC_KERNELS_ARM_PREFIX"])
    csrc = Path(__file__).parents[2] / "csrc"
    sources = sorted(set(csrc.rglob("*.cpp")) - {csrc / "bindings" / "host.cpp"})
    folders = csrc, pybind11.get_include(), *prefix.glob("include/python3*")
    includes = [f"-I{folder}" for folder in folders]
    flags = ["-std=c++20", "-O2", "-fPIC", "-shared", "-fopenmp", "-DSDC_MODULE=_generic"]
    command = ["aarch64-linux-gnu-g++", *flags, *includes, *sources, "-o", "_generic.so"]
    subprocess.run(command, cwd=tmp_path, check=True)

    calls, expected = [], []
    for block in chains.BLOCKS:
        for batch, activation in (1, chains.SILU), (35, chains.RELU):
            chain = block(6, 2, activation=activation)
            operands = random_operands(chain, [(batch, 6, 8, 10)], torch.channels_last)
            arrays = [t.numpy() for t in operands]
            plan = executor.PlannedCall(
                describe_call(chain, [t.requires_grad_() for t in operands]), "generic", 2
            )
            exact = [t.detach().double().requires_grad_() for t in operands]
            (y,), _ = reference.run(chain, exact)
            grad = torch.randn(y.shape).contiguous(memory_format=torch.channels_last)
            expected.append([y, *torch.autograd.grad(y, exact, grad.double())])
            graph = without_our_classes(plan.graph)
            calls.append((graph, arrays[0], arrays[1:], grad.numpy(), 2 * plan.statistics))
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", prefix / "bin" / "python"]
    subprocess.run([*emulator, "-c", REPLAY], cwd=tmp_path, check=True)

    results = pickle.loads((tmp_path / "results").read_bytes())
    for found, wanted in zip(results, expected, strict=True):
        for ours, exact in zip(found, wanted, strict=True):
            # As in the harness, a gradient that cancels is measured against its terms.
            assert_close(torch.from_numpy(ours), exact, floor=wanted[0].numel() ** 0.5)
