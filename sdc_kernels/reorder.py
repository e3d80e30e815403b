"""Channel permutations: the module that applies one, and the orders that SdcNet uses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .chain.call import is_channels_last
from .chain.shapes import check_groups, check_order
from .fusion.capture.reader import known, leaf

COLOURS = 3


def shuffle_order(channels: int, groups: int) -> tuple[int, ...]:
    """ShuffleNet's channel shuffle: one channel from each group in turn."""
    check_groups(groups, channels, channels)
    width = channels // groups
    return tuple(group * width + i for i in range(width) for group in range(groups))


def colour_triples(channels: int) -> list[tuple[int, ...]]:
    """Specific colour reordering, for channels that are a third red, then green, then blue.

    The first half of each colour makes triples of that colour alone. The other halves make triples
    that hold one channel of each colour.
    """
    if channels < 1 or channels % (COLOURS * 6):
        raise ValueError(f"reorder 'scr' needs a multiple of 18 channels, not {channels}")
    width = channels // COLOURS
    starts = range(0, channels, width)
    pure = [tuple(range(s + i, s + i + 3)) for s in starts for i in range(0, width // 2, 3)]
    return pure + [tuple(s + i for s in starts) for i in range(width // 2, width)]


@leaf
def _permute_channels(
    x: Tensor, index: Tensor, shuffle_groups: int | None, order: str = ""
) -> Tensor:
    """One copy, made in the order that ``x`` lies in memory so that the result keeps its layout.

    ``order`` spells out ``index``, for a chain that takes this call. Tracers pass text on whole.
    """
    if x.dim() != 4 or x.size(1) != index.size(0):
        raise ValueError(f"input must be (N, {index.size(0)}, H, W), not {tuple(x.shape)}")
    axis = 3 if is_channels_last(x) else 1
    x = x.movedim(1, axis)
    if shuffle_groups:
        x = x.unflatten(axis, (shuffle_groups, x.size(axis) // shuffle_groups))
        x = x.transpose(axis, axis + 1).flatten(axis, axis + 1)
    else:
        x = x.gather(axis, index.to(x.device).view(-1, *[1] * (3 - axis)).expand_as(x))
    return x.movedim(axis, 1)


@known
class Reorder(nn.Module):
    """``x[:, order]`` for a permutation. With ``saved``, the state dict carries the permutation.

    The index is no buffer, since weight averaging rounds those down and ``to_empty`` wipes them.
    """

    def __init__(self, order: Iterable[int], saved: bool = True) -> None:
        super().__init__()
        self.saved = saved
        self._set_order(order)
        self._place_index(torch.get_default_device())

    def _set_order(self, order: Iterable[int]) -> None:
        indices = tuple(map(operator.index, order))
        channels = len(indices)
        check_order(indices, channels)
        self.order: tuple[int, ...] = indices
        self.order_text = " ".join(map(str, indices))
        divisors = (groups for groups in range(2, channels) if channels % groups == 0)
        shuffles = (groups for groups in divisors if shuffle_order(channels, groups) == indices)
        self.shuffle_groups = next(shuffles, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 stored no text.
        super().__setstate__({"order_text": " ".join(map(str, state["order"]))} | state)

    def _place_index(self, device: torch.device) -> None:
        self.index = torch.tensor(self.order, device="cpu" if device.type == "meta" else device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._place_index(fn(self.index).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.saved:
            destination[f"{prefix}index"] = self.index.clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing, _, errors = args
        key = f"{prefix}index"
        if self.saved and key not in state:
            missing.append(key)
        elif self.saved and (index := state.pop(key)).shape != self.index.shape:
            errors.append(f"{key} must list {len(self.order)} channels, not {tuple(index.shape)}")
        elif self.saved:
            self._set_order(index.tolist())
            self._place_index(self.index.device)
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, x: Tensor) -> Tensor:
        return _permute_channels(x, self.index, self.shuffle_groups, self.order_text)

    def extra_repr(self) -> str:
        shuffle = f", shuffle of {self.shuffle_groups} groups" if self.shuffle_groups else ""
        return f"{len(self.order)} channels{shuffle}"
