"""What is known of the calls of one signature, and how `explain` puts the way that they go."""

from collections.abc import Callable
from typing import Any, NamedTuple

from restride._support.background import Task
from restride.frontend.families import Match
from restride.frontend.following import Trace
from restride.frontend.pacing import Timing
from restride.frontend.structure import Arguments
from restride.runtime.program import Break

HUGE_BYTES = 512 << 20  # so much takes longer than any compile, and the plain function's temporaries may not fit
LARGE_BYTES = 1 << 20


class Obstacle(NamedTuple):
    """Why calls run plain, for as long as the state that led there `holds`."""

    cause: Break
    holds: Callable[[], bool]


class Signature:
    """What is known of calls whose arguments are alike. The trace that was used last comes first."""

    def __init__(self, arguments: Arguments) -> None:
        self.traces: list[Trace] = []
        self.obstacle: Obstacle | None = None
        self.timing, self.calls = Timing(), 0
        self.compiling: Task | None = None
        self.awaits_compile = False
        """Whether its trace is compiled only when a later call can pay. Sizes that never repeat would do so in vain."""
        self.size = sum([getattr(array, "nbytes", 0) for array in arguments.arrays])
        self.must_fuse = self.size >= HUGE_BYTES
        self.direct: tuple[Trace, object, Callable[..., Any]] | None = None
        """A direct call, after the trace and the settings that it is for."""
        self._objects = arguments.objects  # the key names these by identity


def way_in_family(match: Match, signature: Signature, may_choose: bool) -> str:
    timing = match.family.timings.get(signature.size.bit_length())
    if may_choose and timing is not None and timing.is_slower:
        return "one trace serves many sizes, but calls of this size run as the plain function, which measured faster"
    if may_choose and (timing is None or not timing.trials):
        return "one trace serves many sizes, and calls run as the plain function until its plan is compiled"
    return "one trace serves many sizes and scalars, these among them"


def way(signature: Signature) -> str:
    """Why the next call would run plain, if it would."""
    timing = signature.timing
    if signature.awaits_compile:
        return "calls run as the plain function until these sizes repeat enough to pay for a compile"
    if not signature.traces:
        return "" if signature.size >= LARGE_BYTES else "small calls run as the plain function until they repeat"
    if signature.compiling is not None and not signature.compiling.wait():
        return "calls run as the plain function while this is compiled"
    if not signature.traces[0].program.pays:
        return "calls run as the plain function, since no group of its operators would gain"
    if timing.is_slower:
        return (
            f"calls run as the plain function, which took {timing.plain * 1e6:.0f} us against {timing.fused * 1e6:.0f}"
        )
    return ""
