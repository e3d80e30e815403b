"""Puts a chain together from one op, norm or activation at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .ops import Activation, Affine, Chain, Conv, Gather, Link, Norm, Op, Resize, Sum

Action = Op | Norm | Affine | Activation


def link_for(action: Action, sources: tuple[int, ...]) -> Link:
    if isinstance(action, Norm | Affine):
        return Link(Sum(), sources, norm=None if action == Affine() else action)
    if isinstance(action, Activation):
        return Link(Sum(), sources, activation=action)
    return Link(action, sources)


def _is_bare_sum(link: Link) -> bool:
    return isinstance(link.op, Sum) and not (link.norm or link.activation)


def _composed(first: Norm | Affine, then: Norm | Affine) -> Affine | None:
    """One affine for two, if each of their tensors can keep its role."""
    if not (isinstance(first, Affine) and isinstance(then, Affine)):
        return None
    if then.scale and (first.scale or first.shift or first.offset):
        return None
    if first.shift and (then.shift or then.factor != 1):
        return None
    numbers = first.factor * then.factor, first.offset * then.factor + then.offset
    return Affine(first.scale or then.scale, first.shift or then.shift, *numbers)


def _joined(host: Link, guest: Link) -> Link | None:
    """One link for two, where the guest only carries a norm or an activation."""
    if not isinstance(guest.op, Sum) or len(guest.sources) > 1 or isinstance(host.op, Gather):
        return None
    if _is_bare_sum(guest):
        return host
    norm = _composed(host.norm, guest.norm) if host.norm and guest.norm else host.norm or guest.norm
    if host.activation or (host.norm and not norm):
        return None
    return replace(host, norm=norm, activation=guest.activation, alpha=guest.alpha)


class _Links:
    """The links so far. No executor takes one that reads a channel twice, so none does."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.links: list[Link] = []
        self._serials = itertools.count()
        self._channels = list(map(self._fresh, widths))

    def _fresh(self, width: int) -> list[int]:
        return list(itertools.islice(self._serials, width))

    def append(self, link: Link) -> int:
        sources, read = [], list[int]()
        for source in link.sources:
            if read and not set(read).isdisjoint(self._channels[source]):
                source = self.append(Link(Sum(), (source,)))
            sources.append(source)
            read += self._channels[source]
        op, width = link.op, len(self._channels[sources[0]])
        if not isinstance(op, Gather):
            read = self._fresh(op.channels if isinstance(op, Conv) else width)
        elif op.order is not None:
            read = [read[index] for index in op.order if index < len(read)]
        self.links.append(replace(link, sources=tuple(sources)))
        self._channels.append(read)
        return len(self._channels) - 1


def merged(
    widths: Sequence[int], links: Sequence[Link], outputs: Sequence[int]
) -> tuple[Chain, list[int]]:
    """Joins each sum, norm and activation to the link before it, if nothing else reads that.

    ``widths`` are the inputs' channels, or 1 where unknown. Also gives the chain's value for each
    of the original ones, or for a partial sum, its first term.
    """
    inputs = len(widths)
    readers = Counter([*outputs, *(source for link in links for source in link.sources)])
    terms = {source for link in links if isinstance(link.op, Sum) for source in link.sources}
    partial: dict[int, tuple[int, ...]] = {}
    renamed, kept = list(range(inputs)), _Links(widths)
    for value, link in enumerate(links, inputs):
        given = tuple(term for source in link.sources for term in partial.get(source, [source]))
        link = replace(link, sources=tuple(renamed[source] for source in given))
        first, index = link.sources[0], link.sources[0] - inputs
        if _is_bare_sum(link) and value in terms and readers[value] == 1:
            partial[value] = given
        elif index >= 0 and readers[given[0]] == 1 and (both := _joined(kept.links[index], link)):
            kept.links[index] = both
        else:
            first = kept.append(link)
        renamed.append(first)
    return Chain(inputs, tuple(kept.links), tuple(renamed[value] for value in outputs)), renamed


def resized(chain: Chain, sizes: Mapping[int, tuple[int, int]]) -> Chain:
    """The chain with these sizes for the Resize of each of these links."""
    links = list(chain.links)
    for index, size in sizes.items():
        op = links[index].op
        assert isinstance(op, Resize)
        links[index] = replace(links[index], op=replace(op, size=size))
    return Chain(chain.inputs, tuple(links), chain.outputs)
