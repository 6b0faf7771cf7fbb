"""Whether to trace, to replay or to run plain, by what each has been measured to cost.

All that `fuse` spends on a function is paid for out of the time of its plain calls and the savings of its fused ones.
While it is in debt, calls go straight to the plain function.
"""

from time import perf_counter

from restride._support.background import Task

OVERHEAD_SHARE = 0.04
"""Of the plain function's time, what may go to looking up, tracing and planning."""

_INVESTED_SHARE, _MOST_FUNDS = 0.05, 1.0
_LEAST_TIME_WORTH_GENERALISING = 2e-4
_MOST_SAVED = 0.1  # seconds of savings that are remembered, and that a change of workload can then lose
_ALLOWANCE = 0.04  # seconds that a function may spend on tracing and on waiting for the compiler before it must pay
_LEAST_TIME_WORTH_WAITING = 0.001
_LEAST_PLAIN_TIME = 0.002  # that calls of one signature take, before they are traced
_FIRST_TRACE_TIME = 0.02
_TRIALS = 4
_NOISE_FACTOR, _NOISE_SECONDS = 1.05, 1e-6


class Pace:
    """The account of one function, in seconds."""

    def __init__(self) -> None:
        self.debt = 0.0
        """The time that plain calls must still take, before another is looked at."""
        self.is_new = True
        self.setup = 0.0
        """What the latest trace and its plan took."""
        self.funds = _ALLOWANCE
        """What may still go to general traces and recipes, which only later calls gain by."""
        self.plain_seconds = 0.0
        """About what all plain calls have taken."""
        self._seconds_per_byte = 0.0
        self._allowance, self._excused = _ALLOWANCE, 0.0

    def spend(self, seconds: float) -> None:
        """Negative `seconds` were saved."""
        self.funds = min(self.funds - min(seconds, 0.0), _MOST_FUNDS)
        self.debt = max(self.debt + seconds / OVERHEAD_SHARE, -_MOST_SAVED / OVERHEAD_SHARE)

    def spend_in_vain(self, seconds: float) -> None:
        """On a call that then ran plain. Earlier savings fade, so a run of such calls soon stops being looked at."""
        self.debt = max(self.debt, self.debt / 2)
        self.spend(max(seconds - self._excused, 0.0))
        self._earn(max(seconds - self._excused, 0.0) / OVERHEAD_SHARE)  # by the calls that will pay for it
        self._excused = 0.0

    def invest(self, seconds: float) -> None:
        self.funds -= seconds
        self._excused += seconds

    def _earn(self, plain_seconds: float) -> None:
        self.plain_seconds += plain_seconds
        self.funds = min(self.funds + plain_seconds * _INVESTED_SHARE, _MOST_FUNDS)

    def may_invest(self, size: int) -> bool:
        """Short calls gain little from a general trace, so many of them must come first."""
        is_long = self._seconds_per_byte * size >= _LEAST_TIME_WORTH_GENERALISING
        return self.funds > 0 and self.plain_seconds >= (_LEAST_PLAIN_TIME if is_long else _MOST_FUNDS)

    def excuse(self, seconds: float) -> None:
        """Time that is about to be spent comes out of the allowance, as far as that goes."""
        excused = min(seconds, self._allowance)
        self._allowance -= excused
        self._excused += excused

    def note_trace(self, seconds: float, is_first: bool) -> None:
        """The first one may also import the tracer, and is free."""
        self.setup = min(2 * seconds, _FIRST_TRACE_TIME / 4) if is_first else 2 * seconds
        self.excuse(0.0 if is_first else seconds)

    def note_plain(self, seconds: float, size: int) -> None:
        self._seconds_per_byte = seconds / max(size, 1)
        self._earn(seconds)

    def expected(self, size: int) -> float:
        """The plain time for arguments of `size` bytes, by the latest plain call. Small calls overstate it."""
        return min(self._seconds_per_byte, 2e-8) * size

    def is_ready(self, task: Task, plain_seconds: float) -> bool:
        """Whether a compile is done. A long call waits a little, since it is likely to save more than that."""
        if task.wait() or plain_seconds < _LEAST_TIME_WORTH_WAITING:
            return task.wait()
        start = perf_counter()
        is_done = task.wait(self._allowance)
        self.excuse(perf_counter() - start)
        return is_done


class Timing:
    """What the calls of one signature have taken."""

    def __init__(self) -> None:
        self.plain = self.fused = float("inf")
        self.trials = 0
        self.trace_limit = _FIRST_TRACE_TIME
        """How long the next trace may go round in loops."""
        self._plain_total = 0.0
        self._next_try = _LEAST_PLAIN_TIME

    def note_plain(self, seconds: float, unseen: float = 0.0) -> None:
        """`unseen` is the time of the calls that will go straight to the plain function after this one."""
        self.plain = min(self.plain, seconds)
        self._plain_total += seconds + unseen

    def note_fused(self, seconds: float) -> None:
        self.fused, self.trials = min(self.fused, seconds), self.trials + 1
        if self.is_slower:
            self.postpone()

    def postpone(self) -> None:
        self._next_try = 4 * max(self._plain_total, self._next_try)

    @property
    def is_due(self) -> bool:
        """Whether plain calls have taken long enough for another try at fusing them."""
        return self._plain_total >= self._next_try

    @property
    def lacks_plain(self) -> bool:
        """Whether the fused calls still have no plain one to be compared with, and soon need one."""
        return self.trials == _TRIALS - 1 and self.plain == float("inf")

    @property
    def wants_fused(self) -> bool:
        return not self.lacks_plain and (not self.is_slower or self.is_due)

    @property
    def is_measured(self) -> bool:
        return self.trials >= _TRIALS

    @property
    def is_slower(self) -> bool:
        return self.is_measured and self.fused > self.plain * _NOISE_FACTOR + _NOISE_SECONDS
