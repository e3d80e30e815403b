"""Tiles for Triton's interpreter, which takes as long over a large tile as over a small one."""

from __future__ import annotations

from ..records import Cell, Geometry, Maps, PartStep
from .tiling import GemmTile, Tile, Tiling, gemm_side


class InterpreterTiling(Tiling):
    most_parts = 2
    part_step = PartStep(2)
    least_weight_pixels = 1

    def totals(self) -> dict[str, int]:
        return {**super().totals(), "ROWS": 64, "WEIGHTS": 4096}

    def channelwise(self, channels_last: bool, windowed: bool = False) -> Tile:
        return Tile(64, 256)

    def depthwise(self, shape: Geometry, maps: Maps, itemsize: int, backward: bool) -> Cell:
        halo = super().depthwise(shape, maps, itemsize, backward).halo
        return Cell(64, 256, 1, 1, "share" if halo == "zero" else halo)

    def fits_in_cells(self, rows: int, loads: int, math: str) -> bool:
        return loads <= 32

    def with_product(self, shape: Geometry, itemsize: int, backward: bool) -> Cell:
        return Cell(16, 256, 1, 1, "share")

    def over_channels(self, rows: int, depth: int, itemsize: int | None) -> GemmTile:
        return GemmTile(gemm_side(rows, 64), 256, gemm_side(depth, 64))

    def for_moments(self, tile: GemmTile) -> GemmTile:
        return tile

    def over_pixels(self, outputs: int, inputs: int, itemsize: int | None) -> GemmTile:
        return GemmTile(gemm_side(outputs, 64), gemm_side(inputs, 64), 256)
