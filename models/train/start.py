"""Where a run starts from: its first checkpoint or its latest, and its data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..data import brats, catalogue, nifti
from ..data.crops import CropPreprocessing
from ..data.decoding import measure_deep_range
from ..data.images import ImagePreprocessing, ImageSplit
from ..data.split import Data
from ..libraries import LibraryConfig
from ..network import NetworkConfig
from ..sdcnet import SdcUNetConfig
from ..settings import Settings, new_settings, resumed_settings
from .placement import Placement
from .weights import Weights, inherited, load_start

MAX_INPUT_SIZE = 4096


def _plain_preprocessing(config: NetworkConfig, dataset: str) -> catalogue.Preprocessing:
    channels = config.in_channels
    scans = isinstance(config, SdcUNetConfig)
    if channels not in ((len(nifti.MODALITIES),) if scans else (1, 3)):
        raise ValueError(f"in_channels must be 1 or 3 for images and 4 for MRI, not {channels}")
    if scans:
        return brats.MriPreprocessing()
    if config.input_size > MAX_INPUT_SIZE:
        raise ValueError(f"input_size may be at most {MAX_INPUT_SIZE}, not {config.input_size}")
    grey = channels == 1 or dataset in catalogue.GREY
    if isinstance(config, LibraryConfig):
        config.check_runs()
        return CropPreprocessing.of(config, grey)
    return ImagePreprocessing(config.input_size, grey, (0.0,) * channels, (1.0,) * channels)


def _open(
    settings: Settings, preprocessing: catalogue.Preprocessing, classes: list[str] | None = None
) -> tuple[Data, str]:
    data = catalogue.open_data(settings.source, preprocessing, classes)
    fingerprint = catalogue.fingerprint(data)
    catalogue.hold_out(data, settings.val_fraction, settings.seed)
    return data, fingerprint


def _first_weights(
    config: NetworkConfig,
    settings: Settings,
    classes: list[str],
    start: Checkpoint | Weights | None,
) -> Weights:
    torch.manual_seed(settings.seed)
    fresh = dict(config.build().state_dict())
    if start is None:
        return fresh
    origin = settings.init or f"the download of {settings.model}"
    if isinstance(start, Checkpoint):
        return inherited(config, fresh, start.model, classes == start.classes, origin)
    return inherited(config, fresh, start, False, origin)


def _fit_image_preprocessing(
    data: Data, normalise: bool, known: catalogue.Preprocessing | None
) -> ImagePreprocessing:
    """Gives every split the same preprocessing. ``known`` is that of ``--init``."""
    splits = {name: split for name, split in data.splits.items() if isinstance(split, ImageSplit)}
    train = splits["train"]
    files = [path for split in splits.values() for path in split.unread_files]
    deep_range = measure_deep_range(files, train.preprocessing.size)
    fitted = train.preprocessing = dataclasses.replace(train.preprocessing, deep_range=deep_range)
    train.load()
    if isinstance(known, ImagePreprocessing) and len(known.mean) == len(fitted.mean):
        fitted = dataclasses.replace(fitted, mean=known.mean, std=known.std)
    elif normalise:
        fitted = train.normalised()
    for split in splits.values():
        split.preprocessing = fitted
    return fitted


def new_run(flags: Mapping[str, Any], placement: Placement) -> tuple[Checkpoint, Data]:
    """The checkpoint of a new run, before its first epoch."""
    start = placement.from_first_rank(
        lambda: load_start(Path(flags["init"])) if "init" in flags else None
    )
    earlier = start if isinstance(start, Checkpoint) else None
    network = (earlier.settings.model, earlier.config) if earlier else None
    settings, config = new_settings(flags, network)
    preprocessing = _plain_preprocessing(config, settings.dataset)
    data, fingerprint = _open(settings, preprocessing)
    if "num_classes" in settings.options and config.num_classes != len(data.classes):
        raise ValueError(
            f"num_classes is {config.num_classes}, but the data has {len(data.classes)}"
        )
    config = dataclasses.replace(config, num_classes=len(data.classes))
    if settings.pretrained:
        assert isinstance(config, LibraryConfig)
        start = placement.from_first_rank(config.pretrained_weights)
    weights = _first_weights(config, settings, data.classes, start)

    train = data.splits["train"]
    if isinstance(train, brats.CaseSplit):
        train.load()
        preprocessing = brats.MriPreprocessing(enhancing_label=max(train.enhancing_labels or [4]))
    else:
        known = earlier.preprocessing if earlier else None
        preprocessing = _fit_image_preprocessing(data, settings.normalise, known)
    if "batch_size" not in flags:
        settings = settings.fitted_to(train.load())
    return Checkpoint(weights, config, data.classes, preprocessing, settings, fingerprint), data


def resumed_run(checkpoint: Checkpoint, flags: Mapping[str, Any]) -> Data:
    checkpoint.settings = resumed_settings(checkpoint.settings, flags)
    if checkpoint.settings.epochs < len(checkpoint.history):
        raise ValueError(f"this run has already trained for {len(checkpoint.history)} epochs")
    data, fingerprint = _open(checkpoint.settings, checkpoint.preprocessing, checkpoint.classes)
    if fingerprint != checkpoint.fingerprint:
        raise ValueError(
            f"the data in {checkpoint.settings.data} has changed since this run began; "
            "start a new run from its weights with --init"
        )
    return data
