"""Building a program while a function is traced on real data.

Nodes cost nothing until their values are needed. At a break, a segment is closed and run, and the other library is
called. Its results are the sources of the next segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from restride import targets
from restride.arrays import describe
from restride.frontend.variation import Variation
from restride.graph import Node, Reduce, Source, unknowns
from restride.runtime import Segment
from restride.runtime.program import Break, Call, Fusion, Program, Step


class OuterTensorError(Exception):
    """A call involves a tensor from outside, so it has no program of its own, and joins that tensor's graph."""


class OutOfTime(BaseException):
    """Ends a trace that would take longer than it may."""


class Recorder:
    """`arrays` holds each register's array for the call that is being traced, or None until its step has run."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arrays, self.arguments = list(arguments), len(arguments)
        self.steps: list[Step] = []
        self.steps_run = 0
        self.frozen = True
        """Whether the data that segments hold never changes."""
        self.repeatable = False
        """Whether every call must give the same bits, whichever backend is the quickest to start."""
        self.may_run = True
        """Whether a break may have segments planned and run for it."""
        self.is_kept = True
        """Whether the program may run again. Otherwise the trace is only for its warnings."""
        self.variation: Variation | None = None
        self._sources: dict[int, Source] = {}
        self._registers: dict[Node, int] = {}

    @property
    def is_symbolic(self) -> bool:
        """Whether the function runs on symbolic numbers."""
        return self.variation is not None and not self.variation.is_check

    def source(self, register: int) -> Source:
        """The node that reads a register whose array is there."""
        if register not in self._sources:
            shape, dtype = describe(self.arrays[register])
            self._sources[register] = Source((), self.layout_of(register)[0] if self.variation else shape, dtype)
            self._registers[self._sources[register]] = register
        return self._sources[register]

    def layout_of(self, register: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides of a register's NumPy array."""
        if self.variation and register < self.arguments:
            return self.variation.layouts[register]
        return self.arrays[register].shape, self.arrays[register].strides

    def register_of(self, node: Node) -> int | None:
        """The register that holds a node's values, if one does."""
        return self._registers.get(node)

    def compute(self, nodes: Sequence[Node]) -> list[int]:
        """A register for each node. Those that none holds yet are computed now, and later segments read them."""
        missing = [node for node in dict.fromkeys(nodes) if node not in self._registers]
        if missing:
            # A total is small beside its work, and what follows a branch often reads it again.
            behind = [node for node in self._pending(missing) if isinstance(node, Reduce) and node not in missing]
            missing += [node for node in behind if set(node.shape) <= {1} and node not in self._registers]
            registers = self.fuse(missing)
            self.catch_up()
            self._registers.update(zip(missing, registers))
        return [self._registers[node] for node in nodes]

    def fuse(self, nodes: Sequence[Node], into: Sequence[int | None] = ()) -> list[int]:
        """Add a segment, which runs later. A node gets a new array, or is written into the register in `into`."""
        outputs = self._cut(nodes)
        inputs = [source for source in unknowns(outputs)[0] if source.data is None]
        inputs.sort(key=lambda source: self._registers.get(source, -1))
        if not all(source in self._registers for source in inputs):
            raise OuterTensorError
        segment = Segment(outputs, inputs, frozen=self.frozen, repeatable=self.repeatable)
        reads, writes = tuple(self._registers[source] for source in inputs), self._new_registers(len(nodes))
        self.steps.append(Fusion(segment, reads, writes, tuple(into) if any(r is not None for r in into) else ()))
        return list(writes)

    def call(
        self, function: Callable[..., tuple[Sequence[Any], object]], reads: Sequence[int], cause: Break | None = None
    ) -> list[int]:
        """Make a `Call` now, and record it with its outcome. Gives the registers of its arrays."""
        self.catch_up()
        arrays, outcome = function(*[self.arrays[register] for register in reads])
        writes = self.call_later(function, reads, len(arrays), outcome, cause)
        self.arrays[len(self.arrays) - len(arrays) :] = arrays
        self.steps_run = len(self.steps)
        return writes

    def call_later(
        self,
        function: Callable[..., tuple[Sequence[Any], object]],
        reads: Sequence[int],
        count: int,
        outcome: object = None,
        cause: Break | None = None,
    ) -> list[int]:
        """Add a `Call` that gives `count` arrays, and whose outcome is known."""
        writes = self._new_registers(count)
        self.steps.append(Call(function, tuple(reads), writes, outcome, cause))
        return list(writes)

    def catch_up(self) -> None:
        """Run the steps that have not run."""
        everything = range(len(self.arrays))
        if self.steps_run < len(self.steps):
            if not self.may_run:
                raise OutOfTime
            rest = Program(self.steps[self.steps_run :], len(everything), everything)
            self.arrays, self.steps_run = rest.run(self.arrays, targets.run), len(self.steps)

    def program(self, results: Sequence[int]) -> Program:
        return Program(self.steps, len(self.arrays), results)

    def _new_registers(self, count: int) -> tuple[int, ...]:
        self.arrays += [None] * count
        return tuple(range(len(self.arrays) - count, len(self.arrays)))

    def _pending(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes behind `nodes`, each after its operands, up to and with those that registers hold."""
        order: dict[Node, None] = {}
        stack = list(nodes)
        while stack:
            waiting = [] if stack[-1] in self._registers else [o for o in stack[-1].operands if o not in order]
            if waiting:
                stack += waiting
            else:
                order[stack.pop()] = None
        return list(order)

    def _cut(self, nodes: Sequence[Node]) -> list[Node]:
        """The same values, with a source in the place of each node that is computed already."""
        new: dict[Node, Node] = {}
        for node in self._pending(nodes):
            if node in self._registers:
                new[node] = self.source(self._registers[node])
            else:
                operands = tuple([new[operand] for operand in node.operands])
                new[node] = node if operands == node.operands else replace(node, operands=operands)
        return [new[node] for node in nodes]
