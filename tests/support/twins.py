"""Runs any module beside a plain float64 copy of itself."""

import collections
import contextlib
import copy

import torch
from comparison import TOLERANCE, assert_results_match, numbered, take_step
from sdc_models.dpdnet import InvertedResidual
from torch import nn

import sdc_kernels as sk
from sdc_kernels.fusion.forward import forwards_in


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


def small_network(captured=True):
    """Without `captured`, its blocks are ours, so that it is read without Dynamo."""
    blocks = (Inverted() if captured else InvertedResidual(4, 4, 1, 2) for _ in range(2))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return randomise(nn.Sequential(unit(3, 4, 3), *blocks, *head))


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


def state_of(model):
    grads = {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    return grads | dict(model.named_buffers())


def floors_of(twin):
    """A gradient may cancel to zero, as that of a shift ahead of batch statistics does. Each is
    measured against its layer's whole gradient, or against the typical one if that is less or the
    whole layer's has cancelled."""
    grads = {name: p.grad.norm() for name, p in twin.named_parameters() if p.grad is not None}
    typical = float(sum(grads.values())) / max(len(grads), 1)
    squares = collections.Counter()
    for name, norm in grads.items():
        squares[name.rpartition(".")[0]] += float(norm) ** 2
    layers = {name: squares[name.rpartition(".")[0]] ** 0.5 for name in grads}
    floors = {
        f"gradient of {name}": layer if 1e-3 * typical < layer < typical else typical
        for name, layer in layers.items()
    }
    return floors | {name: 0.01 for name, _ in twin.named_buffers()}


def assert_same_state(model, twin, tolerance=TOLERANCE):
    """Compares gradients and buffers."""
    assert_results_match(state_of(model), state_of(twin), tolerance, floors_of(twin))


def assert_step_matches(
    model,
    *inputs,
    twin=None,
    run=None,
    twin_run=None,
    tolerance=TOLERANCE,
    grad_layout=None,
    then_eval=False,
    deep=False,
):
    """One forward and backward, through `run` if given. Returns the outputs.

    A `deep` network's error may reach a few times that of plain PyTorch in float32.
    """
    twin = plain_twin(model) if twin is None else twin
    plain = plain_twin(model, torch.float32) if deep else None
    seed = int(torch.randint(1 << 30, ()))

    def step(module, run, inputs):
        module.zero_grad()
        inputs = [x.detach().requires_grad_() for x in inputs]
        outputs, _ = take_step(run, inputs, seed, grad_layout or torch.contiguous_format)
        results = numbered("output", outputs) | state_of(module)
        if then_eval:
            with torch.no_grad():
                results["output in eval"] = module.eval()(*inputs)
        return outputs, results | numbered("input gradient", [x.grad for x in inputs])

    outputs, found = step(model, model if run is None else run, inputs)
    _, expected = step(twin, twin_run or twin, [x.cpu().double() for x in inputs])
    eager = step(plain, plain, [x.cpu() for x in inputs])[1] if deep else None
    assert_results_match(found, expected, tolerance, floors_of(twin), eager)
    return outputs


def convs_left_in_a_checked_step(model, x, deep=False):
    """Trains and evaluates against plain. Gives the weight shapes of the convs left to PyTorch."""
    for norm in randomise(model).modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 0.9
    profile = torch.autograd.profiler.profile(record_shapes=True)
    assert_step_matches(model.to(x.device).train(), x, then_eval=True, deep=deep)
    with profile:
        model.train()(x), model.eval()(x)
    events = profile.function_events
    return [tuple(e.input_shapes[1]) for e in events if e.name == "aten::convolution"]


@contextlib.contextmanager
def recorded_ops():
    """Yields a list that holds, afterwards, the name of each op that PyTorch ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events]


def plain_convs(function, *inputs):
    """How many convs a call leaves to PyTorch."""
    function(*inputs)  # A capture runs convs too, on fake tensors.
    with recorded_ops() as names:
        function(*inputs)
    return names.count("aten::convolution")


def chains_of(model, x):
    """For each chain that runs fused, the names of its convs."""
    return [part.convs for part in sk.explain(model, x).parts if part.fused]


def chains_run_by(model):
    """The chains that have run fused in the model itself, which takes no new capture to tell."""
    graphs = (graph for forward in forwards_in(model) for graph in forward.graphs)
    return [segment for graph in graphs for segment in graph.match.segments if segment.fused]


def captures_of(model):
    return sum(forward.captures.count for forward in forwards_in(model) if forward.captures)
