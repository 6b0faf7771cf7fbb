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


def is_surely_set(lines: Sequence[Line], memory: Memory) -> bool:
    """Whether, after these lines, a late mask is a union or a copy of one that is finished and has a cell set."""
    waiting, seen = [(memory, len(lines))], set()
    while waiting:
        mask, end = waiting.pop()
        at = next((at for at in reversed(range(end)) if mask in lines[at].written), None)
        if at is None or at in seen:
            continue
        seen.add(at)
        for source, offset, layout in _sources(lines[at], mask):
            if source.is_late and (offset, layout) == (0, source.layout):
                waiting.append((source, at))
            elif not source.is_written and source.array(offset, layout).any():
                return True
    return False


def _sources(line: Line, mask: Memory) -> list[tuple[Memory, int, Any]]:
    """The operands of which each set cell sets one of the mask."""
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
