"""``sdc predict``: classes for image files, and masks for MRI cases."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..data import brats, nifti
from ..data.folders import image_files
from ..data.images import ImagePreprocessing
from ..data.split import Forward
from ..files import write_atomically
from ..train.placement import Placement
from .guards import refuse_existing, refuse_overflow

IMAGES_PER_BATCH = 64
SLICES_PER_BATCH = 16


def load_forward(checkpoint: Checkpoint, placement: Placement, fused: bool) -> Forward:
    model = placement.place_model(checkpoint.build(fused), fused)
    return lambda inputs: refuse_overflow(placement.infer(model, inputs))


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
    results, batch_size = [], preprocessing.at_once(IMAGES_PER_BATCH)
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        logits = forward(preprocessing(preprocessing.read(batch)))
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
        packed = gzip.compress(content) if path.suffix.lower() == ".gz" else content
        write_atomically({path: packed})
        voxels = {region: int(brats.in_region(classes, region).sum()) for region in brats.REGIONS}
        sizes = {f"{region}_ml": count * volume.voxel_ml for region, count in voxels.items()}
        results.append({"case": str(case.folder), "mask": str(path), **sizes})
    return results
