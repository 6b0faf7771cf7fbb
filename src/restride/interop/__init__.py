"""Runs a program for frameworks that want a graph or a gradient instead of a buffer."""

import importlib
from collections.abc import Sequence
from typing import Any

from restride.arrays import library_of
from restride.runtime import Program

# Each of these modules has `claims(arrays)` and `run(program, arrays, outs)`.
_FRAMEWORKS: tuple[str, ...] = ()


def run(program: Program, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
    """`program.run`, unless one of the arrays belongs to a framework that must take part."""
    for name in dict.fromkeys(library.name for library in map(library_of, arrays) if library):
        if name in _FRAMEWORKS:
            framework = importlib.import_module(f"restride.interop.{name}")
            if framework.claims(arrays):
                return framework.run(program, arrays, outs)
    return program.run(arrays, outs)
