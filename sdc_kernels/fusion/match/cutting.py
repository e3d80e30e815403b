"""Cuts a graph's steps into stretches of consecutive calls, each of which could be one chain.

Only asides may stand in a stretch's midst, so random draws and in-place changes keep their order.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

from ...chain.ops import Mean, Standardise, Sum
from .steps import Step, is_fixed

_HEAD = "chains take a classifier only in a frozen model"
_UNATTACHED = "no depthwise or grouped conv is on its branch, and PyTorch runs it well"
_AT_THE_EDGE = "it would gain nothing at the edge of a chain"


class _Stretch:
    def __init__(self, exposed: set[Step]) -> None:
        self.exposed = exposed
        self.steps: dict[Step, None] = {}
        self.viewed: set[Step] = set()
        self.read: set[Step] = set()
        self.stored: set[Step] = set()
        self.updated: set[Step] = set()
        self.batches: set[int] = set()
        self.folds: set[bool] = set()
        self.drops = False

    def can_wait_for(self, aside: Step) -> bool:
        """Whether the call may run before the steps so far."""
        if any(read in self.steps or read.origin in self.updated for read in aside.reads):
            return False
        return not ((aside.draws and self.drops) or (aside.writes and aside.origin in self.read))

    def _can_read(self, source: Step) -> bool:
        if source not in self.steps:
            can_unflatten = "p" not in source.axes or is_fixed(source.plane)
            return source.recasts not in self.steps and can_unflatten
        return not source.gate

    def takes(self, step: Step) -> bool:
        if step.view:
            source = step.sources[0]
            return (source in self.steps or source is step.view.base) and self._can_read(source)
        if not step.links:
            return step.lazy or step.returns is not None
        target = step.returns
        # Nothing else may be able to see a change in place, since a chain makes a new tensor.
        if target and (target not in self.steps or target.view or target in self.viewed):
            return False
        # Autograd would not see the share of a tensor's gradient that arises inside its own chain.
        if any(s in self.steps and s.origin in self.exposed for s in step.sources if s != target):
            return False
        # A mask follows the strides of its map, which only a chain's own maps are sure to fill.
        if step.drops and step.sources[0].base not in self.steps:
            return False
        # A chain reads its tensors before it starts, and updates statistics once it has run.
        stored, updated = _stored_by(step), _updated_by(step)
        sizes = (side for side in step.size if isinstance(side, Step))
        if any(s in self.steps for s in (*step.tensors.values(), *stored, *updated, *sizes)):
            return False
        if updated & self.stored or (stored | updated) & self.updated:
            return False
        if len(self.batches | _batch_of(step)) > 1:
            return False
        if len(self.folds | {tensor.held for tensor in step.tensors.values()}) > 1:
            return False  # A chain's tensors are folded all or none.
        return all(self._can_read(source) for source in step.sources if not source.mask)

    def add(self, step: Step) -> None:
        self.steps[step] = None
        self.read.update(read.origin for part in (*step.preludes, step) for read in part.reads)
        if step.view:
            self.viewed.add(step.view.base)
        elif step.links:
            self.stored |= _stored_by(step)
            self.updated |= _updated_by(step)
            self.batches |= _batch_of(step)
            self.folds.update(tensor.held for tensor in step.tensors.values())
            self.drops |= step.drops


def _stored_by(step: Step) -> set[Step]:
    return {tensor.origin for tensor in step.tensors.values()}


def _updated_by(step: Step) -> set[Step]:
    return {buffer.origin for buffer in step.running[:3] if buffer} if step.running else set()


def _batch_of(step: Step) -> set[int]:
    return set((step.hints or ())[:1])


def _stretches(
    steps: Sequence[Step], exposed: set[Step], barred: dict[Step, str]
) -> Iterator[list[Step] | Step]:
    stretch = _Stretch(exposed)
    for step in steps:
        computes_nothing = not step.links and (step.number is not None or step.returns)
        is_free = computes_nothing and not any(read in stretch.steps for read in step.reads)
        if is_free or step.node.op in ("placeholder", "get_attr"):
            continue
        fits = stretch.can_wait_for(step) if step.aside else stretch.takes(step)
        if step in barred or not fits:
            yield list(stretch.steps)
            stretch = _Stretch(exposed)
        if step.aside:
            continue
        if step not in barred and stretch.takes(step):
            stretch.add(step)
        else:
            yield step
    yield list(stretch.steps)


def is_anchor(step: Step) -> bool:
    """Whether it is worth a chain. Dense convs gain only from freezing, which folds their norms."""
    if not (conv := step.conv) or conv.linear:
        return False
    is_folded = step.tensors["weight"].held and step.axes == "nchw"
    return conv.groups > 1 or is_folded or step.owner.always_fused


def _reached(
    starts: list[Step], neighbours: dict[Step, list[Step]], passes: Callable[[Step], bool]
) -> set[Step]:
    found, pending = set(starts), list(starts)
    while pending:
        fresh = [step for step in neighbours[pending.pop()] if step not in found and passes(step)]
        found.update(fresh)
        pending += fresh
    return found


def _stays_on_its_branch(step: Step) -> bool:
    op = step.links[-1].op
    return not (isinstance(op, Mean) or (isinstance(op, Sum) and len(step.sources) > 1))


def _hangers_on(stretch: list[Step]) -> Iterator[tuple[Step, str]]:
    """The steps at either end that are better left to PyTorch, such as a transformer's layers."""
    acting = [step for step in stretch if step.links]
    anchors = [index for index, step in enumerate(acting) if is_anchor(step)]
    if not anchors:
        return
    earlier, later = (collections.defaultdict[Step, list[Step]](list) for _ in range(2))
    makers: dict[Step, Step] = {}
    for step in acting:
        for maker in filter(None, (makers.get(source.base) for source in step.sources)):
            earlier[step].append(maker)
            later[maker].append(step)
        makers[step.returns or step] = step
    convs = [step for step in acting if step.conv and not step.conv.linear]
    joined = _reached(convs, {step: earlier[step] + later[step] for step in acting}, bool)
    for end in acting, acting[::-1]:
        strays = itertools.takewhile(lambda step: step not in joined, end)
        yield from ((step, _AT_THE_EDGE) for step in strays)
    if acting[-1].drops:
        yield acting[-1], _AT_THE_EDGE

    grouped = [step for step in convs if step.conv and step.conv.groups > 1]
    near = set.union(*(_reached(grouped, way, _stays_on_its_branch) for way in (earlier, later)))
    maps = [index for index, step in enumerate(acting) if not step.pooled] + anchors
    first, last = min(maps), len(acting) if convs[0].tensors["weight"].held else max(maps)
    for index, step in enumerate(acting):
        is_dense = isinstance(step.links[0].op, Standardise) or (step.conv and step.conv.linear)
        if anchors[0] <= index <= anchors[-1] or step in near:
            continue
        if is_dense and not step.pooled:
            yield step, _UNATTACHED
        elif (is_dense or step.drops) and not first < index <= last:
            yield step, _HEAD if step.conv else _AT_THE_EDGE


def cut(steps: Sequence[Step], exposed: set[Step]) -> list[list[Step] | Step]:
    """Each longest stretch that a chain should take, and the single steps between them."""
    parts = list(_stretches(steps, exposed, {}))
    barred = dict(pair for part in parts if isinstance(part, list) for pair in _hangers_on(part))
    for step, reason in barred.items():
        step.obstacle = reason
    return list(_stretches(steps, exposed, barred)) if barred else parts
