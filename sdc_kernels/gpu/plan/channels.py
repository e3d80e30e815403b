"""Index tables that undo Gathers, so that a kernel reads each channel where it is stored."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

Origins = Sequence[tuple[int, int]]


class Strand(NamedTuple):
    """Channels of an op for which each source comes from one stored value, none of them twice."""

    positions: tuple[int, ...]
    values: tuple[int, ...]
    """For each source."""
    channels: tuple[tuple[int, ...], ...]
    """For each source, its value's channel at each position."""


def strands(sources: Sequence[Origins]) -> list[Strand]:
    found = collections.defaultdict(list)
    seen: collections.Counter[tuple[int, tuple[int, int]]] = collections.Counter()
    for position, origins in enumerate(zip(*sources, strict=True)):
        # A repeated channel starts another strand, or two programs would write its gradient.
        repeats = tuple(seen[use] for use in enumerate(origins))
        seen.update(enumerate(origins))
        found[tuple(value for value, _ in origins), repeats].append(position)
    return [
        Strand(tuple(positions), values, tuple(tuple(s[p][1] for p in positions) for s in sources))
        for (values, _), positions in found.items()
    ]


def by_group(strand: Strand, groups: int, group_in: int) -> tuple[int, list[int], list[int]]:
    """The width, channels and columns of a ``GemmSource``."""
    members: list[list[tuple[int, int]]] = [[] for _ in range(groups)]
    for position, channel in zip(strand.positions, strand.channels[0], strict=True):
        members[position // group_in].append((channel, position % group_in))
    width = max(map(len, members))
    rows = [pair for own in members for pair in sorted(own) + [(-1, 0)] * (width - len(own))]
    return width, [channel for channel, _ in rows], [column for _, column in rows]


def run_length(entries: Sequence[int], longest: int) -> int:
    """The most, of ``longest`` and its halves, that ``Runs`` may say of a table. Padding counts."""
    starts = entries[::longest]
    runs = [-1 if start < 0 else start + i for start in starts for i in range(longest)]
    if runs == list(entries) and all(start < 0 or start % longest == 0 for start in starts):
        return longest
    return run_length(entries, longest // 2)


@functools.cache
def on_device(entries: tuple[int, ...], device: torch.device) -> Tensor:
    """Never freed, since a captured CUDA graph may outlive the plan that it was made from."""
    # On a thread of its own, the table stays out of the memory pool of torch.compile's graphs.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tensor, entries, dtype=torch.int32, device=device).result()


def table(entries: Sequence[int], device: torch.device) -> Tensor | None:
    """None stands for 0, 1, 2 and so on."""
    entries = tuple(entries)
    return None if entries == tuple(range(len(entries))) else on_device(entries, device)
