"""Where a network runs: its device, its layout, and the processes that torchrun started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..data.split import Split

T = TypeVar("T")
CHANNELS_IN_A_VECTOR = 16


def layout_for(model: nn.Module) -> torch.memory_format:
    """Channels-last, unless that would crash PyTorch.

    On a CPU, its weight gradient of a narrow, strided 1x1 conv writes out of bounds in that layout.
    MobileOne starts with one.
    """
    convs = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    strided = (conv for conv in convs if conv.kernel_size == (1, 1) and conv.stride != (1, 1))
    narrow = any(conv.weight.size(1) < CHANNELS_IN_A_VECTOR for conv in strided)
    return torch.contiguous_format if narrow else torch.channels_last


class Placement(NamedTuple):
    device: torch.device
    rank: int = 0
    ranks: int = 1

    def place_model(self, model: nn.Module, fused: bool) -> nn.Module:
        """PyTorch's own convolutions are fastest with their weights channels-last."""
        layout = torch.contiguous_format if fused else layout_for(model)
        return model.to(self.device, memory_format=layout)  # type: ignore[call-overload]

    def place(self, images: Tensor, model: nn.Module) -> Tensor:
        return images.to(self.device).contiguous(memory_format=layout_for(model))

    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        with torch.no_grad():
            return model(self.place(images, model)).cpu()

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values: list[Any] = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first_rank(self, make: Callable[[], T]) -> T:
        """Only the first rank touches a run's folder, so machines need share no disk."""
        box: list[Any] = [make() if self.rank == 0 else None]
        if self.ranks > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def score(self, model: nn.Module, split: Split, batch_size: int) -> list[dict[str, float]]:
        """The scores of every item. Ranks take unequal shares, so each item counts once."""
        model.eval()
        split.load()
        share = range(self.rank, len(split), self.ranks)
        own = list(split.score(lambda images: self.infer(model, images), share, batch_size))
        return [scores for part in self.gather(own) for scores in part]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        probe = torch.zeros(1, device=name)
        device, _ = probe.device, probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {name}: {str(error).splitlines()[0]}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def launch(device: str) -> Iterator[Placement]:
    """Joins the other ranks, if there are any."""
    chosen = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Placement(chosen)
        return
    # Objects travel by Gloo, whichever device a resumed run turns out to use.
    with_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if with_gpus else "gloo")
    try:
        yield Placement(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
