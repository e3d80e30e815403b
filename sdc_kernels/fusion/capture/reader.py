"""Reads the forwards of known modules without Dynamo, by running them on ``torch.fx`` proxies.

Known means ours, or a stock ``torch.nn`` layer, by exact type, unpatched and with no hook. Such
code reads only its own module, so a guard on the modules tells when to read it again.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ...runtime.operands import ORDINARY
from ...torch_private import BUFFERS, CHILDREN, PARAMETERS
from ..ownership import ADDED, OWNER, is_wrapped, owner_finder
from .common import Captured, Finish
from .guard import TreeGuard, methods_of

Class = TypeVar("Class", bound=type[nn.Module])
LEAVES: list[Callable[..., Any]] = []
_READ = {nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout2d}
_READ |= {nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.Upsample, nn.ChannelShuffle, nn.MaxPool2d}
_READ |= {nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.SiLU, nn.Sigmoid}
_READ |= {nn.Hardswish, nn.Hardsigmoid, nn.GELU, nn.LeakyReLU, nn.ELU, nn.GLU, nn.Dropout1d}
_READ |= {nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d}
_READ |= {nn.ZeroPad1d, nn.ZeroPad2d, nn.ConstantPad1d, nn.ConstantPad2d}
_READ |= {nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d}
"""The classes whose forwards are read. Any other stock layer is one node, which calls it."""


def known(cls: Class) -> Class:
    """Marks a class whose forward uses only its own settings, children and tensors."""
    _READ.add(cls)
    return cls


def leaf(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps a function of a tensor as one node in any graph, since it branches on sizes."""

    @functools.wraps(function)
    def whole(x: Any, *args: Any) -> Any:
        if isinstance(x, fx.Proxy):
            return x.tracer.create_proxy("call_function", whole, (x, *args), {})
        return function(x, *args)

    LEAVES.append(whole)
    return whole


def is_unpatched(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return isinstance(function, types.BuiltinFunctionType)
    home = function.__globals__
    is_trusted = home.get("__name__", "").startswith(("torch.", "sdc_kernels.", "sdc_models."))
    return is_trusted and function.__code__.co_filename == home["__file__"]


def is_known_throughout(root: nn.Module) -> bool:
    """The root's own hooks and wrappers run before its forward, so they do not count."""
    for module in root.modules():
        cls, own = type(module), vars(module)
        is_stock_layer = cls.__module__.startswith("torch.nn.modules.") and not own[CHILDREN]
        if not (cls in _READ or is_stock_layer) or (module is not root and is_wrapped(module)):
            return False
        if any(callable(value) and name not in ADDED for name, value in own.items()):
            return False
    classes = set(map(type, root.modules()))
    functions = [getattr(cls, name) for cls in classes for name in methods_of(cls)]
    functions += [f for name, f in vars(F).items() if name[0].islower() and callable(f)]
    tensors = [*root.parameters(), *root.buffers()]
    return all(map(is_unpatched, functions)) and ORDINARY.issuperset(map(type, tensors))


def _normalise(x: Tensor, ranks: tuple[int, ...], *args: Any) -> Tensor:
    mean, variance, scale, shift, training, momentum, eps, counter = args
    if x.dim() not in ranks:
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {x.dim()}D input)")
    if counter is not None:
        counter.add_(1)
        momentum = 1 / float(counter) if momentum is None else momentum
    return F.batch_norm(x, mean, variance, scale, shift, training, momentum or 0.0, eps)


@leaf
def batch_norm(x: Tensor, *args: Any) -> Tensor:
    """``BatchNorm2d``'s forward, on ``F.batch_norm``'s arguments and then the batch counter."""
    return _normalise(x, (4,), *args)


@leaf
def batch_norm1d(x: Tensor, *args: Any) -> Tensor:
    return _normalise(x, (2, 3), *args)


_NORMS = {nn.BatchNorm1d: batch_norm1d, nn.BatchNorm2d: batch_norm}


def _norm_forward(function: Callable[..., Tensor], norm: Any, x: Tensor) -> Tensor:
    tracks = norm.training and norm.track_running_stats
    running = (norm.running_mean, norm.running_var) if tracks or not norm.training else (None, None)
    training = norm.training or all(buffer is None for buffer in running)
    counter = norm.num_batches_tracked if tracks else None
    settings = training, norm.momentum, norm.eps
    return function(x, *running, norm.weight, norm.bias, *settings, counter)


class _Self:
    """What a known forward gets for its module and for each child."""

    def __init__(self, reader: _Reader, module: Any) -> None:
        self._reader, self._module = reader, module

    def __getattr__(self, name: str) -> Any:
        value, own = getattr(self._module, name), vars(self._module)
        if isinstance(value, Tensor) or name in own[PARAMETERS] or name in own[BUFFERS]:
            return self._reader.stored(self._module, name)
        if isinstance(value, types.MethodType):
            return functools.partial(value.__func__, self)
        return _Self(self._reader, value) if isinstance(value, nn.Module) else value

    def __iter__(self) -> Iterator[_Self]:
        return (_Self(self._reader, child) for child in self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reader, module, cls = self._reader, self._module, type(self._module)
        reader.stack.append(module)
        if cls in _READ:
            forward = (
                functools.partial(_norm_forward, _NORMS[cls]) if cls in _NORMS else cls.forward
            )
            result = forward(self, *args, **kwargs)
        else:
            call = lambda *args, **kwargs: module(*args, **kwargs)  # noqa: E731
            call.__name__ = cls.__name__
            result = reader.create_proxy("call_function", call, args, kwargs)
        reader.stack.pop()
        return result


class _Proxy(fx.Proxy):
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if isinstance(args[0], cls) else args[0][0]
        return first.tracer.create_proxy("call_function", function, args, kwargs or {})


class _Reader(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.stack: list[nn.Module] = []
        self.find_owner = owner_finder()
        self.inputs: list[Tensor | None] = []
        self.places: dict[tuple[nn.Module, str, str], fx.Proxy] = {}

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any) -> Any:
        """Leaves out the searches that fx makes for arguments of any kind, to start up sooner."""
        plain = lambda a: a.item() if isinstance(a, np.generic) else getattr(a, "node", a)  # noqa: E731
        args, kwargs = fx.node.map_aggregate((args, kwargs), plain)
        node = self.graph.create_node(kind, target, args, dict(kwargs), f"n{len(self.graph.nodes)}")
        node.meta[OWNER] = self.find_owner(self.stack)
        return _Proxy(node, self)

    def placeholder(self, value: Tensor | None, **meta: Any) -> fx.Proxy:
        self.inputs.append(value)
        node = self.graph.placeholder(f"input{len(self.inputs)}")
        node.meta.update(meta)
        return _Proxy(node, self)

    def argument(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.argument, value))
        channels = value.dim() == 4 and value.size(1)
        return self.placeholder(value, channels=channels, device=value.device.type)

    def stored(self, module: nn.Module, name: str) -> fx.Proxy | None:
        home = next(h for h in ("__dict__", PARAMETERS, BUFFERS) if name in getattr(module, h))
        tensor, place = getattr(module, home)[name], (module, home, name)
        if place not in self.places:
            weight = tensor if tensor is not None and tensor.dim() > 1 else None
            self.places[place] = self.placeholder(tensor, example_value=weight)
        return None if tensor is None else self.places[place]


class Reading(NamedTuple):
    signature: Any
    guard: TreeGuard
    run: Callable[..., Any]
    """Takes the arguments' tensors, then the guard's."""


def read(module: nn.Module, args: Any, kwargs: Any, signature: Any, finish: Finish) -> Reading:
    reader = _Reader()
    args, kwargs = reader.argument(args), {k: reader.argument(v) for k, v in kwargs.items()}
    reader.graph.output(reader.create_arg(_Self(reader, module)(*args, **kwargs)))
    run = finish(Captured(reader.graph, nn.Module(), reader.inputs, is_pure=True))
    for proxy in reader.places.values():
        proxy.node.meta.clear()  # A weight may be one call's own, as under functional_call.
    return Reading(signature, TreeGuard(module, list(reader.places)), run)
