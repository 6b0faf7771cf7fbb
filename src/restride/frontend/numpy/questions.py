"""Whether any cell of a mask is set. `numpy.ma` asks that at every step, and mostly it can be told without a flush."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.frontend.log.lines import Line
from restride.frontend.log.memories import Memory
from restride.frontend.numpy.forms import Call

_UNIONS = frozenset({np.logical_or, np.bitwise_or, np.add})
_DEEPEST = 32


class AnySet:
    """A mask that is a union or a copy of others has a cell set if one of them has. Finished ones are just looked at.

    `answer` is None where that does not settle it. `parts` then has late masks from which it was made, outermost first.
    """

    def __init__(self, lines: Sequence[Line], mask: Memory) -> None:
        self._lines = lines
        self._known: dict[int, bool | None] = {}
        self.parts: list[Memory] = []
        self.answer = self._before(len(lines), mask, 0)

    def _before(self, end: int, mask: Memory, depth: int) -> bool | None:
        at = next((at for at in reversed(range(end)) if mask in self._lines[at].written), None)
        if at is None or depth > _DEEPEST:
            return None
        if at not in self._known:
            self._known[at] = self._made_by(at, mask, depth)
        return self._known[at]

    def _made_by(self, at: int, mask: Memory, depth: int) -> bool | None:
        sources = _sources(self._lines[at], mask)
        is_settled = bool(sources)
        for source, offset, layout in sorted(sources, key=lambda view: view[0].is_written):
            found = None if source.is_written else bool(source.array(offset, layout).any())
            if source.is_late and (offset, layout) == (0, source.layout):
                self.parts.append(source)
                found = self._before(at, source, depth + 1)
            if found:
                return True
            is_settled &= found is not None
        return False if is_settled else None


def _sources(line: Line, mask: Memory) -> list[tuple[Memory, int, Any]]:
    """The operands of which the line makes the mask the union, if it does."""
    operation, form, target = line.operation, line.operation.form, line.operation.form.target
    views = [*zip(line.memories, line.offsets, operation.layouts)]
    is_whole = views[-1 if target is None else target] == (mask, 0, mask.layout)
    if not isinstance(form, Call) or not is_whole or any(layout[2] != np.bool for _, _, layout in views):
        return []
    args, kwargs = form.arguments(views[: len(operation.operands)], operation.numbers)
    if form.function is operator.setitem:
        return views[1:] if args[1] is ... else []
    return (
        views[:2] if form.function in _UNIONS and len(views) == 3 and len(args) == 2 and "where" not in kwargs else []
    )
