"""Modules that are imported on first use, to keep them out of every program's start-up."""

import functools
import importlib
from typing import Any

from restride._support import background


@functools.cache
def imported(name: str) -> Any:
    """`fork` waits for the import, whose lock a child would otherwise wait on for ever."""
    with background.importing:
        return importlib.import_module(name)
