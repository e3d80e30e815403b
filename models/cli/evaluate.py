"""``sdc eval``: scores a checkpoint, on the data that it saw least of."""

from __future__ import annotations

import torch

from ..checkpoint import Checkpoint
from ..data import catalogue
from ..data.split import Split
from ..settings import relocated
from ..train.placement import Placement
from .guards import refuse_overflow

MAX_BATCH_SIZE = 128


def choose_split(
    checkpoint: Checkpoint, dataset: str | None, folder: str | None, wanted: str | None
) -> tuple[str, Split]:
    """By default, the split that training saw least of."""
    settings = checkpoint.settings
    source = relocated(settings.source, dataset, folder)
    data = catalogue.open_data(source, checkpoint.preprocessing, checkpoint.classes)
    as_trained = catalogue.fingerprint(data) == checkpoint.fingerprint
    changed = source == settings.source and not as_trained
    if as_trained and wanted != "all":
        catalogue.hold_out(data, settings.val_fraction, settings.seed)
    elif list(data.splits) == ["train"]:
        if changed and wanted != "all":
            raise ValueError(
                f"{source.data} has changed since training, so its held-out part is unknown; "
                "--split all scores all of it, with what was trained on"
            )
        data.splits["all"] = data.splits.pop("train")
    name = wanted or next(n for n in ("test", "val", "all", "train") if n in data.splits)
    if name not in data.splits:
        why = f"{source.data} has changed since training, and " if changed else ""
        raise ValueError(f"{why}there is no {name} split here, only {', '.join(data.splits)}")
    return name, data.splits[name]


def score(
    checkpoint: Checkpoint, split: Split, placement: Placement, fused: bool
) -> dict[str, float]:
    model = placement.place_model(checkpoint.build(fused), fused)
    scores = placement.evaluate(model, split, min(checkpoint.settings.batch_size, MAX_BATCH_SIZE))
    refuse_overflow(torch.tensor(scores["loss"]))
    return scores
