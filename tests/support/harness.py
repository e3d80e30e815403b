"""Compares an executor with the definition in float64."""

from typing import NamedTuple

import torch
from comparison import TOLERANCE, assert_results_match, numbered, take_step
from torch import nn

from sdc_kernels.chain import reference
from sdc_kernels.chain.shapes import slot_shape, value_shapes
from sdc_kernels.runtime.autograd import run_chain
from sdc_kernels.runtime.statistics import running_of

LAYOUTS = [torch.contiguous_format, torch.channels_last]


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        """Triton's interpreter is slow, so sweeps take fewer and smaller cases on it."""
        return self.name == "triton" and self.device == "cpu"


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

    step = int(torch.randint(1 << 30, ())), grad_layout or layout, unused_outputs
    running = list(map(running_of, norms))
    outputs, grads = take_step(lambda: run_chain(chain, ours, running), (), *step)
    definition, statistics = reference.run(chain, exact)
    take_step(lambda: definition, (), *step)
    with torch.no_grad():
        found = numbered("output", outputs) | numbered("inferred", run_chain(chain, ours))
    expected, floors = numbered("output", definition) | numbered("inferred", definition), {}
    for index, (mean, variance) in enumerate(statistics.split(widths, 1) if widths else ()):
        found |= {
            f"mean {index}": running[index].mean,
            f"variance {index}": running[index].variance,
        }
        expected |= {f"mean {index}": mean, f"variance {index}": variance}
        floors[f"mean {index}"] = float(variance.sqrt().norm())
    for index in trained if grads else ():
        name = f"gradient {index} ({roles[index]})"
        for results, leaf in (found, ours[index]), (expected, exact[index]):
            results[name] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        # Some gradients cancel to zero, such as that of a bias ahead of batch statistics.
        terms = max(float(grad.norm()) for grad in grads)
        if float(expected[name].norm()) < 0.1 * terms and roles[index] != "input":
            floors[name] = terms
    assert_results_match(found, expected, tolerance, floors)
