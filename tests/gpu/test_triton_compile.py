"""Every kernel compiles for real GPUs, from the signatures of planned launches."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sdc_kernels

pytest.importorskip("triton")

SHARED_MEMORY = 48 * 1024  # What every supported GPU gives a block without being asked.


def compiled(suite, target, dtype):
    script = Path(__file__).parents[1] / "support/triton_plans.py"
    root = Path(sdc_kernels.__file__).parents[1]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(root)}
    command = [sys.executable, script, suite, target, dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert [k for k in kernels if k["spilled"] or k["atomics"] or k["shared"] > SHARED_MEMORY] == []
    for kernel in kernels:
        if {"tf32", "fp16", "bf16"} & set(kernel["constants"]):
            assert kernel["tensor_cores"], kernel
    return kernels


def launchable_kernels():
    """The kernels that the planners launch, found in their source."""
    folder = Path(sdc_kernels.__file__).with_name("gpu")
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    return set(re.findall(r"self\.launch\(\s*(\w+)", source))


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_without_spills(target, dtype):
    kernels = compiled("every_kernel", target, dtype)
    assert {kernel["kernel"] for kernel in kernels} == launchable_kernels()


def test_every_window_and_activation_compiles_without_spills():
    assert compiled("every_option", "sm_90", "bf16")
