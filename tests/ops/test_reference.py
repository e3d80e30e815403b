"""The plain PyTorch executor."""

import pytest
import torch
from chains import single
from harness import random_operands
from torch.utils.flop_counter import FlopCounterMode

import sdc_kernels as sk
from sdc_kernels.chain import reference
from sdc_kernels.chain.ops import Affine, Chain, Conv, Link
from sdc_kernels.runtime.autograd import run_chain


@pytest.mark.parametrize("size", [(3, 5, 1, 1), (3, 5, 2, 4)])
def test_a_linear_link_equals_a_conv_but_runs_as_a_matrix_product(size):
    conv, linear = (single(Conv(4, bias=True, linear=linear)) for linear in (False, True))
    operands = random_operands(conv, [size])
    with FlopCounterMode(display=False) as counter:
        (y,), _ = reference.run(linear, operands)
    torch.testing.assert_close(y, reference.run(conv, operands)[0][0])
    ran = set(counter.get_flop_counts()["Global"])
    assert ran and ran <= {torch.ops.aten.addmm, torch.ops.aten.mm, torch.ops.aten.bmm}


def test_second_derivatives_of_a_scaled_conv_under_autocast():
    chain = Chain(1, (Link(Conv(2), (0,), Affine(scale=True)),), (1,))
    x, weight, scale = torch.randn(2, 3, 4, 4).bfloat16(), torch.randn(2, 3, 1, 1), torch.rand(2)
    found = []
    for backend in "cpu", "reference":
        with sk.use_backend(backend), torch.autocast("cpu"):
            (y,) = run_chain(chain, [x, weight.requires_grad_(), scale])
        found += torch.autograd.grad(y.sum(), weight, create_graph=True)
    torch.testing.assert_close(*found)
