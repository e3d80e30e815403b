"""What is particular to the Triton executor. The tests that it shares take `backend`."""

import chains
import pytest
import torch
from chains import BATCH, FIXED, RELU, SILU, depthwise, single
from harness import LAYOUTS, assert_chain_matches, assert_close, random_operands
from torch import nn

import sdc_kernels as sk
from sdc_kernels.chain import reference
from sdc_kernels.runtime.backends import choose
from sdc_kernels.chain.call import describe_call
from sdc_kernels.chain.ops import Chain, Conv, Gate, Gather, Link, Mean, Pool, Sum
from sdc_kernels.runtime.folding import FrozenChain
from sdc_kernels.runtime.autograd import run_chain

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton_plans import launches  # noqa: E402

from sdc_kernels.gpu import executor, tiling  # noqa: E402
from sdc_kernels.gpu.indexing import address  # noqa: E402
from sdc_kernels.gpu.launch import Buffer, leaves  # noqa: E402
from sdc_kernels.gpu.records import Maps  # noqa: E402

on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Gives the interpreter the tiles and grids that a GPU gets."""
    monkeypatch.setattr(tiling, "COARSE", False)


@on_triton
@pytest.mark.parametrize(
    ("chain", "size", "layout"),
    [
        (chains.sdc(3, 2), (3, 3, 9, 10), LAYOUTS[0]),
        (chains.successive(34, 1, BATCH, RELU), (1, 34, 5, 3), LAYOUTS[1]),
        (single(Conv(35, 3, 1, 1), BATCH, RELU), (2, 34, 3, 3), LAYOUTS[0]),
        (chains.excited(3, 2), (3, 3, 4, 3), LAYOUTS[0]),
    ],
    ids=["sdc", "channels-last", "dense", "excited"],
)
def test_tiles_of_a_gpu(backend, gpu_tiles, chain, size, layout):
    assert_chain_matches(backend, chain, [size], layout)


@on_triton
@pytest.mark.parametrize("op", [depthwise(2), Conv(2), Sum()], ids=["depthwise", "1x1", "sum"])
def test_programs_that_take_several_tiles(backend, op):
    assert_chain_matches(backend, single(op, BATCH, SILU), [(5, 2, 17, 19)])


@on_triton
def test_totals_over_more_parts_than_one_tile_holds(backend, monkeypatch):
    monkeypatch.setattr(
        tiling, "totals", lambda: {"ROWS": 2, "PARTS": 1, "WEIGHTS": 8, "SHARES": 1}
    )
    assert_chain_matches(backend, single(depthwise(3), BATCH, SILU), [(5, 3, 12, 11)])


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
        Link(Gate(), (3, 2), BATCH),
    )
    assert_chain_matches(backend, Chain(1, links, (4,)), [(4, 3, 4, 5)])


@on_triton
@pytest.mark.parametrize("op", [depthwise(2, 9), Conv(2, 3, 4, 1, 2), Conv(2, 4, 3, "same", 2)])
def test_windows_beyond_the_usual(backend, op):
    assert_chain_matches(backend, single(op, BATCH, SILU), [(2, 2, 9, 8)])


@on_triton
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_dtypes(backend, dtype, autocast):
    chain = chains.sdc(6, 2, activation=SILU)
    operands = [t.to(dtype) for t in random_operands(chain, [(4, 6, 6, 5)])]
    exact = [t.double().requires_grad_() for t in operands]
    ours = [t.float() if autocast and i else t for i, t in enumerate(operands)]
    ours = [t.to(backend.device).requires_grad_() for t in ours]
    norms = [nn.BatchNorm2d(c, momentum=1.0, device=backend.device) for c in (12, 12, 12, 6)]
    with torch.autocast(backend.device, dtype, enabled=autocast):
        (y,) = run_chain(chain, ours, norms)
    (expected,), statistics = reference.run(chain, exact)
    grad = torch.randn(y.shape).to(dtype)
    y.backward(grad.to(backend.device))
    expected.backward(grad.double())

    # Four rounded tensors lie on the way forward and four on the way back.
    tolerance = 8 * torch.finfo(dtype).eps
    assert y.dtype == dtype
    assert_close(y, expected, "output", tolerance)
    assert_close(torch.cat([n.running_var for n in norms]), statistics[1], "variance", tolerance)
    for index, (found, wanted) in enumerate(zip(ours, exact, strict=True)):
        assert found.grad.dtype == found.dtype
        assert_close(found.grad, wanted.grad, f"gradient {index}", tolerance)


@on_triton
@pytest.mark.parametrize("op", [depthwise(2, 1), Conv(2), Sum()], ids=["depthwise", "1x1", "sum"])
def test_variance_survives_a_large_mean(backend, op):
    chain = single(op, BATCH)
    operands = random_operands(chain, [(8, 2, 16, 16)])
    operands[0] = 100 + 0.1 * operands[0]
    norm = nn.BatchNorm2d(2, momentum=1.0, device=backend.device)
    run_chain(chain, [t.to(backend.device) for t in operands], [norm])
    _, statistics = reference.run(chain, [t.double() for t in operands])
    assert_close(norm.running_var, statistics[1], "variance", 1e-4)


@on_triton
def test_inputs_and_parameters_need_no_alignment(backend):
    chain = chains.sdc(3)
    operands = [t.to(backend.device) for t in random_operands(chain, [(2, 3, 4, 4)])]
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t) for t in operands]
    _, prepared = executor.prepare(describe_call(chain, shifted), shifted)
    assert shifted[0].data_ptr() % 16 and not prepared[0].data_ptr() % 16
    assert torch.equal(run_chain(chain, shifted)[0], run_chain(chain, operands)[0])


@on_triton
def test_frozen_chain_takes_one_launch_a_link(backend):
    chain = chains.sdc(3, norm=FIXED)
    x, *tensors = (t.to(backend.device) for t in random_operands(chain, [(2, 3, 5, 4)]))
    frozen = FrozenChain(chain, tensors)
    (expected,), _ = reference.run(chain, [t.double() for t in (x, *tensors)])
    assert_close(run_chain(frozen.chain, [x, *frozen.tensors])[0], expected)
    assert len(launches(frozen.chain, x.shape, trained=False)) == 5


@triton.jit
def _distance(data, distance, image, CHANNELS_LAST: tl.constexpr):
    pointer = address(Maps(data, 64, CHANNELS_LAST), (63, image, 4095, 4096, True))
    tl.store(distance, pointer.to(tl.int64) - data.to(tl.int64))


@on_triton
@pytest.mark.parametrize("channels_last", [False, True])
def test_addresses_pass_32_bits(backend, channels_last):
    distance = torch.zeros(1, dtype=torch.int64, device=backend.device)
    _distance[(1,)](torch.zeros(1, device=backend.device), distance, 19_999, channels_last)
    assert distance.item() == 4 * (20_000 * 64 * 4096 - 1)


def test_compilations_do_not_grow_with_batch_or_map_size(gpu_tiles):
    chain = chains.sdc(24, 2)

    def variants(sizes):
        return {launch.variant() for size in sizes for launch in launches(chain, size)}

    assert variants((n, 24, 32, 32) for n in range(1, 65)) == variants([(1, 24, 32, 32)])
    # Before and after the stride, an area is a multiple of 16, of 4 or of neither.
    small = variants((2, 24, h, w) for h in range(1, 9) for w in (4, 5, 6, 8))
    assert variants((2, 24, size, size) for size in range(9, 240, 7)) <= small


@pytest.mark.parametrize("size", [(65537, 6, 2, 2), (2, 6 * 65537, 2, 2), (1, 6, 4096, 4096)])
def test_grids_stay_within_limits(gpu_tiles, size):
    chain = chains.sdc(6) if size[1] == 6 else single(depthwise(size[1]), BATCH)
    for launch in launches(chain, size):
        assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] <= 65535


@pytest.mark.parametrize(("allowed", "math"), [(False, "ieee"), (True, "tf32")])
def test_tf32_follows_the_switch_for_convolutions(monkeypatch, allowed, math):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    planned = launches(single(Conv(4)), (2, 3, 4, 4))
    constants = {value for launch in planned for _, value in launch.variant().constants}
    assert constants & {"ieee", "tf32"} == {"ieee" if torch.version.hip else math}


def test_compiled_kernels_get_the_addresses_that_the_interpreter_gets():
    chain = chains.sdc(3, 2)
    operands = random_operands(chain, [(2, 3, 4, 4)])
    plans, tensors = executor.prepare(describe_call(chain, operands), operands)
    tensors += [torch.empty(fresh.shape, dtype=fresh.dtype) for fresh in plans.forward.fresh]
    for launch in plans.forward.launches:
        bound = launch.binder()([tensor.data_ptr() for tensor in tensors])
        for (path, leaf), found in zip(leaves(launch.arguments), leaves(bound), strict=True):
            if isinstance(leaf, Buffer):
                leaf = leaf.view(tensors)
            assert found == (path, leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf)


@pytest.mark.parametrize(
    ("size", "dtype", "reason"),
    [
        ((2, 3, 4, 4), torch.float64, "float64"),
        ((1, 3, 2**15, 2**15), torch.float32, r"over 2\^30 elements"),
    ],
)
def test_refusals_name_their_cause(size, dtype, reason):
    x = torch.empty(size, dtype=dtype, device="meta")
    with sk.use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        choose(describe_call(single(Sum()), [x]))


@pytest.mark.parametrize(
    ("chain", "channels", "loses"),
    [
        (chains.sdc(6), 6, False),
        (single(Conv(32, 3)), 3, False),
        (single(Conv(6, 3)), 6, True),
        (single(Conv(512)), 512, True),
    ],
)
def test_large_dense_convs_are_left_to_pytorch(chain, channels, loses):
    call = describe_call(chain, random_operands(chain, [(2, channels, 8, 8)]))
    assert bool(executor.would_lose(call)) == loses
