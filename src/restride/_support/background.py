"""One thread that plans and compiles while calls go on without it."""

from __future__ import annotations

import atexit
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from restride._support.system import at_fork, usable_cpus

busy = threading.RLock()
"""Held while a task runs. `fork` and exit wait for it, so that no import or compile is left half done."""

importing = threading.RLock()
"""Held by a late import in any thread, which `fork` waits for too."""

fork_waits_for: list[threading.RLock] = []
"""Further locks, in the order in which they are taken.

A module that a task imports cannot have hooks of its own for this: if `fork` is already waiting, it runs only the
hooks that come after it.
"""

_FULL_SPEED_FOR, _SLICE, _LONGEST_TASK = 0.2, 0.004, 3.0
SLEEP_PER_WORK = 10.0

_held: list[threading.RLock] = []
_tasks: deque[Task] = deque()
_worker: threading.Thread | None = None
_starting = threading.Lock()


class GivenUpError(Exception):
    """A task has taken too long, or the process is ending or forking."""


class _Running(threading.local):
    """This thread's time when its task began and when it last made way for others, and what held up none of them."""

    began: float | None = None
    paused = excused = 0.0
    sleep_per_work: Callable[[float], float] | None = None


_running = _Running()
_wanted_elsewhere = threading.Event()


def held_seconds() -> float:
    """A clock of the time for which this thread has kept others from running."""
    return time.thread_time() - _running.excused


@contextmanager
def without_gil() -> Iterator[None]:
    """Around compiled code that lets Python run meanwhile."""
    start = time.thread_time()
    yield
    _running.excused += (time.thread_time() - start) * (usable_cpus() > 1)


def checkpoint() -> None:
    """For long work that a task may do. Python code holds up all other threads, so after a while it mostly sleeps."""
    if _running.began is None:
        return
    now = held_seconds()
    if now - _running.began > _LONGEST_TASK or _wanted_elsewhere.is_set():
        raise GivenUpError
    if now - _running.began < _FULL_SPEED_FOR:
        _running.paused = now
    elif now - _running.paused > _SLICE:
        factor = SLEEP_PER_WORK if _running.sleep_per_work is None else _running.sleep_per_work(now - _running.began)
        _wanted_elsewhere.wait((now - _running.paused) * factor)
        _running.paused = now


class Task:
    """Work that may be left undone, since whoever needs its result would do it again. It has the caller's settings.

    `sleep_per_work` is asked with the seconds that it has taken, and says how many it sleeps for each further one.
    """

    def __init__(self, work: Callable[[], object], sleep_per_work: Callable[[float], float] | None = None) -> None:
        self._sleep_per_work = sleep_per_work
        self._work: Callable[[], object] | None = work
        self._context = contextvars.copy_context()
        self._done = threading.Event()
        self.error: Exception | None = None
        self.was_interrupted = False
        _tasks.append(self)
        _keep_working()

    def wait(self, seconds: float = 0.0) -> bool:
        """Whether the work is done, within that time."""
        if not self._done.is_set():
            _keep_working()  # a forked process has the tasks, but not the thread
        return self._done.wait(seconds) if seconds > 0 else self._done.is_set()

    def _run(self) -> None:
        work, self._work = self._work, None
        _running.began, _running.sleep_per_work = held_seconds(), self._sleep_per_work
        try:
            if work is not None:
                self._context.run(work)
        except Exception as error:
            self.error = error.with_traceback(None)
            self.was_interrupted = _wanted_elsewhere.is_set()
        self._sleep_per_work = _running.sleep_per_work = None
        self._done.set()


def _keep_working() -> None:
    global _worker
    with _starting:
        if _worker is None and _tasks:
            _worker = threading.Thread(target=_work, name="restride compiler", daemon=True)
            _worker.start()


def _work() -> None:
    global _worker
    while True:
        with busy:
            with _starting:
                if not _tasks:
                    _worker = None
                    return
                task = _tasks.popleft()
            task._run()


def _pause() -> None:
    _wanted_elsewhere.set()
    busy.acquire()  # in this order, since a task may import
    _wanted_elsewhere.clear()
    importing.acquire()
    _held[:] = fork_waits_for
    for lock in _held:
        lock.acquire()


def _resume() -> None:
    while _held:
        _held.pop().release()
    importing.release()
    busy.release()


def _in_child() -> None:
    global _worker, _starting
    _worker, _starting = None, threading.Lock()
    _resume()


@atexit.register
def _finish() -> None:
    with _starting:
        _tasks.clear()
    _wanted_elsewhere.set()
    with busy:
        pass


at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)
