"""The loaders, on small files in the real formats."""

import gzip
import itertools
import os
import pickle
import re
import struct
import unicodedata
import zlib

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import write_case, write_pictures
from PIL import Image
from sdc_models.data import brats, images
from sdc_models.data.catalogue import Source, find_source, hold_out, open_data
from sdc_models.data.images import ImagePreprocessing, read_image
from sdc_models.data.split import Augmentation

AS_IS = ImagePreprocessing(32, False, (0.0,) * 3, (1.0,) * 3)


def load(name, folder):
    return open_data(find_source(name, str(folder)), AS_IS)


def unaugmented(split):
    count = split.load()
    return split.batch(torch.arange(count), Augmentation(0, False, torch.Generator()))


def sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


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


def test_cinic_keeps_its_three_splits(tmp_path):
    for split, count in ("train", 4), ("valid", 3), ("test", 2):
        write_pictures(tmp_path / split, count)
    data = load("cinic-10", tmp_path)
    hold_out(data, 0.5, seed=0)
    assert sizes(data) == {"train": 12, "val": 9, "test": 6}


def test_imagenets_validation_images_are_its_test_set(tmp_path):
    for split, synset in itertools.product(["train", "val"], "12"):
        (tmp_path / split / f"n0{synset}").mkdir(parents=True)
        for index in range(3):
            Image.new("RGB", (50, 37)).save(tmp_path / split / f"n0{synset}" / f"{index}.JPEG")
    (tmp_path / "test").mkdir()
    Image.new("RGB", (50, 37)).save(tmp_path / "test" / "unlabelled.JPEG")
    data = load("imagenet", tmp_path)
    hold_out(data, 0.01, seed=0)
    assert sizes(data) == {"train": 4, "val": 2, "test": 6}


@pytest.mark.parametrize(
    "folders", [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_splits_with_longer_names_are_not_taken_for_classes(tmp_path, folders):
    for count, folder in enumerate(folders, 1):
        write_pictures(tmp_path / folder, count)
    data = load(None, tmp_path)
    assert (data.classes, sizes(data)) == (["blue", "green", "red"], {"train": 3, "test": 6})


def test_two_folders_for_one_split_are_refused(tmp_path):
    for folder in "train", "val", "validation":
        write_pictures(tmp_path / folder, 1)
    with pytest.raises(ValueError, match="could each be the val split"):
        load(None, tmp_path)


def test_a_folder_is_split_by_seed_within_each_class(tmp_path):
    write_pictures(tmp_path)

    def files(seed):
        data = load(None, tmp_path)
        hold_out(data, 0.2, seed)
        assert data.splits["val"].labels.tolist() == [0, 0, 1, 1, 2, 2]
        return [set(data.splits[name].images) for name in ("train", "val")]

    train, val = files(0)
    assert len(train | val) == 30 and not train & val
    assert files(0) == [train, val] != files(1)


def test_strays_are_passed_over_and_names_are_kept(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    write_pictures(tmp_path, 2, dict.fromkeys([decomposed, "猫", "train", "[b]"], (9, 9, 9)))
    (tmp_path / "猫/1.png").rename(tmp_path / "猫/ÉTÉ 1.PNG")
    for stray in "猫/._0.png", "猫/Thumbs.db", ".cache/a.png", "__MACOSX/猫/a.png", "notes.txt":
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("not a picture")
    data = load(None, tmp_path)
    assert data.classes == ["[b]", "café", "train", "猫"]
    assert unaugmented(data.splits["train"])[1].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_labels_follow_names_and_unknown_classes_are_named(tmp_path):
    write_pictures(tmp_path / "train", 2)
    write_pictures(tmp_path / "Validation", 2, {"red": (200, 0, 0)})
    assert load(None, tmp_path).splits["val"].labels.tolist() == [2, 2]
    write_pictures(tmp_path / "Validation", 1, {"pink": (200, 99, 99)})
    with pytest.raises(ValueError, match=r"pink.0\.png is of class 'pink'"):
        load(None, tmp_path)


def test_sets_too_large_to_keep_give_the_same_batches(tmp_path, monkeypatch):
    write_pictures(tmp_path, 2)
    kept = unaugmented(load(None, tmp_path).splits["train"])
    monkeypatch.setattr(images, "MAX_CACHED_BYTES", 0)
    split = load(None, tmp_path).splits["train"]
    torch.testing.assert_close(unaugmented(split), kept, rtol=0, atol=0)
    assert isinstance(split.images, list)


def picture():
    """Grey, with no symmetry."""
    return Image.fromarray(np.kron([[0, 85], [170, 255]], np.ones((16, 16))).astype(np.uint8))


def sixteen_bit():
    return Image.fromarray(np.asarray(picture()).astype(np.uint16) * 257)


def with_clear_corner(mode):
    """Where the picture is white, this is transparent over black."""
    grey = np.asarray(picture())
    layers = np.stack([grey * (grey < 255), 255 * (grey < 255)], -1).astype(np.uint8)
    return Image.fromarray(layers).convert(mode)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", picture),
        ("grey.JPG", picture),
        ("rgb.bmp", lambda: picture().convert("RGB")),
        ("rgb.webp", lambda: picture().convert("RGB")),
        ("palette.png", lambda: picture().convert("RGB").quantize(4)),
        ("palette.gif", lambda: picture().convert("RGB").quantize(4)),
        ("clear_palette.png", lambda: with_clear_corner("RGBA").quantize(4)),
        ("cmyk.jpeg", lambda: picture().convert("CMYK")),
        ("cmyk.tif", lambda: picture().convert("CMYK")),
        ("rgba.png", lambda: with_clear_corner("RGBA")),
        ("grey_alpha.png", lambda: with_clear_corner("LA")),
        ("deep.png", sixteen_bit),
        ("deep.tiff", sixteen_bit),
        ("deep.pgm", sixteen_bit),
    ],
)
def test_every_kind_of_image_reads_the_same(tmp_path, name, make):
    make().save(tmp_path / name, quality=100, lossless=True)
    expected = np.asarray(picture().convert("RGB"))
    np.testing.assert_allclose(read_image(tmp_path / name, 32).astype(int), expected, atol=1)


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = picture().transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / name, exif=exif, quality=100)
    np.testing.assert_allclose(
        read_image(tmp_path / name, 32)[..., 0].astype(int), picture(), atol=1
    )


@pytest.mark.parametrize("kept", [0, 20, 60])
def test_a_damaged_image_is_named(tmp_path, kept):
    path = write_pictures(tmp_path, 2) / "red/1.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load(None, tmp_path).splits["train"].load()


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    picture().save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", 60000, 60000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(
        ValueError, match=r"huge\.png: 60000x60000 is over the limit of 128,000,000"
    ):
        read_image(path, 32)


def test_augmentation_draws_every_padded_crop_and_its_mirror():
    pixels = torch.arange(1, 49, dtype=torch.uint8).view(1, 3, 4, 4)
    padded = F.pad(pixels[0], [1] * 4) / 255
    crops = [padded[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    preprocessing = ImagePreprocessing(4, False, (0.0,) * 3, (1.0,) * 3)
    for flip, expected in (False, crops), (True, crops + [crop.flip(2) for crop in crops]):
        augmentation = Augmentation(1, flip, torch.Generator().manual_seed(0))
        drawn = preprocessing(pixels.expand(300, -1, -1, -1), augmentation)
        assert torch.equal(drawn.unique(dim=0), torch.stack(expected).unique(dim=0))


def test_both_brats_conventions_give_the_same_slices(tmp_path):
    write_case(tmp_path / "old/HGG/Brats18_CBICA_AAB_1")
    write_case(tmp_path / "new/BraTS-GLI-00000-000", enhancing=3, modern=True)
    assert find_source(str(tmp_path / "old"), None) == Source("brats", str(tmp_path / "old"))
    old, new = (brats.brats(tmp_path / name).splits["train"] for name in ("old", "new"))
    scans, labels = unaugmented(old)
    torch.testing.assert_close(unaugmented(new), (scans, labels), rtol=0, atol=0)
    assert (old.enhancing_labels, new.enhancing_labels) == ({4}, {3})
    assert scans.shape == (5, 4, 13, 18) and labels.unique().tolist() == [0, 1, 2, 3]
    std, mean = torch.std_mean(scans, (0, 2, 3))
    torch.testing.assert_close((std, mean), (torch.ones(4), torch.zeros(4)), rtol=0, atol=2e-3)

    flipping = Augmentation(0, True, torch.Generator().manual_seed(0))
    scans, flipped = old.batch(torch.full((8,), 2), flipping)
    assert len(flipped.unique(dim=0)) == 2
    assert torch.equal(scans[:, 0].unique(return_inverse=True)[1], flipped)


def test_brats_is_split_by_patient(tmp_path):
    for patient in range(3):
        for visit in range(2):
            write_case(tmp_path / f"BraTS-GLI-0000{patient}-00{visit}", modern=True)
    for seed in range(4):
        data = brats.brats(tmp_path)
        hold_out(data, 0.3, seed)
        first, second = (case.name for case in data.splits["val"].cases)
        assert first[:-1] == second[:-1] and len(data.splits["train"]) == 4


def test_dice_by_region_and_for_empty_regions():
    truth = torch.tensor([0, 0, 2, 2, 1, 3, 3, 3])
    scores = brats.dice_scores(torch.tensor([0, 2, 2, 1, 1, 1, 3, 0]), truth)
    expected = {"dice_et": 2 / 4, "dice_tc": 6 / 8, "dice_wt": 10 / 12}
    assert scores == pytest.approx({**expected, "dice": sum(expected.values()) / 3})
    scores = brats.dice_scores(torch.tensor([2, 1]), torch.tensor([2, 2]))
    assert (scores["dice_et"], scores["dice_tc"], scores["dice_wt"]) == (1, 0, 1)


def replace_with(voxels, affine=None):
    return lambda path: nibabel.save(nibabel.Nifti1Image(voxels, affine), path)


def claim_huge(path):
    content = bytearray(gzip.decompress(path.read_bytes()))
    struct.pack_into("=3h", content, 42, 9000, 9000, 9000)
    path.write_bytes(gzip.compress(content))


ONES = np.ones((13, 18, 5), np.int16)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("t1ce", os.unlink, "lacks its t1ce"),
        ("t2", lambda path: path.write_bytes(path.read_bytes()[:-40]), "cannot read"),
        ("t2", claim_huge, "over the limit"),
        ("t1", replace_with(ONES[1:], np.eye(4)), "differs in shape"),
        ("t1", replace_with(ONES, np.diag([2, 2, 2, 1])), "differs in shape or position"),
        ("t1", replace_with(0 * ONES, np.eye(4)), "empty"),
        ("seg", replace_with(7 * ONES, np.eye(4)), "labels other than"),
        ("seg", replace_with(ONES * np.int16([0, 1, 2, 3, 4]), np.eye(4)), "both 3 and 4"),
    ],
)
def test_a_faulty_case_is_named(tmp_path, part, damage, message):
    write_case(tmp_path / "case")
    damage(tmp_path / f"case/case_{part}.nii.gz")
    with pytest.raises(ValueError, match=message) as error:
        brats.brats(tmp_path).splits["train"].load()
    assert f"case_{part}.nii.gz" in str(error.value)
