"""Cuts a trace into regions, and describes each as a chain.

A region is a stretch of consecutive calls. Nothing is moved past a call that a chain cannot take,
so hooks, random draws and in-place changes keep their order.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..chain.ops import Activation, Chain, Gather, Link, Norm, Role, Sum
from .nodes import Node, Place, nodes_in


def _normed_module(node: Node) -> nn.BatchNorm2d | None:
    return node.args[0] if isinstance(node.action, Norm) and node.action.batch else None


class _Stretch:
    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}
        self.viewed: set[Node] = set()
        self.norms: set[nn.Module] = set()

    def takes(self, node: Node) -> bool:
        if node.view:
            return node.sources[0] in self.nodes or node.sources[0] is node.view.base
        if node.action is None:
            return node.lazy
        if node.in_place:
            # Nothing else may be able to see the change, since a chain makes a new tensor.
            target = node.sources[0]
            if target not in self.nodes or target.view or target in self.viewed:
                return False
        held = [s.base if s in self.nodes else s for s in node.sources]
        outside = [source for source in held if source not in self.nodes]
        return not any(source.flat for source in outside) and _normed_module(node) not in self.norms

    def add(self, node: Node) -> None:
        self.nodes[node] = None
        if node.view:
            self.viewed.add(node.view.base)
        if (norm := _normed_module(node)) is not None:
            self.norms.add(norm)


def exposed_nodes(nodes: Sequence[Node], result: Any) -> set[Node]:
    """The tensors whose gradient other code may ask for, as Grad-CAM does of a feature map."""
    exposed = set(nodes_in(result))
    for node in nodes:
        untraced = isinstance(node.function, nn.Module)
        if untraced or node.function in ("retain_grad", torch.autograd.grad):
            exposed.update(node.reads)
    return exposed


def drop_strays(nodes: Sequence[Node]) -> None:
    """Keeps out of chains the calls that suit any rank, unless something shows they act on maps.

    One activation of a vector would otherwise make the whole chain beside it run plain.
    """
    acting = [node for node in nodes if node.action is not None]
    on_maps: set[Node] = set()
    for node in acting:
        any_rank = isinstance(node.action, Activation | Sum | Gather)
        if not any_rank or node.channels or on_maps.intersection(node.sources):
            on_maps.add(node)
    for node in reversed(acting):
        if node in on_maps:
            on_maps.update(node.sources)
        else:
            node.action, node.obstacle = None, "its input is not known to be (N, C, H, W)"


def cut(nodes: Sequence[Node], exposed: set[Node]) -> Iterator[list[Node] | Node]:
    """Yields each longest stretch that a chain can take, and the single nodes between them."""
    stretch = _Stretch()
    for node in nodes:
        # Autograd would not see the share of a tensor's gradient that arises inside its own chain.
        read = node.sources[1:] if node.in_place else node.sources
        if any(source in exposed and source in stretch.nodes for source in read):
            yield list(stretch.nodes)
            stretch = _Stretch()
        if stretch.takes(node):
            stretch.add(node)
        else:
            yield list(stretch.nodes)
            yield node
            stretch = _Stretch()
    yield list(stretch.nodes)


class Region:
    """``wanted`` are the nodes that later calls, or the forward's caller, read."""

    def __init__(self, nodes: list[Node], wanted: set[Node]) -> None:
        self.nodes = nodes
        self._inside = set(nodes)
        # A view that leaves the region is made in PyTorch afterwards, so it aliases as before.
        wanted = wanted & self._inside
        for node in reversed(nodes):
            if node.lazy and node in wanted:
                wanted.update(node.reads)
        self.afterwards = [node for node in nodes if node.lazy and node in wanted]

        self._acting = [node for node in nodes if node.action is not None]
        held = [self._holder(source) for node in self._acting for source in node.sources]
        self.inputs = list(dict.fromkeys(node for node in held if node not in self._inside))
        read = (source for node in nodes for source in node.reads if source not in self._inside)
        self.arguments = list(dict.fromkeys([*self.inputs, *read]))
        """What the calls read from outside, starting with the chain's inputs."""

        self._links: list[Link] = []
        self._link_nodes: list[list[Node]] = []
        self._values = {node: value for value, node in enumerate(self.inputs)}
        for node in self._acting:
            self._link(node)
        # Results that nobody reads are outputs too, so that executors meet no loose ends.
        used = {source for link in self._links for source in link.sources}
        made = [node for node in self._acting if not node.in_place]
        self.outputs = [node for node in made if node in wanted or self._values[node] not in used]
        self.chain = self._merge([self._values[node] for node in self.outputs])

    def _holder(self, node: Node) -> Node:
        return node.base if node in self._inside else node

    def _append(self, link: Link, nodes: list[Node]) -> int:
        self._links.append(link)
        self._link_nodes.append(nodes)
        return len(self.inputs) + len(self._links) - 1

    def _value(self, node: Node) -> int:
        if node not in self._values and node.view:
            base, order = node.view.base, node.view.channels.tolist()
            value = self._values[base]
            if order != list(range(base.channels or 0)):
                value = self._append(Link(Gather(tuple(order)), (value,)), [])
            self._values[node] = value
        return self._values[node]

    def _link(self, node: Node) -> None:
        action, sources = node.action, tuple(map(self._value, node.sources))
        assert action is not None
        if isinstance(action, Norm):
            link = Link(Sum(), sources, norm=action)
        elif isinstance(action, Activation):
            link = Link(Sum(), sources, activation=action)
        else:
            link = Link(action, sources)
        self._values[node.sources[0] if node.in_place else node] = self._append(link, [node])

    def _merge(self, outputs: list[int]) -> Chain:
        """Folds each norm and activation into the link before it, if nothing else reads that."""
        first = len(self.inputs)
        readers = Counter([*outputs, *(s for link in self._links for s in link.sources)])
        renamed = list(range(first))
        links: list[Link] = []
        groups: list[list[Node]] = []
        for link, nodes in zip(self._links, self._link_nodes, strict=True):
            sources = tuple(renamed[source] for source in link.sources)
            index = sources[0] - first
            if (link.norm or link.activation) and index >= 0 and readers[link.sources[0]] == 1:
                host = links[index]
                full = host.activation or (host.norm and link.norm) or isinstance(host.op, Gather)
                if not full:
                    norm = link.norm or host.norm
                    links[index] = dataclasses.replace(host, norm=norm, activation=link.activation)
                    groups[index] += nodes
                    renamed.append(sources[0])
                    continue
            renamed.append(first + len(links))
            links.append(dataclasses.replace(link, sources=sources))
            groups.append(list(nodes))
        self._link_nodes = groups
        return Chain(first, tuple(links), tuple(renamed[value] for value in outputs))

    @property
    def places(self) -> list[Place]:
        """One for each of the chain's slots."""
        found: list[dict[Role, Place]] = [
            {role: place for node in nodes for role, place in node.tensors.items()}
            for nodes in self._link_nodes
        ]
        return [found[slot.link][slot.role] for slot in self.chain.slots]

    @property
    def norms(self) -> list[nn.BatchNorm2d]:
        modules = (_normed_module(node) for nodes in self._link_nodes for node in nodes)
        return [module for module in modules if module is not None]

    @property
    def layout_sources(self) -> list[frozenset[int] | None]:
        """For each output, the inputs that must be channels-last for PyTorch's result to be so.

        None where the calls make it NCHW in any case.
        """
        found: dict[Node, frozenset[int] | None] = {
            node: frozenset({index}) for index, node in enumerate(self.inputs)
        }
        for node in self.nodes:
            if not node.sources or node.in_place:
                continue
            first = node.sources[0]
            merges = first.view is not None and first.channels is None and bool(node.channels)
            deciding = node.sources if isinstance(node.action, Gather) else [first]
            parts = [part for source in deciding if (part := found.get(source)) is not None]
            picks = node.name == "getitem" and not node.view
            copies = node.name == "contiguous" or merges or picks or len(parts) < len(deciding)
            found[node] = None if copies else frozenset().union(*parts)
        return [found[node] for node in self.outputs]

    @property
    def overwrites(self) -> list[tuple[int, int]]:
        """The values of ``a += b`` and ``a *= b``, each with that of its ``a``."""
        links = enumerate(zip(self.chain.links, self._link_nodes, strict=True), self.chain.inputs)
        return [
            (value, link.sources[0])
            for value, (link, nodes) in links
            if len(link.sources) > 1 and nodes[0].in_place
        ]
