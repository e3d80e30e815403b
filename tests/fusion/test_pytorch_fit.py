"""A fused model inside the rest of PyTorch, against the plain model."""

import copy

import pytest
import torch
from comparison import assert_close
from torch import nn
from torch.autograd import forward_ad
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from twins import (
    Inverted,
    assert_same_state,
    assert_step_matches,
    plain_convs,
    plain_twin,
    randomise,
    small_network,
)

import sdc_kernels as sk
from sdc_kernels.cpu import executor

pytestmark = pytest.mark.usefixtures("never_loses")
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def model():
    return sk.fuse(small_network())


@pytest.fixture
def x():
    return torch.randn(4, 3, 6, 5)


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast(model, x, dtype):
    run = torch.autocast("cpu", dtype)(model)
    (y,) = assert_step_matches(model, x, run=run, tolerance=8 * torch.finfo(dtype).eps)
    assert y.dtype == dtype
    assert plain_convs(run, x) == 0


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_models(model, x, dtype, training):
    model(x)
    model, x = model.to(dtype).train(training), x.to(dtype)
    (y,) = assert_step_matches(model, x, tolerance=8 * torch.finfo(dtype).eps)
    assert {y.dtype, *(parameter.grad.dtype for parameter in model.parameters())} == {dtype}
    assert plain_convs(model, x) == 0


def test_gradcheck_in_float64():
    block, x = sk.fuse(randomise(Inverted(2))).double(), torch.randn(2, 2, 3, 2).double()
    weights = [w.requires_grad_() for w in torch.randn(2, 2, 1, 3, 3).double()]
    assert torch.autograd.gradcheck(block, x.requires_grad_())
    with sk.use_backend("reference"):
        assert torch.autograd.gradcheck(block, x)
        assert torch.autograd.gradgradcheck(block, x)
    assert torch.autograd.gradcheck(sk.functional.successive_depthwise_conv2d, (x, *weights))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(model, x, reentrant):
    twin = plain_twin(model)
    for network, batch in (model, x), (twin, x.double()):
        batch.requires_grad_()
        checkpoint(network, batch, use_reentrant=reentrant).square().sum().backward()
        checkpoint_sequential(network, 3, batch, use_reentrant=reentrant).square().sum().backward()
    assert_same_state(model, twin)


def test_frozen_parameters_and_norms_skip_their_gradients(model, x, monkeypatch):
    model(x)
    model[:2].requires_grad_(False).eval()
    model[2].filter[1].requires_grad_(False).eval()
    assert_step_matches(model, x)

    computed, backward = [], executor.backward

    def spy(*args):
        computed.extend(grads := backward(*args))
        return grads

    monkeypatch.setattr(executor, "backward", spy)
    model(x).sum().backward()
    trained = [parameter for parameter in model[:3].parameters() if parameter.requires_grad]
    assert sum(grad is not None for grad in computed) == len(trained)


def test_gradient_accumulation_and_an_optimiser_made_before_fusing(x):
    model = small_network()
    twin = plain_twin(model)
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, twin)]
    for network, optimiser in zip((sk.fuse(model), twin), optimisers, strict=True):
        for _ in range(3):
            optimiser.zero_grad()
            for half in x.to(network[-1].weight).chunk(2):
                network(half).square().mean().backward()
            optimiser.step()
    assert_same_state(model, twin)
    assert_close(model(x), twin(x.double()))


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(model, x, training):
    twin = plain_twin(model.train(training))
    with torch.inference_mode():
        assert_close(model(x.clone()), twin(x.double()))
    assert_step_matches(model, x, twin=twin)


def test_double_backward(model, x):
    twin = plain_twin(model)
    for network, batch in (model, x), (twin, x.double()):
        y = network(batch.requires_grad_())
        (slope,) = torch.autograd.grad(y.square().sum(), batch, create_graph=True)
        slope.square().sum().backward()
    assert_same_state(model, twin)


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).square().sum()

    grads = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return torch.cat([grad.flatten(1) for grad in grads.values()], 1)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def other_weights(model, x):
    halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
    y = torch.func.functional_call(model, halved, x)
    return torch.autograd.grad(y.square().sum(), next(model.parameters()))[0]


TRANSFORMS = {
    "per-sample gradients": per_sample_gradients,
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "batched gradients": lambda m, x: torch.autograd.functional.jacobian(m, x, vectorize=True),
    "forward mode": forward_mode,
    "functional_call": other_weights,
}


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 1, 3, 3))

    def forward(self, x):
        return sk.functional.depthwise_conv2d(x, self.weight, activation="silu").mean((2, 3))


@pytest.mark.parametrize("make", [small_network, Functions])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(x, name, make):
    model = sk.fuse(make()).eval()
    model(x)
    assert_close(TRANSFORMS[name](model, x), TRANSFORMS[name](plain_twin(model), x.double()))


def test_ema_copies(model, x):
    results = []
    for network, batch in (model, x), (plain_twin(model), x.double()):
        average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for _ in range(3):
            average.update_parameters(network)
            average.eval()(batch)
            network[1].filter[0].weight.data.add_(0.1)
        update_bn(batch.chunk(2), average)
        results.append((average, average(batch)))
    (fused, y), (_, expected) = results
    assert_close(y, expected)
    assert plain_convs(copy.deepcopy(fused), x) == 0
