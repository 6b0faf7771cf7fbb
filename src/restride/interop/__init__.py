"""Runs a program for frameworks that want a graph or a gradient instead of a buffer.

A library whose adapter says `takes_part` has a module of its name here, with `run(program, arrays, outs)`.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from restride.arrays import library_of
from restride.runtime import Program


def run(program: Program, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
    """`program.run`, unless one of the arrays belongs to a framework that must take part."""
    for array in arrays:
        library = library_of(array)
        if library is not None and library.takes_part(array):
            return importlib.import_module(f"restride.interop.{library.name}").run(program, arrays, outs)
    return program.run(arrays, outs)
