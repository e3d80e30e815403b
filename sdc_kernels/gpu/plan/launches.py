"""What a planner makes: launches in order, over tensors known only by their place in a list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..records import leaves, map_leaves


@dataclass(eq=False)
class Buffer:
    """A range within one of the tensors that a program runs on."""

    dtype: torch.dtype
    size: int
    slot: int | None = None
    """Which tensor. None asks for scratch memory."""
    offset: int = 0
    """In bytes."""
    aligned: bool = True

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def buffers_in(arguments: tuple[Any, ...]) -> list[Buffer]:
    return list(dict.fromkeys(leaf for _, leaf in leaves(arguments) if isinstance(leaf, Buffer)))


class Size(int):
    """A kernel is compiled for which of ``DIVISORS`` divides it, so as to load whole vectors."""

    DIVISORS: tuple[int, ...] = ()

    @property
    def divisor(self) -> int:
        return next((each for each in self.DIVISORS if self % each == 0), 1)


class Area(Size):
    DIVISORS = 16, 4


class Channels(Size):
    """Only for channels-last maps."""

    DIVISORS = 8, 2


@dataclass(eq=False)
class Draft:
    """An argument that the planner may still revise."""

    argument: Any


class LaunchPlan(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    """For the kernel's remaining parameters, which are set at compile time."""

    def without_drafts(self) -> LaunchPlan:
        final = map_leaves(lambda x: x.argument if isinstance(x, Draft) else x, self.arguments)
        return self._replace(arguments=final)


class Fresh(NamedTuple):
    """A tensor that a program allocates."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format


class ProgramPlan(NamedTuple):
    launches: Sequence[LaunchPlan]
    fresh: Sequence[Fresh]
    """These follow the tensors that the program is given. The last is its scratch memory."""
