"""Puts a chain together from one op, norm or activation at a time."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from .ops import Activation, Chain, Gather, Link, Norm, Op, Sum


def link_for(action: Op | Norm | Activation, sources: tuple[int, ...]) -> Link:
    if isinstance(action, Norm):
        return Link(Sum(), sources, norm=action)
    if isinstance(action, Activation):
        return Link(Sum(), sources, activation=action)
    return Link(action, sources)


def _has_room(host: Link, guest: Link) -> bool:
    return not (host.activation or (host.norm and guest.norm) or isinstance(host.op, Gather))


def merged(inputs: int, links: Sequence[Link], outputs: Sequence[int]) -> tuple[Chain, list[int]]:
    """Folds each norm and activation into the link before it, if nothing else reads that.

    Also gives the chain's value for each of the original ones.
    """
    readers = Counter([*outputs, *(source for link in links for source in link.sources)])
    renamed = list(range(inputs))
    kept: list[Link] = []
    for link in links:
        sources = tuple(renamed[source] for source in link.sources)
        index = sources[0] - inputs
        follows = (link.norm or link.activation) and index >= 0 and readers[link.sources[0]] == 1
        if follows and _has_room(host := kept[index], link):
            norm = link.norm or host.norm
            kept[index] = dataclasses.replace(host, norm=norm, activation=link.activation)
            renamed.append(sources[0])
        else:
            renamed.append(inputs + len(kept))
            kept.append(dataclasses.replace(link, sources=sources))
    return Chain(inputs, tuple(kept), tuple(renamed[value] for value in outputs)), renamed
