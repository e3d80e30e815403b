"""sdc predict."""

import os
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from commands import FORMAT_1, SDC, metrics, refused, run_json, write_case
from PIL import Image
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


@pytest.mark.parametrize(
    ("unit", "side"), [("unknown", 1), ("mm", 1), ("micron", 1000), ("meter", 0.001)]
)
def test_volumes_are_in_millilitres_whatever_the_headers_unit(tumour_run, unit, side):
    sheared = np.diag([side, side, side, 1.0])
    sheared[1, 2] = side / 2
    write_case(Path("case"), shape=(10, 10, 10), affine=sheared, unit=unit)

    def all_oedema(slices):
        return torch.zeros_like(slices).index_fill(1, torch.tensor(2), 1)

    (result,) = segment(load_checkpoint(tumour_run), all_oedema, [Path("case")], Path(), False)
    assert (result["wt_ml"], result["tc_ml"]) == pytest.approx((1, 0))
    assert nibabel.load(result["mask"]).header.get_xyzt_units()[0] == unit


@pytest.mark.slow
def test_the_largest_images_stay_within_the_stated_memory():
    def peak_gib(*inputs):
        with subprocess.Popen([*SDC, "predict", FORMAT_1, *inputs]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss / 2**20

    Image.new("RGB", (8, 8)).save("small.png")
    baseline = peak_gib("small.png")
    Image.new("I;16", (11300, 11300), 99).save("deep.png", compress_level=1)
    Image.new("RGBA", (11300, 11300), (9, 9, 9, 200)).save("clear.webp", lossless=True, method=0)
    growth = peak_gib(*["deep.png"] * 4, *["clear.webp"] * 2) - baseline
    assert growth < 3
