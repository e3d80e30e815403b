"""Makes the folders that the fine-tuning figures use, and times a command fused and plain."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_images

MODEL = ["--model=timm:mobilenetv2_100.ra_in1k", "--pretrained", "--device=cpu"]
PHOTO_SIZE = (1632, 1224)
TINTS = {"plain": (1, 1, 1), "red": (1, 0.7, 0.7), "green": (0.7, 1, 0.7), "blue": (0.7, 0.7, 1)}
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=Path)
def digits(folder: Path) -> None:
    """Saves the first 600 of scikit-learn's digits as pictures."""
    bundled = load_digits()
    for index, (values, label) in enumerate(
        zip(bundled.images[:600], bundled.target, strict=False)
    ):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = (values * 255 / 16).round().astype(np.uint8)
        Image.fromarray(pixels).save(folder / str(label) / f"{index}.png")


@main.command()
@click.argument("folder", type=Path)
@click.option("--count", default=2000)
def photos(folder: Path, count: int) -> None:
    """Saves JPEGs of 2 megapixels: tinted, grainy crops of scikit-learn's two photographs."""
    rng, sources = np.random.default_rng(0), load_sample_images().images
    grain = rng.integers(0, 24, (*PHOTO_SIZE[::-1], 3), np.uint8)
    for index in range(count):
        name = list(TINTS)[index % len(TINTS)]
        top, left = rng.integers(0, 150, 2)
        crop = (
            sources[rng.integers(2)][top : top + 270, left : left + 360]
            * np.array(TINTS[name])
            * 0.9
        )
        large = ImageOps.fit(
            Image.fromarray(crop.astype(np.uint8)), PHOTO_SIZE, Image.Resampling.BILINEAR
        )
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(large) + grain).save(folder / name / f"{index}.jpg", quality=90)


@main.command("time", context_settings={"ignore_unknown_options": True})
@click.argument("folder", type=Path)
@click.option("--keep-memory", is_flag=True, help="Use the allocator settings that PyTorch likes.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def time_command(folder: Path, keep_memory: bool, flags: tuple[str, ...]) -> None:
    """Times a whole `sdc train` on the folder. Other flags, such as --no-fused, are passed on."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "sdc_models", "train", *MODEL, f"--dataset={folder}"]
        environment = {**os.environ, **(KEEPING_MEMORY if keep_memory else {})}
        started = time.perf_counter()
        subprocess.run([*command, f"--out={out}", *flags], check=True, env=environment)
        seconds = time.perf_counter() - started
        last = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    click.echo(
        f"whole command {seconds:.1f} s; last epoch {last['seconds']:.1f} s, "
        f"{last['loading_seconds'] / last['seconds']:.1%} of it waiting for data"
    )


if __name__ == "__main__":
    main()
