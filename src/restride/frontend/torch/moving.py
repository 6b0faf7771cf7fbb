"""Slices that integer arguments move, such as a crop's. One tape serves every corner.

Such a slice is an operator of its own, whose start each replay supplies. Any other use of the integer fixes its value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from restride._support.formulas import as_function
from restride._support.symbolic import as_index, example, fixed, greatest
from restride.frontend.general import Evidence, General
from restride.frontend.torch.operators.views import clamped
from restride.frontend.torch.replay import Replay
from restride.frontend.torch.tape import Tape, Value, listing
from restride.frontend.variation import Variation
from restride.runtime import warmup
from restride.runtime.program import Program

Narrow = Callable[[torch.Tensor, int, Any, int], torch.Tensor]
"""Takes a tensor, an axis, a start that may be symbolic, and a length."""


def with_slices_taken(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], variation: Variation, narrow: Narrow
) -> tuple[Any, ...]:
    """The arguments for the same call on a tensor that is narrowed already, so that its own starts are 0."""
    if kwargs or not args or not isinstance(args[0], torch.Tensor):
        return args
    if name == "narrow" and len(args) == 4 and all(map(_is_integer, args[1:])):
        tensor, axis, start, length = args[0], fixed(args[1]), args[2], fixed(args[3])
        if (
            axis in range(-tensor.ndim, tensor.ndim)
            and variation.varies([start])
            and 0 <= start <= tensor.shape[axis] - length
            and length > 0
        ):
            return narrow(tensor, axis, as_index(start), length), axis, 0, length
    if name in ("__getitem__", "__setitem__"):
        return *_indexed(args[0], args[1], variation, narrow), *args[2:]
    return args


def _indexed(tensor: torch.Tensor, key: Any, variation: Variation, narrow: Narrow) -> tuple[torch.Tensor, Any]:
    entries = list(key) if type(key) is tuple else [key]
    moving = [entry for entry in entries if entry is not Ellipsis]
    bounds = [bound for entry in moving for bound in ((entry.start, entry.stop) if type(entry) is slice else (entry,))]
    # The stride of a new axis depends on which of the others have been narrowed.
    is_basic = all(bound is None or _is_integer(bound) for bound in bounds) and all(e is not None for e in entries)
    if not is_basic or len(moving) > tensor.ndim or sum(entry is Ellipsis for entry in entries) > 1:
        return tensor, key
    axis = 0
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            axis += tensor.ndim - len(moving)
            continue
        extent = tensor.shape[axis]
        if type(entry) is slice and variation.varies([entry.start, entry.stop]):
            start, stop = clamped(entry.start, 0, extent), clamped(entry.stop, extent, extent)
            tensor = narrow(tensor, axis, start, fixed(greatest(stop - start, 0)))
            entries[place] = slice(None, None, entry.step)
        elif type(entry) is not slice and variation.varies([entry]) and -extent <= entry < extent:
            tensor, entries[place] = narrow(tensor, axis, as_index(entry) % extent, 1), 0
        axis += 1
    return tensor, tuple(entries)


def _is_integer(value: Any) -> bool:
    return value.__class__ is not bool and hasattr(example(value), "__index__") and not hasattr(value, "__len__")


class _Instance(NamedTuple):
    starts: Sequence[int]
    extras: Sequence[Any]


class _Moving(General):
    def __init__(self, replay: Replay, evidence: Evidence) -> None:
        self._replay, self._is_prepared = replay, False
        starts = [position.number for position in replay.tape.positions]
        self._evaluate = as_function(evidence.derivation.formulas([*starts, *evidence.returned_numbers]))

    def instance(self, numbers: Sequence[Any]) -> _Instance | None:
        values, count = self._evaluate(numbers), len(self._replay.tape.positions)
        return None if values is None else _Instance(values[:count], values[count:])

    def run_if_ready(self, instance: _Instance, inputs: Sequence[Any]) -> list[Any] | None:
        return self.run(instance, inputs) if self._is_prepared else None

    def run(self, instance: _Instance, inputs: Sequence[Any]) -> list[Any]:
        return self._replay.run([*inputs, *instance.starts])

    def preparation(self, instance: _Instance, inputs: Sequence[Any]) -> Callable[[], object] | None:
        return self._prepare if self._replay.pays else None

    def _prepare(self) -> None:
        with warmup.compiling("now"):
            self._replay.explain()
        self._is_prepared = True

    def program(self, instance: _Instance, arrays: int) -> Program | None:
        moved = [operation.inputs[0] for operation in self._replay.tape.operations if operation.moves]
        if not all(value.storage.external for value in moved):  # what comes before the slice cannot be fused with it
            return None
        return self._replay.at(instance.starts)


def general_of(evidence: Evidence) -> General | None:
    """None unless, for this call's numbers, the two tapes are the same."""
    replay, expected = evidence.program, evidence.expected
    assert isinstance(replay, Replay) and isinstance(expected, Replay)
    if replay.outcomes or not replay.recorded or not expected.recorded:
        return None
    if listing(replay.recorded) != listing(expected.recorded) or _depends_on_offsets(replay.recorded):
        return None
    return _Moving(replay, evidence)


def _depends_on_offsets(tape: Tape) -> bool:
    """Whether some corners would make PyTorch raise: a write that overlaps what it reads, or a view out of step."""
    moved: set[Value] = set()
    for step in tape.operations:
        if step.moves or (step.is_view and step.inputs[0] in moved):
            moved.update(step.results)
            if any(value.layout.dtype.itemsize > step.inputs[0].layout.dtype.itemsize for value in step.results):
                return True
        for target in step.written:
            read = [value for value in step.inputs if value.storage is target.storage and value is not target]
            if read and not moved.isdisjoint([target, *read]):
                return True
    return False
