"""What a checkpoint holds, and which files are refused."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import COLOURS, FORMAT_1, refused, run, run_json, saved, write_pictures
from PIL import Image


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


def test_unreadable_checkpoints_are_named():
    Path("cut.pt").write_bytes(FORMAT_1.read_bytes()[:999])
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    torch.save({**saved(FORMAT_1), "format": 2}, "newer.pt")
    assert "cut.pt is damaged" in refused("eval", "cut.pt")
    assert "weights.pt is damaged, or is not a checkpoint" in refused("export", "weights.pt")
    assert "newer.pt has format 2" in refused("predict", "newer.pt", "cut.pt")


def test_loading_a_checkpoint_leaves_pillows_size_limit_on():
    script = (
        "import sys, PIL.Image, sdc_models.checkpoint\n"
        "sdc_models.checkpoint.load_checkpoint(sys.argv[1])\n"
        "assert PIL.Image.MAX_IMAGE_PIXELS"
    )
    subprocess.run([sys.executable, "-c", script, FORMAT_1], check=True)
