"""Fused depthwise convolution kernels for PyTorch."""

from . import functional
from .blocks import DPDBlock, PSDBlock, SdcBlock
from .comparing import compare
from .cpu.pool import release_workspace
from .fusion import explain, freeze, fuse, unfuse
from .layers import DepthwiseConv2d, ReorderGroupConv1x1, SuccessiveDepthwiseConv2d
from .runtime.backends import use_backend

__version__ = "0.2.0"
__all__ = [
    "DPDBlock",
    "DepthwiseConv2d",
    "PSDBlock",
    "ReorderGroupConv1x1",
    "SdcBlock",
    "SuccessiveDepthwiseConv2d",
    "compare",
    "explain",
    "freeze",
    "functional",
    "fuse",
    "release_workspace",
    "unfuse",
    "use_backend",
]
