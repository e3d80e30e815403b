"""How time and memory grow with the work, over changing shapes, and on denormal values."""

from __future__ import annotations

import random
import timeit

import sdc_models
import torch
from torch import Tensor, nn
from workers import status_bytes

import sdc_kernels as sk
from sdc_kernels.cpu import pool


def step(model: nn.Module, images: Tensor) -> None:
    model.zero_grad()
    model(images).square().mean().backward()


def seconds(model: nn.Module, images: Tensor) -> float:
    step(model, images)
    return min(timeit.repeat(lambda: step(model, images), number=1, repeat=3))


def resident_mb() -> int:
    return round(status_bytes("VmRSS") / 1e6)


def growth() -> None:
    model = sdc_models.create_model("sdcnet_s")
    for batch, side in (128, 32), (1280, 32), (128, 104):
        sk.release_workspace()
        taken = seconds(model, torch.randn(batch, 3, side, side))
        work = batch * side**2 / (128 * 32**2)
        cost = f"{taken * 1e3:.0f} ms, {pool._pool.peak / 1e6:.0f} MB of buffers"
        print(f"{work:.1f}x the work (batch {batch}, {side}x{side}): {cost}")


def changing_shapes() -> None:
    rng, block = random.Random(0), sk.SdcBlock(24, 24)
    sk.release_workspace()
    readings = []
    for index in range(1, 1001):
        step(block, torch.randn(rng.randint(2, 32), 24, rng.randint(4, 40), rng.randint(4, 40)))
        if index % 200 == 0:
            readings.append(resident_mb())
    sk.release_workspace()
    print(f"resident MB every 200 steps: {readings}; once released: {resident_mb()}")


def denormals() -> None:
    images = torch.randn(32, 24, 16, 16)
    for name, block in ("fused", sk.SdcBlock(24, 24)), ("eager", sk.unfuse(sk.SdcBlock(24, 24))):
        slowdown = seconds(block, images * 1e-40) / seconds(block, images)
        print(f"{name} on denormals: {slowdown:.2f}x the time")


if __name__ == "__main__":
    growth()
    changing_shapes()
    denormals()
