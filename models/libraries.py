"""timm's and torchvision's networks, which ``timm:NAME`` and ``torchvision:NAME`` name.

Both libraries are optional and slow to import, so each is imported where it is used.
"""

from __future__ import annotations

import abc
import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .errors import is_out_of_memory, unknown_name
from .network import NetworkConfig, batch_norms

RECIPE = {
    "optimizer": "adamw",
    "epochs": 10,
    "batch_size": 32,
    "lr": 1e-3,
    "warmup": 0.1,
    "weight_decay": 0.01,
    "nesterov": False,
    "pad": 0,
    "min_crop": 0.5,
}
LR_WITHOUT_BATCH_NORM = 1e-4
LR_OF_HEAD_ALONE = 1e-2


class Published(NamedTuple):
    """How a network's published weights take an image."""

    size: int
    crop_fraction: float
    """Of the resized image's shorter side."""
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class LibraryConfig(NetworkConfig):
    name: str = field(metadata={"fixed": True})
    num_classes: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.in_channels != 3:
            raise ValueError(f"{self.name} takes in_channels 3, which serves grey images too")
        self.published()  # Refuses a name that the library lacks.

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(name=name, input_size=cls(name=name).published().size)

    @abc.abstractmethod
    def published(self) -> Published: ...

    @abc.abstractmethod
    def _pretrained(self) -> dict[str, Tensor]: ...

    def pretrained_weights(self) -> dict[str, Tensor]:
        """From the library's cache, or else downloaded by it."""
        try:
            return dict(self._pretrained())
        except Exception as error:  # Each hub client has errors of its own.
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"cannot get the pretrained weights of {self.name}: {cause}\n"
                "Without a connection, give a file of its weights to --init."
            ) from error

    def check_runs(self) -> None:
        """Some of these networks take one size only, and most have a least size."""
        try:
            with torch.no_grad():
                scores = self.build().eval()(torch.zeros(1, *self.input_shape))
        except (AssertionError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"{self.name} cannot take input_size {self.input_size}; "
                f"its own is {self.published().size}: {error}"
            ) from error
        if scores.shape != (1, self.num_classes):
            raise ValueError(f"{self.name} is no classifier: it gives features, not class scores")

    def recipe(self) -> dict[str, Any]:
        """Transformers and ConvNeXts, which have no BatchNorm, are tuned at a lower rate."""
        with torch.random.fork_rng(devices=[]):
            return RECIPE | ({} if batch_norms(self.build()) else {"lr": LR_WITHOUT_BATCH_NORM})


@dataclass(frozen=True, kw_only=True)
class TimmConfig(LibraryConfig):
    @classmethod
    def named(cls, name: str) -> Self:
        """timm builds a network by a former name too, but lists no preprocessing under it."""
        import timm

        architecture, dot, tag = name.partition(".")
        if current := timm.models.get_deprecated_models().get(architecture):
            name = f"{current.partition('.')[0]}.{tag}" if dot else current
        return super().named(name)

    def _entry(self) -> Any:
        import timm

        # Only names in its registry: timm would fetch "hf-hub:NAME" whenever a checkpoint opened.
        if timm.is_model(self.name):
            with contextlib.suppress(RuntimeError):  # For a tag that it lacks.
                return timm.models.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()
        valid = timm.list_models() + timm.list_models(include_tags=True)
        raise unknown_name("timm model", self.name, valid, listing="timm.list_models()")

    def published(self) -> Published:
        entry = self._entry()
        fraction, squash = min(entry.crop_pct, 1.0), entry.crop_mode != "center"
        mean, std = tuple(entry.mean), tuple(entry.std)
        return Published(entry.input_size[-1], fraction, squash, entry.interpolation, mean, std)

    def _create(self, pretrained: bool) -> nn.Module:
        import timm

        size = self.input_shape[1:] if self._entry().fixed_input_size else None
        return timm.create_model(self.name, pretrained, num_classes=self.num_classes, img_size=size)

    def build(self) -> nn.Module:
        return self._create(pretrained=False)

    def _pretrained(self) -> dict[str, Tensor]:
        return self._create(pretrained=True).state_dict()


@dataclass(frozen=True, kw_only=True)
class TorchvisionConfig(LibraryConfig):
    def published(self) -> Published:
        from torchvision import models

        if self.name not in (valid := models.list_models(models)):
            listing = "torchvision.models.list_models()"
            raise unknown_name("torchvision classifier", self.name, valid, listing)
        steps = models.get_model_weights(self.name).DEFAULT.transforms()
        (size,), (resized,) = steps.crop_size, steps.resize_size
        mean, std = tuple(steps.mean), tuple(steps.std)
        return Published(size, size / resized, False, steps.interpolation.value, mean, std)

    def build(self) -> nn.Module:
        from torchvision import models

        # What torchvision sets when it loads weights, less the auxiliary heads.
        options: dict[str, Any] = {}
        if self.name in ("googlenet", "inception_v3"):
            options = {"aux_logits": False, "transform_input": True, "init_weights": True}
        elif self.name.startswith("vit_"):
            options = {"image_size": self.input_size}
        elif self.name.startswith("maxvit_"):
            options = {"input_size": self.input_shape[1:]}
        return models.get_model(self.name, num_classes=self.num_classes, **options)

    def _pretrained(self) -> dict[str, Tensor]:
        from torchvision import models

        network = models.get_model(self.name, weights="DEFAULT")
        if self.name.startswith("vit_"):  # Its position embedding is for one size.
            resize = models.vision_transformer.interpolate_embeddings
            return resize(self.input_size, network.patch_size, network.state_dict())
        return network.state_dict()


LIBRARIES: dict[str, type[LibraryConfig]] = {"timm": TimmConfig, "torchvision": TorchvisionConfig}
