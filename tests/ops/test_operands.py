"""Tensors that have no memory of their own, or too little, never reach a kernel."""

import pytest
import torch
from comparison import assert_close
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from sdc_kernels import torch_private
from sdc_kernels.functional import depthwise_conv2d, successive_depthwise_conv2d


def operands(backend):
    sizes = (2, 4, 5, 5), (4, 1, 3, 3)
    return [torch.randn(size, device=backend.device, requires_grad=True) for size in sizes]


def plain(x, weight):
    return torch.conv2d(x, weight, padding=1, groups=4)


GRADIENTS = {
    "zero tensor": lambda y: torch._efficientzerotensor(y.shape, device=y.device),
    "negative view": lambda y: torch._neg_view(y.cos()),
    "wrapper subclass": lambda y: TwoTensor(y.cos(), y.cos()),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_without_memory_of_its_own(backend, name):
    given = operands(backend)
    grad = GRADIENTS[name](plain(*given).detach())
    found = torch.autograd.grad(depthwise_conv2d(*given), given, grad)
    values = torch.zeros(grad.shape, device=backend.device) + getattr(grad, "a", grad)
    for ours, wanted in zip(found, torch.autograd.grad(plain(*given), given, values), strict=True):
        assert_close(getattr(ours, "a", ours), wanted)


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("index", [0, 1])
def test_an_operand_without_memory_of_its_own(backend, name, index):
    given = [operand.detach() for operand in operands(backend)]
    given[index] = odd = GRADIENTS[name](given[index])
    y = depthwise_conv2d(*given)
    given[index] = torch.zeros(odd.shape, device=backend.device) + getattr(odd, "a", odd)
    assert_close(getattr(y, "a", y), plain(*given))


@pytest.mark.parametrize("left", [0, 0.99])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("view", [lambda t: t[1], lambda t: t[1].mT])
def test_storage_that_was_freed_or_shrunk_is_refused(backend, view, index, left):
    given = [view(torch.stack([t, t])) for t in operands(backend)]
    y = depthwise_conv2d(*given)
    storage = given[index].untyped_storage()
    storage.resize_(int(left * storage.nbytes()))
    for call in lambda: depthwise_conv2d(*given), y.sum().backward:
        with pytest.raises(ValueError, match="freed or shrunk"):
            call()


@pytest.mark.parametrize("momentum", [0.3, None])
def test_one_norm_given_twice_is_updated_in_turn(backend, momentum, monkeypatch):
    def checked(batched):
        def call(tensors, *args):
            assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
            batched(tensors, *args)

        return call

    for name in "foreach_add_", "foreach_lerp_":
        monkeypatch.setattr(torch_private, name, checked(getattr(torch_private, name)))
    x, weight = operands(backend)
    ours, theirs = (nn.BatchNorm2d(4, momentum=momentum, device=backend.device) for _ in range(2))
    successive_depthwise_conv2d(x, weight, weight, norm1=ours, norm2=ours)
    theirs(plain(theirs(plain(x, weight)), weight))
    for found, wanted in zip(ours.buffers(), theirs.buffers(), strict=True):
        assert_close(found, wanted, floor=0.1)
