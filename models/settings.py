"""A run's settings, and how flags override a network's recipe and a data set's needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .data.catalogue import DEFAULTS, Source, find_source
from .network import NetworkConfig
from .registry import get_config

CHANGEABLE_ON_RESUME = ("epochs", "data", "device", "amp", "fused")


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

    @property
    def source(self) -> Source:
        return Source(self.dataset, self.data)

    def fitted_to(self, samples: int) -> Settings:
        """Shrinks the batch where a set is so small that an epoch would have under 8 steps."""
        return dataclasses.replace(self, batch_size=min(self.batch_size, max(samples // 8, 16)))

    def learning_rate(self, progress: float) -> float:
        """At this fraction of the run. Steps fall where epochs 150 and 225 do among 300."""
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.lr * 0.1 ** ((progress >= 0.5) + (progress >= 0.75))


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
    return get_config(config, **typed)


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
    settings = Settings(**{**get_config(chosen["model"]).recipe(), **chosen})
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
