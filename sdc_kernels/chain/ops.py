"""The description of a chain: the data that every executor runs.

A chain numbers its values. Its inputs come first, and each link adds one more:
``activation(norm(op(sources)))``. Every value is an (N, C, H, W) tensor.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


class Activation(enum.IntEnum):
    """``reference.py`` defines each by the function of that name in ``torch.nn.functional``."""

    NONE = 0
    RELU = 1
    RELU6 = 2
    SILU = 3
    HARDSWISH = 4
    SIGMOID = 5
    HARDSIGMOID = 6
    LEAKY_RELU = 7
    ELU = 8
    GELU = 9
    GELU_TANH = 10


Sizes = int | tuple[int, int]
"""Down, then across. One number stands for both."""
Sides = tuple[int, int, int, int]
"""Top, bottom, left, right."""


@dataclass(frozen=True)
class Conv:
    """A grouped convolution. Padding "same" is TensorFlow's: any odd pixel goes last."""

    channels: int
    kernel: Sizes = 1
    stride: Sizes = 1
    padding: Sizes | Sides | Literal["same"] = 0
    groups: int = 1
    bias: bool = False
    linear: bool = False
    """It stands for ``F.linear`` over the channels, so it is a plain 1x1 conv with one group, and
    its TF32 follows PyTorch's switch for matrix products instead of that for convolutions."""
    dilation: Sizes = 1


@dataclass(frozen=True)
class Pool:
    """``avg_pool2d`` or ``max_pool2d``, with PyTorch's defaults for their other arguments."""

    kind: Literal["avg", "max"]
    kernel: Sizes
    stride: Sizes
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True


@dataclass(frozen=True)
class Gather:
    """``cat(sources, 1)[:, order]``. It takes no norm or activation, so it need never be stored."""

    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Sum:
    """Adds sources of one shape. With one source, it only carries a norm or an activation."""


@dataclass(frozen=True)
class Mean:
    """The average of each map, as a 1x1 map."""


@dataclass(frozen=True)
class Product:
    """The first source times the second, which has its shape or, like a gate, 1x1 maps."""


@dataclass(frozen=True)
class Resize:
    """``F.interpolate``, by a scale or else to a size."""

    scale: float | tuple[float, float] | None = None
    size: Sizes | None = None
    mode: Literal["nearest", "bilinear"] = "nearest"
    align_corners: bool = False


@dataclass(frozen=True)
class Standardise:
    """Gives each pixel's channels mean 0 and variance 1: LayerNorm, up to its affine."""

    eps: float = 1e-5


Op = Conv | Pool | Gather | Sum | Mean | Product | Resize | Standardise


@dataclass(frozen=True)
class Norm:
    """BatchNorm, over the batch's own statistics or over a given mean and variance."""

    batch: bool
    eps: float = 1e-5
    scale: bool = True
    shift: bool = True


@dataclass(frozen=True)
class Affine:
    """``x * factor * scale + shift + offset``, with a scale and a shift for each channel.

    As in any product, their dtypes promote the result's.
    """

    scale: bool = False
    shift: bool = False
    factor: float = 1.0
    offset: float = 0.0


Role = Literal["weight", "bias", "scale", "shift", "mean", "variance"]


@dataclass(frozen=True)
class Link:
    op: Op
    sources: tuple[int, ...]
    norm: Norm | Affine | None = None
    activation: Activation = Activation.NONE
    alpha: float = 0.0
    """The slope of a leaky ReLU, or the scale of an ELU's negative side."""

    @property
    def takes_statistics(self) -> bool:
        return isinstance(self.norm, Norm) and self.norm.batch

    @property
    def roles(self) -> tuple[Role, ...]:
        """The tensors that this link reads, in the order in which they are passed."""
        op, norm = self.op, self.norm
        fixed = isinstance(norm, Norm) and not norm.batch
        present: dict[Role, bool] = {
            "weight": isinstance(op, Conv),
            "bias": isinstance(op, Conv) and op.bias,
            "scale": norm is not None and norm.scale,
            "shift": norm is not None and norm.shift,
            "mean": fixed,
            "variance": fixed,
        }
        return tuple(role for role, used in present.items() if used)


class Slot(NamedTuple):
    link: int
    role: Role


@dataclass(frozen=True, eq=False)
class Chain:
    """Links in the order that data flows. Plans are cached per object, so build each chain once."""

    inputs: int
    links: tuple[Link, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        for value, link in enumerate(self.links, self.inputs):
            count = len(link.sources)
            if isinstance(link.op, Gather | Sum):
                fits = count >= 1
            else:
                fits = count == (2 if isinstance(link.op, Product) else 1)
            if not fits or not all(0 <= source < value for source in link.sources):
                raise ValueError(f"sources {link.sources} do not suit value {value}, a {link.op}")
            if isinstance(link.op, Gather) and (link.norm or link.activation):
                raise ValueError("a Gather takes no norm or activation; follow it with a Sum")
        values = range(self.inputs, self.inputs + len(self.links))
        outputs = self.outputs
        if not outputs or len(set(outputs)) < len(outputs) or any(v not in values for v in outputs):
            raise ValueError(f"outputs must be distinct values that links make, not {outputs}")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """What each entry of a call's flat list of tensors is."""
        return tuple(Slot(i, role) for i, link in enumerate(self.links) for role in link.roles)

    @cached_property
    def batch_normed(self) -> tuple[int, ...]:
        """The links that take batch statistics."""
        return tuple(i for i, link in enumerate(self.links) if link.takes_statistics)

    @cached_property
    def fixed_statistics(self) -> tuple[int, ...]:
        """The operands that are a norm's given mean or variance."""
        slots = enumerate(self.slots, self.inputs)
        return tuple(index for index, slot in slots if slot.role in ("mean", "variance"))
