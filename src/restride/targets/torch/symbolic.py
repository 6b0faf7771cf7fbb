"""Tracing a function with PyTorch's symbolic integers for extents, so that one graph serves many shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from restride._support.errors import ShapeError
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array
from restride.graph import Dim, Extent, dims
from restride.runtime import Segment
from restride.targets.torch.extents import extent_source, symbolic_binding


class _Extents:
    """Gives each of PyTorch's symbolic integers a `Dim`, and the other way round."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._binding = symbolic_binding(self.values)

    def inward(self, value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        if value.node.expr.is_number:
            return int(value)
        if value < 0:
            return -self.inward(-value)
        name = f"torch {value}"
        self.values[name] = value
        return dims.symbol(name)

    def outward(self, extent: Extent) -> Any:
        return self._binding.value(extent) if isinstance(extent, Dim) else extent


class _FixedExtents(_Extents):
    """For a function that needs the extents themselves. PyTorch then compiles again for each."""

    def inward(self, value: Any) -> Any:
        return int(value) if isinstance(value, torch.SymInt) else value


class SymbolicTrace(NamedTuple):
    """A frontend's trace, the arrays among its arguments, and the symbolic integer behind each of its symbols."""

    trace: Any
    arrays: list[Any]
    symbols: dict[str, Any]

    @property
    def held(self) -> list[Any]:
        return self.trace.program.held

    def result(self, run: Callable[[Segment, Sequence[Any]], list[Any]], held: Sequence[Any]) -> Any:
        """What the function returns, with `held` in the place of the data that it closes over."""
        program = self.trace.program
        values = dict(zip(program.sources, [*self.arrays, *held]))
        constant = dict(zip(program.sources[len(self.arrays) :], self.held))
        changing = [source for source, value in values.items() if value is not constant.get(source)]
        sizes = {extent_source(dims.symbol(name)): value for name, value in self.symbols.items()}
        segment = Segment(program.outputs, [*changing, *sizes], frozen=True)
        values |= sizes
        return self.trace.rebuilt(run(segment, [values[source] for source in segment.sources]))


def most_general_trace(
    trace: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> SymbolicTrace:
    """With every integer symbolic if the function allows that, or else only the extents, or else none."""
    fixed, arrays = _FixedExtents(), list(filter(is_array, leaves_of((args, kwargs))))
    kwargs = {
        key: map_leaves(fixed.inward, value) if key in ("axis", "axes") else value for key, value in kwargs.items()
    }
    for _ in range(2):
        try:
            extents = _Extents()
            return SymbolicTrace(trace(function, args, kwargs, extents), arrays, extents.values)
        except (TypeError, ShapeError):
            args, kwargs = map_leaves(fixed.inward, (args, kwargs))
    return SymbolicTrace(trace(function, args, kwargs, fixed), arrays, {})
