"""Dense 3x3 convs that take Winograd's kernels."""

import chains
import pytest
from harness import assert_chain_matches, random_operands

from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Chain, Conv, Gather, Link
from sdc_kernels.cpu import executor, schedule


def two_convs(groups):
    links = (
        Link(Conv(18 * groups), (0,), chains.BATCH, chains.SILU),
        Link(Gather(chains.shuffle(18 * groups, 3)), (1,)),
        Link(Conv(21 * groups, 3, 1, 1, groups), (2,), chains.BATCH, chains.SILU),
        Link(Conv(17, 3, 1, 1, bias=True), (3,)),
    )
    return Chain(1, links, (4,))


@pytest.mark.parametrize("frozen", [(), (0, 1, 2, 3), (4, 7)])
@pytest.mark.parametrize(
    ("size", "groups", "count"),
    [((32, 3, 6, 10), 1, 2), ((1, 3, 32, 32), 2, 3), ((15, 3, 2, 4), 1, 1)],
)
def test_winograd(cpu_backend, size, groups, count, frozen, threads, monkeypatch):
    threads(count)
    monkeypatch.setattr(schedule, "WINOGRAD_POSITIONS", 0)
    chain = two_convs(groups)
    graph = executor.plan_for(describe_call(chain, random_operands(chain, [size]))).graph
    assert sum(node.winograd for node in graph.nodes) == 2
    assert_chain_matches(cpu_backend, chain, [size], frozen=frozen)
