"""``sdc eval``: scores a checkpoint, on the data that it saw least of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..data import catalogue
from ..data.split import Split, mean_scores
from ..settings import relocated
from ..train.placement import Placement
from .guards import refuse_overflow

MAX_BATCH_SIZE = 128
CONFUSIONS_LISTED = 10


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


def _by_class(items: Sequence[dict[str, Any]], classes: list[str]) -> dict[str, Any]:
    """Each class's accuracy, which is None if it has no images, and the commonest mistakes."""
    counts = Counter(item["label"] for item in items)
    pairs = Counter((item["label"], item["predicted"]) for item in items)
    rows = []
    for label, name in enumerate(classes):
        count, right = counts[label], pairs.pop((label, label), 0)
        rows.append({"class": name, "count": count, "accuracy": right / count if count else None})
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], pair))[:CONFUSIONS_LISTED]
    confusions = [
        {"class": classes[label], "predicted": classes[guess], "count": pairs[label, guess]}
        for label, guess in commonest
    ]
    return {"classes": rows, "confusions": confusions}


def score(
    checkpoint: Checkpoint, split: Split, placement: Placement, fused: bool
) -> dict[str, Any]:
    model = placement.place_model(checkpoint.build(fused), fused)
    items = placement.score(model, split, min(checkpoint.settings.batch_size, MAX_BATCH_SIZE))
    scores = mean_scores(items)
    refuse_overflow(torch.tensor(scores["loss"]))
    return scores | _by_class(items, checkpoint.classes) if "accuracy" in scores else scores
