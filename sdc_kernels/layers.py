"""The fused operations as layers: ordinary PyTorch modules that fuse themselves."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .chain.shapes import check_groups
from .functional import activation_named, as_order, checked_permutation, one_integer
from .fusion.capture.reader import known
from .fusion.install import install_throughout
from .fusion.ownership import AlwaysFused
from .reorder import Reorder, shuffle_order

_ACTIVATIONS = {name.upper(): getattr(nn, name) for name in nn.modules.activation.__all__}


class _ConvUnit(AlwaysFused):
    def _build(self, conv: nn.Conv2d, norm: bool, activation: str | None) -> None:
        name = activation_named(activation).name.replace("_", "")
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels) if norm else nn.Identity()
        self.activation = _ACTIVATIONS.get(name, nn.Identity)()
        install_throughout(self)


@known
class DepthwiseConv2d(_ConvUnit):
    """A depthwise conv padded by ``kernel_size // 2``, then optional BatchNorm and activation.

    Output channel k is a filter of input channel ``k // multiplier``.
    """

    def __init__(
        self,
        channels: int,
        multiplier: int = 1,
        kernel_size: int = 3,
        stride: int = 1,
        *,
        bias: bool = False,
        norm: bool = False,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        channels = one_integer("channels", channels, 1)
        out_channels = channels * one_integer("multiplier", multiplier, 1)
        kernel, stride = (
            one_integer("kernel_size", kernel_size, 1),
            one_integer("stride", stride, 1),
        )
        conv = nn.Conv2d(channels, out_channels, kernel, stride, kernel // 2, 1, channels, bias)
        self._build(conv, norm, activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))


@known
class SuccessiveDepthwiseConv2d(AlwaysFused):
    """Two depthwise layers in a row, returning both X' and X''. The first takes the stride."""

    def __init__(
        self,
        channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        *,
        bias: bool = False,
        norm: bool = False,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.first, self.second = (
            DepthwiseConv2d(
                channels, 1, kernel_size, s, bias=bias, norm=norm, activation=activation
            )
            for s in (stride, 1)
        )
        install_throughout(self)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        once = self.first(x)
        return once, self.second(once)


@known
class ReorderGroupConv1x1(_ConvUnit):
    """Joins its inputs, permutes their ``in_channels`` channels, and applies a grouped 1x1 conv.

    ``order`` defaults to ShuffleNet's channel shuffle. A given one is saved in the state dict.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        groups: int = 1,
        order: Sequence[int] | Tensor | None = None,
        *,
        bias: bool = False,
        norm: bool = False,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        in_channels = one_integer("in_channels", in_channels, 1)
        out_channels = one_integer("out_channels", out_channels, 1)
        check_groups(one_integer("groups", groups, 1), in_channels, out_channels)
        given = as_order(order)
        if given is None:
            self.reorder = Reorder(shuffle_order(in_channels, groups), saved=False)
        else:
            self.reorder = Reorder(checked_permutation(given, in_channels))
        conv = nn.Conv2d(in_channels, out_channels, 1, groups=groups, bias=bias)
        self._build(conv, norm, activation)

    def forward(self, inputs: Tensor | Sequence[Tensor], *more: Tensor) -> Tensor:
        """Takes its inputs as one list, or one after another."""
        parts = [*inputs, *more] if isinstance(inputs, Sequence) else [inputs, *more]
        x = torch.cat(parts, 1) if len(parts) != 1 else parts[0]
        return self.activation(self.norm(self.conv(self.reorder(x))))
