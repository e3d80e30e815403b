"""The precision of the gemm kernels."""

import pytest
import torch
import triton
import triton.language as tl
from chains import BATCH, SILU, single
from comparison import assert_close
from harness import assert_chain_matches, random_operands
from triton_plans import launches, on_triton

from sdc_kernels.chain.ops import Chain, Conv, Link
from sdc_kernels.gpu.kernels.products import round_to_tf32
from sdc_kernels.runtime.autograd import run_chain

# Shared between cases, so that a plan made under one setting meets the others.
TF32_CHAINS = {linear: single(Conv(7, linear=linear)) for linear in (False, True)}


def as_tf32(x):
    """The nearest number of 11 significant bits, in float64."""
    mantissa, exponent = torch.frexp(x.detach().cpu().double())
    return torch.ldexp(mantissa.sign() * (mantissa.abs() * 2**11 + 0.5).floor(), exponent - 11)


@pytest.fixture(params=[False, True], ids=["ieee_matmul", "tf32_matmul"])
def matmul_switch(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, request.param
    yield request.param
    matmul.allow_tf32 = before


@on_triton
@pytest.mark.parametrize("conv_switch", [False, True], ids=["ieee_conv", "tf32_conv"])
@pytest.mark.parametrize("linear", [False, True], ids=["conv", "linear"])
def test_all_three_gemms_round_to_tf32_where_their_switch_is_on(
    backend, monkeypatch, linear, conv_switch, matmul_switch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", conv_switch)
    chain = TF32_CHAINS[linear]
    operands = random_operands(chain, [(9, 12, 1, 1)])
    x, weight = (t.to(backend.device).requires_grad_() for t in operands)
    (y,) = run_chain(chain, [x, weight])
    grad = torch.randn_like(y)
    y.backward(grad)

    rounds = (matmul_switch if linear else conv_switch) and not torch.version.hip
    factor = as_tf32 if rounds else lambda t: t.detach().cpu().double()
    x_factor, weight_factor, grad_factor = (factor(t).flatten(1) for t in (x, weight, grad))
    # Truncated or unrounded factors would be off by over 1e-4.
    assert_close(y.flatten(1), x_factor @ weight_factor.T, "output")
    assert_close(x.grad.flatten(1), grad_factor @ weight_factor, "input gradient")
    assert_close(weight.grad.flatten(1), grad_factor.T @ x_factor, "weight gradient")


@on_triton
def test_tf32_through_windows_norms_and_activations(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    links = Link(Conv(6, 3, 2, 1), (0,), BATCH, SILU), Link(Conv(4, groups=2), (1,), BATCH, SILU)
    # TF32 has float16's precision, and four gemms lie on the way forward and back.
    tolerance = 4 * torch.finfo(torch.float16).eps
    assert_chain_matches(backend, Chain(1, links, (2,)), [(4, 3, 6, 7)], tolerance=tolerance)


@triton.jit
def _round_all(numbers, COUNT: tl.constexpr):
    pointers = numbers + tl.arange(0, COUNT)
    tl.store(pointers, round_to_tf32(tl.load(pointers)))


@on_triton
def test_tf32_rounding_at_its_edges(backend):
    step, inf, nan = 2**-10, torch.inf, torch.nan
    numbers = torch.tensor([1 + step / 2, -1 - step / 2, 1 + step / 2.1, 2 - step / 4, inf, -inf])
    # The NaN that a GPU makes, whose every bit is set, and one with only its lowest bit.
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32).view(torch.float32)
    numbers = torch.cat([numbers, nans]).to(backend.device)
    _round_all[(1,)](numbers, 8)
    expected = torch.tensor([1 + step, -1 - step, 1, 2, inf, -inf, nan, nan])
    torch.testing.assert_close(numbers.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("allowed", "math"), [(False, "ieee"), (True, "tf32")])
def test_tf32_follows_the_switch_for_convolutions(monkeypatch, allowed, math):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    planned = launches(single(Conv(4)), (2, 3, 4, 4))
    constants = {value for launch in planned for _, value in launch.variant().constants}
    assert constants & {"ieee", "tf32"} == {"ieee" if torch.version.hip else math}
