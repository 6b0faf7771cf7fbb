"""Where the time of fused calls has gone."""

from __future__ import annotations

from restride.frontend.breaks import Break


class Tally:
    """Of one call.

    `kernels` and `replays` count the flushes that a kernel has run, and those that were run by their library.
    """

    kernels = replays = 0
    kernel_seconds = compile_seconds = 0.0

    def note_kernel(self, seconds: float) -> None:
        self.kernels += 1
        self.kernel_seconds += seconds


class DetailedTally(Tally):
    """One that a report will read. `inner` has a name and a count for each fused callable that was part of the call."""

    def __init__(self, *, must_capture: bool = False) -> None:
        self.must_capture, self.is_chunked = must_capture, False
        self.breaks: dict[Break, tuple[int, float]] = {}
        self.inner: dict[object, tuple[str, int]] = {}

    def note_break(self, found: Break, seconds: float, count: int = 1) -> None:
        known_count, known_seconds = self.breaks.get(found, (0, 0.0))
        self.breaks[found] = known_count + count, known_seconds + seconds
