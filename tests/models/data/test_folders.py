"""Which folders are splits, and which are classes."""

import itertools
import unicodedata

import pytest
from commands import AS_IS, load, sizes, unaugmented, write_pictures
from PIL import Image
from sdc_models.data.catalogue import Source, hold_out, open_data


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


def lay_out(root, folders):
    for folder in folders.split():
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(root / folder / "0.png")
    return root


@pytest.mark.parametrize(
    "folders",
    [
        "bus/day bus/night car/day car/night train/day train/night",
        "bus car train/day train/night",
        "bus/day bus/night test/day test/night train/day train/night",
        "bus test/a test/b train/c train/d",
        "bus test_tube/a test_tube/b train_station/c train_station/d",
        "bus train test/a",
    ],
)
def test_a_layout_with_two_readings_is_refused(tmp_path, folders):
    with pytest.raises(ValueError, match=r"can be read two ways: .* a class beside bus"):
        load(None, lay_out(tmp_path, folders))


@pytest.mark.parametrize(
    ("folders", "classes", "counts", "unused"),
    [
        ("bus car train", "bus car train", {"train": 3}, ""),
        ("bus train train/night", "bus train", {"train": 3}, ""),
        ("bus/a car/a test/a test/b", "bus car test", {"train": 4}, ""),
        ("train/test train/train val/train", "test train", {"train": 2, "val": 1}, ""),
        ("train/a train/b test/a new", "a b", {"train": 2, "test": 1}, "new"),
        ("train/a train/b seg_test/a", "a b", {"train": 2}, "seg_test"),
        ("train/a train/b test", "a b", {"train": 2}, "test"),
    ],
)
def test_a_layout_with_one_reading(tmp_path, folders, classes, counts, unused):
    data = load(None, lay_out(tmp_path, folders))
    assert (data.classes, sizes(data)) == (classes.split(), counts)
    assert [folder.name for folder in data.passed_over] == unused.split()


@pytest.mark.parametrize(("classes", "count"), [(["bus", "train"], 3), (["day", "night"], 2)])
def test_a_trained_networks_classes_settle_the_reading(tmp_path, classes, count):
    root = lay_out(tmp_path, "bus train/day train/night")
    assert sizes(open_data(Source("folder", str(root)), AS_IS, classes)) == {"train": count}
