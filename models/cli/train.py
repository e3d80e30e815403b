"""``sdc train``: starts or resumes a run, and reports on it."""

from __future__ import annotations

import contextlib
import json
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ..checkpoint import Checkpoint, load_checkpoint
from ..files import write_atomically
from ..settings import Settings
from ..train import run_folder
from ..train.placement import choose_device, launch
from ..train.run_folder import Metrics
from ..train.start import new_run, resumed_run
from ..train.trainer import Trainer
from . import display
from .guards import refuse_overflow

SECONDS_BETWEEN_PLOTS = 30


def _run_epochs(trainer: Trainer, out: Path, best: Metrics | None, console: Console) -> None:
    """``best`` is of the epoch that best.pt holds."""
    checkpoint, writes = trainer.checkpoint, trainer.placement.rank == 0
    goal, plotted = trainer.data.splits["train"].goal, time.monotonic()
    if writes:
        best = run_folder.save_epoch(out, checkpoint, best, goal)
    with display.progress_bar(console, trainer) as on_step:
        while trainer.epochs_done < checkpoint.settings.epochs:
            metrics = trainer.run_epoch(on_step)
            if writes:
                best = run_folder.save_epoch(out, checkpoint, best, goal)
                if time.monotonic() - plotted > SECONDS_BETWEEN_PLOTS:
                    run_folder.save_curves(out, checkpoint.history)
                    plotted = time.monotonic()
            console.print(display.epoch_line(metrics, checkpoint.settings.epochs))
    if writes:
        run_folder.save_curves(out, checkpoint.history)


def _conclude(trainer: Trainer, out: Path, console: Console) -> None:
    """Reports on the chosen file as it is on disk. Only now is the test set scored."""
    name = "best.pt" if "val" in trainer.data.splits else "last.pt"
    chosen = trainer.placement.from_first_rank(lambda: load_checkpoint(out / name))
    result: dict[str, Any] = {"checkpoint": name, **chosen.history[-1]}
    console.print(f"{out / name}: epoch {result['epoch']}  {display.scores(result, 'val ')}")
    if "test" in trainer.data.splits:
        chosen.load_into(trainer.model)
        test = trainer.evaluate("test")
        refuse_overflow(torch.tensor(test["loss"]))
        result |= {f"test_{score}": value for score, value in test.items()}
        console.print(f"{display.scores(test, 'test ')} on {test['count']} images")
    if trainer.placement.rank == 0:
        write_atomically({out / "result.json": json.dumps(result, indent=2).encode()})


def run(flags: Mapping[str, Any], out: Path | None, resume: bool) -> None:
    """``flags`` holds those fields of Settings that the user gave."""
    with launch(flags.get("device", "auto")) as placement, contextlib.ExitStack() as stack:
        console = display.console(quiet=placement.rank > 0)

        def open_folder() -> tuple[Path | None, Checkpoint | None, Metrics | None]:
            folder = out or (run_folder.latest_run() if resume else None)
            if folder is None:
                return None, None, None
            stack.enter_context(run_folder.claim(folder))
            if resume and (folder / "last.pt").exists():
                return folder, *run_folder.load_run(folder)
            run_folder.refuse_old_run(folder)
            return folder, None, None

        def make_folder(settings: Settings) -> Path:
            folder = run_folder.fresh_folder(
                f"{settings.model}-{settings.dataset}".replace(":", "-")
            )
            stack.enter_context(run_folder.claim(folder))
            return folder

        folder, checkpoint, best = placement.from_first_rank(open_folder)
        if checkpoint:
            data = resumed_run(checkpoint, flags)
            console.print(f"resuming after epoch {len(checkpoint.history)}")
        else:
            if resume:
                console.print("there is nothing to resume, so this is a new run")
            checkpoint, data = new_run(flags, placement)
        settings = checkpoint.settings
        for split in data.splits.values():
            split.load()  # A damaged file should stop the run now, not when training is over.
        placement = placement._replace(device=choose_device(settings.device))
        trainer = Trainer(checkpoint, data, placement)
        folder = folder or placement.from_first_rank(lambda: make_folder(settings))
        console.print(display.banner(trainer, folder))
        try:
            _run_epochs(trainer, folder, best, console)
            _conclude(trainer, folder, console)
        except (KeyboardInterrupt, OSError):
            if (folder / "last.pt").exists():
                console.print(f"to continue: sdc train --resume --out {shlex.quote(str(folder))}")
            raise
