"""Batches of images."""

import pytest
import torch
import torch.nn.functional as F
from commands import load, unaugmented, write_pictures
from sdc_models.data import images
from sdc_models.data.images import ImagePreprocessing
from sdc_models.data.split import Augmentation


def test_sets_too_large_to_keep_give_the_same_batches(tmp_path, monkeypatch):
    write_pictures(tmp_path, 2)
    kept = unaugmented(load(None, tmp_path).splits["train"])
    monkeypatch.setattr(images, "MAX_CACHED_BYTES", 0)
    split = load(None, tmp_path).splits["train"]
    torch.testing.assert_close(unaugmented(split), kept, rtol=0, atol=0)
    assert isinstance(split.images, list)


def test_augmentation_draws_every_padded_crop_and_its_mirror():
    pixels = torch.arange(1, 49, dtype=torch.uint8).view(1, 3, 4, 4)
    padded = F.pad(pixels[0], [1] * 4) / 255
    crops = [padded[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    preprocessing = ImagePreprocessing(4, False, (0.0,) * 3, (1.0,) * 3)
    for flip, expected in (False, crops), (True, crops + [crop.flip(2) for crop in crops]):
        augmentation = Augmentation(1, flip, torch.Generator().manual_seed(0))
        drawn = preprocessing(pixels.expand(300, -1, -1, -1), augmentation)
        assert torch.equal(drawn.unique(dim=0), torch.stack(expected).unique(dim=0))


def test_statistics_gathered_in_small_batches_are_those_of_the_whole(tmp_path, monkeypatch):
    split = load(None, write_pictures(tmp_path, 3)).splits["train"]
    std, mean = torch.std_mean(unaugmented(split)[0], (0, 2, 3), correction=0)
    monkeypatch.setattr(images, "MAX_FLOAT_PIXELS", 2 * 32 * 32)
    found = split.normalised()
    assert (*found.mean, *found.std) == pytest.approx([*mean.tolist(), *std.tolist()], rel=1e-5)
