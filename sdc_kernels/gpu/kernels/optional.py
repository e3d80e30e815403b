"""Telling at compile time whether a launch passed an optional argument."""

from typing import Any

import triton.language as tl

from ..triton_private import builtin


@builtin
def given(argument: Any) -> Any:
    """``is not None`` for kernels. Triton 3.6 fails on that test of a tuple that holds None."""
    return tl.constexpr(
        (argument.value if type(argument) is tl.constexpr else argument) is not None
    )


@builtin
def length(records: Any) -> Any:
    """``len`` for kernels, which Triton 3.6 likewise fails on."""
    return tl.constexpr(len(records))
