"""Every kernel compiles for real GPUs, from the signatures of planned launches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sdc_kernels
from sdc_kernels.gpu.launch import KERNELS

SHARED_MEMORY = 48 * 1024  # What every supported GPU gives a block without being asked.


def compiled(suite, target, *dtypes):
    """The kernels of each dtype, from one process."""
    script = Path(__file__).parents[1] / "support/triton_plans.py"
    root = Path(sdc_kernels.__file__).parents[1]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(root)}
    command = [sys.executable, script, suite, target, *dtypes]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    by_dtype = json.loads(done.stdout)
    kernels = [kernel for dtype in dtypes for kernel in by_dtype[dtype]]
    assert [k for k in kernels if k["spilled"] or k["atomics"] or k["shared"] > SHARED_MEMORY] == []
    for kernel in kernels:
        if {"tf32", "fp16", "bf16"} & set(kernel["constants"]):
            assert kernel["tensor_cores"], kernel
    return by_dtype


@pytest.mark.parametrize(
    ("target", "dtypes"),
    [
        ("sm_90", "fp32 fp16 bf16"),
        ("sm_80", "bf16"),
        ("gfx942", "bf16"),
        pytest.param("sm_80", "fp32 fp16", marks=pytest.mark.slow),
        pytest.param("gfx942", "fp32 fp16", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_without_spills(target, dtypes):
    for kernels in compiled("every_kernel", target, *dtypes.split()).values():
        assert {kernel["kernel"] for kernel in kernels} == set(KERNELS)


def test_every_window_and_activation_compiles_without_spills():
    assert compiled("every_option", "sm_90", "bf16")["bf16"]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtypes"), [("sm_90", "fp32 bf16"), ("gfx942", "bf16")])
def test_long_windows_and_resampling_compile_without_spills(target, dtypes):
    assert all(compiled("every_window", target, *dtypes.split()).values())
