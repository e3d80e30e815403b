"""Captures any other forward with TorchDynamo, whole or not at all.

Only a small entry function of ours is ever compiled, and each module has its own. So no user's
code object gets a cache, and no two models share a limit.
"""

import contextlib
import contextvars
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from ... import torch_private
from ..ownership import OWNER, owner_finder
from .blind_spots import TANGLED, check_graph, drop_idle_switches
from .common import MISSED, Captured, Finish, Obstacle
from .guard import CodeGuard
from .reader import LEAVES

CAPTURES_KEPT = 16
_serials = itertools.count()
_attempt = contextvars.ContextVar[tuple[nn.Module, Finish] | None]("attempt", default=None)


class _Ready(Exception):
    """Ends a capture before its graph runs, so that no error of the forward's is taken for ours."""


def mark_owners(graph: fx.Graph, outer: Sequence[nn.Module] = ()) -> None:
    """Call while Dynamo is capturing. ``outer`` are the modules around the captured frame."""
    stack_of, find_owner = torch_private.Translation().module_stacks(), owner_finder()
    for node in graph.nodes:
        node.meta[OWNER] = find_owner([*outer, *stack_of(node)])


def _entry(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISSED
    return type(module).forward(module, *args, **kwargs)


def sdc_capture(graph_module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The back end. Dynamo keeps it and its result, so neither may hold the module."""
    (module, finish), graph = _attempt.get(), graph_module.graph  # type: ignore[misc]
    drop_idle_switches(graph)
    check_graph(graph, inputs)
    mark_owners(graph, [module])
    run = finish(Captured(graph, graph_module, inputs, torch_private.Translation().is_pure))

    def run_graph(*values: Any) -> Any:
        if _attempt.get():
            raise _Ready
        return run(*values)

    return run_graph


@contextlib.contextmanager
def _capturing(module: nn.Module, finish: Finish, with_symbols: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_attempt.reset, _attempt.set((module, finish)))
        stack.enter_context(torch_private.dynamo_settings(CAPTURES_KEPT + 1))
        # Dynamo's warnings advise on a torch.compile call that the user never made.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if with_symbols:  # A fake conv would guard the sizes at which PyTorch turns to these.
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        yield


def _obstacle_of(error: Exception) -> Obstacle:
    cause, frames = torch_private.cause_of_failure(error)
    if isinstance(cause, Obstacle) or TANGLED in str(cause):
        return cause if isinstance(cause, Obstacle) else Obstacle(TANGLED)
    what = str(cause).strip().partition("\n")[0]
    what = "it depends on a tensor's values" if "data-dependent" in what.lower() else what[:80]
    reason = f"Dynamo cannot capture its forward ({what}); move its convs into blocks"
    return Obstacle(reason, [(frame.filename, frame.lineno) for frame in frames])


class Captures:
    """The graphs that Dynamo has captured from one module."""

    def __init__(self, module: nn.Module) -> None:
        # Dynamo files the sizes that it has seen by name, and keeps its graphs in the globals.
        code = _entry.__code__.replace(co_name=f"forward{next(_serials)}")
        self._entry = types.FunctionType(code, dict(globals()))
        # The collector cannot see the cycle between a code object and its graphs.
        weakref.finalize(self._entry, torch_private.drop_captures, code).atexit = False
        self.run = torch_private.run_captured_only(self._entry)
        """Takes the module, ``args`` and ``kwargs``. Gives MISSED if no graph suits them."""
        self.count, self.guard = 0, CodeGuard(module)

    def add(self, module: nn.Module, args: Any, kwargs: dict[str, Any], finish: Finish) -> Any:
        """Raises an Obstacle, or gives MISSED, or the result of a forward that makes no graph."""
        torch.compiler.allow_in_graph(LEAVES)
        self.guard = CodeGuard(module)
        try:
            with _capturing(module, finish, with_symbols=self.count > 0):
                compiled = torch.compile(self._entry, backend=sdc_capture, fullgraph=True)
                if (result := compiled(module, args, kwargs)) is MISSED:
                    raise Obstacle("Dynamo is switched off")
        except _Ready:
            result = MISSED
        except Exception as error:
            raise _obstacle_of(error) from None
        self.count += 1
        return result
