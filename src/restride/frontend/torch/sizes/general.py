"""The general trace of PyTorch code: a tape with symbolic sizes, whose fused steps run by recipes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from restride._support.formulas import as_function
from restride._support.trees import leaves_of
from restride.arrays.torch import from_numpy, host_view
from restride.frontend.general import Evidence, General
from restride.frontend.torch.fused_step import FusedStep
from restride.frontend.torch.replay import Replay, Unscheduled
from restride.frontend.torch.sizes.shadow import Shadow
from restride.frontend.torch.steps import Step, Tensors
from restride.frontend.torch.tape import Position, Tape, listing
from restride.graph.patterns import Pattern
from restride.runtime import current_settings
from restride.runtime.general import GeneralSegment, Instance


class Sized(Unscheduled):
    """What a trace leaves where sizes vary. Only that on symbolic numbers has a `shadow`."""

    def __init__(self, tape: Tape, shadow: Shadow | None, *, always_fuses: bool, is_strict: bool) -> None:
        super().__init__(tape)
        self.shadow, self.always_fuses, self.is_strict = shadow, always_fuses, is_strict


class _NotReady(BaseException):
    """A step has no recipe for these sizes, and `work` makes one."""

    def __init__(self, work: Callable[[], object] | None) -> None:
        self.work = work


class _SizedStep:
    """Each replay supplies `sizes`: the segment's instance, and whether the step may wait for a plan."""

    def __init__(self, step: FusedStep, evidence: Evidence) -> None:
        self.inputs, self.results, self.mode, self.sizes = step.inputs, step.results, step.mode, Position(None)
        self._ranks = [layout and len(layout[0]) for layout in step.strided]
        layouts = leaves_of([layout for layout in step.strided if layout])
        self.segment = GeneralSegment(step.segment, evidence.derivation, layouts)

    def run(self, tensors: Tensors) -> None:
        (instance, may_plan), general = tensors[self.sizes], self.segment
        views = [*[host_view(tensors[value]) for value in self.inputs], *instance.held]
        arrays = general.by_recipe(instance, views)
        if arrays is None and not may_plan:
            add = functools.partial(general.recipes.add, instance.numbers, views, current_settings())
            raise _NotReady(add if general.recipes.may_add() else None)
        numbers = instance.extras
        for value, rank, array in zip(self.results, self._ranks, arrays or general.segment(instance).run(views)):
            tensors[value] = from_numpy(array)
            if rank:
                tensors[value] = tensors[value].as_strided(numbers[:rank], numbers[rank : 2 * rank]).detach()
                numbers = numbers[2 * rank :]


class _Sizes(NamedTuple):
    """`missing` gets the work that a run has found wanting."""

    positions: Sequence[int]
    steps: list[Instance]
    extras: Sequence[Any]
    missing: list[Callable[[], object] | None]


class _OfManySizes(General):
    def __init__(self, traced: Sized, evidence: Evidence) -> None:
        self._evidence, self._steps = evidence, list[_SizedStep]()
        numbers = [*[position.number for position in traced.tape.positions], *evidence.returned_numbers]
        self._positions = len(traced.tape.positions)
        self.replay = Replay(traced.tape, always_fuses=traced.always_fuses, adapt=self._with_recipes)
        self.replay.tape.positions += [step.sizes for step in self._steps]
        self._evaluate = as_function(evidence.derivation.formulas(numbers))
        del self._evidence

    def _with_recipes(self, steps: list[Step]) -> list[Step]:
        fused = [step for step in steps if isinstance(step, FusedStep)]
        for step in fused:  # each may leave guards, which must all be there before any step takes its formulas
            Pattern(step.segment.outputs, step.segment.sources)
        sized = {step: _SizedStep(step, self._evidence) for step in fused}
        self._steps += sized.values()
        return [sized[step] if isinstance(step, FusedStep) else step for step in steps]

    def instance(self, numbers: Sequence[Any]) -> _Sizes | None:
        values = self._evaluate(numbers)
        steps = [] if values is None else [step.segment.instance(numbers) for step in self._steps]
        if values is None or None in steps:
            return None
        return _Sizes(values[: self._positions], [*filter(None, steps)], values[self._positions :], [])

    def run_if_ready(self, instance: _Sizes, inputs: Sequence[Any]) -> list[Any] | None:
        try:
            return self._run(instance, inputs, may_plan=False) if self.replay.pays else None
        except _NotReady as wanting:
            instance.missing.append(wanting.work)
            return None

    def run(self, instance: _Sizes, inputs: Sequence[Any]) -> list[Any]:
        return self._run(instance, inputs, may_plan=True)

    def _run(self, instance: _Sizes, inputs: Sequence[Any], *, may_plan: bool) -> list[Any]:
        return self.replay.run([*inputs, *instance.positions, *[(step, may_plan) for step in instance.steps]])

    def preparation(self, instance: _Sizes, inputs: Sequence[Any]) -> Callable[[], object] | None:
        return instance.missing[-1] if instance.missing else None

    def program(self, instance: _Sizes, arrays: int) -> None:
        return None


def general_of(evidence: Evidence) -> General | None:
    """None unless the two tapes are the same, and a replay that stops halfway has had no effect."""
    traced, expected = evidence.program, evidence.expected
    assert isinstance(traced, Sized) and isinstance(expected, Sized) and traced.shadow is not None
    tape = traced.tape
    changes = [value for step in tape.operations for value in (*step.results, *step.written)]
    if any(step.is_random or step.expected is not None or step.tracked for step in tape.operations):
        return None
    if any(value.storage.external for step in tape.operations for value in step.written):
        return None
    if any(value.layout.device != torch.device("cpu") for value in changes) or listing(tape) != listing(expected.tape):
        return None
    traced.shadow.apply_to(tape)
    general = _OfManySizes(traced, evidence)
    return None if traced.is_strict and general.replay.breaks else general
