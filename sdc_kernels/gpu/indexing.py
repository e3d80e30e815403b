"""Where a tile's elements are.

A tile has channels down and pixels across. Its place, ``at``, is the tuple
``(channel, image, pixel, area, mask)``, whose members broadcast to the tile's shape.
"""

import triton
import triton.language as tl

from .records import Geometry, Maps, given


@triton.jit
def lookup(table: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The channel that a table gives for each index. With no table it is the index itself."""
    if given(table):
        index = tl.load(table + index, live, other=0)
    return index


@triton.jit
def channel_block(count: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's column of indices, and which of them are below ``count``."""
    index = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return index, index < count


@triton.jit
def locate(start: tl.tensor, batch: tl.tensor, area: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """The image and pixel of a row of positions. Tiles run on from one image into the next."""
    position = start * PIXELS + tl.arange(0, PIXELS)[None, :]
    return position // area, position % area, position < batch * area


@triton.jit
def tile_count(size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (size + (TILE - 1)) // TILE


@triton.jit
def address(maps: Maps, at: tl.tuple) -> tl.tensor:
    channel, image, pixel, area, _ = at
    # One image always fits 32-bit offsets; a batch need not.
    start = maps.data + image.to(tl.int64) * (maps.channels * area)
    if maps.channels_last:
        pointer = start + channel + pixel * maps.channels
    else:
        pointer = start + channel * area + pixel
    return pointer


@triton.jit
def load(maps: Maps, at: tl.tuple) -> tl.tensor:
    return tl.load(address(maps, at), at[4], other=0.0).to(tl.float32)


@triton.jit
def store(maps: Maps, at: tl.tuple, x: tl.tensor) -> None:
    if given(maps):
        tl.store(address(maps, at), x.to(maps.data.dtype.element_ty), at[4])


@triton.jit
def tap_offsets(tap: tl.tensor, shape: Geometry) -> tl.tuple:
    """A tap's row and column, counted from the first one that is not padding."""
    row = tap // shape.kernel
    return row - shape.top, tap - row * shape.kernel - shape.left


@triton.jit
def input_pixel(shape: Geometry, pixel: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The input pixel that an output pixel reads at one tap, with padding masked off."""
    if shape.kernel * shape.stride + shape.top > 1:
        down, across = tap_offsets(tap, shape)
        y = pixel // shape.out_width * shape.stride + down
        x = pixel % shape.out_width * shape.stride + across
        pixel = y * shape.width + x
        mask = mask & (y >= 0) & (y < shape.height) & (x >= 0) & (x < shape.width)
    return pixel, mask


@triton.jit
def output_pixel(shape: Geometry, pixel: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The output pixel that reads an input pixel at one tap, masked off where there is none."""
    if shape.kernel * shape.stride + shape.top > 1:
        down, across = tap_offsets(tap, shape)
        y = pixel // shape.width - down
        x = pixel % shape.width - across
        mask = mask & (y >= 0) & (x >= 0) & (y % shape.stride == 0) & (x % shape.stride == 0)
        y = y // shape.stride
        x = x // shape.stride
        pixel = y * shape.out_width + x
        mask = mask & (y < shape.out_height) & (x < shape.out_width)
    return pixel, mask
