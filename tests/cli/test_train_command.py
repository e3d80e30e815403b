"""sdc train: its defaults, its flags and its messages."""

import os
import sys
from pathlib import Path

import pytest
from commands import (
    COLOURS,
    FORMAT_1,
    TINY,
    assert_same_bits,
    invoke,
    metrics,
    on_step,
    refused,
    run,
    saved,
    write_pictures,
)
from sdc_models.train import run_folder


def test_digits_are_the_default_and_are_learnt(in_scratch_folder, monkeypatch):
    monkeypatch.setattr(run_folder, "save_curves", in_scratch_folder)
    output = run("train", *TINY, "--epochs=5", "--pad=0")
    folder = Path("runs/sdcnet_s-digits-1")
    assert [m["epoch"] for m in metrics(folder)] == [1, 2, 3, 4, 5]
    assert 0.8 < metrics(folder)[-1]["accuracy"] <= 1
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "images/s" in output and "100%" in output and "fused on" in output
    assert saved(folder / "last.pt")["format"] == 2
    assert saved(folder / "best.pt")["classes"] == list("0123456789")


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
        (["--model=mobilenet_v2"], "torchvision:NAME"),
        (["--model=tim:resnet18"], "nearest are timm"),
        (["--model=timm:mobilenetv2_100.ra_1k"], "mobilenetv2_100.ra_in1k"),
        (["--model=timm:hf-hub:timm/resnet18.a1_in1k"], "no timm model"),
        (["--model=torchvision:ssd300_vgg16"], "no torchvision classifier"),
        (["--model=torchvision:squeezenet1_1", "-o", "input_size=8"], "its own is 224"),
        (["--model=timm:test_resnet", "-o", "name=resnet18"], "option 'name'"),
        (["--model=timm:test_resnet", "-o", "in_channels=1"], "in_channels 3"),
        (["--model=timm:test_resnet", "--pad=2"], "--pad is for the papers"),
        (["--model=timm:test_resnet", "--pretrained", f"--init={FORMAT_1}"], "choose one"),
        (["--model=timm:test_resnet", "--head-only"], "needs trained weights"),
        (["--pretrained"], "--pretrained is for timm:NAME"),
        (["--min-crop=0.5"], "--min-crop is for timm:NAME"),
    ],
)
def test_bad_flags_are_named(arguments, message):
    assert message in refused("train", *arguments)
    assert not Path("runs").exists()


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


def test_ctrl_c_leaves_a_run_that_resumes(train, monkeypatch):
    run(*train, "--out=whole")

    def interrupt(_):
        raise KeyboardInterrupt

    on_step(monkeypatch, 5, interrupt)
    assert "sdc train --resume --out runs/" in invoke(*train, status=130).stdout
    assert "after epoch 1" in run("train", "--resume")
    assert_same_bits(Path("runs/sdcnet_s-folder-1"), Path("whole"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = write_pictures(tmp_path / os.fsdecode(b"caf\xe9"), 2)
    assert "caf" in run("train", *TINY, "--data", folder, "--out", tmp_path / "run", "--epochs=1")


def test_a_folder_that_is_no_part_of_the_set_is_named(train):
    for folder in "train", "val", "spare":
        write_pictures(Path("set", folder), 2, {"new": (9, 9, 9)} if folder == "spare" else COLOURS)
    assert f"unused   {Path('set/spare').resolve()}\n" in run(*train, "--dataset=set", "--epochs=1")
