"""What a checkpoint is used for: evaluation, prediction and export."""

from __future__ import annotations

import dataclasses
import functools
import gzip
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .checkpoint import Checkpoint, load_checkpoint, write_atomically
from .data import brats, catalogue
from .data.folders import image_files
from .data.images import ImagePreprocessing, read_images
from .data.split import Forward, Split
from .runtime import Runtime
from .settings import relocated

IMAGES_PER_BATCH = 64
SLICES_PER_BATCH = 16
EXPORT_TOLERANCE = 1e-4


def _refuse_existing(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise ValueError(f"{path} exists: choose another --out, or replace it with --force")


def load_trained(path: Path) -> Checkpoint:
    """A run saves its first weights before it trains, and those predict nothing."""
    checkpoint = load_checkpoint(path)
    if not checkpoint.history:
        raise ValueError(f"{path} is untrained: its run has not finished an epoch")
    return checkpoint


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


def load_forward(checkpoint: Checkpoint, runtime: Runtime, fused: bool) -> Forward:
    return functools.partial(runtime.infer, runtime.place_model(checkpoint.build(fused), fused))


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
    cases = [case for folder in folders for case in brats.find_cases(folder, labelled=False)]
    paths = [out if brats.is_nifti(out) else out / f"{case.name}_mask.nii.gz" for case in cases]
    for index, path in enumerate(paths):
        _refuse_existing(path, force)
        if path in paths[:index]:
            raise ValueError(f"the masks of two cases would both be written to {path}")
    results = []
    for case, path in zip(cases, paths, strict=True):
        volume = brats.read_case(case, labelled=False)
        batches = volume.slices.split(SLICES_PER_BATCH)
        classes = torch.cat([forward(batch.float()).max(1).indices for batch in batches])
        content = brats.mask_image(classes, volume.source, preprocessing.enhancing_label).to_bytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, gzip.compress(content) if path.suffix.lower() == ".gz" else content)
        voxel_ml = float(math.prod(volume.source.header.get_zooms()[:3])) / 1000
        sizes = {
            f"{r}_ml": int(brats.in_region(classes, r).sum()) * voxel_ml for r in brats.REGIONS
        }
        results.append({"case": str(case.folder), "mask": str(path), **sizes})
    return results


def export_onnx(checkpoint: Checkpoint, out: Path, force: bool) -> float:
    """Writes the model if ONNX Runtime agrees with it, and returns their relative difference."""
    import onnxruntime

    _refuse_existing(out, force)
    model, shape = checkpoint.build(fused=False), checkpoint.config.input_shape
    free = {0: "batch"}
    if isinstance(checkpoint.preprocessing, brats.MriPreprocessing):
        free |= {2: "height", 3: "width"}
    program = torch.onnx.export(
        model,
        (torch.zeros(2, *shape),),
        input_names=["input"],
        output_names=["logits"],
        dynamic_shapes=(free,),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(checkpoint.classes)
    preprocessing = dataclasses.asdict(checkpoint.preprocessing)
    program.model.metadata_props["preprocessing"] = json.dumps(preprocessing)
    content = program.model_proto.SerializeToString()

    # Every free axis gets another size than it was traced with.
    size = [extent + (axis in free) for axis, extent in enumerate((2, *shape))]
    x = torch.rand(size, generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
    with torch.no_grad():
        wanted = model(x)
    difference = float((found - wanted).norm() / wanted.norm())
    if not difference <= EXPORT_TOLERANCE:
        raise ValueError(f"the export differs from the model by {difference:.1e}, so was not saved")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return difference
