"""Runs the docs' examples for other trainers. They are fenced as `py`, since they download."""

import re
from pathlib import Path

import pytest
from commands import write_pictures
from twins import chains_run_by

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.network
@pytest.mark.packages
def test_each_trainer_runs_fused():
    text = "".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
    examples = re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    examples = [example for example in examples if "ultralytics" not in example]
    assert len(examples) == 3
    write_pictures(Path("photos"), 11)
    namespace = {"__name__": "example"}
    for index, example in enumerate(examples):
        path = Path(f"example_{index}.py")
        path.write_text(example)
        exec(compile(example, path, "exec"), namespace)
        assert chains_run_by(namespace["model"])
