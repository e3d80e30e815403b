"""How every kernel loads: norms and activations are applied to a tile on its way in.

Forward, a kernel calls ``read``, and backward ``read_gradient``. Masked elements come out as zero,
which is what padding needs. They load as zero, so it is enough to mask a norm's offset, and one
selection then serves all the elements that share a mask.
"""

import triton
import triton.language as tl

from ..records import Gradient, Value
from .activations import activate
from .indexing import Site, load
from .norms import Affine, GradientAffine
from .optional import given


@triton.jit
def finish(value: Value, factors: Affine, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Applies a value's norm and activation to a raw tile that is zero where it is masked."""
    if given(value.norm):
        x = x * factors.gain + tl.where(mask, factors.offset, 0.0)
    if given(value.activation):
        x = activate(x, value.activation).y
        if value.activation.name == "SIGMOID" or value.activation.name == "HARDSIGMOID":
            x = tl.where(mask, x, 0.0)
    return x


@triton.jit
def read(value: Value, factors: Affine, at: Site) -> tl.tensor:
    return finish(value, factors, load(value.raw, at), at.mask)


@triton.jit
def through_norm(
    gradient: Gradient, factors: GradientAffine, g: tl.tensor, raw: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """From the gradient of a norm's output to that of its input."""
    if given(gradient.terms):
        g = g * factors.gain + (raw * factors.slope + tl.where(mask, factors.offset, 0.0))
    elif given(gradient.norm):
        g *= factors.gain
    return g


@triton.jit
def read_gradient(gradient: Gradient, factors: GradientAffine, at: Site) -> tl.tensor:
    return through_norm(gradient, factors, load(gradient.maps, at), load(gradient.raw, at), at.mask)
