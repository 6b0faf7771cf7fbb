"""What passes between a captured call and the capture of one array library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from restride.frontend.log.log import Log
from restride.frontend.log.pace import Account

LARGE = 1 << 15
"""The elements from which a line of the log costs less than the operation that it stands for."""
LARGE_IF_SPARSE = LARGE // 8
MOST_PARTS = 512
"""A join of more arrays takes longer to look at and to compile than its kernel would save."""
_LINE_BYTES = 64


def is_large(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A plane across the last axis costs a cache line for each element, and so counts sooner."""
    size = math.prod(shape)
    return size >= LARGE or (size >= LARGE_IF_SPARSE and min(map(abs, strides)) >= _LINE_BYTES)


class Host(Protocol):
    """With `is_forced`, work on the call's arguments is put off whatever its size."""

    log: Log
    account: Account
    is_forced: bool
    is_explaining: bool
    has_large_work: bool
    rehearse: Callable[[object, int, Callable[[], float], Callable[[], list[float]]], None] | None
    """Set where the call only measures. It takes a name for some work, its amount, what runs it in its library and
    gives the time, and what gives the times of a kernel."""

    def expose(self) -> None:
        """Flush, since code that cannot be seen is about to run."""

    def invoke(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call as the captured code would."""

    def note_break(self, function: Any, reason: str) -> None:
        """Raises FusionError under `strict`."""

    def stop(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None, *, may_raise: bool = False
    ) -> Any:
        """Let a call run as it is, on finished arrays. Gives its result or `RUN`.

        With a `reason` that is a break. If it `may_raise`, the call's own error comes first.
        """
