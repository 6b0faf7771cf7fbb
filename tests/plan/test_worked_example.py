"""The architecture page prints what it says that it prints."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_each_step_prints_the_text_below_it(capsys):
    code, printed = (
        re.findall(rf"^```{kind}\n(.*?)^```", PAGE.read_text(), re.M | re.S) for kind in ("python", "text")
    )
    namespace = {}
    assert code
    for block, text in zip(code, printed, strict=True):
        exec(block, namespace)
        assert capsys.readouterr().out == text
