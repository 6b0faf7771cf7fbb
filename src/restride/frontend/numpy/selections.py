"""`x[mask]` in a log. Its length depends on values, so its array gets its shape, like its contents, at the flush.

Most selections are only changed element by element and assigned through the same mask. That is a choice between two
arrays of the whole shape, so the graph sees a selection as its whole array. Anything else that meets one flushes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride.frontend.log.lines import Line
from restride.frontend.log.memories import Constant, Memory
from restride.frontend.log.operations import Layout

_DEEPEST = 16


class Use(NamedTuple):
    """An operand, as it is before the line at `position`."""

    memory: Memory
    offset: int
    layout: Layout
    position: int


class Selection(Memory):
    """`layout` is that of the whole array, whose leading axes `mask` covers."""

    __slots__ = ("_values", "mask")
    is_selection = True

    def __init__(self, layout: Layout, mask: Use, index: int) -> None:
        super().__init__(np.empty((0, *layout[0][len(mask.layout[0]) :]), layout[2]), 0, layout, index)
        self.mask = mask

    def adopt(self, array: Any) -> None:
        self._values = array
        if self.hold() is not None:
            self.owner.resize(array.shape, refcheck=False)
            self.owner[...] = array
            self._values = self.owner

    def array(self, offset: int, layout: Layout) -> Array:
        return self._values


def are_equal(lines: Sequence[Line], first: Use, second: Use, depth: int = _DEEPEST) -> bool:
    """Whether two operands surely hold the same, as when `x > 0` is written twice."""
    if first[1:3] != second[1:3] or not depth:
        return False
    if type(first.memory) is type(second.memory) is Constant:
        return first.memory.owner.tobytes() == second.memory.owner.tobytes()
    if first.memory is second.memory:
        between = lines[min(first.position, second.position) : max(first.position, second.position)]
        return not any(first.memory in line.written for line in between)
    writers = [[at for at in range(use.position) if use.memory in lines[at].written] for use in (first, second)]
    if not (first.memory.is_late and second.memory.is_late and len(writers[0]) == len(writers[1]) == 1):
        return False
    (one,), (other,) = writers
    operation = lines[one][0]
    if operation is not lines[other][0] or len(operation.results) != 1:
        return False
    return all(
        are_equal(lines, _use(lines, one, place), _use(lines, other, place), depth - 1)
        for place in range(len(operation.operands))
    )


def _use(lines: Sequence[Line], at: int, place: int) -> Use:
    operation, memories, offsets = lines[at]
    return Use(memories[place], offsets[place], operation.operands[place], at)
