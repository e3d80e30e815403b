"""Images as pretrained networks take them: resized with their shape kept, and then cropped."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from ..libraries import LibraryConfig
from .decoding import read_fitted
from .images import ImagePreprocessing, Pixels
from .split import Augmentation

MAX_ASPECT = 1.5
"""A longer image loses its ends, which bounds its memory. The centre crop never reaches them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropPreprocessing(ImagePreprocessing):
    """Resize the shorter side to ``resize``, or both if ``squash``, then crop to ``size``."""

    resize: int
    squash: bool
    interpolation: str

    @classmethod
    def of(cls, config: LibraryConfig, grey: bool) -> Self:
        own, size = config.published(), config.input_size
        resize = math.floor(size / own.crop_fraction + 1e-6)
        geometry: dict[str, Any] = {"squash": own.squash, "interpolation": own.interpolation}
        return cls(size, grey, own.mean, own.std, resize=resize, **geometry)

    @property
    def is_sound(self) -> bool:
        filters = "bilinear", "bicubic"
        return super().is_sound and self.resize >= self.size and self.interpolation in filters

    @property
    def bytes_kept(self) -> int:
        return int(3 * self.resize**2 * (1 if self.squash else MAX_ASPECT))

    def _resizing(self) -> Any:
        from torchvision.transforms import v2

        size = (self.resize, self.resize) if self.squash else self.resize
        return v2.Resize(size, v2.InterpolationMode(self.interpolation))

    def read(self, paths: Sequence[Path]) -> Pixels:
        from torchvision.transforms.v2.functional import center_crop

        resizing = self._resizing()

        def fit(image: Image.Image) -> Image.Image:
            longest = int(MAX_ASPECT * min(image.size))
            if max(image.size) > longest and not self.squash:
                image = center_crop(image, [min(image.height, longest), min(image.width, longest)])
            return resizing(image)

        return read_fitted(paths, self.resize, self.deep_range, fit)

    def _sized(self, pixels: Pixels, augmentation: Augmentation | None) -> Tensor:
        from torchvision.transforms import v2

        resizing = self._resizing()
        steps = [resizing, v2.CenterCrop(self.size)]
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator.
            if augmentation:
                seed = torch.randint(1 << 62, (), generator=augmentation.generator)
                torch.default_generator.manual_seed(int(seed))
                if augmentation.min_crop < 1:
                    areas, mode = (augmentation.min_crop, 1), resizing.interpolation
                    steps[1] = v2.RandomResizedCrop(self.size, areas, interpolation=mode)
                steps.append(v2.RandomHorizontalFlip(0.5 * augmentation.flip))
            crops = list(map(v2.Compose(steps), pixels))
        return torch.stack(crops)
