"""Cuts a tape into segments and steps that run in PyTorch.

An operator with a rule is not run where it stands. It joins a group with the operators whose results it uses, and
the group waits until something else needs one of its tensors. It then runs as one segment, or in PyTorch if that is
faster. Either way it leaves the tensors that PyTorch would, so each group is decided by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from restride._support.errors import BackendError, RefusalError
from restride._support.symbolic import example
from restride.arrays.torch import numpy_dtype
from restride.frontend.torch import costs
from restride.frontend.torch.fused_step import FusedStep
from restride.frontend.torch.lowering import Lowering, check_promotion
from restride.frontend.torch.operators import UnsupportedError, rule_of
from restride.frontend.torch.steps import OperatorStep, Step, Steps
from restride.frontend.torch.tape import Mode, Operation, SegmentCall, Storage, Tape, Value, layout_of
from restride.graph import Node, Source, unknowns
from restride.runtime.program import Break

_BROADCAST = 8  # work that is this many times smaller than what uses it runs first, so that it is not repeated


class Schedule(NamedTuple):
    """`breaks` has each step that has no rule, and why. `pays` says whether the steps beat the plain function."""

    steps: list[Step]
    breaks: list[Break]
    pays: bool


@dataclass(eq=False)
class _Group:
    """`changed` are the roots that its operations make or write, and `read` the memory that they take as it is."""

    operations: dict[int, Operation] = field(default_factory=dict)
    changed: dict[Value, None] = field(default_factory=dict)
    read: set[Storage] = field(default_factory=set)
    size: int = 0


def scheduled(tape: Tape, *, always_fuses: bool) -> Schedule:
    return _Scheduler(tape, always_fuses).schedule()


class _Scheduler:
    def __init__(self, tape: Tape, always_fuses: bool) -> None:
        self._tape, self._always_fuses = tape, always_fuses
        self._lowering = Lowering(tape)
        self._steps = Steps(self._lowering.is_view)
        self._breaks: list[Break] = []
        self._groups: dict[_Group, None] = {}
        self._owners: dict[Storage, _Group] = {}
        self._tracked: set[Value] = set()
        self._position, self._saving = 0, 0.0
        self._inference = tape.mode.inference
        # Memory that has several roots, or that the caller can see, is only ever written in place.
        self._shared: set[Storage] = set()
        numbered = list(enumerate(tape.operations))
        self._last_write = {value.storage: at for at, operation in numbered for value in operation.written}
        self._last_use = {value.storage: at for at, operation in numbered for value in operation.inputs}
        self._last_use |= {value.storage: len(numbered) for value in tape.results}

    def schedule(self) -> Schedule:
        for position, operation in enumerate(self._tape.operations):
            self._position = position
            if operation.mode.inference != self._inference:
                self._finish_all()
                self._inference = operation.mode.inference
            try:
                self._defer(operation)
            except UnsupportedError as error:
                self._breaks.append(operation.site.cause(str(error)))
                self._run_now(operation)
        self._position = len(self._tape.operations)
        self._finish_all()
        for value in self._tape.results:
            self._steps.need(value)
        return Schedule(
            self._steps.steps, self._breaks, self._always_fuses or self._saving > costs.of_replay(self._steps.steps)
        )

    def _defer(self, operation: Operation) -> None:
        """Raises UnsupportedError for a break."""
        rule, changed = rule_of(operation.name), [*operation.results, *operation.written]
        is_empty = bool(changed) and all(0 in value.layout.shape for value in changed)
        if operation.is_random:
            raise UnsupportedError("draws random numbers")
        if operation.expected is not None and not self._has_known_shape(operation):
            raise UnsupportedError("gives a shape or a branch that depends on the values")
        if is_empty or operation.moves:
            return self._run_now(operation)
        if operation.is_view:
            return self._defer_view(operation)
        if rule is None and not isinstance(operation.function, SegmentCall):
            raise UnsupportedError("runs in PyTorch, between the fused parts")
        if len(operation.written) > 1 or not changed:
            raise UnsupportedError("writes several tensors")
        check_promotion(operation)
        device = changed[0].layout.device
        if any(value.layout.device != device and value.layout.shape for value in operation.inputs):
            raise UnsupportedError("moves data between devices")
        if operation.kwargs.get("pin_memory") or not all(v.layout.is_dense and not v.offset for v in operation.results):
            return self._run_now(operation)
        if operation.written and self._must_be_in_place(operation):
            return self._write_in_place(operation)
        if not self._always_fuses and not costs.fuses_well(operation):
            return self._run_now(operation)
        return self._join(operation)

    def _has_known_shape(self, operation: Operation) -> bool:
        """Whether it indexes by masks that are constants."""
        constants = self._tape.constants
        return operation.name == "index.Tensor" and all(value.storage in constants for value in operation.inputs[1:])

    def _defer_view(self, operation: Operation) -> None:
        is_written_later = self._last_write.get(operation.inputs[0].storage, -1) > self._position
        if is_written_later and (self._lowering.cuts_gradient(operation) or operation.name == "view.dtype"):
            self._run_now(operation)
        else:
            self._lowering.add_view(operation)

    def _must_be_in_place(self, operation: Operation) -> bool:
        (target,) = operation.written
        root = self._lowering.root(target)
        keeps_history = target in operation.requiring and target not in operation.tracked
        return target.storage.external or target.storage in self._shared or keeps_history or not root.layout.is_dense

    def _write_in_place(self, operation: Operation) -> None:
        """A segment can only compute the new values. PyTorch then copies them, which counts as a write."""
        (target,) = operation.written
        if self._always_fuses and not operation.tracked and operation.name != "copy_.default":
            layout = layout_of(torch.empty(target.layout.shape, dtype=target.layout.dtype, device="meta"))
            new = Value(layout._replace(device=target.layout.device), 0, Storage(external=False))
            self._last_use[new.storage] = self._position
            self._join(replace(operation, written=[], outputs=[new]))
            copy = torch.ops.aten.copy_.default
            operation = replace(operation, function=copy, args=(target, new), kwargs={}, inputs=[target, new])
        self._run_now(operation)

    def _join(self, operation: Operation) -> None:
        size = max(example(math.prod(value.layout.shape)) for value in (*operation.results, *operation.written))
        if not self._always_fuses:
            self._finish([group for group in self._owning(operation.inputs) if group.size * _BROADCAST <= size])
        changes = self._lowering.changes(operation)
        overwritten = {value.storage for value in operation.written}
        readers = [group for group in self._groups if not group.read.isdisjoint(overwritten)] if overwritten else []
        read = {value.storage for value in operation.inputs if value.storage not in self._owners}
        own = _Group({self._position: operation}, dict.fromkeys(changes), read, size)
        self._groups[own] = None
        self._owners.update({root.storage: own for root in changes if root.storage not in self._owners})
        self._merged([own, *self._owning(operation.inputs), *readers])
        for root, node in changes.items():
            self._lowering.set(root, node)
            if operation.tracked and (root.layout.dtype.is_floating_point or root.layout.dtype.is_complex):
                self._tracked.add(root)

    def _owning(self, values: Iterable[Value]) -> list[_Group]:
        return list(dict.fromkeys([self._owners[value.storage] for value in values if value.storage in self._owners]))

    def _merged(self, groups: list[_Group]) -> _Group:
        largest = max(groups, key=lambda group: len(group.operations))
        for group in dict.fromkeys(groups):
            if group is not largest:
                largest.operations |= group.operations
                largest.changed |= group.changed
                largest.read |= group.read
                largest.size = max(largest.size, group.size)
                self._owners.update({root.storage: largest for root in group.changed})
                del self._groups[group]
        return largest

    def _run_now(self, operation: Operation) -> None:
        written = {value.storage for value in operation.written}
        if any(storage.external for storage in written):  # which the caller may have made an alias of any other
            self._finish_all()
        self._finish([group for group in self._groups if not group.read.isdisjoint(written)] if written else [])
        self._finish(self._owning(operation.inputs))
        self._steps.add(OperatorStep(operation))
        storages = [value.storage for value in (*operation.inputs, *operation.results)]
        self._shared.update(
            value.storage for value in operation.results if storages.count(value.storage) > 1 or not operation.is_aten
        )

    def _finish_all(self) -> None:
        """Groups that read the same memory run as one, unless autograd must be able to free each by itself."""
        readers: dict[Storage, _Group] = {}
        for group in list(self._groups):
            if not any(operation.tracked for operation in group.operations.values()):
                partners = [readers[storage] for storage in group.read if storage in readers]
                alike = [partner for partner in partners if _kind(partner) == _kind(group)]
                merged = self._merged([group, *alike])
                readers = {key: merged if found in alike else found for key, found in readers.items()}
                readers |= dict.fromkeys(merged.read, merged)
        self._finish(list(self._groups))

    def _finish(self, groups: list[_Group]) -> None:
        for group in groups:
            operations = [group.operations[position] for position in sorted(group.operations)]
            live = [root for root in group.changed if self._last_use.get(root.storage, -1) >= self._position]
            step = self._fused(operations, {root: self._lowering.node(root) for root in live}) if live else None
            if step is not None:
                self._steps.add_replacing(step)
            elif live:
                for operation in operations:
                    self._steps.add(OperatorStep(operation))
            del self._groups[group]
            for root in group.changed:
                self._lowering.forget(root)
                del self._owners[root.storage]

    def _fused(self, operations: list[Operation], nodes: dict[Value, Node]) -> FusedStep | None:
        lowering = self._lowering
        sources = {
            source: lowering.sources[source] for source in unknowns(list(nodes.values()))[0] if source.data is None
        }
        inputs, devices = list(sources.values()), {root.layout.device for root in nodes}
        differentiable = self._tracked.intersection(nodes)
        made = {value for operation in operations for value in operation.results}
        # A segment runs where its inputs are.
        if len(devices) > 1 or not devices <= {torch.device("cpu"), *[value.layout.device for value in inputs]}:
            return None
        if all(operation.name.startswith(("empty", "new_empty")) for operation in operations):
            return None
        in_pytorch = costs.in_pytorch(operations, lowering.root)
        least = costs.least(operations, inputs, list(nodes), lowering.root)
        if not self._always_fuses and costs.saving(in_pytorch, least) <= 0:  # which spares planning
            return None
        for value in [lowering.root(value) for operation in operations for value in operation.tracked]:
            if differentiable and value not in sources.values() and value not in made:
                sources[Source((), value.layout.shape, numpy_dtype(value.layout.dtype))] = value

        later = [storage for storage, position in self._last_write.items() if position >= self._position]
        outside = any(storage.external for storage in later)
        overwritten = [value for value in inputs if value.storage in later or (outside and value.storage.external)]
        mode = Mode(bool(differentiable) or self._tape.mode.grad, self._inference)
        step = FusedStep(sources, nodes, mode, differentiable, overwritten, self._always_fuses)
        if self._always_fuses or self._tape.is_sized:  # whose plans differ from size to size
            self._saving += costs.saving(in_pytorch, least)
            return step
        tracked = {lowering.root(value) for operation in operations for value in operation.tracked}
        try:
            saving = costs.saving(in_pytorch, costs.planned(step.explain(), step.explain_backward(tracked)))
        except (BackendError, RefusalError, ImportError):  # no backend for this device is installed, or takes this plan
            return None
        self._saving += max(saving, 0)
        return step if saving > 0 else None


def _kind(group: _Group) -> object:
    return {root.layout.device for root in group.changed}, group.size.bit_length() // 3
