"""Whether to trace, to replay or to run plain, by what each has been measured to cost.

All that `fuse` spends on a function is paid for out of the time of its plain calls and the savings of its fused ones.
There are two accounts. Looking at calls runs up a *debt*, and while that lasts they go straight to the plain function.
Tracing and compiling, which only later calls gain by, come out of *funds*. Those must be there first, but for a loan of
a few calls' time, so that long calls gain at once.
"""

import sys
from collections.abc import Callable
from time import perf_counter, thread_time

from restride._support.background import Task

OVERHEAD_SHARE, _INVESTED_SHARE = 0.03, 0.1
"""Of the plain function's time, what may go to looking at calls, and what to tracing and compiling."""

_MOST_SAVED, _MOST_FUNDS = 0.1, 1.0  # seconds that are remembered, and that a change of workload can then lose
_ALLOWANCE = 0.045  # the funds that a function starts with, and how long it may wait for the compiler in all
_COMPILE_SECONDS, _RECIPE_SECONDS = 0.012, 0.05  # about what each keeps from other threads
_LEAST_TIME_WORTH_WAITING = 0.001
_CALLS_LENT = 8
_TRACES_PER_GENERAL = 8  # it takes two, and symbolic numbers make one of them slow
_LEAST_PLAIN_TIME = 0.002  # that calls of one signature take, before they are traced
_LEAST_STEP, _LEAST_GENERAL = 0.8, 2  # a replay's step and a general call take as long as so many looks, or longer
_FIRST_TRACE_TIME = 0.02
_LONGEST_LOOK = 4e-5
_TRIALS, _TRIALS_OF_SHORT_CALLS, _STEPS_AROUND_BREAK = 4, 12, 3
_NOISE_FACTOR = 1.05


class Pace:
    """The accounts of one function, in seconds."""

    def __init__(self) -> None:
        self.debt = 0.0
        """The time that plain calls must still take, before another is looked at."""
        self.funds = _ALLOWANCE
        self.is_new, self._modules = True, len(sys.modules)
        self._steps, self._trace_seconds, self._compile_seconds = 1, 0.0, _COMPILE_SECONDS  # of the latest trace
        self._seconds_per_byte, self._look = 0.0, _LONGEST_LOOK
        self._patience, self._excused, self._busy_until = _ALLOWANCE, 0.0, 0.0

    def spend(self, seconds: float) -> None:
        """On a fused call, beyond what a plain one takes. Negative `seconds` were saved."""
        self.debt = max(self.debt + seconds / OVERHEAD_SHARE, -_MOST_SAVED / OVERHEAD_SHARE)
        self.earn(max(-seconds, 0.0))

    def note_fused(self, timing: "Timing", excess: float) -> None:
        """Trials leave no debt, so that they follow one another: a lone fused call finds its code out of cache."""
        if timing.is_measured or excess < 0:
            self.spend(excess)
        else:
            self.funds -= excess

    def spend_in_vain(self, seconds: float, plain_seconds: float) -> None:
        """On a call that then ran plain. Earlier savings fade, so a run of such calls soon stops being looked at."""
        self._look = min(self._look, seconds or self._look)
        if perf_counter() - seconds - plain_seconds < self._busy_until:  # it waited for work that is paid for already
            seconds = min(seconds, self._excused + _LONGEST_LOOK)
        seconds, self._excused = max(seconds - self._excused, 0.0), 0.0
        self.debt = max(self.debt, self.debt / 2)
        self.spend(seconds)
        self.earn(seconds / OVERHEAD_SHARE * _INVESTED_SHARE)  # by the calls that will pay the debt

    def earn(self, seconds: float) -> None:
        self.funds = min(self.funds + seconds, _MOST_FUNDS)

    def invest(self, seconds: float) -> None:
        self.funds -= seconds
        self._excused += seconds

    def invest_in_first(self, seconds: float) -> None:
        """A first call's imports are not the function's doing, so no more than the allowance's first part is owed."""
        self.invest(min(seconds, _FIRST_TRACE_TIME) if len(sys.modules) > self._modules else seconds)

    def in_background(self, work: Callable[[], object]) -> Task:
        """Python in another thread holds up this one, so its time is paid for too."""

        def paid_for() -> None:
            start = thread_time()
            try:
                work()
            finally:
                self.funds -= thread_time() - start
                self._busy_until = perf_counter()

        self._busy_until = float("inf")
        return Task(paid_for)

    def note_trace(self, seconds: float, is_first: bool) -> None:
        """The first one also imports modules and reads bytecode, and so overstates the others."""
        self._trace_seconds = seconds / 3 if is_first else seconds
        (self.invest_in_first if is_first else self.invest)(seconds)

    def note_cut_trace(self, seconds: float, is_first: bool, *, at_break: bool) -> None:
        """For one that was given up, and whose whole would take longer."""
        self.note_trace(seconds, is_first)
        self._trace_seconds = seconds if at_break else 4 * seconds
        self.note_program(_STEPS_AROUND_BREAK, _STEPS_AROUND_BREAK)

    def note_program(self, steps: int, compiles: float) -> None:
        self._steps, self._compile_seconds = max(steps, 1), compiles * _COMPILE_SECONDS

    def note_plain(self, seconds: float, size: int) -> None:
        self._seconds_per_byte = seconds / max(size, 1)
        self.earn(seconds * _INVESTED_SHARE)

    @property
    def _setup_seconds(self) -> float:
        """To trace, plan and compile."""
        return 2 * self._trace_seconds + self._compile_seconds

    @property
    def wants_first_trace(self) -> bool:
        """It gives the warnings. A data loader's workers start anew in each epoch, so their plain calls pay first."""
        if not self.is_new:
            return False
        worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
        return worker_info is None or worker_info() is None or self.funds >= _ALLOWANCE + _FIRST_TRACE_TIME

    def may_trace(self, timing: "Timing") -> bool:
        """Whether to trace and compile a signature that has repeated."""
        may_gain = timing.is_due and timing.plain >= self._steps * _LEAST_STEP * self._look
        return may_gain and self._spendable(timing.plain) >= min(self._setup_seconds, _MOST_FUNDS)

    def may_compile(self, plain_seconds: float) -> bool:
        return self._spendable(plain_seconds) >= min(self._compile_seconds, _MOST_FUNDS)

    def _spendable(self, plain_seconds: float) -> float:
        return self.funds + _CALLS_LENT * plain_seconds

    def may_generalise(self, size: int) -> bool:
        is_long_enough = self._seconds_per_byte * max(size, 1) >= _LEAST_GENERAL * self._look
        return (
            is_long_enough
            and not self.is_new
            and self._steps == 1
            and self.funds >= _TRACES_PER_GENERAL * self._trace_seconds + self._compile_seconds + _RECIPE_SECONDS
        )

    def pays_at_once(self, size: int) -> bool:
        """Whether a call is so long that a trace and a plan for it alone are worth their time.

        Its plain time is judged by that of the latest plain call, which overstates it if that was a small one.
        """
        return min(self._seconds_per_byte, 2e-8) * size > 3 * self._setup_seconds and self.funds > 0

    def is_ready(self, task: Task, plain_seconds: float) -> bool:
        """Whether a compile is done. A long call waits a little, since it is likely to save more than that."""
        if task.wait() or plain_seconds < _LEAST_TIME_WORTH_WAITING:
            return task.wait()
        start = perf_counter()
        is_done = task.wait(min(self._patience, self._spendable(plain_seconds)))
        self._patience -= perf_counter() - start
        self._excused += perf_counter() - start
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

    def give_up(self) -> None:
        """For a trace that is known to be no faster than the function."""
        self.plain, self.trials, self._next_try = min(self.plain, 1.0), _TRIALS_OF_SHORT_CALLS, float("inf")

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
        return self.trials >= (_TRIALS if self.plain > _LEAST_TIME_WORTH_WAITING else _TRIALS_OF_SHORT_CALLS)

    @property
    def is_slower(self) -> bool:
        return self.is_measured and self.fused > self.plain * _NOISE_FACTOR
