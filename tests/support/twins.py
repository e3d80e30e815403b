"""Runs any module beside a plain float64 copy of itself."""

import contextlib
import copy

import torch
from harness import TOLERANCE, assert_close
from torch import nn

import sdc_kernels as sk


def unit(channels_in, channels_out, kernel=1, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(channels_in, channels_out, kernel, stride, kernel // 2, 1, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), activation())


class Inverted(nn.Module):
    """A block as a user would write it."""

    def __init__(self, channels=4):
        super().__init__()
        self.expand = unit(channels, 2 * channels)
        self.filter = unit(2 * channels, 2 * channels, 3, groups=2 * channels)
        self.project = unit(2 * channels, channels, activation=nn.Identity)

    def forward(self, x):
        return x + self.project(self.filter(self.expand(x)))


def small_network():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return randomise(nn.Sequential(unit(3, 4, 3), Inverted(), Inverted(), *head))


def image(channels=4):
    return torch.randn(3, channels, 6, 5)


def with_forward(forward):
    """A fused module with two depthwise units, `a` and `b`, and this forward."""
    model = type("Written", (nn.Module,), {"forward": forward})()
    model.a, model.b = (unit(4, 4, 3, groups=4, activation=nn.Identity) for _ in range(2))
    model.half_a = unit(2, 2, 3, groups=2)
    return sk.fuse(randomise(model))


def randomise(model):
    """Gives each norm settings that a missed scale, shift or statistic would show up against."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            if norm.affine:
                nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, std=0.3)
            if norm.track_running_stats:
                norm.running_mean.normal_(std=0.3), norm.running_var.uniform_(0.5, 1.5)
    return model


def plain_twin(model, dtype=torch.float64):
    return sk.unfuse(copy.deepcopy(model)).to("cpu", dtype)


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_same_state(model, twin, tolerance=TOLERANCE):
    """Compares gradients and buffers."""
    grads = [p.grad for p in twin.parameters() if p.grad is not None]
    # Some gradients cancel to zero, so each is measured against the typical one at the least.
    floor = float(torch.stack([grad.norm() for grad in grads]).mean()) if grads else 0.0
    for (name, ours), exact in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert (ours.grad is None) == (exact.grad is None), name
        if exact.grad is not None:
            assert_close(ours.grad, exact.grad, f"gradient of {name}", tolerance, floor)
    for (name, ours), exact in zip(model.named_buffers(), twin.buffers(), strict=True):
        assert_close(ours, exact, name, tolerance, floor=0.01)


def assert_step_matches(model, *inputs, twin=None, run=None, tolerance=TOLERANCE, grad_layout=None):
    """One forward and backward, through `run` if given. Returns the outputs."""
    twin = plain_twin(model) if twin is None else twin
    model.zero_grad(), twin.zero_grad()
    ours = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    seed = int(torch.randint(1 << 30, ()))
    torch.manual_seed(seed)
    outputs = as_list(model(*ours) if run is None else run(*ours))
    torch.manual_seed(seed)
    expected = as_list(twin(*exact))
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output, wanted, "output", tolerance)
    grads = [torch.randn(y.shape) for y in outputs]
    if grad_layout:
        grads = [grad.contiguous(memory_format=grad_layout) for grad in grads]
    torch.autograd.backward(outputs, [grad.to(y) for grad, y in zip(grads, outputs, strict=True)])
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    for x, wanted in zip(ours, exact, strict=True):
        assert_close(x.grad, wanted.grad, "input gradient", tolerance)
    assert_same_state(model, twin, tolerance)
    return outputs


@contextlib.contextmanager
def recorded_ops():
    """Yields a list that holds, afterwards, the name of each op that PyTorch ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events]


def plain_convs(function, *inputs):
    """How many convs a call leaves to PyTorch."""
    with recorded_ops() as names:
        function(*inputs)
    return names.count("aten::convolution")


def chains_of(model, x):
    """For each chain that runs fused, the names of its convs."""
    return [part.convs for part in sk.explain(model, x).parts if part.fused]
