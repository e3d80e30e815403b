"""BraTS's batches, splits and scores."""

import pytest
import torch
from commands import unaugmented, write_case
from sdc_models.data import brats
from sdc_models.data.catalogue import Source, find_source, hold_out
from sdc_models.data.split import Augmentation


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
