"""DPDNet (Li et al.), and the MobileNetV2 of the same body that is its baseline."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sdc_kernels.blocks import DPDBlock, check_counts, conv_norm
from sdc_kernels.fusion.capture.reader import known

from .network import Classifier, StagedConfig

RECIPE = {"schedule": "step", "nesterov": False, "normalise": True}
"""The paper trains all of its networks in this way."""


@dataclass(frozen=True, kw_only=True)
class MobileBodyConfig(StagedConfig):
    widths: tuple[int, ...] = (16, 24, 32, 64, 96, 160)
    repeats: tuple[int, ...] = (1, 1, 1, 1, 1, 1)
    strides: tuple[int, ...] = (1, 1, 2, 1, 2, 1)
    width: float = 1.0
    """The paper's alpha. It scales the blocks, but not the stem."""
    stem_width: int = 32
    stem_stride: int = 1

    @abc.abstractmethod
    def block(self, in_channels: int, out_channels: int, stride: int) -> nn.Module: ...

    def build(self) -> nn.Module:
        check_counts(stem_width=self.stem_width, stem_stride=self.stem_stride)
        widths = [round(self.width * width) for width in self.widths]
        if min(widths, default=1) < 1:
            raise ValueError(f"width {self.width} leaves a stage with no channels")
        channels = self.stem_width
        layers: list[nn.Module] = [conv_norm(self.in_channels, channels, 3, self.stem_stride)]
        for _, width, stride in self.blocks(widths):
            layers.append(self.block(channels, width, stride))
            channels = width
        return Classifier(layers, channels, self.num_classes)

    def recipe(self) -> dict[str, Any]:
        return dict(RECIPE)


@dataclass(frozen=True, kw_only=True)
class DPDNetConfig(MobileBodyConfig):
    multiplier: int = 6

    def block(self, in_channels: int, out_channels: int, stride: int) -> nn.Module:
        return DPDBlock(in_channels, out_channels, stride, self.multiplier)


@dataclass(frozen=True, kw_only=True)
class MobileNetV2Config(MobileBodyConfig):
    expansion: int = 6

    def block(self, in_channels: int, out_channels: int, stride: int) -> nn.Module:
        return InvertedResidual(in_channels, out_channels, stride, self.expansion)


@known
class InvertedResidual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, expansion: int) -> None:
        super().__init__()
        check_counts(stride=stride, expansion=expansion)
        mid = expansion * in_channels
        self.expand = conv_norm(in_channels, mid)
        self.filter = conv_norm(mid, mid, 3, stride, mid)
        self.project = conv_norm(mid, out_channels, relu=False)
        self.residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.filter(self.expand(x)))
        return x + y if self.residual else y
