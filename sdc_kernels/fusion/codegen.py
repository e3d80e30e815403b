"""Turns nodes back into a Python function, which frees each tensor after its last use."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

from .nodes import Node, nodes_in

Statement = tuple[Node, Sequence[Node] | None]
"""A call, and the nodes that its result unpacks into, if it stands for several."""


class _Writer:
    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.constants: dict[str, Any] = {}

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is Node:
            return self.names.setdefault(value, f"v{len(self.names)}")
        if kind in (NoneType, bool, int):
            return repr(value)
        if kind in (tuple, list):
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if kind in (dict, OrderedDict):
            return f"{self.text(kind)}({self.text(list(value.items()))})"
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def call(self, node: Node) -> str:
        args = [self.text(arg) for arg in node.args]
        if isinstance(node.function, str):
            function = f"{args.pop(0)}.{node.function}"
        else:
            function = self.text(node.function)
        for name, value in node.kwargs.items():
            plain = name.isidentifier()
            args.append(f"{name}={self.text(value)}" if plain else f"**{self.text({name: value})}")
        return f"{function}({', '.join(args)})"


def build(
    arguments: Sequence[Node], statements: Sequence[Statement], result: Any
) -> Callable[..., Any]:
    writer = _Writer()
    header = f"def run({', '.join(map(writer.text, arguments))}):"
    lines = [f"return {writer.text(result)}"]
    alive = {*nodes_in(result), *arguments}
    for node, parts in reversed(statements):
        made = list(parts or ([] if node.in_place else [node]))
        spent = [n for n in dict.fromkeys([*node.reads, *made]) if n not in alive]
        alive.update(spent)
        lines += [f"del {writer.text(n)}" for n in spent]
        target = writer.text(made if parts else node)
        lines.append(f"{target} = {writer.call(node)}" if made else writer.call(node))
    source = "\n    ".join([header, *reversed(lines)])
    exec(compile(source, "<fused forward>", "exec"), writer.constants)
    return writer.constants["run"]
