"""The parts of a trial that only a real GPU can show."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdc_kernels as sk

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:running in plain"),
    pytest.mark.usefixtures("restart"),
]


def block_and_images():
    return sk.SdcBlock(24, 24).cuda(), torch.randn(32, 24, 32, 32, device="cuda")


@pytest.mark.parametrize("autocast", [False, True])
def test_triton_passes_and_leaves_no_trace(autocast):
    model, x = block_and_images()
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        model(x).sum().backward()
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert all(b == 1 for name, b in model.named_buffers() if name.endswith("tracked"))


def test_triton_is_tried_on_a_side_stream_and_then_captured():
    model, x = block_and_images()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            wanted = model(x)
        with torch.cuda.graph(graph, stream=stream):
            found = model(x)
    graph.replay()
    assert torch.equal(found, wanted)


def test_triton_is_tried_from_the_gpus_own_autograd_thread():
    model, x = block_and_images()
    checkpoint(model, x.requires_grad_(), use_reentrant=True).square().sum().backward()
    assert x.grad.isfinite().all()


def test_triton_agrees_in_compare():
    model, x = block_and_images()
    comparison = sk.compare(torch.nn.Sequential(model, torch.nn.Dropout()), x)
    assert comparison.agrees and comparison.plain.errors["outputs"] < 1e-2
