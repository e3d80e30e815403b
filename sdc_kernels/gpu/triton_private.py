"""Every name that the executor takes from outside Triton's documented language.

Each is looked up when it is used, so that a test can say which one a new release has dropped.
"""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import triton

from .records import Path

Function = TypeVar("Function", bound=Callable[..., Any])


def is_interpreting() -> bool:
    return triton.knobs.runtime.interpret


def builtin(function: Function) -> Function:
    """Lets kernels call a Python function at compile time, with any arguments."""
    setattr(function, triton.language.core.TRITON_BUILTIN, True)
    return function


def parameter_names(kernel: Any) -> list[str]:
    return kernel.arg_names


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()


def current_stream(device_index: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device_index)


def compile_kernel(
    kernel: Any,
    types: Sequence[Any],
    constants: Mapping[Path, Any],
    divisors: Mapping[Path, int],
    target: Any,
    options: dict[str, int],
) -> Any:
    """Compiles ahead of time, for exactly this signature."""
    signature = dict(zip(parameter_names(kernel), types, strict=True))
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compiler.compile(source, target, options)


def launcher(compiled: Any, grid: Sequence[int]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A function and settings, to be called as ``function(stream, *settings, *arguments)``.

    It leaves out the launch hooks of ``compiled[grid]``, which only Triton's own profiler uses.
    """
    function = functools.partial(compiled.run, *grid)  # This also loads the kernel.
    return function, (compiled.function, compiled.packed_metadata, None, None, None)


def is_nvidia(target: Any) -> bool:
    return target.backend == "cuda"


def nvidia_target(capability: int) -> Any:
    return triton.backends.compiler.GPUTarget("cuda", capability, 32)


def _dump(compiled: Any, option: str) -> str:
    cubin = compiled.metadata_group[f"{compiled.name}.cubin"]
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def stack_bytes(compiled: Any) -> int:
    """How much memory each thread of an NVIDIA kernel uses in place of registers."""
    return int(re.findall(r"STACK:(\d+)", _dump(compiled, "-res-usage"))[0])


def machine_code(compiled: Any) -> dict[int, str]:
    """An NVIDIA kernel's SASS instructions, by address."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(compiled, "-sass"))
    return {int(address, 16): text for address, text in lines}
