"""Lays out a program's short-lived buffers in one tensor."""

from __future__ import annotations

from collections.abc import Sequence

from ...chain.analysis import lifetimes
from .launches import Buffer, LaunchPlan, buffers_in

_CACHE_LINE = 128
_LAST_TENSOR = -1


def padded(nbytes: int) -> int:
    return -(-nbytes // _CACHE_LINE) * _CACHE_LINE


def place_scratch(launches: Sequence[LaunchPlan]) -> int:
    """Gives each scratch buffer an offset, and returns the bytes that they take together.

    Buffers whose lifetimes do not overlap share memory.
    """
    lives = lifetimes(buffers_in(launch.arguments) for launch in launches)
    scratch = [buffer for buffer in lives if buffer.slot is None]
    placed: list[Buffer] = []
    for buffer in sorted(scratch, key=lambda buffer: -buffer.nbytes):
        rivals = [other for other in placed if lives[other].overlaps(lives[buffer])]
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset < buffer.offset + buffer.nbytes:
                buffer.offset = max(buffer.offset, padded(rival.offset + rival.nbytes))
        buffer.slot = _LAST_TENSOR
        placed.append(buffer)
    return max((padded(buffer.offset + buffer.nbytes) for buffer in placed), default=0)
