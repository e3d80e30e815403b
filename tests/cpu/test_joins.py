"""A norm after a concatenation, as in MixNet."""

import chains
import pytest
from harness import assert_chain_matches, random_operands

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Chain, Conv, Gather, Link, Sum
from sdc_kernels.cpu import executor
from sdc_kernels.cpu.graph import OpKind


def mixed(norm, between=None, outputs=(6,)):
    links = (
        Link(Conv(5, bias=True), (0,)),
        Link(chains.depthwise(4, 5), (0,), between),
        Link(Gather(), (1, 2)),
        Link(Sum(), (3,), norm, chains.SILU),
        Link(Gather((8, 3, 4, 5, 0, 1)), (4,)),
        Link(Conv(6, groups=2), (5,), chains.BATCH),
    )
    return Chain(1, links, outputs)


@pytest.mark.parametrize("frozen", [(), (0, 1, 2, 3), (4,)])
@pytest.mark.parametrize(
    ("chain", "copies"),
    [
        (mixed(chains.BATCH), False),
        (mixed(chains.FIXED, outputs=(6, 4)), False),
        (mixed(chains.BATCH, outputs=(6, 1)), True),
        (mixed(chains.BATCH, between=chains.FIXED), True),
    ],
)
def test_the_joined_ops_take_the_norm_if_they_can(cpu_backend, chain, copies, frozen):
    sizes = [(5, 4, 7, 6)]
    graph = executor.plan_for(describe_call(chain, random_operands(chain, sizes))).graph
    assert any(node.op == OpKind.SUM for node in graph.nodes) == copies
    assert_chain_matches(cpu_backend, chain, sizes, frozen=frozen)
