"""sdc train: what it writes, its recipes, and that nothing is lost."""

import errno
import itertools
import json
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import (
    COLOURS,
    TINY,
    assert_same_bits,
    invoke,
    metrics,
    refused,
    run,
    run_json,
    saved,
    write_pictures,
)
from sdc_models import run_folder, training
from sdc_models.data.images import ImageSplit
from sdc_models.settings import new_settings
from sdc_models.training import Trainer

SDC = [sys.executable, "-m", "sdc_models"]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """The arguments of a short run, whose slow plot is left out."""
    monkeypatch.setattr(run_folder, "save_curves", lambda *_: None)
    pictures = write_pictures(tmp_path / "pictures")
    return ["train", *TINY, "--dataset", pictures, "--epochs=3", "--batch-size=8", "--pad=1"]


def test_digits_are_the_default_and_are_learnt():
    output = run("train", *TINY, "--epochs=5", "--pad=0")
    folder = Path("runs/sdcnet_s-digits-1")
    assert [m["epoch"] for m in metrics(folder)] == [1, 2, 3, 4, 5]
    assert 0.8 < metrics(folder)[-1]["accuracy"] <= 1
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "images/s" in output and "100%" in output and "fused on" in output
    assert saved(folder / "last.pt")["format"] == 1
    assert saved(folder / "best.pt")["classes"] == list("0123456789")


def test_a_short_run_on_a_small_folder_gives_a_working_model(train):
    write_pictures(Path("few"), 20)
    assert "batch 16" in run("train", *TINY, "--dataset=few", "--epochs=3", "--pad=1", "--out=run")
    assert run_json("eval", "run/last.pt", "--split=all")["accuracy"] == 1


def test_help_needs_no_torch():
    script = "import sys, sdc_models.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "predict" in subprocess.check_output([*SDC, "--help"], text=True)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("sdcnet_m", (300, 128, "cosine", True, False)),
        ("sdcnet_im_e6", (90, 384, "cosine", True, False)),
        ("dpdnet", (300, 128, "step", False, True)),
        ("mobilenetv2_cifar", (300, 128, "step", False, True)),
        ("psdnet50", (300, 128, "step", False, True)),
        ("resnet50_cifar", (300, 128, "step", False, True)),
        ("sdcnet_btd", (30, 8, "cosine", True, False)),
    ],
)
def test_each_papers_recipe_is_the_default(model, expected):
    s, _ = new_settings({"model": model, "dataset": "CIFAR-10", "data": "."}, None)
    assert (s.epochs, s.batch_size, s.schedule, s.nesterov, s.normalise) == expected
    assert (s.lr, s.momentum, s.weight_decay, s.pad, s.flip) == (0.1, 0.9, 1e-4, 4, True)
    rates = [s.learning_rate(epoch / 300) for epoch in (0, 100, 150, 225, 300)]
    cosine = [0.1, 0.075, 0.05, 0.05 * (1 - math.sqrt(0.5)), 0]
    assert rates == pytest.approx(
        cosine if s.schedule == "cosine" else [0.1, 0.1, 0.01, 1e-3, 1e-3]
    )


def test_flags_override_the_recipe_and_the_network():
    options = {"width": "1.5", "multiplier": "2"}
    settings, config = new_settings({"model": "dpdnet", "epochs": 7, "options": options}, None)
    assert (settings.epochs, settings.flip, config.width, config.multiplier) == (7, False, 1.5, 2)
    _, config = new_settings({"options": {"successive": "False", "groups": "2"}}, None)
    assert (config.successive, config.groups) == (False, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model=sdcnet-x"], "sdcnet_s"),
        (["--dataset=cifar"], "cifar10"),
        (["--dataset=cifar10"], "--data"),
        (["-o", "expansoin=3"], "expansion"),
        (["-o", "expansion=six"], "expansion"),
        (["-o", "groups=5"], "groups"),
        (["-o", "in_channels=2"], "in_channels"),
        (["-o", "num_classes=3"], "num_classes"),
        (["--model=sdcnet_btd"], "images"),
        (["--device=abacus"], "abacus"),
    ],
)
def test_bad_flags_are_named(arguments, message):
    assert message in refused("train", *arguments)
    assert not Path("runs").exists()


def test_fused_and_plain_runs_agree(train):
    run(*train, "--out=fused")
    assert "plain PyTorch" in run(*train, "--out=plain", "--no-fused")
    for fused, plain in zip(metrics(Path("fused")), metrics(Path("plain")), strict=True):
        assert fused["loss"] == pytest.approx(plain["loss"], rel=1e-3)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_trains(train, amp):
    run(*train, "--out=half", "--amp", amp)
    run(*train, "--out=full")
    half, full = (metrics(Path(name))[-1]["loss"] for name in ("half", "full"))
    assert half != full and half < metrics(Path("half"))[0]["loss"]
    assert saved("half/last.pt")["model"]["classifier.weight"].dtype == torch.float32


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


def on_step(monkeypatch, number, action):
    """Calls `action(trainer)` after that step of the run."""
    step, steps = Trainer._step, itertools.count(1)

    def step_then_act(trainer, *arguments):
        loss = step(trainer, *arguments)
        if next(steps) == number:
            action(trainer)
        return loss

    monkeypatch.setattr(Trainer, "_step", step_then_act)


def test_ctrl_c_leaves_a_run_that_resumes(train, monkeypatch):
    run(*train, "--out=whole")

    def interrupt(_):
        raise KeyboardInterrupt

    on_step(monkeypatch, 5, interrupt)
    assert "sdc train --resume --out runs/" in invoke(*train, status=130).stdout
    assert "after epoch 1" in run("train", "--resume")
    assert_same_bits(Path("runs/sdcnet_s-folder-1"), Path("whole"))


@pytest.mark.parametrize("step", [4, 6], ids=["within an epoch", "on its last step"])
def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(train, monkeypatch, step):
    on_step(monkeypatch, step, lambda trainer: trainer.model.classifier.bias.data.fill_(math.nan))
    assert "NaN or infinite in epoch 2" in refused(*train, "--out=run")
    last = saved("run/last.pt")
    assert len(last["history"]) == 1
    assert all(tensor.isfinite().all() for tensor in last["model"].values())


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


def test_an_epoch_shares_out_each_sample_once(train, monkeypatch):
    seen, batch = [], ImageSplit.batch

    def recording(split, samples, augmentation):
        seen.extend(samples.tolist())
        return batch(split, samples, augmentation)

    monkeypatch.setattr(ImageSplit, "batch", recording)
    monkeypatch.setattr(training, "SHORT_EPOCH_STEPS", 0)
    run(*train, "--epochs=2", "--batch-size=9", "--no-fused")
    assert sorted(seen[:27]) == sorted(seen[27:]) == list(range(27))
    assert seen[:27] != seen[27:]


def test_two_ranks_train_one_model_and_count_each_image_once(tmp_path):
    for split, count in ("train", 8), ("val", 3), ("test", 5):
        write_pictures(tmp_path / "pictures" / split, count)
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    flags = ["--dataset=pictures", "--epochs=8", "--batch-size=12", "--pad=1", "--out=run"]
    output = subprocess.check_output(
        [*torchrun, *loopback, "-m", "sdc_models", "train", *TINY, *flags],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        text=True,
    )
    assert output.count("2 ranks") == 1
    result = json.loads(Path("run/result.json").read_text())
    assert result["loss"] < metrics(Path("run"))[0]["loss"] / 2
    for split, count in ("val", 9), ("test", 15):
        alone = run_json("eval", "run", "--split", split, "--device=cpu")
        assert result[f"{split}_count"] == alone["count"] == count
        assert result[f"{split}_loss"] == pytest.approx(alone["loss"], rel=1e-4)


def test_a_damaged_test_image_is_named_before_training(tmp_path):
    for split in "train", "test":
        write_pictures(tmp_path / "set" / split, 2)
    (tmp_path / "set/test/red/0.png").write_bytes(b"")
    assert "0.png" in refused("train", *TINY, "--data", tmp_path / "set", "--out", tmp_path / "run")
    assert not (tmp_path / "run/last.pt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = write_pictures(tmp_path / os.fsdecode(b"caf\xe9"), 2)
    assert "caf" in run("train", *TINY, "--data", folder, "--out", tmp_path / "run", "--epochs=1")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lr=1e39"], 2, "not a finite float32"),
        (["--val-fraction=nan"], 2, "not a finite float32"),
        (["--model=dpdnet", "--option=width=inf"], 1, "option width"),
        (["--option=input_size=1000000"], 1, "at most 4096"),
        (["--device=meta"], 1, "cannot use device meta"),
        (["--dataset="], 1, "must not be empty"),
    ],
)
def test_flags_beyond_their_limits(tmp_path, flags, status, message):
    assert message in invoke("train", "--out", tmp_path, *flags, status=status).stderr
