"""``freeze``: a snapshot of a model for inference."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..copying import Example, KeepOut, private_copy
from ..torch_private import convert_tensors, without_compile_wrapper
from .capture.guard import CodeGuard
from .capture.reader import is_known_throughout
from .forward import forward_of
from .install import check_model, install_throughout, unfuse
from .ownership import is_wrapped
from .running import Replays


def _needs_grad(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, tuple | list | dict) and any(map(_needs_grad, items))


class FrozenModel(nn.Module):
    """Called like the model that it was made from.

    Its copy of the model is no child, so no optimiser, ``train`` or state dict can reach it.
    """

    _model: nn.Module
    _fold: bool

    def __init__(self, snapshot: nn.Module, fold: bool) -> None:
        super().__init__()
        self.training = False
        vars(self).update(_model=snapshot, _fold=fold)
        self._fuse_afresh()

    def _fuse_afresh(self) -> None:
        model = self._model
        install_throughout(unfuse(model), frozen=self._fold)
        self._is_wrapped = is_wrapped(model) or type(model).__call__ is not nn.Module.__call__
        if self._fold and not self._is_wrapped and (forward := forward_of(model)):
            forward.replays = Replays(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 stored only the model.
        nn.Module.__init__(self)
        forward = forward_of(state["_model"])
        vars(self).update({"training": False, "_fold": bool(forward and forward.frozen)} | state)
        self._fuse_afresh()

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves ``to``, ``half`` and the like."""
        convert_tensors(self._model, fn)
        self._fuse_afresh()
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = self._model if self._is_wrapped else self._model.forward
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        if any(map(_needs_grad, (*args, *kwargs.values()))):
            raise RuntimeError(
                "a frozen model is for inference only, but an input requires a gradient; "
                "detach the input, or use sdc_kernels.fuse for training"
            )
        with torch.no_grad():  # Dynamo would capture each grad mode separately.
            return run(*args, **kwargs)

    def extra_repr(self) -> str:
        return type(self._model).__name__


def model_inside(model: nn.Module) -> nn.Module:
    """The model without what ``torch.compile`` or ``freeze`` may have put around it."""
    check_model(model)
    model = without_compile_wrapper(model)
    return model._model if isinstance(model, FrozenModel) else model


def _snapshot_of(model: nn.Module) -> nn.Module:
    snapshot = unfuse(private_copy(model))
    if any(map(nn.parameter.is_lazy, [*snapshot.parameters(), *snapshot.buffers()])):
        raise ValueError("a lazy layer has no weights yet; call the model once before freezing it")
    snapshot.requires_grad_(False)
    snapshot.eval()  # Returns None where a model overrides ``train`` and returns nothing.
    return snapshot


def _keeps_its_weights(model: nn.Module, snapshot: nn.Module, example: Example) -> bool:
    """Rehearses on another copy, which raises ValueError if copies are tied to the model."""
    if is_known_throughout(snapshot) and not is_wrapped(snapshot):
        return True
    twin = _snapshot_of(model)
    with KeepOut(model):
        example.run(twin)
    return all(
        a.is_meta or a.layout != torch.strided or torch.equal(a, b)
        for tensors in (nn.Module.parameters, nn.Module.buffers)
        for a, b in zip(tensors(snapshot), tensors(twin), strict=False)
    )


@torch.no_grad()
def freeze(model: nn.Module, example_input: Any = (), **keywords: Any) -> FrozenModel:
    """Returns a module that computes what ``model.eval()`` does now, with BatchNorm folded.

    The model is left untouched, and later changes to it do not reach the result. The example
    prepares the first real call; other batch and image sizes work too.
    """
    model, example = model_inside(model), Example(example_input, keywords)
    snapshot = _snapshot_of(model)
    # A forward that changes its own weights, as by clipping them, must go on reading them.
    fold = _keeps_its_weights(model, snapshot, example)
    frozen = FrozenModel(snapshot, fold)
    example.run(snapshot)
    forward = forward_of(snapshot)
    if forward and forward.replays and forward.replays.known and forward.replays.is_unchanged:
        return frozen
    # The example may have left a trace, so only what Dynamo captured carries over.
    fresh = FrozenModel(_snapshot_of(model), fold)
    for used, new in zip(snapshot.modules(), fresh._model.modules(), strict=False):
        if (before := forward_of(used)) and before.captures and (after := forward_of(new)):
            after.captures = before.captures
            after.captures.guard = CodeGuard(new)
    return fresh
