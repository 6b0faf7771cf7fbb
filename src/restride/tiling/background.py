"""Reading ahead and writing behind, so that storage works while the model runs."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

QUEUE_BYTES = 16 << 20
_MOST_AHEAD = 64

# Handing a call to a thread costs about a tenth of a millisecond, so storage that is quicker is called directly.
_SLOW_SECONDS_EACH, _SLOW_SECONDS_IN_ALL = 3e-4, 1e-2
_LARGE_WRITE_BYTES = 1 << 19  # no storage takes this much more quickly

Item = TypeVar("Item")
Result = TypeVar("Result")


class Lane:
    """Runs calls to storage in order, holding `lock`: in the caller's thread at first, and in its own once they prove
    slow or large. After a call fails, no later one runs."""

    def __init__(self, lock: AbstractContextManager[Any], may_use_thread: bool, cleanup: ExitStack) -> None:
        self.lock, self._may_use_thread, self._cleanup = lock, may_use_thread, cleanup
        self._executor: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._pending_bytes = self._calls = 0
        self._seconds = self._longest = 0.0
        self._failure: BaseException | None = None

    def ahead(self, read: Callable[[Item], Result], items: Iterable[Item], size: int) -> Iterator[Result]:
        """What `read` gives for each item, which is about `size` bytes."""
        depth = min(max(QUEUE_BYTES // max(size, 1), 1), _MOST_AHEAD)
        waiting: deque[Future[Result]] = deque()
        for item in items:
            if self._executor is None:
                yield self._timed(read, item)
                continue
            waiting.append(self._executor.submit(contextvars.copy_context().run, self._run, read, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def behind(self, write: Callable[[], None], size: int) -> None:
        """Run `write` sooner or later. It holds `size` bytes until then. An earlier one's error is raised here."""
        if size >= _LARGE_WRITE_BYTES:
            self._start_thread()
        if self._executor is None:
            self._timed(write)
            return
        while self._pending and (self._pending[0][0].done() or (size and self._pending_bytes > QUEUE_BYTES)):
            self._wait_for_one()
        self._pending.append((self._executor.submit(contextvars.copy_context().run, self._run, write), size))
        self._pending_bytes += size

    def wait(self) -> None:
        while self._pending:
            self._wait_for_one()

    def _wait_for_one(self) -> None:
        future, size = self._pending.popleft()
        self._pending_bytes -= size
        future.result()

    def _timed(self, function: Callable[..., Result], *args: object) -> Result:
        start = time.perf_counter()
        result = self._run(function, *args)
        seconds = time.perf_counter() - start
        self._calls, self._seconds, self._longest = (
            self._calls + 1,
            self._seconds + seconds,
            max(self._longest, seconds),
        )
        usual = self._seconds - self._longest  # one call may have met a compiler, or the garbage collector
        if usual >= max(_SLOW_SECONDS_IN_ALL, _SLOW_SECONDS_EACH * self._calls):
            self._start_thread()
        return result

    def _start_thread(self) -> None:
        if self._may_use_thread and self._executor is None:
            self._executor = ThreadPoolExecutor(1, "restride-storage")
            self._cleanup.callback(self._executor.shutdown, cancel_futures=True)

    def _run(self, function: Callable[..., Result], *args: object) -> Result:
        if self._failure is not None:
            raise self._failure
        try:
            with self.lock:
                return function(*args)
        except BaseException as error:
            self._failure = error
            raise
