"""Expansions that exist a window at a time, with statistics derived from their inputs'."""

import chains
import pytest
import torch
from harness import assert_chain_matches, random_operands

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Activation, Chain, Conv, Link
from sdc_kernels.cpu import executor, windows


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    for name in "PLANE_BYTES_PER_INPUT", "WINDOW_BYTES", "FEWEST_POSITIONS":
        monkeypatch.setattr(windows, name, 0)


def block(kernel=3, stride=1, activation=chains.SILU, groups=1):
    links = (
        Link(Conv(18, groups=groups, bias=True), (0,), chains.BATCH, activation),
        Link(chains.depthwise(18, kernel, stride), (1,), chains.BATCH, chains.SILU),
        Link(Conv(5), (2,)),
    )
    return Chain(1, links, (3,))


def assert_windowed_chain_matches(backend, chain, operands, **options):
    graph = executor.plan_for(describe_call(chain, operands)).graph
    assert any(node.backward_windows > 1 for node in graph.nodes)
    assert_chain_matches(backend, chain, [operands[0].shape], operands=operands, **options)


@pytest.mark.parametrize("activation", [Activation.NONE, chains.SILU])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize(("size", "count"), [((32, 6, 19, 7), 2), ((11, 6, 22, 14), 1)])
def test_windows(cpu_backend, size, count, kernel, stride, activation, threads):
    threads(count)
    chain = block(kernel, stride, activation, groups=4 - count)
    assert_windowed_chain_matches(cpu_backend, chain, random_operands(chain, [size]))


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1, 2, 3, 4)])
def test_frozen_operands(cpu_backend, frozen, threads):
    threads(1)
    operands = random_operands(block(), [(32, 6, 12, 9)])
    assert_windowed_chain_matches(cpu_backend, block(), operands, frozen=frozen)


def variances(chain, operands):
    call = describe_call(chain, operands)
    assert any(node.forward_windows for node in executor.plan_for(call).graph.nodes)
    exact = torch.nn.functional.conv2d(operands[0].double(), operands[1].double())
    return executor.forward(call, operands)[1][1, :18].double(), exact.var((0, 2, 3))


def test_a_large_mean_does_not_cancel_the_variance(cpu_backend, threads):
    threads(2)
    operands = random_operands(block(), [(32, 6, 12, 9)])
    operands[0] += 1000
    torch.testing.assert_close(*variances(block(), operands), rtol=1e-5, atol=0)


def test_a_row_that_cancels_its_input_is_measured(cpu_backend, threads):
    threads(2)
    operands = random_operands(block(), [(32, 6, 12, 9)])
    x, weight = operands[:2]
    x[:, 1] = x[:, 0] + 1e-3 * x[:, 1]
    weight[17] = torch.tensor([1.0, -1, 0, 0, 0, 0]).view(6, 1, 1)
    torch.testing.assert_close(*variances(block(), operands), rtol=1e-5, atol=0)
