"""Blocks as users write them, with options drawn at random, which ``fuse`` has to find."""

from __future__ import annotations

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d, Permute, StochasticDepth

ACTIVATIONS = {
    **{"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish},
    **{"gelu": nn.GELU, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU},
}
NORMS = {"batch": nn.BatchNorm2d, "frozen": FrozenBatchNorm2d, "none": nn.Identity}
ENDINGS: dict[str, Any] = {
    "none": nn.Identity,
    "max": lambda: nn.MaxPool2d((2, 3), ceil_mode=True),
    "avg": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "dropout": lambda: nn.Dropout(0.2),
}


def _depthwise(channels: int, kernel: Any, stride: Any, dilation: int, padding: str) -> nn.Module:
    rows, columns = ((side - 1) * dilation for side in kernel)
    sides = (rows // 2, columns // 2) if padding == "even" else (0, 0)
    conv = nn.Conv2d(channels, channels, kernel, stride, sides, dilation, channels, bias=False)
    pad = nn.ZeroPad2d((columns // 2, columns - columns // 2, 0, rows))
    return nn.Sequential(pad, conv) if padding == "layer" else conv


def lone(channels: int, window: Any, norm: str, activation: str, ending: str) -> nn.Module:
    """A short chain, as between two ops that no chain takes."""
    after = NORMS[norm](channels), ACTIVATIONS[activation](), ENDINGS[ending]()
    return nn.Sequential(_depthwise(channels, *window), *after)


class Inverted(nn.Module):
    def __init__(
        self, channels: int, outputs: int, factor: int, window: Any, norm: str, activation: str
    ) -> None:
        super().__init__()
        wide, make_norm = channels * factor, NORMS[norm]
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, wide, 1, bias=False), make_norm(wide), ACTIVATIONS[activation]()),
            *(_depthwise(wide, *window), make_norm(wide), ACTIVATIONS[activation]()),
            *(nn.Conv2d(wide, outputs, 1, bias=False), make_norm(outputs)),
        )
        self.drop = StochasticDepth(0.1, "row")
        self.residual = channels == outputs and window[1] == 1 and window[3] != "none"

    def forward(self, x: Tensor) -> Tensor:
        return x + self.drop(self.body(x)) if self.residual else self.body(x)


class Next(nn.Module):
    def __init__(self, channels: int, factor: int, kernel: int) -> None:
        super().__init__()
        wide = channels * factor
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, kernel, padding="same", groups=channels),
            *(Permute([0, 2, 3, 1]), nn.LayerNorm(channels), nn.Linear(channels, wide)),
            *(nn.GELU(), nn.Linear(wide, channels), Permute([0, 3, 1, 2])),
        )
        self.scale = nn.Parameter(torch.full((channels, 1, 1), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.body(x)


class Sequence(nn.Module):
    """A Conformer's conv module, over all pixels in turn."""

    def __init__(self, channels: int, kernel: int, causal: bool, activation: str) -> None:
        super().__init__()
        sides = (kernel - 1, 0) if causal else (kernel // 2, kernel // 2)
        self.expand = nn.Conv1d(channels, 2 * channels, 1)
        self.rest = nn.Sequential(
            *(nn.ZeroPad1d(sides), nn.Conv1d(channels, channels, kernel, groups=channels)),
            *(
                nn.BatchNorm1d(channels),
                ACTIVATIONS[activation](),
                nn.Conv1d(channels, channels, 1),
            ),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(F.glu(self.expand(x.flatten(2)), 1)).view(x.shape)


USER_BLOCKS: dict[str, Any] = {"lone": lone, "inverted": Inverted, "next": Next, "1d": Sequence}


def draw_options(
    rng: random.Random, kind: str, size: tuple[int, ...], outputs: int, factor: int
) -> dict[str, Any]:
    activation, side = rng.choice(list(ACTIVATIONS)), rng.choice([3, 3, 3, 5, 7])
    if kind == "next":
        return {"factor": min(factor, 4), "kernel": side}
    if kind == "1d":
        kernel = rng.choice([3, 9, 15, 31, 63])
        return {"kernel": kernel, "causal": rng.random() < 0.5, "activation": activation}
    sides = rng.choice([(side, side)] * 3 + [(1, 2 * side + 1), (2 * side + 1, 1)])
    stride, dilation = rng.choice([1, 1, 1, 2, 2, (1, 2)]), rng.choice([1, 1, 1, 2, 4])
    fits = all(length > k * dilation + 4 for length, k in zip(size, sides, strict=True))
    window = sides, stride, dilation, rng.choice(["even", "even", "layer", *["none"] * 2 * fits])
    options = {"window": window, "norm": rng.choice(["batch", *NORMS]), "activation": activation}
    if kind == "lone":
        return options | {"ending": rng.choice(["none"] * 4 + [*ENDINGS] * (min(size) > 4))}
    return options | {"outputs": outputs, "factor": factor}
