"""How much a fused function may spend on becoming faster. All of it is paid for out of the time of its calls.

Capturing a call costs a little. What was not won back is a *debt*, and calls run plain until they have repaid it.
Rewriting and compiling, which only later calls gain by, are paid from *funds*.

A captured call estimates its own gain. Unless that is great, plain calls are run now and then to check it.
"""

import enum
import itertools
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from restride._support.background import SLEEP_PER_WORK
from restride._support.cache import BoundedCache
from restride.frontend.tally import Tally

clock: Callable[[], float] = time.perf_counter
"""Every duration that decides which way a call goes is read from this."""

_CAPTURING_SHARE, _INVESTED_SHARE = 0.03, 0.06  # of the time of plain calls
_ALLOWANCE, _OVERDRAFT, _MOST_FUNDS = 0.06, 0.1, 1.0
_SLEEP_PER_PAID_WORK = 1.5
_MOST_CREDIT = 0.05  # the savings that are remembered, and that a change of workload can then lose
_LOSS_OF_ONE_CALL = 0.01
_SHORTEST_COMPARED, _SAMPLES = 1e-4, 4
_MOST_SAVED_LATER = 0.9  # of a call's own time
_SAVED_PER_BYTE = 3e-11
_MOST_OPERATIONS, _MOST_MEMBERS = 1024, 64
_CALLS_PER_WAY_NOTED = 17  # a prime, so that sizes that take turns are all seen
_CLEAR_GAIN, _GREAT_GAIN = 1.2, 2.0
_CALLS_TO_SETTLE, _SHORT_CALL = 12, 2e-3
_FIRST_CHECKS, _CALLS_BETWEEN_CHECKS = (3, 24, 96), 384


class Way(enum.Enum):
    """How a function's calls go. Each value says so to the user."""

    UNTRIED = "no call of this size has run yet; work is compiled once it has repeated"
    FUSED = ""
    TURNED_OFF = "fuse is turned off"
    IDLE = "it has no work on large arrays that can be fused"
    WARMING = "its work is not compiled yet"
    LOSING = "fusing it has gained no time"
    CHUNKED = "its chunks are fused when Dask computes them, which is not counted here"


class _Rates:
    """The seconds for a byte of arguments, in the latest plain calls and the latest captured ones of about one size."""

    def __init__(self) -> None:
        self.plain: deque[float] = deque(maxlen=_SAMPLES)
        self.captured: deque[float] = deque(maxlen=_SAMPLES)
        self.calls = 0

    @property
    def ratio(self) -> float | None:
        """Of a plain call's time to a captured one's."""
        return min(self.plain) / min(self.captured) if min(len(self.plain), len(self.captured)) > 1 else None


class Pace:
    """The accounts of one function, in seconds."""

    def __init__(self) -> None:
        self.debt, self.funds = 0.0, _ALLOWANCE
        self.compile_seconds = 0.0
        """What compiles in the background have taken."""
        self.plain_calls_due = 0
        """Calls run plain while this is positive."""
        self.is_better_alone: BoundedCache[bool] = BoundedCache(_MOST_OPERATIONS)
        """For an operation that begins a log: whether nothing ever follows it, and its library is the faster."""
        self.is_way_due = False
        """Whether the last captured call should `note_way`. That is too slow for each of a long, steady run."""
        self._latest_way, self._calls_in_way = Way.UNTRIED, 0
        self._streak = self._calls = 0
        self._latest_plain = math.inf
        self._rates: defaultdict[int, _Rates] = defaultdict(_Rates)
        self._ways: dict[int, Way] = {}

    def earn(self, seconds: float) -> None:
        self.funds = min(self.funds + seconds, _MOST_FUNDS)

    def sleep_per_work(self, advance: float, seconds: float) -> float:
        """For a compile that has taken so long. It need not sleep while an `advance` on its saving covers it."""
        if advance > seconds:
            return 0.0
        return _SLEEP_PER_PAID_WORK if self.funds + _OVERDRAFT > seconds else SLEEP_PER_WORK

    def note_plain_call(self, seconds: float, args: Sequence[Any]) -> None:
        self.debt -= seconds
        self._latest_plain = seconds
        self.funds += seconds * _INVESTED_SHARE
        if self.debt <= 0:
            self.plain_calls_due -= 1
        if seconds > _SHORTEST_COMPARED:
            rates, size = self._rates_for(args)
            rates.plain.append(seconds / size)
            if (rates.ratio or 0.0) > _CLEAR_GAIN:  # the work has changed
                self.debt = min(self.debt, 0.0)

    def note_captured_call(
        self, seconds: float, loss: float, args: Sequence[Any], *, has_lines: bool, is_settled: bool
    ) -> None:
        """`loss` is the estimate of what it took beyond a plain call. No compile changes that if `is_settled`."""
        checks = 0
        self._calls += has_lines
        if not has_lines and seconds < _SHORT_CALL:  # its code was out of cache, which estimates leave out
            loss = max(loss, seconds - self._latest_plain)
        if seconds > _SHORTEST_COMPARED and has_lines and (is_settled or self._calls > _CALLS_TO_SETTLE):
            rates, size = self._rates_for(args)
            rates.captured.append(seconds / size)
            rates.calls += 1
            is_great = -loss > _GREAT_GAIN * seconds
            if not is_great and (ratio := rates.ratio) is not None:
                loss = seconds * (1 - ratio)
            is_time = rates.calls in _FIRST_CHECKS or not rates.calls % _CALLS_BETWEEN_CHECKS
            checks = 2 * (is_time and not is_great)
        self.note_loss(seconds, loss, is_trial=has_lines, checks=checks)

    def note_loss(self, seconds: float, loss: float, *, is_trial: bool, checks: int = 0) -> None:
        """A call `is_trial` if it has put work off. It asks for so many plain calls as `checks`."""
        owed = loss / _CAPTURING_SHARE - (seconds if loss > 0 else 0.0)
        self.debt = max(self.debt + owed, -min(_MOST_CREDIT, seconds) / _CAPTURING_SHARE)
        self.earn(max(-loss, 0.0) / 2)
        self._streak += 1
        # A lone captured call finds its code out of cache, so trials follow one another.
        if checks or (self.debt > 0 and (self._streak >= _SAMPLES or not is_trial or loss > _LOSS_OF_ONE_CALL)):
            self.plain_calls_due, self._streak = max(checks, 1), 0

    def count_way(self, way: Way) -> None:
        self._calls_in_way = self._calls_in_way + 1 if way is self._latest_way else 0
        self._latest_way = way
        self.is_way_due = self._calls_in_way < _CALLS_PER_WAY_NOTED or not self._calls_in_way % _CALLS_PER_WAY_NOTED

    def note_way(self, given: Sequence[Any]) -> None:
        """After a captured call that was `given` these values."""
        self._ways[_scale_of(given)] = self._latest_way

    def way_for(self, given: Sequence[Any]) -> Way:
        """How calls now go that are given arrays of about this size."""
        way = self._ways.get(_scale_of(given), Way.UNTRIED)
        return Way.LOSING if way is Way.FUSED and self.debt > 0 and self.plain_calls_due > 0 else way

    def _rates_for(self, args: Sequence[Any]) -> tuple[_Rates, int]:
        size = _size_of(args)
        return self._rates[size.bit_length() // 2], size


class Account:
    """One captured call. `loss` is what it has taken beyond the plain call's time, and is negative for a saving."""

    def __init__(self, pace: Pace, tally: Tally | None = None) -> None:
        self.pace, self.tally, self.loss, self.is_settled = pace, tally or Tally(), 0.0, True
        self.is_cut_short = False
        """Whether code that could not be rewritten yet has ended a log, whose programs will then not last."""
        self.is_measured = False
        """Whether `loss` comes from timing its parts both ways. Whole calls with random steps cannot be compared."""
        self.flushes_ahead = 0.0
        """During a flush at a turn of a loop: how many like it are to come, where that is known."""
        self.saved_later = 0.0
        """What its kernels are expected to save in a backward pass."""
        self._start = self._counted = clock()

    @property
    def has_funds(self) -> bool:
        self.earn()
        return self.pace.funds > 0

    @property
    def has_credit(self) -> bool:
        """For what is likely to pay."""
        return self.pace.funds > -_OVERDRAFT

    def is_losing(self, pending_bytes: int) -> bool:
        """Whether the rest of a loop is better run plain, though some work waits in the log."""
        return self.loss - pending_bytes * _SAVED_PER_BYTE > _LOSS_OF_ONE_CALL + _CAPTURING_SHARE * (
            clock() - self._start
        )

    def invest(self, seconds: float, most: float = math.inf) -> None:
        self.pace.funds -= min(seconds, most)
        self.tally.compile_seconds += seconds
        self.leave_out(seconds)

    def leave_out(self, seconds: float) -> None:
        """They are not the call's own."""
        self._counted += seconds
        self._start += seconds

    def note_inference(self, seconds: float) -> None:
        """A result's layout is worked out once, unless sizes never repeat. Funds pay for that while they last."""
        if self.pace.funds > 0:
            self.invest(seconds)
        else:
            self.loss += seconds

    def close(self, args: Sequence[Any], *, has_lines: bool) -> None:
        seconds = self.earn() - self._start
        self.pace.count_way(self._way())
        if self.is_measured:
            self.pace.note_loss(seconds, self.loss, is_trial=True)
            return
        saved = min(self.saved_later, _MOST_SAVED_LATER * seconds)
        self.pace.note_captured_call(
            seconds - saved, self.loss - saved, args, has_lines=has_lines, is_settled=self.is_settled
        )

    def _way(self) -> Way:
        if self.tally.kernels:
            return Way.FUSED
        if not self.is_settled:
            return Way.WARMING
        return Way.LOSING if self.tally.replays else Way.IDLE

    def earn(self) -> float:
        """Add to the funds for the time so far. Gives the clock's reading."""
        now = clock()
        self.pace.earn(max(now - self._counted, 0.0) * _INVESTED_SHARE)
        self._counted = now
        return now


def _scale_of(given: Sequence[Any]) -> int:
    """Of the largest array among them, their items and their attributes."""
    return max(map(_bytes_of, itertools.chain(given, *map(_members_of, given))), default=0).bit_length() // 2


def _members_of(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict):
        with suppress(AttributeError):
            value = object.__getattribute__(value, "__dict__")
    members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [*itertools.islice(members, _MOST_MEMBERS)]


def _size_of(args: Sequence[Any]) -> int:
    return sum([*map(_bytes_of, args)]) or 1


def _bytes_of(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.nbytes
    if str(type(value).__module__).startswith(("xarray.core.data", "numpy.ma")):
        return getattr(value, "nbytes", 0)
    torch: Any = sys.modules.get("torch")
    if not issubclass(type(value), getattr(torch, "Tensor", ())):
        return 0
    with torch._C.DisableTorchFunction():
        size = value.numel() * value.element_size()
    return size if type(size) is int else 0
