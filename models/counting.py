"""Weights and multiply-accumulates, counted as the papers count them."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sdc_kernels.fusion import unfuse


def count_weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_macs(model: nn.Module, input_shape: Sequence[int]) -> int:
    """For one (C, H, W) image: convs, linear layers, and each term of a windowed average pool."""
    total = 0

    def count(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal total
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
            total += output.numel() * module.weight[0].numel()
        elif isinstance(module, nn.AvgPool2d):
            window = module.kernel_size
            height, width = (window, window) if isinstance(window, int) else window
            # A window may be far larger than the map, to stand for a global pool.
            total += output.numel() * min(height * width, inputs[0][0, 0].numel())

    plain = unfuse(copy.deepcopy(model)).to("cpu", torch.float32).eval()
    for module in plain.modules():
        module.register_forward_hook(count)
    with torch.no_grad():
        plain(torch.zeros(1, *input_shape))
    return total
