"""A program: fused segments and calls into other libraries, in order, which pass arrays through numbered registers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from restride.graph import Cast, Concat, Map, walk
from restride.runtime.explanation import Explanation
from restride.runtime.segment import Segment

RunSegment: TypeAlias = Callable[[Segment, Sequence[Any], Sequence[Any] | None], list[Any]]
"""Like `Segment.run`. A framework that takes part in the call, as for gradients, comes in here."""

_NODES_OF_SHORT_SEGMENT = 30


class Break(NamedTuple):
    """A step of a user's function that is not fused, and where it stands."""

    operation: str
    reason: str
    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.operation} at {self.filename}:{self.line} {self.reason}"


class Fusion(NamedTuple):
    """A segment whose inputs are the registers `reads`, and whose outputs go to `writes`.

    An output whose entry in `targets` is a register is written into the array there. The others are new arrays.
    """

    segment: Segment
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    targets: tuple[int | None, ...] = ()

    def outs(self, registers: Sequence[Any], into: Mapping[int, Any]) -> list[Any] | None:
        if self.targets:
            return [None if target is None else registers[target] for target in self.targets]
        return [into.get(register) for register in self.writes] if into.keys() & self.writes else None

    def arrays(self, registers: Sequence[Any]) -> list[Any]:
        return [*[registers[register] for register in self.reads], *self.segment.held]


class Call(NamedTuple):
    """A call into another library. `function` takes the arrays in `reads`, and gives those for `writes` and an outcome.

    The outcome is all else that later steps were built on, such as a shape or the way that a branch went. The program
    holds only while that equals `outcome`. A call with no `cause` is housekeeping, such as taking a view.
    """

    function: Callable[..., tuple[Sequence[Any], object]]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    outcome: object = None
    cause: Break | None = None


Step: TypeAlias = Fusion | Call


class DivergedError(Exception):
    """The data took another way than the program's. `outcomes` are those of its calls so far."""

    def __init__(self, outcomes: list[object]) -> None:
        self.outcomes = outcomes


class Program:
    """The arguments are in the first registers, and `results` names those that the caller gets."""

    pays = True
    """Whether it may be faster than the function that it was traced from."""

    def __init__(self, steps: Sequence[Step], registers: int, results: Sequence[int]) -> None:
        self.steps, self.results = list(steps), list(results)
        calls = [step for step in steps if isinstance(step, Call)]
        self.outcomes = [call.outcome for call in calls]
        self.breaks = [call.cause for call in calls if call.cause is not None]
        self._registers = registers
        self._last_fusion = max((at for at, step in enumerate(steps) if isinstance(step, Fusion)), default=-1)
        last_use = {register: at for at, step in enumerate(steps) for register in _used_by(step)}
        self._freed: list[list[int]] = [[] for _ in steps]
        for register in last_use.keys() - set(results):
            self._freed[last_use[register]].append(register)

    @property
    def makes_results_last(self) -> bool:
        """Whether the last step is a segment that makes every result and nothing else, and so can fill `out=`."""
        last = self.steps[-1] if self.steps else None
        return isinstance(last, Fusion) and not last.targets and list(last.writes) == self.results

    @property
    def largest_value_bytes(self) -> int:
        """The most that a library which runs step by step would compute at once."""
        outputs = [output for step in self.steps if isinstance(step, Fusion) for output in step.segment.outputs]
        computed = [node for node in walk(outputs) if isinstance(node, Map | Cast | Concat)]
        sizes = [math.prod(node.shape) * node.dtype.itemsize for node in computed]
        return max([size for size in sizes if isinstance(size, int)], default=0)

    @property
    def compiles(self) -> float:
        """The work of planning and compiling it, counted in short segments."""
        segments = [step.segment for step in self.steps if isinstance(step, Fusion)]
        return sum([max(len(walk(segment.outputs)) / _NODES_OF_SHORT_SEGMENT, 1) for segment in segments])

    @property
    def holds_other_arrays(self) -> bool:
        """Whether a segment reads an array of a library other than NumPy that is not an argument."""
        held = [array for step in self.steps if isinstance(step, Fusion) for array in step.segment.held]
        return not all(isinstance(array, np.ndarray) for array in held)

    def run(
        self, arrays: Sequence[Any], run_segment: RunSegment, outs: Sequence[Any] = (), start: int = 0
    ) -> list[Any]:
        """The results. `outs` needs `makes_results_last`. To `start` at a later step, `arrays` holds the registers."""
        registers, into = self._loaded(arrays), dict(zip(self.results, outs))
        for position in range(start, len(self.steps)):
            self._advance(position, registers, run_segment, into)
        return [registers[register] for register in self.results]

    def explain(
        self, arrays: Sequence[Any], run_segment: RunSegment, outs: Sequence[Any] = (), start: int = 0
    ) -> list[Explanation]:
        """How each segment would run. The steps before the last one do run, since that needs their results."""
        registers, into, parts = self._loaded(arrays), dict(zip(self.results, outs)), []
        for position, step in enumerate(self.steps[: self._last_fusion + 1]):
            if isinstance(step, Fusion):
                parts.append(step.segment.explain(step.arrays(registers), step.outs(registers, into)))
            if start <= position < self._last_fusion:
                self._advance(position, registers, run_segment, into)
        return parts

    def _loaded(self, arrays: Sequence[Any]) -> list[Any]:
        return [*arrays, *[None] * (self._registers - len(arrays))]

    def _advance(self, position: int, registers: list[Any], run_segment: RunSegment, into: Mapping[int, Any]) -> None:
        step = self.steps[position]
        made: Sequence[Any]
        if isinstance(step, Fusion):
            made = run_segment(step.segment, step.arrays(registers), step.outs(registers, into))
        else:
            made, outcome = step.function(*[registers[register] for register in step.reads])
            if outcome != step.outcome:
                raise DivergedError([*[s.outcome for s in self.steps[:position] if isinstance(s, Call)], outcome])
        for register, array in zip(step.writes, made):
            registers[register] = array
        for register in self._freed[position]:
            registers[register] = None


def _used_by(step: Step) -> list[int]:
    targets = step.targets if isinstance(step, Fusion) else ()
    return [*step.reads, *step.writes, *[target for target in targets if target is not None]]
