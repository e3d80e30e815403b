"""What a planner makes: launches in order, over tensors known only by their place in a list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..records import leaves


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


class Area(int):
    """A map's size. Kernels are compiled for whether 4 or 16 divides it, to load whole vectors."""

    @property
    def divisor(self) -> int:
        return 16 if self % 16 == 0 else 4 if self % 4 == 0 else 1


@dataclass(eq=False)
class Draft:
    """An argument that the planner may still revise."""

    argument: Any


class LaunchPlan(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    """For the kernel's remaining parameters, which are set at compile time."""

    def without_drafts(self) -> LaunchPlan:
        final = (each.argument if isinstance(each, Draft) else each for each in self.arguments)
        return self._replace(arguments=tuple(final))


class Fresh(NamedTuple):
    """A tensor that a program allocates."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format


class ProgramPlan(NamedTuple):
    launches: Sequence[LaunchPlan]
    fresh: Sequence[Fresh]
    """These follow the tensors that the program is given. The last is its scratch memory."""
