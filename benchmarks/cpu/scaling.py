"""Time and memory with more work, more threads, changing shapes and denormals, and deployed."""

from __future__ import annotations

import contextlib
import functools
import random
import statistics
import timeit
from collections.abc import Callable
from unittest import mock

import sdc_models
import torch
import torchvision
from torch import Tensor, nn
from workers import WorkerProcess, status_bytes

import sdc_kernels as sk
from sdc_kernels.cpu import executor, isa, pool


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
    for batch, side in (128, 32), (1280, 32), (128, 104), (5120, 32):
        sk.release_workspace()
        taken = seconds(model, torch.randn(batch, 3, side, side))
        work = batch * side**2 / (128 * 32**2)
        cost = f"{taken * 1e3:.0f} ms, {pool.usage().peak / 1e6:.0f} MB of buffers"
        print(f"{work:.1f}x the work (batch {batch}, {side}x{side}): {cost}")


def many_threads() -> None:
    """Counts hold on any machine, but the work is timed on one thread."""
    own_threads = torch.get_num_threads()
    mobilenet = sk.fuse(torchvision.models.mobilenet_v2())
    for name, model, shape in [
        ("sdcnet_s", sdc_models.create_model("sdcnet_s"), (128, 3, 32, 32)),
        ("MobileNetV2", mobilenet, (32, 3, 224, 224)),
        ("MobileNetV2", mobilenet, (128, 3, 64, 64)),
    ]:
        images = torch.randn(shape)
        torch.set_num_threads(1)
        work = seconds(model, images)
        for threads in own_threads, 16, 64:
            sk.release_workspace()
            with mock.patch.object(executor, "setting", lambda n=threads: (isa.current(), n)):
                meetings = meetings_in(functools.partial(step, model, images))
            between = f"{work / threads / meetings * 1e6:.0f} us of work between two"
            buffers = f"{pool.usage().peak / 1e6:.0f} MB of buffers"
            print(f"{name} {shape}, {threads} threads: {meetings} meetings, {between}, {buffers}")
    torch.set_num_threads(own_threads)


def meetings_in(run: Callable[[], None]) -> int:
    """The kernels return their count."""
    counts: list[int] = []
    plan = isa.load(isa.current()).Plan

    def counting(kernel: Callable[..., int]) -> Callable[..., None]:
        return lambda *arguments: counts.append(kernel(*arguments))

    with mock.patch.multiple(
        plan, forward=counting(plan.forward), backward=counting(plan.backward)
    ):
        run()
    return sum(counts)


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
        ratios = [seconds(block, images * 1e-40) / seconds(block, images) for _ in range(15)]
        slowdown = statistics.median(ratios)
        print(f"{name} on denormals: {slowdown:.2f}x the time")


def footprint(name: str, batch: int) -> str:
    """What building, freezing and running a network add to a fresh process."""
    torch.set_num_threads(1)
    before = status_bytes("VmRSS")
    images = torch.randn(batch, *sdc_models.get_config(name).input_shape)
    sk.freeze(sdc_models.create_model(name), images)(images)
    added = status_bytes("VmHWM") - before
    return f"{name}, batch {batch}: {added / 1e6:.0f} MB over {before / 1e6:.0f} MB of imports"


def footprints() -> None:
    for case in ("sdcnet_s", 100), ("sdcnet_m", 100), ("sdcnet_l", 100), ("sdcnet_btd", 155):
        with contextlib.closing(WorkerProcess({})) as fresh:
            print(fresh(footprint, *case))


if __name__ == "__main__":
    growth()
    many_threads()
    changing_shapes()
    denormals()
    footprints()
