"""Every executor against the definition, over ops, options and the edges of lanes and tiles."""

from dataclasses import replace

import chains
import pytest
import torch
from chains import BATCH, FIXED, RELU, SILU, depthwise, single
from harness import LAYOUTS, assert_chain_matches
from hypothesis import given, settings
from hypothesis import strategies as st

from sdc_kernels.chain.ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Link,
    Mean,
    Norm,
    Pool,
    Product,
    Resize,
    Standardise,
    Sum,
)


@pytest.mark.parametrize("norm", [BATCH, FIXED], ids=["train", "eval"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("block", chains.BLOCKS)
def test_blocks(backend, block, stride, norm):
    assert_chain_matches(backend, block(6, stride, norm), [(3, 6, 6, 4)], LAYOUTS[stride - 1])


OPS = [
    *(depthwise(4, k, s) for k in (1, 3, 5, 7) for s in (1, 2)),
    depthwise(4, multiplier=3, bias=True),
    Conv(4, 3, 2, "same", 4),
    Conv(4, 2, 1, "same", 4),
    Conv(4, 3, 1, 0, 4),
    Conv(4, 3, 3, 2, 4),
    Conv(6, bias=True),
    Conv(6, stride=2, groups=2),
    Conv(6, 3, 1, 1, 2),
    Conv(5, 3, 2, 1, bias=True),
    Conv(5, 1, 1, 1),
    *(Pool(kind, k, s, k // 3) for kind in ("avg", "max") for k, s in ((3, 2), (2, 2), (3, 1))),
    Sum(),
    Mean(),
    Resize(2),
    Resize(size=(9, 4)),
    Resize(2.5, None, "bilinear"),
    Resize(None, (4, 13), "bilinear", align_corners=True),
    Conv(4, 3, 1, 2, 4, dilation=2),
    Conv(8, (1, 11), (2, 1), (0, 0, 10, 0), 4),
    Conv(4, (6, 1), groups=4),
    Conv(6, (2, 3), (1, 2), "same", 2, dilation=(3, 2)),
    Pool("max", (2, 3), (2, 3), (1, 0), ceil_mode=True),
    Pool("avg", 3, 2, 1, ceil_mode=True, count_include_pad=False),
    Standardise(),
]


@pytest.mark.parametrize("op", OPS, ids=str)
def test_each_op_alone_and_with_a_norm(backend, op):
    assert_chain_matches(backend, single(op), [(2, 4, 7, 10)])
    assert_chain_matches(backend, single(op, BATCH, SILU), [(5, 4, 6, 5)], torch.channels_last)


@pytest.mark.parametrize("activation", Activation, ids=lambda a: a.name)
def test_activations(backend, activation):
    links = [replace(link, alpha=0.3) for link in chains.sdc(3, activation=activation).links]
    assert_chain_matches(backend, Chain(1, tuple(links), (len(links),)), [(4, 3, 4, 5)])


def test_a_product_of_maps_and_affines(backend):
    links = (
        Link(depthwise(4, bias=True), (0,), Affine(True, True, 0.5, -0.25), Activation.SIGMOID),
        Link(Product(), (1, 0), Affine(scale=True)),
        Link(Standardise(), (2,), Affine(True, True)),
    )
    assert_chain_matches(backend, Chain(1, links, (3,)), [(3, 4, 4, 5)])


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize(("scale", "shift"), [(False, False), (True, False)])
def test_norm_options(backend, batch, scale, shift):
    norm = Norm(batch, 1e-2, scale, shift)
    assert_chain_matches(backend, single(depthwise(3, bias=True), norm, RELU), [(4, 3, 4, 5)])


@pytest.mark.parametrize("batch", [1, 2, 3, 7, 8, 9, 15, 16, 17, 33])
def test_spare_lanes_are_not_counted(backend, batch):
    if backend.interpreted and batch not in (1, 17):
        pytest.skip("lanes are the C++ executor's concern")
    for stride in (1, 2):
        assert_chain_matches(backend, chains.sdc(6, stride, activation=SILU), [(batch, 6, 5, 7)])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 6, 7, 8, 13, 17, 27, 75])
def test_group_widths(backend, width):
    if backend.interpreted and width not in (1, 8, 27, 75):
        pytest.skip("register tiles are the C++ executor's concern")
    order = tuple(torch.randperm(2 * width + 2).tolist())
    chain = chains.reorder_conv([2 * width - 1, 3], 2 * width, 2, order)
    assert_chain_matches(
        backend, chain, [(2, 2 * width - 1, 3, 5), (2, 3, 3, 5)], LAYOUTS[width % 2]
    )


@pytest.mark.parametrize("unused", [(), (0,), (1,)])
def test_gradients_may_arrive_at_either_output(backend, unused):
    for chain in chains.successive(4, 2), chains.successive(4, 1, BATCH, RELU):
        assert_chain_matches(backend, chain, [(3, 4, 7, 6)], unused_outputs=unused)


@pytest.mark.parametrize("frozen", [range(1), range(7), range(1, 13), range(2, 13, 3), range(12)])
def test_frozen_operands(backend, frozen):
    assert_chain_matches(backend, chains.sdc(3, 2), [(3, 3, 6, 5)], frozen=frozen)


def test_random_blocks(backend):
    largest = 4 if backend.interpreted else 20

    @settings(max_examples=4 if backend.interpreted else 60)
    @given(
        block=st.sampled_from(chains.BLOCKS),
        stride=st.integers(1, 2),
        norm=st.sampled_from([BATCH, FIXED, None]),
        batch=st.integers(1, largest),
        channels=st.sampled_from([6, 12, 18]),
        height=st.integers(3, largest),
        width=st.integers(3, largest),
        layout=st.sampled_from(LAYOUTS),
        grad_layout=st.sampled_from(LAYOUTS),
    )
    def check(block, stride, norm, batch, channels, height, width, layout, grad_layout):
        torch.manual_seed(0)
        scale = stride if block in (chains.unet, chains.shuffle_unit) else 1
        size = (batch, channels, height * scale, width * scale)
        assert_chain_matches(
            backend, block(channels, stride, norm, SILU), [size], layout, grad_layout
        )

    check()
