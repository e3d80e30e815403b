"""sdc predict."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from commands import metrics, refused, run_json, write_case
from sdc_models.checkpoint import load_checkpoint
from sdc_models.cli.predict import segment


def test_synthetic_tumours_are_learnt_and_masked(tumour_run):
    scores = run_json("eval", tumour_run)
    assert scores["dice"] == pytest.approx(max(m["dice"] for m in metrics(tumour_run)), abs=1e-3)
    assert scores["dice"] > 0.7 and scores["count"] == 1

    case = tumour_run.parent / "cases/Synthetic_000"
    (result,) = run_json("predict", tumour_run, case, "--out=masks")
    mask = nibabel.load("masks/Synthetic_000_mask.nii.gz").get_fdata()
    truth = nibabel.load(case / "Synthetic_000_seg.nii.gz").get_fdata()
    assert set(np.unique(mask)) == {0, 1, 2, 4}
    assert (mask == truth)[truth > 0].mean() > 0.7
    assert result["wt_ml"] == pytest.approx((mask > 0).sum() / 1000)
    assert "--force" in refused("predict", tumour_run, case, "--out=masks")


@pytest.mark.parametrize(
    "affine",
    [
        [[-1, 0, 0, 9], [0, -1, 0, 239], [0, 0, 1, 0], [0, 0, 0, 1]],
        [[0, 0.1, -3, 5], [0.9, 0, 0, -7], [0, -1.2, -0.2, 2], [0, 0, 0, 1]],
    ],
    ids=["as BraTS", "sagittal and oblique"],
)
def test_a_mask_has_the_inputs_geometry(tumour_run, tmp_path, affine):
    labels = write_case(tmp_path / "case", affine=np.array(affine, float))
    Path("case/case_seg.nii.gz").unlink()

    def read_off_flair(slices):
        nearest = slices[:, :1] - levels.view(4, 1, 1)
        return -nearest.abs()

    classes = torch.tensor(labels).clamp(max=3).float()
    levels = (torch.arange(4) - classes.mean()) / classes.std()
    checkpoint = load_checkpoint(tumour_run)
    segment(checkpoint, read_off_flair, [Path("case")], Path("mask.nii"), force=False)
    mask = nibabel.load("mask.nii")
    np.testing.assert_array_equal(np.asanyarray(mask.dataobj), labels, strict=True)
    np.testing.assert_allclose(mask.affine, affine, atol=1e-6)
