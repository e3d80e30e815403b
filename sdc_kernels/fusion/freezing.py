"""``freeze``: a snapshot of a model for inference."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .guard import has_hooks
from .install import check_model, fused_forward_of, install_throughout, unfuse


class _DetachingCopies(TorchFunctionMode):
    """Lets ``deepcopy`` take the results of a training step, wherever a model keeps them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def private_copy(model: nn.Module) -> nn.Module:
    """A deep copy, without the wrapper that ``torch.compile`` may have put around it."""
    check_model(model)
    with torch.inference_mode(False), _DetachingCopies():
        return copy.deepcopy(getattr(model, "_orig_mod", model))


def cloned_arguments(example_input: Any) -> list[Any]:
    """A tuple holds the forward's several arguments, as in ``torch.export``."""
    args = example_input if isinstance(example_input, tuple) else (example_input,)
    return [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]


def _needs_grad(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, tuple | list | dict) and any(map(_needs_grad, items))


class FrozenModel:
    """Called like the model that it was made from."""

    def __init__(self, model: nn.Module, fold: bool) -> None:
        self._model = unfuse(private_copy(model)).requires_grad_(False)
        self._model.eval()  # Returns None where a model overrides ``train`` and returns nothing.
        install_throughout(self._model, frozen=fold)
        if fold and (forward := fused_forward_of(self._model)):
            forward.is_sealed = not has_hooks(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # No parameter needs a gradient, so autograd records nothing unless an input does.
        if torch.is_grad_enabled() and any(map(_needs_grad, (*args, *kwargs.values()))):
            raise RuntimeError(
                "a frozen model is for inference only, but an input requires a gradient; "
                "detach the input, or use sdc_kernels.fuse for training"
            )
        return self._model(*args, **kwargs)


def _same_weights(model: nn.Module, twin: nn.Module) -> bool:
    return all(
        nn.parameter.is_lazy(a) or a.is_meta or a.layout != torch.strided or torch.equal(a, b)
        for tensors in (nn.Module.parameters, nn.Module.buffers)
        for a, b in zip(tensors(model), tensors(twin), strict=False)
    )


def freeze(model: nn.Module, example_input: Any) -> FrozenModel:
    """Returns a callable that computes what ``model.eval()`` does now, with BatchNorm folded.

    The model is left untouched, and later changes to it do not reach the result. The example is
    run once, so that the first real call is already fast; other batch and image sizes work too.
    """
    frozen = FrozenModel(model, fold=True)
    with torch.no_grad():
        frozen(*cloned_arguments(example_input))
    # A forward that changes its own weights, as by clipping them, must go on reading them.
    return frozen if _same_weights(model, frozen._model) else FrozenModel(model, fold=False)
