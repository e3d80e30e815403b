import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sdc_kernels as sk
from sdc_kernels import comparing
from sdc_kernels.cpu import executor
from sdc_kernels.fusion.forward import forwards_in
from sdc_kernels.runtime import measuring

pytestmark = pytest.mark.usefixtures("never_loses")


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(measuring, "MOST_ROUNDS", 1)


def network():
    expand = nn.Conv2d(4, 32, 1), nn.BatchNorm2d(32), nn.SiLU()
    filter = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.BatchNorm2d(32), nn.SiLU()
    return nn.Sequential(*expand, *filter, nn.Conv2d(32, 4, 1))


def images(size=8):
    return torch.randn(16, 4, size, size)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.body = function, network()

    def forward(self, x, **keywords):
        return self.function(self.body, x, **keywords)


def test_a_training_step_is_measured_and_nothing_is_touched():
    model, x = network(), images(32).requires_grad_()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = sk.compare(model, x)
    assert found.agrees and found.speedup == found.plain.seconds / found.fused.seconds
    for side in found.fused, found.plain:
        assert list(side.errors) == ["outputs", "gradients", "buffers"]
        assert all(0 < error < 1e-4 for error in side.errors.values())
    # Plain PyTorch keeps six wide tensors, and both sides hold an output and a gradient.
    wide = 8 * x.nbytes
    assert 6 * wide < found.plain.peak_bytes < 10 * wide
    assert 2 * x.nbytes < found.fused.peak_bytes < found.plain.peak_bytes
    assert "training step on cpu in float32" in str(found) and "peak memory" in str(found)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert x.grad is None and model[0].weight.grad is None and not forwards_in(model)
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_gradients_are_reported(monkeypatch):
    backward = executor.backward
    spoilt = lambda *args: [g if g is None else 1.1 * g for g in backward(*args)]  # noqa: E731
    monkeypatch.setattr(executor, "backward", spoilt)
    found = sk.compare(network(), images())
    assert found.agrees is False and "fused gradients are further" in found.conclusion
    assert found.fused.errors["gradients"] == pytest.approx(0.1, rel=1e-2)


@pytest.mark.parametrize("how", ["eval", "inference_mode", "frozen"])
def test_inference_has_no_gradients(how):
    model = network().train(how == "inference_mode")
    with torch.inference_mode(how == "inference_mode"):
        found = sk.compare(sk.freeze(model, images()) if how == "frozen" else model, images())
    assert found.agrees and list(found.fused.errors) == ["outputs"]


def test_autocast_applies_to_both_sides_but_not_to_float64():
    with torch.autocast("cpu"):
        found = sk.compare(network(), images())
    assert found.agrees and "bfloat16" in found.heading
    assert 1e-3 < found.plain.errors["outputs"] < 3e-2


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_counts_as_rounding_even_if_only_the_kernels_take_it(monkeypatch, allowed):
    forward = executor.forward
    rounding = lambda call, given, *rest: forward(call, [t.half().float() for t in given], *rest)  # noqa: E731
    monkeypatch.setattr(executor, "forward", rounding)
    monkeypatch.setattr(comparing, "_may_take_tf32", lambda device: allowed)
    model = network().eval()
    model[4].running_var.fill_(1e-4)
    assert sk.compare(model, images() + 30).agrees == allowed


def _noisy(body, x, depth):
    y = torch.dropout(body(x), 0.5, True) + torch.randn_like(x)
    y = torch.native_dropout(y, 0.2, True)[0] * torch.rand(len(x), 1, 1, 1, dtype=x.dtype)
    return {"y": y * x.new_empty(len(x), 1, 1, 1).uniform_() * depth, "label": y.argmax(1)}


@pytest.mark.filterwarnings("ignore:nothing in this")
def test_float64_gets_the_same_random_numbers():
    found = sk.compare(Around(_noisy), images(), depth=2)
    assert found.agrees and found.plain.errors["gradients"] < 1e-4


def test_a_model_with_a_reentrant_checkpoint():
    model = nn.ModuleDict()
    model.body = network()
    model.forward = lambda x: checkpoint(model.body, x, use_reentrant=True)
    assert sk.compare(model, images().requires_grad_()).agrees


def test_a_model_that_cannot_run_in_float64_is_still_timed():
    found = sk.compare(Around(lambda body, x: body(x.float())), images())
    assert found.agrees is None and "did not run in float64" in str(found)
    assert found.fused.seconds > 0 and not found.fused.errors


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        sk.compare(len, images())
    with pytest.raises(ValueError, match="lazy layer"):
        sk.compare(nn.LazyConv2d(4, 3), images())
    with pytest.raises(ValueError, match="returns no floating-point"):
        sk.compare(Around(lambda body, x: body(x).argmax()), images())
