"""The table from a key to its program, and the choice of how each flush runs.

A program is cold, compiling, ready, or slower than plain. Keys that differ only in sizes are a *family*, which gets
symbolic kernels once it has had several.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from restride._support.background import Task, held_seconds
from restride._support.cache import BoundedCache
from restride._support.errors import RefusalError
from restride.frontend.log import pace
from restride.frontend.log.kernels import Kernel, SymbolicKernel, can_be_symbolic
from restride.frontend.log.keys import Key, key_of
from restride.frontend.log.pace import Account
from restride.frontend.log.replay import Batch
from restride.frontend.tally import Tally
from restride.runtime import warmup
from restride.runtime.settings import Settings

_PROGRAMS, _PLACES, _FAMILIES, _SYMBOLIC_PER_FAMILY = 1024, 256, 256, 32
_KEYS_BEFORE_SYMBOLIC, _KEYS_BEFORE_FORCED_SYMBOLIC = 12, 3
_RUNS_BEFORE_OWN_KERNEL = 16  # in a family of many keys, where some come again by chance
_LEAST_PLAIN_SECONDS = 1e-3  # that a key or a family has taken, before it is compiled
_LEAST_RUN_SECONDS = 5e-5
FLUSH_SECONDS, _REPLAY_SECONDS = 2e-5, 1e-5  # about what is lost by a flush, and by replaying a line
_TRIALS = 3
_MOST_PER_BYTE = 2e-9  # a plain run that took longer was probably held up
_FIRST_PER_LINE = 4e-4  # the plain seconds that justify loading the compiler for a program
_PROMISING_SECONDS = 0.05  # a chain that has taken so long is compiled on credit
_ADVANCED_SHARE = 0.3  # of the plain time that the rest of a counted loop will take
_GAIN_OF_ONE_LINE = 1.1  # that pays for putting it off
_SECONDS_PER_BYTE = 1e-10  # of a plain run that has not been measured
_LEAST_DEVICE_WORK, _DEVICE_SECONDS_SAVED = 64 << 20, 5e-13  # bytes, and for each byte
_HUGE_WORK, _HUGE_WORK_PER_LINE = 1 << 30, 48 << 20  # bytes, for which one plain run outlasts a compile
_RUNS_WORTH_WAITING, _LONGEST_WAIT = 30, 0.15

_CANNOT_BE_FUSED = (TypeError, ValueError)


class Timing:
    """The least time for a byte of work, by the library and by a kernel, and the compile that is under way."""

    __slots__ = ("fused", "plain", "plain_seconds", "task", "trials")

    def __init__(self) -> None:
        self.plain = self.fused = math.inf
        self.plain_seconds, self.trials = 0.0, 0
        self.task: Task | None = None

    @property
    def is_slower(self) -> bool:
        return self.trials >= _TRIALS and self.fused > self.plain

    @property
    def is_compiling(self) -> bool:
        return self.task is not None and not self.task.wait()


class Program(Timing):
    __slots__ = ("backward", "family", "is_huge", "kernel", "refusal", "runs", "work")

    def __init__(self, key: Key, family: Family) -> None:
        super().__init__()
        self.family, self.runs = family, 0
        self.work = sum([line[0].work for line in key.lines]) or 1
        self.is_huge = self.work >= max(_HUGE_WORK, _HUGE_WORK_PER_LINE * len(key.lines))
        self.kernel: Kernel | None = None
        self.refusal: Exception | None = None
        self.backward: dict[object, tuple[float, int, int]] = {}
        """For each fused gradient: its least time, the bytes that its library would move, and its runs."""

    def note_backward(self, gradient: object, seconds: float, work: int) -> None:
        least, _, runs = self.backward.get(gradient, (math.inf, 0, 0))
        self.backward[gradient] = min(least, seconds), work, runs + 1

    @property
    def saved_later(self) -> float:
        """The seconds that a run of the kernel saves in backward passes, as far as those have followed."""
        if not self.backward or self.plain == math.inf:
            return 0.0
        saved = [(work * self.plain - seconds) * runs for seconds, work, runs in self.backward.values() if runs > 1]
        return sum(saved) / max(self.trials, *[runs for *_, runs in self.backward.values()])

    @property
    def is_slower(self) -> bool:
        return self.trials >= _TRIALS and self.fused - self.saved_later / self.work > self.plain

    @property
    def has_no_kernel(self) -> bool:
        """Whether making one has been tried, in vain."""
        return self.kernel is None and self.task is not None and self.task.wait() and not self.task.was_interrupted


class Family(Timing):
    __slots__ = ("keys", "symbolic_kernels", "tries")

    def __init__(self) -> None:
        super().__init__()
        self.keys = self.tries = 0
        self.symbolic_kernels: list[SymbolicKernel] = []


_programs: BoundedCache[Program] = BoundedCache(_PROGRAMS)
_families: BoundedCache[Family] = BoundedCache(_FAMILIES)
_by_log: BoundedCache[tuple[Sequence[int], BoundedCache[tuple[Program, Key, list[int]]]]] = BoundedCache(_PROGRAMS)
"""Spares a flush the making of its key. That may also depend on where some views lie in their arrays."""


def forget() -> None:
    _by_log.clear()
    _programs.clear()
    _families.clear()


def _program_of(key: Key, settings: Settings) -> Program:
    program = _programs.get((key, settings))
    if program is None:
        name = key.family(), settings
        family = _families.get(name) or _families.add(name, Family())
        family.keys += 1
        program = _programs.add((key, settings), Program(key, family))
    return program


class Run:
    """The ways to run one batch."""

    _began = 0.0
    """When its kernel started."""

    def __init__(self, batch: Batch, settings: Settings) -> None:
        if batch.tape is not None and not batch.tape.on_host and settings.backend is None:
            settings = settings._replace(backend="cuda")
        self._batch, self._settings = batch, settings
        name = settings, *batch.flat, *batch.blanks, *[owner is None for owner in batch.alive]
        spread, known = _by_log.get(name) or ((), None)
        place = tuple([(batch.memories[at].layout, batch.memories[at].start) for at in spread]) if spread else ()
        found = None if known is None else known.get(place)
        if found is None:
            key, origins, spread = key_of(batch)
            known = _by_log.add(name, (spread, BoundedCache(_PLACES)))[1] if known is None else known
            place = tuple([(batch.memories[at].layout, batch.memories[at].start) for at in spread])
            found = known.add(place, (_program_of(key, settings), key, origins))
        self.program, self._key, self._origins = found
        self.program.runs += 1

    def paced(self, account: Account) -> None:
        """By a kernel if one is ready and has not proved slower."""
        program, family = self.program, self.program.family
        if self._batch.tape is not None and not self._batch.tape.on_host:
            return self._on_device(account)
        self._note_first_line(account.pace.is_better_alone)
        if program.kernel is None and self._is_worth_own_kernel():
            self._start(program, self._compile, account)
        timing: Timing | None = None
        start = pace.clock()
        if program.kernel is not None:
            timing = None if program.is_slower else program
            if timing:
                self._by_kernel(program.kernel)
        elif family.keys >= _KEYS_BEFORE_SYMBOLIC and not family.is_slower and self._by_symbolic(account):
            timing = family
        if timing is not None:
            seconds = pace.clock() - start
            account.tally.note_kernel(seconds)
            account.loss += FLUSH_SECONDS
            account.saved_later += program.saved_later
            timing.fused, timing.trials = min(timing.fused, seconds / program.work), timing.trials + 1
            rate = min(timing.plain, family.plain if timing.plain == math.inf else math.inf)
            account.loss += seconds - program.work * (
                _SECONDS_PER_BYTE if rate == math.inf else min(rate, _MOST_PER_BYTE)
            )
            return
        start, own = pace.clock(), self.replayed()
        seconds = pace.clock() - start
        account.tally.replays += 1
        account.earn()
        account.loss += seconds - own + _REPLAY_SECONDS * len(self._key.lines)
        is_worth_compiling = program.work * min(program.plain, family.plain) > _LEAST_RUN_SECONDS
        account.is_settled &= program.is_slower or family.is_slower or not is_worth_compiling or program.has_no_kernel
        for timing in (program, family):
            timing.plain = min(timing.plain, own / program.work)
            timing.plain_seconds += seconds

    def replayed(self) -> float:
        """Run it in its library. Gives the time that the plain code would have taken, which copies less."""
        start, replay = pace.clock(), self._batch.replay()
        self._batch.begun = replay
        replay()
        return (pace.clock() - start) * self.program.work / (self.program.work + replay.copied)

    def trial(self) -> list[float]:
        """The times of a few runs of a new kernel, if it can have one. They write only to scratch memory."""
        try:
            with warmup.compiling("now"):
                kernel = Kernel(self._key, self._settings)
                runs = _TRIALS * kernel.compile()
        except _CANNOT_BE_FUSED:
            return []
        return [self._batch.run(kernel.time_on_scratch, self._batch, self._origins) for _ in range(runs)]

    def _note_first_line(self, is_better_alone: BoundedCache[bool]) -> None:
        program, lines = self.program, self._key.lines
        if len(lines) > 1:
            is_better_alone.add(lines[0][0], False)
        elif program.runs > _TRIALS and lines[0][0] not in is_better_alone:
            is_close = program.trials >= _TRIALS and program.fused * _GAIN_OF_ONE_LINE > program.plain
            if is_close or program.has_no_kernel or program.work * program.plain < _LEAST_RUN_SECONDS:
                is_better_alone.add(lines[0][0], True)

    def _on_device(self, account: Account) -> None:
        """The host's clock says nothing of a device's work, so bytes decide."""
        program, lines = self.program, len(self._key.lines)
        account.is_settled = False
        if lines > 1 and program.runs > 1 and program.work >= _LEAST_DEVICE_WORK:
            self.forced(account.tally)
        account.loss += _REPLAY_SECONDS * lines if self._batch.begun is None else -program.work * _DEVICE_SECONDS_SAVED
        self._batch.finish()

    def forced(self, tally: Tally) -> None:
        """By a kernel, however long that takes to make. Without one, `program.refusal` says why nothing has run."""
        program, start, is_made = self.program, pace.clock(), self.program.kernel is not None
        is_new_size = program.kernel is None and program.runs < _RUNS_BEFORE_OWN_KERNEL
        may_be_symbolic = is_new_size and self._settings.backend in (None, "llvm")
        if not (may_be_symbolic and program.family.keys >= _KEYS_BEFORE_FORCED_SYMBOLIC and self._by_symbolic(None)):
            if (kernel := self.kernel()) is None:
                return
            self._by_kernel(kernel)
        began = start if is_made else self._began
        tally.note_kernel(pace.clock() - began)
        tally.compile_seconds += began - start

    def kernel(self) -> Kernel | None:
        program = self.program
        if program.kernel is None and program.refusal is None:
            try:
                program.kernel = Kernel(self._key, self._settings)
            except RefusalError:
                raise
            except _CANNOT_BE_FUSED as error:
                program.refusal = error.with_traceback(None)
        return program.kernel

    def explained(self) -> Any:
        """How a kernel would run it, or None. Calls still choose for themselves whether to make one."""
        program, known = self.program, self.program.kernel
        kernel, program.kernel = self.kernel(), known
        return kernel and kernel.explain(self._batch, self._origins)

    def _by_kernel(self, kernel: Kernel) -> None:
        self._batch.begun = kernel.bound(self._batch, self._origins)
        self._began = pace.clock()
        self._batch.run(self._batch.begun)
        self._settle()

    def _settle(self) -> None:
        if self._batch.tape is not None:
            self._batch.tape.settle(self.program.note_backward)

    def _is_worth_own_kernel(self) -> bool:
        program, family = self.program, self.program.family
        if program.is_compiling or program.has_no_kernel or family.is_slower:
            return False
        if program.is_huge:
            return True
        if program.work * program.plain < _LEAST_RUN_SECONDS:
            return False
        is_symbolic = family.keys >= _KEYS_BEFORE_SYMBOLIC
        return (
            program.runs > (_RUNS_BEFORE_OWN_KERNEL if is_symbolic else 1)
            and program.plain_seconds >= _LEAST_PLAIN_SECONDS
        )

    @property
    def _compile(self) -> Callable[[], None]:
        return functools.partial(_compile, self.program, self._key, self._settings)

    def _by_symbolic(self, account: Account | None) -> bool:
        """Whether a symbolic kernel has run. Without an account, one is made at once."""
        key, family = self._key, self.program.family
        tape = self._batch.tape
        if not can_be_symbolic(key) or (tape is not None and (tape.is_tracked or not tape.on_host)):
            return False
        sizes = key.sizes()
        for symbolic in family.symbolic_kernels:
            if (instance := symbolic.instance(sizes)) is not None:
                arrays = symbolic.arrays(key, self._batch, self._origins)
                if self._by_recipe(symbolic, instance, arrays):
                    return True
                work = None if family.is_compiling else symbolic.preparation(instance, *arrays, self._settings)
                break
        else:
            may_try = family.tries < min(_SYMBOLIC_PER_FAMILY, 2 + 2 * len(family.symbolic_kernels))
            work = functools.partial(_add_symbolic, family, key) if may_try else None
        if work is None:
            return False
        if account is None:
            work()
            return self._by_symbolic_as_made(sizes)
        if not family.is_compiling and family.plain_seconds >= _LEAST_PLAIN_SECONDS:
            self._start(family, work, account)
        return False

    def _by_symbolic_as_made(self, sizes: Sequence[Any]) -> bool:
        for symbolic in self.program.family.symbolic_kernels:
            if (instance := symbolic.instance(sizes)) is not None:
                return self._by_recipe(symbolic, instance, symbolic.arrays(self._key, self._batch, self._origins))
        return False

    def _by_recipe(self, symbolic: SymbolicKernel, instance: Any, arrays: tuple[list[Any], list[Any]]) -> bool:
        self._began = pace.clock()
        if not self._batch.run(symbolic.run, instance, *arrays, self._settings):
            return False
        self._batch.begun = list
        self._settle()
        return True

    def _start(self, timing: Timing, work: Callable[[], object], account: Account) -> None:
        """Compiling holds up this thread even from another, so a call that is likely to gain waits a little."""
        program, funds = self.program, account.pace
        is_huge = program.is_huge
        is_promising = timing is program and len(self._key.lines) > 1 and program.plain_seconds > _PROMISING_SECONDS
        if not (is_huge or warmup.is_compiler_ready() or timing.plain_seconds > _FIRST_PER_LINE * len(self._key.lines)):
            return
        if account.is_cut_short and not is_huge:
            return
        rate = _SECONDS_PER_BYTE if program.family.plain == math.inf else program.family.plain
        advance = _ADVANCED_SHARE * account.flushes_ahead * program.work * rate * (len(self._key.lines) > 1)
        if not (account.has_funds or is_huge or advance > _LONGEST_WAIT or (is_promising and account.has_credit)):
            return

        def compile_and_forgive() -> None:
            work()
            if timing is program and program.kernel is not None:  # what was lost without it says nothing now
                funds.debt, funds.plain_calls_due = min(funds.debt, 0.0), 0

        # PyTorch's threads wait for each other, so one that must share its core holds up all.
        is_in_the_way = self._batch.tape is not None
        timing.task = paid_task(compile_and_forgive, account, is_in_the_way=is_in_the_way, advance=advance)
        wait = _LONGEST_WAIT if is_in_the_way else min(_RUNS_WORTH_WAITING * program.work * rate, _LONGEST_WAIT)
        wait_for(timing.task, account, program.work * rate if is_huge else wait)


def paid_task(work: Callable[[], object], account: Account, *, is_in_the_way: bool, advance: float = 0.0) -> Task:
    """A compile in the background. Funds pay for its whole time if it `is_in_the_way`, or else while it has the GIL."""
    spent, funds = time.thread_time if is_in_the_way else held_seconds, account.pace

    def paid_for() -> None:
        start, thread_start = spent(), time.thread_time()
        try:
            work()
        finally:
            funds.funds -= spent() - start
            funds.compile_seconds += time.thread_time() - thread_start

    if not warmup.is_compiler_ready():  # by itself, since a task that has taken long is slowed down
        Task(warmup.can_compile)
    return Task(paid_for, functools.partial(funds.sleep_per_work, advance))


def wait_for(task: Task, account: Account, seconds: float = _LONGEST_WAIT) -> None:
    start = pace.clock()
    task.wait(seconds)
    account.leave_out(pace.clock() - start)


def _compile(program: Program, key: Key, settings: Settings) -> None:
    with warmup.compiling("now"):
        kernel = Kernel(key, settings)
        if kernel.compile():
            program.kernel = kernel


def _add_symbolic(family: Family, key: Key) -> None:
    family.tries += 1
    try:
        family.symbolic_kernels = [*family.symbolic_kernels, SymbolicKernel(key)]
    except _CANNOT_BE_FUSED:
        return
