"""The plain PyTorch executor."""

import pytest
import torch
from chains import single
from harness import random_operands
from torch.utils.flop_counter import FlopCounterMode

from sdc_kernels.chain import reference
from sdc_kernels.chain.ops import Conv


@pytest.mark.parametrize("size", [(3, 5, 1, 1), (3, 5, 2, 4)])
def test_a_linear_link_equals_a_conv_but_runs_as_a_matrix_product(size):
    conv, linear = (single(Conv(4, bias=True, linear=linear)) for linear in (False, True))
    operands = random_operands(conv, [size])
    with FlopCounterMode(display=False) as counter:
        (y,), _ = reference.run(linear, operands)
    torch.testing.assert_close(y, reference.run(conv, operands)[0][0])
    ran = set(counter.get_flop_counts()["Global"])
    assert ran and ran <= {torch.ops.aten.addmm, torch.ops.aten.mm, torch.ops.aten.bmm}
