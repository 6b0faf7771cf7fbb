"""A captured call whose lines are all run by their library, while their kernels are timed on scratch memory."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from restride.frontend.deferring.calls import Deferring
from restride.frontend.log import pace, programs
from restride.frontend.log.pace import Account, Pace
from restride.frontend.log.replay import Batch
from restride.frontend.options import Options
from restride.runtime import current_settings, warmup

_FIRST_TRIAL_SECONDS, _TRIAL_SPACING = 3e-3, 30  # plain time before a trial, and its factor for the next
_MOST_TRIALS = 2
_BACKWARD_SHARE = 0.8  # of a forward pass's saving, which its gradient saves again


class _Stopwatch(threading.local):
    """A thread's time, less what rehearsing has added to it."""

    added = 0.0

    def now(self) -> float:
        return pace.clock() - self.added


stopwatch = _Stopwatch()


@dataclass
class Chain:
    """What is known of some work, apart from its sizes. `rates` has a kernel's seconds for a unit of it."""

    plain_seconds: float = 0.0
    compile_seconds: float = 0.0
    trials: int = 0
    rates: list[float] = field(default_factory=list)
    sizes: set[int] = field(default_factory=set)
    is_compiled_at_once: bool = False

    @property
    def is_due(self) -> bool:
        if self.is_compiled_at_once and not self.trials:
            return True
        return self.trials < _MOST_TRIALS and self.plain_seconds > _FIRST_TRIAL_SECONDS * _TRIAL_SPACING**self.trials

    def try_kernel(self, trial: Callable[[], list[float]], work: int) -> None:
        self.trials += 1
        start = pace.clock()
        try:
            times = trial() if warmup.can_compile() else []
        except MemoryError:
            times = []
        self.compile_seconds = self.compile_seconds or max(pace.clock() - start - sum(times), 0.0)
        if times:
            self.rates.append(statistics.median(times) / work)


@dataclass
class Runs:
    """Of one chain in one call. `weight` scales their saving."""

    count: int = 0
    seconds: float = 0.0
    work: int = 0
    weight: float = 1.0


@dataclass
class Sample:
    """One rehearsed call. `overhead` is what capturing it would cost under `fuse`."""

    seconds: float = 0.0
    overhead: float = 0.0
    runs: dict[object, Runs] = field(default_factory=dict)


class Rehearsal(Deferring):
    """`takes_in` is asked whether a wrapped callable is to be part of the call. Otherwise that runs as it is."""

    def __init__(self, accounts: Pace, chains: dict[object, Chain], takes_in: Callable[[Any], bool]) -> None:
        super().__init__(Options(), Account(accounts), is_forced=False)
        self.sample, self._chains, self._takes_in, self._credit = Sample(), chains, takes_in, 0.0

    def _part_of_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._takes_in(function._restride_calls):
            return super()._part_of_call(function, args, kwargs)
        return self._stopped(function, args, kwargs, None)

    def _run(self, batch: Batch) -> None:
        settings = current_settings()
        if settings.backend is not None or (batch.tape is not None and not batch.tape.on_host):
            return batch.finish()
        run = programs.Run(batch, settings)
        family, work = run.program.family, run.program.work
        self._chain(family).is_compiled_at_once |= run.program.is_huge
        self.account.loss += programs.FLUSH_SECONDS
        is_tracked = batch.tape is not None and batch.tape.is_tracked
        self.rehearse(family, work, run.replayed, run.trial)
        self.sample.runs[family].weight = 1 + _BACKWARD_SHARE * is_tracked

    def _chain(self, name: object) -> Chain:
        return self._chains.get(name) or self._chains.setdefault(name, Chain())

    def rehearse(self, name: object, work: int, plain: Callable[[], float], trial: Callable[[], list[float]]) -> None:
        chain, runs = self._chain(name), self.sample.runs.setdefault(name, Runs())
        if chain.is_due:
            start = pace.clock()
            chain.try_kernel(trial, work)
            seconds = pace.clock() - start
            self.account.leave_out(seconds)
            stopwatch.added += seconds
        seconds = plain()
        chain.plain_seconds += seconds
        chain.sizes.add(work)
        runs.count, runs.seconds, runs.work = runs.count + 1, runs.seconds + seconds, runs.work + work
        # A loop is given up here only where it would be under `fuse`.
        credit = max(seconds - work * min(chain.rates), 0.0) if chain.rates else seconds / 2
        self.account.loss, self._credit = self.account.loss - credit, self._credit + credit

    def close(self, args: Any) -> None:
        super().close(args)
        self.sample.overhead = max(self.account.loss + self._credit, 0.0)
        stopwatch.added += self.sample.overhead + self.account.tally.compile_seconds
