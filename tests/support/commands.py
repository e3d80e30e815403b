"""Runs the sdc command in this process, and makes small data for it."""

import itertools
import json
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from sdc_models.cli.commands import sdc
from sdc_models.data.catalogue import find_source, open_data
from sdc_models.data.images import ImagePreprocessing
from sdc_models.data.split import Augmentation
from sdc_models.train import run_folder
from sdc_models.train.trainer import Trainer

SDC = [sys.executable, "-m", "sdc_models"]
FORMAT_1 = Path(__file__).parents[1] / "cli/checkpoint_format_1.pt"
RUN_FORMAT_1 = Path(__file__).parents[1] / "models/run_format_1"
AS_IS = ImagePreprocessing(32, False, (0.0,) * 3, (1.0,) * 3)
TINY_OPTIONS = ["widths=6,12", "repeats=1,1", "strides=1,2", "stem_width=6", "input_size=8"]
TINY = [*(f"--option={option}" for option in TINY_OPTIONS), "--device=cpu"]
TINY_TIMM = ["--model=timm:test_efficientnet", "--option=input_size=32", "--device=cpu"]
COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 40, 30)}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Also leaves out a run's plot, which is slow. Returns the function that draws it."""
    monkeypatch.chdir(tmp_path)
    save_curves = run_folder.save_curves
    monkeypatch.setattr(run_folder, "save_curves", lambda *_: None)
    return save_curves


@pytest.fixture
def train(tmp_path):
    """The arguments of a short run."""
    pictures = write_pictures(tmp_path / "pictures")
    return ["train", *TINY, "--dataset", pictures, "--epochs=3", "--batch-size=8", "--pad=1"]


@pytest.fixture
def fine_tune(tmp_path):
    """The arguments of a short run of one of timm's networks, unfused to spare the captures."""
    pictures = write_pictures(tmp_path / "pictures")
    return ["train", *TINY_TIMM, "--dataset", pictures, "--epochs=1", "--no-fused"]


def invoke(*arguments, status=0):
    result = CliRunner().invoke(sdc, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run(*arguments):
    return invoke(*arguments).stdout


def run_json(*arguments):
    return json.loads(run(*arguments, "--json"))


def refused(*arguments):
    return invoke(*arguments, status=1).stderr


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved(path):
    return torch.load(path, weights_only=True)


def assert_same_bits(folder, other):
    for name in "last.pt", "best.pt":
        ours, theirs = saved(folder / name)["model"], saved(other / name)["model"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for key in "epoch", "loss", "val_loss", "accuracy":
        assert [m[key] for m in metrics(folder)] == [m[key] for m in metrics(other)]


def write_pictures(root, count=10, colours=COLOURS):
    """A folder for each class, of noisy pictures of its colour in mixed sizes."""
    rng = np.random.default_rng(count)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(colour, 25, (*rng.integers(6, 20, 2), 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def write_case(folder, shape=(13, 18, 5), enhancing=4, affine=None, modern=False, unit=0):
    """An MRI case whose FLAIR, divided by 100, is one more than its class. Returns its labels."""
    classes = np.zeros(shape, np.uint8)
    classes[2:9, 3:12, 1:4], classes[3:7, 4:9, 1:3], classes[4:6, 5:7, 2] = 2, 3, 1
    labels = np.where(classes == 3, enhancing, classes).astype(np.uint8)
    noise = np.random.default_rng(0).integers(1, 50, (3, *shape)).astype(np.int16)
    volumes = [100 * (classes.astype(np.int16) + 1), *noise, labels]
    parts = ["-t2f", "-t1n", "-t1c", "-t2w", "-seg"]
    if not modern:
        parts = ["_flair", "_t1", "_t1ce", "_t2", "_seg"]
    folder.mkdir(parents=True)
    for part, voxels in zip(parts, volumes, strict=True):
        image = nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine)
        image.header.set_xyzt_units(unit, "sec")
        nibabel.save(image, folder / f"{folder.name}{part}.nii.gz")
    return labels


def on_step(monkeypatch, number, action):
    """Calls `action(trainer)` after that step of the run."""
    step, steps = Trainer._step, itertools.count(1)

    def step_then_act(trainer, *arguments):
        loss = step(trainer, *arguments)
        if next(steps) == number:
            action(trainer)
        return loss

    monkeypatch.setattr(Trainer, "_step", step_then_act)


def load(name, folder):
    return open_data(find_source(name, str(folder)), AS_IS)


def unaugmented(split):
    count = split.load()
    return split.batch(torch.arange(count), Augmentation(0, False, torch.Generator()))


def sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


def write_deep_pictures(root, bits):
    """A dim and a bright class, as 16-bit PGM files, whose sizes no library can change."""
    for name, level in ("dim", 40), ("bright", 160):
        (root / name).mkdir(parents=True)
        for index in range(10):
            values = (level + (np.arange(64) * 37 + index * 11) % 80) << (bits - 8)
            content = b"P5 8 8 65535\n" + values.astype(">u2").tobytes()
            (root / name / f"{index}.pgm").write_bytes(content)
    return root
