"""Rules that make one step of several consecutive calls. Each takes the last two."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...chain.ops import Conv, Link, Standardise
from ...chain.shapes import Shape, slides_of
from ...torch_private import hint_of
from .layers import simplest_padding
from .steps import Found, Step, always_equal, follow, need, seen_as, setting
from .views import EVERYTHING, indices_of


def _count(step: Step, count: Step) -> Found:
    """A BatchNorm counts the batch just before it normalises it."""
    counter, amount = count.args
    is_counter = counter.dtype == torch.int64 and counter.sizes == () and not count.node.users
    need(step.running and not step.running.counter and is_counter and amount == 1)
    need(not count.kwargs and counter.readers[-1] is count)
    return {
        "running": step.running and step.running._replace(counter=counter),
        "preludes": (count,),
    }


def _sides_of(op: Conv, plane: Sequence[Any] = (1, 1)) -> tuple[Any, ...]:
    down, across = slides_of(op, Shape(1, 1, *plane))
    return down.before, down.after, across.before, across.after


def _padded_more(op: Conv, more: Sequence[int]) -> tuple[Link]:
    need(op.padding != "same")
    sides: Any = tuple(own + added for own, added in zip(_sides_of(op), more, strict=True))
    need(min(sides) >= 0)
    return (Link(replace(op, padding=simplest_padding(sides)), (0,)),)


def _zeros(input: Step, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Step, Any]:
    need(mode == "constant" and not setting(value))
    return input, pad


def _padding(step: Step, padded: Step) -> Found:
    """Amounts that follow the image's size go into the conv if they are TensorFlow's "same"."""
    op, (input, pad) = step.conv, _zeros(*padded.args, **padded.kwargs)
    assert op
    need(step.sources[0].node is padded.node and len(padded.node.users) == 1 and not op.linear)
    need(len(pad) in (2, 2 * len(step.axes) - 4))
    x, sides = seen_as(input, step.axes), [*(pad[2:] or (0, 0)), *pad[:2]]
    if all(type(side) is int for side in sides):
        need(min(sides) >= 0)
        links = _padded_more(op, sides)
    else:
        need(op.padding == 0)
        links = (Link(op := replace(op, padding="same"), (0,)),)
        amounts = [side.number if isinstance(side, Step) else side for side in sides]
        need(all(map(always_equal, amounts, _sides_of(op, x.plane))))
    x.channels = x.channels or step.sources[0].channels
    return {"links": links, "sources": (x,), "preludes": (padded,)}


def _crop(step: Step, conv: Step) -> Found:
    """A causal conv may pad both ends, and then slice off what the second gave."""
    op, (input, index) = conv.conv, step.args
    assert op

    need(input is conv and len(conv.node.users) == 1 and not op.linear)
    items = indices_of(index, len(conv.axes))
    need(items[:2] == [EVERYTHING] * 2 and len(items) == len(conv.axes) and step.has_floats)
    need(all(item.start in (None, 0) and item.step in (None, 1) for item in items))
    pairs = list(zip(conv.sizes or (), step.sizes or (), strict=True))
    margins = tuple(hint_of(whole - kept) for whole, kept in pairs)
    need(
        all(always_equal(whole - kept, n) for (whole, kept), n in zip(pairs, margins, strict=True))
    )
    down, across = slides_of(op, Shape(1, 1, 1, 1))
    rows = margins[2] * down.stride if "h" in conv.axes else 0
    kept = "name", "owner", "sources", "tensors", "adapters", "axes", "channels"
    return {
        **{name: getattr(conv, name) for name in kept},
        "links": _padded_more(op, (0, -rows, 0, -margins[-1] * across.stride)),
        "preludes": (*conv.preludes, conv),
        "margins": margins,
    }


def _written_layer_norm(step: Step, _: Step) -> Found:
    """``(x - mean) / sqrt(variance + eps)``, as ConvNeXt first wrote it for channels first."""
    parts: dict[Step, None] = {}

    def operands(part: Step, *names: str) -> tuple[Any, ...]:
        need(part.name in names and (not part.kwargs or part.name == "mean"))
        parts[part] = None
        return part.args

    def averaged(part: Step) -> Step:
        given = dict(zip(("input", "dim", "keepdim"), operands(part, "mean"), strict=False))
        x, dim, keepdim = (given | part.kwargs).values()
        need(type(dim) is int and x.axes[dim] == "c" and keepdim is True)
        return x

    def centred(part: Step) -> Step:
        x, mean = operands(part, "sub")
        need(averaged(mean) is x)
        return x

    difference, root = step.args
    x = centred(difference)
    variance, eps = operands(*operands(root, "rsqrt" if step.name == "mul" else "sqrt"), "add")
    again, *exponent = operands(averaged(variance), "pow", "square")
    need(centred(again) is x and exponent in ([], [2]) and type(eps) is float and eps > 0)
    nodes = {step.node, *(part.node for part in parts)}
    need(all(nodes.issuperset(part.node.users) for part in parts) and not step.kwargs)
    preludes = tuple(sorted(parts, key=lambda part: part.position))
    need(step.position - preludes[0].position == len(preludes))
    return follow(Standardise(eps), x, preludes=preludes, tensors={})


def rule_for(step: Step, before: Step) -> Callable[[Step, Step], Found] | None:
    if before.name == "pad" and step.conv:
        return _padding
    if before.conv and step.name == "getitem" and not (step.view or step.links):
        return _crop
    if step.name in ("truediv", "div", "mul") and before.name in ("sqrt", "rsqrt"):
        return _written_layer_norm
    return _count if before.name == "add_" and step.running else None
