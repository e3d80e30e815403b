"""What more than one subcommand refuses."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from ..checkpoint import Checkpoint, load_checkpoint


def refuse_existing(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise ValueError(f"{path} exists: choose another --out, or replace it with --force")


def load_trained(path: Path) -> Checkpoint:
    """A run saves its first weights before it trains, and those predict nothing."""
    checkpoint = load_checkpoint(path)
    if not checkpoint.history:
        raise ValueError(f"{path} is untrained: its run has not finished an epoch")
    return checkpoint


def refuse_overflow(outputs: Tensor) -> Tensor:
    """Weights that are all finite can still give NaN."""
    if not outputs.isfinite().all():
        raise FloatingPointError(
            "the network's output is NaN or infinite: its weights or its inputs are far too large"
        )
    return outputs
