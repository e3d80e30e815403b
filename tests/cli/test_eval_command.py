"""sdc eval."""

from pathlib import Path

import pytest
from commands import TINY, metrics, refused, run, run_json, write_pictures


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
