"""How the C++ executor divides a call among threads."""

import itertools

import chains
import pytest
import sdc_models
import torch
from harness import assert_chain_matches, random_operands

from sdc_kernels.cpu import executor, isa, schedule
from sdc_kernels.runtime.autograd import run_chain


@pytest.mark.parametrize("count", [8, 16, 64])
@pytest.mark.parametrize("batch", [2, 40])
def test_many_threads_give_right_results(cpu_backend, count, batch, threads):
    threads(count)
    chain = chains.sdc(12, 2, activation=chains.SILU, expansion=6)
    assert_chain_matches(cpu_backend, chain, [(batch, 12, 16, 16)])


def even_parts(total, count):
    return [total * (i + 1) // count - total * i // count for i in range(count)]


def thread_loads(plan):
    """Each node, with how many units times channels each thread of a team gets."""
    grids = plan.native.thread_grids()
    for stage in plan.graph.stages:
        for index in range(stage.begin, stage.end):
            node, (units, position_shares, channel_shares) = plan.graph.nodes[index], grids[index]
            across = node.source_channels if node.is_depthwise else node.channels
            slices = [(b - a) * across // stage.cuts[-1] for a, b in itertools.pairwise(stage.cuts)]
            if stage.projects and index == stage.end - 1:
                slices = [across] * len(slices)
            shares = zip(*(even_parts(size, channel_shares) for size in slices), strict=True)
            yield (
                node,
                [
                    sum(share) * part
                    for share in shares
                    for part in even_parts(units, position_shares)
                ],
            )


@pytest.mark.parametrize("count", [8, 16, 64])
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("sdcnet_s", 128),
        ("sdcnet_l", 128),
        ("sdcnet_is", 32),
        ("sdcnet_btd", 8),
        ("dpdnet", 128),
        ("psdnet50", 128),
    ],
)
def test_the_networks_split_evenly(name, batch, count, monkeypatch):
    monkeypatch.setattr(schedule, "MACS_PER_MEETING", 1)
    calls = []

    def note(call):
        calls.append(call)
        raise StopIteration

    monkeypatch.setattr(executor, "cannot_serve", note)
    with pytest.raises(StopIteration):
        sdc_models.create_model(name)(torch.empty(batch, *sdc_models.get_config(name).input_shape))
    plan = executor.PlannedCall(calls[0], isa.current(), count)
    graph = plan.graph
    assert graph.teams * graph.team_size == count
    total = longest = 0
    for node, loads in thread_loads(plan):
        cycles = (node.macs + 8) * node.channels * node.grid.tile_height * node.grid.tile_width
        total, longest = total + cycles, longest + cycles * max(loads) * len(loads) / sum(loads)
    evenness = total / longest * batch / (graph.teams * graph.pass_images)
    print(f"{name}, {count} threads: {graph.teams} teams, {evenness:.0%} even")
    assert evenness > 0.85


def gradients(chain, operands):
    leaves = [tensor.clone().requires_grad_() for tensor in operands]
    (y,) = run_chain(chain, leaves)
    return y, *torch.autograd.grad(y, leaves, y.detach().cos())


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_thread_count_gives_the_same_bits_every_time(cpu_backend, count, threads):
    threads(count)
    operands = random_operands(chains.sdc(12, 2), [(37, 12, 9, 9)])
    first, *others = (gradients(chains.sdc(12, 2), operands) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
