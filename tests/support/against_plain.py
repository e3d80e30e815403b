"""Compares a fused block or network with its plain self in float64."""

import copy

import torch
from harness import TOLERANCE, relative_error
from torch import nn

import sdc_kernels as sk


def _one_step(model, x, grad):
    """Everything that a training step and then an evaluation yield, by name."""
    x = x.clone().requires_grad_()
    y = model.train()(x)
    y.backward(grad.to(y))
    with torch.no_grad():
        results = {"output": y, "input gradient": x.grad, "eval output": model.eval()(x)}
    for name, module in model.named_modules():
        # Taken together, since the gradient of a shift ahead of batch statistics cancels to zero.
        if grads := [parameter.grad.flatten() for parameter in module.parameters(recurse=False)]:
            results[f"{name} gradients"] = torch.cat(grads)
        if isinstance(module, nn.BatchNorm2d):
            results[f"{name} statistics"] = torch.cat([module.running_mean, module.running_var])
            results[f"{name} count"] = module.num_batches_tracked
    return results


def assert_matches_plain(model, x, device="cpu", deep=False):
    """Returns the weight shapes of the convs that were left to PyTorch.

    A `deep` network's error may reach a few times that of plain PyTorch in float32.
    """
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, std=0.5)
            module.momentum = 0.9
    exact = sk.unfuse(copy.deepcopy(model)).double()
    with torch.no_grad():
        grad = torch.randn(exact.eval()(x.double()).shape)
    expected = _one_step(exact, x.double(), grad)
    eager = _one_step(sk.unfuse(copy.deepcopy(model)), x, grad) if deep else expected
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        found = _one_step(model.to(device), x.to(device), grad)

    for name, wanted in expected.items():
        error = relative_error(found[name], wanted)
        bound = max(TOLERANCE, 4 * relative_error(eager[name], wanted))
        assert error <= bound, f"{name} is off by {error:.2e}, over {bound:.2e}"
    events = profile.function_events
    return [tuple(e.input_shapes[1]) for e in events if e.name == "aten::convolution"]
