import runpy
from pathlib import Path

import pytest
from commands import fine_tune, in_scratch_folder, run, train

__all__ = ["fine_tune", "in_scratch_folder", "train"]
GENERATOR = Path(__file__).parents[2] / "benchmarks/synthetic_brats.py"


@pytest.fixture(scope="session")
def tumour_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("tumours")
    arguments = [str(root / "cases"), "--cases=5", "--shape", "44", "38", "8"]
    runpy.run_path(str(GENERATOR))["main"](arguments, standalone_mode=False)
    run("train", "--dataset", root / "cases", "--epochs=25", "--out", root / "run")
    return root / "run"
