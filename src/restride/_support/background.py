"""One thread that plans and compiles while calls go on without it."""

from __future__ import annotations

import atexit
import contextvars
import threading
from collections import deque
from collections.abc import Callable

from restride._support.system import at_fork

busy = threading.RLock()
"""Held while a task runs. `fork` and exit wait for it, so that no import or compile is left half done."""

importing = threading.RLock()
"""Held by a late import in any thread, which `fork` waits for too."""

fork_waits_for: list[threading.RLock] = []
"""Further locks, in the order in which they are taken.

A module that a task imports cannot have hooks of its own for this: if `fork` is already waiting, it runs only the
hooks that come after it.
"""

_held: list[threading.RLock] = []
_tasks: deque[Task] = deque()
_worker: threading.Thread | None = None
_starting = threading.Lock()


class Task:
    """Work that may be left undone, since whoever needs its result would do it again. It has the caller's settings."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._context = contextvars.copy_context()
        self._done = threading.Event()
        self.error: Exception | None = None
        _tasks.append(self)
        _keep_working()

    def wait(self, seconds: float = 0.0) -> bool:
        """Whether the work is done, within that time."""
        if not self._done.is_set():
            _keep_working()  # a forked process has the tasks, but not the thread
        return self._done.wait(seconds) if seconds > 0 else self._done.is_set()

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            if work is not None:
                self._context.run(work)
        except Exception as error:
            self.error = error.with_traceback(None)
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
    busy.acquire()  # in this order, since a task may import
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
    with busy:
        pass


at_fork(before=_pause, after_in_parent=_resume, after_in_child=_in_child)
