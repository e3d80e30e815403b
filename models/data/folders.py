"""Folders of images, one for each class. CINIC-10 and ImageNet are laid out in this way."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

import torch

from .decoding import SUFFIXES
from .images import ImagePreprocessing, ImageSplit
from .split import Data, is_stray, visible_files

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in _subfolders(folder):
        if files := image_files(path):
            # macOS spells accented letters in two parts, where other systems use one.
            found.setdefault(unicodedata.normalize("NFC", path.name), []).extend(files)
    return found


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves ``NAME/NAME/...``."""
    inner = folder / folder.name
    return inner if _subfolders(folder) == [inner] and _subfolders(inner) else folder


def _split_named(folder: Path) -> str | None:
    """Such as "train", for ``Train``, ``training_set`` or ``seg_train``."""
    words = re.findall("[a-z]+", folder.name.lower())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def _split_folders(root: Path) -> dict[str, Path]:
    root = _unwrapped(root)
    named = {path: split for path in _subfolders(root) if (split := _split_named(path))}
    exact = {path: split for path, split in named.items() if path.name.lower() in _SPLIT_NAMES}
    # Longer names count only as a set, since "test_tube" alone is more likely a class.
    if "train" in exact.values() or not {"train"} < set(named.values()):
        named = exact
    # A folder named "train" that holds pictures, but no classes, is a class of vehicles.
    if not any(image_files(inner) for path in named for inner in _subfolders(path)):
        return {"train": root}
    splits: dict[str, Path] = {}
    for path, split in named.items():
        if splits.setdefault(split, path) != path:
            raise ValueError(f"{splits[split]} and {path} could each be the {split} split")
    return {split: _unwrapped(path) for split, path in splits.items()}


def class_folders(
    root: Path, preprocessing: ImagePreprocessing, classes: list[str] | None = None
) -> Data:
    """Reads ``root/CLASS`` or ``root/SPLIT/CLASS``. Given ``classes`` fix the labels."""
    folders = _split_folders(root)
    files = {split: _files_by_class(folder) for split, folder in folders.items()}
    if not files.get("test", True):
        del files["test"]  # Competitions ship their test images with no labels.
    for split, by_class in files.items():
        if not by_class:
            raise ValueError(f"{folders[split]} must hold a folder of images for each class")
    if classes is None:
        classes = sorted(files.get("train", ()))
        if len(classes) < 2:
            raise ValueError(f"{root} needs training images of two or more classes, not {classes}")
    labels = {name: label for label, name in enumerate(classes)}
    data = Data(classes, {})
    for split, by_class in files.items():
        for name, paths in by_class.items():
            if name not in labels:
                raise ValueError(f"{paths[0]} is of class {name!r}, which has no training images")
        images = [path for paths in by_class.values() for path in paths]
        targets = [labels[name] for name, paths in by_class.items() for _ in paths]
        data.splits[split] = ImageSplit(images, torch.tensor(targets), preprocessing)
    return data
