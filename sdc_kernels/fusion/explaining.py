"""``explain``: which parts of a model run fused, on what, and why the others do not."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..census import Census
from ..copying import Example, private_copy
from .capture.common import frames_of, location_in
from .forward import forwards_in
from .freezing import model_inside
from .install import unfuse
from .match.steps import Step
from .ownership import CONVS, holds_work

REASONS_SHOWN = 10


@dataclass(frozen=True)
class Part:
    where: str
    fused: bool
    reason: str
    """What a fused part runs on, or why another is not fused."""
    convs: tuple[str, ...] = ()
    """The modules whose convs a chain holds. Empty for a part that is no chain."""
    macs: int = 0
    """The multiply-adds of its convs and linear layers, on the example."""
    location: str = ""


class Explanation(str):
    """The report as text, with all of it as data in ``parts``."""

    parts: list[Part]

    def __repr__(self) -> str:
        return str(self)


def _find_parts(twin: nn.Module, census: Census) -> Iterator[Part]:
    """Each part takes its multiply-adds out of the census, which leaves those that nothing saw."""
    paths: dict[Any, str] = {module: path for path, module in twin.named_modules()}
    root, forwards = type(twin).__name__, forwards_in(twin)

    def path_of(step: Step) -> str:
        return paths.get(step.owner.module(), "")

    def facts(steps: list[Step]) -> tuple[int, str]:
        macs = sum(census.macs.pop((path_of(step), step.name), 0) for step in steps)
        return macs, location_in([*census.frames[path_of(steps[0])], *frames_of(steps[0].node)])

    def as_written(path: str, reason: str, location: str = "") -> Part:
        inside = [key for key in census.macs if f"{key[0]}.".startswith(path and f"{path}.")]
        macs = sum(map(census.macs.pop, inside))
        location = location or location_in(census.frames[path])
        return Part(path or root, False, reason, (), macs, location)

    for match in (graph.match for forward in forwards for graph in forward.graphs):
        for segment in match.segments:
            steps = segment.region.acting
            convs = [step for step in steps if step.conv]
            where = " to ".join(dict.fromkeys(path_of(s) or root for s in (steps[0], steps[-1])))
            names = tuple(path_of(step) or root for step in convs)
            yield Part(where, segment.fused, segment.outcome, names, *facts(convs))
        for step, reason in match.left:
            yield Part(f"{step.name} in {path_of(step) or root}", False, reason, (), *facts([step]))
    # Backwards, so that each conv goes to the nearest block around it.
    yield from (as_written(paths[f.module], *f.obstacle) for f in reversed(forwards) if f.obstacle)
    if not forwards:
        unfused = "it is not fused; call sdc_kernels.fuse on it"
        yield as_written("", unfused if holds_work(twin) else "it has no depthwise or grouped conv")
    for path, _ in list(census.macs):
        yield as_written(path, "no fused block calls it; put it in a block or an nn.Sequential")


def _macs(parts: list[Part]) -> int:
    return sum(part.macs for part in parts)


def _lines(parts: list[Part], total: int) -> Iterator[str]:
    """One for each reason: fused parts first, then the most multiply-adds, then the most parts."""
    by_reason = collections.defaultdict(list)
    for part in parts:
        by_reason[part.fused, part.reason].append(part)
    groups = sorted(by_reason.values(), key=lambda g: (not g[0].fused, -_macs(g), -len(g)))
    for group in groups[:REASONS_SHOWN]:
        part, share = max(group, key=lambda part: part.macs), _macs(group) / total
        where = part.where + (f" and {len(group) - 1} more" if group[1:] else "")
        yield f"{'fused' if part.fused else 'plain'} {share:6.1%}  {where}: {part.reason}"
        if part.location and not part.fused:
            yield f"{'':14}at {part.location}"
    if hidden := groups[REASONS_SHOWN:]:
        yield f"plain {sum(map(_macs, hidden)) / total:6.1%}  {len(hidden)} more reasons in .parts"


def explain(model: nn.Module, example_input: Any = (), **keywords: Any) -> Explanation:
    """Runs copies of the model in its present mode, and reports what each part did."""
    model, example = model_inside(model), Example(example_input, keywords)
    census, twin = Census(model, unfuse(private_copy(model)), example), private_copy(model)
    example.run(twin)
    parts, name = list(_find_parts(twin, census)), type(twin).__name__
    chains, total = [part for part in parts if part.fused], _macs(parts) or 1
    convs = {path or name for path, m in twin.named_modules() if isinstance(m, CONVS)}
    fused = convs.intersection(conv for chain in chains for conv in chain.convs)
    heading = (
        f"{name}: {len(fused)} of {len(convs)} convs run fused, in {len(chains)} "
        f"chain{'s' * (len(chains) != 1)}, with {_macs(chains) / total:.1%} of the multiply-adds"
    )
    explanation = Explanation("\n".join([heading, *_lines(parts, total)]))
    explanation.parts = parts
    return explanation
