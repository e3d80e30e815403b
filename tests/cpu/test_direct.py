"""Bare 3x3 depthwise convs, which the C++ executor runs on channels-last tensors where they lie."""

import random

import chains
import pytest
import torch
from comparison import assert_close
from harness import LAYOUTS, assert_chain_matches, random_operands

from sdc_kernels.chain import reference
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Activation, Chain, Gather, Link
from sdc_kernels.cpu import direct, executor
from sdc_kernels.runtime.autograd import run_chain


def goes_direct(chain, operands):
    return executor.plan_for(describe_call(chain, operands)).graph.direct_rows > 0


def bare(channels, stride, biases, outputs):
    links = [
        Link(chains.depthwise(channels, stride=1 if i else stride, bias=bias), (i,))
        for i, bias in enumerate(biases)
    ]
    return Chain(1, tuple(links), outputs)


def test_random_sizes_patches_and_threads(cpu_backend, threads, monkeypatch):
    rng = random.Random(0)
    for _ in range(120):
        monkeypatch.setattr(direct, "PATCH_BYTES", rng.choice([0, 1 << 14, 1 << 20]))
        monkeypatch.setattr(direct, "FEWEST_ROWS", rng.choice([1, 3, 4]))
        threads(rng.choice([1, 2, 3, 8]))
        channels = rng.choice([8, 15, 16, 17, 35])
        size = rng.randint(1, 5), channels, rng.randint(1, 13), rng.randint(2, 11)
        outputs = rng.choice([(1,), (2,), (1, 2), (2, 1)])
        biases = [rng.random() < 0.4 for _ in range(max(outputs))]
        chain = bare(channels, rng.randint(1, 2), biases, outputs)
        operands = random_operands(chain, [size], torch.channels_last)
        assert goes_direct(chain, operands)
        assert_chain_matches(
            cpu_backend,
            chain,
            [size],
            operands=operands,
            grad_layout=rng.choice(LAYOUTS),
            frozen=[i for i in range(len(operands)) if rng.random() < 0.25],
            unused_outputs=rng.choice([(), (), (0,), (1,)]),
        )


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.RELU, Activation.RELU6])
def test_inference_takes_norms_and_clamps_too(cpu_backend, activation):
    chain = chains.successive(21, 2, chains.FIXED, activation)
    operands = random_operands(chain, [(3, 21, 9, 6)], torch.channels_last)
    operands[0] *= 5
    assert goes_direct(chain, operands)
    assert_chain_matches(cpu_backend, chain, [(3, 21, 9, 6)], operands=operands, frozen=range(11))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_a_slice_of_channels(cpu_backend, dtype):
    chain = chains.successive(19, 2)
    x, *weights = (t.to(dtype) for t in random_operands(chain, [(3, 19, 9, 6)]))
    x = torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, 19:]
    ours = [t.requires_grad_() for t in (x, *weights)]
    exact = [t.detach().double().requires_grad_() for t in ours]
    assert goes_direct(chain, ours)
    results = []
    for leaves, outputs in (ours, run_chain(chain, ours)), (exact, reference.run(chain, exact)[0]):
        results.append([*outputs, *torch.autograd.grad(sum(y.sum() for y in outputs), leaves)])
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == dtype
        assert_close(found, wanted, tolerance=torch.finfo(dtype).eps)


def test_sums_over_many_patches(cpu_backend, monkeypatch):
    monkeypatch.setattr(direct, "PATCH_BYTES", 0)
    chain = bare(8, 1, [True, True], (1, 2))
    assert_chain_matches(cpu_backend, chain, [(300, 8, 4, 3)], torch.channels_last)


def two_convs(second, outputs=(2,), source=1, **after):
    return Chain(1, (Link(chains.depthwise(16), (0,)), Link(second, (source,), **after)), outputs)


@pytest.mark.parametrize(
    "chain",
    [
        two_convs(chains.depthwise(16, stride=2)),
        two_convs(chains.depthwise(16, kernel=5)),
        two_convs(chains.depthwise(16, multiplier=2)),
        two_convs(chains.depthwise(16), outputs=(1,)),
        two_convs(chains.depthwise(16), outputs=(1, 2), source=0),
        two_convs(chains.depthwise(16), norm=chains.BATCH),
        two_convs(chains.depthwise(16), activation=chains.SILU),
        two_convs(Gather(), outputs=(1, 2), source=0),
    ],
)
def test_other_chains_take_planes(cpu_backend, chain):
    operands = random_operands(chain, [(3, 16, 6, 6)], torch.channels_last)
    assert not goes_direct(chain, operands)
