"""The installed PyTorch has each private name that we use, and only one module uses any."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch._dynamo

from sdc_kernels import torch_private

MODULE = Path(torch_private.__file__)
TREE = ast.parse(MODULE.read_text())
IMPORTED = {
    alias.name: f"{node.module}.{alias.name}"
    for node in ast.walk(TREE)
    if isinstance(node, ast.ImportFrom) and node.module.startswith("torch")
    for alias in node.names
} | {"torch": "torch"}
DOTTED = (ast.unparse(node) for node in ast.walk(TREE) if isinstance(node, ast.Attribute))
NAMES = {
    f"{IMPORTED[head]}.{rest}"
    for head, _, rest in (name.partition(".") for name in DOTTED)
    if head in IMPORTED and "(" not in rest
} | set(IMPORTED.values())
# What we take from objects, or know only as text, with the code that must mention it.
MENTIONS = {
    "torch.nn.Module": [
        *(torch_private.CHILDREN, torch_private.PARAMETERS, torch_private.BUFFERS),
        *(*torch_private.HOOKS, *torch_private.CALL_PATH, torch_private.REPLICATE, "_apply"),
        *("_save_to_state_dict", "_load_from_state_dict"),
    ],
    "torch._dynamo.output_graph": [
        *("compiler_fn", "register_finalizer_fns", "add_graph_finalizer", "random_calls"),
        *("side_effects", "nn_module_stack", "traced_code", "example_value"),
    ],
    "torch._dynamo.side_effects": ["keepalive", "tensor_hooks", "_get_modified_vars"],
    "torch.fx.experimental._config": ["backed_size_oblivious"],
    "torch._dynamo.decorators": ["_dynamo_marked_constant"],
    "torch._dynamo.eval_frame": ["_orig_mod"],
    "torch._dynamo.exc": ["inner_exception", "real_stack"],
    "torch._dynamo.variables.ctx_manager": torch_private.MODE_SWITCHES,
    "torch._dynamo.variables.tensor": [torch_private.GET_DATA],
    "torch._library.fake_impl": ["_shape_env"],
}


@pytest.mark.parametrize("name", sorted(NAMES))
def test_pytorch_still_has_the_name(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("owner", MENTIONS)
def test_pytorch_still_has_the_members(owner):
    words = set(re.findall(r"\w+", Path(inspect.getfile(pkgutil.resolve_name(owner))).read_text()))
    assert [name for name in MENTIONS[owner] if name not in words] == []


@pytest.mark.parametrize("setting", torch_private.DYNAMO_SETTINGS)
def test_dynamo_still_has_the_setting(setting):
    assert hasattr(torch._dynamo.config, setting)


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"\b(?:torch|nn|fx|F|Tensor)(?:\.\w+)*\._[a-zA-Z]\w*")
    others = [path for path in MODULE.parent.rglob("*.py") if path != MODULE]
    assert [name for path in others for name in private.findall(path.read_text())] == []
