"""Finishing complete rows, and putting them in the result."""

from collections.abc import Callable, Sequence
from typing import Any

from restride._support.dtypes import DType
from restride._support.errors import ShapeError
from restride.arrays import Stored, adapter, describe, is_array
from restride.frontend.tensor import Tensor
from restride.runtime import placement
from restride.tiling.canvas import Canvas
from restride.tiling.layout import OP, Places, replaced
from restride.tiling.workspace import Workspace

# Thin slabs stay in the cache from their division until `finish` has read them, and their memory is used again.
_SLAB_BYTES = 8 << 20


def returned_array(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        return value.compute()
    if not is_array(value):
        raise TypeError(f"{OP}: {name} must return one array, not a {type(value).__name__}")
    return value


def check_out(out: Any, shape: tuple[int, ...], dtype: DType) -> None:
    placement.check_targets([placement.writable_view(out)], [(shape, dtype)])


def finished_axes(before: tuple[int, ...], after: tuple[int, ...], axes: Sequence[int]) -> Sequence[int]:
    """Where the tiled axes are, once `finish` has turned a slab of shape `before` into one of shape `after`."""
    found = axes if len(after) == len(before) else range(len(after))
    if [after[axis] for axis in found] != [before[axis] for axis in axes]:
        raise ShapeError(
            f"{OP}: finish turned a slab of shape {before} into {after}; it must keep the extents of the tiled "
            f"axes {tuple(axes)}, and either keep the rank or return only those axes"
        )
    return found


def _chunk_shape(stored: Any) -> Sequence[int] | None:
    """The unit in which an array is written. Dask and xarray list the extent of every chunk on each axis."""
    for name in ("shards", "chunks"):
        chunks = getattr(stored, name, None)  # on a DataArray this may be a coordinate
        if isinstance(chunks, tuple | list):
            return [max(extent) if isinstance(extent, tuple) else extent for extent in chunks]
    return None


class Writer:
    """Moves rows from a canvas to `out`, or to a new array. `shape` and `dtype` are the result's before `finish`."""

    def __init__(
        self,
        workspace: Workspace,
        places: Sequence[Places],
        shape: tuple[int, ...],
        dtype: DType,
        finish: Callable[[Any], Any] | None,
        out: Any,
    ) -> None:
        self._workspace, self._places, self._shape, self._finish = workspace, places, shape, finish
        self._out = out
        self._target: Any = None
        self._stored = out is not None and isinstance(adapter(out).view(out), Stored)
        if finish is None:
            self._open(shape, dtype, places[0].axis)
        chunks = _chunk_shape(out) if self._stored else None
        self.chunk_rows = chunks[places[0].axis if len(chunks) == len(shape) else 0] if chunks else 0
        """The thickness in which storage is best written, if it has one."""

    def write(self, canvas: Canvas, stop: int) -> None:
        """Move every row below `stop`."""
        most = canvas.length if self._stored else max(_SLAB_BYTES // canvas.row_bytes, 1)
        for rows in canvas.runs(canvas.done, stop, most):
            self._write_run(canvas, rows)
            canvas.release(rows)

    def result(self, canvas: Canvas) -> Any:
        self.write(canvas, self._places[0].size)
        if self._target is None:  # there are no rows, and only `finish` knows the dtype
            self._write_run(canvas, range(0))
        return self._workspace.present(self._target) if self._out is None else self._out

    def _write_run(self, canvas: Canvas, rows: range) -> None:
        if self._finish is None and self._workspace.holds(self._target):
            self._workspace.store(self._target, self._key(rows), canvas.resolve, *canvas.operands(rows))
            return
        slab = self._workspace.empty(replaced(self._shape, self._places, [len(rows)]), canvas.dtype)
        self._workspace.store(slab, ..., canvas.resolve, *canvas.operands(rows))
        if self._finish is not None:
            slab = self._finished(self._finish, slab, rows)
        self._target[self._key(rows)] = self._destination.bring(slab)

    def _finished(self, finish: Callable[[Any], Any], slab: Any, rows: range) -> Any:
        before, first = tuple(slab.shape), self._places[0]
        try:
            slab = finish(self._workspace.present(slab))
        except Exception as error:
            error.add_note(f"{OP}: finish raised this on the slab {rows.start}:{rows.stop} of axis {first.axis}")
            raise
        slab = returned_array(slab, "finish")
        after, dtype = describe(slab)
        axis = finished_axes(before, after, [axis.axis for axis in self._places])[0]
        whole = (*after[:axis], first.size, *after[axis + 1 :])
        if self._target is None:
            self._open(whole, dtype, axis)
        if (whole, dtype) != describe(self._target):
            shape, earlier = describe(self._target)
            error_type = ShapeError if whole != shape else TypeError
            raise error_type(
                f"{OP}: finish gave slabs of a {earlier} array {shape}, and then of a {dtype} array {whole}"
            )
        return slab

    def _open(self, shape: tuple[int, ...], dtype: DType, axis: int) -> None:
        if self._out is not None:
            check_out(self._out, shape, dtype)
        self._target = self._workspace.empty(shape, dtype) if self._out is None else self._out
        self._destination, self._axis = Workspace(self._target), axis

    def _key(self, rows: range) -> tuple[slice, ...]:
        return (*[slice(None)] * self._axis, slice(rows.start, rows.stop))
