"""A run's first weights: from files of tensors, and from the hubs."""

import math
import urllib.error
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from commands import TINY, refused, run, saved
from safetensors.torch import save_file

STILL = ["--lr=1e-12", "--out=run"]
SQUEEZENET = ["--model=torchvision:squeezenet1_1", "--pretrained"]


@pytest.fixture
def weights():
    return timm.create_model("test_efficientnet").state_dict()


def save_as_before_zip(weights, path):
    old = {name: tensor for name, tensor in weights.items() if "num_batches" not in name}
    torch.save(old, path, _use_new_zipfile_serialization=False)


def save_wrapped(weights, path):
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, path)


def save_compiled(weights, path):
    torch.save({f"_orig_mod.module.{k}": v for k, v in weights.items()}, path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.safetensors", save_file),
        ("w.pth", save_as_before_zip),
        ("w.ckpt", save_wrapped),
        ("w.pt", save_compiled),
    ],
)
def test_init_takes_a_file_of_tensors_and_replaces_the_head(fine_tune, weights, name, save):
    save(weights, name)
    run(*fine_tune, "--init", name, *STILL)
    found = saved("run/last.pt")["model"]
    assert found["classifier.weight"].shape[0] == 3 and found["classifier.weight"].std() < 0.02
    for key in weights:
        if key.endswith("weight") and key != "classifier.weight":
            torch.testing.assert_close(found[key], weights[key])


def test_our_networks_take_a_state_dict_too(train):
    run(*train, "--epochs=1", "--out=first")
    weights = saved("first/last.pt")["model"]
    torch.save({name: tensor.half() for name, tensor in weights.items()}, "half.pt")
    run(*train, "--init=half.pt", "--epochs=1", *STILL)
    name = "features.0.conv.weight"
    torch.testing.assert_close(saved("run/last.pt")["model"][name], weights[name].half().float())


def test_files_that_do_not_fit_are_named(fine_tune, weights):
    torch.save(weights, "sound.pt")
    assert "another network" in refused("train", *TINY, "--dataset=pictures", "--init=sound.pt")
    torch.save(weights | {"bn1.bias": weights["bn1.bias"] + math.nan}, "nan.pt")
    torch.save(weights | {"bn1.bias": weights["bn1.bias"].to("meta")}, "meta.pt")
    torch.save([weights], "list.pt")
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    Path("cut.safetensors").write_bytes(b"\x10" * 9)
    for name, cause in [
        ("nan.pt", "NaN or infinity in bn1.bias"),
        ("meta.pt", "bn1.bias as a sparse or meta tensor"),
        ("list.pt", "nor a state dict"),
        ("module.pt", "more than tensors"),
        ("cut.safetensors", "damaged"),
    ]:
        message = refused(*fine_tune, "--init", name)
        assert name in message and cause in message
    assert not Path("runs").exists()


def test_only_a_new_run_with_pretrained_downloads(fine_tune, tmp_path, monkeypatch):
    published, downloads = torchvision.models.squeezenet1_1().state_dict(), []

    def download(url, destination, *_, **__):
        downloads.append(url)
        torch.save(published, destination)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    run(*fine_tune, SQUEEZENET[0], "--out=scratch")
    assert not downloads
    assert "pretrained weights" in run(*fine_tune, *SQUEEZENET, *STILL)
    found = saved("run/last.pt")["model"]
    torch.testing.assert_close(found["features.0.weight"], published["features.0.weight"])
    assert found["classifier.1.weight"].shape == (3, 512, 1, 1)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    run(*fine_tune, *SQUEEZENET, *STILL, "--resume", "--epochs=2")
    run("eval", "run", "--no-fused")
    assert len(downloads) == 1


def test_torchvisions_pretrained_vit_takes_another_size(fine_tune, monkeypatch):
    def small_vit(_name, weights=None, image_size=224, num_classes=1000):
        network = torchvision.models.VisionTransformer(
            image_size, 16, 1, 1, 8, 8, num_classes=num_classes
        )
        torch.nn.init.constant_(network.encoder.pos_embedding, 7 if weights else 0)
        return network

    monkeypatch.setattr(torchvision.models, "get_model", small_vit)
    run(*fine_tune, "--model=torchvision:vit_b_16", "--pretrained", *STILL)
    found = saved("run/last.pt")["model"]["encoder.pos_embedding"]
    torch.testing.assert_close(found, torch.full((1, 5, 8), 7.0))


def test_a_failed_download_is_named(fine_tune, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)
    message = refused(*fine_tune, *SQUEEZENET)
    assert "pretrained weights of squeezenet1_1" in message
    assert "no route" in message and "--init" in message
    assert not Path("runs").exists()
