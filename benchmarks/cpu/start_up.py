"""What a fused model's first calls cost: ``python benchmarks/cpu/start_up.py``."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import sdc_models
import torch
import torchvision

import sdc_kernels as sk
from sdc_kernels.fusion.forward import forwards_in


def seconds(call: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def loop(model: torch.nn.Module) -> None:
    """Epochs of training and validation, with ragged batches and a new image size in each."""
    for size in 96, 128, 160, 224:
        for training, batches in (True, (8, 8, 3)), (False, (16, 5, 1)):
            with torch.set_grad_enabled(training):
                for batch in batches:
                    model.train(training)(torch.randn(batch, 3, size, size))


def main() -> None:
    ours = sdc_models.create_model("sdcnet_s")
    print(f"sdcnet_s, first call: {seconds(ours, torch.randn(2, 3, 32, 32)):.2f} s")
    theirs = sk.fuse(torchvision.models.mobilenet_v2())
    print(f"MobileNetV2, first call: {seconds(theirs, torch.randn(2, 3, 224, 224)):.1f} s")
    theirs = sk.fuse(torchvision.models.mobilenet_v2())
    extra = seconds(loop, theirs) - seconds(loop, theirs)
    captures = sum(forward.captures.count for forward in forwards_in(theirs) if forward.captures)
    print(f"MobileNetV2, a loop of changing sizes: {captures} captures, {extra:.0f} s in all")


if __name__ == "__main__":
    main()
