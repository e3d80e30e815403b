"""The calls that the C++ executor leaves to PyTorch."""

import chains
import pytest
import torch
from comparison import assert_close
from harness import random_operands

import sdc_kernels as sk
from sdc_kernels.chain import reference
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import (
    Chain,
    Conv,
    Link,
    Sum,
)
from sdc_kernels.cpu import executor, payoff
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.backends import choose


def test_a_channel_read_twice_is_left_to_pytorch():
    chain = Chain(1, (Link(Sum(), (0, 0)), Link(chains.depthwise(3), (1,))), (2,))
    operands = random_operands(chain, [(2, 3, 4, 4)])
    assert "twice" in executor.cannot_serve(describe_call(chain, operands))
    assert_close(run_chain(chain, operands)[0], reference.run(chain, operands)[0][0])


@pytest.mark.parametrize(
    ("chain", "layout", "training", "declined"),
    [
        (chains.single(chains.depthwise(64, 5)), torch.channels_last, False, True),
        (chains.single(chains.depthwise(64, 5)), torch.channels_last, True, False),
        (chains.single(chains.depthwise(64, 5)), torch.contiguous_format, False, False),
        (chains.single(chains.depthwise(64, 5), chains.FIXED), torch.channels_last, False, False),
        (
            chains.single(chains.depthwise(64, 5), chains.FIXED, chains.SILU),
            torch.channels_last,
            False,
            False,
        ),
        (chains.single(chains.depthwise(64, 5, multiplier=2)), torch.channels_last, False, False),
        (chains.successive(64), torch.channels_last, False, False),
    ],
)
def test_what_pytorch_runs_as_fast_is_left_to_it(chain, layout, training, declined):
    operands = random_operands(chain, [(8, 64, 28, 28)], layout)
    operands[0].requires_grad_(training)
    call = describe_call(chain, operands)
    assert (choose(call).executor is None) == declined
    with sk.use_backend("cpu"):
        assert choose(call).executor.executor is executor


@pytest.mark.parametrize(
    ("size", "gain", "declined"),
    [
        ((8, 256, 14, 14), 2, True),
        ((8, 256, 14, 14), 1, False),
        ((1, 256, 7, 7), 2, False),
        ((64, 32, 28, 28), 2, False),
    ],
)
def test_large_bfloat16_products_are_left_to_pytorch(size, gain, declined, monkeypatch):
    monkeypatch.setattr(payoff, "_bfloat16_gain", lambda: gain)
    chain = chains.single(Conv(size[1]))
    call = describe_call(chain, [t.bfloat16() for t in random_operands(chain, [size])])
    assert (choose(call).executor is None) == declined
