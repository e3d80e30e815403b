"""SdcNet (Ma and Wang), for classification and for brain tumour detection."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_kernels.blocks import SdcBlock, check_counts, conv_norm
from sdc_kernels.fusion.capture.reader import known, leaf

from .network import Classifier, NetworkConfig, StagedConfig


@dataclass(frozen=True, kw_only=True)
class SdcNetConfig(StagedConfig):
    """The defaults are SdcNet-S. Options from ``pool`` on are SdcBlock's."""

    widths: tuple[int, ...] = (24, 24, 36, 72, 96, 150, 300)
    repeats: tuple[int, ...] = (1, 2, 3, 4, 3, 3, 1)
    strides: tuple[int, ...] = (1, 1, 2, 2, 1, 2, 1)
    groups: int | tuple[int, ...] = 3
    """For all stages, or for each."""
    expansion: int = 6
    first_expansion: int = 1
    """Of the first stage."""
    stem_width: int = 36
    stem_stride: int = 1
    head_width: int = 0
    """Of a dense 1x1 conv after the last stage, or 0 for none."""
    scr: bool = False
    """Specific colour reordering in the first block, unless ``reorder`` is "none"."""
    merge: str = "add"
    strided_merge: str = "concat"
    pool: str = "avg"
    kernel_size: int = 3
    stride_in: str = "depthwise"
    reorder: str = "shuffle"
    successive: bool = True

    def build(self) -> nn.Module:
        check_counts(stem_width=self.stem_width, stem_stride=self.stem_stride)
        check_counts(first_expansion=self.first_expansion)
        stages = len(self.widths)
        groups = (self.groups,) * stages if isinstance(self.groups, int) else self.groups
        if len(groups) != stages:
            raise ValueError(f"there are {stages} stage widths, but {len(groups)} groups")
        channels = self.stem_width
        colours = math.gcd(self.in_channels, channels)
        layers: list[nn.Module] = [
            conv_norm(self.in_channels, channels, 3, self.stem_stride, colours)
        ]
        for index, (stage, width, stride) in enumerate(self.blocks(self.widths)):
            scr = self.scr and index == 0 and self.reorder != "none"
            block = SdcBlock(
                channels,
                width,
                stride,
                self.expansion if stage else self.first_expansion,
                groups[stage],
                merge=self.merge if stride == 1 else self.strided_merge,
                pool=self.pool,
                kernel_size=self.kernel_size,
                stride_in=self.stride_in,
                reorder="scr" if scr else self.reorder,
                successive=self.successive,
            )
            layers.append(block)
            channels = width
        if self.head_width:
            check_counts(head_width=self.head_width)
            layers.append(conv_norm(channels, self.head_width))
        return Classifier(layers, self.head_width or channels, self.num_classes)

    def recipe(self) -> dict[str, Any]:
        return {"epochs": 90, "batch_size": 384} if self.input_size >= 224 else {}


@dataclass(frozen=True, kw_only=True)
class SdcUNetConfig(NetworkConfig):
    """The network for brain tumour detection, with one level for each width."""

    num_classes: int = 4
    in_channels: int = 4
    input_size: int = 240
    widths: tuple[int, ...] = (6, 8, 18)
    expansion: int = 1

    def build(self) -> nn.Module:
        return SdcUNet(self)

    def recipe(self) -> dict[str, Any]:
        return {"epochs": 30, "batch_size": 8}


@leaf
def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Adds zeros on the right and below. Returns ``x`` itself where none are needed."""
    right, bottom = -x.size(3) % multiple, -x.size(2) % multiple
    if torch.compiler.is_exporting() or right or bottom:
        return F.pad(x, (0, right, 0, bottom))
    return x


@known
class SdcUNet(nn.Module):
    """Scores each class at each pixel. Every level's input is added back on the way up."""

    def __init__(self, config: SdcUNetConfig) -> None:
        super().__init__()
        levels = list(zip((config.in_channels, *config.widths), config.widths, strict=False))
        self.down = nn.ModuleList(
            SdcBlock(outer, inner, 2, config.expansion, (1 if level else outer, 1))
            for level, (outer, inner) in enumerate(levels)
        )
        self.up = nn.ModuleList(
            SdcBlock(inner, outer, 1, config.expansion, 1) for outer, inner in reversed(levels)
        )
        self.upsample = nn.Upsample(scale_factor=2)
        self.classifier = nn.Conv2d(config.in_channels, config.num_classes, 1)
        self.stride = 2 ** len(levels)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.size(2), x.size(3)
        x = pad_to_multiple(x, self.stride)
        skips = []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for block in self.up:
            x = self.upsample(block(x)) + skips.pop()
        return self.classifier(x)[:, :, :height, :width]
