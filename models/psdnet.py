"""PSDNet (Li et al.), and the ResNet of the same body that is its baseline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from sdc_kernels.blocks import Bottleneck, PSDBlock, check_counts, conv_norm

from .dpdnet import RECIPE
from .network import Classifier, StagedConfig


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(StagedConfig):
    block: ClassVar[type[Bottleneck]] = Bottleneck

    width: int = 32
    """Of the stem and the first stage. Each later stage doubles it."""
    repeats: tuple[int, ...] = (5, 6, 5)
    strides: tuple[int, ...] = (1, 2, 2)
    multiplier: int = 4

    def build(self) -> nn.Module:
        check_counts(width=self.width)
        channels = self.width
        layers: list[nn.Module] = [conv_norm(self.in_channels, channels, 3)]
        widths = [self.width * 2**stage for stage in range(len(self.repeats))]
        for _, width, stride in self.blocks(widths):
            layers.append(self.block(channels, width, stride, self.multiplier))
            channels = self.multiplier * width
        return Classifier(layers, channels, self.num_classes)

    def recipe(self) -> dict[str, Any]:
        return dict(RECIPE)


@dataclass(frozen=True, kw_only=True)
class PSDNetConfig(ResNetConfig):
    block = PSDBlock
