"""What a checkpoint holds, and which files are refused."""

import io
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import (
    COLOURS,
    FORMAT_1,
    RUN_FORMAT_1,
    metrics,
    refused,
    run,
    run_json,
    saved,
    write_deep_pictures,
    write_pictures,
)
from PIL import Image
from sdc_models.checkpoint import load_checkpoint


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
    torch.save({**saved(FORMAT_1), "format": 3}, "newer.pt")
    assert "cut.pt is damaged" in refused("eval", "cut.pt")
    assert "weights.pt is damaged, or is not a checkpoint" in refused("export", "weights.pt")
    assert "newer.pt: it has format 3" in refused("predict", "newer.pt", "cut.pt")


def test_loading_a_checkpoint_leaves_pillows_size_limit_on():
    script = (
        "import sys, PIL.Image, sdc_models.checkpoint\n"
        "sdc_models.checkpoint.load_checkpoint(sys.argv[1])\n"
        "assert PIL.Image.MAX_IMAGE_PIXELS"
    )
    subprocess.run([sys.executable, "-c", script, FORMAT_1], check=True)


def test_a_format_1_run_resumes_as_it_did_when_it_was_written():
    """Release 0.1.1 wrote the folder and gave the figures. It read 14 bits as dark 16."""
    shutil.copytree(RUN_FORMAT_1, "run")
    write_deep_pictures(Path("deep"), 14)
    (result,) = run_json("predict", "run", "deep/dim/0.pgm")
    assert (result["class"], result["probability"]) == ("dim", pytest.approx(0.82138, abs=1e-4))
    run("train", "--resume", "--out=run", "--data=deep", "--epochs=3")
    history, last = metrics(Path("run")), saved("run/last.pt")
    assert history[:2] == saved(RUN_FORMAT_1 / "last.pt")["history"]
    assert (history[2]["loss"], history[2]["val_loss"]) == pytest.approx((0.24373, 0.16482), 1e-3)
    assert (last["format"], last["preprocessing"]["deep_range"]) == (2, (0, 65535))


@pytest.mark.parametrize("path", [FORMAT_1, RUN_FORMAT_1 / "last.pt"], ids=["best", "last"])
def test_migration_keeps_every_field(path):
    old, new = saved(path), saved(io.BytesIO(load_checkpoint(path).to_bytes()))
    assert (old.pop("format"), new.pop("format")) == (1, 2)
    assert new["preprocessing"].pop("deep_range") == (0, 65535)
    added = {
        "pretrained": False,
        "head_only": False,
        "optimizer": "sgd",
        "warmup": 0,
        "min_crop": 1,
    }
    assert {name: new["settings"].pop(name) for name in added} == added
    for tensors in "model", "optimizer":
        torch.testing.assert_close(new.pop(tensors), old.pop(tensors), rtol=0, atol=0)
    assert new == old


def test_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    load_checkpoint(FORMAT_1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
def test_every_command_refuses_a_flipped_bit_and_leaves_the_file(name):
    shutil.copytree(RUN_FORMAT_1, "run")
    write_deep_pictures(Path("deep"), 14)
    path = Path("run", name)
    content = bytearray(path.read_bytes())
    content[content.index(saved(path)["model"]["classifier.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    before = {file: file.read_bytes() for file in Path("run").glob("*.pt")}
    for command in (
        ["eval", path, "--data=deep"],
        ["predict", path, "deep"],
        ["export", path],
        ["train", "--init", path, "--data=deep"],
        ["train", "--resume", "--out=run", "--data=deep", "--epochs=3"],
    ):
        assert f"{path} is damaged" in refused(*command)
    assert {file: file.read_bytes() for file in Path("run").glob("[!.]*")} == before


def test_an_entry_that_turned_into_a_folder_is_damage():
    """No checksum covers an entry's attributes, which come 8 bytes before its last name."""
    content = bytearray(FORMAT_1.read_bytes())
    content[content.rindex(b"archive/data/0") - 8] |= 0x10
    Path("marked.pt").write_bytes(content)
    with pytest.raises(ValueError, match=r"marked\.pt is damaged"):
        load_checkpoint("marked.pt")


def put(part, name, value):
    return lambda content: content[part].update({name: value})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: content["model"].pop("classifier.bias"), "lack classifier.bias"),
        (put("model", "other.bias", torch.ones(2)), "has no other.bias"),
        (
            put("model", "classifier.bias", torch.ones(5)),
            "classifier.bias has shape (5,), not (2,)",
        ),
        (put("model", "classifier.bias", torch.ones(2).long()), "as torch.int64"),
        (put("model", "classifier.bias", torch.full([2], math.nan)), "NaN or infinity"),
        (put("model", "features.0.norm.running_var", -torch.ones(6)), "negative variance"),
        (put("preprocessing", "std", (0.0,) * 3), "cannot take images"),
        (put("optimizer", "state", {0: {"momentum_buffer": torch.ones(1)}}), "momenta do not fit"),
        (lambda content: content["classes"].pop(), "names 1 classes, but scores 2"),
    ],
)
def test_parts_that_do_not_fit_together_are_named(edit, cause):
    edit(content := saved(RUN_FORMAT_1 / "last.pt"))
    torch.save(content, "edited.pt")
    message = refused("eval", "edited.pt")
    assert "edited.pt" in message and cause in message
