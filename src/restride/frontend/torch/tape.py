"""A tape: the ATen operators that one call ran, in order, with a `Value` in the place of each tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from restride import targets
from restride._support.symbolic import Symbolic, example
from restride.runtime import Segment
from restride.runtime.program import Break

_CONTAINERS = (list, tuple, dict)


class Layout(NamedTuple):
    """Strides count elements, as PyTorch's do."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        """The number of elements, without the repeats of a broadcast. Of a symbolic layout, that of its example."""
        axes = zip(map(example, self.shape), map(example, self.strides))
        return math.prod([extent for extent, stride in axes if stride or not extent])

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def memory_order(self) -> list[int]:
        """The axes from the slowest to the fastest. Those of extent 1 stay in their places."""
        moving = iter(sorted((a for a, n in enumerate(self.shape) if n != 1), key=lambda a: -self.strides[a]))
        return [axis if extent == 1 else next(moving) for axis, extent in enumerate(self.shape)]

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, each once, in any order of axes."""
        expected = 1
        for axis in reversed(self.memory_order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


@dataclass(eq=False)
class Storage:
    """Memory that one or more values share. An `external` one existed before the call, and outlives it."""

    external: bool


@dataclass(eq=False)
class Value:
    """One tensor. `made_by` is None for an argument, and for a tensor that the function found elsewhere."""

    layout: Layout
    offset: int
    storage: Storage
    made_by: Operation | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor of which an operator such as `zeros_like` reads only the layout."""

    layout: Layout

    def tensor(self, supplied: Mapping[Any, int] = MappingProxyType({})) -> torch.Tensor:
        """`supplied` has the number for each `Position` in the layout."""
        shape, strides, dtype, device = substituted(self.layout, Position, supplied.__getitem__)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@dataclass(eq=False)
class Position:
    """What each replay supplies, such as the start of a slice. It was recorded with the symbolic `number`."""

    number: Any


class Mode(NamedTuple):
    grad: bool
    inference: bool


def current_mode() -> Mode:
    return Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled())


class Site(NamedTuple):
    """The PyTorch function that the user's code called, and where."""

    function: str
    filename: str
    line: int

    def cause(self, reason: str) -> Break:
        return Break(self.function, reason, self.filename, self.line)


@dataclass(eq=False)
class Operation:
    """`function(*args, **kwargs)`, where the function is an ATen operator, a segment, or a check on values.

    `requiring` are the inputs that required a gradient. `outputs` has an entry for each leaf of the result, which is
    None unless that leaf is a new tensor. `expected` is set where the Python code saw something that depends on
    values, a number or a shape: the rest of the tape holds only while `observed` gives the same again.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    requiring: frozenset[Value]
    mode: Mode
    site: Site
    outputs: list[Value | None] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    expected: object = None
    is_random: bool = False
    moves: bool = False
    """Whether it is a slice at a `Position`, which is left to PyTorch."""
    is_sized: bool = False
    """Whether its arguments hold any other `Position`."""

    @property
    def name(self) -> str:
        """Such as `add.Tensor`, for an ATen operator."""
        return str(self.function).removeprefix("aten.")

    @property
    def tracked(self) -> frozenset[Value]:
        """The inputs that autograd followed."""
        return self.requiring if self.mode.grad and not self.mode.inference else frozenset()

    @property
    def is_aten(self) -> bool:
        return getattr(self.function, "namespace", None) == "aten"

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def is_view(self) -> bool:
        """Whether each result is a view of the one input."""
        if self.written or len(self.inputs) != 1 or not self.results:
            return False
        return all(value.storage is self.inputs[0].storage for value in self.results)


@dataclass
class Tape:
    """`captured` holds the tensors that were not arguments: parameters, buffers, globals and constants.

    The values of `constants` never change. `differentiable` is the memory of tensors that may require a gradient.
    """

    arguments: list[Value] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    captured: dict[Value, torch.Tensor] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    constants: set[Storage] = field(default_factory=set)
    differentiable: set[Storage] = field(default_factory=set)
    mode: Mode = field(default_factory=current_mode)
    is_sized: bool = False
    """Whether its layouts may be symbolic."""

    @functools.cached_property
    def has_gradients(self) -> bool:
        return any(operation.tracked for operation in self.operations)


def substituted(tree: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """An operator's arguments, with `function` of each instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([substituted(item, kind, function) for item in tree])
    if isinstance(tree, dict):
        return {key: substituted(item, kind, function) for key, item in tree.items()}
    return tree


def with_numbers(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A call's arguments, with `function` of each symbolic number, in slices too."""

    def changed(item: Any) -> Any:
        if type(item) is not slice:
            return function(item)
        return slice(*substituted((item.start, item.stop, item.step), Symbolic, function))

    return substituted(tree, (Symbolic, slice), changed)


def instances(tree: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Those in a list, tuple or dict, at any depth."""
    if isinstance(tree, kind):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ():
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += instances(item, kind)
    return found


def flattened(result: Any) -> list[Any]:
    """The leaves of an operator's result."""
    if not isinstance(result, list | tuple):
        return [result]
    return [leaf for item in result for leaf in flattened(item)]


class SegmentCall(NamedTuple):
    """One of restride's own operations, as the function of an `Operation`."""

    segment: Segment

    def __call__(self, *arrays: Any) -> list[Any]:
        return targets.run(self.segment, arrays)


def observed(result: Any) -> object:
    """All that Python code can tell from an operator's result without reading its tensors. Never None."""
    return [layout_of(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in flattened(result)]


def listing(tape: Tape) -> object:
    """Equal for tapes that do the same to the same layouts."""
    places: dict[Value, int] = {value: place for place, value in enumerate(tape.arguments)}

    def described(item: Value | Position) -> object:
        if isinstance(item, Position):
            return example(item.number)
        held = tape.captured.get(item)
        contents = held is not None and (repr(held.tolist()) if item.storage in tape.constants else id(held))
        return places.setdefault(item, len(places)), item.layout, contents

    describe = functools.partial(substituted, kind=(Value, Position), function=described)
    steps = [(step.function, repr(describe((step.args, step.kwargs, step.outputs)))) for step in tape.operations]
    return steps, describe(tape.results)
