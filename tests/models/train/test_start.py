"""New runs, resumed runs, and runs that start from other weights."""

from pathlib import Path

import pytest
import torch
from commands import TINY, metrics, refused, run, run_json, saved, write_pictures


def test_a_short_run_on_a_small_folder_gives_a_working_model(train):
    write_pictures(Path("few"), 20)
    assert "batch 16" in run("train", *TINY, "--dataset=few", "--epochs=3", "--pad=1", "--out=run")
    assert run_json("eval", "run/last.pt", "--split=all")["accuracy"] == 1


def test_resuming_follows_moved_data_and_refuses_changed_data(train):
    run(*train, "--out=run")
    Path("pictures").rename("moved")
    run("train", "--resume", "--out=run", "--dataset=moved", "--epochs=4")
    assert len(metrics(Path("run"))) == 4
    Path("moved/red/0.png").unlink()
    assert "has changed" in refused("train", "--resume", "--out=run", "--epochs=5")
    assert "has changed" in refused("eval", "run")
    assert run_json("eval", "run", "--split=all")["count"] == 29


def test_init_keeps_the_network_and_takes_a_new_class_count(train, tmp_path):
    run(*train, "--out=first", "--normalise")
    two = write_pictures(tmp_path / "two", 4, {"dark": (20, 20, 20), "light": (230, 230, 230)})
    run("train", "--init=first/best.pt", "--dataset", two, "--epochs=1", "--lr=1e-12", "--out=next")
    first, second = saved("first/best.pt"), saved("next/last.pt")
    assert second["model"]["classifier.weight"].shape == (2, 12)
    assert second["preprocessing"] == first["preprocessing"]
    assert first["preprocessing"]["mean"] == pytest.approx([0.366, 0.366, 0.379], abs=0.02)
    name = "features.1.second.conv.weight"
    torch.testing.assert_close(second["model"][name], first["model"][name])
    assert "another network" in refused("train", "--init=first", "--model=dpdnet", "--dataset", two)


def test_init_from_colour_to_grey(train):
    """SdcNet's stem has a group for each colour, so its weights fit either input."""
    run(*train, "--out=colour", "--normalise")
    run(*train, "--init=colour", "--option=in_channels=1", "--normalise", "--out=grey")
    assert saved("grey/last.pt")["preprocessing"]["mean"] == pytest.approx([0.367], abs=0.02)


def test_a_damaged_test_image_is_named_before_training(tmp_path):
    for split in "train", "test":
        write_pictures(tmp_path / "set" / split, 2)
    (tmp_path / "set/test/red/0.png").write_bytes(b"")
    assert "0.png" in refused("train", *TINY, "--data", tmp_path / "set", "--out", tmp_path / "run")
    assert not (tmp_path / "run/last.pt").exists()
