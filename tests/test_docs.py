"""Runs the Python examples of each page, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for index, example in enumerate(examples(page)):
        # From a file, since `fuse` and `torch.compile` may look for an example's source.
        path = tmp_path / f"example_{index}.py"
        path.write_text(example)
        exec(compile(example, path, "exec"), namespace)
    assert {"sk", "sdc_models"} & set(namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)\n]*\)",
        re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL),
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
