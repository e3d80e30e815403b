"""sdc export."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from commands import COLOURS, FORMAT_1, refused, run
from sdc_models.checkpoint import load_checkpoint
from sdc_models.cli import export


def test_export_matches_and_carries_what_inference_needs(monkeypatch):
    shutil.copy(FORMAT_1, "colours.pt")
    run("export", "colours.pt")
    session = onnxruntime.InferenceSession("colours.onnx")
    x = torch.randn(5, 3, 8, 8)
    with torch.no_grad():
        expected = load_checkpoint("colours.pt").build()(x)
    found = session.run(["logits"], {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["classes"]) == list(COLOURS)
    assert json.loads(notes["preprocessing"])["size"] == 8
    assert json.loads(notes["preprocessing"])["deep_range"] == [0, 65535]

    assert "--force" in refused("export", "colours.pt")
    monkeypatch.setattr(export, "EXPORT_TOLERANCE", -1)
    assert "differs" in refused("export", "colours.pt", "--out=unchecked.onnx")
    assert not Path("unchecked.onnx").exists()


def test_the_tumour_network_exports_for_any_slice_size(tumour_run):
    run("export", tumour_run, "--out=tumours.onnx")
    session = onnxruntime.InferenceSession("tumours.onnx")
    assert session.run(None, {"input": np.ones((1, 4, 21, 30), "f")})[0].shape == (1, 4, 21, 30)


def test_weights_too_large_for_one_file_are_refused(monkeypatch):
    monkeypatch.setattr(export, "MAX_WEIGHT_BYTES", 100)
    assert "one ONNX file holds 100" in refused("export", FORMAT_1, "--out=large.onnx")
    assert not Path("large.onnx").exists()
