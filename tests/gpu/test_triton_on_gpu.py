"""Faults that only a real GPU can show."""

import chains
import pytest
import torch
from chains import BATCH, FIXED, SILU, depthwise, single
from comparison import assert_close
from harness import LAYOUTS, assert_chain_matches, random_operands
from torch import nn

from sdc_kernels.chain.ops import Conv
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.statistics import running_of

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

BLOCK = chains.sdc(24, 2, activation=SILU, expansion=6)


def block_operands(device="cuda"):
    return [t.to(device).requires_grad_() for t in random_operands(BLOCK, [(64, 24, 32, 32)])]


def block_norms():
    return [nn.BatchNorm2d(width, device="cuda") for width in (144, 144, 144, 24)]


def step(operands, norms=()):
    (y,) = run_chain(BLOCK, operands, list(map(running_of, norms)))
    return [y.detach(), *torch.autograd.grad(y, operands, y.detach().cos())]


def assert_equal(found, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_block_that_fills_the_gpu(backend, layout):
    assert_chain_matches(backend, BLOCK, [(32, 24, 32, 32)], layout)


def test_results_repeat_exactly():
    operands = block_operands()
    first = step(operands)
    for _ in range(20):
        assert_equal(step(operands), first)


def test_a_step_never_waits_for_the_gpu():
    operands, norms = block_operands(), block_norms()
    expected = step(operands, list(map(running_of, norms)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(operands, list(map(running_of, norms)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(found, expected)


def test_a_step_replays_from_a_cuda_graph():
    operands, norms, eager_norms = block_operands(), block_norms(), block_norms()
    step([t.detach().requires_grad_() for t in operands])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(operands, list(map(running_of, norms)))
    for _ in range(2):
        operands[0].detach().normal_()
        graph.replay()
        assert_equal(replayed, step([t.detach().requires_grad_() for t in operands], eager_norms))
    assert_equal([n.running_var for n in norms], [n.running_var for n in eager_norms])


def test_a_first_call_updates_statistics_once():
    chain, x = single(depthwise(5, 1), BATCH), torch.randn(3, 5, 6, 7, device="cuda")
    norm = nn.BatchNorm2d(5, device="cuda")
    run_chain(chain, [x, x.new_ones(5, 1, 1, 1), norm.weight, norm.bias], [running_of(norm)])
    assert norm.num_batches_tracked == 1
    assert_close(norm.running_mean, 0.1 * x.mean((0, 2, 3)), floor=0.1)


def test_kernels_run_on_the_current_stream():
    operands = block_operands()
    expected, x = step(operands), operands[0].detach().clone()
    operands[0].detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would start early, and read zeros.
        torch.cuda._sleep(100_000_000)
        operands[0].detach().copy_(x)
        found = step(operands)
    torch.cuda.synchronize()
    assert_equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    operands = block_operands("cuda:0")
    found = step([t.detach().to("cuda:1").requires_grad_() for t in operands])
    assert torch.cuda.current_device() == 0 and found[0].device.index == 1
    assert_equal(found, step(operands))


def test_more_images_than_a_grid_axis_holds(backend):
    assert_chain_matches(backend, chains.successive(2, 1, BATCH, SILU), [(65537, 2, 2, 2)])


@pytest.mark.parametrize("op", [depthwise(64), Conv(64)], ids=["depthwise", "1x1"])
def test_a_tensor_past_32_bit_offsets(op):
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    chain = single(op, FIXED, SILU)
    _, *tensors = (t.to("cuda", torch.float16) for t in random_operands(chain, [(1, 64, 64, 64)]))

    def last_image(x):
        (y,) = run_chain(chain, [x.requires_grad_(), *tensors])
        (grad,) = torch.autograd.grad(y, x, x.detach())
        return y[-1].detach().clone(), grad[-1].clone()

    x = torch.randn(8200, 64, 64, 64, device="cuda", dtype=torch.float16)
    assert x.numel() > 2**31
    assert_equal(last_image(x), last_image(x[-1:].detach().clone()))
