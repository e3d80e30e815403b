"""A run's settings, and how flags override a network's recipe and a data set's needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .data.catalogue import DEFAULTS, Source, find_source
from .libraries import LR_OF_HEAD_ALONE, LibraryConfig
from .network import NetworkConfig
from .registry import get_config, with_options

CHANGEABLE_ON_RESUME = ("epochs", "data", "device", "amp", "fused")
ONLY_FOR_OUR_NETWORKS = ("nesterov", "normalise", "pad")
ONLY_FOR_LIBRARIES = ("min_crop", "pretrained")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are SdcNet's recipe for 32x32 images."""

    dataset: str
    data: str | None
    model: str
    options: dict[str, str] = dataclasses.field(default_factory=dict)
    init: str | None = None
    seed: int = 0
    val_fraction: float = 0.1
    epochs: int = 300
    batch_size: int = 128
    lr: float = 0.1
    schedule: str = "cosine"
    momentum: float = 0.9
    nesterov: bool = True
    weight_decay: float = 1e-4
    pad: int = 4
    flip: bool = True
    normalise: bool = False
    device: str = "auto"
    amp: str = "off"
    fused: bool = True
    pretrained: bool = False
    head_only: bool = False
    optimizer: str = "sgd"
    warmup: float = 0.0
    """The fraction of the run in which the learning rate rises."""
    min_crop: float = 1.0

    @property
    def source(self) -> Source:
        return Source(self.dataset, self.data)

    def fitted_to(self, samples: int) -> Settings:
        """Shrinks the batch where a set is so small that an epoch would have under 8 steps."""
        return dataclasses.replace(self, batch_size=min(self.batch_size, max(samples // 8, 16)))

    def learning_rate(self, progress: float, step: float = 0.0) -> float:
        """For a step that starts at this fraction of the run, and is the fraction ``step`` of it.

        The "step" schedule falls where epochs 150 and 225 do among 300.
        """
        lr = self.lr * min((progress + step) / self.warmup, 1) if self.warmup else self.lr
        if self.schedule == "cosine":
            return lr * (1 + math.cos(math.pi * progress)) / 2
        return lr * 0.1 ** ((progress >= 0.5) + (progress >= 0.75))


def _parse_option(name: str, text: str, current: object) -> object:
    try:
        if isinstance(current, bool):
            return {"true": True, "false": False}[text.lower()]
        if isinstance(current, tuple) or name == "groups":
            numbers = tuple(int(part) for part in text.strip("()[] ").split(","))
            return numbers[0] if name == "groups" and len(numbers) == 1 else numbers
        if isinstance(current, float) and not math.isfinite(float(text)):
            raise ValueError(text)
        return type(current)(text)  # type: ignore[call-arg]
    except (KeyError, ValueError):
        raise ValueError(f"option {name} takes a value like {current}, not {text!r}") from None


def configure(model: str | NetworkConfig, options: Mapping[str, str]) -> NetworkConfig:
    """A config with options as typed on the command line."""
    config = get_config(model)
    known = dataclasses.asdict(config)
    typed = {name: _parse_option(name, text, known.get(name, "")) for name, text in options.items()}
    return with_options(config, typed)


def _refuse_idle_flags(flags: Mapping[str, Any], model: str, of_library: bool) -> None:
    for name in ONLY_FOR_OUR_NETWORKS if of_library else ONLY_FOR_LIBRARIES:
        if name in flags:
            kinds = "the papers' networks" if of_library else "timm:NAME and torchvision:NAME"
            raise ValueError(f"--{name.replace('_', '-')} is for {kinds}, not for {model}")
    if {"pretrained", "init"} <= flags.keys():
        raise ValueError("--pretrained and --init both give the first weights: choose one")
    if "head_only" in flags and not {"pretrained", "init"} & flags.keys():
        raise ValueError("--head-only needs trained weights, from --pretrained or --init")


def new_settings(
    flags: Mapping[str, Any], start: tuple[str, NetworkConfig] | None
) -> tuple[Settings, NetworkConfig]:
    """Flags win over the data set's needs, and those over the recipe. ``start`` is ``--init``'s."""
    source = find_source(flags.get("dataset"), flags.get("data"))
    chosen = {**DEFAULTS.get(source.dataset, {}), **flags, **source._asdict()}
    base: str | NetworkConfig = chosen.setdefault("model", "sdcnet_s")
    if start and flags.get("model", start[0]) == start[0]:
        chosen["model"], base = start
    # The recipe is that of the network as published, whatever its options.
    published = get_config(chosen["model"])
    _refuse_idle_flags(flags, chosen["model"], isinstance(published, LibraryConfig))
    recipe = published.recipe()
    if "head_only" in flags and isinstance(published, LibraryConfig):
        recipe["lr"] = LR_OF_HEAD_ALONE
    settings = Settings(**{**recipe, **chosen})
    return settings, configure(base, settings.options)


def resumed_settings(saved: Settings, flags: Mapping[str, Any]) -> Settings:
    flags = {**flags, **relocated(saved.source, flags.get("dataset"), flags.get("data"))._asdict()}
    for name, value in flags.items():
        if name not in CHANGEABLE_ON_RESUME and value != getattr(saved, name):
            raise ValueError(
                f"this run has {name} {getattr(saved, name)}, so it cannot resume with {value}"
            )
    return dataclasses.replace(saved, **flags)


def relocated(saved: Source, dataset: str | None, data: str | None) -> Source:
    """A checkpoint's data, unless flags name another set or say where it has moved."""
    if data is None and dataset in (None, saved.dataset):
        return saved
    return find_source(dataset or (saved.dataset if saved.dataset in DEFAULTS else None), data)
