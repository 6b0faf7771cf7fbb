"""Calling a function on tensors once, to capture its program and the nesting of its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from restride import targets
from restride._support.cache import BoundedCache
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays import adapter, describe, is_array
from restride.frontend.tensor import Tensor, borrowed, lazy, promotion_of
from restride.frontend.tracing import Tracing, source_of, tracing
from restride.graph import Node, Source
from restride.runtime import Segment

LAYOUTS_PER_TRACE = 8


class Static:
    """Wraps an array that is to be part of the signature, instead of being traced."""

    def __init__(self, array: Any) -> None:
        self.array = array


class Trace(NamedTuple):
    """A function's program for one signature, and how the program's outputs nest in what the function returns."""

    program: Segment
    structure: Any
    shortcuts: BoundedCache[Callable[..., Any]]

    def rebuilt(self, results: list[Any]) -> Any:
        if type(self.structure) is Slot:
            return results[0]
        return map_leaves(lambda leaf: results[leaf.position] if type(leaf) is Slot else leaf, self.structure)

    def targets(self, out: Any) -> list[Any] | None:
        """The array in `out=` for each output. Dicts match by key, and other nestings by order."""
        if out is None:
            return None
        found = leaves_of(in_order_of(self.structure, out, "out="))
        slots = leaves_of(self.structure)
        if len(found) == len(slots):
            return [target for target, slot in zip(found, slots) if type(slot) is Slot]
        return found


class Slot:
    """Stands, in what a function returns, for the program's output at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class HasTensorError(Exception):
    """A call involves a tensor, so it has no program of its own, and joins that tensor's graph."""


def traced(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extents: targets.ForeignExtents | None = None,
) -> Trace:
    """Call `function` with a tensor in the place of each array. With `extents`, shapes hold a framework's symbols."""
    inputs: list[Source] = []
    outputs: list[Node] = []

    def traced_argument(leaf: Any) -> Any:
        if not is_array(leaf):
            return unwrapped(leaf)
        if extents is None:
            inputs.append(source_of(leaf, held=False))
        else:
            shape, dtype = describe(leaf)
            inputs.append(Source((), tuple(map(extents.inward, shape)), dtype))
        return borrowed(Tensor(inputs[-1], promotion_of(leaf)))

    def slot(leaf: Any) -> Any:
        if is_data(leaf):
            outputs.append(lazy(leaf)._node)
            return Slot(len(outputs) - 1)
        if _hides_tensors(leaf):
            raise TypeError(
                f"a fused function returns arrays in tuples, lists and dicts, not in a {type(leaf).__name__}"
            )
        return leaf

    args, kwargs = map_leaves(traced_argument, (args, kwargs))
    state = Tracing(extents)
    token = tracing.set(state)
    try:
        structure = map_leaves(slot, function(*args, **kwargs))
    finally:
        tracing.reset(token)
    if isinstance(structure, np.generic):  # every argument was a NumPy scalar, and so was static
        structure = slot(np.asarray(structure))
    if not outputs and structure not in ((), []):
        raise TypeError(f"a fused function must return at least one array, not {structure!r}")
    program = Segment(outputs, inputs, frozen=True)
    if any(data is None for data in program.held):
        raise HasTensorError  # it closes over an input or an outer trace, so its result is a tensor too
    program.held = [
        source.data if source in state.snapshots else adapter(source.data).snapshot(source.data)
        for source in program.sources[len(inputs) :]
    ]
    return Trace(program, structure, BoundedCache(LAYOUTS_PER_TRACE))


def unwrapped(value: Any) -> Any:
    return value.array if type(value) is Static else value


def is_data(value: Any) -> bool:
    return isinstance(value, Tensor) or is_array(value)


def _hides_tensors(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _hides_tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    if isinstance(value, Mapping | tuple | list | set):
        return any(map(_hides_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor) or any(
        isinstance(item, Tensor) for item in getattr(value, "__dict__", {}).values()
    )
