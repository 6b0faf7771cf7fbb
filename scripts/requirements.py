"""Print the packages that restride requires, for pip. With --oldest, each is held at the oldest release admitted."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    print(requirement.replace(">=", "==") if "--oldest" in sys.argv else requirement)
