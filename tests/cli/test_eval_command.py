"""sdc eval."""

from pathlib import Path

import pytest
from commands import COLOURS, FORMAT_1, TINY, metrics, refused, run, run_json, write_pictures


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


def test_eval_shows_each_class_and_the_commonest_confusions():
    write_pictures(Path("set"), 4, {"green": COLOURS["green"], "red": COLOURS["blue"]})
    write_pictures(Path("more"), 1, {"red": COLOURS["green"]})
    Path("more/red/0.png").rename("set/red/green.png")
    scores = run_json("eval", FORMAT_1, "--dataset=set")
    assert scores["classes"] == [
        {"class": "blue", "count": 0, "accuracy": None},
        {"class": "green", "count": 4, "accuracy": 1},
        {"class": "red", "count": 5, "accuracy": 0},
    ]
    assert scores["confusions"] == [
        {"class": "red", "predicted": "blue", "count": 4},
        {"class": "red", "predicted": "green", "count": 1},
    ]
    rows = [line.split() for line in run("eval", FORMAT_1, "--dataset=set").splitlines()]
    assert ["green", "4", "100.0%"] in rows and ["red", "blue", "4"] in rows
