"""Warping: each result is read at a position that a matrix or an array of coordinates gives."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from restride._support.dtypes import FLOAT32, FLOAT64, DType, is_float, is_number
from restride._support.errors import ShapeError
from restride.graph import Extent, Node, Shape, broadcast, cast, dims, require, reshape
from restride.graph.elementwise import Term
from restride.graph.movement import sliced
from restride.ops import sampling
from restride.ops.arguments import choice, fill_operand, for_each_axis, integers, operand
from restride.ops.filtering import by_parts, check_numbers, entry, named_axes, working_dtype
from restride.ops.joining import stack
from restride.ops.padding import modes_for, pad_axis
from restride.ops.sampling import Sampler, Tap, number

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_MOST_TAPS = 4096


def warp(
    x: Node,
    mapping: Any,
    size: Any = None,
    *,
    axis: Any = None,
    method: str = "linear",
    mode: Any = "constant",
    fill: Any = 0,
) -> Node:
    """`x` read at other positions, which count cells on the `n` axes of `axis`, by default the last.

    `mapping` is a homogeneous matrix of shape `(n + 1, n + 1)` that takes each result's index to its position in `x`,
    or the positions themselves, of shape `(n, *size)`. `method` is `nearest`, `linear` or `cubic`. `mode` and `fill`
    extend `x` as in `pad`. The dtype is kept: integers round to nearest and saturate.
    """
    choice(method, [*_OFFSETS], "warp", "method")
    if method != "nearest":
        check_numbers(x, "warp")
    mapping = stack([*map(operand, mapping)]) if isinstance(mapping, tuple) and mapping else operand(mapping)
    x, axes, positions = _positions(x, mapping, size, axis)
    modes, grid = modes_for(mode, len(axes), "warp"), positions[0].node.shape
    # Rounding to the nearest cell, and folding by a period, would lose the last bits of float32 positions.
    positions = [
        position.cast(FLOAT64) if method == "nearest" or each not in ("constant", "edge") else position
        for position, each in zip(positions, modes)
    ]
    if len(_OFFSETS[method]) ** len(axes) > _MOST_TAPS:
        raise ShapeError(f"warp: {method} on {len(axes)} axes would read more than {_MOST_TAPS} cells for each result")
    value = fill_operand(fill, x.dtype, "warp")
    extents, has_no_result = [x.shape[axis] for axis in axes], dims.equal(dims.product(grid), 0)
    for axis, extent, each in zip(axes, extents, modes):
        if each != "constant":
            rule = "warp: axis {} is empty, so mode {!r} has nothing to extend it with"
            x = require(x, dims.either(dims.less(0, extent), has_no_result), rule, axis, each)
        if dims.less(0, extent) != 1:  # a gather needs a cell to read
            x = pad_axis(x, axis, (0, dims.equal(extent, 0)), "constant", (value, value), "warp")

    def sampled(x: Node, value: Node) -> Node:
        sampler, dtype = Sampler(x, axes, grid), working_dtype(x.dtype)
        lines = [_Line(*each, method, dtype) for each in zip(positions, extents, modes)]
        if method == "nearest":
            tap_of_each = [Tap(line.taps[0].cell, None, line.taps[0].inside or line.is_near) for line in lines]
            return sampler.placed(sampler.value(tap_of_each, value).node)
        blend = _of_floats if is_float(x.dtype) else _of_integers
        return sampler.placed(blend(sampler, lines, cast(value, dtype)).node)

    return sampled(x, value) if method == "nearest" else by_parts(sampled, x, value, is_near_range=True)


def _positions(x: Node, mapping: Node, size: Any, axis: Any) -> tuple[Node, tuple[int, ...], list[Term]]:
    """`x` under the rules that wait for run time, the warped axes, and each result's position on them."""
    if not is_number(mapping.dtype) or mapping.dtype.kind in "bc":
        raise TypeError(f"warp: mapping must hold real numbers, not {mapping.dtype}")
    if not mapping.ndim or not dims.is_known(mapping.shape[0]) or not mapping.shape[0]:
        raise ShapeError(f"warp: mapping must be a matrix or have a row for each axis, and has shape {mapping.shape}")
    rows, extents = operator.index(mapping.shape[0]), None if size is None else integers(size, "warp", "size")
    is_square = mapping.ndim == 2 and rows > 1 and mapping.shape[1] == rows
    is_matrix = is_square and (axis is None or len(integers(axis, "warp", "axis")) != rows)
    axes = named_axes(axis, rows - is_matrix, x, "warp", "a mapping")
    if not is_matrix:
        grid = mapping.shape[1:]
        if extents is not None:
            fits = len(extents) == len(grid) and dims.both(*map(dims.equal, extents, grid))
            x = require(x, fits, "warp: size {} is not that of the coordinates, {}", extents, grid)
        mapping = cast(mapping, FLOAT32 if mapping.dtype == working_dtype(x.dtype) == FLOAT32 else FLOAT64)
        return x, axes, [Term(reshape(sliced(mapping, 0, row, 1), grid)) for row in range(rows)]
    extents = [x.shape[axis] for axis in axes] if extents is None else for_each_axis(extents, len(axes), "warp", "size")
    x = require(x, dims.both(*[dims.at_least(n, 0) for n in extents]), "warp: size {} must not be negative", extents)
    grid, matrix = tuple([dims.maximum(extent, 0) for extent in extents]), cast(mapping, FLOAT64)
    *products, scale = (
        affine(matrix, row * rows, entry(matrix, (row + 1) * rows - 1, (1,) * len(grid)), grid) for row in range(rows)
    )
    return x, axes, [product / scale for product in products]


def affine(matrix: Node, first: int, offset: Term, grid: Shape) -> Term:
    """`offset` plus the product of each index of a grid with the entries of `matrix` from `first` on."""
    for axis in range(len(grid)):
        index = sampling.counting(grid, axis, matrix.dtype)
        offset = sampling.added(offset, index * entry(matrix, first + axis, index.node.shape))
    return Term(broadcast(offset.node, grid))


class _Line:
    """The taps on one axis. Where a position is not `is_near`, its result is the fill.

    `fraction` is how far a position lies past its tap `centre`.
    """

    def __init__(self, position: Term, extent: Extent, mode: str, method: str, dtype: DType) -> None:
        offsets = _OFFSETS[method]
        position = position + 0.5 if method == "nearest" else position
        if mode in ("constant", "edge"):
            low, high = position.like(-max(offsets[-1], 1)), number(extent - offsets[0], position)
            given, position = position, sampling.clamped(position, low, high)
            self.is_near = given.equals(given if mode == "edge" else position)
        else:
            period = number(sampling.period_of(extent, mode), position)
            position = position - (position / period).apply("floor") * period
            self.is_near = position.equals(position)
            position = position.only((position > 0) & (position < period))
        start = position.apply("floor")
        first, self.fraction = sampling.as_cell(start, extent), (position - start).cast(dtype)
        t, self.centre = self.fraction, offsets.index(0)
        weights = sampling.cubic_weights(t, -0.5) if method == "cubic" else [t.like(1) - t, t]
        cells = [first + offset if offset else first for offset in offsets]
        self.taps = [
            Tap(
                sampling.folded(cell, extent, mode),
                weight,
                sampling.is_inside(cell, extent) if mode == "constant" else None,
            )
            for cell, weight in zip(cells, weights)
        ]


def _of_floats(sampler: Sampler, lines: Sequence[_Line], fill: Node) -> Term:
    def along(chosen: Sequence[Tap]) -> Term:
        if len(chosen) == len(lines):
            return sampler.value(chosen, fill)
        line = lines[len(chosen)]
        values = [along((*chosen, tap)) for tap in line.taps]
        total = functools.reduce(operator.add, map(sampler.weighted, values, line.taps))
        # On a cell itself, a neighbour that is not finite has no say. Any other total keeps its slope.
        return total.replaced(total.is_nan() & sampler.spread(line.fraction.equals(0)), values[line.centre])

    return sampler.filled(along(()), [line.is_near for line in lines], fill)


def _of_integers(sampler: Sampler, lines: Sequence[_Line], fill: Node) -> Term:
    """Every cell is finite, so a tap outside can lose its weight to the fill, once for all channels."""
    taps, shares = [], []
    for line in lines:
        kept = [line.is_near if tap.inside is None else tap.inside for tap in line.taps]
        weights = [tap.weight.only(keeps) for tap, keeps in zip(line.taps, kept) if tap.weight is not None]
        taps.append([Tap(tap.cell, weight) for tap, weight in zip(line.taps, weights)])
        shares.append(functools.reduce(operator.add, weights))
    covered = functools.reduce(operator.mul, shares)
    return sampler.blend(taps, fill) + sampler.spread(
        (covered.like(1) - covered) * Term(broadcast(fill, covered.node.shape))
    )
