"""Which PyTorch calls a chain can take: the rule for each name, and their use on a graph."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ...chain.ops import Activation
from ...runtime.backends import lacks
from ...torch_private import LOG_USAGE, native_pad
from ..ownership import OWNER, Owner
from . import arithmetic, asides, layers, preludes, views
from .steps import Found, Step, Unfit, need

Rule = Callable[..., Found]
_SIMPLE = "relu", "relu6", "silu", "hardswish", "sigmoid", "hardsigmoid"
_IN_PLACE_TOO: dict[str, Rule] = {
    **{name: partial(arithmetic.activate, Activation[name.upper()]) for name in _SIMPLE},
    "leaky_relu": arithmetic.leaky_relu,
    "elu": arithmetic.elu,
    "hardtanh": arithmetic.hardtanh,
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "neg": arithmetic.neg,
    "mul": arithmetic.mul,
    **dict.fromkeys(("div", "truediv"), arithmetic.div),
}
_OPERATORS = "add", "sub", "mul", "truediv"
_DROPOUTS = "dropout", "dropout1d", "dropout2d"
_WINDOWS: dict[str, Rule] = {
    "conv": layers.conv,
    "avg_pool": layers.avg_pool,
    "max_pool": layers.max_pool,
    "adaptive_avg_pool": layers.adaptive_avg_pool,
}
_RULES: dict[str, Rule] = {
    **_IN_PLACE_TOO,
    **{f"{name}_": partial(rule, inplace=True) for name, rule in _IN_PLACE_TOO.items()},
    **{f"i{name}": partial(_IN_PLACE_TOO[name], inplace=True) for name in _OPERATORS},
    **{name: partial(arithmetic.dropout, getattr(F, name)) for name in _DROPOUTS},
    "gelu": arithmetic.gelu,
    "glu": arithmetic.glu,
    "addcmul": arithmetic.addcmul,
    **dict.fromkeys(("pow", "square"), arithmetic.power),
    **{f"{name}1d": partial(rule, "ncw") for name, rule in _WINDOWS.items()},
    **{f"{name}2d": partial(rule, "nchw") for name, rule in _WINDOWS.items()},
    "batch_norm": partial(layers.batch_norm, "nchw"),
    "batch_norm1d": partial(layers.batch_norm, "ncw"),
    "layer_norm": layers.layer_norm,
    "linear": layers.linear,
    "mean": layers.mean,
    "interpolate": layers.interpolate,
    **dict.fromkeys(("cat", "concat"), views.cat),
    "channel_shuffle": views.channel_shuffle,
    "_permute_channels": views.permute_channels,
    "permute": views.permute,
    "transpose": views.transpose,
    "movedim": views.movedim,
    "contiguous": views.contiguous,
}
_RULES_OF_RESULTS: dict[str, Rule] = {
    **dict.fromkeys(("view", "view_as", "reshape", "reshape_as"), views.reshape),
    **dict.fromkeys(("unflatten", "squeeze", "unsqueeze"), views.reshape),
    **dict.fromkeys(("to", "type", "type_as", "float", "half", "bfloat16"), arithmetic.cast),
    **dict.fromkeys(("chunk", "split"), views.split),
    **dict.fromkeys(("expand", "expand_as"), views.expand),
    "flatten": views.flatten,
    "getitem": views.take,
}
"""These take the step itself first."""
_NAMES = {
    getattr(space, name): name
    for space in (torch, F, operator)
    for name in (*_RULES, *_RULES_OF_RESULTS, "pad", "sqrt", "rsqrt")
    # ``torch.batch_norm`` has other arguments than ``F.batch_norm``.
    if hasattr(space, name) and (space, name) != (torch, "batch_norm")
} | {native_pad: "pad"}


def _name_of(node: fx.Node) -> tuple[str, bool]:
    """A call's name, and whether that is all that a rule need know of the function."""
    target = node.target
    if isinstance(target, str):
        return target, node.op == "call_method"
    if target in _NAMES:
        return _NAMES[target], True
    home = getattr(target, "__module__", None) or ""
    return getattr(target, "__name__", str(target)), home.startswith("sdc_kernels.")


def _check_back_end(step: Step, found: Found, compiled: bool) -> None:
    need(not (compiled and found.get("size")), "its size varies, and a compiled chain's is fixed")
    for link in found.get("links", ()):
        for action in filter(None, (link.op, link.norm, link.activation)):
            reason = lacks(step.device, action)
            need(not reason, reason or "")


def _apply(step: Step, rule: Callable[[], Found], compiled: bool) -> bool:
    """Arguments of a form that the rule does not expect make the call unfit, like any other."""
    try:
        _check_back_end(step, found := rule(), compiled)
    except Unfit as error:
        step.obstacle = step.obstacle or str(error)
    except (TypeError, ValueError, IndexError, AttributeError):
        pass
    else:
        vars(step).update(found)
        if "axes" in found:
            step.take_axes(step.axes)
        return True
    return False


def _read_call(step: Step, before: Step | None, compiled: bool) -> None:
    name, args, kwargs = step.name, step.args, step.kwargs
    if name in _RULES:
        _apply(step, partial(_RULES[name], *args, **kwargs), compiled)
    elif name in _RULES_OF_RESULTS:
        _apply(step, partial(_RULES_OF_RESULTS[name], step, *args, **kwargs), compiled)
    if before and (rule := preludes.rule_for(step, before)):
        _apply(step, partial(rule, step, before), compiled)
    if step.in_place and step.returns and step.returns.view:
        views.make_private(step.returns, step)


def recognise(graph: fx.Graph, owned: set[fx.Node], compiled: bool) -> list[Step]:
    """The steps of a graph in order, without those that another has taken as its prelude."""
    asides.free_from_maps(graph, compiled)
    steps: dict[fx.Node, Step] = {}
    results: dict[fx.Node, Any] = {}
    before: Step | None = None
    position = 0
    for node in graph.nodes:
        name, is_known = _name_of(node)
        if name == LOG_USAGE:
            continue
        reads = [results[read] for read in node.all_input_nodes]
        step = steps[node] = Step(node, name, reads, node.meta.get(OWNER) or Owner())
        step.args, step.kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
        step.learn()
        for read in dict.fromkeys(reads):
            read.readers.append(step)
        if step.number is None and node.op != "output":
            asides.mark_aside(step, node in owned)
        if node.op.startswith("call_") and step.number is None:
            if not step.aside:
                step.position = position = position + 1
                if step.owner.left_plain:
                    step.obstacle = "its block is not fused; call sdc_kernels.fuse on it"
                elif is_known:
                    _read_call(step, before, compiled)
            if step.writes or not step.aside:
                before = step if is_known else None
            for prelude in step.preludes:
                steps.pop(prelude.node, None)
            steps.update((t.node, t) for t in step.tensors.values() if not t.node.users)
            step.find_shared_memory()
        results[node] = step.returns or step
    asides.mark_held(list(steps.values()), owned)
    return list(steps.values())
