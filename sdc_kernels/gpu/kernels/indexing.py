"""Where a tile's elements are. A tile has channels down and pixels across."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Geometry, Maps, Window
from .optional import given


class Site(NamedTuple):
    """A tile's elements within a tensor. The fields broadcast to the tile's shape."""

    channel: tl.tensor
    image: tl.tensor
    pixel: tl.tensor
    area: tl.tensor
    """Of one map."""
    mask: tl.tensor


class Positions(NamedTuple):
    """A tile's row of pixels, and which of them the batch has."""

    image: tl.tensor
    pixel: tl.tensor
    valid: tl.tensor


@triton.jit
def lookup(table: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The channel that a table gives for each index. With no table it is the index itself."""
    if given(table):
        index = tl.load(table + index, live, other=0)
    return index


@triton.jit
def per_channel(pointer: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointer + channel, live, other=0.0).to(tl.float32)


@triton.jit
def put(pointer: tl.tensor, channel: tl.tensor, live: tl.tensor, x: tl.tensor) -> None:
    if given(pointer):
        tl.store(pointer + channel, x.to(pointer.dtype.element_ty), live)


@triton.jit
def channel_block(count: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's column of indices, and which of them are below ``count``."""
    index = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return index, index < count


@triton.jit
def locate(start: tl.tensor, batch: tl.tensor, area: tl.tensor, PIXELS: tl.constexpr) -> Positions:
    """Tiles run on from one image into the next."""
    position = start * PIXELS + tl.arange(0, PIXELS)[None, :]
    return Positions(position // area, position % area, position < batch * area)


@triton.jit
def tile_count(size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (size + (TILE - 1)) // TILE


@triton.jit
def address(maps: Maps, at: Site) -> tl.tensor:
    # One image always fits 32-bit offsets; a batch need not.
    start = maps.data + at.image.to(tl.int64) * (maps.channels * at.area)
    if maps.layout.channels_last:
        pointer = start + (at.channel + at.pixel * maps.channels)
    else:
        pointer = start + at.channel * at.area + at.pixel
    return pointer


@triton.jit
def load(maps: Maps, at: Site) -> tl.tensor:
    x = 0.0
    if given(maps):
        x = tl.load(address(maps, at), at.mask, other=0.0).to(tl.float32)
    return x


@triton.jit
def store(maps: Maps, at: Site, x: tl.tensor) -> None:
    if given(maps):  # noqa: SIM102 (Triton evaluates both sides of an ``and``)
        if given(maps.data):
            tl.store(address(maps, at), x.to(maps.data.dtype.element_ty), at.mask)


@triton.constexpr_function
def tap_count(down: Sequence[int], across: Sequence[int]) -> int:
    """Of a window, given as ``*window``. Such a function gets its slides without field names."""
    height, _, _, _, _ = down
    width, _, _, _, _ = across
    return height * width


@triton.constexpr_function
def _moves(down: Sequence[int], across: Sequence[int]) -> bool:
    """Whether an output reads any pixel but its own."""
    return any(kernel * stride + a + b > 1 for kernel, stride, _, a, b in (down, across))


@triton.jit
def _tap_offsets(tap: tl.tensor, window: Window) -> tl.tuple:
    """A tap's row and column, counted from the first one that is not padding."""
    row = tap // window.across.kernel
    column = tap - row * window.across.kernel
    down = row * window.down.dilation - window.down.before
    return down, column * window.across.dilation - window.across.before


@triton.jit
def input_pixel(shape: Geometry, pixel: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The input pixel that an output pixel reads at one tap, with padding masked off."""
    if _moves(*shape.window):
        down, across = _tap_offsets(tap, shape.window)
        y = pixel // shape.out_width * shape.window.down.stride + down
        x = pixel % shape.out_width * shape.window.across.stride + across
        pixel = y * shape.width + x
        mask = mask & (y >= 0) & (y < shape.height) & (x >= 0) & (x < shape.width)
    return pixel, mask


@triton.jit
def output_pixel(shape: Geometry, pixel: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The output pixel that reads an input pixel at one tap, masked off where there is none."""
    DOWN: tl.constexpr = shape.window.down.stride
    ACROSS: tl.constexpr = shape.window.across.stride
    if _moves(*shape.window):
        down, across = _tap_offsets(tap, shape.window)
        y = pixel // shape.width - down
        x = pixel % shape.width - across
        mask = mask & (y >= 0) & (x >= 0) & (y % DOWN == 0) & (x % ACROSS == 0)
        y = y // DOWN
        x = x // ACROSS
        pixel = y * shape.out_width + x
        mask = mask & (y < shape.out_height) & (x < shape.out_width)
    return pixel, mask
