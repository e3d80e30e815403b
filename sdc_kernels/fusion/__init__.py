"""Finds chains in ordinary PyTorch modules, and runs them fused."""

from .explaining import explain
from .freezing import freeze
from .install import fuse, unfuse

__all__ = ["explain", "freeze", "fuse", "unfuse"]
