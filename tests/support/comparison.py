"""The one way in which tests compare a step of ours with the same step in float64."""

import torch

TOLERANCE = 1e-5
WORST_ELEMENT = 10
"""How many times the tolerance one element may be off, against the tensor's largest."""


def _difference(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return actual - expected, expected


def relative_error(actual, expected, floor=0.0):
    """The norm of the difference over the norm of `expected`, or over `floor` if that is more."""
    gap, expected = _difference(actual, expected)
    return float(gap.norm() / max(float(expected.norm()), floor, 1e-30))


def assert_close(actual, expected, what="", tolerance=TOLERANCE, floor=0.0):
    error = relative_error(actual, expected, floor)
    assert error <= tolerance, f"{what} is off by {error:.2e}, over {tolerance:.2e}"
    gap, expected = _difference(actual, expected)
    if gap.numel():
        worst = float(gap.abs().max()) / max(float(expected.abs().max()), floor, 1e-30)
        assert worst <= WORST_ELEMENT * tolerance, f"an element of {what} is off by {worst:.2e}"


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def take_step(run, inputs, seed, grad_layout=torch.contiguous_format, unused=()):
    """Runs forward and backward from one seed. Gives the outputs, and the gradients sent in."""
    torch.manual_seed(seed)
    outputs = as_list(run(*inputs))
    used = [y for index, y in enumerate(outputs) if index not in unused and y.requires_grad]
    grads = [torch.randn(y.shape) for y in used]
    grads = [g.contiguous(memory_format=grad_layout) if g.dim() == 4 else g for g in grads]
    torch.autograd.backward(used, [grad.to(y) for grad, y in zip(grads, used, strict=True)])
    return outputs, grads


def numbered(what, tensors):
    return {f"{what} {index}": tensor for index, tensor in enumerate(tensors)}


def assert_results_match(found, expected, tolerance=TOLERANCE, floors=None, eager=None):
    """Compares each named tensor by itself.

    Args:
        floors: By name, the size of the terms whose sum may have cancelled to nothing.
        eager: Plain PyTorch's results in our dtype. Ours may then be a few times as far off.
    """
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name] is None) == (wanted is None), name
        if wanted is not None:
            floor = (floors or {}).get(name, 0.0)
            theirs = relative_error(eager[name], wanted, floor) if eager else 0.0
            assert_close(found[name], wanted, name, max(tolerance, 4 * theirs), floor)
