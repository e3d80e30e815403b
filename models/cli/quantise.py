"""``sdc export --int8``: ONNX Runtime's quantiser, and a comparison on held-out images."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from ..checkpoint import Checkpoint
from ..data import catalogue
from ..data.images import ImagePreprocessing, ImageSplit
from ..data.split import Split
from ..settings import relocated
from .export import onnx_forward

CALIBRATION_IMAGES = 256
MAX_ACCURACY_LOST = 0.03
FLOAT_SHARES = (0.003, 0.03)
"""Of the weights, in the first layers, that stay in float32. Each is tried until one will do."""
IMAGES_PER_BATCH = 8
TIMED_CALLS = 20
WEIGHTED = ("Conv", "Gemm", "MatMul")


class Measured(NamedTuple):
    accuracy: float
    size: int
    seconds: float
    """For one image."""


Report = Callable[[dict[str, Measured], str], None]


class Splits(NamedTuple):
    train: ImageSplit
    held_out: Split
    description: str


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, train: ImageSplit) -> None:
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
        batches = order[:CALIBRATION_IMAGES].split(IMAGES_PER_BATCH)
        self._inputs = ({"input": train.inputs(batch.tolist()).numpy()} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def open_splits(checkpoint: Checkpoint, dataset: str | None, folder: str | None) -> Splits:
    if not isinstance(checkpoint.preprocessing, ImagePreprocessing):
        raise ValueError("--int8 is for image classifiers, not for MRI")
    settings = checkpoint.settings
    source = relocated(settings.source, dataset, folder)
    if source.data and not Path(source.data).is_dir():
        raise ValueError(f"--int8 needs the images, and {source.data} is gone: give --dataset")
    data = catalogue.open_data(source, checkpoint.preprocessing, checkpoint.classes)
    if not isinstance(data.splits.get("train"), ImageSplit):
        raise ValueError(f"--int8 calibrates on training images, and {source.data} has none")
    as_trained = catalogue.fingerprint(data) == checkpoint.fingerprint
    if "val" in data.splits or (as_trained and settings.val_fraction):
        name, description = "val", "validation images"
    elif "test" in data.splits:
        name, description = "test", "test images"
    else:
        name, description = "val", "images that training may have seen"
    if name == "val":
        catalogue.hold_out(data, settings.val_fraction or 0.1, settings.seed)
    train, held_out = data.splits["train"], data.splits[name]
    assert isinstance(train, ImageSplit)
    held_out.load()
    return Splits(train, held_out, f"{len(held_out)} {description}")


def _first_nodes(model: onnx.ModelProto, share: float) -> list[str]:
    """These have few weights, and rounding there causes most of the error.

    Their activations count too: ONNX Runtime coarsely quantises a conv between quantised ones.
    """
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    nodes, most = model.graph.node, share * sum(sizes.values())
    weights = (sizes.get(n.input[1], 0) if n.op_type in WEIGHTED else 0 for n in nodes)
    totals = itertools.accumulate(weights)
    return [node.name for node, total in zip(nodes, totals, strict=True) if total <= most]


def quantised(content: bytes, train: ImageSplit, float_share: float) -> bytes:
    model = onnx.load_from_string(content)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        logging.disable(logging.WARNING)  # Its advice to optimise first, which the exporter did.
        try:
            quantization.quantize_static(
                model,
                path,
                _Calibration(train),
                nodes_to_exclude=_first_nodes(model, float_share),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                # Products of full 8-bit weights saturate on x86 processors without VNNI.
                reduce_range=True,
                # The mean of the batches' ranges, so that one outlier does not set the scale.
                extra_options={"CalibMovingAverage": True},
            )
        finally:
            logging.disable(logging.NOTSET)
        return path.read_bytes()


def measure(content: bytes, splits: Splits) -> Measured:
    forward, split = onnx_forward(content), splits.held_out
    scores = split.score(forward, range(len(split)), IMAGES_PER_BATCH)
    accuracy = statistics.fmean(score["accuracy"] for score in scores)
    image, times = splits.train.inputs([0]), []
    for _ in range(TIMED_CALLS):
        started = time.perf_counter()
        forward(image)
        times.append(time.perf_counter() - started)
    return Measured(accuracy, len(content), statistics.median(times))


def holds(before: Measured, after: Measured) -> bool:
    return round(before.accuracy - after.accuracy, 9) <= MAX_ACCURACY_LOST


def checked_int8(content: bytes, splits: Splits, report: Report) -> bytes:
    """The quantised model, if it is nearly as accurate. Either way, ``report`` gets the figures."""
    before = measure(content, splits)
    rows = {"float32": before}
    for share in FLOAT_SHARES:
        small = quantised(content, splits.train, share)
        rows[f"int8, but for the first {100 * share:g}%"] = after = measure(small, splits)
        if holds(before, after):
            break
    report(rows, splits.description)
    if not holds(before, after):
        raise ValueError(
            f"the int8 model loses {100 * (before.accuracy - after.accuracy):.1f} points of "
            f"accuracy, over the limit of {100 * MAX_ACCURACY_LOST:g}, so was not saved; "
            "export it without --int8"
        )
    return small
