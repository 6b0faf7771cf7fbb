"""`profile`, and its report of what each fused callable has done."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from restride._support.system import at_fork
from restride._support.tables import Table, duration
from restride.frontend.tally import DetailedTally

_ROWS_SHOWN, _BREAKS_PER_ROW = 30, 5

open_reports: list[Report] = []
_recording = threading.RLock()


class CostedBreak(NamedTuple):
    """A step that ran in its own library `calls` times, and took `seconds` in all."""

    operation: str
    reason: str
    filename: str
    line: int
    calls: int
    seconds: float


class Row:
    """One fused callable. `fused_calls` counts the calls that ran a kernel, and `remark` says why the last did not.

    `seconds` is the whole time of its calls. `compile_seconds` is mostly spent beside them, in another thread.
    """

    def __init__(self, name: str) -> None:
        self.name, self.remark = name, ""
        self.calls = self.fused_calls = 0
        self.seconds = self.kernel_seconds = self.compile_seconds = 0.0
        self._steps = DetailedTally()

    @property
    def breaks(self) -> list[CostedBreak]:
        """The costliest come first."""
        found = [CostedBreak(*step, *cost) for step, cost in self._steps.breaks.copy().items()]
        return sorted(found, key=lambda each: -each.seconds)

    @property
    def break_seconds(self) -> float:
        return sum(each.seconds for each in self.breaks)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.fused_calls} of {self.calls} calls fused, {duration(self.seconds)}>"


class Report:
    """What `profile` gives. `rows` has one for each fused callable that was called, the longest first."""

    def __init__(self) -> None:
        self._rows: dict[object, Row] = {}

    @property
    def rows(self) -> list[Row]:
        return sorted(self._rows.copy().values(), key=lambda row: -row.seconds)

    def _row_of(self, owner: object, name: str) -> Row:
        return self._rows.get(owner) or self._rows.setdefault(owner, Row(name))

    def _tables(self) -> list[Table]:
        calls, breaks, rows = [], [], self.rows
        for row in rows[:_ROWS_SHOWN]:
            times = row.seconds, row.kernel_seconds, row.break_seconds, row.compile_seconds
            calls.append([row.name, f"{row.calls:,}", f"{row.fused_calls:,}", *map(duration, times), row.remark])
            breaks += [
                [row.name, duration(seconds), f"{count:,}", f"{filename}:{line}", f"{operation} {reason}"]
                for operation, reason, filename, line, count, seconds in row.breaks[:_BREAKS_PER_ROW]
            ]
        if len(rows) > _ROWS_SHOWN:
            calls.append([f"and {len(rows) - _ROWS_SHOWN:,} more", *[""] * 7])
        tables = [
            Table(
                ["callable", "calls", "fused", "time", "in kernels", "in breaks", "compiling", ""], calls, range(1, 7)
            ),
            Table(["break in", "time", "seen", "line", ""], breaks, range(1, 3)),
        ]
        return [table for table in tables if table.rows]

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables()) or "no fused callable was called"

    def _repr_html_(self) -> str:
        return "\n".join(table.html() for table in self._tables()) or f"<p>{self!r}</p>"


@contextmanager
def profile() -> Iterator[Report]:
    """Record what each fused callable does inside a `with` block, in all threads of this process.

    Print the report, show it in a notebook, or read its `rows`.
    """
    report = Report()
    open_reports.append(report)
    try:
        yield report
    finally:
        if report in open_reports:
            open_reports.remove(report)


def name_of(function: Any) -> str:
    """The class's name for an object. No code of the object runs."""
    kind = type(function)
    is_named = kind.__module__ in ("builtins", "numpy") or issubclass(kind, type)
    name = getattr(function, "__qualname__", None) if is_named else None
    return name_of(function.func) if kind.__name__ == "partial" else (name or kind.__name__).rpartition("<locals>.")[2]


def is_new(owner: object) -> bool:
    """Whether an open report has seen no call of it."""
    return any(owner not in report._rows for report in open_reports)


def record(owner: object, function: Any, tally: DetailedTally, seconds: float, remark: str) -> None:
    """One call. `owner` tells its callable from others."""
    name, is_fused = name_of(function), tally.kernels > 0
    with _recording:
        for report in open_reports:
            row = report._row_of(owner, name)
            row.calls, row.fused_calls, row.remark = row.calls + 1, row.fused_calls + is_fused, remark
            row.seconds += seconds
            row.kernel_seconds += tally.kernel_seconds
            row.compile_seconds += tally.compile_seconds
            for step, (count, spent) in tally.breaks.items():
                row._steps.note_break(step, spent, count)
            for inner, (inner_name, count) in tally.inner.items():
                part = report._row_of(inner, inner_name)
                part.calls, part.fused_calls = part.calls + count, part.fused_calls + count * is_fused
                part.remark = f"is part of {row.name}, and timed there"


def _forget_in_child() -> None:
    """Nobody could read a worker's records."""
    open_reports.clear()


at_fork(after_in_child=_forget_in_child)
