"""Running the function on several batches at once."""

import contextvars
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, cleanup: ExitStack
) -> Iterator[Result]:
    """`map`, on that many threads. None starts again until its last result has been used, so it may reuse a buffer."""
    if workers == 1:
        yield from map(function, items)
        return
    threads = [cleanup.enter_context(ThreadPoolExecutor(1, "restride-tiles")) for _ in range(workers)]
    call = _under_the_callers_modes(function)
    running: deque[Future[Result]] = deque()
    for item, thread in zip(items, itertools.cycle(threads)):
        if len(running) == workers:
            yield running.popleft().result()
        running.append(thread.submit(contextvars.copy_context().run, call, item))
    while running:
        yield running.popleft().result()


def _under_the_callers_modes(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """PyTorch keeps `no_grad`, `inference_mode`, `autocast` and the current stream for each thread."""
    torch = sys.modules.get("torch")
    if torch is None:
        return function
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def call(item: Item) -> Result:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(inference))
            modes.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts.items():
                modes.enter_context(torch.autocast(kind, dtype))
            if stream is not None:
                modes.enter_context(torch.cuda.device(stream.device))
                modes.enter_context(torch.cuda.stream(stream))
            return function(item)

    return call
