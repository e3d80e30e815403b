"""What the executor takes and declines. The tests that all executors share are in tests/ops."""

import importlib
import sys
import types
from unittest import mock

import chains
import pytest
import torch
from chains import BATCH, FIXED, SILU, depthwise, single
from comparison import assert_close
from harness import random_operands
from torch import nn
from triton_plans import launches, on_triton

import sdc_kernels as sk
from sdc_kernels.chain import reference
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Chain, Conv, Link, Resize, Sum
from sdc_kernels.gpu import executor
from sdc_kernels.gpu.plan.interpreter_tiling import InterpreterTiling
from sdc_kernels.gpu.plan.tiling import Tiling
from sdc_kernels.gpu.plan.values import memory_format
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.backends import choose
from sdc_kernels.runtime.folding import FrozenChain
from sdc_kernels.runtime.statistics import running_of


@on_triton
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_dtypes(backend, dtype, autocast):
    chain = chains.sdc(6, 2, activation=SILU)
    operands = [t.to(dtype) for t in random_operands(chain, [(4, 6, 6, 5)])]
    exact = [t.double().requires_grad_() for t in operands]
    ours = [t.float() if autocast and i else t for i, t in enumerate(operands)]
    ours = [t.to(backend.device).requires_grad_() for t in ours]
    norms = [nn.BatchNorm2d(c, momentum=1.0, device=backend.device) for c in (12, 12, 12, 6)]
    with torch.autocast(backend.device, dtype, enabled=autocast):
        (y,) = run_chain(chain, ours, list(map(running_of, norms)))
    (expected,), statistics = reference.run(chain, exact)
    grad = torch.randn(y.shape).to(dtype)
    y.backward(grad.to(backend.device))
    expected.backward(grad.double())

    # Four rounded tensors lie on the way forward and four on the way back.
    tolerance = 8 * torch.finfo(dtype).eps
    assert y.dtype == dtype
    assert_close(y, expected, "output", tolerance)
    assert_close(torch.cat([n.running_var for n in norms]), statistics[1], "variance", tolerance)
    for index, (found, wanted) in enumerate(zip(ours, exact, strict=True)):
        assert found.grad.dtype == found.dtype
        assert_close(found.grad, wanted.grad, f"gradient {index}", tolerance)


@on_triton
def test_inputs_and_parameters_need_no_alignment(backend):
    chain = chains.sdc(3)
    operands = [t.to(backend.device) for t in random_operands(chain, [(2, 3, 4, 4)])]
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t) for t in operands]
    _, prepared = executor.prepare(describe_call(chain, shifted), shifted)
    assert shifted[0].data_ptr() % 16 and not prepared[0].data_ptr() % 16
    assert torch.equal(run_chain(chain, shifted)[0], run_chain(chain, operands)[0])


@on_triton
@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_may_be_switched_between_the_passes(backend, monkeypatch, tf32):
    """With a GPU's tiles, this expansion is saved in full float32 and never stored in TF32."""
    monkeypatch.setattr(InterpreterTiling, "fits_in_cells", Tiling.fits_in_cells)
    ops = Conv(18, 1, 4), Conv(36), depthwise(36)
    chain = Chain(1, tuple(Link(op, (i,), BATCH, SILU) for i, op in enumerate(ops)), (3,))
    operands = random_operands(chain, [(2, 20, 16, 16)])
    exact = [t.double().requires_grad_() for t in operands]
    ours = [t.to(backend.device).requires_grad_() for t in operands]
    norms = [nn.BatchNorm2d(op.channels, device=backend.device) for op in ops]
    torch.backends.cudnn.allow_tf32 = tf32
    (y,) = run_chain(chain, ours, list(map(running_of, norms)))
    torch.backends.cudnn.allow_tf32 = not tf32
    grad = torch.randn(y.shape)
    y.backward(grad.to(backend.device))
    reference.run(chain, exact)[0][0].backward(grad.double())
    for index, (found, wanted) in enumerate(zip(ours, exact, strict=True)):
        assert_close(found.grad, wanted.grad, f"gradient {index}", 5e-3 if tf32 else 1e-4)


@on_triton
@pytest.mark.parametrize(
    "channels_last", [(True, True), (True, False), (False, True)], ids=["both", "first", "second"]
)
def test_saved_inputs_may_come_back_in_another_layout(backend, channels_last):
    """Offloading to pinned memory makes them contiguous."""
    links = [Link(depthwise(4), (source,), BATCH, SILU) for source in (0, 1)]
    chain = Chain(2, (*links, Link(Sum(), (2, 3))), (4,))
    operands = random_operands(chain, [(2, 4, 5, 3)] * 2)
    exact = [t.double().requires_grad_() for t in operands]
    for index in (0, 1):
        operands[index] = operands[index].to(memory_format=memory_format(channels_last[index]))
    ours = [t.to(backend.device).requires_grad_() for t in operands]
    norms = [nn.BatchNorm2d(4, device=backend.device) for _ in links]
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        (y,) = run_chain(chain, ours, list(map(running_of, norms)))
    grad = torch.randn(y.shape)
    y.backward(grad.to(backend.device))
    reference.run(chain, exact)[0][0].backward(grad.double())
    for index, (found, wanted) in enumerate(zip(ours, exact, strict=True)):
        assert_close(found.grad, wanted.grad, f"gradient {index}")


@on_triton
def test_frozen_chain_takes_at_most_one_launch_a_link(backend):
    chain = chains.sdc(3, norm=FIXED)
    x, *tensors = (t.to(backend.device) for t in random_operands(chain, [(2, 3, 5, 4)]))
    frozen = FrozenChain(chain, tensors)
    (expected,), _ = reference.run(chain, [t.double() for t in (x, *tensors)])
    assert_close(run_chain(frozen.chain, [x, *frozen.tensors])[0], expected)
    assert len(launches(frozen.chain, x.shape, trained=False)) == 5
    # This expansion is wide enough for the depthwise kernel to make it.
    assert len(launches(chains.sdc(24, norm=FIXED), (2, 24, 8, 8), trained=False)) == 4


@pytest.mark.parametrize(
    ("size", "dtype", "reason"),
    [
        ((2, 3, 4, 4), torch.float64, "float64"),
        ((1, 3, 2**15, 2**15), torch.float32, r"over 2\^30 elements"),
        ((1, 3, 1, 2**21), torch.float32, r"resized side has over 2\^21"),
    ],
)
def test_refusals_name_their_cause(size, dtype, reason):
    x = torch.empty(size, dtype=dtype, device="meta")
    with sk.use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        choose(describe_call(single(Resize(2.0)), [x]))


@pytest.mark.parametrize("version", ["2.3.1", "3.5.1+git1a2b3c4"])
def test_an_old_triton_is_declined_without_being_used(monkeypatch, version):
    """The stand-in has no language and no compiler, so the planners must need neither."""
    old = types.ModuleType("triton")
    old.__version__ = version
    prefixes = "triton", "sdc_kernels.gpu"
    kept = {name: module for name, module in sys.modules.items() if not name.startswith(prefixes)}
    monkeypatch.delattr(sk, "gpu")
    with mock.patch.dict(sys.modules, {**kept, "triton": old}, clear=True):
        declining = importlib.import_module(executor.__name__)
    call = describe_call(single(Sum()), [torch.empty(2, 3, 4, 4, device="meta")])
    assert declining.cannot_serve(call) == f"the kernels need Triton 3.6 or later, not {version}"
    assert declining.describe() == f"Triton {version}"
