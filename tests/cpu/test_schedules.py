"""The C++ executor under schedules picked at random, and under some that once went wrong."""

import random
from itertools import product

import chains
import pytest
import torch
from drawn_chains import random_branches, random_chain, random_stages
from harness import LAYOUTS, assert_chain_matches, random_operands

import sdc_kernels as sk
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import (
    Activation,
    Chain,
    Conv,
    Link,
    Mean,
    Product,
)
from sdc_kernels.cpu import costs, executor, schedule, slicing, windows
from sdc_kernels.cpu.graph import OpKind


def shuffle_schedules(rng, monkeypatch):
    monkeypatch.setattr(costs, "cheapest", lambda choices, cycles: rng.choice(choices))
    monkeypatch.setattr(slicing, "CHEAP_MACS", rng.choice([0, 50]))
    monkeypatch.setattr(slicing, "BULKY_MACS", slicing.CHEAP_MACS)
    monkeypatch.setattr(slicing, "UNCACHED_BYTES", rng.choice([0, 1 << 30]))
    monkeypatch.setattr(slicing, "MICROTILE_ROWS", rng.choice([1, 6]))
    monkeypatch.setattr(schedule, "WINOGRAD_CHANNELS", rng.choice([1, 1, 16]))
    monkeypatch.setattr(schedule, "WINOGRAD_POSITIONS", 0)
    monkeypatch.setattr(windows, "PLANE_BYTES_PER_INPUT", rng.choice([0, 0, 1 << 30]))
    monkeypatch.setattr(windows, "FEWEST_POSITIONS", 1)
    monkeypatch.setattr(windows, "ROWS_PER_HALO_ROW", rng.choice([1, 4]))
    monkeypatch.setattr(windows, "WINDOW_BYTES", rng.choice([1, 1 << 14, 1 << 20]))


def is_well_conditioned(backend, chain, sizes, **options):
    """Whether eager fp32 itself passes, with room to spare. A random chain need not."""
    try:
        with sk.use_backend("reference"):
            assert_chain_matches(backend, chain, sizes, tolerance=2e-6, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("draw", "seed"), [*product([random_chain, random_stages], range(4)), (random_branches, 0)]
)
def test_random_chains_under_random_schedules(cpu_backend, draw, seed, threads, monkeypatch):
    checked = 0
    for case in range(40 * seed, 40 * seed + 40):
        rng = random.Random(case)
        torch.manual_seed(case)
        chain, sizes = draw(rng)
        shuffle_schedules(rng, monkeypatch)
        threads(rng.choice([1, 2, 2, 3, 4]))
        operands = random_operands(chain, sizes, rng.choice(LAYOUTS))
        frozen = [i for i in range(len(operands)) if rng.random() < 0.15]
        options = {"operands": operands, "frozen": frozen, "grad_layout": rng.choice(LAYOUTS)}
        if is_well_conditioned(cpu_backend, chain, sizes, **options):
            print(case, chain, sizes)
            assert_chain_matches(cpu_backend, chain, sizes, **options)
            checked += 1
    assert checked >= 30


def test_a_strided_block_needs_no_retiling():
    chain = chains.sdc(6, 2)
    graph = executor.plan_for(describe_call(chain, random_operands(chain, [(1, 6, 97, 97)]))).graph
    assert graph.tiles != (1, 1)
    assert OpKind.RESAMPLE not in [node.op for node in graph.nodes]


def test_a_gate_on_1x1_maps_ahead_of_a_stride(cpu_backend):
    links = (
        Link(chains.depthwise(3), (0,)),
        Link(Mean(), (1,)),
        Link(Conv(3), (2,), None, Activation.SIGMOID),
        Link(Product(), (2, 3)),
        Link(chains.depthwise(3, stride=2), (4,)),
    )
    assert_chain_matches(cpu_backend, Chain(1, links, (5,)), [(1, 3, 16, 16)])


@pytest.mark.parametrize("count", [1, 4])
def test_a_wide_projection_keeps_its_statistics_through_later_slices(
    cpu_backend, count, threads, monkeypatch
):
    threads(count)
    monkeypatch.setattr(slicing, "LARGEST_SLICE_BYTES", 0)
    monkeypatch.setattr(slicing, "LARGEST_SLICE_SHARE", 0)
    links = (
        Link(chains.depthwise(18), (0,), chains.BATCH, chains.SILU),
        Link(Conv(60, groups=3), (1,), chains.BATCH),
    )
    assert_chain_matches(cpu_backend, Chain(1, links, (2,)), [(5, 18, 8, 8)])
