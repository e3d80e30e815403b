"""Runs of timm's and torchvision's networks."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from commands import (
    COLOURS,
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
from sdc_models import get_config
from sdc_models.libraries import TimmConfig
from sdc_models.train import trainer

MAKER = Path(__file__).parents[2] / "benchmarks/fine_tuning.py"


def interrupt(_):
    raise KeyboardInterrupt


def test_a_fused_run_learns_and_its_checkpoint_is_enough(fine_tune):
    output = run(*fine_tune, "--fused", "--epochs=8", "--batch-size=9", "--lr=0.01")
    assert "convs fused on" in output and "AdamW" in output
    Path("runs/timm-test_efficientnet-folder-1/best.pt").rename("alone.pt")
    shutil.rmtree("runs")
    shutil.rmtree("pictures")
    results = run_json("predict", "alone.pt", write_pictures(Path("new"), 1), "--no-fused")
    assert [result["class"] for result in results] == list(COLOURS)


def test_resuming_is_exact_with_dropout_crops_and_adamw(fine_tune, monkeypatch):
    arguments = [*fine_tune, "--model=torchvision:squeezenet1_1", "--epochs=2", "--batch-size=9"]
    run(*arguments, "--out=whole")
    on_step(monkeypatch, 5, interrupt)
    invoke(*arguments, "--out=parts", status=130)
    torch.manual_seed(99)
    assert "after epoch 1" in run("train", "--resume", "--out=parts")
    assert_same_bits(Path("parts"), Path("whole"))


def test_head_only_leaves_all_else_as_it_was(fine_tune):
    run(*fine_tune, "--out=first")
    run(*fine_tune, "--init=first", "--head-only", "--out=head")
    run("train", "--resume", "--out=head", "--epochs=2")
    before, after = saved("first/best.pt")["model"], saved("head/last.pt")["model"]
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"classifier.weight", "classifier.bias"}


def test_slow_running_statistics_are_measured_afresh(fine_tune, monkeypatch):
    """MNASNet's would still be the initial ones after thousands of steps."""
    monkeypatch.setattr(trainer, "SHORT_EPOCH_STEPS", 1)
    run(*fine_tune, "--model=torchvision:mnasnet0_5", "--out=run")
    assert saved("run/last.pt")["model"]["layers.1.running_var"].min() < 0.5


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda c: c["config"].update(name="hf-hub:timm/resnet18.a1_in1k"), "no timm model"),
        (lambda c: c["preprocessing"].update(resize=0), "cannot take images"),
        (lambda c: c["optimizer"]["state"][0]["exp_avg_sq"].fill_(torch.nan), "momenta hold NaN"),
    ],
)
def test_an_edited_checkpoint_is_refused(fine_tune, edit, cause):
    run(*fine_tune, "--out=run")
    edit(content := saved("run/last.pt"))
    torch.save(content, "edited.pt")
    assert cause in refused("eval", "edited.pt")


def test_an_encoder_with_no_head_is_refused(fine_tune, monkeypatch):
    """As mobilenetv5_300m_enc is, which takes a class count and ignores it."""
    monkeypatch.setattr(TimmConfig, "build", lambda _: torch.nn.Conv2d(3, 8, 16, 16))
    assert "is no classifier" in refused(*fine_tune)


def test_maxvit_takes_another_size():
    with torch.device("meta"):
        network = get_config("torchvision:maxvit_t", input_size=448).build()
    assert network.blocks[-1].grid_size == (14, 14)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("timm:mobileone_s0", "timm:fastvit_t8", "timm:test_vit", "timm:test_convnext"),
        *("timm:levit_128s", "timm:resnet18", "timm:mobilenetv3_small_050"),
        *("torchvision:googlenet", "torchvision:shufflenet_v2_x0_5", "torchvision:efficientnet_b0"),
    ],
)
@pytest.mark.parametrize("fused", ["--fused", "--no-fused"])
def test_other_families_train(fine_tune, model, fused):
    run(*fine_tune, "--model", model, "--option=input_size=64", fused, "--out=run")
    (epoch,) = metrics(Path("run"))
    assert run_json("eval", "run", "--no-fused")["loss"] == pytest.approx(epoch["val_loss"], 1e-2)


@pytest.mark.network
def test_pretrained_mobilenet_learns_digits_and_exports_in_int8():
    runpy.run_path(str(MAKER))["main"](["digits", "pictures"], standalone_mode=False)
    model = ["--model=timm:mobilenetv2_100.ra_in1k", "--pretrained", "--option=input_size=96"]
    run("train", *model, "--dataset=pictures", "--epochs=6", "--out=run")
    assert run_json("eval", "run")["accuracy"] >= 0.95
    run("export", "run", "--int8", "--out=small.onnx")
    assert Path("small.onnx").stat().st_size < 3e6
