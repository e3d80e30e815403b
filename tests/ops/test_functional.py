"""The three operations, as functions and as layers, against their PyTorch equivalents."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparison import as_list, assert_close
from harness import LAYOUTS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from twins import assert_same_state, assert_step_matches, plain_convs, randomise

import sdc_kernels as sk
from sdc_kernels.functional import (
    depthwise_conv2d,
    reorder_group_conv1x1,
    successive_depthwise_conv2d,
)


def assert_equivalent(function, definition, tensors, device="cpu"):
    ours = [t.detach().to(device).requires_grad_() for t in tensors]
    exact = [t.double().requires_grad_() for t in tensors]
    outputs, expected = as_list(function(*ours)), as_list(definition(*exact))
    grads = [torch.randn(y.shape) for y in expected]
    found = torch.autograd.grad(outputs, ours, [grad.to(device) for grad in grads])
    wanted = torch.autograd.grad(expected, exact, [grad.double() for grad in grads])
    for actual, right in zip([*outputs, *found], [*expected, *wanted], strict=True):
        assert_close(actual, right)


@pytest.mark.parametrize("stride", [1, 2])
def test_successive_depthwise(backend, stride):
    def definition(x, weight1, weight2, bias1, bias2):
        once = F.conv2d(x, weight1, bias1, stride, 1, groups=5)
        return once, F.conv2d(once, weight2, bias2, 1, 1, groups=5)

    tensors = [torch.randn(3, 5, 7, 6), *torch.randn(2, 5, 1, 3, 3), *torch.randn(2, 5)]
    function = lambda *t: successive_depthwise_conv2d(*t, stride=stride)  # noqa: E731
    assert_equivalent(function, definition, tensors, backend.device)


def test_depthwise_over_random_shapes_and_options(cpu_backend):
    @settings(max_examples=25)
    @given(
        size=st.tuples(
            st.integers(1, 18), st.integers(1, 9), st.integers(7, 12), st.integers(7, 9)
        ),
        multiplier=st.integers(1, 4),
        kernel=st.sampled_from([1, 3, 5, 7]),
        stride=st.integers(1, 2),
        padding=st.sampled_from([None, 0]),
        layout=st.sampled_from(LAYOUTS),
    )
    def check(size, multiplier, kernel, stride, padding, layout):
        torch.manual_seed(0)
        out, pad = size[1] * multiplier, kernel // 2 if padding is None else padding
        x = torch.randn(size).contiguous(memory_format=layout)
        assert_equivalent(
            lambda *t: depthwise_conv2d(*t, stride, padding),
            lambda *t: F.conv2d(*t, stride, pad, groups=size[1]),
            [x, torch.randn(out, 1, kernel, kernel), torch.randn(out)],
        )

    check()


def test_same_padding_puts_the_odd_pixel_last():
    assert_equivalent(
        lambda x, w: depthwise_conv2d(x, w, stride=(2, 2), padding="same"),
        lambda x, w: F.conv2d(F.pad(x, (1, 1, 0, 1)), w, stride=2, groups=2),
        [torch.randn(2, 2, 6, 7), torch.randn(2, 1, 3, 3)],
    )


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_reorder_group_conv(backend, form):
    order = torch.randperm(9).tolist()
    assert_equivalent(
        lambda a, b, w, bias: reorder_group_conv1x1([a, b], w, form(order), 3, bias),
        lambda a, b, w, bias: F.conv2d(torch.cat([a, b], 1)[:, order], w, bias, groups=3),
        [torch.randn(2, 4, 3, 5), torch.randn(2, 5, 3, 5), torch.randn(6, 3, 1, 1), torch.randn(6)],
        backend.device,
    )


def test_an_order_changed_in_place_is_noticed():
    x, weight, order = torch.randn(1, 4, 2, 2), torch.randn(2, 2, 1, 1), torch.arange(4)
    assert_close(reorder_group_conv1x1(x, weight, None, 2), F.conv2d(x, weight, groups=2))
    for _ in range(2):
        expected = F.conv2d(x[:, order], weight, groups=2)
        assert_close(reorder_group_conv1x1(x, weight, order, 2), expected)
        order.copy_(order.flip(0))


@pytest.mark.parametrize("training", [True, False])
def test_functions_take_norms_and_an_activation(backend, training):
    norms = randomise(nn.ModuleList(nn.BatchNorm2d(4) for _ in range(3))).train(training)
    exact, order = copy.deepcopy(norms).double(), torch.randperm(8).tolist()
    norms.to(backend.device)

    def function(x, w1, w2, w3):
        options = {"norm1": norms[0], "norm2": norms[1], "activation": "silu"}
        taps = successive_depthwise_conv2d(x, w1, w2, **options)
        return reorder_group_conv1x1(taps, w3, order, 2, norm=norms[2])

    def definition(x, w1, w2, w3):
        once = F.silu(exact[0](F.conv2d(x, w1, padding=1, groups=4)))
        twice = F.silu(exact[1](F.conv2d(once, w2, padding=1, groups=4)))
        return exact[2](F.conv2d(torch.cat([once, twice], 1)[:, order], w3, groups=2))

    tensors = [torch.randn(3, 4, 5, 4), *torch.randn(2, 4, 1, 3, 3), torch.randn(4, 4, 1, 1)]
    assert_equivalent(function, definition, tensors, backend.device)
    assert_same_state(norms, exact)


X, W, POINT = torch.zeros(2, 4, 5, 5), torch.zeros(4, 1, 3, 3), torch.zeros(4, 2, 1, 1)
BAD_CALLS = [
    ("x must be", lambda: depthwise_conv2d(X[0], W)),
    ("x must be a tensor", lambda: depthwise_conv2d(X.numpy(), W)),
    ("x must have a floating", lambda: depthwise_conv2d(X.long(), W)),
    ("x must be dense", lambda: depthwise_conv2d(X.to_sparse(), W)),
    ("weight must be", lambda: depthwise_conv2d(X, W[:3])),
    ("weight must be", lambda: depthwise_conv2d(X, W[..., :2])),
    ("weight must be", lambda: depthwise_conv2d(X, torch.zeros(4, 2, 3, 3))),
    ("weight is torch.float64", lambda: depthwise_conv2d(X, W.double())),
    ("weight is on meta", lambda: depthwise_conv2d(X, W.to("meta"))),
    ("bias must", lambda: depthwise_conv2d(X, W, torch.zeros(3))),
    ("stride must", lambda: depthwise_conv2d(X, W, stride=0)),
    ("stride must", lambda: depthwise_conv2d(X, W, stride=(1, 2))),
    ("stride must", lambda: depthwise_conv2d(X, W, stride=1.0)),
    ("padding must", lambda: depthwise_conv2d(X, W, padding=-1)),
    ("kernel 3 is larger", lambda: depthwise_conv2d(X[:, :, :2], W, padding=0)),
    ("activation must", lambda: depthwise_conv2d(X, W, activation="mish")),
    ("norm must", lambda: depthwise_conv2d(X, W, norm=nn.GroupNorm(2, 4))),
    ("norm2 must", lambda: successive_depthwise_conv2d(X, W, W, norm2=nn.BatchNorm2d(3))),
    ("weight2 must", lambda: successive_depthwise_conv2d(X, W, W[:2])),
    ("inputs must", lambda: reorder_group_conv1x1([], POINT, None, 2)),
    ("inputs of shapes", lambda: reorder_group_conv1x1([X[:, :2], X[:1, 2:]], POINT, None, 2)),
    ("weight must", lambda: reorder_group_conv1x1(X, POINT, None, 4)),
    ("order must list", lambda: reorder_group_conv1x1(X, POINT, [0, 1], 2)),
    ("order must", lambda: reorder_group_conv1x1(X, POINT, torch.arange(4.0), 2)),
    ("order must", lambda: reorder_group_conv1x1(X, POINT, torch.arange(4).view(2, 2), 2)),
    ("channels must", lambda: sk.DepthwiseConv2d(0)),
    ("multiplier must", lambda: sk.DepthwiseConv2d(4, multiplier=0)),
    ("activation must", lambda: sk.SuccessiveDepthwiseConv2d(4, activation="tanh")),
    ("order must list", lambda: sk.ReorderGroupConv1x1(4, 4, 2, [1, 0])),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[text for text, _ in BAD_CALLS])
def test_a_bad_argument_is_named(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


FULL = {"norm": True, "activation": "silu"}
LAYERS = {
    "depthwise": lambda: sk.DepthwiseConv2d(4, 3, stride=2, bias=True),
    "depthwise with norm": lambda: sk.DepthwiseConv2d(4, kernel_size=5, **FULL),
    "successive": lambda: sk.SuccessiveDepthwiseConv2d(4, stride=2),
    "successive with norms": lambda: sk.SuccessiveDepthwiseConv2d(4, **FULL),
    "shuffled": lambda: sk.ReorderGroupConv1x1(4, 6, 2, **FULL),
    "one group": lambda: sk.ReorderGroupConv1x1(4, 3, order=[2, 0, 3, 1], bias=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_plain_and_run_fused(backend, name):
    layer = randomise(LAYERS[name]()).to(backend.device)
    x = torch.randn(3, 4, 6, 5, device=backend.device)
    assert_step_matches(layer, x)
    assert plain_convs(layer.eval(), x) == 0
    assert plain_convs(sk.unfuse(layer), x) > 0


def test_layers_equal_the_functions():
    x, order = torch.randn(2, 4, 6, 5), torch.randperm(8)
    pair, project = (
        sk.SuccessiveDepthwiseConv2d(4, stride=2),
        sk.ReorderGroupConv1x1(8, 6, 2, order),
    )
    weights = pair.first.conv.weight, pair.second.conv.weight
    taps = successive_depthwise_conv2d(x, *weights, stride=2)
    expected = reorder_group_conv1x1(taps, project.conv.weight, order, 2)
    for y in project(pair(x)), project(list(pair(x))), project(*pair(x)):
        assert_close(y, expected)
    loaded = sk.ReorderGroupConv1x1(8, 6, 2, range(8))
    loaded(taps)
    loaded.load_state_dict(project.state_dict())
    assert_close(loaded(taps), expected)


def test_eager_use_imports_nothing_heavy():
    code = (
        "import sys, torch, sdc_kernels as sk;"
        "sk.SdcBlock(6, 6)(torch.randn(2, 6, 4, 4)).sum().backward();"
        "print([m for m in ('torch._dynamo', 'triton', 'timm', 'torchvision') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
