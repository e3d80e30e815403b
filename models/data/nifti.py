"""MRI cases in NIfTI files: finding them, reading them as slices, and making their masks."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import torch
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform
from torch import Tensor

from ..errors import reading
from .split import visible_files

MAX_VOXELS = 512**3
MODALITIES = ("flair", "t1", "t1ce", "t2")
CLASSES = ["background", "necrotic core", "oedema", "enhancing tumour"]
ENHANCING = 3

_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}
"""In each of NIfTI's units of length, by its code: the metre, the millimetre and the micron."""
_SYNONYMS = {"t2f": "flair", "t1n": "t1", "t1c": "t1ce", "t1gd": "t1ce", "t2w": "t2", "segm": "seg"}
_FILE_NAME = re.compile(r"(?:(.*)[-_.])?([^-_.]+)\.nii(?:\.gz)?", re.IGNORECASE)


class Volume(NamedTuple):
    slices: Tensor
    """(slices, modalities, X, Y)."""
    labels: Tensor | None
    """(slices, X, Y), as indices into CLASSES."""
    enhancing_label: int | None
    source: Any
    """The first modality's NIfTI image, for its geometry."""
    voxel_ml: float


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
    with reading(path):
        source: Any = nibabel.load(path)
        if math.prod(source.shape) > MAX_VOXELS:
            raise ValueError(f"{source.shape} is over the limit of {MAX_VOXELS:,} voxels")
        image = nibabel.as_closest_canonical(nibabel.squeeze_image(source))
        if image.ndim != 3:
            raise ValueError(f"its shape {source.shape} is not that of one volume")
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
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


def _stated_unit(source: Any) -> float | None:
    """In millimetres. The field's higher bits are the unit of time."""
    return _MILLIMETRES.get(int(source.header["xyzt_units"]) % 8)


def read_case(case: Case, labelled: bool) -> Volume:
    paths = [case.files[part] for part in ((*MODALITIES, "seg") if labelled else MODALITIES)]
    parts = [_read_slices(path) for path in paths]
    first, first_affine, source = parts[0]
    # Tools often drop the unit, so a file with none takes that of the others.
    unit = next(filter(None, (_stated_unit(image) for _, _, image in parts)), 1.0)
    grid = first_affine[:3] * unit
    for path, (slices, affine, image) in zip(paths, parts, strict=True):
        own_grid = affine[:3] * (_stated_unit(image) or unit)
        if slices.shape != first.shape or not np.allclose(own_grid, grid, atol=0.01 * min(unit, 1)):
            raise ValueError(f"{path} differs in shape or position from {paths[0]}")
    scans = [_standardised(parts[i][0], paths[i]) for i in range(len(MODALITIES))]
    labels, enhancing = _classes(parts[-1][0], paths[-1]) if labelled else (None, None)
    voxel_ml = abs(float(np.linalg.det(grid[:, :3]))) / 1000
    # Half precision halves what training keeps on disk. Prediction sees the same values.
    return Volume(torch.stack(scans, 1).half(), labels, enhancing, source, voxel_ml)


def mask_image(classes: Tensor, source: Any, enhancing_label: int) -> nibabel.Nifti1Image:
    """Sliced class indices as a label image, on the grid and with the header of ``source``."""
    labels = torch.where(classes == ENHANCING, enhancing_label, classes).to(torch.uint8)
    back = ornt_transform(axcodes2ornt("RAS"), io_orientation(source.affine))
    voxels = apply_orientation(labels.permute(1, 2, 0).numpy(), back).reshape(source.shape)
    mask = type(source)(voxels, source.affine, source.header, dtype=np.uint8)
    mask.header["cal_min"], mask.header["cal_max"] = 0, enhancing_label
    return mask
