"""The tables that undo Gathers."""

import pytest
from chains import BATCH, SILU, depthwise
from harness import assert_chain_matches
from triton_plans import on_triton

from sdc_kernels.chain.ops import Chain, Conv, Gather, Link, Mean, Pool, Product, Sum

READERS = {
    "depthwise": Link(depthwise(6, stride=2, multiplier=2), (3,), BATCH),
    "grouped": Link(Conv(4, 3, 1, 1, 2), (3,), BATCH),
    "pool": Link(Pool("max", 2, 2), (3,), BATCH),
    "mean": Link(Mean(), (3,), BATCH),
    "sum": Link(Sum(), (3, 3), BATCH),
    "output": Link(Gather((5, 0, 3)), (3,)),
}


@on_triton
@pytest.mark.parametrize("reader", READERS)
def test_any_op_reads_a_gather_that_repeats_and_drops_channels(backend, reader):
    links = (
        Link(Conv(3), (0,), BATCH, SILU),
        Link(Gather((2, 1)), (1,)),
        Link(Gather((8, 1, 5, 7, 3, 0)), (0, 1, 2)),
        READERS[reader],
    )
    assert_chain_matches(backend, Chain(1, links, (4, 2)), [(4, 4, 4, 5)])


@on_triton
def test_gate_reads_gathers(backend):
    links = (
        Link(Mean(), (0,), None, SILU),
        Link(Gather((3, 0, 2)), (1, 1)),
        Link(Gather((1, 2, 0)), (0,)),
        Link(Product(), (3, 2), BATCH),
    )
    assert_chain_matches(backend, Chain(1, links, (4,)), [(4, 3, 4, 5)])
