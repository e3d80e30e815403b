"""Imports run one way, and make no cycle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import sdc_kernels

ROOT = Path(sdc_kernels.__file__).parent
LAYERS = [
    {"torch_private"},
    {"census", "chain", "copying"},
    {"cpu", "gpu"},
    {"runtime"},
    {"fusion"},
    {"blocks", "comparing", "functional", "layers", "reorder"},
]
LAYER_OF = {name: index for index, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
    if path.stem != "__init__"
}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(name, module.rpartition(".")[0])
            yield from MODULES.keys() & {base, *(f"{base}.{alias.name}" for alias in node.names)}


IMPORTS = {module: set(imports_of(module)) for module in MODULES}


def test_no_module_imports_from_a_higher_layer():
    layer = {module: LAYER_OF[module.split(".")[1]] for module in MODULES}
    assert [(a, b) for a in IMPORTS for b in IMPORTS[a] if layer[b] > layer[a]] == []


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)
