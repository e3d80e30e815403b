"""``sdc export``: writes ONNX that has been checked against the network."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import torch

from ..checkpoint import Checkpoint
from ..data import brats
from ..files import write_atomically
from .guards import refuse_existing, refuse_overflow

EXPORT_TOLERANCE = 1e-4


def export_onnx(checkpoint: Checkpoint, out: Path, force: bool) -> float:
    """Writes the model if ONNX Runtime agrees with it, and returns their relative difference."""
    import onnxruntime

    refuse_existing(out, force)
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
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
    with torch.no_grad():
        wanted = refuse_overflow(model(x))
    difference = float((found - wanted).norm() / wanted.norm())
    if not difference <= EXPORT_TOLERANCE:
        raise ValueError(f"the export differs from the model by {difference:.1e}, so was not saved")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically({out: content})
    return difference
