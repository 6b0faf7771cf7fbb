"""A tape as a program, which runs it again on new arguments."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch

from restride.frontend.torch.fused_step import FusedStep
from restride.frontend.torch.scheduling import scheduled
from restride.frontend.torch.simplifying import simplified
from restride.frontend.torch.steps import OperatorStep, Step, Tensors, run_in_its_mode
from restride.frontend.torch.tape import Tape, Value
from restride.frontend.torch.undo import Undo
from restride.runtime import Explanation
from restride.runtime.program import DivergedError, Program


class LateError(BaseException):
    """Carries an error past code that would run the function again, when the replay has already had an effect."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Unscheduled(Program):
    """A tape whose recorded call stands, and that does not run again."""

    def __init__(self, tape: Tape) -> None:
        super().__init__([], 0, range(len(tape.results)))
        self.tape = tape

    def run(self, arrays: Sequence[Any], run_segment: object = None, outs: object = (), start: int = 0) -> list[Any]:
        """`arrays` ends with the recorded call's results."""
        assert start
        return list(arrays[len(self.tape.arguments) :])


class Replay(Unscheduled):
    """It holds for arguments of the recorded layouts, under the recorded modes.

    `pays` says whether it is faster than the plain function. `pinned` has the arguments that the function also finds
    in another way, by position: the tape cannot tell which way it took, so it holds only for those very tensors.
    `adapt` may replace some of the scheduled steps.
    """

    def __init__(
        self,
        tape: Tape,
        *,
        always_fuses: bool,
        pinned: dict[int, torch.Tensor] | None = None,
        adapt: Callable[[list[Step]], list[Step]] = list,
    ) -> None:
        super().__init__(simplified(tape))
        self.recorded, self._pinned = tape if tape.positions else None, pinned or {}
        self._starts: Sequence[int] = ()
        with torch._C._DisableAutocast():
            steps, self.breaks, self.pays = scheduled(self.tape, always_fuses=always_fuses)
        steps = adapt(steps)
        self._fused = {position: step for position, step in enumerate(steps) if isinstance(step, FusedStep)}
        self._operators = {position for position, step in enumerate(steps) if isinstance(step, OperatorStep)}
        self._checks = {
            position: step.operation.expected
            for position, step in enumerate(steps)
            if isinstance(step, OperatorStep) and step.operation.expected is not None
        }
        self.outcomes, last_check = list(self._checks.values()), max(self._checks, default=-1)
        lasting = [position for position, step in enumerate(steps) if position > last_check and _has_effects(step)]
        self._first_lasting_effect = min(lasting, default=len(steps))
        self._steps = [
            (
                step.run if step.mode == tape.mode else partial(run_in_its_mode, step),
                step if position <= last_check and _has_effects(step) else None,
                dead,
            )
            for position, (step, dead) in enumerate(zip(steps, _dead_after(steps, tape.results)))
        ]

    def run(self, arrays: Sequence[Any], run_segment: object = None, outs: object = (), start: int = 0) -> list[Any]:
        """With `start`, the recorded call itself stands.

        Raises DivergedError, with nothing changed, if the values lead another way than the recorded one.
        """
        if start:
            return super().run(arrays, start=start)
        if self._pinned and any(arrays[position] is not tensor for position, tensor in self._pinned.items()):
            raise DivergedError([])
        tensors: Tensors = dict(self.tape.captured.items())
        undo, position = Undo(), 0
        tensors.update(zip([*self.tape.arguments, *self.tape.positions], [*arrays, *self._starts]))
        try:
            with torch._C._DisableAutocast():  # its casts are on the tape
                for position, (run, undoable, dead) in enumerate(self._steps):  # noqa: B007
                    if undoable is not None:
                        _prepare(undo, undoable, tensors)
                    run(tensors)
                    for value in dead:
                        del tensors[value]
        except DivergedError as diverged:
            undo.restore()
            diverged.outcomes[:0] = [outcome for at, outcome in self._checks.items() if at < position]
            raise
        except Exception as error:
            if position not in self._operators and not isinstance(error, IndexError):
                raise
            if position > self._first_lasting_effect:
                raise LateError(error) from None
            # The function may catch it, and a segment's IndexError is not always what PyTorch raises.
            undo.restore()
            raise DivergedError([outcome for at, outcome in self._checks.items() if at < position]) from None
        return [tensors[value] for value in self.tape.results]

    @property
    def compiles(self) -> float:
        return len(self._fused)

    def at(self, starts: Sequence[int]) -> "Replay":
        """One that supplies its tape's positions itself. Otherwise they follow the arrays of each run."""
        other = copy.copy(self)
        other._starts = starts
        return other

    def explain(self, *_: object, **__: object) -> list[Explanation]:
        return [step.explain() for step in self._fused.values()]


def _has_effects(step: Step) -> TypeGuard[OperatorStep]:
    if not isinstance(step, OperatorStep):
        return False
    return step.operation.is_random or any(value.storage.external for value in step.operation.written)


def _prepare(undo: Undo, step: OperatorStep, tensors: Tensors) -> None:
    operation = step.operation
    if operation.is_random:
        undo.before_draw({value.layout.device for value in (*operation.results, *operation.written)})
    for value in operation.written:
        if value.storage.external:
            undo.before_write(tensors[value])


def _dead_after(steps: Sequence[Step], results: Sequence[Value]) -> list[list[Value]]:
    """For each step, the values that no later one reads. Dropping them frees memory as early as PyTorch would."""
    live, dead = set(results), []
    for step in reversed(steps):
        dead.append([value for value in dict.fromkeys([*step.inputs, *step.results]) if value not in live])
        live.difference_update(step.results)
        live.update(step.inputs)
    return dead[::-1]
