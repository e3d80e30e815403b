"""What the command shows: tables, the progress bar, and the lines of a run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from ..counting import count_weights
from ..train.placement import layout_for

if TYPE_CHECKING:
    from ..train.trainer import Trainer
    from .quantise import Measured

OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW"}


def console(quiet: bool = False) -> Console:
    """With no markup, so that names of files and classes print as they are."""
    return Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """Columns after the first ``text_columns`` hold numbers."""
    columns = (
        Column(heading, justify="left" if index < text_columns else "right", overflow="fold")
        for index, heading in enumerate(headings)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    output = console()
    if not output.is_terminal:
        output.width = 10_000  # A pipe has no edge to fold long paths at.
    output.print(table, soft_wrap=False)


def print_classes(classes: Sequence[Any], confusions: Sequence[Any]) -> None:
    if classes:
        console().print()
        shares = (f"{row['accuracy']:.1%}" if row["count"] else "-" for row in classes)
        rows = ([r["class"], str(r["count"]), s] for r, s in zip(classes, shares, strict=True))
        print_table(["class", "images", "accuracy"], rows, text_columns=1)
    if confusions:
        console().print()
        rows = ([row["class"], row["predicted"], str(row["count"])] for row in confusions)
        print_table(["class", "taken for", "images"], rows, text_columns=2)


def print_precisions(models: Mapping[str, Measured], images: str) -> None:
    rows = (
        [name, f"{model.accuracy:.2%}", f"{model.size / 1e6:.2f}", f"{model.seconds * 1e3:.2f}"]
        for name, model in models.items()
    )
    print_table(["", f"accuracy on {images}", "MB", "ms an image"], rows, text_columns=1)


def scores(metrics: Mapping[str, float], prefix: str = "") -> str:
    if "accuracy" in metrics:
        return f"{prefix}accuracy {metrics['accuracy']:.2%}"
    regions = [f"{name[5:].upper()} {v:.3f}" for name, v in metrics.items() if name[:5] == "dice_"]
    return f"{prefix}Dice {'  '.join(regions)}" if regions else ""


def epoch_line(metrics: Mapping[str, float], epochs: int) -> str:
    parts = [
        f"epoch {metrics['epoch']:{len(str(epochs))}}/{epochs}",
        f"loss {metrics['loss']:.4f}",
        scores(metrics, "val "),
        f"{metrics['images_per_second']:.0f} images/s",
    ]
    return "  ".join(filter(None, parts))


def _back_end(trainer: Trainer) -> str:
    device = trainer.placement.device
    if not trainer.settings.fused:
        last = layout_for(trainer.model) == torch.channels_last
        return f"plain PyTorch on {device}" + ", channels-last" * last
    chains = [part for part in trainer.explain() if part.convs]
    if fused := [chain for chain in chains if chain.fused]:
        convs = sum(isinstance(module, torch.nn.Conv2d) for module in trainer.model.modules())
        return f"{sum(len(c.convs) for c in fused)} of {convs} convs fused on {fused[0].reason}"
    return f"plain PyTorch on {device}" + (f", since {chains[0].reason}" if chains else "")


def banner(trainer: Trainer, out: Path) -> str:
    settings, checkpoint, ranks = trainer.settings, trainer.checkpoint, trainer.placement.ranks
    options = "".join(f" {name}={value}" for name, value in settings.options.items())
    splits = trainer.data.splits
    sizes = ", ".join(f"{len(splits[n])} {n}" for n in ("train", "val", "test") if n in splits)
    start = "pretrained weights" if settings.pretrained else settings.init or "random weights"
    lines = {
        "model": f"{settings.model}{options}, {count_weights(trainer.model):,} weights",
        "start": start + "; only the last layer is trained" * settings.head_only,
        "data": f"{settings.data or settings.dataset}: {len(checkpoint.classes)} classes; "
        f"{sizes} {splits['train'].item_name}",
        "unused": ", ".join(map(str, trainer.data.passed_over)),
        "recipe": f"{settings.epochs} epochs, batch {trainer.batch_size}, "
        f"{OPTIMIZERS[settings.optimizer]}, lr {settings.lr:g} ({settings.schedule}), "
        f"seed {settings.seed}",
        "back end": _back_end(trainer),
        "threads": f"{torch.get_num_threads()}" + (f" in each of {ranks} ranks" * (ranks > 1)),
        "output": str(out),
    }
    return "\n".join(f"{name:9}{text}" for name, text in lines.items() if text)


@contextlib.contextmanager
def progress_bar(output: Console, trainer: Trainer) -> Iterator[Callable[[], None]]:
    """A bar over the whole run. Call what this yields after each step."""
    columns = (
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%  {task.fields[rate]:.0f} images/s"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    total, done = trainer.settings.epochs * trainer.steps, trainer.epochs_done * trainer.steps
    started, images = time.perf_counter(), 0
    with Progress(*columns, console=output, refresh_per_second=2, disable=output.quiet) as progress:
        task = progress.add_task("", total=total, completed=done, rate=0)

        def on_step() -> None:
            nonlocal images
            images += trainer.batch_size
            progress.update(task, advance=1, rate=images / (time.perf_counter() - started))

        yield on_step
