"""Tiles and grids, as a GPU gets them."""

import chains
import pytest
from chains import BATCH, RELU, SILU, depthwise, single
from harness import LAYOUTS, assert_chain_matches
from triton_plans import launches, on_triton

from sdc_kernels.chain.ops import Chain, Conv, Link
from sdc_kernels.gpu import executor
from sdc_kernels.gpu.plan.tiling import Tiling

EXPANDED = Chain(1, (Link(Conv(12), (0,), BATCH, SILU), Link(depthwise(12), (1,), BATCH)), (2,))


@on_triton
@pytest.mark.parametrize(
    ("chain", "size", "layout"),
    [
        (chains.sdc(3, 2), (3, 3, 9, 10), LAYOUTS[0]),
        (chains.successive(34, 1, BATCH, RELU), (1, 34, 5, 3), LAYOUTS[1]),
        (single(Conv(35, 3, 1, 1), BATCH, RELU), (2, 34, 3, 3), LAYOUTS[0]),
        (chains.excited(3, 2), (3, 3, 4, 3), LAYOUTS[0]),
        (single(depthwise(2), BATCH, SILU), (1, 2, 3, 132), LAYOUTS[0]),
        (single(depthwise(2, stride=2), BATCH, SILU), (2, 2, 8, 4), LAYOUTS[0]),
        (EXPANDED, (1, 2, 3, 12), LAYOUTS[0]),
        (single(Conv(2, (1, 19), 1, "same", 2)), (1, 2, 1, 24), LAYOUTS[0]),
        (single(Conv(4, (10, 1), groups=2)), (1, 2, 10, 3), LAYOUTS[1]),
    ],
    ids=[
        "sdc",
        "channels-last",
        "dense",
        "excited",
        "overlapping",
        "joined",
        "expanded",
        "long",
        "tall",
    ],
)
def test_tiles_of_a_gpu(backend, monkeypatch, chain, size, layout):
    monkeypatch.setattr(executor, "InterpreterTiling", Tiling)
    assert_chain_matches(backend, chain, [size], layout)


def test_compilations_do_not_grow_with_batch_or_map_size():
    chain = chains.sdc(24, 2)

    def variants(sizes):
        return {launch.variant() for size in sizes for launch in launches(chain, size)}

    assert variants((n, 24, 32, 32) for n in range(1, 65)) == variants([(1, 24, 32, 32)])
    # What matters is which small powers of two divide a side, and whether the map is tiny.
    small = variants((2, 24, side, side) for side in range(1, 33))
    assert variants((2, 24, side, side) for side in range(33, 240, 7)) <= small


@pytest.mark.parametrize("size", [(65537, 6, 2, 2), (2, 6 * 65537, 2, 2), (1, 6, 4096, 4096)])
def test_grids_stay_within_limits(size):
    chain = chains.sdc(6) if size[1] == 6 else single(depthwise(size[1]), BATCH)
    for launch in launches(chain, size):
        assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] <= 65535
