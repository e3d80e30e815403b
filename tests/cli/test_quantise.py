"""sdc export --int8."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
from commands import COLOURS, FORMAT_1, invoke, refused, run, write_pictures
from sdc_models.checkpoint import load_checkpoint
from sdc_models.cli import export, quantise


def test_int8_is_compared_on_validation_images_and_saved_if_it_holds(fine_tune, monkeypatch):
    run(*fine_tune, "--epochs=8", "--batch-size=9", "--lr=0.01", "--out=run")
    exported = export.checked_onnx(load_checkpoint("run"))
    monkeypatch.setattr(export, "checked_onnx", lambda _: exported)
    Path("pictures").rename("moved")
    assert "give --dataset" in refused("export", "run", "--int8")

    output = run("export", "run", "--int8", "--dataset=moved")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines()}
    assert "accuracy on 3 validation images" in output
    assert rows["float32"][0] == rows["int8"][0] == "100.00%"
    assert Path("run/model.int8.onnx").stat().st_size < len(exported[0]) * 0.6
    model = onnx.load("run/model.int8.onnx")
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in model.graph.initializer)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(notes["classes"]) == list(COLOURS)
    assert json.loads(notes["preprocessing"])["resize"] == 33

    def head_of_zeros(content, _):
        model = onnx.load_from_string(content)
        for tensor in model.graph.initializer:
            if tensor.name == "classifier.weight":
                tensor.raw_data = bytes(len(tensor.raw_data))
        return model.SerializeToString()

    monkeypatch.setattr(quantise, "quantised", head_of_zeros)
    result = invoke("export", "run", "--int8", "--dataset=moved", "--out=bad.onnx", status=1)
    assert "33.33%" in result.stdout and "loses 66.7 points" in result.stderr
    assert not Path("bad.onnx").exists()


def test_three_points_are_the_most_that_may_be_lost():
    before = quantise.Measured(1.0, 0, 0)
    quantise.refuse_loss(before, before._replace(accuracy=0.97))
    with pytest.raises(ValueError, match=r"3\.1 points"):
        quantise.refuse_loss(before, before._replace(accuracy=0.969))


def test_the_report_says_which_images_it_compares_on():
    def description(folder):
        splits = quantise.open_splits(load_checkpoint(FORMAT_1), folder, None)
        return len(splits.train), splits.description

    write_pictures(Path("set/train"), 10)
    assert description("set/train") == (27, "3 images that training may have seen")
    write_pictures(Path("set/test"), 2)
    assert description("set") == (30, "6 test images")
    write_pictures(Path("set/val"), 3)
    assert description("set") == (30, "9 validation images")
    shutil.rmtree("set/train")
    assert "has none" in refused("export", FORMAT_1, "--int8", "--dataset=set", "--out=x.onnx")


def test_mri_is_refused(tumour_run):
    assert "not for MRI" in refused("export", tumour_run, "--int8")
