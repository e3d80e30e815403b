"""Faults that users of similar libraries have met, each checked through the public API."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comparison import assert_close
from harness import LAYOUTS
from torch import nn
from twins import (
    assert_same_state,
    assert_step_matches,
    plain_convs,
    plain_twin,
    randomise,
    recorded_ops,
)

import sdc_kernels as sk
from sdc_kernels.functional import depthwise_conv2d, reorder_group_conv1x1
from sdc_kernels.fusion.forward import forward_of


@pytest.fixture
def randn(backend):
    return lambda *size: torch.randn(size).to(backend.device)


@pytest.fixture
def block(backend):
    def make(channels=6, out_channels=None, stride=1, groups=1):
        model = sk.SdcBlock(channels, out_channels or channels, stride, 1, groups)
        return randomise(model).to(backend.device)

    return make


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


@pytest.mark.parametrize("multiplier", range(1, 7))
def test_each_output_channel_reads_only_its_own_input(backend, randn, multiplier):
    layer, x = sk.DepthwiseConv2d(3, multiplier).to(backend.device), randn(2, 3, 5, 7)
    (y,) = assert_step_matches(layer, x)
    x[:, 1] += 1
    changed = (layer(x) != y).flatten(2).any(2).any(0)
    assert changed.tolist() == [k // multiplier == 1 for k in range(3 * multiplier)]


def test_stride_two_on_odd_and_even_sizes(randn, block):
    (y,) = assert_step_matches(block(8, 12, 2), randn(2, 8, 7, 10))
    assert y.shape == (2, 12, 4, 5)


@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_laid_out_unlike_the_input(randn, block, layout, grad_layout):
    x = randn(2, 6, 4, 5).contiguous(memory_format=layout)
    (y,) = assert_step_matches(block(), x, grad_layout=grad_layout)
    assert y.is_contiguous(memory_format=layout)


def test_gradient_with_no_strides(randn, block):
    model, x = block().eval(), randn(2, 6, 4, 5)
    twin = plain_twin(model)
    model(x).sum().backward(), twin(x.cpu().double()).sum().backward()
    assert_same_state(model, twin)


def test_sliced_unaligned_input(randn, block):
    x = randn(2, 9, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_step_matches(block(), x[:, 1:7])


@pytest.mark.parametrize(
    ("name", "groups", "order"),
    [
        ("groups", 0, range(12)),
        ("groups", 5, range(12)),
        ("order", 3, [0, *range(11)]),
        ("order", 3, range(1, 13)),
        ("order", 3, range(-1, 11)),
    ],
)
def test_bad_groups_or_permutation(randn, name, groups, order):
    with pytest.raises(ValueError, match=name):
        reorder_group_conv1x1([randn(2, 12, 3, 3)], randn(12, 4, 1, 1), order, groups)
    with pytest.raises(ValueError, match=name):
        sk.ReorderGroupConv1x1(12, 12, groups, order)


@pytest.mark.parametrize("training", [True, False])
def test_padding_is_zero_after_the_activation(backend, randn, training):
    layer = sk.SuccessiveDepthwiseConv2d(4, norm=True, activation="relu").to(backend.device)
    nn.init.constant_(layer.first.norm.bias, 3.0)
    assert_step_matches(layer.train(training), randn(2, 4, 5, 5))


@pytest.mark.parametrize("batch", [1, 3, 17, 33])
def test_spare_lanes_are_not_counted(randn, block, batch):
    assert_step_matches(block(4), randn(batch, 4, 4, 3))


def test_variance_survives_a_large_mean(backend, randn):
    norm, weight = nn.BatchNorm2d(4, momentum=1.0).to(backend.device), randn(4, 1, 3, 3).zero_()
    weight[:, :, 1, 1] = 1
    x = 100 + 0.1 * randn(8, 4, 12, 12)
    depthwise_conv2d(x, weight, norm=norm)
    assert ((norm.running_var / x.double().var((0, 2, 3)) - 1).abs() < 0.01).all()


def test_running_variance_is_unbiased(backend, randn):
    norm, x, weight = nn.BatchNorm2d(4, momentum=1.0), randn(2, 4, 1, 2), randn(4, 1, 3, 3)
    depthwise_conv2d(x, weight, norm=norm.to(backend.device))
    biased = depthwise_conv2d(x, weight).double().var((0, 2, 3), correction=0)
    assert_close(norm.running_var, biased * 4 / 3)


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}],
    ids=str,
)
def test_norm_options(backend, randn, options):
    layer = sk.SuccessiveDepthwiseConv2d(4, norm=True, activation="silu")
    layer.first.norm = randomise(nn.BatchNorm2d(4, **options))
    twin = plain_twin(layer.to(backend.device))
    for training in True, True, False:
        assert_step_matches(layer.train(training), randn(3, 4, 4, 5), twin=twin.train(training))
    assert plain_convs(layer, randn(3, 4, 4, 5)) == 0


def test_one_norm_in_eval(randn, block):
    model = block()
    norms_of(model)[1].eval()
    assert_step_matches(model, randn(3, 6, 4, 5))


def test_one_value_per_channel_in_training(randn, block):
    model, x = block(8), randn(1, 8, 1, 1)
    with pytest.raises(ValueError, match="more than 1 value") as theirs:
        plain_twin(model)(x.cpu().double())
    with pytest.raises(ValueError, match="more than 1 value") as ours:
        model(x)
    assert str(ours.value) == str(theirs.value)


def test_backward_leaves_a_shared_gradient_alone(randn, block):
    model, x, grad = block(), randn(2, 6, 4, 5).requires_grad_(), randn(2, 6, 4, 5)
    y, kept = model(x) + x, grad.clone()
    y.backward(grad, retain_graph=True)
    once = [tensor.grad.clone() for tensor in (x, *model.parameters())]
    y.backward(grad)
    assert torch.equal(grad, kept)
    for tensor, first in zip((x, *model.parameters()), once, strict=True):
        assert torch.equal(tensor.grad, 2 * first)


def test_two_forwards_before_either_backward(randn, block):
    model, inputs = block(), [randn(2, 6, 4, 5), randn(3, 6, 5, 4)]
    twin = plain_twin(model)
    for network, batches in (model, inputs), (twin, [x.cpu().double() for x in inputs]):
        for y in [network(x) for x in batches]:
            y.square().sum().backward()
    assert_same_state(model, twin)


def test_two_threads(backend, randn, block):
    if backend.interpreted:
        pytest.skip("Triton's interpreter keeps global state")
    model, inputs = block().eval(), [randn(17, 6, 16, 16), randn(17, 6, 16, 16)]

    def step(x):
        with sk.use_backend(backend.name):
            y = model(x)
            return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(step, inputs * 4))
    for found, alone in zip(together, list(map(step, inputs)) * 4, strict=True):
        assert all(map(torch.equal, found, alone))


@pytest.mark.parametrize("training", [True, False])
def test_empty_batch(randn, block, training):
    model, x = block(8).train(training), randn(0, 8, 4, 4)
    twin = plain_twin(model)
    y, expected = model(x), twin(x.cpu().double())
    assert y.shape == expected.shape
    y.sum().backward(), expected.sum().backward()
    assert_same_state(model, twin)
    assert depthwise_conv2d(x, randn(16, 1, 3, 3), stride=2).shape == (0, 16, 2, 2)


def test_relu_keeps_nan(backend, randn):
    layer = sk.SuccessiveDepthwiseConv2d(17, norm=True, activation="relu").eval()
    twin, x = plain_twin(layer.to(backend.device)), randn(2, 17, 5, 5)
    x[0, 16, 1, 1] = torch.nan
    for y, expected in zip(layer(x), twin(x.cpu().double()), strict=True):
        assert expected.isnan().any() and torch.equal(y.isnan().cpu(), expected.isnan())
        assert_close(y[1], expected[1])


@torch.no_grad()
def test_edited_weights_are_used(randn, block):
    model, x = block().eval(), randn(2, 6, 4, 5)
    weight, norm = next(model.parameters()), norms_of(model)[0]
    edits = [
        lambda: weight.mul_(2),
        lambda: weight.data.add_(0.1),
        lambda: setattr(weight, "data", torch.randn_like(weight)),
        lambda: norm.running_var.data.mul_(3),
        lambda: setattr(norm, "bias", nn.Parameter(torch.ones_like(norm.bias))),
    ]
    model(x)
    for edit in edits:
        edit()
        assert_close(model(x), plain_twin(model)(x.cpu().double()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_input_with_float_parameters(backend, randn, dtype):
    if backend.interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot compute in bfloat16")
    layer = sk.SuccessiveDepthwiseConv2d(4, norm=True, activation="silu").to(backend.device)
    run = torch.autocast(backend.device, dtype)(layer)
    tolerance = 4 * torch.finfo(dtype).eps
    outputs = assert_step_matches(layer, randn(4, 4, 6, 5).to(dtype), run=run, tolerance=tolerance)
    assert {y.dtype for y in outputs} == {dtype}
    kept = [*(p.grad for p in layer.parameters()), layer.first.norm.running_var]
    assert {tensor.dtype for tensor in kept} == {torch.float32}


def test_sync_batch_norm_conversion_keeps_its_norms_and_activations(randn, block):
    """With one process, SyncBatchNorm is BatchNorm. tests/test_distributed.py has two."""
    model, x = block(), randn(2, 6, 4, 5)
    model(x)
    twin, count = plain_twin(model), len(norms_of(model))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    with recorded_ops() as names:
        copy.deepcopy(model)(x)
    assert names.count("aten::batch_norm") == count
    assert_step_matches(model, x, twin=twin)


def test_the_first_call_updates_statistics_once(randn, block):
    model = block(5)
    assert_step_matches(model, randn(3, 5, 3, 7))
    assert {int(norm.num_batches_tracked) for norm in norms_of(model)} == {1}


def test_new_batch_sizes_are_not_traced_again(cpu_backend):
    model = sk.SdcBlock(6, 6, expansion=1)
    for batch in range(1, 65):
        assert model(torch.randn(batch, 6, 2, 2)).size(0) == batch
    assert len(forward_of(model).graphs) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compiled_strides_are_the_real_ones(backend, randn, layout):
    torch._dynamo.reset()
    layer = sk.DepthwiseConv2d(4, 2, norm=True, activation="silu").to(backend.device)
    x = randn(2, 4, 5, 3).contiguous(memory_format=layout)

    def with_strides(x):
        y = layer(x)
        return y, y.stride()

    def run(x):
        y, strides = torch.compile(with_strides, fullgraph=True, backend="aot_eager")(x)
        assert strides == y.stride()
        return y

    (y,) = assert_step_matches(layer, x, run=run)
    assert y.stride() == layer(x).stride()
