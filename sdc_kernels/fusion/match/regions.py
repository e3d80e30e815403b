"""Cuts a graph's steps into regions, and describes each as a chain.

A region is a stretch of consecutive calls. Nothing is moved past a call that a chain cannot take,
so random draws and in-place changes keep their order.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from ...chain.building import link_for, merged
from ...chain.ops import Conv, Gather, Link
from .steps import Step


class _Stretch:
    def __init__(self, exposed: set[Step]) -> None:
        self.exposed = exposed
        self.steps: dict[Step, None] = {}
        self.viewed: set[Step] = set()
        self.stored: set[Step] = set()
        self.updated: set[Step] = set()
        self.batches: set[int] = set()

    def takes(self, step: Step) -> bool:
        if step.view:
            return step.sources[0] in self.steps or step.sources[0] is step.view.base
        if step.action is None:
            return step.lazy or step.returns is not None
        target = step.returns
        # Nothing else may be able to see a change in place, since a chain makes a new tensor.
        if target and (target not in self.steps or target.view or target in self.viewed):
            return False
        # Autograd would not see the share of a tensor's gradient that arises inside its own chain.
        if any(s in self.steps and s.origin in self.exposed for s in step.sources if s != target):
            return False
        # A chain reads its tensors before it starts, and updates statistics once it has run.
        stored, updated = set(step.tensors.values()), _updated_by(step)
        if any(s in self.steps for s in stored | updated) or updated & self.stored:
            return False
        if (stored | updated) & self.updated or len(self.batches | _batch_of(step)) > 1:
            return False
        if len({tensor.held for tensor in stored | {*itertools.islice(self.stored, 1)}}) > 1:
            return False  # A chain's tensors are folded all or none.
        held = (s.base if s in self.steps else s for s in step.sources)
        return not any(source.flat for source in held if source not in self.steps)

    def add(self, step: Step) -> None:
        self.steps[step] = None
        if step.view:
            self.viewed.add(step.view.base)
        elif step.action is not None:
            self.stored.update(step.tensors.values())
            self.updated |= _updated_by(step)
            self.batches |= _batch_of(step)


def _updated_by(step: Step) -> set[Step]:
    return set(filter(None, step.running[:3])) if step.running else set()


def _batch_of(step: Step) -> set[int]:
    return set((step.hints or ())[:1])


def cut(steps: Sequence[Step], exposed: set[Step]) -> Iterator[list[Step] | Step]:
    """Yields each longest stretch that a chain can take, and the single steps between them."""
    stretch = _Stretch(exposed)
    for step in steps:
        computes_nothing = step.action is None and (step.number is not None or step.returns)
        is_free = computes_nothing and not any(read in stretch.steps for read in step.reads)
        if is_free or step.node.op in ("placeholder", "get_attr"):
            continue
        if not stretch.takes(step):
            yield list(stretch.steps)
            stretch = _Stretch(exposed)
        if stretch.takes(step):
            stretch.add(step)
        else:
            yield step
    yield list(stretch.steps)


class Region:
    def __init__(self, steps: list[Step]) -> None:
        self.steps, inside = steps, set(steps)
        self.nodes = [s.node for step in steps for s in (step.prelude, step) if s]
        own = set(self.nodes)
        wanted = {node for node in own if not own.issuperset(node.users)}
        # A view that leaves the region is made in PyTorch afterwards, so it aliases as before.
        for step in reversed(steps):
            if step.node in wanted and step.returns:
                wanted.add(step.returns.node)
            elif step.node in wanted and step.lazy:
                wanted.update(step.node.all_input_nodes)
        self.afterwards = [s for s in steps if s.node in wanted and (s.lazy or s.returns)]

        self.acting = [step for step in steps if step.action is not None]
        held = [s.base if s in inside else s for step in self.acting for s in step.sources]
        self.inputs = list(dict.fromkeys(step for step in held if step not in inside))
        self._links: list[Link] = []
        self.values = {step: value for value, step in enumerate(self.inputs)}
        """The chain's value for each step, or one of the same shape."""
        own_values = list(map(self._link, self.acting))
        # Results that nobody reads are outputs too, so that executors meet no loose ends.
        used = {source for link in self._links for source in link.sources}
        made = [step for step in self.acting if not step.in_place]
        self.outputs = [s for s in made if s.node in wanted or self.values[s] not in used]
        first = len(self.inputs)
        self.chain, renamed = merged(first, self._links, [self.values[s] for s in self.outputs])
        self.values = {step: renamed[value] for step, value in self.values.items()}
        self.link_of = {s: renamed[v] - first for s, v in zip(self.acting, own_values, strict=True)}
        slots = {(self.link_of[s], role): t for s in self.acting for role, t in s.tensors.items()}
        self.tensors = [slots[slot] for slot in self.chain.slots]
        running = {self.link_of[step]: step.running for step in self.acting if step.running}
        self.norms = [running[link] for link in self.chain.batch_normed]

    def _append(self, link: Link) -> int:
        self._links.append(link)
        return len(self.inputs) + len(self._links) - 1

    def _value(self, step: Step) -> int:
        if step not in self.values and step.view:
            base, order = step.view.base, step.view.channels.tolist()
            value = self.values[base]
            if order != list(range(base.channels or 0)):
                value = self._append(Link(Gather(tuple(order)), (value,)))
            self.values[step] = value
        return self.values[step]

    def _link(self, step: Step) -> int:
        assert step.action is not None
        link = link_for(step.action, tuple(map(self._value, step.sources)))
        value = self.values[step.returns or step] = self._append(link)
        return value

    @property
    def arguments(self) -> list[fx.Node | None]:
        """The chain's operands, three buffers for each of ``norms``, then all else that is read."""
        first = [*self.inputs, *self.tensors, *(s for norm in self.norms for s in norm[:3])]
        nodes: list[Any] = [step and step.node for step in first]
        known = {*nodes, *self.nodes}
        reads = (read for node in self.nodes for read in node.all_input_nodes)
        return [*nodes, *dict.fromkeys(read for read in reads if read not in known)]

    def convs_reading(self, input: Step) -> list[int]:
        """The links whose convs PyTorch would run on that very tensor."""
        convs = (s for s in self.acting if isinstance(s.action, Conv) and not s.prelude)
        return [self.link_of[conv] for conv in convs if conv.sources[0] is input]
