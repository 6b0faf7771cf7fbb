"""Print the oldest release that pyproject.toml admits of each required package, as requirements for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*[requirement.replace(">=", "==") for requirement in project["dependencies"]], sep="\n")
