"""Compares an executor with the definition in float64."""

import functools
from typing import NamedTuple

import torch
from torch import nn

from sdc_kernels.chain import reference
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.chain.shapes import slot_shape, value_shapes

TOLERANCE = 1e-5
LAYOUTS = [torch.contiguous_format, torch.channels_last]


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        """Triton's interpreter is slow, so sweeps take fewer and smaller cases on it."""
        return self.name == "triton" and self.device == "cpu"


def relative_error(actual, expected, floor=0.0):
    """The norm of the difference over the norm of `expected`, or over `floor` if that is more."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / max(float(expected.norm()), floor, 1e-30))


def assert_close(actual, expected, what="", tolerance=TOLERANCE, floor=0.0):
    error = relative_error(actual, expected, floor)
    assert error <= tolerance, f"{what} is off by {error:.2e}"


def random_operands(chain, sizes, layout=torch.contiguous_format):
    shapes = value_shapes(chain, sizes)
    operands = [torch.randn(size).contiguous(memory_format=layout) for size in sizes]
    for slot in chain.slots:
        tensor = torch.randn(slot_shape(chain, shapes, slot))
        if slot.role == "weight":
            tensor /= tensor[0].numel() ** 0.5
        elif slot.role in ("scale", "variance"):
            tensor = torch.rand_like(tensor) + 0.5
        elif slot.role == "shift":
            # A large one leaves a channel almost constant after its ReLU, and the next norm then
            # magnifies rounding past the tolerance, in eager PyTorch too.
            tensor *= 0.3
        operands.append(tensor)
    return operands


def assert_chain_matches(
    backend,
    chain,
    sizes,
    layout=torch.contiguous_format,
    grad_layout=None,
    operands=None,
    frozen=(),
    unused_outputs=(),
    tolerance=TOLERANCE,
):
    """Checks outputs, gradients and batch statistics. `frozen` lists operands with no gradient."""
    close = functools.partial(assert_close, tolerance=tolerance)
    operands = operands or random_operands(chain, sizes, layout)
    roles = ["input"] * chain.inputs + [slot.role for slot in chain.slots]
    trained = [i for i, r in enumerate(roles) if r not in ("mean", "variance") and i not in frozen]
    ours = [t.detach().to(backend.device) for t in operands]
    exact = [t.detach().double() for t in operands]
    for index in trained:
        ours[index].requires_grad_(), exact[index].requires_grad_()
    shapes = value_shapes(chain, sizes)
    widths = [shapes[chain.inputs + link].channels for link in chain.batch_normed]
    norms = [nn.BatchNorm2d(width, momentum=1.0, device=backend.device) for width in widths]

    outputs = run_chain(chain, ours, norms)
    expected, statistics = reference.run(chain, exact)
    with torch.no_grad():
        inferred = run_chain(chain, ours)
    for index, wanted in enumerate(expected):
        close(outputs[index], wanted, f"output {index}")
        close(inferred[index], wanted, f"output {index} under no_grad")
    for norm, (mean, variance) in zip(norms, statistics.split(widths, 1), strict=False):
        close(norm.running_mean, mean, "mean", floor=float(variance.sqrt().norm()))
        close(norm.running_var, variance, "variance")

    used = [i for i, y in enumerate(expected) if i not in unused_outputs and y.requires_grad]
    if not used:
        return
    layout = grad_layout or layout
    grads = [torch.randn(expected[i].shape).contiguous(memory_format=layout) for i in used]
    torch.autograd.backward([outputs[i] for i in used], [g.to(backend.device) for g in grads])
    torch.autograd.backward([expected[i] for i in used], [g.double() for g in grads])
    # Some gradients cancel to zero, such as that of a bias ahead of batch statistics. Their error
    # is measured against the size of the terms that were summed.
    floor = max(float(g.norm()) for g in grads)
    for index in trained:
        found, wanted = ours[index].grad, exact[index].grad
        wanted = torch.zeros_like(exact[index]) if wanted is None else wanted
        found = torch.zeros_like(wanted) if found is None else found
        cancels = float(wanted.norm()) < 0.1 * floor and roles[index] != "input"
        what = f"gradient {index} ({roles[index]})"
        close(found, wanted, what, floor=floor if cancels else 0.0)
