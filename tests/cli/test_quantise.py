"""sdc export --int8."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from commands import COLOURS, FORMAT_1, invoke, refused, run, write_pictures
from onnx.helper import make_graph, make_model, make_node
from onnx.numpy_helper import from_array
from sdc_models.checkpoint import load_checkpoint
from sdc_models.cli import export, quantise


def test_int8_is_compared_on_validation_images_and_saved_if_it_holds(fine_tune, monkeypatch):
    run(*fine_tune, "--epochs=8", "--batch-size=9", "--lr=0.01", "--out=run")
    exported = export.checked_onnx(load_checkpoint("run"))
    monkeypatch.setattr(export, "checked_onnx", lambda _: exported)
    Path("pictures").rename("moved")
    assert "give --dataset" in refused("export", "run", "--int8")

    output = run("export", "run", "--int8", "--dataset=moved")
    assert "accuracy on 3 validation images" in output and output.count("100.00%") == 2
    assert Path("run/model.int8.onnx").stat().st_size < len(exported[0]) * 0.6
    model = onnx.load("run/model.int8.onnx")
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in model.graph.initializer)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(notes["classes"]) == list(COLOURS)
    assert json.loads(notes["preprocessing"])["resize"] == 33

    def head_of_zeros(content, *_):
        model = onnx.load_from_string(content)
        for tensor in model.graph.initializer:
            if tensor.name == "classifier.weight":
                tensor.raw_data = bytes(len(tensor.raw_data))
        return model.SerializeToString()

    monkeypatch.setattr(quantise, "quantised", head_of_zeros)
    result = invoke("export", "run", "--int8", "--dataset=moved", "--out=bad.onnx", status=1)
    assert result.stdout.count("33.33%") == 2 and "loses 66.7 points" in result.stderr
    assert not Path("bad.onnx").exists()


def test_the_first_layers_stay_in_float_with_their_activations():
    """ONNX Runtime would round a conv between quantised activations with one scale."""
    kinds = "Conv", "Sigmoid", "Conv", "Sigmoid"
    nodes = [make_node(kind, ["x", f"w{i}"], ["x"], str(i)) for i, kind in enumerate(kinds)]
    weights = [from_array(np.ones(size), name) for name, size in (("w0", 2), ("w2", 98))]
    model = make_model(make_graph(nodes, "stack", [], [], weights))
    assert quantise._first_nodes(model, 0.03) == ["0", "1"]
    assert quantise._first_nodes(model, 0.003) == []


def test_three_points_are_the_most_that_may_be_lost():
    before = quantise.Measured(1.0, 0, 0)
    assert quantise.holds(before, before._replace(accuracy=0.97))
    assert not quantise.holds(before, before._replace(accuracy=0.969))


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
