"""Sets that come as arrays of small images: scikit-learn's digits, Fashion-MNIST and CIFAR."""

from __future__ import annotations

import gzip
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import reading
from .images import ImagePreprocessing, ImageSplit
from .split import Data

FASHION_CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]


def _find(folder: Path, *names: str) -> Path:
    """The first of these files in the folder, or in what an archive unpacked there."""
    for pattern in ("{}", "*/{}", "*/raw/{}"):
        for name in names:
            for path in sorted(folder.glob(pattern.format(name))):
                if path.is_file():
                    return path
    raise ValueError(f"{folder} holds no {' or '.join(names)}")


def _checked_labels(labels: Any, count: int, classes: int) -> np.ndarray:
    labels = np.asarray(labels, np.int64)
    if count == 0 or labels.shape != (count,):
        raise ValueError(f"it has {labels.size} labels for {count} images")
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"it has labels outside 0 to {classes - 1}")
    return labels


def _split(pixels: np.ndarray, labels: np.ndarray, preprocessing: ImagePreprocessing) -> ImageSplit:
    return ImageSplit(torch.tensor(pixels), torch.tensor(labels).long(), preprocessing)


def digits(preprocessing: ImagePreprocessing) -> Data:
    from sklearn.datasets import load_digits  # Slow to import, and no other set needs it.

    bundled = load_digits()
    pixels = (bundled.images[:, None] * 255 / 16).round().astype(np.uint8)
    train = _split(pixels, bundled.target, preprocessing)
    return Data([str(name) for name in bundled.target_names], {"train": train})


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if raw[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f"it is not an IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(raw, ">u4", dimensions, 4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def fashion_mnist(folder: Path, preprocessing: ImagePreprocessing) -> Data:
    data = Data(FASHION_CLASSES, {})
    for split, prefix in ("train", "train"), ("test", "t10k"):
        names = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        images_path, labels_path = (_find(folder, name, f"{name}.gz") for name in names)
        with reading(images_path):
            pixels = _read_idx(images_path, 3)[:, None]
        with reading(labels_path):
            labels = _checked_labels(_read_idx(labels_path, 1), len(pixels), len(data.classes))
        data.splits[split] = _split(pixels, labels, preprocessing)
    return data


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, since a pickle may call any function."""

    def find_class(self, module: str, name: str) -> Any:
        of_arrays = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        in_numpy = module.split(".")[0] == "numpy"
        if not (of_arrays and in_numpy) and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it calls {module}.{name}, which no CIFAR file does")
        return super().find_class(module, name)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="bytes").load()
    return {_text(key): value for key, value in content.items()}


def _read_cifar_batch(path: Path, fine: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix == ".bin":
        label_bytes = 2 if fine else 1
        records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        batch = _unpickle(path)
        pixels, labels = np.asarray(batch["data"], np.uint8), batch[f"{fine}labels"]
    return pixels.reshape(-1, 3, 32, 32), _checked_labels(labels, len(pixels), classes)


def cifar(folder: Path, preprocessing: ImagePreprocessing, hundred: bool) -> Data:
    """CIFAR-10 or CIFAR-100, in its Python version or its binary version."""
    if hundred:
        fine, meta = "fine_", _find(folder, "meta", "fine_label_names.txt")
        files = {"train": ["train"], "test": ["test"]}
    else:
        fine, meta = "", _find(folder, "batches.meta", "batches.meta.txt")
        files = {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]}
    binary = meta.suffix == ".txt"
    with reading(meta):
        names = meta.read_bytes().split() if binary else _unpickle(meta)[f"{fine}label_names"]
        data = Data([_text(name) for name in names], {})
    for split, stems in files.items():
        batches = []
        for stem in stems:
            path = meta.with_name(f"{stem}.bin" if binary else stem)
            with reading(path):
                batches.append(_read_cifar_batch(path, fine, len(data.classes)))
        pixels, labels = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        data.splits[split] = _split(pixels, labels, preprocessing)
    return data
