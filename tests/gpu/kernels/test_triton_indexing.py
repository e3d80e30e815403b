"""Addresses and windows."""

import pytest
import torch
import triton
import triton.language as tl
from chains import BATCH, SILU, depthwise, single
from harness import assert_chain_matches
from triton_plans import on_triton

from sdc_kernels.chain.ops import Conv
from sdc_kernels.gpu.kernels.indexing import Site, address
from sdc_kernels.gpu.records import MapLayout, Maps


@triton.jit
def _distance(data, distance, image, CHANNELS_LAST: tl.constexpr):
    pointer = address(Maps(data, 64, MapLayout(CHANNELS_LAST)), Site(63, image, 4095, 4096, True))
    tl.store(distance, pointer.to(tl.int64) - data.to(tl.int64))


@on_triton
@pytest.mark.parametrize("channels_last", [False, True])
def test_addresses_pass_32_bits(backend, channels_last):
    distance = torch.zeros(1, dtype=torch.int64, device=backend.device)
    _distance[(1,)](torch.zeros(1, device=backend.device), distance, 19_999, channels_last)
    assert distance.item() == 4 * (20_000 * 64 * 4096 - 1)


@on_triton
@pytest.mark.parametrize("op", [depthwise(2, 9), Conv(2, 3, 4, 1, 2), Conv(2, 4, 3, "same", 2)])
def test_windows_beyond_the_usual(backend, op):
    assert_chain_matches(backend, single(op, BATCH, SILU), [(2, 2, 9, 8)])
