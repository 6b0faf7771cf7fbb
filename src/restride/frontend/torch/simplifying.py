"""Shortens a tape: what depends on no input is computed now, and what nothing uses is dropped."""

from dataclasses import replace
from typing import Any

import torch

from restride.frontend.torch.operators import rule_of
from restride.frontend.torch.steps import OperatorStep, run_in_its_mode
from restride.frontend.torch.tape import Operation, Storage, Tape, Value

_LARGEST_CONSTANT = 1 << 20
_LARGEST_FILL = 1 << 12  # a larger one is cheaper to compute in place than to read


def simplified(tape: Tape) -> Tape:
    constants = _constant_storages(tape)
    tensors: dict[Any, torch.Tensor] = dict(tape.captured)
    kept = []
    for operation in tape.operations:
        if _is_constant(operation, constants):
            with torch._C._DisableAutocast():
                run_in_its_mode(OperatorStep(operation), tensors)
        else:
            kept.append(operation)
    kept = _used(kept, tape.results)
    needed = {*tape.results, *[value for operation in kept for value in operation.inputs]}
    captured = {value: tensor for value, tensor in tensors.items() if value in needed}
    return replace(tape, operations=kept, captured=captured, constants=constants)


def _changed(operation: Operation) -> list[Value]:
    return [*operation.results, *operation.written]


def _is_constant(operation: Operation, constants: set[Storage]) -> bool:
    touched = [*operation.inputs, *_changed(operation)]
    deterministic = operation.is_aten or not isinstance(operation.function, torch._ops.OpOverload)
    return (
        deterministic
        and not (operation.is_random or operation.moves or operation.is_sized)
        and all(value.storage in constants for value in touched)
    )


def _constant_storages(tape: Tape) -> set[Storage]:
    """Memory that gets the same values in every call, has them before any other work reads it, and is not returned."""
    last_write = {value.storage: at for at, step in enumerate(tape.operations) for value in step.written}
    made = [(step, value) for step in tape.operations for value in step.results if not step.is_view]
    constants = tape.constants | {
        value.storage
        for operation, value in made
        if value.layout.size
        <= (_LARGEST_CONSTANT if operation.inputs or value.storage in last_write else _LARGEST_FILL)
        and not value.storage.external
    }
    constants -= {value.storage for value in tape.results}
    while True:
        varying = set()
        for position, operation in enumerate(tape.operations):
            if not _is_constant(operation, constants):
                early = [value for value in operation.inputs if last_write.get(value.storage, -1) > position]
                found = {value.storage for value in (*_changed(operation), *early)} & constants
                varying |= found
                constants -= found
        if not varying:
            return constants


def _used(operations: list[Operation], results: list[Value]) -> list[Operation]:
    """An operator that has no rule stays, since it may be there to raise an error."""
    needed, kept = set(results), []
    for operation in reversed(operations):
        is_pure = not (operation.written or operation.is_random or operation.expected is not None)
        if is_pure and (operation.is_view or rule_of(operation.name)) and needed.isdisjoint(operation.results):
            continue
        needed.update(operation.inputs)
        kept.append(operation)
    return kept[::-1]
