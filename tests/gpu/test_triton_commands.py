"""The two commands of docs/gpu.md, as far as they go with no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import sdc_models

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "gpu"


@pytest.mark.slow
def test_rehearsal_checks_and_times_every_kind_of_workload(tmp_path):
    out = tmp_path / "results.json"
    command = [sys.executable, BENCHMARKS / "run.py", "--rehearse", "--seconds", "7200"]
    done = subprocess.run([*command, "--out", out], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr + out.read_text()
    results = json.loads(out.read_text())["results"]
    assert {label.split()[0] for label in results} == {"train", "op", "freeze"}
    for sides in results.values():
        assert sides["ours"]["correct"]
        assert all("ms" in sides[side] for side in ("ours", "eager", "compiled")), sides
    assert "trial s" in next(iter(results.values()))["ours"]


def test_sdcnet_s_trains_in_under_two_fifths_of_eagers_memory(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.delenv("SDC_KERNELS_POISON")
    from counts import compare

    model = sdc_models.create_model("sdcnet_s", fused=False)
    eager, ours = compare(model, (128, 3, 32, 32), input_grad=False)
    assert eager.peak >= 2.5 * ours.peak
    assert eager.moved >= 3.2 * ours.moved
    assert ours.launches <= 250
