"""``freeze``: a snapshot of a model for inference."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .install import check_model, install_throughout, unfuse


def private_copy(model: nn.Module) -> nn.Module:
    """A deep copy, even of a model that holds on to results of its last training step."""
    check_model(model)
    held = (v for m in model.modules() for v in (*vars(m).values(), *m._buffers.values()))
    results = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    with torch.inference_mode(False):
        return copy.deepcopy(model, results)


def as_arguments(example_input: Any) -> tuple[Any, ...]:
    """A tuple holds the forward's several arguments, as in ``torch.export``."""
    return example_input if isinstance(example_input, tuple) else (example_input,)


def _needs_grad(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, tuple | list | dict) and any(map(_needs_grad, items))


class FrozenModel:
    """Called like the model that it was made from."""

    def __init__(self, model: nn.Module) -> None:
        self._model = unfuse(private_copy(model)).eval().requires_grad_(False)
        install_throughout(self._model, frozen=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # No parameter needs a gradient, so autograd records nothing unless an input does.
        if torch.is_grad_enabled() and any(map(_needs_grad, (*args, *kwargs.values()))):
            raise RuntimeError(
                "a frozen model is for inference only, but an input requires a gradient; "
                "detach the input, or use sdc_kernels.fuse for training"
            )
        return self._model(*args, **kwargs)


def freeze(model: nn.Module, example_input: Any) -> FrozenModel:
    """Returns a callable that computes what ``model.eval()`` does now, with BatchNorm folded.

    The model is left untouched, and later changes to it do not reach the result. The example is
    run once, so that the first real call is already fast; other batch and image sizes work too.
    """
    frozen = FrozenModel(model)
    with torch.no_grad():
        frozen(*as_arguments(example_input))
    return frozen
