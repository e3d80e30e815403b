"""What the two ways to a graph share."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ...runtime.operands import ORDINARY

MISSED: Any = object()
"""Returned in place of a result where there is no graph for a call."""
_LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"


class Captured(NamedTuple):
    graph: fx.Graph
    attributes: nn.Module
    """Holds what the graph's ``get_attr`` nodes name."""
    inputs: Sequence[Any]
    """The values of its placeholders on this call."""
    is_pure: bool
    """The forward does nothing but run the graph and arrange its outputs."""


Finish = Callable[[Captured], Callable[..., Any]]
"""Makes the function that runs a graph."""
Frame = tuple[str, int]


class Obstacle(Exception):
    """Why a forward runs as written."""

    def __init__(self, reason: str, frames: Iterable[Frame] = ()) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location_in(frames)


def _width(x: Tensor) -> tuple[int, bool]:
    """With the device, since a GPU's chains are cut where its kernels lack an op."""
    return x.size(1) if x.dim() == 4 else -1, x.is_cuda


def signature_of(
    args: Any, kwargs: Any, tensors: list[Tensor], describe: Any = _width, constants: Any = ()
) -> Any:
    """None unless the arguments are just tensors, which join the list, and ``constants``."""

    def of(value: Any) -> Any:
        kind = type(value)
        if kind in ORDINARY and value.layout is torch.strided and not value.is_nested:
            # Dynamo's graph has one input for a tensor that is passed twice.
            is_repeat = constants and id(value) in map(id, tensors)
            tensors.append(value)
            return None if is_repeat else describe(value)
        if kind is tuple or kind is list:
            return None if None in (items := list(map(of, value))) else (kind, *items)
        return (kind, value) if kind in constants else None

    return (found := of((*args, *kwargs.values()))) and (found, *kwargs)


def frames_of(node: fx.Node) -> list[Frame]:
    """The files and lines that led to a node, outermost first."""
    found = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return [(file, int(line)) for file, line in found if not file.startswith(_LIBRARIES)]


def location_in(frames: Iterable[Frame]) -> str:
    """The innermost file and line that is neither PyTorch's nor ours."""
    theirs = [f"{file}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return theirs[-1] if theirs else ""
