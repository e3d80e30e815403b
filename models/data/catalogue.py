"""The named data sets, and the splitting that they share."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import unknown_name
from . import arrays, brats, folders, nifti
from .brats import MriPreprocessing
from .decoding import SUFFIXES
from .images import ImagePreprocessing
from .split import Data, visible_files

Preprocessing = ImagePreprocessing | MriPreprocessing

DEFAULTS: dict[str, dict[str, Any]] = {
    "digits": {"epochs": 8, "batch_size": 64, "flip": False, "val_fraction": 0.2},
    "fashion-mnist": {"data": "/usr/share/datasets/fashion-mnist"},
    "cifar10": {},
    "cifar100": {},
    "cinic10": {},
    "imagenet": {"model": "sdcnet_is", "val_fraction": 0.01},
    "brats": {"model": "sdcnet_btd", "val_fraction": 0.2},
}
"""For each named set, the settings that it changes."""
GREY = ("digits", "fashion-mnist")


class Source(NamedTuple):
    dataset: str
    """A named set, or "folder" for class folders."""
    data: str | None
    """Where its files are."""


def _holds_scans(folder: Path) -> bool:
    """Cases may have preview pictures beside them, so this looks a little past the first."""
    pictures = 0
    for path in visible_files(folder):
        pictures += path.suffix.lower() in SUFFIXES
        if nifti.is_nifti(path) or pictures > 100:
            return nifti.is_nifti(path)
    return False


def find_source(dataset: str | None, data: str | None) -> Source:
    """Makes sense of ``--dataset`` and ``--data``."""
    if dataset is None and data is None:
        return Source("digits", None)
    if "" in (dataset, data):
        raise ValueError("--dataset and --data must not be empty")
    spellings = {name.replace("-", ""): name for name in DEFAULTS}
    name = spellings.get((dataset or "").lower().replace("-", "").replace("_", ""))
    if name is None:
        if dataset and data:
            raise ValueError(f"--data is for a named set ({', '.join(DEFAULTS)}), not {dataset!r}")
        folder = Path(dataset or data or "")
        if not folder.is_dir():
            raise unknown_name("folder or data set", str(folder), DEFAULTS)
        return Source("brats" if _holds_scans(folder) else "folder", str(folder.resolve()))
    if data is None and dataset and Path(dataset).is_dir():
        if name == "digits":
            raise ValueError(f"{dataset} is also a folder: write ./{dataset}, or no --dataset")
        data = dataset
    if name == "digits":
        if data:
            raise ValueError("digits come with scikit-learn, and take no --data")
        return Source(name, None)
    data = data or DEFAULTS[name].get("data")
    if data is None or not Path(data).is_dir():
        missing = f"; {data} is not a folder" if data else ""
        raise ValueError(f"give the folder of {name}'s files with --data{missing}")
    return Source(name, str(Path(data).resolve()))


def open_data(
    source: Source, preprocessing: Preprocessing, classes: list[str] | None = None
) -> Data:
    """The set's own splits, with their files still unread. ``classes`` are a trained model's."""
    name, folder = source.dataset, Path(source.data or "")
    if (name == "brats") != isinstance(preprocessing, MriPreprocessing):
        holds = "MRI cases, which need" if name == "brats" else "images, which do not suit"
        raise ValueError(f"{source.data or name} holds {holds} sdcnet_btd")
    if isinstance(preprocessing, MriPreprocessing):
        data = brats.brats(folder)
    elif name == "digits":
        data = arrays.digits(preprocessing)
    elif name == "fashion-mnist":
        data = arrays.fashion_mnist(folder, preprocessing)
    elif name in ("cifar10", "cifar100"):
        data = arrays.cifar(folder, preprocessing, hundred=name == "cifar100")
    else:
        data = folders.class_folders(folder, preprocessing, classes)
    if name == "imagenet" and "val" in data.splits:
        # ImageNet's test labels are secret, so papers report on its validation images.
        data.splits["test"] = data.splits.pop("val")
    if classes is not None and data.classes != classes:
        raise ValueError(f"{source.data or name} has other classes than the model was trained on")
    return data


def fingerprint(data: Data) -> str:
    """Of the names, file sizes and labels of the training and validation items."""
    splits = [data.splits[name].identities() for name in ("train", "val") if name in data.splits]
    return hashlib.sha256(json.dumps(splits).encode()).hexdigest()


def hold_out(data: Data, fraction: float, seed: int) -> None:
    """Moves some training items to a validation split, unless there is one."""
    if "val" in data.splits or not fraction:
        return
    whole = data.splits["train"]
    held = set(whole.held_out(fraction, torch.Generator().manual_seed(seed)))
    if not held:
        raise ValueError(f"there are too few {whole.item_name} to validate; try --val-fraction 0")
    data.splits["train"] = whole.select([item for item in range(len(whole)) if item not in held])
    data.splits["val"] = whole.select(sorted(held))
