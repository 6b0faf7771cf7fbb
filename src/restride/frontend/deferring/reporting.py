"""The capture of a call while a report is open. It also times each break, from the step to the next site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from restride.frontend.breaks import Break
from restride.frontend.capture import python
from restride.frontend.capture.sites import Capture
from restride.frontend.deferring.calls import Deferring
from restride.frontend.deferring.flushing import IS_UNSEEN
from restride.frontend.log import pace
from restride.frontend.log.replay import Batch
from restride.frontend.reports import name_of
from restride.frontend.tally import DetailedTally


class Reporting(Deferring):
    is_reporting = True
    _under_way: tuple[Break, float] | None = None
    """A break, and when it began. A flush that it causes is not part of its time."""

    @property
    def _tally(self) -> DetailedTally:
        assert isinstance(self.account.tally, DetailedTally)
        return self.account.tally

    def note_break(self, function: Any, reason: str) -> None:
        super().note_break(function, reason)
        self.end_break()
        start = pace.clock()
        found = self._break(function, reason).at_users_line()
        self.account.leave_out(pace.clock() - start)
        self._under_way = found, pace.clock()

    def end_break(self) -> None:
        if self._under_way is not None:
            (found, start), self._under_way = self._under_way, None
            self._tally.note_break(found, pace.clock() - start)

    def stop(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None, *, may_raise: bool = False
    ) -> Any:
        start, kernel_seconds = pace.clock(), self._tally.kernel_seconds
        result = super().stop(function, args, kwargs, reason, may_raise=may_raise)
        if may_raise and self.is_forced and self._under_way is not None:  # it was noted after it had run
            self._under_way = self._under_way[0], start + self._tally.kernel_seconds - kernel_seconds
        return result

    def _compiled(
        self, function: Any, package: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool
    ) -> Any:
        found = super()._compiled(function, package, args, kwargs, is_private)
        is_unseen = found is function and self._under_way is None and package not in python.NEVER_BREAKING
        if is_unseen and package != "_operator" and not self.is_forced and self._has_large((*args, *kwargs.values())):
            self.note_break(function, IS_UNSEEN)
        return found

    def _part_of_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner, owner = self._tally.inner, function._restride_calls
        name, count = inner.get(owner) or (name_of(function._restride_target), 0)
        inner[owner] = name, count + 1
        return super()._part_of_call(function, args, kwargs)

    def _run(self, batch: Batch) -> None:
        start = pace.clock()
        super()._run(batch)
        if self._under_way is not None:
            self._under_way = self._under_way[0], self._under_way[1] + pace.clock() - start


def _after_break(site: Callable[..., Any]) -> Callable[..., Any]:
    def answer(self: Reporting, *args: Any) -> Any:
        self.end_break()
        return site(self, *args)

    return answer


for _name in {*Capture.__abstractmethods__, "call_from_library", "finish", "close"} - {"expose", "resumes"}:
    setattr(Reporting, _name, _after_break(getattr(Deferring, _name)))
