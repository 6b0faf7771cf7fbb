"""Arrays of different shapes, padded to one shape and stacked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._support.dtypes import BOOL
from restride._support.errors import ShapeError
from restride.graph import Extent, Node, dims, movement, require
from restride.ops.arguments import choice, fill_operand, for_each_axis, integers
from restride.ops.joining import parts_of, stack
from restride.ops.padding import pad_axis

_HALVES_BEFORE = {"right": 0, "center": 1, "left": 2}


class AxisRule(NamedTuple):
    """How one axis is padded. Of the two halves of the padding, `halves_before` come before the data."""

    halves_before: int
    multiple: Any
    size: Any

    def extent(self, largest: Any) -> Any:
        return dims.ceil_div(largest, self.multiple) * self.multiple if self.size is None else self.size

    def start(self, padding: Any) -> Any:
        return padding * self.halves_before // 2


def axis_rules(side: Any, multiple: Any, size: Any, ndim: int) -> list[AxisRule]:
    sides = list(side) if isinstance(side, tuple | list) else [side]
    sides = [choice(name, list(_HALVES_BEFORE), "collate", "side") for name in sides]
    multiples, sizes = integers(multiple, "collate", "multiple"), integers(size, "collate", "size", optional=True)
    if any(dims.at_least(each, 1) != 1 for each in multiples):
        raise ShapeError(f"collate: multiple must be known to be at least 1, not {multiple}")
    if any(each is not None and dims.at_least(each, 0) == 0 for each in sizes):
        raise ShapeError(f"collate: size {size} must not be negative")
    given = {"side": sides, "multiple": multiples, "size": sizes}
    columns = [for_each_axis(values, ndim, "collate", name) for name, values in given.items()]
    return [AxisRule(_HALVES_BEFORE[name], step, extent) for name, step, extent in zip(*columns)]


def collate(
    arrays: Any, *, fill: Any = 0, side: Any = "right", multiple: Any = 1, size: Any = None, mask: bool = False
) -> Node | tuple[Node, Node]:
    """Arrays of one rank and dtype, padded with `fill` to a common shape and stacked on a new first axis.

    The padding goes on the `side`: right, left, or center with the odd cell last. Each extent is the largest, rounded
    up to `multiple`, unless `size` gives it. These three take one value, or one for each axis.
    With `mask=True` the result is `(batch, mask)`, and the mask is true on data.
    """
    parts = parts_of(arrays, "collate")
    first = parts[0]
    for index, part in enumerate(parts):
        if part.ndim != first.ndim:
            shapes = f"array {index} has shape {part.shape} and array 0 has shape {first.shape}"
            raise ShapeError(f"collate: {shapes}; they must have one rank")
        if part.dtype != first.dtype:
            raise TypeError(f"collate: array {index} has dtype {part.dtype} and array 0 has dtype {first.dtype}")
    rules = axis_rules(side, multiple, size, first.ndim)
    value = fill_operand(fill, first.dtype, "collate")
    columns = zip(*[part.shape for part in parts])
    shape = [rule.extent(_largest(extents)) for rule, extents in zip(rules, columns)]

    def batch(contents: Sequence[Node], border: Node) -> Node:
        fitting = [_fitting(part, index, rules) for index, part in enumerate(contents)]
        return stack([_padded(part, shape, rules, border) for part in fitting])

    if not mask:
        return batch(parts, value)
    covered = [movement.full(part.shape, BOOL, True) for part in parts]
    return batch(parts, value), batch(covered, movement.full((), BOOL))


def _largest(extents: Sequence[Extent]) -> Extent:
    return functools.reduce(dims.maximum, dict.fromkeys(extents))


def _fitting(part: Node, index: int, rules: Sequence[AxisRule]) -> Node:
    for axis, (rule, extent) in enumerate(zip(rules, part.shape)):
        if rule.size is not None:
            message = "collate: array {} of shape {} is longer than size {} on axis {}"
            part = require(part, dims.at_least(rule.size, extent), message, index, part.shape, rule.size, axis)
    return part


def _padded(part: Node, shape: Sequence[Extent], rules: Sequence[AxisRule], border: Node) -> Node:
    for axis, (rule, extent) in enumerate(zip(rules, shape)):
        padding = extent - part.shape[axis]
        before = rule.start(padding)
        part = pad_axis(part, axis, (before, padding - before), "constant", (border, border), "collate")
    return part
