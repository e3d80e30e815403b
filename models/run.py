"""``sdc train``: starts or resumes a run, and reports on it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from . import display, run_folder
from .checkpoint import Checkpoint, load_checkpoint, write_atomically
from .data import brats, catalogue
from .data.images import ImagePreprocessing, ImageSplit
from .data.split import Data
from .network import NetworkConfig
from .registry import create_model
from .runtime import Runtime, choose_device, launch
from .sdcnet import SdcUNetConfig
from .settings import Settings, new_settings, resumed_settings
from .training import Trainer

SECONDS_BETWEEN_PLOTS = 30
MAX_INPUT_SIZE = 4096


def _plain_preprocessing(config: NetworkConfig, dataset: str) -> catalogue.Preprocessing:
    channels = config.in_channels
    scans = isinstance(config, SdcUNetConfig)
    if channels not in ((len(brats.MODALITIES),) if scans else (1, 3)):
        raise ValueError(f"in_channels must be 1 or 3 for images and 4 for MRI, not {channels}")
    if scans:
        return brats.MriPreprocessing()
    if config.input_size > MAX_INPUT_SIZE:
        raise ValueError(f"input_size may be at most {MAX_INPUT_SIZE}, not {config.input_size}")
    grey = channels == 1 or dataset in catalogue.GREY
    return ImagePreprocessing(config.input_size, grey, (0.0,) * channels, (1.0,) * channels)


def _open(settings: Settings, preprocessing: catalogue.Preprocessing) -> tuple[Data, str]:
    data = catalogue.open_data(settings.source, preprocessing)
    fingerprint = catalogue.fingerprint(data)
    catalogue.hold_out(data, settings.val_fraction, settings.seed)
    return data, fingerprint


def _inherit(weights: dict[str, torch.Tensor], start: Checkpoint, classes: list[str]) -> None:
    """Takes a checkpoint's weights, but for a last layer that scores other classes."""
    for name in sorted(weights.keys() | start.model.keys()):
        if name.startswith("classifier.") and classes != start.classes:
            continue
        ours, theirs = weights.get(name), start.model.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            raise ValueError(f"the --init checkpoint is of another network: they differ at {name}")
        weights[name] = theirs


def _begin(flags: Mapping[str, Any], runtime: Runtime) -> tuple[Checkpoint, Data]:
    """The checkpoint of a new run, before its first epoch."""
    start = runtime.from_first_rank(
        lambda: load_checkpoint(flags["init"]) if "init" in flags else None
    )
    settings, config = new_settings(flags, (start.settings.model, start.config) if start else None)
    preprocessing = _plain_preprocessing(config, settings.dataset)
    data, fingerprint = _open(settings, preprocessing)
    if "num_classes" in settings.options and config.num_classes != len(data.classes):
        raise ValueError(
            f"num_classes is {config.num_classes}, but the data has {len(data.classes)}"
        )
    config = dataclasses.replace(config, num_classes=len(data.classes))
    torch.manual_seed(settings.seed)
    weights = dict(create_model(config, fused=False).state_dict())
    if start:
        _inherit(weights, start, data.classes)

    train = data.splits["train"]
    samples = train.load()
    if "batch_size" not in flags:
        settings = settings.fitted_to(samples)
    if isinstance(train, brats.CaseSplit):
        preprocessing = brats.MriPreprocessing(enhancing_label=max(train.enhancing_labels or [4]))
    elif isinstance(train, ImageSplit):
        known = start.preprocessing if start else None
        if isinstance(known, ImagePreprocessing) and len(known.mean) == config.in_channels:
            preprocessing = dataclasses.replace(train.preprocessing, mean=known.mean, std=known.std)
        else:
            preprocessing = train.normalised() if settings.normalise else train.preprocessing
        for split in data.splits.values():
            assert isinstance(split, ImageSplit)
            split.preprocessing = preprocessing
    return Checkpoint(weights, config, data.classes, preprocessing, settings, fingerprint), data


def _continue(state: Checkpoint, flags: Mapping[str, Any]) -> Data:
    state.settings = resumed_settings(state.settings, flags)
    if state.settings.epochs < len(state.history):
        raise ValueError(f"this run has already trained for {len(state.history)} epochs")
    data, fingerprint = _open(state.settings, state.preprocessing)
    if (fingerprint, data.classes) != (state.fingerprint, state.classes):
        raise ValueError(
            f"the data in {state.settings.data} has changed since this run began; "
            "start a new run from its weights with --init"
        )
    return data


def _run_epochs(trainer: Trainer, out: Path, console: Console) -> None:
    state, writes = trainer.state, trainer.runtime.rank == 0
    plotted = time.monotonic()
    if writes:
        run_folder.save_epoch(out, state, best=False)
    with display.progress_bar(console, trainer) as on_step:
        while len(state.history) < state.settings.epochs:
            metrics = trainer.run_epoch(on_step)
            if writes:
                run_folder.save_epoch(out, state, best=metrics is trainer.best_epoch())
                if time.monotonic() - plotted > SECONDS_BETWEEN_PLOTS:
                    run_folder.save_curves(out, state.history)
                    plotted = time.monotonic()
            console.print(display.epoch_line(metrics, state.settings.epochs))
    if writes:
        run_folder.save_curves(out, state.history)


def _conclude(trainer: Trainer, out: Path, console: Console) -> None:
    """Scores the chosen checkpoint on the test set, which has played no part until now."""
    runtime, best = trainer.runtime, trainer.best_epoch()
    name = "best.pt" if best else "last.pt"
    result: dict[str, Any] = {"checkpoint": name, **(best or trainer.state.history[-1])}
    console.print(f"{out / name}: epoch {result['epoch']}  {display.scores(result, 'val ')}")
    if "test" in trainer.data.splits:
        chosen = runtime.from_first_rank(lambda: load_checkpoint(out / name))
        trainer.model.load_state_dict(chosen.model)
        test = runtime.evaluate(trainer.model, trainer.data.splits["test"], trainer.rank_batch)
        result |= {f"test_{score}": value for score, value in test.items()}
        console.print(f"{display.scores(test, 'test ')} on {test['count']} images")
    if runtime.rank == 0:
        write_atomically(out / "result.json", json.dumps(result, indent=2).encode())


def train(flags: Mapping[str, Any], out: Path | None, resume: bool) -> None:
    """``flags`` holds those fields of Settings that the user gave."""
    with launch(flags.get("device", "auto")) as runtime, contextlib.ExitStack() as stack:
        console = display.console(quiet=runtime.rank > 0)

        def open_folder() -> tuple[Path | None, Checkpoint | None]:
            folder = out or (run_folder.latest_run() if resume else None)
            if folder is None:
                return None, None
            stack.enter_context(run_folder.claim(folder))
            if resume and (folder / "last.pt").exists():
                return folder, load_checkpoint(folder / "last.pt")
            run_folder.refuse_old_run(folder)
            return folder, None

        def make_folder(settings: Settings) -> Path:
            folder = run_folder.fresh_folder(f"{settings.model}-{settings.dataset}")
            stack.enter_context(run_folder.claim(folder))
            return folder

        folder, state = runtime.from_first_rank(open_folder)
        if state:
            data = _continue(state, flags)
            console.print(f"resuming after epoch {len(state.history)}")
        else:
            if resume:
                console.print("there is nothing to resume, so this is a new run")
            state, data = _begin(flags, runtime)
        settings = state.settings
        for split in data.splits.values():
            split.load()  # A damaged file should stop the run now, not when training is over.
        runtime = runtime._replace(device=choose_device(settings.device))
        trainer = Trainer(state, data, runtime)
        folder = folder or runtime.from_first_rank(lambda: make_folder(settings))
        console.print(display.banner(trainer, folder))
        try:
            _run_epochs(trainer, folder, console)
            _conclude(trainer, folder, console)
        except (KeyboardInterrupt, OSError):
            if (folder / "last.pt").exists():
                console.print(f"to continue: sdc train --resume --out {shlex.quote(str(folder))}")
            raise
