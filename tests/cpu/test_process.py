"""The CPU kernels as a guest in someone else's process, and on other processors."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import chains
import pytest
import torch
from comparison import assert_close
from harness import random_operands

import sdc_kernels as sk
from sdc_kernels.runtime.autograd import run_chain

HERE = Path(__file__).parent
PRELUDE = """
import sys, torch, sdc_kernels as sk
from harness import Backend, assert_chain_matches
import chains

def check(size=(33, 12, 8, 8)):
    with sk.use_backend("cpu"):
        chain = chains.sdc(12, 2, activation=chains.SILU)
        assert_chain_matches(Backend("cpu", "cpu"), chain, [size])
"""


def run_python(code, launcher=(), before="", **environment):
    program = before + PRELUDE + textwrap.dedent(code)
    environment = {
        **os.environ,
        "PYTHONPATH": f"{HERE}{os.pathsep}{HERE.parent / 'support'}",
        **environment,
    }
    command = [*launcher, sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_fresh_process():
    """One process for several checks, since importing torch takes seconds."""
    printed = run_python(
        """
        optional = {"triton", "timm", "torchvision", "torch._dynamo", "sdc_models"}
        assert not any(sys.modules.get(name) for name in optional)
        torch.set_num_threads(2)
        check()
        with open("/proc/self/maps") as maps:
            print(len({line.split()[-1] for line in maps if "libgomp" in line}), "OpenMP")

        class Checks(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                check()
                return index
        options = {"num_workers": 2, "timeout": 600, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Checks(), **options)
        print(len(list(loader)), "from forked workers")

        import resource
        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
        x = torch.ones(1, 1, 1, 1).expand(64, 1, 1024, 1024)
        try:
            sk.functional.depthwise_conv2d(x, torch.ones(4096, 1, 3, 3))
        except MemoryError:
            check()
            print("out of memory")

        def doubled(x):
            with sk.use_backend("cpu"):
                return sk.functional.depthwise_conv2d(x, torch.full((8, 1, 1, 1), 2.0))

        alive = doubled(torch.ones(4, 8, 64, 64))
        def at_exit():
            doubled(torch.zeros(4, 8, 64, 64))
            print(alive.mean().item(), "at exit")

        # It stays inside the bindings, since PyTorch's own ops would abort the process.
        import threading, raw_calls
        plan = raw_calls.planned(chains.sdc, (3, 6, 6, 4))
        tensors = raw_calls.arguments_for(plan.graph, plan.native)
        arguments = raw_calls.as_capsules(plan.module, tensors)
        def run_through_shutdown(forward=plan.native.forward, arguments=arguments[:6]):
            while True:
                forward(*arguments)
        threading.Thread(target=run_through_shutdown, daemon=True).start()
        """,
        # Handlers run in reverse, so this one follows any that the imports add.
        before="import atexit; atexit.register(lambda: at_exit())\n"
        "import sys; sys.modules['triton'] = None\n",
    )
    expected = ["1 OpenMP", "2 from forked workers", "out of memory", "2.0 at exit"]
    assert printed.splitlines() == expected


def test_fewer_threads_than_asked_for_give_the_same_bits():
    code = """
        from harness import random_operands
        from sdc_kernels.runtime.autograd import run_chain
        torch.get_num_threads = lambda: 4
        for norm in chains.BATCH, chains.FIXED:
            torch.manual_seed(0)
            chain = chains.sdc(12, 2, norm)
            operands = random_operands(chain, [(70, 12, 16, 16)])
            leaves = [t.requires_grad_() for t in operands[:4]]
            (y,) = run_chain(chain, operands)
            results = y, *torch.autograd.grad(y, leaves, y)
            print([hash(tuple(t.flatten().tolist())) for t in results])
    """
    assert run_python(code, OMP_THREAD_LIMIT="2") == run_python(code)


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_left_alone(cpu_backend, flush):
    chain = chains.sdc(6, activation=chains.SILU)
    tiny = torch.tensor([1e-39])
    torch.set_flush_denormal(flush)
    try:
        run_chain(chain, random_operands(chain, [(2, 6, 4, 4)]))
        assert (tiny * 2).view(torch.int32).item() == (
            0 if flush else 2 * tiny.view(torch.int32).item()
        )
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "expected"), [("Haswell", "avx2"), ("Nehalem", "generic")])
def test_an_older_processor(processor, expected):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64")
    code = "check((5, 12, 6, 6)); print(sk.cpu.isa.current())"
    assert (
        run_python(code, ["qemu-x86_64", "-cpu", processor], OPENBLAS_CORETYPE=processor)
        == expected
    )


@pytest.mark.slow
def test_a_tensor_past_two_billion_elements():
    """Takes 9 GB."""
    x = torch.empty(2049, 16, 256, 256, dtype=torch.bfloat16)
    x[:] = torch.randn(1, 16, 256, 256)
    x[-1] = torch.randn(16, 256, 256)
    weight = torch.randn(16, 1, 3, 3, dtype=torch.bfloat16)
    with sk.use_backend("cpu"):
        last, alone = (sk.functional.depthwise_conv2d(t, weight)[-1].clone() for t in (x, x[-1:]))
    sk.release_workspace()
    assert x.numel() > 2**31
    assert_close(last, alone, tolerance=1e-4)
