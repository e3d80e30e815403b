"""What a run writes, and that nothing is lost."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import (
    COLOURS,
    RUN_FORMAT_1,
    SDC,
    assert_same_bits,
    invoke,
    metrics,
    on_step,
    refused,
    run,
    run_json,
    saved,
    write_pictures,
)
from sdc_models.train import run_folder


def test_best_is_chosen_without_the_test_set(train, tmp_path):
    """Two sets differ only in their test labels."""
    swapped = dict(zip(COLOURS, [*list(COLOURS.values())[1:], COLOURS["blue"]], strict=True))
    for name, colours in ("right", COLOURS), ("wrong", swapped):
        write_pictures(tmp_path / name / "train")
        write_pictures(tmp_path / name / "test", 3, colours)
        run(*train, "--dataset", name, "--epochs=8", "--out", f"{name}-run")
    assert_same_bits(Path("right-run"), Path("wrong-run"))
    right, wrong = (
        json.loads(Path(f"{n}-run/result.json").read_text()) for n in ("right", "wrong")
    )
    assert (right["test_accuracy"], wrong["test_accuracy"], right["test_count"]) == (1, 0, 9)
    best = max(metrics(Path("right-run")), key=lambda m: (m["accuracy"], -m["val_loss"]))
    assert len(saved("right-run/best.pt")["history"]) == right["epoch"] == best["epoch"]


def test_training_on_everything_keeps_the_last_epoch(train):
    assert "30 train images" in run(*train, "--val-fraction=0", "--out=run")
    assert not Path("run/best.pt").exists()
    assert run_json("eval", "run")["split"] == "train"


def test_a_new_run_never_overwrites_an_old_one(train):
    run(*train)
    run(*train, "--seed=1")
    first, second = sorted(Path("runs").iterdir())
    assert metrics(first)[0]["loss"] != metrics(second)[0]["loss"]
    before = {path: path.read_bytes() for path in first.iterdir()}
    assert "--resume" in refused(*train, "--out", first)
    assert "lr 0.1" in refused(*train, "--out", first, "--resume", "--lr=0.5")
    assert {path: path.read_bytes() for path in first.iterdir()} == before
    with run_folder.claim(first):
        assert "another run" in refused("train", "--resume", "--out", first)


def test_a_run_that_dies_at_any_write_resumes_to_the_same_bits(train, monkeypatch):
    replace = os.replace
    with mock.patch("os.replace", wraps=replace) as spy:
        run(*train, "--out=whole")
    assert spy.call_count >= 10
    for fatal in range(spy.call_count):
        folder, writes = Path(f"cut{fatal}"), itertools.count()

        def die_or_replace(source, target, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise SystemExit(9)
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", die_or_replace)
            invoke(*train, "--out", folder, status=9)
        run(*train, "--out", folder, "--resume")
        assert_same_bits(folder, Path("whole"))


def test_a_killed_process_resumes_to_the_same_bits(train):
    arguments = [*map(str, train), "--epochs=40"]
    threads = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [*SDC, *arguments, "--out=killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=threads) as process:
        next(line for line in process.stdout if line.startswith(b"epoch  2/"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    run("train", "--resume", "--out=killed")
    run(*arguments, "--out=whole")
    assert_same_bits(Path("killed"), Path("whole"))


def test_a_full_disk_stops_the_run_and_leaves_the_last_good_checkpoint(train, monkeypatch):
    run(*train, "--out=whole")

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        on_step(patch, 5, lambda _: patch.setattr(os, "fsync", full))
        assert ".pt: No space left on device" in refused(*train, "--out=run")
    assert len(saved("run/last.pt")["history"]) == 1
    assert not list(Path("run").glob("*.partial"))
    run("train", "--resume", "--out=run")
    assert_same_bits(Path("run"), Path("whole"))


def assert_result_describes_best(folder):
    result = json.loads((folder / "result.json").read_text())
    assert result == {"checkpoint": "best.pt", **saved(folder / "best.pt")["history"][-1]}


@pytest.mark.parametrize("room", range(3), ids=["last.pt", "best.pt", "metrics.jsonl"])
def test_a_disk_that_fills_within_an_epochs_files_keeps_the_earlier_best(train, monkeypatch, room):
    fills = mock.Mock(side_effect=[*[None] * room, OSError(errno.ENOSPC, "No space left")])
    with monkeypatch.context() as patch:
        on_step(patch, 5, lambda _: patch.setattr(os, "fsync", fills))
        message = refused(*train, "--out=run")
    assert f"{['last.pt', 'best.pt', 'metrics.jsonl'][room]}: No space left" in message
    assert [len(saved(f"run/{name}.pt")["history"]) for name in ("last", "best")] == [1, 1]
    run("train", "--resume", "--out=run", "--epochs=1")
    assert_result_describes_best(Path("run"))


def test_a_result_does_not_outlive_the_epoch_that_it_describes(train, monkeypatch):
    run(*train, "--out=run", "--epochs=1")
    on_step(monkeypatch, 4, mock.Mock(side_effect=KeyboardInterrupt))
    invoke("train", "--resume", "--out=run", "--epochs=3", status=130)
    assert len(saved("run/best.pt")["history"]) == 2
    assert not Path("run/result.json").exists()


def test_a_best_that_is_ahead_of_last_is_kept_and_described(train):
    """Release 0.1.1 left this when the disk filled between the two."""
    run(*train, "--out=run", "--epochs=1")
    run(*train, "--out=longer", "--epochs=2")
    shutil.copy("longer/best.pt", "run")
    run("train", "--resume", "--out=run")
    assert Path("run/best.pt").read_bytes() == Path("longer/best.pt").read_bytes()
    assert len(saved("run/best.pt")["history"]) == 2
    assert_result_describes_best(Path("run"))


def test_a_run_resumes_once_a_foreign_best_is_moved_away(train):
    run(*train, "--out=run", "--epochs=1")
    shutil.copy(RUN_FORMAT_1 / "best.pt", "run")
    assert "best.pt is not of this run" in refused("train", "--resume", "--out=run")
    Path("run/best.pt").unlink()
    run("train", "--resume", "--out=run")
    assert_result_describes_best(Path("run"))
