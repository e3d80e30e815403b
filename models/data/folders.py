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


def _class_name(folder: Path) -> str:
    """macOS spells accented letters in two parts, where other systems use one."""
    return unicodedata.normalize("NFC", folder.name)


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in _subfolders(folder):
        if files := image_files(path):
            found.setdefault(_class_name(path), []).extend(files)
    return found


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves ``NAME/NAME/...``."""
    inner = folder / folder.name
    return inner if _subfolders(folder) == [inner] and _subfolders(inner) else folder


def _split_named(folder: Path) -> str | None:
    """Such as "train", for ``Train``, ``training_set`` or ``seg_train``."""
    words = re.findall("[a-z]+", folder.name.lower())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def _holds_images(folder: Path) -> bool:
    return any(path.suffix.lower() in SUFFIXES for path in visible_files(folder))


def _class_names(folder: Path) -> set[str]:
    return {_class_name(path) for path in _subfolders(folder) if _holds_images(path)}


def _named_as_splits(folders: list[Path]) -> dict[Path, str]:
    named = {path: split for path in folders if (split := _split_named(path))}
    exact = {path: split for path, split in named.items() if path.name.lower() in _SPLIT_NAMES}
    # Longer names count only as a set, since "test_tube" alone is more likely a class.
    return exact if "train" in exact.values() or not {"train"} < set(named.values()) else named


def _are_splits(root: Path, named: dict[Path, str], classes: list[str] | None) -> bool:
    """Whether the folders that are named like splits are splits, or classes such as vehicles."""
    inner = {path: _class_names(_unwrapped(path)) for path in named}
    inner_names = set().union(*inner.values())
    if not inner_names:
        return False
    if classes is not None:
        splits_fit, classes_fit = inner_names <= set(classes), _class_names(root) <= set(classes)
        if splits_fit != classes_fit:
            return splits_fit
    others = [path for path in _subfolders(root) if not _split_named(path) and _holds_images(path)]
    if not others:
        return True
    trained = next((inner[path] for path, split in named.items() if split == "train"), set())
    if len(named) == 1 and len(trained) < 2:
        return False  # As splits, they would leave nothing to learn.
    shared = any(inner[path] & trained for path, split in named.items() if split != "train")
    if shared and not any(_class_names(path) & trained for path in others):
        return True  # The splits hold the same classes, and no other folder does.
    doubtful = next(path for path in named if inner[path])
    raise ValueError(
        f"{root} can be read two ways: {doubtful.name} may be a class beside {others[0].name}, "
        f"or a split that holds the class {min(inner[doubtful])}. If it is a class, rename it or "
        f"flatten its subfolders. If it is a split, move {', '.join(p.name for p in others)} out"
    )


def _split_folders(root: Path, classes: list[str] | None) -> dict[str, Path]:
    named = _named_as_splits(_subfolders(root))
    if not _are_splits(root, named, classes):
        return {"train": root}
    splits: dict[str, Path] = {}
    for path, split in named.items():
        if splits.setdefault(split, path) != path:
            raise ValueError(f"{splits[split]} and {path} could each be the {split} split")
    return splits


def class_folders(
    root: Path, preprocessing: ImagePreprocessing, classes: list[str] | None = None
) -> Data:
    """Reads ``root/CLASS`` or ``root/SPLIT/CLASS``. Given ``classes`` fix the labels."""
    root = _unwrapped(root)
    folders = _split_folders(root, classes)
    files = {
        split: _files_by_class(folder if folder == root else _unwrapped(folder))
        for split, folder in folders.items()
    }
    if not files.get("test", True):
        del files["test"], folders["test"]  # Competitions ship their test images with no labels.
    for split, by_class in files.items():
        if not by_class:
            raise ValueError(f"{folders[split]} must hold a folder of images for each class")
    if classes is None:
        classes = sorted(files.get("train", ()))
        if len(classes) < 2:
            raise ValueError(f"{root} needs training images of two or more classes, not {classes}")
    beside = [] if root in folders.values() else sorted({*_subfolders(root)} - {*folders.values()})
    labels = {name: label for label, name in enumerate(classes)}
    data = Data(classes, {}, list(filter(_holds_images, beside)))
    for split, by_class in files.items():
        for name, paths in by_class.items():
            if name not in labels:
                raise ValueError(f"{paths[0]} is of class {name!r}, which is not trained on")
        images = [path for paths in by_class.values() for path in paths]
        targets = [labels[name] for name, paths in by_class.items() for _ in paths]
        data.splits[split] = ImageSplit(images, torch.tensor(targets), preprocessing)
    return data
