"""Help, the listing commands, and what all commands refuse."""

import subprocess
import sys
from pathlib import Path

import pytest
import sdc_models
import torch
from commands import FORMAT_1, SDC, TINY, refused, run, saved, write_pictures
from sdc_models.__main__ import main

from sdc_kernels.cpu import isa


def test_help_needs_no_torch():
    script = "import sys, sdc_models.cli.commands; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "predict" in subprocess.check_output([*SDC, "--help"], text=True)


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("timm", ["eval", "run"]),
        ("torchvision", ["models", "torchvision:mobilenet_v2"]),
        ("safetensors.torch", ["train", "--init=weights.safetensors"]),
    ],
)
def test_a_missing_package_names_its_extra(fine_tune, monkeypatch, package, arguments):
    run(*fine_tune, "--out=run")
    Path("weights.safetensors").touch()
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(sys, "argv", ["sdc", *arguments])
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")
    with pytest.raises(SystemExit, match=rf"needs {package.split('.')[0]}: .*\[finetune\]"):
        main()


def test_models_lists_counts_beside_the_papers():
    rows = {line.split()[0]: line.split()[-4:] for line in run("models").splitlines()[2:]}
    assert list(rows) == sdc_models.list_models()
    assert rows["sdcnet_s"] == ["1.044", "1.04", "55.08", "55.12"]
    assert run("models", "sdcnet_s", "-osuccessive=false").split()[-4:] == [
        *("0.964", "-", "49.05", "-")
    ]
    assert run("models", "torchvision:mobilenet_v2").split()[-5:] == [
        *("3x224x224", "3.505", "-", "300.77", "-")
    ]
    assert "nearest are psdnet50" in refused("models", "psdnet")


def test_info_shows_versions_and_instruction_sets():
    output = run("info")
    assert torch.__version__ in output
    assert all(name in output for name in isa.supported())


def test_a_folder_with_no_trained_weights_is_refused():
    write_pictures(Path("pictures"))
    assert "pictures is not a run's folder" in refused("eval", "pictures")
    diverging = ["--dataset=pictures", "--batch-size=8", "--lr=1e30", "--out=run"]
    assert "in epoch 1" in refused("train", *TINY, *diverging)
    for command in ["eval", "run"], ["predict", "run", "pictures"], ["export", "run"]:
        assert "run is untrained" in refused(*command)


def allocate_too_much(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


def out_of_memory(*_, **__):
    raise MemoryError


@pytest.mark.parametrize(
    ("target", "failure", "cause"),
    [
        ("sdc_models.train.trainer.Trainer._step", allocate_too_much, "--batch-size"),
        ("sdc_models.data.decoding._shown", out_of_memory, ".png"),
        ("torch.load", allocate_too_much, "checkpoint_format_1.pt"),
    ],
)
def test_too_little_memory_is_named_as_the_cause(train, monkeypatch, target, failure, cause):
    monkeypatch.setattr(target, failure)
    message = refused(*train, "--init", FORMAT_1)
    assert "not enough memory" in message and cause in message and "damaged" not in message


def test_a_network_too_large_for_memory_is_named():
    assert "not enough memory" in refused("models", "resnet50_cifar", f"-owidth={10**15}")


def test_weights_that_overflow_give_no_score_or_probability():
    content = saved(FORMAT_1)
    for name, tensor in content["model"].items():
        if name.endswith("weight"):
            tensor.fill_(1e30)
    torch.save(content, "huge.pt")
    write_pictures(Path("pictures"), 1)
    for command in ["predict", "huge.pt", "pictures"], ["eval", "huge.pt", "--data=pictures"]:
        assert "output is NaN or infinite" in refused(*command, "--json")
