"""CIFAR and Fashion-MNIST, on small files in the real formats."""

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
import torch
from commands import load, unaugmented


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("count", [10, 100])
def test_cifar(tmp_path, count, binary):
    folder = tmp_path / "unpacked"
    folder.mkdir()
    names, fine = [f"class_{i}" for i in range(count)], "fine_" * (count == 100)
    stems = ["train", "test"] if fine else [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    pixels = np.random.default_rng(0).integers(0, 256, (len(stems), 2, 3072), np.uint8)
    labels = [count - 1, 3]
    for stem, rows in zip(stems, pixels, strict=True):
        if binary:
            heads = [bytes([7, label] if fine else [label]) for label in labels]
            records = (head + row.tobytes() for head, row in zip(heads, rows, strict=True))
            (folder / f"{stem}.bin").write_bytes(b"".join(records))
        else:
            batch = {b"data": rows, f"{fine}labels".encode(): labels, b"coarse_labels": [7, 7]}
            (folder / stem).write_bytes(pickle.dumps(batch, 2))
    if binary:
        meta = "fine_label_names.txt" if fine else "batches.meta.txt"
        (folder / meta).write_text("\n".join(names) + "\n\n")
    else:
        meta = "meta" if fine else "batches.meta"
        (folder / meta).write_bytes(pickle.dumps({f"{fine}label_names": names}, 2))

    data = load(f"cifar-{count}", tmp_path)
    assert data.classes == names
    for split, rows in ("train", pixels[:-1]), ("test", pixels[-1:]):
        x, y = unaugmented(data.splits[split])
        assert torch.equal(x, torch.tensor(rows).view(-1, 3, 32, 32) / 255)
        assert y.tolist() == labels * len(rows)

    damaged = folder / (stems[-1] + ".bin" * binary)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(ValueError, match=damaged.name):
        load(f"cifar{count}", tmp_path)


def test_a_cifar_pickle_may_hold_only_arrays(tmp_path):
    (tmp_path / "batches.meta").write_bytes(pickle.dumps({"label_names": os.getcwd}))
    with pytest.raises(ValueError, match=r"batches\.meta: it calls \w+\.getcwd"):
        load("cifar10", tmp_path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fashion_mnist(tmp_path, suffix):
    pack = gzip.compress if suffix else bytes
    for prefix in "train", "t10k":
        pixels = struct.pack(">4I", 0x803, 2, 28, 28) + bytes([51] * 784 + [204] * 784)
        (tmp_path / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(pixels))
        labels = tmp_path / f"{prefix}-labels-idx1-ubyte{suffix}"
        labels.write_bytes(pack(struct.pack(">2I2B", 0x801, 2, 9, 1)))
    data = load("fashion-mnist", tmp_path)
    x, y = unaugmented(data.splits["test"])
    torch.testing.assert_close(x, torch.tensor([0.2, 0.8]).view(2, 1, 1, 1).expand(2, 3, 32, 32))
    assert [data.classes[label] for label in y] == ["Ankle boot", "Trouser"]
    labels.write_bytes(pack(struct.pack(">2IB", 0x801, 1, 9)))
    with pytest.raises(ValueError, match=r"t10k-labels.*1 labels for 2 images"):
        load("fashion-mnist", tmp_path)
