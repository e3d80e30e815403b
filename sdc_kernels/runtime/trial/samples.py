"""Made-up operands for a call.

A model's own tensors would make a poor test: a zero scale or a blank example hides any fault. They
may also be a compiler's stand-ins, with no values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...chain import reference
from ...chain.analysis import pixel_count
from ...chain.building import resized
from ...chain.call import Call, autocast_dtype, is_channels_last
from ...chain.ops import Activation, Affine, Chain, Conv, Link, Norm, Pool, Resize, Role, Sum
from ...chain.shapes import Shape, slides_of, slot_shape, value_shapes
from ..operands import in_layout

FEW_IMAGES = 4
ENOUGH_VALUES = 16
"""For each channel of a norm. Batch statistics over fewer magnify rounding erratically."""
MOST_ELEMENTS = 2**25
"""Over all of a sample's values. In float64 they then take about 700 MB."""
ALIGNMENT = 16
"""The most elements that a kernel loads at once."""


class Spread(NamedTuple):
    """Where values lie ahead of an activation."""

    deviation: float
    centres: tuple[float, ...]
    """Ahead of a ReLU, for each channel in turn."""


CLEAR = Spread(0.75, (3, 3, 3, 3, 3, -12, 3, 3))
"""Shows faults in gradients. A value that rounds across a ReLU's kink changes its gradient
altogether, which on other data leaves a network's bfloat16 gradients over 100% off in plain
PyTorch too."""
WIDE = Spread(2.0, (1,))
"""Shows faults in activations, and in the first links of a deep chain. With the large means of
CLEAR, what zero padding leaves at the borders would drown their share of the outputs."""


def resizing_to(chain: Chain, shapes: Sequence[Shape]) -> Chain:
    """Where the chain resizes to a size, it takes that from these shapes of its values."""
    pairs = enumerate(zip(chain.links, shapes[chain.inputs :], strict=True))
    sizes = {
        index: (shape.height, shape.width)
        for index, (link, shape) in pairs
        if isinstance(link.op, Resize) and link.op.size is not None
    }
    return resized(chain, sizes) if sizes else chain


class Situation(NamedTuple):
    """A call, with what it leaves out about its operands and its thread."""

    call: Call
    dtypes: tuple[torch.dtype, ...]
    channels_last: tuple[bool, ...]
    autocast: torch.dtype | None

    @classmethod
    def of(cls, call: Call, operands: Sequence[Tensor]) -> Situation:
        layouts = tuple(bool(is_channels_last(operand)) for operand in operands)
        dtypes = tuple(operand.dtype for operand in operands)
        return cls(call, dtypes, layouts, autocast_dtype(call.device.type))

    def with_shapes(self, shapes: tuple[Shape, ...]) -> Situation:
        """The new call starts with no plans."""
        chain = resizing_to(self.call.chain, shapes)
        call = dataclasses.replace(self.call, chain=chain, shapes=shapes, plans={})
        return self._replace(call=call)


def _kind_of(side: int) -> str:
    return str(side) if side <= ALIGNMENT else f"{math.gcd(side, ALIGNMENT)}n"


def kinds_of_maps(chain: Chain, shapes: Sequence[Shape]) -> frozenset[str]:
    """What sizes may decide about machine code, for each value at which the maps' size is set."""
    links = enumerate(chain.links, chain.inputs)
    changed = [value for value, link in links if shapes[value][2:] != shapes[link.sources[0]][2:]]
    return frozenset(
        f"value {value} is {_kind_of(shapes[value].height)} by {_kind_of(shapes[value].width)}"
        for value in (*range(chain.inputs), *changed)
    )


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _cropped(chain: Chain, shapes: tuple[Shape, ...], axis: int) -> tuple[Shape, ...]:
    """Takes from every map all the multiples of 16 rows, or columns, that the smallest can spare.

    The longest window still fits in it, so that no tap reads only padding.
    """
    name = ("height", "width")[axis]
    sides = [getattr(shape, name) for shape in shapes]
    least = min((side for side in sides if side > 1), default=1)
    spans = [slides_of(link.op, shapes[link.sources[0]])[axis].span for link in chain.links]
    spare = max(least - max(ALIGNMENT + 1, *spans), 0) // ALIGNMENT * ALIGNMENT
    sizes = [
        shape._replace(**{name: side - spare * round(side / least)})
        for shape, side in zip(shapes, sides, strict=True)
    ]
    with contextlib.suppress(ValueError):
        cropped = value_shapes(resizing_to(chain, sizes), sizes[: chain.inputs])
        if kinds_of_maps(chain, cropped) == kinds_of_maps(chain, shapes):
            return cropped
    return shapes


def shortage(call: Call) -> float:
    """How many times too few values the call's smallest norm has, or 1 if it has enough."""
    return max([1, *(ENOUGH_VALUES / pixel_count(shape) for shape in call.normed_shapes)])


def few_images(situation: Situation) -> Situation:
    """A small call that takes the same kernels."""
    call = situation.call

    def with_batch(shapes: Sequence[Shape], batch: int) -> tuple[Shape, ...]:
        return tuple(shape._replace(batch=batch) for shape in shapes)

    real = call.shapes[0].batch
    needed = [math.ceil(ENOUGH_VALUES / (s.height * s.width)) for s in call.normed_shapes]
    shapes = with_batch(call.shapes, wanted := max([min(real, FEW_IMAGES), *needed]))
    if _elements(shapes) > MOST_ELEMENTS:
        shapes = _cropped(call.chain, shapes, axis=0)
    if _elements(shapes) > MOST_ELEMENTS:
        shapes = _cropped(call.chain, shapes, axis=1)
    fitting = max(wanted * MOST_ELEMENTS // _elements(shapes), min(real, 2))
    return situation.with_shapes(with_batch(shapes, min(wanted, fitting)))


def _run_link(link: Link, sources: Sequence[Tensor], tensors: dict[Role, Tensor]) -> Tensor:
    count = len(sources)
    alone = Chain(count, (dataclasses.replace(link, sources=tuple(range(count))),), (count,))
    return reference.run(alone, [*sources, *(tensors[role] for role in link.roles)])[0][0]


def _centring_role(link: Link) -> Role | None:
    """The tensor that can move values away from a ReLU's kink."""
    if isinstance(link.norm, Affine) and (link.norm.factor, link.norm.offset) != (1, 0):
        return None
    role: Role = "shift" if link.norm else "bias"
    is_relu = link.activation in (Activation.RELU, Activation.RELU6, Activation.LEAKY_RELU)
    return role if is_relu and role in link.roles else None


def _is_smooth(link: Link) -> bool:
    smooth = "NONE", "SILU", "SIGMOID", "GELU", "GELU_TANH"
    return link.activation.name in smooth or (link.activation, link.alpha) == (Activation.ELU, 1)


def meets_kinks(chain: Chain, spread: Spread) -> bool:
    return any(
        not (_is_smooth(link) or (spread is CLEAR and _centring_role(link)))
        or (isinstance(link.op, Pool) and link.op.kind == "max")
        for link in chain.links
    )


class Sampler:
    """Draws from generators of its own."""

    def __init__(self, device: torch.device, seed: int, spread: Spread) -> None:
        self.device, self.spread = device, spread
        self._for_maps = torch.Generator(device).manual_seed(seed)
        self._for_tensors = torch.Generator().manual_seed(seed)

    def _map(self, shape: Shape) -> Tensor:
        return torch.randn(shape, generator=self._for_maps, dtype=torch.float32, device=self.device)

    def inputs(self, situation: Situation) -> list[Tensor]:
        """Each map has a mean of its own, so that pooling does not make all images alike."""
        call = situation.call
        inputs = []
        for index, shape in enumerate(call.shapes[: call.chain.inputs]):
            x = self._map(shape).add_(self._map(Shape(*shape[:2], 1, 1)), alpha=0.5)
            inputs.append(in_layout(x, situation.dtypes[index], situation.channels_last[index]))
        return inputs

    def output_gradients(self, call: Call) -> list[Tensor]:
        """Small enough that their sums over a large batch fit in float16."""
        return [
            in_layout(self._map(call.shapes[value]) / 64, call.dtypes[value], call.channels_last)
            for value in call.chain.outputs
        ]

    def _tensor(self, link: Link, role: Role, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.randn(shape, generator=self._for_tensors, dtype=torch.float32)
        if role == "weight":
            return tensor / math.sqrt(math.prod(shape[1:]))
        if role in ("scale", "variance"):
            return (1 + 0.2 * tensor.tanh()) * (self.spread.deviation if role == "scale" else 1)
        if role == _centring_role(link):
            centres = torch.tensor(self.spread.centres)
            return 0.1 * tensor + centres[torch.arange(len(tensor)) % len(centres)]
        return 0.3 * tensor

    def tensors(self, situation: Situation, balanced_on: Sequence[Tensor] = ()) -> list[Tensor]:
        """One for each of the chain's slots, fitted to some inputs if any are given."""
        call, chain = situation.call, situation.call.chain
        by_link: list[dict[Role, Tensor]] = [{} for _ in chain.links]
        for slot in chain.slots:
            shape = slot_shape(chain, call.shapes, slot)
            drawn = self._tensor(chain.links[slot.link], slot.role, shape)
            by_link[slot.link][slot.role] = drawn.to(self.device, torch.float64)
        if balanced_on:
            _balance(chain, balanced_on, by_link, self.spread.deviation)
        traits = list(zip(situation.dtypes, situation.channels_last, strict=True))[chain.inputs :]
        slots = zip(chain.slots, traits, strict=True)
        return [in_layout(by_link[link][role], *trait) for (link, role), trait in slots]


def _balance(
    chain: Chain, inputs: Sequence[Tensor], by_link: list[dict[Role, Tensor]], deviation: float
) -> None:
    """Fits weights, fixed norms and affines to the inputs, so that values neither fade nor grow."""
    links = enumerate(chain.links)
    unbalanced = [i for i, link in links if link.roles and i not in chain.batch_normed]
    values = [x.double() for x in inputs]
    for link, tensors in zip(chain.links[: max(unbalanced, default=-1) + 1], by_link, strict=False):
        op = dataclasses.replace(link.op, bias=False) if isinstance(link.op, Conv) else link.op
        raw = _run_link(Link(op, link.sources), [values[s] for s in link.sources], tensors)
        # A few images say nothing of a channel's own spread on 1x1 maps.
        mean = raw.mean((0, 2, 3) if raw[0, 0].numel() > 1 else (0, 1, 2, 3), keepdim=True)
        if isinstance(link.norm, Affine) and link.norm.scale:
            mean = mean * link.norm.shift
            tensors["scale"] *= ((raw - mean).square().mean() + 1e-3).rsqrt()
            if link.norm.shift:
                centre = mean.flatten() + tensors.get("bias", 0)
                tensors["shift"] -= centre * link.norm.factor * tensors["scale"]
        elif "weight" in tensors and not isinstance(link.norm, Norm):
            mean = mean * ("bias" in tensors)
            gain = deviation * ((raw - mean).square().mean() + 1e-3).rsqrt()
            raw, tensors["weight"] = raw * gain, tensors["weight"] * gain
            if "bias" in tensors:
                tensors["bias"] -= mean.flatten() * gain
        elif "mean" in tensors:
            tensors["mean"] += mean.flatten() + tensors.get("bias", 0)
            tensors["variance"] *= (raw - mean).square().mean() + 1e-3
        raw = raw + tensors["bias"].view(-1, 1, 1) if "bias" in tensors else raw
        values.append(_run_link(dataclasses.replace(link, op=Sum()), [raw], tensors))
