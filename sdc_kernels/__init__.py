"""Fused depthwise convolution kernels for PyTorch."""

from .backends import use_backend

__version__ = "0.1.0"
__all__ = ["use_backend"]
