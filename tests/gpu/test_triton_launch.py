"""How arguments reach a compiled kernel."""

import chains
import pytest
import torch
import triton.language as tl
from harness import random_operands
from triton_plans import every_kernel, every_option, every_window

from sdc_kernels.chain.call import describe_call
from sdc_kernels.gpu import executor
from sdc_kernels.gpu.launch import view
from sdc_kernels.gpu.plan.launches import Buffer
from sdc_kernels.gpu.records import leaves


def test_compiled_kernels_get_the_addresses_that_the_interpreter_gets():
    chain = chains.sdc(3, 2)
    operands = random_operands(chain, [(2, 3, 4, 4)])
    programs, tensors = executor.prepare(describe_call(chain, operands), operands)
    tensors += [torch.empty(fresh.shape, dtype=fresh.dtype) for fresh in programs.forward.fresh]
    for launch in programs.forward.launches:
        bound = launch.binder()([tensor.data_ptr() for tensor in tensors])
        for (path, leaf), found in zip(leaves(launch.arguments), leaves(bound), strict=True):
            if isinstance(leaf, Buffer):
                leaf = view(leaf, tensors)
            elif isinstance(leaf, tl.constexpr):
                leaf = None
            assert found == (path, leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf)


def tuples_in(node):
    if isinstance(node, tuple):
        yield node
        for child in node:
            yield from tuples_in(child)


@pytest.mark.parametrize("suite", [every_kernel, every_option, every_window])
def test_no_constant_shares_a_tuple_with_anything_else(suite):
    """Triton 3.6 can read such a constant as None, and its interpreter does not show that."""
    for launch in suite(torch.float32):
        records = [record for argument in launch.arguments for record in tuples_in(argument)]
        for record in records:
            constant = {isinstance(field, tl.constexpr) for field in record}
            assert len(constant) == 1, f"{launch.kernel.__name__} takes {record}"
