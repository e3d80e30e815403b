"""The folder that a run writes: checkpoints, metrics and curves."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from ..checkpoint import Checkpoint, load_checkpoint
from ..files import write_atomically

Metrics = dict[str, float]

RUNS = Path("runs")
FILES = ("last.pt", "best.pt", "metrics.jsonl", "curves.png", "result.json")


def latest_run() -> Path | None:
    newest = max(RUNS.glob("*/last.pt"), key=lambda path: path.stat().st_mtime, default=None)
    return newest.parent if newest else None


def fresh_folder(stem: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = RUNS / f"{stem}-{next(numbers)}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def refuse_old_run(folder: Path) -> None:
    for name in FILES:
        if (folder / name).exists():
            advice = "add --resume to continue it, or " if name == "last.pt" else ""
            raise ValueError(f"{folder} already holds a run's {name}: {advice}choose another --out")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps a second run out. The system drops the lock when a process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
    with held:
        yield


def load_run(folder: Path) -> tuple[Checkpoint, Metrics | None]:
    """The latest checkpoint, and the metrics of the epoch that best.pt holds."""
    last, best_path = load_checkpoint(folder / "last.pt"), folder / "best.pt"
    if not best_path.exists():
        return last, None
    try:
        best = load_checkpoint(best_path)
    except ValueError as error:
        raise ValueError(f"{error}. Move it away to resume from last.pt alone") from error
    same_run = (best.config, best.fingerprint) == (last.config, last.fingerprint)
    if not (same_run and best.history and "val_loss" in best.history[-1]):
        raise ValueError(f"{best_path} is not of this run. Move it away to resume from last.pt")
    return last, best.history[-1]


def save_epoch(
    folder: Path, checkpoint: Checkpoint, best: Metrics | None, goal: str
) -> Metrics | None:
    """Takes and returns the metrics of the epoch that best.pt holds, as chosen by ``goal``.

    last.pt is replaced first. If the run dies before best.pt follows, then last.pt has the best
    weights, and they are copied when the resumed run saves the epoch again.
    """

    def merit(metrics: Metrics) -> tuple[float, ...]:
        return metrics[goal], -metrics["val_loss"], -metrics["epoch"]

    contents = {folder / "last.pt": checkpoint.to_bytes()}
    latest = checkpoint.history[-1] if checkpoint.history else {}
    if goal in latest and (best is None or merit(latest) >= merit(best)):
        best, weights_only = latest, dataclasses.replace(checkpoint, optimizer=None, scaler=None)
        contents[folder / "best.pt"] = weights_only.to_bytes()
    lines = "".join(json.dumps(metrics) + "\n" for metrics in checkpoint.history)
    contents[folder / "metrics.jsonl"] = lines.encode()
    write_atomically(contents, outdated=[folder / "result.json"])
    return best


def save_curves(folder: Path, history: Sequence[Metrics]) -> None:
    from matplotlib.figure import Figure  # Slow to import, so not before the first epoch.

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    epochs = [metrics["epoch"] for metrics in history]
    for name in history[0]:
        values = [metrics[name] for metrics in history]
        if name.endswith("loss"):
            label = "training" if name == "loss" else "validation"
            losses.semilogy(epochs, values, ".-", label=label)
        elif name == "accuracy":
            scores.plot(epochs, [100 * (1 - value) for value in values], ".-", label="validation")
        elif name.startswith("dice_"):
            scores.plot(epochs, values, ".-", label=name.removeprefix("dice_").upper())
    for axes, title in (losses, "loss"), (scores, "Dice" if "dice" in history[0] else "error, %"):
        axes.set(xlabel="epoch", ylabel=title, visible=bool(axes.lines))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    plot = io.BytesIO()
    figure.savefig(plot, format="png", dpi=110)
    write_atomically({folder / "curves.png": plot.getvalue()})
