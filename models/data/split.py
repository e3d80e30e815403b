"""What training and evaluation need from a set of images or of MRI cases."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

Forward = Callable[[Tensor], Tensor]
VERDICT = ("label", "predicted")
"""The keys, among an image's scores, of its true class and of the class that it was given."""


class Augmentation(NamedTuple):
    pad: int
    flip: bool
    generator: torch.Generator
    min_crop: float = 1.0
    """The least share of an image's area that a random resized crop takes."""

    def flips(self, count: int) -> Tensor:
        """Which samples of a batch to mirror."""
        return (torch.rand(count, generator=self.generator) < 0.5) & self.flip


class Split(abc.ABC):
    """Items are what is scored: images or cases. Samples are what is batched: images or slices."""

    goal: ClassVar[str]
    """The score that chooses the best epoch."""
    item_name: ClassVar[str]

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of items."""

    @abc.abstractmethod
    def identities(self) -> Sequence[str]:
        """Text that tells one set of items from another, wherever its folder is moved."""

    @abc.abstractmethod
    def select(self, items: Sequence[int]) -> Self: ...

    @abc.abstractmethod
    def held_out(self, fraction: float, generator: torch.Generator) -> list[int]:
        """The items to keep for validation."""

    @abc.abstractmethod
    def load(self) -> int:
        """Reads what is read ahead of time, once, and returns the number of samples."""

    @abc.abstractmethod
    def batch(self, samples: Tensor, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
        """Inputs and targets for training."""

    @staticmethod
    @abc.abstractmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def score(self, forward: Forward, items: range, batch_size: int) -> Iterator[dict[str, float]]:
        """The loss and scores of each of these items, and an image's ``VERDICT``."""


class Data(NamedTuple):
    classes: list[str]
    splits: dict[str, Split]
    """Any of "train", "val" and "test"."""
    passed_over: Sequence[Path] = ()
    """Folders of images, beside the splits, that are no part of the set."""


def mean_scores(items: Sequence[dict[str, float]]) -> dict[str, float]:
    """With their "count"."""
    names = [name for name in items[0] if name not in VERDICT]
    means = {name: sum(item[name] for item in items) / len(items) for name in names}
    return {**means, "count": len(items)}


def held_out_count(count: int, fraction: float) -> int:
    """At least one, unless that would leave nothing to train on."""
    return min(max(round(fraction * count), 1), count - 1)


def is_stray(name: str) -> bool:
    """Hidden files, and what archivers and file servers leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def file_identity(path: Path) -> str:
    return f"{path.name} {path.stat().st_size}"


def visible_files(folder: Path) -> Iterator[Path]:
    """Every file beneath a folder, in a fixed order, but for strays and the plots of runs."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        place = os.path.realpath(parent)
        if place in seen:
            folders.clear()
            continue
        seen.add(place)
        if "last.pt" in files and "curves.png" in files:
            files.remove("curves.png")
        folders[:] = sorted(name for name in folders if not is_stray(name))
        yield from (Path(parent, name) for name in sorted(files) if not is_stray(name))
