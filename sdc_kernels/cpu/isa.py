"""The choice among the builds of the kernels."""

from __future__ import annotations

import functools
import importlib.util
import os
from types import ModuleType

# The extension then shares the OpenMP runtime, and so the threads, that PyTorch has loaded.
import torch  # noqa: F401

from .graph import check_enums
from .instruction_sets import FEATURES

NAMES = tuple(FEATURES)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"._{name}", __package__)
    except ModuleNotFoundError as error:
        message = "the C++ kernels are not built; run `pip install -e .` in the source folder"
        raise ImportError(message) from error


@functools.cache
def host() -> ModuleType:
    """The module for what all instruction sets share."""
    return _import("host")


@functools.cache
def load(name: str) -> ModuleType:
    """The kernels for one instruction set."""
    module = _import(name)
    check_enums(module.ENUM_MEMBERS)
    return module


@functools.cache
def supported() -> tuple[str, ...]:
    """The instruction sets that were built and that this CPU has, fastest first."""
    present = host().cpu_features()
    built = (name for name in NAMES if importlib.util.find_spec(f"._{name}", __package__))
    return tuple(name for name in built if present.issuperset(FEATURES[name]))


@functools.cache
def _best_up_to(cap: str) -> str:
    if cap not in NAMES:
        raise ValueError(f"SDC_KERNELS_ISA must be one of {', '.join(NAMES)}, not {cap!r}")
    # If a partial build has none of them, loading the generic one says so.
    return next((name for name in NAMES[NAMES.index(cap) :] if name in supported()), "generic")


def current() -> str:
    return _best_up_to(os.environ.get("SDC_KERNELS_ISA") or NAMES[0])
