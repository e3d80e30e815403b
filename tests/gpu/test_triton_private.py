"""The installed Triton has each private name that we use, and only one module uses any."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from sdc_kernels.gpu import triton_private

MODULE = Path(triton_private.__file__)
PUBLIC = {"triton.__version__", "triton.constexpr_function", "triton.jit", "triton.language"}
# What we take from objects that need a GPU or a compilation to make.
MEMBERS = [
    ("triton.backends.compiler.GPUTarget", "backend"),
    ("triton.backends.driver.GPUDriver", "get_current_stream"),
    ("triton.backends.driver.GPUDriver", "get_current_target"),
    ("triton.compiler.CompiledKernel", "function"),
    ("triton.compiler.CompiledKernel", "metadata_group"),
    ("triton.compiler.CompiledKernel", "name"),
    ("triton.compiler.CompiledKernel", "packed_metadata"),
    ("triton.compiler.CompiledKernel", "run"),
    ("triton.runtime:driver", "active"),
    ("triton.runtime.jit.JITFunction", "arg_names"),
]


def triton_names(path):
    """The dotted names that a file uses, cut short at the version string and the active driver."""
    names = re.findall(r"\b(?:triton(?:\.\w+)+|tl\.(?:core|semantic|_\w+))", path.read_text())
    return {re.sub(r"\.active\b.*|(?<=__version__).*", "", name) for name in names}


@pytest.mark.parametrize("name", sorted(triton_names(MODULE)))
def test_triton_still_has_the_name(name):
    assert pkgutil.resolve_name(name.replace(".", ":", 1)) is not None


@pytest.mark.parametrize(("owner", "member"), MEMBERS)
def test_triton_still_has_the_member(owner, member):
    found = pkgutil.resolve_name(owner)
    cls = found if inspect.isclass(found) else type(found)
    declared = member in dir(cls) or member in inspect.get_annotations(cls)
    assert declared or f"self.{member} = " in inspect.getsource(cls)


def test_no_other_module_uses_a_private_name():
    others = [path for path in MODULE.parents[1].rglob("*.py") if path != MODULE]
    assert {name for path in others for name in triton_names(path)} == PUBLIC
