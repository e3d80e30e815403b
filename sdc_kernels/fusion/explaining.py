"""``explain``: which parts of a model run fused, on what, and why the others do not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..chain.ops import Conv
from .freezing import FrozenModel, cloned_arguments, private_copy
from .guard import has_global_hooks
from .install import fused_forward_of, holds_work
from .nodes import Node
from .plan import Plan


@dataclass(frozen=True)
class Part:
    where: str
    fused: bool
    reason: str
    """What a fused part runs on, or why another is not fused."""
    convs: tuple[str, ...] = ()
    """The modules whose convs a chain holds. Empty for a part that is no chain."""


class Explanation(str):
    """The report as text, with the same as data in ``parts``."""

    parts: list[Part]

    def __repr__(self) -> str:
        return str(self)


class _Names:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}

    def __call__(self, module: Any) -> str:
        return self.names.get(module) or type(module).__name__


def _reason(node: Node) -> str:
    if node.in_place:
        return "it overwrites a tensor that is visible outside the chain"
    if node.action is not None or node.view:
        return "it reuses a norm or a view from before"
    return node.obstacle or "chains have no such operation"


def _call_parts(nodes: list[Node], name: _Names) -> Iterator[Part]:
    for (owner, reason), group in itertools.groupby(nodes, lambda n: (n.owner, _reason(n))):
        made = list(group)
        modules = [node.function for node in made if isinstance(node.function, nn.Module)]
        yield from (Part(name(module), False, reason) for module in modules)
        calls = dict.fromkeys(node.name for node in made if node.function not in modules)
        if calls:
            yield Part(f"{', '.join(calls)} in {name(owner)}", False, reason)


def _plan_parts(module: nn.Module, plan: Plan, name: _Names) -> Iterator[Part]:
    if plan.obstacle:
        yield Part(name(module), False, plan.obstacle)
    for segment in plan.segments:
        nodes = [node for node in segment.region.nodes if node.action is not None]
        convs = tuple(name(node.owner) for node in nodes if isinstance(node.action, Conv))
        ends = dict.fromkeys(name(node.owner) for node in (nodes[0], nodes[-1]))
        yield Part(" to ".join(ends), segment.fused, segment.outcome, convs)
    yield from _call_parts(plan.between, name)
    for node in plan.dense:
        yield Part(name(node.owner), False, "no depthwise or grouped conv can share its chain")


def _find_parts(model: nn.Module) -> list[Part]:
    name = _Names(model)
    forwards = {m: forward for m in model.modules() if (forward := fused_forward_of(m))}
    plans = [(m, plan) for m, forward in forwards.items() for plan in forward.plans]
    parts = [part for module, plan in plans for part in _plan_parts(module, plan, name)]
    if not forwards and not holds_work(model):
        reason = "it has no depthwise or grouped convolution"
    elif not forwards:
        reason = "it is not fused; call sdc_kernels.fuse on it"
    elif has_global_hooks():
        reason = "a hook is registered for all modules"
    else:
        reason = "no fused module was called with just tensors and constants"
    return list(dict.fromkeys(parts)) or [Part(name(model), False, reason)]


def _line(part: Part) -> str:
    size = f" ({len(part.convs)} conv{'s' * (len(part.convs) > 1)})" if part.convs else ""
    return f"{'fused' if part.fused else 'plain'}  {part.where}{size}: {part.reason}"


def explain(model: nn.Module | FrozenModel, example_input: Any) -> Explanation:
    """Runs a copy of the model once, in its present mode, and reports what each part did."""
    twin = private_copy(model._model if isinstance(model, FrozenModel) else model)
    args = cloned_arguments(example_input)
    tensors = itertools.chain(args, twin.parameters())
    gpus = {t.device.index for t in tensors if isinstance(t, Tensor) and t.is_cuda}
    with torch.random.fork_rng(gpus):
        twin(*args)
    parts = _find_parts(twin)
    fused = [part for part in parts if part.fused]
    total = sum(isinstance(module, nn.Conv2d) for module in twin.modules())
    convs = {conv for part in fused for conv in part.convs}
    count = sum(
        isinstance(module, nn.Conv2d) and (path or type(module).__name__) in convs
        for path, module in twin.named_modules()
    )
    chains = f"{len(fused)} chain{'s' * (len(fused) != 1)}"
    heading = f"{type(twin).__name__}: {count} of {total} convs run fused, in {chains}"
    explanation = Explanation("\n".join([heading, *map(_line, parts)]))
    explanation.parts = parts
    return explanation
