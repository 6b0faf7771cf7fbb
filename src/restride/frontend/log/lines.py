"""The lines of a log. They are one flat list, which is nearly a program's key, and is taken apart only when needed.

A line is its operation, and then the index of a memory and an offset in bytes for each operand and each result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from restride.frontend.log.memories import Constant, Memory
from restride.frontend.log.operations import Operation

CONSTANT = -1
"""In the place of an index: the operand is the log's next constant."""


class Line(NamedTuple):
    operation: Operation
    memories: list[Memory]
    offsets: Sequence[int]

    @property
    def written(self) -> Sequence[Memory]:
        target = self.operation.form.target
        return self.memories[len(self.operation.operands) :] if target is None else [self.memories[target]]


def split(flat: Sequence[Any]) -> Iterator[tuple[Operation, Sequence[int], Sequence[int]]]:
    at = 0
    while at < len(flat):
        end = at + 1 + 2 * len(flat[at].layouts)
        yield flat[at], flat[at + 1 : end : 2], flat[at + 2 : end : 2]
        at = end


def lines_of(
    flat: Sequence[Any], memories: Sequence[Memory], constants: Sequence[Any]
) -> tuple[list[Line], list[Memory]]:
    """Also gives the memories, followed by one for each constant."""
    lines, every, values = [], [*memories], iter(constants)
    for operation, indices, offsets in split(flat):
        used = []
        for index, layout in zip(indices, operation.layouts):
            if index == CONSTANT:
                every.append(Constant(next(values), 0, layout, len(every)))
            used.append(every[index])
        lines.append(Line(operation, used, offsets))
    return lines, every


def views_of(lines: Sequence[Line]) -> dict[Memory, dict[Any, None]]:
    """The offsets and layouts through which each memory is used."""
    views: dict[Memory, dict[Any, None]] = {}
    for operation, memories, offsets in lines:
        for memory, view in zip(memories, zip(offsets, operation.layouts)):
            views.setdefault(memory, {})[view] = None
    return views
