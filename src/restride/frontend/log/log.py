"""The lines that one call has put off, and the memory that each reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from restride.frontend.log import signals
from restride.frontend.log.lines import Line, lines_of
from restride.frontend.log.memories import Memory, OutsideMemory, OversizedMemory, extent_of
from restride.frontend.log.replay import Batch

MOST_LINES = 1024
_MOST_BYTES_KEPT_ALIVE = 48 << 20


class Log:
    """`flat` has the lines. `by_owner` finds a memory by the identity of its owner, which may since have died.

    `blanks` describes the late memories that are no line's result. `total` counts the lines of the whole call,
    and the log is full once that reaches `limit`.
    """

    work = 0
    """The bytes that a library would move for its lines, where that library counts them."""
    total = _first = _held_bytes = 0
    limit = MOST_LINES
    carried = 0
    """So many of its memories come from earlier turns of a long loop."""
    tape: Any = None
    _parsed: tuple[list[Any], int, int, list[Line]] | None = None
    finalized_later: Sequence[Any] = ()
    """Objects whose finalizers must wait for the flush."""
    writes_outside = has_borrowed = has_selections = has_oversized = False
    has_scalars = False
    """Whether something late may be taken for an index."""
    quiet_state: object = None
    """A state of the library in which no floating-point error is heard. Nothing but a flush can make that untrue."""

    def __init__(self, run: Callable[[Batch], None]) -> None:
        self._run = run
        self.flat: list[Any] = []
        self.memories: list[Memory] = []
        self.constants: list[Any] = []
        self.blanks: list[object] = []
        self.by_owner: dict[int, Memory] = {}

    @property
    def count(self) -> int:
        return self.total - self._first

    def lines(self) -> list[Line]:
        """Only those that were added since the last time are taken apart."""
        flat, words, constants, lines = (
            self._parsed if self._parsed and self._parsed[0] is self.flat else (self.flat, 0, 0, [])
        )
        lines = lines + lines_of(flat[words:], self.memories, self.constants[constants:])[0]
        self._parsed = flat, len(flat), len(self.constants), lines
        return lines

    def memory_of(self, owner: Any) -> Memory | None:
        memory = self.by_owner.get(id(owner))
        return None if memory is None or (memory.is_weak and memory.owner() is not owner) else memory

    def may_write(self, memory: Memory | None) -> bool:
        """Whether a write can wait. None is for memory from outside that the log has not met.

        A signal's handler must find such memory as the plain call has it. Installing one flushes, so a log asks once.
        """
        return self.writes_outside or (memory is not None and memory.is_late) or not signals.may_reach_arrays()

    def add_memory(self, memory: Memory, identity: int) -> Memory:
        self.memories.append(memory)
        self.by_owner[identity] = memory
        return memory

    def note_held(self, size: int) -> None:
        """A log must not keep much alive that the plain code would have freed."""
        self._held_bytes += size
        if self._held_bytes > _MOST_BYTES_KEPT_ALIVE:
            orphans = [
                memory.extent for memory in self.memories if isinstance(memory, OutsideMemory) and memory.is_orphan
            ]
            if sum([high - low for low, high in orphans]) > _MOST_BYTES_KEPT_ALIVE:
                self.limit = self.total
            self._held_bytes = _MOST_BYTES_KEPT_ALIVE // 2

    def add(self, line: list[Any], constants: list[Any]) -> None:
        """No handler of a signal can run between these statements."""
        self.flat += line
        self.constants += constants
        self.total += 1

    def flush(self, *, only_plans: bool = False) -> None:
        """Fill the results that are alive, and make the writes."""
        if not self.memories:
            self.tape = None  # it knows the library's modes, which may change next
            return
        batch = Batch(self.flat, self.memories, self.constants, self.blanks)
        batch.tape = self.tape
        unfilled = _drop_oversized(batch) if self.has_oversized and not only_plans else None
        rest = batch.split_at_selections() if self.has_selections else None
        try:
            if batch.flat:
                self._run(batch)
            if rest:
                rest.finish()
        except BaseException:  # a signal's handler may raise anywhere, and the function may then go on
            for each in filter(None, (batch, rest)):
                each.finish()
            raise
        finally:
            self.flat, self.memories, self.constants, self.blanks, self.by_owner = [], [], [], [], {}
            self.tape = self.tape and self.tape.close()
            self._first, self.limit, self._held_bytes, self.quiet_state = self.total, self.total + MOST_LINES, 0, None
            self.writes_outside = self.has_borrowed = self.has_selections = self.has_oversized = self.has_scalars = (
                False
            )
            self.finalized_later, self.work, self.carried, self._parsed = (), 0, 0, None
        if unfilled is not None:
            shape, _, dtype = layout = unfilled.layout
            raise MemoryError(f"cannot allocate {extent_of(0, layout)[1]:,} bytes for a {dtype} array of shape {shape}")


def _drop_oversized(batch: Batch) -> Memory | None:
    """A result that is alive but cannot exist, if there is one."""
    found = [each for each in batch.memories if type(each) is OversizedMemory and batch.alive[each.index] is not None]
    for memory in found:
        batch.alive[memory.index] = None
    return next(iter(found), None)
