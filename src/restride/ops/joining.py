"""Operations that join, split and repeat."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import DType, as_dtype
from restride._support.errors import ShapeError
from restride._support.symbolic import fixed
from restride.graph import Dim, Extent, Node, constant, dims, movement, require
from restride.graph.movement import with_extent
from restride.ops.arguments import integers, nested, one_axis, operand, several_axes
from restride.ops.arithmetic import astype
from restride.ops.gather import take
from restride.ops.indexing import python_span
from restride.ops.shaping import expand_dims, reshape
from restride.ops.ufuncs import WEAK, promoted

MAX_PARTS = 200_000
_FEW_SECTIONS = 16


def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind") -> Node:
    """Arrays end to end along an existing axis; flattened first where `axis` is None."""
    if axis is None and not isinstance(arrays, Node):
        arrays = _with_typed_numbers(list(arrays), dtype)
    return _join(parts_of(arrays, "concatenate"), axis, dtype, casting, "concatenate")


def _with_typed_numbers(arrays: list[Any], dtype: Any) -> list[Any]:
    """A Python number takes the precision of the result."""
    if not any(array.__class__ in WEAK for array in arrays):
        return arrays
    parts = [fixed(array) if array.__class__ in WEAK else operand(array) for array in arrays]
    common = np.result_type(*[getattr(part, "dtype", part) for part in parts]) if dtype is None else as_dtype(dtype)
    return [promoted(part, np.result_type(common, part)) if type(part) in WEAK else part for part in parts]


def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: str = "same_kind") -> Node:
    """Arrays of one shape, joined along a new axis."""
    parts = parts_of(arrays, "stack")
    position = one_axis(axis, parts[0].ndim + 1, "stack")
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ShapeError(f"stack: arrays must have one shape, not {sorted({str(part.shape) for part in parts})}")
    return _join([expand_dims(part, position) for part in parts], position, dtype, casting, "stack")


def parts_of(arrays: Any, op: str) -> list[Node]:
    parts = list(unstack(arrays)) if isinstance(arrays, Node) else [operand(array) for array in arrays]
    if not parts:
        raise ShapeError(f"{op}: needs at least one array")
    part_count(len(parts), op)
    return parts


def _join(parts: Sequence[Node], axis: Any, dtype: Any, casting: str, op: str) -> Node:
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    first = parts[0].shape
    if not first:
        raise ShapeError(f"{op}: arrays with no axes cannot be joined")
    position = one_axis(axis, len(first), op)
    common = _joined_dtype(parts, dtype)
    agreed = tuple([_best_known_extent(parts, other) for other in range(len(first))])
    joined = []
    for index, part in enumerate(parts):
        same = [dims.equal(a, b) for other, (a, b) in enumerate(zip(part.shape, agreed)) if other != position]
        rule = "{}: array {} has shape {} and array 0 has shape {}; they may differ only on axis {}"
        part = require(
            part, dims.both(int(part.ndim == len(first)), *same), rule, op, index, part.shape, first, position
        )
        part = movement.reshape(part, with_extent(agreed, position, part.shape[position]))
        joined.append(astype(part, common, casting=casting))
    return movement.concat(joined, position)


def _joined_dtype(parts: Sequence[Node], dtype: Any) -> DType:
    one_of_each = {part.dtype: part for part in parts}
    if dtype is None:
        return np.result_type(*one_of_each)
    # A dtype without a size or unit, such as `str`, gets one from each part, and must hold them all.
    sized = {astype(part, dtype).dtype for part in one_of_each.values()}
    return np.result_type(*sized) if len(sized) > 1 else sized.pop()


def _best_known_extent(parts: Sequence[Node], axis: int) -> Extent:
    """Where any part knows an extent, the result does."""
    known = (part.shape[axis] for part in parts if axis < part.ndim and dims.is_known(part.shape[axis]))
    return next(known, parts[0].shape[axis])


def split(x: Node, indices_or_sections: Any, axis: Any = 0) -> list[Node]:
    """A list of equal sections, or of the pieces between cut points."""
    return _split(x, indices_or_sections, axis, "split")


def array_split(x: Node, indices_or_sections: Any, axis: Any = 0) -> list[Node]:
    """As `split`, but sections need not be equal: the first ones are one longer."""
    return _split(x, indices_or_sections, axis, "array_split")


def _split(x: Node, cuts: Any, axis: Any, op: str) -> list[Node]:
    position = one_axis(axis, x.ndim, op)
    extent, cuts = x.shape[position], nested(cuts, op, "indices_or_sections")
    if isinstance(cuts, list):
        cuts = integers(cuts, op, "indices_or_sections")
        spans = [python_span(extent, start, end, 1) for start, end in zip([None, *cuts], [*cuts, None])]
        return [movement.sliced(x, position, start, count) for start, _, count in spans]
    sections = part_count(cuts, op)
    if sections < 1:
        raise ShapeError(f"{op}: the number of sections must be above 0, not {sections}")
    size, longer = extent // sections, extent % sections
    if op == "split":
        rule = "split: axis {} of extent {} does not divide into {} equal sections"
        x, longer = require(x, dims.equal(longer, 0), rule, position, extent, sections), 0
    starts = [index * size + dims.minimum(index, longer) for index in range(sections + 1)]
    if op == "array_split" and sections <= _FEW_SECTIONS:
        # The same cuts, in a form whose differences print well where the extent is unknown.
        starts = [0, *itertools.accumulate((extent + sections - 1 - index) // sections for index in range(sections))]
    return [movement.sliced(x, position, start, stop - start) for start, stop in itertools.pairwise(starts)]


def unstack(x: Node, *, axis: Any = 0) -> tuple[Node, ...]:
    """A tuple with one array for each index of an axis."""
    position = one_axis(axis, x.ndim, "unstack")
    rest = x.shape[:position] + x.shape[position + 1 :]
    count = part_count(x.shape[position], "unstack")
    return tuple([movement.reshape(movement.sliced(x, position, index, 1), rest) for index in range(count)])


def part_count(count: Extent | None, op: str) -> int:
    if not isinstance(count, int):
        raise ShapeError(f"{op}: the number of parts must be known, not {count}")
    if count > MAX_PARTS:
        raise ShapeError(f"{op}: {count} parts are more than the limit of {MAX_PARTS}")
    return count


def roll(x: Node, shift: Any, axis: Any = None) -> Node:
    """Elements shifted along axes, and wrapped around at the ends; the flattened array where `axis` is None."""
    if axis is None:
        return movement.reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts, axes = integers(shift, "roll", "shift"), list(several_axes(axis, x.ndim, "roll", repeats=True))
    if len(shifts) != len(axes):
        if 1 not in (len(shifts), len(axes)):
            raise ShapeError(f"roll: shifts {shifts} and axes {axes} must be equally long")
        shifts, axes = (shifts * len(axes), axes) if len(shifts) == 1 else (shifts, axes * len(shifts))
    for position in dict.fromkeys(axes):
        extent = x.shape[position]
        moved = sum(amount for amount, named in zip(shifts, axes) if named == position) % dims.maximum(extent, 1)
        if moved != 0:
            tail, head = (
                movement.sliced(x, position, extent - moved, moved),
                movement.sliced(x, position, 0, extent - moved),
            )
            x = movement.concat([tail, head], position)
    return x


def tile(x: Node, reps: Any) -> Node:
    """The whole array repeated `reps` times along each axis."""
    counts = integers(reps, "tile", "reps")
    x = require(
        x, dims.both(*[dims.at_least(count, 0) for count in counts]), "tile: reps {} must not be negative", counts
    )
    x = movement.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = repeated(x, axis, count, whole=True)
    return x


def repeat(x: Node, repeats: Any, axis: Any = None) -> Node:
    """Each element repeated along an axis, all equally or each by its own count."""
    if axis is None or x.ndim == 0:
        x, axis = reshape(x, -1), 0 if axis is None else axis
    position, counts = one_axis(axis, x.ndim, "repeat"), integers(repeats, "repeat", "repeats")
    natural = dims.both(*[dims.at_least(count, 0) for count in counts])
    x = require(x, natural, "repeat: repeats {} must not be negative", counts)
    if len(counts) == 1:
        return repeated(x, position, counts[0], whole=False)
    rule = "repeat: {} counts do not fit axis {} of shape {}"
    x = require(x, dims.equal(len(counts), x.shape[position]), rule, len(counts), position, x.shape)
    if any(isinstance(count, Dim) for count in counts):
        rows = [repeated(movement.sliced(x, position, i, 1), position, n, whole=False) for i, n in enumerate(counts)]
        return movement.concat(rows, position)
    movement.full(with_extent(x.shape, position, sum(counts)), x.dtype)  # refuses a size that overflows
    return take(x, constant(np.repeat(np.arange(len(counts)), np.array(counts, np.int64))), position)


def repeated(x: Node, axis: int, count: Extent, *, whole: bool) -> Node:
    """An axis made `count` times as long, by repeating the whole of it or each element."""
    if count == 1:
        return x
    result = with_extent(x.shape, axis, x.shape[axis] * count)
    new_axis = axis if whole else axis + 1
    x = movement.reshape(x, (*x.shape[:new_axis], 1, *x.shape[new_axis:]))
    return movement.reshape(movement.broadcast(x, with_extent(x.shape, new_axis, count)), result)
