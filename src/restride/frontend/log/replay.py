"""Running lines one by one in their own library, at about the cost of the plain code."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from restride.frontend.log.lines import lines_of, views_of
from restride.frontend.log.memories import Constant, Memory
from restride.frontend.log.operations import Form


class Replay:
    """If a signal's handler raises in the middle, another call does what is left.

    A dead memory gets a buffer at its first line, and loses it after its last. `copied` counts the bytes that the plain
    code would not have moved.
    """

    def __init__(self, batch: Batch) -> None:
        self._lines, self.copied = lines_of(batch.flat, batch.memories, batch.constants)[0], 0
        self._views = views_of(self._lines)
        self._done: list[object] = []
        self._dead = {memory for memory, owner in zip(batch.memories, batch.alive) if owner is None and memory.is_late}
        self._unmade = self._dead.copy()
        self._last_use = {memory: at for at, line in enumerate(self._lines) for memory in line[1]}

    def __call__(self) -> None:
        with np.errstate(all="ignore"):
            while (at := len(self._done)) < len(self._lines):
                self._run(at)
                for memory in self._lines[at][1]:
                    if self._last_use[memory] == at and memory in self._dead:
                        memory.owner = None

    def _run(self, at: int) -> None:
        operation, memories, offsets = self._lines[at]
        form, count = operation.form, len(operation.operands)
        for memory in self._unmade.intersection(memories[:count]):
            self._allocate(memory)
        arrays = [each.array(offset, layout) for each, offset, layout in zip(memories, offsets, operation.operands)]
        result = memories[count] if form.target is None else None
        if result is None or (form.fills and not result.is_selection):
            into = None if result is None else self._place(at, result)
            function, arguments = form.call(arrays, operation.numbers, into)
            # The call and the note that it has run are one step, which no handler of a signal can come between.
            self._done.extend(map(type, itertools.starmap(function, [arguments])))
            return
        function, arguments = form.call(arrays, operation.numbers, None)
        results = function(*arguments)
        for memory, values in zip(memories[count:], results if isinstance(results, tuple | list) else [results]):
            if memory.is_selection or (memory in self._dead and memory.can_adopt(values)):
                memory.adopt(values)
                self._unmade.discard(memory)
                continue
            if memory in self._unmade:
                self._allocate(memory)
            memory.array(0, memory.layout)[...] = values
            self.copied += 2 * values.nbytes
        self._done.append(None)

    def _allocate(self, memory: Memory) -> None:
        memory.allocate()
        self._unmade.discard(memory)

    def _place(self, at: int, result: Memory) -> Any:
        """A dead result takes over the buffer of an operand that is not used again, as NumPy's temporaries do."""
        operation, memories, _ = self._lines[at]
        if result in self._unmade:
            for memory in memories[:-1] if operation.form.works_in_place else ():
                if (
                    memory in self._dead
                    and not memory.is_selection
                    and self._last_use[memory] == at
                    and [*self._views[memory]] == [(0, result.layout)]
                ):
                    result.owner, result.address = memory.owner, memory.address
                    self._unmade.discard(result)
                    break
            else:
                self._allocate(result)
        return result.array(0, result.layout)


class Tape(Protocol):
    """Kept beside a log by a library whose arrays have more to them than memory, such as a history for gradients."""

    is_tracked: bool
    on_host: bool

    def replay(self, batch: Batch) -> Any:
        """Like a `Replay`."""

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call something that runs kernels."""

    def settle(self, note_backward: Callable[[object, float, int], None] | None) -> None:
        """Tell the library what a kernel has done. After a replay it does nothing."""

    def close(self) -> None: ...


class Batch:
    """The lines of one flush. `alive` has the owner of each memory, or None for one that is dead."""

    __slots__ = ("alive", "begun", "blanks", "constants", "flat", "memories", "tape")

    def __init__(self, flat: list[Any], memories: list[Memory], constants: list[Any], blanks: list[object]) -> None:
        self.flat, self.memories, self.constants, self.blanks = flat, memories, constants, blanks
        self.alive = [memory.hold() for memory in memories]
        self.tape: Tape | None = None
        self.begun: Callable[[], object] | None = None
        """The way in which they run, once that is chosen. Calling it again does only what is left."""

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.tape is None else self.tape.run(function, *args)

    def replay(self) -> Any:
        return Replay(self) if self.tape is None else self.tape.replay(self)

    def finish(self) -> None:
        self.begun = self.begun or self.replay()
        self.begun()
        if self.tape is not None:
            self.tape.settle(None)

    def without(self, kind: type[Form]) -> Batch | None:
        """Its lines of other forms, if it has any."""
        if all(isinstance(item.form, kind) for item in self.flat if type(item) is not int):
            return None
        rest, at = copy.copy(self), 0
        rest.flat, rest.constants, rest.tape = [], [], None
        for operation, memories, _ in lines_of(self.flat, self.memories, self.constants)[0]:
            start, at = at, at + 1 + 2 * len(memories)
            if not isinstance(operation.form, kind):
                rest.flat += self.flat[start:at]
                rest.constants += [memory.owner for memory in memories if type(memory) is Constant]
        return rest

    def split_at_selections(self) -> Batch | None:
        """No kernel makes what a mask selects. If such a thing is alive, all from the first one on is taken out."""
        if not any(memory.is_selection and owner is not None for memory, owner in zip(self.memories, self.alive)):
            return None
        lines = lines_of(self.flat, self.memories, self.constants)[0]
        first = next(at for at, line in enumerate(lines) if line.operation.form.selects)
        before, after = (
            [memory for line in part for memory in line.memories] for part in (lines[:first], lines[first:])
        )
        for memory in set(before).intersection(after):
            if self.alive[memory.index] is None:
                if memory.is_late:
                    memory.allocate()
                self.alive[memory.index] = memory.owner
        rest, cut, constants = copy.copy(self), first + 2 * len(before), sum(type(each) is Constant for each in before)
        self.flat, self.constants = self.flat[:cut], self.constants[:constants]
        rest.flat, rest.constants, rest.tape = rest.flat[cut:], rest.constants[constants:], None
        return rest
