"""This machine's processor, and how fast one of its cores multiplies and adds."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import cpuinfo

from sdc_kernels.cpu import isa
from sdc_kernels.cpu.instruction_sets import FEATURES

HERE = Path(__file__).parent
ROUNDS = 5_000_000


@functools.cache
def processor() -> str:
    info = cpuinfo.get_cpu_info()
    return f"{info['brand_raw']}, family {info.get('family')}"


@functools.cache
def _fma_rate(name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "probe.so")
        flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-shared", "-fPIC"]
        flags += [f"-I{HERE.parents[1] / 'csrc'}", *(f"-m{feature}" for feature in FEATURES[name])]
        command = [os.environ.get("CXX", "c++"), *flags, HERE / "fma_probe.cpp", "-o", library]
        subprocess.run(list(map(str, command)), check=True)
        probe = ctypes.CDLL(str(library)).multiply_add
    probe.restype = ctypes.c_double
    run = functools.partial(probe, ctypes.c_long(ROUNDS), ctypes.c_float(0.5))
    return run() / min(timeit.repeat(run, number=1, repeat=50))


def fma_rate() -> float:
    """Multiply-adds a second, with the instruction set that the kernels would take."""
    return _fma_rate(isa.current())
