"""Training in several processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import TINY, metrics, run_json, write_pictures
from sdc_models.train.placement import Placement


def test_two_ranks_train_one_model_and_count_each_image_once(tmp_path):
    for split, count in ("train", 8), ("val", 3), ("test", 5):
        write_pictures(tmp_path / "pictures" / split, count)
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    flags = ["--dataset=pictures", "--epochs=8", "--batch-size=12", "--pad=1", "--out=run"]
    output = subprocess.check_output(
        [*torchrun, *loopback, "-m", "sdc_models", "train", *TINY, *flags],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        text=True,
    )
    assert output.count("2 ranks") == 1
    result = json.loads(Path("run/result.json").read_text())
    assert result["loss"] < metrics(Path("run"))[0]["loss"] / 2
    for split, count in ("val", 9), ("test", 15):
        alone = run_json("eval", "run", "--split", split, "--device=cpu")
        assert result[f"{split}_count"] == alone["count"] == count
        assert result[f"{split}_loss"] == pytest.approx(alone["loss"], rel=1e-4)


@pytest.mark.parametrize(("channels", "last"), [(3, False), (15, False), (16, True)])
def test_a_narrow_strided_1x1_conv_is_kept_from_the_layout_that_crashes_pytorch(channels, last):
    placement = Placement(torch.device("cpu"))
    layers = torch.nn.Conv2d(3, channels, 3), torch.nn.Conv2d(channels, 8, 1, stride=2)
    model = placement.place_model(torch.nn.Sequential(*layers), fused=False)
    images = placement.place(torch.ones(2, 3, 8, 8).to(memory_format=torch.channels_last), model)
    assert model[0](images).is_contiguous(memory_format=torch.channels_last) == last
