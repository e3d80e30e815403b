"""The blocks of SdcNet, DPDNet and PSDNet, as ordinary PyTorch modules that fuse themselves."""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .chain.shapes import check_groups
from .fusion.capture.reader import known
from .fusion.install import install_throughout
from .fusion.ownership import AlwaysFused
from .reorder import COLOURS, Reorder, colour_triples, shuffle_order

_POOLS = {"avg": nn.AvgPool2d, "max": nn.MaxPool2d}


def conv_norm(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    groups: int = 1,
    relu: bool = True,
) -> nn.Sequential:
    """The papers' unit: a He-initialised conv with no bias, BatchNorm, and perhaps ReLU."""
    check_groups(groups, in_channels, out_channels)
    padding = kernel_size // 2
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, 1, groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    layers = OrderedDict[str, nn.Module](conv=conv, norm=nn.BatchNorm2d(out_channels))
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")


def _check_choice(name: str, given: str, *choices: str) -> None:
    if given not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r}")


def _reorder_taps(reorder: str | Sequence[int], mid: int, groups: int) -> Reorder | None:
    """The permutation of ``cat(X', X'')`` ahead of a projection with this many groups."""
    if not isinstance(reorder, str):
        if len(reorder) != 2 * mid:
            raise ValueError(f"reorder must list all {2 * mid} channels, but has {len(reorder)}")
        return Reorder(reorder)
    _check_choice("reorder", reorder, "shuffle", "none", "scr", "random")
    if reorder == "random":
        # Not from torch's generator, which ranks of one distributed job often seed differently.
        return Reorder(random.Random(mid).sample(range(2 * mid), 2 * mid))
    if reorder == "scr":
        order = [tap + i for triple in colour_triples(mid) for tap in (0, mid) for i in triple]
        return Reorder(order, saved=False)
    if reorder == "shuffle" and groups > 1:
        return Reorder(shuffle_order(2 * mid, groups), saved=False)
    return None


@known
class SdcBlock(AlwaysFused):
    """Expands, filters twice depthwise, and projects both filtered sets.

    Args:
        groups: Of both 1x1 convs, or a pair with one count for each.
        merge: How the input joins the output: "add", "concat" or "none". The default adds at
            stride 1 and concatenates otherwise.
        pool: "avg" or "max", which shrinks the shortcut of a strided block.
        stride_in: The conv that takes the stride: the first "depthwise" one, or "expand".
        reorder: "shuffle", "none", "scr", "random", or a permutation of both sets' channels.
        successive: False makes the dcBlock, which lacks the first depthwise conv.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        expansion: int = 6,
        groups: int | tuple[int, int] = 3,
        *,
        merge: str | None = None,
        pool: str = "avg",
        kernel_size: int = 3,
        stride_in: str = "depthwise",
        reorder: str | Sequence[int] = "shuffle",
        successive: bool = True,
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels, stride=stride)
        check_counts(expansion=expansion, kernel_size=kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        self.merge = merge or ("add" if stride == 1 else "concat")
        _check_choice("merge", self.merge, "add", "concat", "none")
        _check_choice("pool", pool, *_POOLS)
        _check_choice("stride_in", stride_in, "depthwise", "expand")
        expand_groups, project_groups = groups if isinstance(groups, Sequence) else (groups, groups)
        mid = expansion * in_channels
        projected = out_channels - in_channels if self.merge == "concat" else out_channels
        if projected < 1:
            raise ValueError(
                f"out_channels must exceed in_channels ({in_channels}) for merge 'concat', "
                f"but is {out_channels}"
            )
        scr = isinstance(reorder, str) and reorder == "scr"
        if scr and (expand_groups % COLOURS or project_groups * 3 != mid):
            raise ValueError(
                f"reorder 'scr' needs groups that keep the {COLOURS} colours apart when expanding "
                f"and hold 3 of the {mid} expanded channels when projecting, not {groups}"
            )
        early, late = (stride, 1) if stride_in == "expand" else (1, stride)

        self.expand = conv_norm(in_channels, mid, 1, early, expand_groups)
        self.first: nn.Module | None = None
        if successive:
            self.first = conv_norm(mid, mid, kernel_size, late, mid)
        elif late > 1:
            self.first = nn.AvgPool2d(3, late, 1)
        self.second = conv_norm(mid, mid, kernel_size, 1, mid)
        self.reorder = _reorder_taps(reorder, mid, project_groups)
        self.project = conv_norm(2 * mid, projected, groups=project_groups, relu=False)

        shortcut = OrderedDict[str, nn.Module]()
        if self.merge != "none" and stride > 1:
            shortcut["pool"] = _POOLS[pool](3, stride, 1)
        if self.merge == "add" and scr:
            order = [i for triple in colour_triples(in_channels) for i in triple]
            shortcut["reorder"] = Reorder(order, saved=False)
        if self.merge == "add" and in_channels != out_channels:
            shortcut.update(conv_norm(in_channels, out_channels, relu=False).named_children())
        self.shortcut = nn.Sequential(shortcut) if shortcut else None
        install_throughout(self)

    def forward(self, x: Tensor) -> Tensor:
        once = self.expand(x)
        if self.first is not None:
            once = self.first(once)
        taps = torch.cat([once, self.second(once)], 1)
        y = self.project(taps if self.reorder is None else self.reorder(taps))
        if self.merge == "none":
            return y
        if self.shortcut is not None:
            x = self.shortcut(x)
        return x + y if self.merge == "add" else torch.cat([x, y], 1)


@known
class DPDBlock(AlwaysFused):
    """Depthwise with a multiplier, pointwise, depthwise. Adds its input where the shapes match."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, multiplier: int = 6
    ) -> None:
        super().__init__()
        check_counts(
            in_channels=in_channels, out_channels=out_channels, stride=stride, multiplier=multiplier
        )
        mid = multiplier * in_channels
        self.expand = conv_norm(in_channels, mid, 3, stride, in_channels)
        self.project = conv_norm(mid, out_channels)
        self.filter = conv_norm(out_channels, out_channels, 3, groups=out_channels)
        self.residual = stride == 1 and in_channels == out_channels
        install_throughout(self)

    def forward(self, x: Tensor) -> Tensor:
        y = self.filter(self.project(self.expand(x)))
        return x + y if self.residual else y


@known
class Bottleneck(AlwaysFused):
    """ResNet's block: 1x1 to ``width``, dense 3x3, then 1x1 to ``multiplier * width``."""

    def __init__(self, in_channels: int, width: int, stride: int = 1, multiplier: int = 4) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, width=width, stride=stride, multiplier=multiplier)
        out_channels = multiplier * width
        self.reduce = conv_norm(in_channels, width)
        self.dense = conv_norm(width, width, 3, stride)
        self.expand = self._expansion(width, out_channels)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = None
        if stride > 1 or in_channels != out_channels:
            self.shortcut = conv_norm(in_channels, out_channels, stride=stride, relu=False)
        install_throughout(self)

    @staticmethod
    def _expansion(width: int, out_channels: int) -> nn.Module:
        return conv_norm(width, out_channels, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(self.dense(self.reduce(x)))
        return self.relu(y + (x if self.shortcut is None else self.shortcut(x)))


@known
class PSDBlock(Bottleneck):
    """Pointwise, standard, depthwise: a bottleneck that widens through a channel multiplier."""

    @staticmethod
    def _expansion(width: int, out_channels: int) -> nn.Module:
        return conv_norm(width, out_channels, 3, groups=width, relu=False)
