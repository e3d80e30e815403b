"""Calls that need no map: arithmetic on parameters and buffers, and the making of random masks.

They stay in PyTorch, with their own autograd. A chain runs where its last call stood, and so after
all of those in its midst.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...torch_private import WEIGHT_NORM, formula_of
from .steps import Step, is_dense, is_one

_FACTORIES = {"empty", "ones", "zeros", "full", "rand", "randn", "tensor"}
_DRAWS = {"empty", "rand", "randn", "bernoulli", "uniform", "normal"}
_WRITERS = {"iadd", "isub", "imul", "itruediv"}
_CALLS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "permute"),
    *("transpose", "t", "expand", "repeat", "flip", "contiguous", "view_as", "reshape_as"),
    *("cat", "stack", "chunk", "split", "pad", "clone", "detach", "to", "float", "type"),
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp"),
    *("reciprocal", "abs", "floor", "clamp", "relu", "sigmoid", "tanh", "softplus", "softmax"),
    *("lt", "le", "gt", "ge", "sum", "mean", "var", "std", "var_mean", "std_mean", "norm"),
    *("normalize", "batch_norm", WEIGHT_NORM, *_FACTORIES, *_DRAWS, *_WRITERS),
}
_READ_WEIGHTS = "conv1d", "conv2d", "linear", "batch_norm", "batch_norm1d", "layer_norm"
SIZES_KEPT = 64


def _keeps_no_statistics(norm: fx.Node) -> bool:
    """As in weight standardisation."""
    return norm.target is F.batch_norm and norm.args[1:3] == (None, None)


def mark_aside(step: Step, is_owned: bool) -> None:
    """A vector that is no parameter or buffer does no harm here, so nothing tells them apart."""
    node, name = step.node, step.name
    if node.op in ("placeholder", "get_attr"):
        is_vector = step.dtype is not None and sum(not is_one(n) for n in step.sizes or ()) < 2
        step.aside = is_owned or is_vector or step.is_parameter
        return
    if name.removesuffix("_") not in _CALLS or step.package not in ("torch", "_operator"):
        return
    if step.sizes is None or not all(read.aside or read.number is not None for read in step.reads):
        return
    if "out" in node.kwargs or (name == "batch_norm" and not _keeps_no_statistics(node)):
        return
    flagged = node.kwargs.get("inplace") or (name == "relu" and any(node.args[1:]))
    step.writes = name.endswith("_") or name in _WRITERS or bool(flagged)
    step.draws = name.removesuffix("_") in _DRAWS
    # Stored tensors may share memory unseen, so a change to one ends the chain.
    target = step.args[0] if step.writes and step.args else None
    is_fresh = isinstance(target, Step) and target.origin.node.op.startswith("call_")
    step.aside = is_fresh or not step.writes


def mark_held(steps: Sequence[Step], owned: set[fx.Node]) -> None:
    """Finds what a frozen model can compute once: all that no call may change in mid-forward."""
    steady: set[Step] = set()

    def only_reads(reader: Step, step: Step) -> bool:
        if reader.aside:
            return not reader.writes and (reader in steady or not reader.shares)
        if reader.returns is step:
            return not reader.links
        is_weight = reader.name in _READ_WEIGHTS or step in reader.tensors.values()
        return is_weight or reader.number is not None

    for step in reversed(steps if owned else ()):
        if step.aside and all(only_reads(reader, step) for reader in step.readers):
            steady.add(step)
    for step in filter(steady.__contains__, steps):
        is_computed = step.node.op.startswith("call_") and not (step.draws or step.writes)
        step.held = step.node in owned or (is_computed and all(read.held for read in step.reads))


def held_value(node: fx.Node, values: dict[fx.Node, Any]) -> Tensor:
    """``values`` has the model's own tensors, and gains what is computed from them."""
    if node not in values:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: held_value(n, values))
        target: Any = node.target
        function = getattr(Tensor, target) if node.op == "call_method" else target
        values[node] = function(*args, **kwargs)
    return values[node]


def _size_by(formula: Callable[..., int]) -> Callable[..., int]:
    cached = functools.lru_cache(SIZES_KEPT)(formula)

    def size(*values: int) -> int:
        return cached(*values)

    return size


def free_from_maps(graph: fx.Graph, compiled: bool) -> None:
    """Lets masks and resizings know a map's size and dtype before any chain has made the map.

    A compiler would have to trace a formula, so it gets only sizes that are inputs of the graph.
    """
    inputs = ((node.meta.get("example_value"), node) for node in graph.find_nodes(op="placeholder"))
    formulas = ((formula_of(size), node) for size, node in inputs if type(size) is torch.SymInt)
    symbols = {names[0]: node for (names, formula), node in formulas if formula is None}

    def from_symbols(size: Any) -> Any:
        if type(size) is not torch.SymInt:
            return size if type(size) is int else None
        names, formula = formula_of(size)
        if not symbols.keys() >= set(names) or (compiled and formula and names):
            return None
        given = tuple(symbols[name] for name in names)
        if not (formula and given):
            return formula() if formula else given[0]
        node = graph.call_function(_size_by(formula), given)
        node.meta["example_value"] = size
        return node

    def freed(node: fx.Node) -> Any:
        example = node.meta.get("example_value")
        sizes = tuple(map(from_symbols, example if isinstance(example, tuple) else [example]))
        return node if None in sizes else sizes if isinstance(example, tuple) else sizes[0]

    for node in list(graph.nodes):
        name: Any = getattr(node.target, "__name__", node.target)
        example: Any = node.meta.get("example_value")
        if not (node.op.startswith("call_") and isinstance(name, str) and is_dense(example)):
            continue
        if node.op == "call_method" and name in ("new_empty", "new_ones", "new_zeros"):
            node.op, name = "call_function", name.removeprefix("new_")
            node.target, node.args = getattr(torch, name), node.args[1:]
            node.kwargs = {"dtype": example.dtype, "device": example.device, **node.kwargs}
        if symbols and (name in _FACTORIES or name == "interpolate"):
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), freed)
