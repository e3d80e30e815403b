"""The activations that are approximated, element by element."""

import pytest
import torch
from triton_plans import on_triton

from sdc_kernels.chain import reference
from sdc_kernels.chain.ops import Activation, Chain, Link, Sum
from sdc_kernels.runtime.autograd import run_chain


@on_triton
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("name", ["ELU", "GELU", "GELU_TANH"])
def test_float32_digits_are_kept_from_tiny_values_to_large(backend, name):
    chain = Chain(1, (Link(Sum(), (0,), None, Activation[name], 0.5),), (1,))
    sizes = torch.logspace(-8, 4, 256)
    x = torch.stack([sizes, -sizes]).view(1, 2, 1, -1)
    ours, exact = x.to(backend.device).requires_grad_(), x.detach().double().requires_grad_()
    (y,), (expected,) = run_chain(chain, [ours]), reference.run(chain, [exact])[0]
    torch.autograd.backward([y.sum(), expected.sum()])
    assert ((y.cpu() - expected).abs() <= 2e-6 * x.abs()).all()
    assert ((ours.grad.cpu() - exact.grad).abs() <= 2e-6).all()
