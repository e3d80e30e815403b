"""The C++ executor under schedules picked at random, on chains of random structure."""

import random

import chains
import pytest
import sdc_models
import torch
from harness import LAYOUTS, assert_chain_matches, assert_close, random_operands

import sdc_kernels as sk
from sdc_kernels.chain import reference
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import (
    Activation,
    Chain,
    Conv,
    Gate,
    Gather,
    Link,
    Mean,
    Pool,
    Sum,
    Upsample,
)
from sdc_kernels.chain.shapes import channel_origins, value_shapes
from sdc_kernels.cpu import costs, executor, isa, payoff, slicing
from sdc_kernels.cpu.graph import Kind
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.backends import choose

ACTIVATIONS = [Activation.NONE, Activation.RELU, Activation.RELU6, Activation.SILU]


def shuffle_schedules(rng, monkeypatch):
    monkeypatch.setattr(costs, "cheapest", lambda choices, cycles: rng.choice(choices))
    monkeypatch.setattr(slicing, "CHEAP_MACS", rng.choice([0, 50]))
    monkeypatch.setattr(slicing, "UNCACHED_BYTES", rng.choice([0, 1 << 30]))
    monkeypatch.setattr(slicing, "ROW_TILE", rng.choice([1, 6]))


def random_link(rng, shapes, norms):
    source = len(shapes) - 1 if rng.random() < 0.75 else rng.randrange(len(shapes))
    shape = shapes[source]
    channels, kernel, stride = (
        shape.channels,
        rng.choice([3, 3, 3, 1, 2, 5]),
        rng.choice([1, 1, 1, 2, 3]),
    )
    padding = rng.choice([kernel // 2] * 4 + ["same", 0])
    groups = rng.choice([g for g in (1, 2, 3) if channels % g == 0])
    others = [v for v, other in enumerate(shapes) if v != source]
    alike = [v for v in others if shapes[v][2:] == shape[2:]]
    sources = (source,)
    kind = rng.choice(
        ["depthwise"] * 4 + ["pointwise"] * 4 + ["dense", "pool", "join", "join", "other"]
    )
    if kind == "depthwise":
        op = Conv(
            channels * rng.choice([1, 1, 1, 2]),
            kernel,
            stride,
            padding,
            channels,
            rng.random() < 0.3,
        )
    elif kind in ("pointwise", "dense"):
        window = (kernel, stride, padding) if kind == "dense" else (1, 1, 0)
        op = Conv(groups * rng.randint(2, 9), *window, groups, rng.random() < 0.3)
    elif kind == "pool":
        op = Pool(rng.choice(["avg", "max"]), kernel, stride, kernel // 2)
    elif kind == "other":
        op = rng.choice([Mean(), Sum(), Upsample(2)])
    elif gates := [v for v in others if shapes[v][1:] == (channels, 1, 1)]:
        op, sources = Gate(), (source, rng.choice(gates))
    elif same := [v for v in alike if shapes[v].channels == channels and rng.random() < 0.7]:
        op, sources = Sum(), (source, rng.choice(same))
    else:
        sources = (source, *rng.sample(alike, min(len(alike), 1)))
        total = sum(shapes[v].channels for v in sources)
        order = rng.choice([None, tuple(rng.sample(range(total), rng.randint(2, total)))])
        return Link(Gather(order), sources)
    # Statistics of a few values would magnify rounding past the tolerance.
    enough = shape.batch * (1 if op == Mean() else shape.height * shape.width / stride**2) >= 12
    return Link(op, sources, rng.choice(norms) if enough else None, rng.choice(ACTIVATIONS))


def random_chain(rng):
    size = (
        rng.choice([1, 2, 3, 5, 16, 19]),
        rng.choice([2, 3, 6, 18]),
        rng.randint(1, 18),
        rng.randint(1, 18),
    )
    sizes = [size] * rng.choice([1, 1, 2])
    norms = rng.choice(
        [[None], [None, chains.FIXED], [None, chains.FIXED, chains.BATCH, chains.BATCH]]
    )
    links, shapes = (
        [],
        value_shapes(Chain(len(sizes), (Link(Sum(), (0,)),), (len(sizes),)), sizes)[:-1],
    )
    for _ in range(rng.randint(2, 9)):
        while True:
            link = random_link(rng, shapes, norms)
            chain = Chain(len(sizes), (*links, link), (len(shapes),))
            try:
                grown = value_shapes(chain, sizes)
            except ValueError:
                continue
            origins = channel_origins(chain, grown)
            read = [origin for source in link.sources for origin in origins[source]]
            if len(set(read)) == len(read) and grown[-1].channels <= 60 and grown[-1].height <= 40:
                break
        links, shapes = [*links, link], grown
    outputs = {len(shapes) - 1, rng.randrange(len(sizes), len(shapes))}
    return Chain(len(sizes), tuple(links), tuple(outputs)), sizes


def random_stages(rng):
    """Blocks that can be sliced, which ``random_chain`` seldom happens upon."""
    size = rng.choice([1, 3, 17, 33]), 6 * rng.randint(1, 3), rng.randint(5, 12), rng.randint(5, 12)
    norms = rng.choice([[chains.BATCH], [chains.FIXED], [None, chains.FIXED, chains.BATCH]])
    links, widths = [], [size[1]]

    def add(op, width, *sources):
        after = () if isinstance(op, Gather) else (rng.choice(norms), rng.choice(ACTIVATIONS))
        links.append(Link(op, sources or (len(links),), *after))
        widths.append(width)
        return len(links)

    def dense(kernel):
        width, bias = 6 * rng.randint(1, 8), rng.random() < 0.2
        return add(Conv(width, kernel, 1, kernel // 2, rng.choice([1, 2, 3, 6]), bias), width)

    for _ in range(rng.randint(1, 2)):
        entry = len(links)
        taps = [dense(rng.choice([1, 1, 1, 3]))] if rng.random() < 0.7 else []
        strides = [rng.choice([1, 1, 2]), 1][: rng.randint(1, 2)]
        for stride in strides:
            op = chains.depthwise(widths[-1], rng.choice([3, 3, 5]), stride, rng.choice([1, 1, 2]))
            taps = [*taps * (stride == 1 and rng.random() < 0.7), add(op, op.channels)]
        total = sum(widths[tap] for tap in taps)
        order = rng.choice([None, chains.shuffle(total, 3), tuple(rng.sample(range(total), total))])
        add(Gather(order), total, *taps)
        last = dense(1)
        if strides[0] == 1 and widths[last] == widths[entry]:
            add(Sum(), widths[last], entry, last)
    outputs = {len(links), rng.choice([len(links), rng.randint(1, len(links))])}
    return Chain(1, tuple(links), tuple(outputs)), [size]


def is_well_conditioned(backend, chain, sizes, **options):
    """Whether eager fp32 itself passes, with room to spare. A random chain need not."""
    try:
        with sk.use_backend("reference"):
            assert_chain_matches(backend, chain, sizes, tolerance=2e-6, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("draw", [random_chain, random_stages])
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


@pytest.mark.parametrize("count", [8, 16, 64])
@pytest.mark.parametrize("batch", [2, 40])
def test_many_threads_give_right_results(cpu_backend, count, batch, threads):
    threads(count)
    chain = chains.sdc(12, 2, activation=chains.SILU, expansion=6)
    assert_chain_matches(cpu_backend, chain, [(batch, 12, 16, 16)])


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
    calls = []

    def note(call):
        calls.append(call)
        raise StopIteration

    monkeypatch.setattr(executor, "cannot_serve", note)
    with pytest.raises(StopIteration):
        sdc_models.create_model(name)(torch.empty(batch, *sdc_models.get_config(name).input_shape))
    plan = executor.Plan(calls[0], isa.current(), count)
    graph = plan.graph
    assert graph.teams * graph.members == count
    total = longest = 0
    for node, loads in zip(graph.nodes[graph.inputs :], plan.native.thread_loads(), strict=True):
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


def test_settings_may_change_between_forward_and_backward(threads, monkeypatch):
    chain = chains.sdc(6)
    operands = [t.requires_grad_() for t in random_operands(chain, [(19, 6, 5, 5)])]
    threads(2)
    with sk.use_backend("cpu"):
        (y,) = run_chain(chain, operands)
    before = torch.autograd.grad(y.sum() + y.square().sum(), operands, retain_graph=True)
    threads(3)
    monkeypatch.setenv("SDC_KERNELS_ISA", "generic")
    after = torch.autograd.grad(y.sum() + y.square().sum(), operands)
    assert all(map(torch.equal, before, after))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_tensors_written_past_the_caches(cpu_backend, layout):
    assert_chain_matches(cpu_backend, chains.successive(32), [(17, 32, 64, 64)], layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_is_rounded_as_pytorch_rounds_it(cpu_backend, layout):
    chain = chains.single(chains.depthwise(19, kernel=1))
    x, weight = (t.bfloat16() for t in random_operands(chain, [(3, 19, 5, 7)], layout))
    x[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    (y,) = run_chain(chain, [x, weight])
    expected = (x.float() * weight.float().view(1, -1, 1, 1)).bfloat16()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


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
        (chains.successive(64), torch.channels_last, False, False),
    ],
)
def test_what_pytorch_runs_as_fast_is_left_to_it(chain, layout, training, declined):
    operands = random_operands(chain, [(8, 64, 28, 28)], layout)
    operands[0].requires_grad_(training)
    call = describe_call(chain, operands)
    assert (choose(call).executor is None) == declined
    with sk.use_backend("cpu"):
        assert choose(call).executor is executor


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


def test_a_strided_block_needs_no_retiling():
    chain = chains.sdc(6, 2)
    graph = executor.plan_for(describe_call(chain, random_operands(chain, [(1, 6, 97, 97)]))).graph
    assert graph.tiles != (1, 1)
    assert Kind.RETILE not in [node.op for node in graph.nodes]


def test_a_gate_on_1x1_maps_ahead_of_a_stride(cpu_backend):
    links = (
        Link(chains.depthwise(3), (0,)),
        Link(Mean(), (1,)),
        Link(Conv(3), (2,), None, Activation.SIGMOID),
        Link(Gate(), (2, 3)),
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
