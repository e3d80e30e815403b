"""Help, the listing commands, and what all commands refuse."""

import subprocess
import sys
from pathlib import Path

import sdc_models
import torch
from commands import SDC, TINY, refused, run, write_pictures

from sdc_kernels.cpu import isa


def test_help_needs_no_torch():
    script = "import sys, sdc_models.cli.commands; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "predict" in subprocess.check_output([*SDC, "--help"], text=True)


def test_models_lists_counts_beside_the_papers():
    rows = {line.split()[0]: line.split()[-4:] for line in run("models").splitlines()[2:]}
    assert list(rows) == sdc_models.list_models()
    assert rows["sdcnet_s"] == ["1.044", "1.04", "55.08", "55.12"]
    assert run("models", "sdcnet_s", "-osuccessive=false").split()[-4:] == [
        *("0.964", "-", "49.05", "-")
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
