"""BraTS as a data set: batches of slices, their loss, and Dice scores."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .nifti import CLASSES, MODALITIES, Case, Volume, find_cases, read_case
from .split import Augmentation, Data, Forward, Split, file_identity, held_out_count

REGIONS = {"et": [3], "tc": [1, 3], "wt": [1, 2, 3]}
"""The classes in the enhancing tumour, the tumour core and the whole tumour."""


@dataclasses.dataclass(frozen=True)
class MriPreprocessing:
    """Axial slices in RAS order, with each modality standardised over its non-zero voxels."""

    modalities: tuple[str, ...] = MODALITIES
    enhancing_label: int = 4
    """How masks mark enhancing tumour: as the training cases did."""


def in_region(classes: Tensor, region: str) -> Tensor:
    return functools.reduce(torch.logical_or, (classes == index for index in REGIONS[region]))


def dice_scores(predicted: Tensor, truth: Tensor) -> dict[str, float]:
    """For one whole case. A region that is absent from both scores 1, and from only one, 0."""
    scores = {}
    for region in REGIONS:
        found, wanted = in_region(predicted, region), in_region(truth, region)
        size = int(found.sum() + wanted.sum())
        scores[f"dice_{region}"] = 2 * int((found & wanted).sum()) / size if size else 1.0
    return {"dice": sum(scores.values()) / len(scores), **scores}


class CaseSplit(Split):
    """Keeps decoded slices in a temporary file, as a real set is far larger than memory."""

    goal = "dice"
    item_name = "cases"

    def __init__(self, cases: list[Case]) -> None:
        self.cases = cases
        self.enhancing_labels: set[int] = set()
        self._offsets: list[list[int]] = []
        """Where each slice of each case starts in the file."""
        self._samples: list[int] = []
        """The offsets of the slices that show some brain."""

    def __len__(self) -> int:
        return len(self.cases)

    def identities(self) -> list[str]:
        return [file_identity(path) for case in self.cases for path in case.files.values()]

    def select(self, items: Sequence[int]) -> Self:
        return type(self)([self.cases[item] for item in items])

    def held_out(self, fraction: float, generator: torch.Generator) -> list[int]:
        patients = sorted({case.patient for case in self.cases})
        order = torch.randperm(len(patients), generator=generator).tolist()
        held = {patients[i] for i in order[: held_out_count(len(patients), fraction)]}
        return [item for item, case in enumerate(self.cases) if case.patient in held]

    def load(self) -> int:
        if not self._offsets:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for case in self.cases:
                self._store(read_case(case, labelled=True))
        return len(self._samples)

    def _store(self, volume: Volume) -> None:
        assert volume.labels is not None
        if volume.enhancing_label:
            self.enhancing_labels.add(volume.enhancing_label)
        self._offsets.append([])
        for scans, labels in zip(volume.slices, volume.labels, strict=True):
            self._offsets[-1].append(self._file.tell())
            if scans.any():
                self._samples.append(self._file.tell())
            try:
                np.save(self._file, scans.numpy())
                np.save(self._file, labels.numpy())
            except OSError as error:
                folder = tempfile.gettempdir()
                raise OSError(f"cannot keep slices in {folder}; set TMPDIR: {error}") from error

    def _fetch(self, offsets: Sequence[int]) -> tuple[Tensor, Tensor]:
        """These slices and their labels, padded with background to one size."""
        pairs = []
        for offset in offsets:
            self._file.seek(offset)
            pairs.append([torch.from_numpy(np.load(self._file)) for _ in range(2)])
        height, width = (max(labels.size(axis) for _, labels in pairs) for axis in (0, 1))
        scans, labels = (
            torch.stack([F.pad(t, (0, width - t.size(-1), 0, height - t.size(-2))) for t in part])
            for part in zip(*pairs, strict=True)
        )
        return scans.float(), labels.long()

    def batch(self, samples: Tensor, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
        scans, labels = self._fetch([self._samples[sample] for sample in samples.tolist()])
        flips = augmentation.flips(len(samples))
        scans[flips], labels[flips] = scans[flips].flip(-2), labels[flips].flip(-2)
        return scans, labels

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        """Cross entropy, plus a soft Dice loss since tumours fill so few of the pixels."""
        log_chances = logits.float().contiguous().log_softmax(1)
        chances = log_chances[:, 1:].exp()
        tumour_classes = torch.arange(1, logits.size(1), device=logits.device)
        truth = targets[:, None] == tumour_classes.view(-1, 1, 1)
        overlap, sizes = (chances * truth).sum((0, 2, 3)), (chances + truth).sum((0, 2, 3))
        return F.nll_loss(log_chances, targets) + 1 - ((2 * overlap + 1) / (sizes + 1)).mean()

    def score(self, forward: Forward, items: range, batch_size: int) -> Iterator[dict[str, float]]:
        for item in items:
            scans, labels = self._fetch(self._offsets[item])
            logits = torch.cat([forward(batch) for batch in scans.split(batch_size)])
            scores = dice_scores(logits.max(1).indices, labels)
            yield {"loss": float(self.loss(logits, labels)), **scores}


def brats(root: Path) -> Data:
    return Data(CLASSES, {"train": CaseSplit(find_cases(root, labelled=True))})
