"""Links with options drawn at random, against float64, in the interpreter's tiles and a GPU's."""

import random

import pytest
from chains import BATCH, FIXED
from harness import LAYOUTS, assert_chain_matches
from triton_plans import on_triton

from sdc_kernels.chain.ops import (
    Activation,
    Affine,
    Chain,
    Conv,
    Gather,
    Link,
    Pool,
    Product,
    Resize,
    Standardise,
    Sum,
)
from sdc_kernels.chain.shapes import value_shapes
from sdc_kernels.gpu import executor
from sdc_kernels.gpu.plan.tiling import Tiling

CHANNELS = 4
LONG = [(1, 11), (1, 17), (1, 32), (1, 35), (9, 1), (19, 1), (9, 9), (2, 34), (10, 3), (3, 12)]


def pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def conv(rng, kernel, groups):
    stride, dilation = pair(rng, 1, 1, 1, 2, 2, 3), pair(rng, 1, 1, 1, 2, 3, 9)
    spare = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    causal, odd = (spare[0], 0, spare[1], 0), (*pair(rng, 0, 1, 4), *pair(rng, 0, 1, 4))
    padding = rng.choice(["same", "same", causal, odd])
    channels, bias = CHANNELS * rng.choice([1, 1, 2]), rng.random() < 0.3
    return Conv(channels, kernel, stride, padding, groups, bias, dilation=dilation)


def pool(rng):
    kernel = pair(rng, 1, 2, 3, 5)
    padding = tuple(rng.randint(0, side // 2) for side in kernel)
    kind, stride = rng.choice(["avg", "avg", "max"]), pair(rng, 1, 2, 3, 4)
    return Pool(kind, kernel, stride, padding, *pair(rng, True, False))


def resize(rng):
    mode, corners = rng.choice([("nearest", False), ("bilinear", False), ("bilinear", True)])
    if rng.random() < 0.5:
        return Resize(pair(rng, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0), None, mode, corners)
    return Resize(None, pair(rng, 1, 2, 5, 8, 13), mode, corners)


OPS = {
    "depthwise": lambda rng: conv(rng, pair(rng, 1, 2, 3, 3, 5), CHANNELS),
    "long": lambda rng: conv(rng, rng.choice(LONG), CHANNELS),
    "dense": lambda rng: conv(rng, pair(rng, 1, 1, 2, 3), rng.choice([1, 2])),
    "pool": pool,
    "resize": resize,
    "other": lambda rng: rng.choice([Product(), Standardise(0.1)]),
}


def link(rng, op, sources):
    affine = Affine(*pair(rng, True, False), rng.choice([1.0, -0.7]), rng.choice([0.0, 0.4]))
    norm = rng.choice([None, BATCH, FIXED, affine, affine])
    return Link(op, sources, norm, rng.choice(list(Activation)), rng.choice([0.1, 1.0]))


def draw(rng, kind):
    """The op reads a finished value, or a shuffle of it and the input."""
    while True:
        op = OPS[kind](rng)
        order = tuple(rng.sample(range(2 * CHANNELS), CHANNELS))
        mixed = Link(Gather(order), (0, 1)) if rng.random() < 0.3 else Link(Gather(), (1,))
        sources = (2, rng.choice([0, 1, 2])) if isinstance(op, Product) else (2,)
        chain = Chain(1, (link(rng, Sum(), (0,)), mixed, link(rng, op, sources)), (3,))
        size = 2, CHANNELS, rng.choice([1, 4, 6, 11, 20]), rng.choice([1, 4, 7, 8, 24, 37])
        try:
            shapes = value_shapes(chain, [size])
        except ValueError:
            continue
        areas = [shape.height * shape.width for shape in shapes]
        if max(areas) <= 500 and all(areas[1 + i] >= 4 for i in chain.batch_normed):
            return chain, size


@pytest.mark.slow
@on_triton
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", OPS)
def test_random_links(backend, monkeypatch, kind, seed):
    if seed % 2:
        monkeypatch.setattr(executor, "InterpreterTiling", Tiling)
    rng = random.Random(f"{kind} {seed}")
    chain, size = draw(rng, kind)
    layout = rng.choice([LAYOUTS[0], *LAYOUTS])
    assert_chain_matches(backend, chain, [size], layout, rng.choice([layout, *LAYOUTS]))


@pytest.mark.slow
@on_triton
@pytest.mark.parametrize("seed", range(12))
def test_an_unstored_expansion_under_any_padding(backend, monkeypatch, seed):
    monkeypatch.setattr(executor, "InterpreterTiling", Tiling)
    rng = random.Random(seed)
    stride, left = rng.choice([1, 2]), rng.choice([0, 1, 2])
    padding = *pair(rng, 0, 1, 2, 3), left, 2 - left
    links = link(rng, Conv(12), (0,)), link(rng, Conv(12, 3, stride, padding, 12), (1,))
    size = 2, 2, rng.choice([4, 5]), rng.choice([4, 8, 12])
    assert_chain_matches(backend, Chain(1, links, (2,)), [size])
