"""Counts the multiply-adds of a plain model's convs and linear layers, module by module."""

import collections
import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .copying import Example, KeepOut

_TRANSPOSED = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d


class Census(KeepOut):
    """Runs ``twin``, a plain private copy of the model, and leaves hooks on it."""

    def __init__(self, model: nn.Module, twin: nn.Module, example: Example) -> None:
        super().__init__(model)
        self.macs = collections.Counter[tuple[str, str]]()
        """By a module's path and the function that it calls."""
        self.frames: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        """The files and lines that led to each module's first call, outermost first."""
        self._running = [""]
        for path, module in twin.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, path=path: self._enter(path))
                module.register_forward_hook(lambda *_: self._running.__delitem__(-1))
        # Keeping tensors for backward would take the memory that fusing is there to save.
        outlines = (lambda t: t.new_zeros(()).expand(t.shape)), (lambda outline: outline)
        with torch.autograd.graph.saved_tensors_hooks(*outlines), self:
            example.run(twin)

    def _enter(self, path: str) -> None:
        self._running.append(path)
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        self.frames.setdefault(path, frames[::-1])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (F.conv1d, F.conv2d, F.conv3d, F.linear, *_TRANSPOSED):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            places = (given["input"] if func in _TRANSPOSED else result).numel()
            each = given["weight"].shape[1:].numel()
            self.macs[self._running[-1], func.__name__] += places * each
        return result
