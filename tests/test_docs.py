"""The manual's code runs, its links lead somewhere, and its reference names all that is public."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest

import restride as rs
from tests.support.vision import import_torchvision

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if "from torchvision" in block:
            if not importlib.util.find_spec("torchvision"):
                pytest.skip("it needs torchvision")
            import_torchvision()
        exec(compile(block, page.name, "exec"), namespace)


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose, broken = re.sub(r"`.*?`", "", without_code_blocks(page), flags=re.DOTALL), []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in rs.__all__ if not re.search(rf"`(rs\.)?{name}\b", reference)] == []


@pytest.mark.parametrize("library", ["torchvision", "NumPy"])
def test_the_demos_jobs(library, capsys, monkeypatch):
    pytest.importorskip("xarray")
    if library == "NumPy":
        monkeypatch.setitem(sys.modules, "torchvision", None)
    elif importlib.util.find_spec("torchvision"):
        import_torchvision()
    else:
        pytest.skip("it needs torchvision")
    main = runpy.run_path(ROOT / "examples" / "three_jobs.py")["main"]
    main(scale=0.2, warm_seconds=0, round_seconds=0)
    gains, _, report = capsys.readouterr().out.partition("rs.profile")
    assert len(re.findall(r" ms +[\d.]+x$", gains, re.MULTILINE)) == 3
    assert f"augmentation, in {library}" in gains
    assert "vegetation" in report and "diffuse" in report


def test_the_photo_example(capsys):
    runpy.run_path(ROOT / "examples" / "photo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "bit-equal to NumPy" in printed
    assert "1 pass on llvm" in printed
