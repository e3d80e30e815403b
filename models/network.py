"""What every network shares: the base of its config, and the classifier's head."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sdc_kernels.blocks import check_counts
from sdc_kernels.fusion.capture.reader import known


def batch_norms(model: nn.Module) -> list[Any]:
    kinds = nn.BatchNorm1d | nn.BatchNorm2d
    return [module for module in model.modules() if isinstance(module, kinds)]


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(abc.ABC):
    num_classes: int = 10
    in_channels: int = 3
    input_size: int = 32
    """The side of the images that the network is meant for. It runs on other sizes too."""

    def __post_init__(self) -> None:
        check_counts(
            num_classes=self.num_classes, in_channels=self.in_channels, input_size=self.input_size
        )

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.in_channels, self.input_size, self.input_size

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """A new network, with random weights."""

    def head_names(self) -> set[str]:
        """The tensors of the last layer, which are those that the class count shapes."""
        with torch.random.fork_rng(devices=[]):
            two, three = (replace(self, num_classes=n).build().state_dict() for n in (2, 3))
        return {name for name, tensor in two.items() if tensor.shape != three[name].shape}

    def recipe(self) -> dict[str, Any]:
        """Where its paper's training departs from the defaults of ``Settings``."""
        return {}


@dataclass(frozen=True, kw_only=True)
class StagedConfig(NetworkConfig):
    """Stages of like blocks. Only a stage's first block takes the stride."""

    repeats: tuple[int, ...]
    strides: tuple[int, ...]

    def blocks(self, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """The stage, width and stride of each block."""
        if not len(widths) == len(self.repeats) == len(self.strides):
            raise ValueError(
                f"there are {len(widths)} stage widths, but {len(self.repeats)} repeats "
                f"and {len(self.strides)} strides"
            )
        for stage, width in enumerate(widths):
            check_counts(widths=width, repeats=self.repeats[stage], strides=self.strides[stage])
            for repeat in range(self.repeats[stage]):
                yield stage, width, 1 if repeat else self.strides[stage]


@known
class Classifier(nn.Module):
    """Feature layers, global average pooling and a linear layer."""

    def __init__(self, layers: Sequence[nn.Module], channels: int, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.flatten(self.pool(self.features(x))))
