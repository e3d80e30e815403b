"""Tiles for Triton's interpreter, which takes as long over a large tile as over a small one."""

from __future__ import annotations

from .tiling import GemmTile, Tile, Tiling, gemm_side


class InterpreterTiling(Tiling):
    most_parts = 2

    def totals(self) -> dict[str, int]:
        return {**super().totals(), "ROWS": 64, "WEIGHTS": 4096}

    def channelwise(self, channels_last: bool, windowed: bool = False) -> Tile:
        return Tile(64, 256)

    def depthwise(self, kernel: int, stride: int, channels_last: bool) -> Tile:
        return Tile(64, 256, min(super().depthwise(kernel, stride, channels_last).rows, 2))

    def over_channels(self, rows: int, depth: int, large: bool) -> GemmTile:
        return GemmTile(gemm_side(rows, 64), 256, gemm_side(depth, 64))

    def over_pixels(self, outputs: int, inputs: int, large: bool) -> GemmTile:
        return GemmTile(gemm_side(outputs, 64), gemm_side(inputs, 64), 256)
