"""The CPU executor gives the same bits wherever tensors lie, and if settings change midway."""

import chains
import pytest
import torch
from harness import LAYOUTS, random_operands
from torch import nn

import sdc_kernels as sk
from sdc_kernels.runtime.autograd import run_chain


def at_byte(offset):
    def move(tensor):
        if not tensor.numel():
            return tensor
        memory = bytearray(tensor.nbytes + 128)
        start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % 64 + offset
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())

    return move


MOVES = {
    "aligned as NumPy does": at_byte(16),
    "at an odd address": at_byte(1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "axes reversed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "widened": lambda t: t.double(),
}
CASES = {"planes": chains.sdc(12, 2), "direct": chains.successive(12, 2)}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_saved_tensors_may_come_back_moved(cpu_backend, case, layout, move):
    operands = [t.requires_grad_() for t in random_operands(CASES[case], [(3, 12, 6, 5)], layout)]
    plain = run_chain(CASES[case], operands)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, MOVES[move]):
        hooked = run_chain(CASES[case], operands)
    grads = [torch.randn_like(y) for y in plain]
    found, wanted = (torch.autograd.grad(ys, operands, grads) for ys in (hooked, plain))
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_operands_and_gradients_at_odd_addresses(cpu_backend, case, dtype):
    """As when they are mapped from a file."""
    operands = random_operands(CASES[case], [(3, 12, 6, 5)], torch.channels_last)
    results = []
    for place in torch.clone, at_byte(1):
        leaves = [place(t.to(dtype)).requires_grad_() for t in operands]
        outputs = run_chain(CASES[case], leaves)
        grads = [place(y.detach()) for y in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, grads)])
    assert all(map(torch.equal, *results))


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


def deep_step():
    model = sk.fuse(nn.Sequential(*(sk.SdcBlock(6, 6) for _ in range(3))))
    x = torch.randn(16, 6, 8, 8, requires_grad=True)
    return model(x).square().sum(), x


def test_a_retained_graph_gives_the_same_gradient_again(cpu_backend, threads):
    threads(1)
    loss, x = deep_step()
    grads = [torch.autograd.grad(loss, x, retain_graph=kept)[0] for kept in (True, True, False)]
    assert torch.equal(grads[0], grads[1]) and torch.equal(grads[0], grads[2])


def test_backward_leaves_what_a_hook_hands_back_as_it_was(cpu_backend, threads):
    threads(1)
    pairs = []

    def pack(tensor):
        pairs.append((tensor.detach().clone(), tensor.detach().clone()))
        return pairs[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss, _ = deep_step()
    loss.backward()
    assert all(torch.equal(handed, original) for handed, original in pairs)


def test_a_backward_that_was_interrupted_is_not_run_on_spent_bytes(cpu_backend, monkeypatch):
    loss, _ = deep_step()
    output = loss.grad_fn.next_functions[0][0].next_functions[0][0]
    y, grad = torch.autograd.graph.GradientEdge(output, 0), torch.ones(16, 6, 8, 8)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("sdc_kernels.cpu.executor._as", lambda *_: 1 / 0)
        torch.autograd.backward([y], [grad])
    with pytest.raises(RuntimeError, match="run forward again"):
        torch.autograd.backward([y], [grad])
