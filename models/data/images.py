"""Labelled images: preprocessing, augmentation and batches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .decoding import read_images
from .deep import FULL_RANGE, Range
from .split import Augmentation, Forward, Split, file_identity, held_out_count

MAX_CACHED_BYTES = 2 << 30
MAX_FLOAT_PIXELS = 1 << 22
IMAGES_FOR_STATISTICS = 2048

Pixels = Tensor | list[Tensor]
"""(N, 1 or 3, H, W) bytes, or a list of images whose sizes differ."""


def _augment(pixels: Tensor, augmentation: Augmentation) -> Tensor:
    count, size, pad = len(pixels), pixels.size(3), augmentation.pad
    rows, columns = torch.randint(2 * pad + 1, (2, count), generator=augmentation.generator)
    windows = F.pad(pixels, [pad] * 4).unfold(2, size, 1).unfold(3, size, 1)
    crops = windows[torch.arange(count), :, rows, columns]
    flips = augmentation.flips(count)
    crops[flips] = crops[flips].flip(3)
    return crops


@dataclasses.dataclass(frozen=True)
class ImagePreprocessing:
    """Resize to a square, scale to 0..1, turn grey if ``grey``, then normalise each channel."""

    size: int
    grey: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    deep_range: Range = FULL_RANGE
    """The values that become black and white, in a file of more than 8 bits a value."""

    @property
    def is_sound(self) -> bool:
        finite, (black, white) = all(map(math.isfinite, (*self.mean, *self.std))), self.deep_range
        return finite and len(self.mean) == len(self.std) and min(self.std) > 0 and black < white

    @property
    def bytes_kept(self) -> int:
        """The most that ``read`` gives for an image."""
        return 3 * self.size**2

    def read(self, paths: Sequence[Path]) -> Pixels:
        return read_images(paths, self.size, self.deep_range)

    def at_once(self, most: int) -> int:
        """How many images to hold as floats together, where that number is free."""
        return max(min(MAX_FLOAT_PIXELS // self.size**2, most), 1)

    def _sized(self, pixels: Pixels, augmentation: Augmentation | None) -> Tensor:
        assert isinstance(pixels, Tensor)
        if pixels.shape[2:] != (self.size, self.size):
            pixels = F.interpolate(pixels, self.size, mode="bicubic", antialias=True)
        return _augment(pixels, augmentation) if augmentation else pixels

    def __call__(self, pixels: Pixels, augmentation: Augmentation | None = None) -> Tensor:
        """From bytes to a network's input."""
        x = self._sized(pixels, augmentation) / 255
        if self.grey and x.size(1) == 3:
            x = (x * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
        mean, std = torch.tensor([self.mean, self.std]).view(2, -1, 1, 1)
        return (x - mean).div_(std)


@dataclasses.dataclass
class ImageSplit(Split):
    images: Pixels | list[Path]
    labels: Tensor
    preprocessing: ImagePreprocessing

    goal = "accuracy"
    item_name = "images"

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def unread_files(self) -> list[Path]:
        images: Any = self.images
        return images if isinstance(images[0], Path) else []

    def identities(self) -> list[str]:
        return [*map(file_identity, self.unread_files), str(self.labels.tolist())]

    def _images(self, items: Sequence[int]) -> Any:
        if isinstance(self.images, list):
            return [self.images[item] for item in items]
        return self.images.index_select(0, torch.tensor(items))

    def inputs(self, items: Sequence[int], augmentation: Augmentation | None = None) -> Tensor:
        images = self._images(items)
        pixels = self.preprocessing.read(images) if self.unread_files else images
        return self.preprocessing(pixels, augmentation)

    def select(self, items: Sequence[int]) -> Self:
        return dataclasses.replace(self, images=self._images(items), labels=self.labels[items])

    def held_out(self, fraction: float, generator: torch.Generator) -> list[int]:
        order = torch.randperm(len(self), generator=generator)
        labels = self.labels[order]
        classes = (order[labels == label].tolist() for label in labels.unique())
        return [i for items in classes for i in items[: held_out_count(len(items), fraction)]]

    def load(self) -> int:
        if self.unread_files and len(self) * self.preprocessing.bytes_kept <= MAX_CACHED_BYTES:
            self.images = self.preprocessing.read(self.unread_files)
        return len(self)

    def normalised(self) -> ImagePreprocessing:
        """The preprocessing that gives each channel of these images mean 0 and deviation 1."""
        items = torch.arange(0, len(self), -(-len(self) // IMAGES_FOR_STATISTICS))
        sums = torch.zeros(2, len(self.preprocessing.mean), dtype=torch.float64)
        for batch in items.split(self.preprocessing.at_once(len(items))):
            x = self.inputs(batch.tolist()).double()
            sums += torch.stack([x.sum((0, 2, 3)), x.square().sum((0, 2, 3))])
        mean, square = sums / (len(items) * self.preprocessing.size**2)
        std = (square - mean**2).clamp_min(1 / 255**2).sqrt()
        return dataclasses.replace(
            self.preprocessing, mean=tuple(mean.tolist()), std=tuple(std.tolist())
        )

    def batch(self, samples: Tensor, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
        return self.inputs(samples.tolist(), augmentation), self.labels[samples]

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def score(self, forward: Forward, items: range, batch_size: int) -> Iterator[dict[str, float]]:
        for start in range(0, len(items), batch_size):
            batch = list(items[start : start + batch_size])
            logits, labels = forward(self.inputs(batch)), self.labels[batch]
            losses = F.cross_entropy(logits, labels, reduction="none")
            rows = zip(losses.tolist(), labels.tolist(), logits.argmax(1).tolist(), strict=True)
            for loss, label, guess in rows:
                yield {"loss": loss, "accuracy": guess == label, "label": label, "predicted": guess}
