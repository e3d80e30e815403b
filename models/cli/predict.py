"""``sdc predict``: classes for image files, and masks for MRI cases."""

from __future__ import annotations

import functools
import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..data import brats, nifti
from ..data.decoding import read_images
from ..data.folders import image_files
from ..data.images import ImagePreprocessing
from ..data.split import Forward
from ..files import write_atomically
from ..train.placement import Placement
from .guards import refuse_existing

IMAGES_PER_BATCH = 64
SLICES_PER_BATCH = 16


def load_forward(checkpoint: Checkpoint, placement: Placement, fused: bool) -> Forward:
    return functools.partial(placement.infer, placement.place_model(checkpoint.build(fused), fused))


def classify(
    checkpoint: Checkpoint, forward: Forward, inputs: Sequence[Path], top: int
) -> list[dict[str, Any]]:
    """The likeliest classes of each image file, and of each image in the folders given."""
    preprocessing = checkpoint.preprocessing
    assert isinstance(preprocessing, ImagePreprocessing)
    paths = []
    for given in inputs:
        if not (found := image_files(given) if given.is_dir() else [given]):
            raise ValueError(f"{given} holds no images")
        paths += found
    results = []
    for start in range(0, len(paths), IMAGES_PER_BATCH):
        batch = paths[start : start + IMAGES_PER_BATCH]
        logits = forward(preprocessing(read_images(batch, preprocessing.size)))
        chances, labels = logits.softmax(1).topk(min(top, len(checkpoint.classes)))
        for path, row, row_labels in zip(batch, chances.tolist(), labels.tolist(), strict=True):
            ranked = [
                {"class": checkpoint.classes[label], "probability": chance}
                for label, chance in zip(row_labels, row, strict=True)
            ]
            results.append({"file": str(path), **ranked[0], "top": ranked})
    return results


def segment(
    checkpoint: Checkpoint, forward: Forward, inputs: Sequence[Path], out: Path, force: bool
) -> list[dict[str, Any]]:
    """Writes a mask for each case, and returns the volume of each region."""
    preprocessing = checkpoint.preprocessing
    assert isinstance(preprocessing, brats.MriPreprocessing)
    folders = dict.fromkeys(path if path.is_dir() else path.parent for path in inputs)
    cases = [case for folder in folders for case in nifti.find_cases(folder, labelled=False)]
    paths = [out if nifti.is_nifti(out) else out / f"{case.name}_mask.nii.gz" for case in cases]
    for index, path in enumerate(paths):
        refuse_existing(path, force)
        if path in paths[:index]:
            raise ValueError(f"the masks of two cases would both be written to {path}")
    results = []
    for case, path in zip(cases, paths, strict=True):
        volume = nifti.read_case(case, labelled=False)
        batches = volume.slices.split(SLICES_PER_BATCH)
        classes = torch.cat([forward(batch.float()).max(1).indices for batch in batches])
        content = nifti.mask_image(classes, volume.source, preprocessing.enhancing_label).to_bytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, gzip.compress(content) if path.suffix.lower() == ".gz" else content)
        voxel_ml = float(math.prod(volume.source.header.get_zooms()[:3])) / 1000
        sizes = {
            f"{r}_ml": int(brats.in_region(classes, r).sum()) * voxel_ml for r in brats.REGIONS
        }
        results.append({"case": str(case.folder), "mask": str(path), **sizes})
    return results
