"""Where the log is cut in a loop, so that the loop repeats one short program and planning is bounded."""

from typing import Any

from restride._support.cache import BoundedCache
from restride.frontend.log.lines import split
from restride.frontend.log.log import Log

_LINES, _STENCILS = 128, 8
_FEW_TURNS, _LINES_OF_FEW_TURNS = 8, 384  # such a loop spells out one formula, and is not cut


class Turns:
    """Those of one loop in one call. Only the lines that the loop itself has added count toward a cut."""

    __slots__ = ("_first", "_flat", "_idle", "_left", "_left_at_cut", "_seen", "_start", "_trips")

    def __init__(self, log: Log) -> None:
        self._seen, self._idle, self._left_at_cut = -1, 0, 0
        self._first, self._flat, self._start, self._trips, self._left = log.total, log.flat, len(log.flat), 0, -1

    def count_idle(self, log: Log) -> int:
        """A turn begins. How many in a row have put nothing off."""
        self._idle = self._idle + 1 if self._seen == log.total else 0
        self._seen = log.total
        return self._idle

    def cuts_ahead(self) -> float:
        """At a cut. It is 0 for a loop of unknown length."""
        turns, self._left_at_cut = self._left_at_cut - self._left, self._left
        return self._left / turns if turns > 0 and self._left > 0 else 0.0

    def is_time_to_cut(self, log: Log, left: int | None, is_first: bool = False) -> bool:
        """`left` is the number of turns to come, where that is known. That also tells when the loop is entered anew."""
        if is_first or (left is not None and left >= self._left):
            self._first, self._flat, self._start, self._trips = log.total, log.flat, len(log.flat), left or 0
        self._left, lines = -1 if left is None else left, log.total - self._first
        if self._idle or not lines:
            return False
        if (
            left is not None
            and self._trips <= _FEW_TURNS
            and lines * self._trips <= _LINES_OF_FEW_TURNS * (self._trips - left)
        ):
            return False
        log.carried = len(log.memories)
        start, lines = (self._start, lines) if log.flat is self._flat else (0, log.count)
        return lines >= _LINES or (lines > 2 * _STENCILS and stencils_in(tuple(log.flat[start:])) >= _STENCILS)


_stencils: BoundedCache[int] = BoundedCache(1024)


def stencils_in(flat: tuple[Any, ...]) -> int:
    """The values that lines compute and then read through several views. Each widens the halos."""
    count = _stencils.get(flat)
    if count is not None:
        return count
    count, reads = 0, dict[int, set[Any]]()
    for operation, indices, offsets in split(flat):
        target, operands = operation.form.target, len(operation.operands)
        for at, (index, view) in enumerate(zip(indices[:operands], zip(offsets, operation.layouts))):
            if index in reads and at != target and view not in reads[index]:
                reads[index].add(view)
                count += len(reads[index]) == 2
        reads |= {index: set() for index in (indices[operands:] if target is None else [indices[target]])}
    return _stencils.add(flat, count)
