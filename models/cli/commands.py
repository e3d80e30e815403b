"""The ``sdc`` command. Each subcommand imports what it needs, so that help comes at once."""

from __future__ import annotations

import io
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from ..errors import is_out_of_memory

INTERRUPTED = 130
LARGEST_FLOAT32 = 3.4e38


def _memory_message(error: Exception, ctx: click.Context) -> str:
    # PyTorch's message starts with a place in its C++, and may go on with a stack.
    detail = str(error).partition("\n")[0].rpartition("DefaultCPUAllocator: ")[2]
    message = f"there is not enough memory ({detail or type(error).__name__})"
    if ctx.invoked_subcommand == "train":
        message += "; a smaller --batch-size, input_size or network needs less"
    return message


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # For names that it cannot encode.
        # Pillow warns of malformed tags, which do no harm, and of sizes within our own limit.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        warnings.filterwarnings("ignore", "nothing in this .* runs fused")  # The banner says so.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise click.ClickException(_memory_message(error, ctx)) from error
            if isinstance(error, ValueError | OSError | FloatingPointError):
                raise click.ClickException(str(error)) from error
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


class _Number(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number) or number > LARGEST_FLOAT32:
            self.fail(f"{value} is not a finite float32", param, ctx)
        return number


def _pairs(_ctx: object, _parameter: object, given: tuple[str, ...]) -> dict[str, str] | None:
    if any("=" not in pair for pair in given):
        raise click.BadParameter("write each as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given) or None


_existing = click.Path(exists=True, path_type=Path)
_positive = click.IntRange(min=1)
_fraction = _Number(0, 1, max_open=True)
_checkpoint = click.argument("path", metavar="CHECKPOINT", type=_existing)
_dataset = click.option(
    "--dataset",
    metavar="NAME|FOLDER",
    help="digits, fashion-mnist, cifar10, cifar100, cinic10, imagenet, brats, or your own folder.",
)
_data = click.option("--data", metavar="DIR", help="Where a named set's files are.")
_options = click.option(
    "-o",
    "--option",
    "options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="A field of the network's config, such as successive=false or multiplier=3.",
)
_device = click.option("--device", help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
_fused = click.option("--fused/--no-fused", default=None, help="Fused kernels, or plain PyTorch.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_force = click.option("--force", is_flag=True, help="Replace files that exist.")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sdc-kernels")
def sdc() -> None:
    """Train, evaluate and export SdcNet, DPDNet, PSDNet and pretrained networks, fused."""


@sdc.command()
@click.option("--model", metavar="NAME", help="From `sdc models`, timm:NAME or torchvision:NAME.")
@_options
@_dataset
@_data
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The run's folder.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the latest in runs/.")
@click.option(
    "--init", type=click.Path(exists=True), help="A checkpoint, state dict or safetensors."
)
@click.option("--pretrained", is_flag=True, default=None, help="Download the network's weights.")
@click.option("--head-only", is_flag=True, default=None, help="Train the last layer alone.")
@click.option("--epochs", type=_positive, help="Passes over the training data.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="For weights, splits and batches.")
@click.option("--val-fraction", type=_fraction, help="Held out where there is no validation set.")
@click.option("--batch-size", type=_positive, help="Over all processes together.")
@click.option("--lr", type=_Number(0, min_open=True), help="The highest learning rate.")
@click.option("--schedule", type=click.Choice(["cosine", "step"]), help="How that rate falls.")
@click.option("--warmup", type=_fraction, help="The share of the run in which that rate rises.")
@click.option("--momentum", type=_fraction, help="Of SGD, or AdamW's first beta.")
@click.option("--nesterov/--no-nesterov", default=None, help="Nesterov's form of momentum.")
@click.option("--weight-decay", type=_Number(0), help="On all weights.")
@click.option("--pad", type=click.IntRange(0, 256), help="Pixels added before each random crop.")
@click.option("--min-crop", type=_Number(0, 1, min_open=True), help="A resized crop's least area.")
@click.option("--flip/--no-flip", default=None, help="Mirror half of the training images.")
@click.option("--normalise/--no-normalise", default=None, help="Standardise each channel.")
@_device
@click.option("--amp", type=click.Choice(["off", "bf16", "fp16"]), help="Mixed precision.")
@_fused
def train(out: Path | None, resume: bool, **flags: Any) -> None:
    """Train a network, by its paper's recipe, or fine-tune a pretrained one.

    With no options, this trains sdcnet_s on scikit-learn's digits, into a new folder in runs/.
    """
    from .train import run

    run({name: value for name, value in flags.items() if value is not None}, out, resume)


@sdc.command("eval")
@_checkpoint
@_dataset
@_data
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), help="Part to score.")
@_device
@_fused
@_json
def evaluate(
    path: Path,
    dataset: str | None,
    data: str | None,
    split: str | None,
    device: str | None,
    fused: bool | None,
    as_json: bool,
) -> None:
    """Score a checkpoint on its own held-out data, or on other data."""
    from ..train.placement import launch
    from . import display
    from .evaluate import choose_split, score
    from .guards import load_trained

    checkpoint, fused = load_trained(path), fused is not False
    name, items = choose_split(checkpoint, dataset, data, split)
    with launch(device or "auto") as placement:
        scores = score(checkpoint, items, placement, fused)
    if placement.rank > 0:
        return
    if as_json:
        click.echo(json.dumps({"split": name, **scores}))
    else:
        line = f"{name}: {scores['count']} {items.item_name}  loss {scores['loss']:.4f}"
        click.echo(f"{line}  {display.scores(scores)}")
        display.print_classes(scores.get("classes", []), scores.get("confusions", []))


@sdc.command()
@_checkpoint
@click.argument("inputs", nargs=-1, required=True, type=_existing)
@click.option("--top", type=_positive, default=1, help="How many classes to list for an image.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default=".",
    help="For MRI: a folder for the masks, or one case's .nii.gz file.",
)
@_force
@_device
@_fused
@_json
def predict(
    path: Path,
    inputs: tuple[Path, ...],
    top: int,
    out: Path,
    force: bool,
    device: str | None,
    fused: bool | None,
    as_json: bool,
) -> None:
    """Classify image files, or write a tumour mask for MRI cases."""
    from ..data.brats import REGIONS, MriPreprocessing
    from ..train.placement import Placement, choose_device
    from . import display
    from .guards import load_trained
    from .predict import classify, load_forward, segment

    checkpoint, shown = load_trained(path), click.format_filename
    placement = Placement(choose_device(device or "auto"))
    forward = load_forward(checkpoint, placement, fused is not False)
    if isinstance(checkpoint.preprocessing, MriPreprocessing):
        results = segment(checkpoint, forward, inputs, out, force)
        headings = ["case", "mask", *(f"{region.upper()}, ml" for region in REGIONS)]
        rows = [
            [shown(r["case"]), shown(r["mask"]), *(f"{r[f'{name}_ml']:.4g}" for name in REGIONS)]
            for r in results
        ]
    else:
        if out != Path():
            raise click.UsageError("--out is for masks; to keep classes, redirect --json to a file")
        results = classify(checkpoint, forward, inputs, top)
        headings = ["file", "class", "probability"]
        rows = [
            [shown(r["file"]), shown(guess["class"]), f"{guess['probability']:.1%}"]
            for r in results
            for guess in r["top"]
        ]
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        display.print_table(headings, rows, text_columns=2)


@sdc.command()
@_checkpoint
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The ONNX file. By default it goes beside the checkpoint.",
)
@click.option("--int8", is_flag=True, help="Quantise it, unless it loses over 3 points by that.")
@_dataset
@_data
@_force
def export(
    path: Path, out: Path | None, int8: bool, dataset: str | None, data: str | None, force: bool
) -> None:
    """Write a checkpoint as ONNX, checked against the model."""
    from . import display, quantise
    from .export import checked_onnx, save
    from .guards import load_trained, refuse_existing

    if not int8 and (dataset, data) != (None, None):
        raise click.UsageError("--dataset and --data are for --int8")
    beside = path / "model.pt" if path.is_dir() else path
    checkpoint, out = load_trained(path), out or beside.with_suffix(".int8" * int8 + ".onnx")
    refuse_existing(out, force)
    splits = quantise.open_splits(checkpoint, dataset, data) if int8 else None
    content, difference = checked_onnx(checkpoint)
    remark = f"; ONNX Runtime differs from the model by {difference:.1e}"
    if splits:
        content = quantise.checked_int8(content, splits, display.print_precisions)
        remark = ", in int8"
    save(content, out)
    click.echo(f"wrote {out}{remark}")


@sdc.command()
@click.argument("names", nargs=-1)
@_options
def models(names: tuple[str, ...], options: dict[str, str] | None) -> None:
    """List the networks, with their weights and MACs beside the papers'."""
    from ..counting import count_macs, count_weights
    from ..registry import NETWORKS, Entry, create_model
    from ..settings import configure
    from . import display

    rows = []
    for name in names or NETWORKS:
        config = configure(name, options or {})
        model, entry = create_model(config, fused=False), NETWORKS.get(name, Entry(config))
        macs = count_macs(model, config.input_shape) * entry.images_counted
        paper_weights, paper_macs = (
            f"{count:g}" if count and config == entry.config else "-"
            for count in (entry.paper_weights, entry.paper_macs)
        )
        images = f"{entry.images_counted} of " if entry.images_counted > 1 else ""
        size = images + "x".join(map(str, config.input_shape))
        weights = f"{count_weights(model) / 1e6:.3f}"
        rows.append([name, size, weights, paper_weights, f"{macs / 1e6:.2f}", paper_macs])
    headings = ["name", "input", "weights, M", "paper", "MACs, M", "paper"]
    display.print_table(headings, rows, text_columns=2)


@sdc.command()
def info() -> None:
    """Show versions, back ends and instruction sets."""
    import importlib.metadata
    import platform

    import torch

    import sdc_kernels
    from sdc_kernels.cpu import isa
    from sdc_kernels.runtime import backends

    cpu = backends.load("cpu")
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    lines = {
        "sdc-kernels": sdc_kernels.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": torch.__version__,
        "CPU back end": cpu and cpu.describe(),
        "instruction sets": ", ".join(isa.supported()),
        "threads": torch.get_num_threads(),
        "Triton back end": f"Triton {triton.version}" if triton else "Triton is not installed",
        "GPUs": ", ".join(gpus) or "none",
    }
    for name, value in lines.items():
        click.echo(f"{name:18}{value}")
