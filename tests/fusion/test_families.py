"""`fuse` on torchvision's and timm's models."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from comparison import TOLERANCE, assert_close, relative_error
from families import FAMILIES, settled
from sklearn.datasets import load_sample_images
from twins import assert_step_matches, chains_of, chains_run_by, plain_convs, plain_twin

import sdc_kernels as sk

pytestmark = pytest.mark.usefixtures("never_loses")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_chains_are_exactly_the_model(name):
    """In float64, where a deep network cannot hide a misread layer behind its rounding."""
    x = torch.randn(3, 3, 33, 40).double()
    model = sk.fuse(settled(FAMILIES[name]().double(), x))
    with sk.use_backend("reference"):
        assert_step_matches(model, x, tolerance=1e-8)


def training_step(model, x):
    torch.manual_seed(0)
    y = model(x)
    y.square().sum().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return y, gradients, torch.cat([buffer.flatten() for buffer in model.buffers()])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_body_is_one_chain_and_trains_as_before(name):
    x = torch.randn(4, 3, 64, 48)
    plain = settled(FAMILIES[name](), x)
    model, exact = sk.fuse(copy.deepcopy(plain)), plain_twin(plain)
    with torch.no_grad():
        assert_close(model.eval()(x), exact.eval()(x.double()))
        assert len(chains_run_by(model)) == 1
        assert plain_convs(model, x) == 0

    expected = training_step(exact.train(), x.double())
    # One ReLU that rounds across zero moves the gradients of a deep network, fused or plain.
    bounds = 10 * TOLERANCE, 2e-2, TOLERANCE
    for found, wanted, bound in zip(training_step(model.train(), x), expected, bounds, strict=True):
        assert_close(found, wanted, tolerance=bound)


def test_timm_features_and_checkpointing():
    x = torch.randn(2, 3, 32, 32).double()
    features = timm.create_model("test_efficientnet", features_only=True).double()
    model = sk.fuse(timm.create_model("test_efficientnet", num_classes=5).double())
    with sk.use_backend("reference"):
        assert_step_matches(sk.fuse(features), x, tolerance=1e-8)
    model(x)
    model.set_grad_checkpointing()
    assert_step_matches(model, x, tolerance=1e-8)
    assert len(chains_of(model.float(), x.float())) > 1


def photographs():
    """Eight crops of scikit-learn's two photographs, labelled by the photograph."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    images = images.permute(0, 3, 1, 2) / 255
    crops = torch.cat([images[..., left : left + 427] for left in (0, 70, 140, 210)])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    crops = F.interpolate(crops, 224, mode="bilinear", antialias=True)
    return (crops - mean) / std, torch.arange(8) % 2


def fine_tuning_losses(model, x, labels):
    optimiser = torch.optim.SGD(model.train().parameters(), 1e-3, momentum=0.9)
    losses = []
    for _ in range(8):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.network
@pytest.mark.parametrize("name", ["mobilenetv2_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"])
def test_pretrained_models_on_photographs(name):
    plain, (x, labels) = timm.create_model(name, pretrained=True).eval(), photographs()
    model = sk.fuse(copy.deepcopy(plain))
    with torch.no_grad():
        logits, expected = model(x), plain_twin(plain)(x.double())
        assert plain_convs(model, x) == 0
        print(name, "logits", relative_error(logits, expected), relative_error(plain(x), expected))
    assert_close(logits, expected)
    assert_close(sk.freeze(plain, x)(x), expected)
    assert torch.equal(logits.argmax(1), expected.argmax(1))

    # Eight images make this chaotic, so the yardstick is plain float32's own distance from float64.
    exact = fine_tuning_losses(plain_twin(plain), x.double(), labels)
    ours, theirs = (fine_tuning_losses(network, x, labels) for network in (model, plain))
    print(name, "losses", relative_error(ours, exact), relative_error(theirs, exact))
    assert exact[-1] < exact[0] / 2
    assert_close(ours[0], exact[0])
    assert_close(ours, exact, tolerance=3 * relative_error(theirs, exact))
