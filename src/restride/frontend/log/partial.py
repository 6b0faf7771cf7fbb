"""Finishing one late array while the rest of the log waits, so that a question about it leaves other work fused."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from restride.frontend.log.lines import CONSTANT, Line
from restride.frontend.log.log import Log
from restride.frontend.log.memories import Constant, LateMemory, Memory, OutsideMemory
from restride.frontend.log.replay import Batch


def finish(log: Log, wanted: Memory, run: Callable[[Batch], None]) -> None:
    """Runs the lines that it depends on. Where those cannot be set apart, that is a flush."""
    lines = log.lines()
    is_needed = _needed(lines, wanted)
    first, rest = ([line for line, flag in zip(lines, is_needed) if flag is side] for side in (True, False))
    written = {memory for line in first for memory in line.written}
    is_usual = log.tape is None and not (log.has_selections or log.has_borrowed or log.has_oversized)
    if not (is_usual and first and rest) or any(type(memory) is not LateMemory for memory in written):
        log.flush()
        return
    # Only late arrays are written, from their first line on. So if the run is cut short, the log can begin again.
    copies = [copy.copy(memory) for memory in log.memories]
    flat, constants = _flat(first)
    batch = Batch(flat, copies, constants, log.blanks)
    kept = written & {memory for line in rest for memory in line.memories}
    for at in [memory.index for memory in kept if batch.alive[memory.index] is None]:
        copies[at].allocate()
        batch.alive[at] = copies[at].owner
    run(batch)

    memories = [*log.memories]
    by_owner = {key: memory for key, memory in log.by_owner.items() if memory not in written}
    for at in [memory.index for memory in kept]:
        owner, done = batch.alive[at], copies[at]
        memories[at] = by_owner[id(owner)] = OutsideMemory(owner, done.address, done.layout, at, 0)
    (log.flat, log.constants), log.memories, log.by_owner = _flat(rest), memories, by_owner
    log._first += len(first)


def _needed(lines: Sequence[Line], wanted: Memory) -> list[bool]:
    """All lines that write a memory run together, and with them those that read it before its last write."""
    memories = {wanted}
    while True:
        flags, overwritten = [], set[Memory]()
        for line in reversed(lines):
            flags.append(not memories.isdisjoint(line.written) or not overwritten.isdisjoint(line.memories))
            overwritten.update(line.written if flags[-1] else ())
        used = memories.union(*[line.memories for line, flag in zip(reversed(lines), flags) if flag])
        if used == memories:
            return flags[::-1]
        memories = used


def _flat(lines: Sequence[Line]) -> tuple[list[Any], list[Any]]:
    """As a log has them, with their constants."""
    flat: list[Any] = []
    for operation, memories, offsets in lines:
        flat.append(operation)
        for memory, offset in zip(memories, offsets):
            flat += CONSTANT if type(memory) is Constant else memory.index, offset
    return flat, [memory.owner for line in lines for memory in line.memories if type(memory) is Constant]
