"""BraTS cases in NIfTI: finding, reading and slicing them, Dice scores, and masks."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform
from torch import Tensor

from .split import Augmentation, Data, Forward, Split, file_identity, held_out_count, visible_files

MAX_VOXELS = 512**3
MODALITIES = ("flair", "t1", "t1ce", "t2")
CLASSES = ["background", "necrotic core", "oedema", "enhancing tumour"]
ENHANCING = 3
REGIONS = {"et": [3], "tc": [1, 3], "wt": [1, 2, 3]}
"""The classes in the enhancing tumour, the tumour core and the whole tumour."""

_SYNONYMS = {"t2f": "flair", "t1n": "t1", "t1c": "t1ce", "t1gd": "t1ce", "t2w": "t2", "segm": "seg"}
_FILE_NAME = re.compile(r"(?:(.*)[-_.])?([^-_.]+)\.nii(?:\.gz)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class MriPreprocessing:
    """Axial slices in RAS order, with each modality standardised over its non-zero voxels."""

    modalities: tuple[str, ...] = MODALITIES
    enhancing_label: int = 4
    """How masks mark enhancing tumour: as the training cases did."""


class Volume(NamedTuple):
    slices: Tensor
    """(slices, modalities, X, Y)."""
    labels: Tensor | None
    """(slices, X, Y), as indices into CLASSES."""
    enhancing_label: int | None
    source: Any
    """The first modality's NIfTI image, for its geometry."""


class Case(NamedTuple):
    folder: Path
    files: dict[str, Path]

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def patient(self) -> str:
        """Since 2023, a last number tells the visits of one patient apart."""
        visit = re.fullmatch(r"(BraTS-\w+-\d+)-\d+", self.name, re.IGNORECASE)
        return visit[1] if visit else self.name


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def find_cases(root: Path, labelled: bool) -> list[Case]:
    """Each folder beneath ``root``, itself included, that holds the files of a case."""
    cases: dict[Path, Case] = {}
    for path in visible_files(root):
        match = _FILE_NAME.fullmatch(path.name)
        part = _SYNONYMS.get(match[2].lower(), match[2].lower()) if match else None
        if part in (*MODALITIES, "seg"):
            files = cases.setdefault(path.parent, Case(path.parent, {})).files
            if files.setdefault(part, path) != path:
                raise ValueError(f"{files[part]} and {path} are both the {part} of one case")
    if not cases:
        raise ValueError(f"{root} holds no case: no files such as NAME_flair.nii.gz")
    for case in cases.values():
        for part in (*MODALITIES, "seg") if labelled else MODALITIES:
            if part not in case.files:
                raise ValueError(
                    f"{case.folder} lacks its {part} file, such as {case.name}_{part}.nii.gz"
                )
    return list(cases.values())


def _read_slices(path: Path) -> tuple[Tensor, np.ndarray, Any]:
    """A file's axial slices, their affine, and the image as it was stored."""
    try:
        source: Any = nibabel.load(path)
        if math.prod(source.shape) > MAX_VOXELS:
            raise ValueError(f"{source.shape} is over the limit of {MAX_VOXELS:,} voxels")
        image = nibabel.as_closest_canonical(nibabel.squeeze_image(source))
        if image.ndim != 3:
            raise ValueError(f"its shape {source.shape} is not that of one volume")
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
    except Exception as error:  # Damaged files raise nearly anything.
        raise ValueError(f"cannot read {path}: {error}") from error
    # Some tools mark the background with NaN.
    slices = torch.from_numpy(voxels.transpose(2, 0, 1).copy()).nan_to_num_(0, 0, 0)
    return slices, image.affine, source


def _standardised(slices: Tensor, path: Path) -> Tensor:
    brain = slices != 0
    if not brain.any():
        raise ValueError(f"{path} is empty: all of its voxels are zero")
    std, mean = torch.std_mean(slices[brain], correction=0)
    return (slices - mean) / (std or 1.0) * brain


def _classes(slices: Tensor, path: Path) -> tuple[Tensor, int | None]:
    """Class indices, and the label that the file gives to enhancing tumour."""
    # Labels saved with a scale factor are only near their whole numbers.
    rounded = slices.round()
    if rounded.min() < 0 or rounded.max() > 4 or (slices - rounded).abs().max() > 0.05:
        raise ValueError(f"{path} holds labels other than 0, 1, 2, and 3 or 4")
    enhancing = [label for label in (3, 4) if (rounded == label).any()]
    if len(enhancing) > 1:
        raise ValueError(f"{path} holds both 3 and 4, so it is unclear which is enhancing tumour")
    return rounded.clamp_(max=ENHANCING).to(torch.uint8), next(iter(enhancing), None)


def read_case(case: Case, labelled: bool) -> Volume:
    paths = [case.files[part] for part in ((*MODALITIES, "seg") if labelled else MODALITIES)]
    parts = [_read_slices(path) for path in paths]
    first, first_affine, source = parts[0]
    for path, (slices, affine, _) in zip(paths, parts, strict=True):
        if slices.shape != first.shape or not np.allclose(affine, first_affine, atol=0.01):
            raise ValueError(f"{path} differs in shape or position from {paths[0]}")
    scans = [_standardised(parts[i][0], paths[i]) for i in range(len(MODALITIES))]
    labels, enhancing = _classes(parts[-1][0], paths[-1]) if labelled else (None, None)
    # Half precision halves what training keeps on disk. Prediction sees the same values.
    return Volume(torch.stack(scans, 1).half(), labels, enhancing, source)


def mask_image(classes: Tensor, source: Any, enhancing_label: int) -> nibabel.Nifti1Image:
    """Sliced class indices as a label image, on the grid and with the header of ``source``."""
    labels = torch.where(classes == ENHANCING, enhancing_label, classes).to(torch.uint8)
    back = ornt_transform(axcodes2ornt("RAS"), io_orientation(source.affine))
    voxels = apply_orientation(labels.permute(1, 2, 0).numpy(), back).reshape(source.shape)
    mask = type(source)(voxels, source.affine, source.header, dtype=np.uint8)
    mask.header["cal_min"], mask.header["cal_max"] = 0, enhancing_label
    return mask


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
