"""A rough model of the caches, for comparing one schedule with another.

The sizes are those of a typical server core rather than this machine's, so that a schedule, and
with it every bit of a result, depends only on the call, the instruction set and the thread count.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Choice = TypeVar("Choice")

L1_BYTES, L2_BYTES, L3_BYTES, L3_BYTES_PER_THREAD = 32 << 10, 1 << 20, 28 << 20, 3 << 20
L1_MISS, L2_MISS, L3_MISS = 0.2, 1.7, 4.0
"""Cycles per vector that arithmetic does not hide."""


def _missed(size: float, capacity: float) -> float:
    return min(max(size / capacity - 0.6, 0), 1)


def cycles_per_move(size: float, teams: int, team_size: int) -> float:
    """To read or write a vector, where each team keeps going over this many bytes."""
    return (
        L1_MISS * _missed(size / team_size, L1_BYTES)
        + L2_MISS * _missed(size / team_size, L2_BYTES)
        + L3_MISS * _missed(size * teams, max(L3_BYTES, L3_BYTES_PER_THREAD * teams * team_size))
    )


def cheapest(choices: Sequence[Choice], cycles: Callable[[Choice], float]) -> Choice:
    """Every choice gives right results, which the tests check by picking at random instead."""
    return min(choices, key=cycles)
