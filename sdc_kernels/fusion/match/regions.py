"""Describes a stretch of steps as a chain."""

import dataclasses
from typing import Any

from torch import fx

from ...chain.building import merged
from ...chain.ops import Gather, Link
from .steps import Step
from .views import is_whole


class Region:
    def __init__(self, steps: list[Step]) -> None:
        self.steps, inside = steps, set(steps)
        self.nodes = [part.node for step in steps for part in (*step.preludes, step)]
        own = set(self.nodes)
        wanted = {node for node in own if not own.issuperset(node.users)}
        # A view that leaves the region is made in PyTorch afterwards, so it aliases as before.
        for step in reversed(steps):
            if step.node in wanted and step.returns:
                wanted.add(step.returns.node)
            elif step.node in wanted and step.lazy:
                wanted.update(step.node.all_input_nodes)
        self.afterwards = [s for s in steps if s.node in wanted and (s.lazy or s.returns)]

        self.acting = [step for step in steps if step.links]
        held = [s.base if s in inside else s for step in self.acting for s in step.sources]
        self.inputs = list(dict.fromkeys(s for s in held if s not in inside and not s.mask))
        self.dropouts = [step for step in self.acting if step.drops]
        """Their masks are the chain's last inputs."""
        given = [*self.inputs, *(step.sources[1] for step in self.dropouts)]
        self._first, self._links = len(given), list[Link]()
        self.values = {step: value for value, step in enumerate(given)}
        """The chain's value for each step, or one of the same shape."""
        own_values = {step: self._link(step) for step in self.acting}
        # Results that nobody reads are outputs too, so that executors meet no loose ends.
        used = {source for link in self._links for source in link.sources}
        made = [step for step in self.acting if not step.in_place]
        self.outputs = [s for s in made if s.node in wanted or self.values[s] not in used]
        widths = [step.channels or 1 for step in given]
        self.chain, renamed = merged(widths, self._links, [self.values[s] for s in self.outputs])
        self.values = {step: renamed[value] for step, value in self.values.items()}
        self.link_of = {step: renamed[value] - self._first for step, value in own_values.items()}
        self.overwrites = [
            (renamed[value], renamed[self._links[value - self._first].sources[0]])
            for step, value in own_values.items()
            if step.in_place and len(step.sources) > 1 and not step.dtype
        ]
        """Where dtypes are unknown, the values of ``a += b`` and the like, and of their ``a``."""
        users = {}
        for step, value in own_values.items():
            for role in step.tensors:
                back = len(step.links) - 1 if role == "weight" else 0
                users[renamed[value - back] - self._first, role] = step
        self.users = [users[slot] for slot in self.chain.slots]
        """For each of the chain's slots, the step that reads it."""
        self.tensors = [users[slot].tensors[slot.role] for slot in self.chain.slots]
        running = {self.link_of[step]: step.running for step in self.acting if step.running}
        self.norms = [running[link] for link in self.chain.batch_normed]

    def _append(self, link: Link) -> int:
        self._links.append(link)
        return self._first + len(self._links) - 1

    def _value(self, step: Step) -> int:
        if step not in self.values and step.view:
            value, order = self.values[step.view.base], tuple(step.view.channels.tolist())
            is_same = is_whole(step)
            self.values[step] = value if is_same else self._append(Link(Gather(order), (value,)))
        return self.values[step]

    def _link(self, step: Step) -> int:
        values = list(map(self._value, step.sources))
        for link in step.links:
            sources = tuple(values[source] for source in link.sources)
            values.append(self._append(dataclasses.replace(link, sources=sources)))
        self.values[step.returns or step] = values[-1]
        return values[-1]

    @property
    def arguments(self) -> list[fx.Node | None]:
        """Inputs, tensors, three buffers for each of ``norms``, then all else that is read."""
        first = [*self.inputs, *self.tensors, *(s for norm in self.norms for s in norm[:3])]
        nodes: list[Any] = [step and step.node for step in first]
        known = {*nodes, *self.nodes}
        reads = (read for node in self.nodes for read in node.all_input_nodes)
        return [*nodes, *dict.fromkeys(read for read in reads if read not in known)]

    def convs_reading(self, input: Step) -> list[int]:
        """The links whose convs PyTorch would run on that very tensor."""
        convs = (s for s in self.acting if s.conv and s.axes == "nchw" and not s.preludes)
        return [self.link_of[conv] for conv in convs if conv.sources[0] is input]
