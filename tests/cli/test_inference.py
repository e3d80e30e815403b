"""sdc eval, predict, export, models and info."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import sdc_models
import torch
from commands import (
    COLOURS,
    TINY,
    metrics,
    refused,
    run,
    run_json,
    saved,
    write_case,
    write_pictures,
)
from PIL import Image
from sdc_models import inference
from sdc_models.checkpoint import load_checkpoint

from sdc_kernels.cpu import isa

FORMAT_1 = Path(__file__).with_name("checkpoint_format_1.pt")
GENERATOR = Path(__file__).parents[2] / "benchmarks/synthetic_brats.py"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tumour_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("tumours")
    size = ["--cases=5", "--shape", "44", "38", "8"]
    subprocess.run([sys.executable, GENERATOR, root / "cases", *size], check=True)
    run("train", "--dataset", root / "cases", "--epochs=25", "--out", root / "run")
    return root / "run"


def test_a_format_1_checkpoint_alone_predicts_and_evaluates(tmp_path):
    """The file holds a tiny SdcNet that was trained to tell these colours apart."""
    for name, colour in COLOURS.items():
        Image.new("RGB", (30, 20), colour).save(f"[{name}] é.png")
    results = run_json("predict", FORMAT_1, tmp_path, "--top=5")
    assert [result["class"] for result in results] == list(COLOURS)
    assert [result["probability"] for result in results] == pytest.approx(
        [0.4029, 0.543, 0.6752], abs=1e-3
    )
    assert sum(guess["probability"] for guess in results[0]["top"]) == pytest.approx(1)
    assert run("predict", FORMAT_1, "[red] é.png").splitlines()[-1].split()[:3] == [
        *("[red]", "é.png", "red")
    ]

    write_pictures(tmp_path / "others", 4, {"green": COLOURS["green"], "red": COLOURS["blue"]})
    scores = run_json("eval", FORMAT_1, "--dataset=others")
    assert (scores["split"], scores["count"], scores["accuracy"]) == ("all", 8, 0.5)
    assert "other classes" in refused("eval", FORMAT_1, "--dataset=digits")


def test_eval_finds_the_runs_own_held_out_images(tmp_path):
    write_pictures(tmp_path / "pictures")
    run("train", *TINY, "--dataset=pictures", "--epochs=2", "--seed=5", "--normalise", "--out=run")
    scores = run_json("eval", "run/last.pt")
    assert (scores["split"], scores["count"]) == ("val", 3)
    assert scores["loss"] == pytest.approx(metrics(Path("run"))[-1]["val_loss"], rel=1e-4)
    assert "no test split" in refused("eval", "run", "--split=test")


def test_eval_says_why_the_held_out_images_are_gone():
    for split in "train", "test":
        write_pictures(Path("pictures", split), 4)
    run("train", *TINY, "--dataset=pictures", "--epochs=1", "--out=run")
    Path("pictures/train/red/0.png").unlink()
    assert "has changed" in refused("eval", "run", "--split=val")
    assert run_json("eval", "run")["count"] == 12


def test_unreadable_checkpoints_are_named():
    Path("cut.pt").write_bytes(FORMAT_1.read_bytes()[:999])
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    torch.save({**saved(FORMAT_1), "format": 2}, "newer.pt")
    assert "cut.pt is damaged" in refused("eval", "cut.pt")
    assert "weights.pt is damaged, or is not a checkpoint" in refused("export", "weights.pt")
    assert "newer.pt has format 2" in refused("predict", "newer.pt", "cut.pt")


def test_a_folder_with_no_trained_weights_is_refused():
    write_pictures(Path("pictures"))
    assert "pictures is not a run's folder" in refused("eval", "pictures")
    diverging = ["--dataset=pictures", "--batch-size=8", "--lr=1e30", "--out=run"]
    assert "in epoch 1" in refused("train", *TINY, *diverging)
    for command in ["eval", "run"], ["predict", "run", "pictures"], ["export", "run"]:
        assert "run is untrained" in refused(*command)


def test_loading_a_checkpoint_leaves_pillows_size_limit_on():
    script = (
        "import sys, PIL.Image, sdc_models.checkpoint\n"
        "sdc_models.checkpoint.load_checkpoint(sys.argv[1])\n"
        "assert PIL.Image.MAX_IMAGE_PIXELS"
    )
    subprocess.run([sys.executable, "-c", script, FORMAT_1], check=True)


def test_export_matches_and_carries_what_inference_needs(monkeypatch):
    shutil.copy(FORMAT_1, "colours.pt")
    run("export", "colours.pt")
    session = onnxruntime.InferenceSession("colours.onnx")
    x = torch.randn(5, 3, 8, 8)
    with torch.no_grad():
        expected = load_checkpoint("colours.pt").build()(x)
    found = session.run(["logits"], {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["classes"]) == list(COLOURS)
    assert json.loads(notes["preprocessing"])["size"] == 8

    assert "--force" in refused("export", "colours.pt")
    monkeypatch.setattr(inference, "EXPORT_TOLERANCE", -1)
    assert "differs" in refused("export", "colours.pt", "--out=unchecked.onnx")
    assert not Path("unchecked.onnx").exists()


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


def test_the_tumour_network_exports_for_any_slice_size(tumour_run):
    run("export", tumour_run, "--out=tumours.onnx")
    session = onnxruntime.InferenceSession("tumours.onnx")
    assert session.run(None, {"input": np.ones((1, 4, 21, 30), "f")})[0].shape == (1, 4, 21, 30)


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
    inference.segment(checkpoint, read_off_flair, [Path("case")], Path("mask.nii"), force=False)
    mask = nibabel.load("mask.nii")
    np.testing.assert_array_equal(np.asanyarray(mask.dataobj), labels, strict=True)
    np.testing.assert_allclose(mask.affine, affine, atol=1e-6)


def test_models_lists_counts_beside_the_papers():
    rows = {line.split()[0]: line.split()[-4:] for line in run("models").splitlines()[2:]}
    assert list(rows) == sdc_models.list_models()
    assert rows["sdcnet_s"] == ["1.044", "1.04", "55.08", "55.12"]
    assert run("models", "sdcnet_s", "-osuccessive=false").split()[-4:] == [
        *("0.964", "-", "49.05", "-")
    ]
    assert "nearest are psdnet50" in refused("models", "psdnet")


def test_info_shows_versions_and_instruction_sets():
    output = run("info")
    assert torch.__version__ in output
    assert all(name in output for name in isa.supported())
