"""The steps of a replay that run in PyTorch. Each reads and writes a dict that has a tensor for each live value."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeAlias

import torch

from restride.frontend.torch.tape import (
    Blank,
    Mode,
    Operation,
    Position,
    Value,
    flattened,
    instances,
    observed,
    substituted,
)
from restride.runtime.program import DivergedError

Tensors: TypeAlias = dict[Value | Position, Any]


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[Value]: ...

    @property
    def results(self) -> Sequence[Value]: ...

    @property
    def mode(self) -> Mode: ...

    def run(self, tensors: Tensors) -> None: ...


class OperatorStep:
    def __init__(self, operation: Operation) -> None:
        self.operation, self.mode = operation, operation.mode
        self.inputs, self.results = operation.inputs, operation.results
        # `x.data` shows as `detach`, but has a version counter of its own.
        self._function = attrgetter("data") if operation.site.function == "data" else operation.function
        self._places = [(at, item) for at, item in enumerate(operation.args) if isinstance(item, Value | Position)]
        self._nested = len(instances((operation.args, operation.kwargs), (Value, Position, Blank))) > len(self._places)

    def run(self, tensors: Tensors) -> None:
        operation = self.operation
        if self._nested:
            args, kwargs = substituted(
                (operation.args, operation.kwargs),
                (Value, Position, Blank),
                lambda item: item.tensor(tensors) if type(item) is Blank else tensors[item],
            )
        else:
            args, kwargs = list(operation.args), operation.kwargs
            for position, value in self._places:
                args[position] = tensors[value]
        result = self._function(*args, **kwargs)
        if operation.expected is not None and (outcome := observed(result)) != operation.expected:
            raise DivergedError([outcome])
        for output, leaf in zip(operation.outputs, (result,) if type(result) is torch.Tensor else flattened(result)):
            if output is not None:
                tensors[output] = leaf


class Steps:
    """A list of steps that grows. A view is made only when a step needs it, from whatever its base is by then."""

    def __init__(self, is_deferred: Callable[[Value], bool]) -> None:
        self.steps: list[Step] = []
        self._is_deferred = is_deferred
        self._made: dict[object, set[Value]] = {}

    def need(self, value: Value) -> None:
        missing = []
        while value.made_by and self._is_deferred(value) and value not in self._made.get(value.storage, ()):
            missing.append(value.made_by)
            value = value.made_by.inputs[0]
        for view in reversed(missing):
            self.steps.append(OperatorStep(view))
            self._made.setdefault(value.storage, set()).update(view.results)

    def add(self, step: Step) -> None:
        for value in step.inputs:
            self.need(value)
        self.steps.append(step)

    def add_replacing(self, step: Step) -> None:
        """For a step whose results may take the place of earlier tensors, whose views are then out of date."""
        self.add(step)
        for value in step.results:
            self._made.pop(value.storage, None)


def run_in_its_mode(step: Step, tensors: Tensors) -> None:
    with torch.inference_mode(step.mode.inference), torch.set_grad_enabled(step.mode.grad):
        step.run(tensors)
