"""The transposes between PyTorch's tensors and planes."""

import chains
import pytest
import torch
from harness import LAYOUTS, assert_chain_matches, random_operands

from sdc_kernels.runtime.autograd import run_chain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_tensors_written_past_the_caches(cpu_backend, layout):
    assert_chain_matches(cpu_backend, chains.successive(32), [(17, 32, 64, 64)], layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_is_rounded_as_pytorch_rounds_it(cpu_backend, layout):
    chain = chains.single(chains.depthwise(19, kernel=1))
    x, weight = (t.bfloat16() for t in random_operands(chain, [(3, 19, 5, 7)], layout))
    x[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    (y,) = run_chain(chain, [x, weight])
    expected = (x.float() * weight.float().view(1, -1, 1, 1)).bfloat16()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
