"""Writes synthetic cases in BraTS's format, for trying ``sdcnet_btd`` without the real data.

A case is a noisy ellipsoid with one tumour of three nested, lumpy shells. It is far easier than
real MRI, and a score on it says only that the pipeline learns.
"""

from __future__ import annotations

from pathlib import Path

import click
import nibabel
import numpy as np

BRIGHTNESS = {
    # Healthy tissue, necrotic core, oedema, enhancing tumour.
    "flair": (400, 500, 750, 600),
    "t1": (500, 300, 420, 450),
    "t1ce": (500, 320, 450, 900),
    "t2": (400, 850, 700, 550),
}
NOISE = 160


def write_case(folder: Path, shape: tuple[int, ...], rng: np.random.Generator) -> None:
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), -1)

    def ripple() -> np.ndarray:
        return np.sin(grid @ rng.normal(0, 4, (3, 4)) + rng.uniform(0, 2 * np.pi, 4)).mean(-1)

    brain = np.linalg.norm(grid / (0.8, 0.9, 1.0), axis=-1) < 1
    centre, radii = rng.uniform(-0.25, 0.25, 3), rng.uniform(0.35, 0.55, 3)
    depth = np.linalg.norm((grid - centre) / radii, axis=-1) + 0.2 * ripple()
    tissue = np.select([depth < 0.4, depth < 0.7, depth < 1], [1, 3, 2]) * brain

    volumes = {"seg": np.where(tissue == 3, 4, tissue).astype(np.uint8)}
    for modality, levels in BRIGHTNESS.items():
        signal = np.take(levels, tissue) * (1 + 0.1 * ripple()) + rng.normal(0, NOISE, shape)
        volumes[modality] = (signal.clip(1) * rng.uniform(0.5, 2) * brain).astype(np.int16)
    folder.mkdir(parents=True)
    for part, voxels in volumes.items():
        image = nibabel.Nifti1Image(voxels, np.diag([-1.0, -1.0, 1.0, 1.0]))
        nibabel.save(image, folder / f"{folder.name}_{part}.nii.gz")


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--cases", default=10, show_default=True)
@click.option("--shape", nargs=3, type=int, default=(96, 96, 24), show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(out: Path, cases: int, shape: tuple[int, ...], seed: int) -> None:
    if out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty")
    rng = np.random.default_rng(seed)
    for index in range(cases):
        write_case(out / f"Synthetic_{index:03}", shape, rng)


if __name__ == "__main__":
    main()
