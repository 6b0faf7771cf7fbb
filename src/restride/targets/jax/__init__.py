"""A graph lowered to `lax`, for JAX's tracers and for its arrays on accelerators. JAX derives the gradients."""

import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from restride._support.dtypes import FLOAT64, INT64, DType
from restride._support.reductions import identity_of
from restride.arrays import adapter
from restride.arrays.jax import LIBRARY, is_tracer
from restride.graph import (
    Broadcast,
    Cast,
    Concat,
    Crops,
    Extent,
    Fold,
    Grid,
    Iota,
    Map,
    Node,
    Paste,
    Reduce,
    Reshape,
    Scan,
    Shape,
    Slice,
    Source,
    Transpose,
    Unfold,
    dims,
    walk,
)
from restride.graph.resampling import without_resampling
from restride.runtime import Segment, Shaped, to_host
from restride.targets.jax.arithmetic import cast, converted, held, mapped, reduced, scanned
from restride.targets.jax.sharding import with_explicit_axes


def run(segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
    if outs is not None:
        raise TypeError("out= cannot be written from a JAX tracer or accelerator array: use the result")
    if any(is_tracer(arrays[position]) for position in segment.deciding):
        raise TypeError(
            "the result's shape depends on a value that JAX is tracing, and JAX needs every shape to be static. Pass "
            "it as a Python int (see static_argnums of jax.jit), or move a window of fixed size with crops or take"
        )
    known = [Shaped(*LIBRARY.describe(array)) if is_tracer(array) else array for array in arrays]
    segment.infer(known)  # refuses positions that are concrete and out of bounds
    outputs, sources = segment.bind(known)
    outputs = without_resampling(outputs)
    fed: dict[Node, Any] = {node: node.data for node in walk(outputs) if isinstance(node, Source)}
    fed.update(zip(sources, arrays))
    own = {source: array for source, array in fed.items() if adapter(array) is LIBRARY}

    def compute(*values: Array) -> list[Array]:
        return _computed(outputs, fed | dict(zip(own, values)))

    return with_explicit_axes(compute, outputs, own)(*own.values())


def _computed(outputs: Sequence[Node], fed: dict[Node, Any]) -> list[Array]:
    order = walk(outputs)
    # The mean of integers is summed in float64, since float32 would lose their low bits.
    exact = any(isinstance(node, Fold | Paste) and node.dtype == FLOAT64 for node in order)
    values: dict[Node, Array] = {}
    for node in order:
        wide = exact and FLOAT64 in (node.dtype, *[operand.dtype for operand in node.operands])
        with jax.enable_x64(True) if wide else nullcontext():
            if 0 in node.shape:
                values[node] = jnp.zeros(node.shape, held(node.dtype))
            elif node in fed:
                values[node] = _imported(fed[node])
            else:
                values[node] = _lowered(node, *[values[operand] for operand in node.operands])
    return [converted(values[output], output.dtype) for output in outputs]


def _imported(array: Any) -> Array:
    if adapter(array) is LIBRARY:
        return array
    view = to_host(array)
    if view.dtype.kind in "iu" and held(view.dtype) != view.dtype:
        # Without x64, a position that is far outside must stay outside.
        limits = np.iinfo(held(view.dtype))
        view = view.clip(limits.min, limits.max)
    # A copy, since JAX may share a host buffer and read it later.
    return jnp.asarray(np.array(view, held(view.dtype)))


@functools.singledispatch
def _lowered(node: Node, *operands: Array) -> Array:
    raise NotImplementedError(f"no lowering to lax for {node.label}")


@_lowered.register
def _iota(node: Iota) -> Array:
    return lax.iota(held(INT64), node.count)


@_lowered.register
def _reshape(node: Reshape, x: Array) -> Array:
    return lax.reshape(x, node.shape)


@_lowered.register
def _transpose(node: Transpose, x: Array) -> Array:
    return lax.transpose(x, node.axes)


@_lowered.register
def _slice(node: Slice, x: Array) -> Array:
    step = node.step if node.count > 1 else 1
    low, high = sorted((node.start, node.start + (node.count - 1) * step))
    part = lax.slice_in_dim(x, low, high + 1, dims.maximum(step, -step), node.axis)
    return part if step > 0 else lax.rev(part, (node.axis,))


@_lowered.register
def _concat(node: Concat, *parts: Array) -> Array:
    return lax.concatenate([converted(part, node.dtype) for part in parts], node.axis)


@_lowered.register
def _broadcast(node: Broadcast, x: Array) -> Array:
    return lax.broadcast_in_dim(x, node.shape, tuple(range(node.ndim)))


_lowered.register(Cast, cast)
_lowered.register(Map, mapped)
_lowered.register(Reduce, reduced)
_lowered.register(Scan, scanned)


def _cells(grid: Grid) -> Array:
    """The cell of each tap of each window, in an array of shape (count, window)."""
    window, tap = (lax.broadcasted_iota(_index_dtype(grid.size), (grid.count, grid.window), axis) for axis in (0, 1))
    last = grid.size - grid.span
    return jnp.minimum(window * min(grid.stride, last), last) + tap * min(grid.dilation, grid.size)


def _index_dtype(extent: Extent) -> DType:
    return np.dtype("int32") if extent < 2**30 else held(INT64)


def _tiles(grid: Grid) -> bool:
    return grid.count * grid.window == grid.size and grid.stride == grid.window == grid.span


@_lowered.register
def _unfold(node: Unfold, x: Array) -> Array:
    for grid in node.grids:
        axis = grid.axis
        if _tiles(grid):
            x = lax.reshape(x, (*x.shape[:axis], grid.count, grid.window, *x.shape[axis + 1 :]))
        else:
            x = x.at[(*[slice(None)] * axis, _cells(grid))].get(mode="promise_in_bounds")
        x = jnp.moveaxis(x, axis + 1, -1)
    return x


@_lowered.register
def _fold(node: Fold, x: Array) -> Array:
    """One axis at a time: the windows that cover a cell are a product over the axes, so every reduction separates."""
    covered = jnp.ones((1,) * node.ndim, bool)
    for grid in reversed(node.grids):
        x = jnp.moveaxis(x, (grid.axis, -1), (0, 1))
        x = lax.reshape(x, (grid.count * grid.window, *x.shape[2:]))
        if not _tiles(grid):
            x, reached = _merged(x, (_cells(grid).ravel(),), (grid.size,), node.reduce)
            covered &= reached.reshape([grid.size if axis == grid.axis else 1 for axis in range(node.ndim)])
        x = jnp.moveaxis(x, 0, grid.axis)
    return jnp.where(covered, x, _imported(node.fill))


def _merged(values: Array, cells: tuple[Array, ...], size: Shape, reduce: str) -> tuple[Array, Array]:
    """Rows of `values` combined into a canvas whose leading extents are `size`, and the cells that some row reaches."""
    serial = lax.iota(_index_dtype(len(values)), len(values))
    last = jnp.full(size, -1, serial.dtype).at[cells].max(serial, mode="drop", wrap_negative_indices=False)
    if reduce == "last":
        return values.at[last].get(mode="clip"), last >= 0
    # JAX does not add booleans, and their sum is their maximum.
    how = reduce if reduce != "sum" else "max" if values.dtype.kind == "b" else "add"
    canvas = jnp.full((*size, *values.shape[1:]), identity_of(reduce, values.dtype))
    return getattr(canvas.at[cells], how)(values, mode="drop", wrap_negative_indices=False), last >= 0


def _starts(table: Array, extents: Sequence[Extent], window: Shape, bounds: str) -> tuple[Array, Array]:
    """Starts that keep each window inside, and which rows were valid. A traced value cannot raise an error."""
    index = held(INT64)
    if table.dtype.kind == "u" and table.dtype.itemsize >= index.itemsize:
        ceiling = np.array(np.iinfo(index).max, table.dtype)
        table = table % np.array(extents, table.dtype) if bounds == "wrap" else jnp.minimum(table, ceiling)
    table, sizes = converted(table, INT64), np.array(extents, index)
    if bounds == "wrap":
        table %= sizes
    elif bounds == "index":
        table = jnp.where(table < 0, table + sizes, table)
    inside = jnp.clip(table, 0, sizes - np.array(window, index))
    return inside, None if bounds in ("clamp", "wrap") else (inside == table).all(axis=1)


@_lowered.register
def _crops(node: Crops, x: Array, table: Array) -> Array:
    starts, valid = _starts(table, [x.shape[axis] for axis in node.axes], node.window, node.bounds)
    if valid is not None:
        # A window that JAX finds outside is filled as jnp.take fills it: with NaN, or an extreme integer.
        starts = jnp.where(valid[:, None], starts, -1)
    layout = lax.GatherDimensionNumbers(tuple(range(1, node.ndim)), (), node.axes)
    return lax.gather(x, starts, layout, node.shape[1:], mode="promise_in_bounds" if valid is None else "fill")


@_lowered.register
def _paste(node: Paste, x: Array, table: Array) -> Array:
    fill, rank = _imported(node.fill), len(node.axes)
    if not x.size:
        return jnp.full(node.shape, fill)
    starts, valid = _starts(table, node.size, node.window, node.bounds)
    if valid is not None:
        starts = jnp.where(valid[:, None], starts, -np.array(node.window, starts.dtype))
    x = jnp.moveaxis(x, [axis + 1 for axis in node.axes], range(1, rank + 1))
    taps = x.shape[: rank + 1]
    cells = tuple(
        (starts[:, axis].reshape(-1, *[1] * rank) + lax.broadcasted_iota(starts.dtype, taps, axis + 1)).ravel()
        for axis in range(rank)
    )
    canvas, covered = _merged(x.reshape(math.prod(taps), *x.shape[rank + 1 :]), cells, node.size, node.reduce)
    canvas = jnp.where(covered.reshape(*node.size, *[1] * (node.ndim - rank)), canvas, fill)
    return jnp.moveaxis(canvas, range(rank), node.axes)
