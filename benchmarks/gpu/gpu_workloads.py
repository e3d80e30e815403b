"""What the GPU commands run, and each workload's target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import checkout  # noqa: F401
import sdc_models
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sdc_kernels as sk

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
GROUPS = 3
MULTIPLIER = 6


class Successive(nn.Module):
    def __init__(self, channels: int, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.first = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.fused:
            weights = self.first.weight, self.second.weight
            return sk.functional.successive_depthwise_conv2d(x, *weights)
        x = self.first(x)
        return x, self.second(x)


class Multiplier(nn.Module):
    def __init__(self, channels: int, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.conv = nn.Conv2d(channels, MULTIPLIER * channels, 3, 1, 1, 1, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return sk.functional.depthwise_conv2d(x, self.conv.weight) if self.fused else self.conv(x)


class Reorder(nn.Module):
    def __init__(self, channels: int, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.order = tuple(torch.arange(2 * channels).view(GROUPS, -1).t().flatten().tolist())
        self.conv = nn.Conv2d(2 * channels, channels // MULTIPLIER, 1, groups=GROUPS, bias=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.fused:
            return sk.functional.reorder_group_conv1x1(inputs, self.conv.weight, self.order, GROUPS)
        return self.conv(
            torch.cat(inputs, 1).unflatten(1, (GROUPS, -1)).transpose(1, 2).flatten(1, 2)
        )


OPS: dict[str, Callable[[int, bool], nn.Module]] = {
    "successive": Successive,
    "multiplier": Multiplier,
    "reorder": Reorder,
}


@dataclass(frozen=True)
class Workload:
    kind: Literal["train", "op", "freeze"]
    name: str
    size: tuple[int, int, int, int]
    dtype: str = "bf16"
    speed_target: float | None = None
    memory_target: float | None = None
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.name} {'x'.join(map(str, self.size))} {self.dtype}"

    def with_batch(self, batch: int) -> Workload:
        return replace(self, size=(batch, *self.size[1:]))

    def model(self, fused: bool) -> nn.Module:
        """The same weights every time."""
        torch.manual_seed(0)
        if self.kind == "op":
            return OPS[self.name](self.size[1], fused)
        if self.name == "mobilenet_v2":
            import torchvision

            model = torchvision.models.mobilenet_v2(dropout=0.0)
            return sk.fuse(model) if fused else model
        return sdc_models.create_model(self.name, fused=fused, **dict(self.options))

    def inputs(self, device: str) -> list[Tensor]:
        torch.manual_seed(1)
        dtype = DTYPES[self.dtype] if self.kind == "op" else torch.float32
        count = 2 if self.name == "reorder" else 1
        return [torch.randn(self.size, dtype=dtype, device=device) for _ in range(count)]


def loss(logits: Tensor) -> Tensor:
    labels = logits.new_zeros(logits[:, 0].shape, dtype=torch.long)
    return F.cross_entropy(logits, labels)


def _ops(sizes: list[tuple[int, int, int]], dtypes: list[str]) -> list[Workload]:
    """Each size is the batch, the wide channel count and the side of a map."""
    return [
        Workload("op", name, (n, c // MULTIPLIER if name == "multiplier" else c, s, s), dtype, 2.0)
        for name in OPS
        for n, c, s in sizes
        for dtype in dtypes
    ]


CIFAR, IMAGENET = (3, 32, 32), (3, 224, 224)
_OP_SIZES = [(128, 144, 32), (128, 432, 8), (32, 108, 56)]
WORKLOADS = [
    *(Workload("train", "sdcnet_s", (128, *CIFAR), dtype, 2.0, 2.5) for dtype in ("bf16", "fp32")),
    Workload("train", "mobilenet_v2", (32, *IMAGENET), speed_target=1.5, memory_target=2.0),
    Workload("train", "sdcnet_s", (1024, *CIFAR), "bf16", 2.0, 2.5),
    *_ops(_OP_SIZES, ["bf16"]),
    Workload("train", "sdcnet_s", (1024, *CIFAR), "fp32", 2.0, 2.5),
    *_ops(_OP_SIZES, ["fp32"]),
    *(
        Workload("train", name, (128, *CIFAR), speed_target=2.0)
        for name in ("sdcnet_m", "sdcnet_l", "dpdnet")
    ),
    Workload("train", "sdcnet_is", (32, *IMAGENET), speed_target=2.0),
    Workload("train", "sdcnet_im", (32, *IMAGENET), speed_target=2.0),
    Workload("train", "sdcnet_btd", (8, 4, 240, 240), speed_target=2.0),
    Workload("train", "psdnet50", (128, *CIFAR)),
    Workload("freeze", "sdcnet_s", (1, *CIFAR), "fp32"),
    Workload("freeze", "sdcnet_s", (100, *CIFAR), "fp32"),
    Workload("freeze", "mobilenet_v2", (32, *IMAGENET), "fp32"),
]
"""In order of importance, but with the two that take the most memory kept apart."""

_TINY = ("widths", (6,)), ("repeats", (1,)), ("strides", (1,)), ("stem_width", 6)
REHEARSAL = [
    Workload("train", "sdcnet_s", (2, 3, 4, 4), "fp32", 2.0, 2.5, _TINY),
    *_ops([(2, 18, 4)], ["bf16"]),
    Workload("freeze", "sdcnet_s", (2, 3, 4, 4), "fp32", options=_TINY),
]
