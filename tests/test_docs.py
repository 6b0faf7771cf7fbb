"""The manual's code runs, its links lead somewhere, and its reference names all that is public."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

import restride as rs
from tests.support.vision import import_torchvision

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if "from torchvision" in block:
            if not importlib.util.find_spec("torchvision"):
                pytest.skip("it needs torchvision")
            import_torchvision()
        exec(compile(block, page.name, "exec"), namespace)
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in rs.__all__ if not re.search(rf"`(rs\.)?{name}\b", reference)] == []


def test_the_photo_example(capsys):
    runpy.run_path(ROOT / "examples" / "photo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "bit-equal to NumPy" in printed
    assert "1 pass on llvm" in printed
