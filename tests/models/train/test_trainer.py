"""The training loop."""

import math
from pathlib import Path

import pytest
import torch
from commands import metrics, on_step, refused, run, saved
from sdc_models.data.images import ImageSplit
from sdc_models.train import trainer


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


@pytest.mark.parametrize("step", [4, 6], ids=["within an epoch", "on its last step"])
def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(train, monkeypatch, step):
    on_step(monkeypatch, step, lambda trainer: trainer.model.classifier.bias.data.fill_(math.nan))
    assert "NaN or infinite in epoch 2" in refused(*train, "--out=run")
    last = saved("run/last.pt")
    assert len(last["history"]) == 1
    assert all(tensor.isfinite().all() for tensor in last["model"].values())


def test_an_epoch_shares_out_each_sample_once(train, monkeypatch):
    seen, batch = [], ImageSplit.batch

    def recording(split, samples, augmentation):
        seen.extend(samples.tolist())
        return batch(split, samples, augmentation)

    monkeypatch.setattr(ImageSplit, "batch", recording)
    monkeypatch.setattr(trainer, "SHORT_EPOCH_STEPS", 0)
    run(*train, "--epochs=2", "--batch-size=9", "--no-fused")
    assert sorted(seen[:27]) == sorted(seen[27:]) == list(range(27))
    assert seen[:27] != seen[27:]
