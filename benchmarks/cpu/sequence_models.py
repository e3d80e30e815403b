"""Depthwise networks for speech and for EEG, after the QuartzNet and EEGNet papers."""

from __future__ import annotations

from torch import Tensor, nn


def _separable(
    inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    padding = kernel // 2 * dilation
    return nn.Sequential(
        nn.Conv1d(inputs, inputs, kernel, stride, padding, dilation, groups=inputs, bias=False),
        nn.Conv1d(inputs, outputs, 1, bias=False),
        nn.BatchNorm1d(outputs),
    )


class QuartzBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, repeats: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_separable(inputs, outputs, kernel))
        for _ in range(repeats - 1):
            self.body.extend([nn.ReLU(), _separable(outputs, outputs, kernel)])
        self.shortcut = nn.Sequential(
            nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def quartznet() -> nn.Module:
    """QuartzNet 5x5: 64 mel bands in, and scores of 29 characters for every other frame out."""
    blocks = (256, 256, 33), (256, 256, 39), (256, 512, 51), (512, 512, 63), (512, 512, 75)
    return nn.Sequential(
        *(_separable(64, 256, 33, stride=2), nn.ReLU()),
        *(QuartzBlock(*block, repeats=5) for block in blocks),
        *(_separable(512, 512, 87, dilation=2), nn.ReLU()),
        *(nn.Conv1d(512, 1024, 1, bias=False), nn.BatchNorm1d(1024), nn.ReLU()),
        nn.Conv1d(1024, 29, 1),
    )


def eegnet() -> nn.Module:
    """EEGNet-8,2 for 64 electrodes and 256 samples."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, (1, 64), padding="same", bias=False), nn.BatchNorm2d(8)),
        *(nn.Conv2d(8, 16, (64, 1), groups=8, bias=False), nn.BatchNorm2d(16), nn.ELU()),
        *(nn.AvgPool2d((1, 4)), nn.Dropout(0.25)),
        nn.Conv2d(16, 16, (1, 16), padding="same", groups=16, bias=False),
        *(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ELU()),
        *(nn.AvgPool2d((1, 8)), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(16 * 8, 4)),
    )
