"""``sdc export``: writes ONNX that has been checked against the network."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import onnxruntime
import torch

from ..checkpoint import Checkpoint
from ..data import brats
from ..data.split import Forward
from ..files import write_atomically
from .guards import refuse_overflow

EXPORT_TOLERANCE = 1e-4
MAX_WEIGHT_BYTES = 2 * 10**9
"""Protocol Buffers take 2 GiB, and the graph needs some of that."""


def onnx_forward(content: bytes) -> Forward:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def checked_onnx(checkpoint: Checkpoint) -> tuple[bytes, float]:
    """The model, if ONNX Runtime agrees with it, and their relative difference."""
    if (weight_bytes := sum(t.nbytes for t in checkpoint.model.values())) > MAX_WEIGHT_BYTES:
        raise ValueError(
            f"the weights take {weight_bytes:,} bytes, and one ONNX file holds {MAX_WEIGHT_BYTES:,}"
        )
    model, shape = checkpoint.build(fused=False), checkpoint.config.input_shape
    free = {0: "batch"}
    if isinstance(checkpoint.preprocessing, brats.MriPreprocessing):
        free |= {2: "height", 3: "width"}
    program = torch.onnx.export(
        model,
        (torch.zeros(2, *shape),),
        input_names=["input"],
        output_names=["logits"],
        dynamic_shapes=(free,),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(checkpoint.classes)
    preprocessing = dataclasses.asdict(checkpoint.preprocessing)
    program.model.metadata_props["preprocessing"] = json.dumps(preprocessing)
    content = program.model_proto.SerializeToString()

    # Every free axis gets another size than it was traced with.
    size = [extent + (axis in free) for axis, extent in enumerate((2, *shape))]
    x = torch.rand(size, generator=torch.Generator().manual_seed(0))
    found = onnx_forward(content)(x)
    with torch.no_grad():
        wanted = refuse_overflow(model(x))
    difference = float((found - wanted).norm() / wanted.norm())
    if not difference <= EXPORT_TOLERANCE:
        raise ValueError(f"the export differs from the model by {difference:.1e}, so was not saved")
    return content, difference


def save(content: bytes, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically({out: content})
