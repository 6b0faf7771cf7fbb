"""Finishing complete blocks, and putting them in the result."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.dtypes import DType, is_float
from restride._support.errors import ShapeError
from restride.arrays import Stored, adapter, describe
from restride.arrays.stored import release_pages
from restride.arrays.writing import store
from restride.runtime import placement
from restride.tiling import files, space, steps
from restride.tiling.argmax import search_in
from restride.tiling.assembling import Assembler
from restride.tiling.background import Lane
from restride.tiling.job import Product, returned_array
from restride.tiling.layout import OP, Box, replaced
from restride.tiling.steps import Labels, Resolution, Step
from restride.tiling.workspace import Workspace

_RELEASE_EVERY_BYTES = 8 << 20


def check_out(out: Any, shape: tuple[int, ...], dtype: DType) -> DType:
    """The dtype in which `out` takes a result. Floats may have another precision, and an unlimited dimension grows."""
    view = placement.writable_view(out)
    if (is_float(view.dtype) and is_float(dtype)) or view.dtype.kind == dtype.kind == "c":
        dtype = view.dtype
    if isinstance(view, Stored) and len(view.shape) == len(shape):
        extents = zip(files.fixed_extents(out), view.shape, shape)
        view = view._replace(
            shape=tuple([max(now, wanted) if fixed is None else now for fixed, now, wanted in extents])
        )
    placement.check_targets([view], [(shape, dtype)])
    return dtype


def finished_axes(before: tuple[int, ...], after: tuple[int, ...], axes: Sequence[int]) -> Sequence[int]:
    """Where the tiled axes are, once `finish` has turned a slab of shape `before` into one of shape `after`."""
    found = axes_at(len(after), len(before), axes)
    if len(after) not in (len(before), len(axes)) or [after[axis] for axis in found] != [before[axis] for axis in axes]:
        raise ShapeError(
            f"{OP}: finish turned a slab of shape {before} into {after}; it must keep the extents of the tiled "
            f"axes {tuple(axes)}, and either keep the rank or return only those axes"
        )
    return found


def axes_at(rank: int, rank_before: int, axes: Sequence[int]) -> Sequence[int]:
    """The tiled axes of a result that has kept its rank, or has only those."""
    return axes if rank == rank_before else [sorted(axes).index(axis) for axis in axes]


class Writer:
    """Moves the blocks of one result to `out`, or to a new array. Writes to storage go through `lane`."""

    def __init__(self, workspace: Workspace, product: Product, out: Any, lane: Lane) -> None:
        self._workspace, self._product, self._out, self._lane = workspace, product, out, lane
        self._sizes = [axis.size for axis in product.places]
        self.axes: Sequence[int] = [axis.axis for axis in product.places]
        """Where the tiled axes are in the finished result."""
        self._target: Any = None
        self._labels: Labels | None = None
        self._assembler: Assembler | None = None
        self._unreleased = 0
        self.has_out = out is not None
        self._is_stored = self.has_out and isinstance(adapter(out).view(out), Stored)
        self.latest: Box | None = None
        """The last block written that any tile reached."""
        if product.finish is None:
            self._open(replaced(product.shape, product.places, self._sizes), product.dtype)
        chunks = files.chunk_shape(out, writing=True) if self._is_stored else None
        self.chunks: list[int] | None = None
        """On each tiled axis, the extent in which storage is best written."""
        if chunks is not None and len(chunks) in (len(product.shape), len(self.axes)):
            self.chunks = [chunks[axis] for axis in axes_at(len(chunks), len(product.shape), self.axes)]

    @property
    def new_result(self) -> Any:
        """The array that will be returned, if blocks would go into it as they are."""
        return None if self.has_out or self._product.finish is not None else self._target

    @property
    def is_searching(self) -> bool:
        """Whether `finish` has turned out to be an argmax or an argmin, which is fused."""
        return self._labels is not None

    def assemble_chunks(self, cleanup: ExitStack) -> None:
        """Blocks will be parts of `chunks`."""
        assert self.chunks is not None
        self._assembler = Assembler(self.chunks, self._sizes, cleanup)

    def complete_rows(self, rows: int) -> int:
        """How many have gone to `out`, of the `rows` on the first tiled axis whose blocks have all come."""
        return rows if self._assembler is None else self._assembler.complete_rows(rows)

    def write(self, box: Box, resolution: Resolution, operands: Sequence[Any], is_blank: bool) -> bool:
        """`box` has the block's cells on each tiled axis. Says whether the block's totals were kept."""
        finish = None if self._labels else self._product.finish
        outcome = self._labels or (self._dtype if finish is None else self._product.dtype)
        step, is_kept = Step(steps.resolved, resolution, outcome), False
        written: Box | None = box
        if finish is None and not self.has_out:
            self._workspace.update(self._target, self._key(box), step, *operands)
        elif finish is None and self._workspace.holds(self._target):
            self._workspace.store(self._target, self._key(box), step, *operands)
        else:
            is_kept = len(operands) == 1 and not self._labels and describe(operands[0]) == (resolution.shape, outcome)
            block = operands[0] if is_kept else self._resolved(resolution, outcome, step, operands)
            if finish is not None:
                block = self._finished(finish, block, box)
            written = self._assign(box, self._destination.bring(block), may_be_reused=finish is not None)
        self._unreleased += math.prod(resolution.shape) * self._product.dtype.itemsize
        if self._unreleased >= _RELEASE_EVERY_BYTES:
            self._unreleased = 0
            release_pages(self._out)
        if written is not None and not is_blank:
            self.latest = self._key(written)
        return is_kept

    def result(self) -> Any:
        if self.has_out:
            return self._out
        if self._labels is None or self._labels.dtype == self._description[1]:
            return self._workspace.present(self._target)
        result = self._workspace.empty(*self._description)
        self._workspace.update(result, ..., Step(steps.converted, self._description[1]), self._target)
        return self._workspace.present(result)

    def _resolved(self, resolution: Resolution, outcome: Labels | DType, step: Step, operands: Sequence[Any]) -> Any:
        shape = resolution.shape
        if isinstance(outcome, Labels):
            _, axis, keepdims, dtype = outcome
            shape = (*shape[:axis], *[1] * keepdims, *shape[axis + 1 :])
        else:
            dtype = outcome
        block = self._workspace.empty(shape, dtype)
        self._workspace.update(block, ..., step, *operands)
        return block

    def _assign(self, box: Box, block: Any, may_be_reused: bool) -> Box | None:
        """The cells that are written now."""
        if describe(block)[1] != self._dtype and self.has_out:
            block, may_be_reused = Step(steps.converted, self._dtype)(block), False
        if not self._is_stored:
            self._target[self._key(box)] = block
            return box
        block = block.copy() if may_be_reused else block
        if self._assembler is not None:
            if (chunk := self._assembler.add(box, block, self.axes)) is None:
                return None
            box, block = chunk
        self._lane.behind(functools.partial(self._store, self._key(box), block), block.nbytes)
        return box

    def _store(self, key: Box, block: Any) -> None:
        try:
            space.check_room(self._target, key, self._description[0])
            store(self._target, key, block)
        except Exception as error:
            error.add_note(f"{OP}: this was raised while out[{shown(key)}] was written")
            raise

    def _finished(self, finish: Callable[[Any], Any], block: Any, box: Box) -> Any:
        before, axes = tuple(block.shape), [axis.axis for axis in self._product.places]
        try:
            block = finish(self._workspace.present(block))
        except Exception as error:
            error.add_note(f"{OP}: finish raised this on the slab {shown(box)} of axes {tuple(axes)}")
            raise
        block = returned_array(block, "finish")
        after, dtype = describe(block)
        self.axes = finished_axes(before, after, axes)
        sizes = dict(zip(self.axes, self._sizes))
        whole = tuple(sizes.get(axis, extent) for axis, extent in enumerate(after))
        if self._target is None:
            self._labels = self._labels_like(finish, after, dtype)
            if self._labels and not self.has_out and self._workspace.is_plain(block):
                self._labels = _narrowed(self._labels, self._product.shape)
            self._open(whole, dtype)
        if (whole, dtype) != self._description:
            shape, earlier = self._description
            error_type = ShapeError if whole != shape else TypeError
            raise error_type(
                f"{OP}: finish gave slabs of a {earlier} array {shape}, and then of a {dtype} array {whole}"
            )
        return block

    def _labels_like(self, finish: Callable[[Any], Any], after: tuple[int, ...], dtype: DType) -> Labels | None:
        """What can take the place of `finish`, now that it has run once and shown its result's rank and dtype."""
        product, rank = self._product, len(self._product.shape)
        search = search_in(finish) if product.dtype.kind in "iuf" and dtype.kind in "iu" else None
        if search is None or any(axis.axis == search[1] % rank for axis in product.places):
            return None
        return Labels(search[0], search[1] % rank, len(after) == rank, dtype)

    def _open(self, shape: tuple[int, ...], dtype: DType) -> None:
        held = self._labels.dtype if self._labels else dtype
        self._target = self._out if self.has_out else self._workspace.empty(shape, held)
        with self._lane.lock:  # asking `out` for its shape may call the library in which another thread is reading
            self._dtype = check_out(self._out, shape, dtype) if self.has_out else dtype
            self._description, self._destination = (shape, dtype), Workspace(self._target)

    def _key(self, box: Box) -> Box:
        cells = dict(zip(self.axes, box))
        return tuple([cells.get(axis, slice(0, extent)) for axis, extent in enumerate(self._description[0])])


def _narrowed(labels: Labels, tile: Sequence[int]) -> Labels:
    """A new result holds its labels in single bytes where they fit, and is widened once the totals are freed."""
    fits = labels.dtype.itemsize > 1 and tile[labels.axis] <= 256
    return labels._replace(dtype=np.dtype(np.uint8)) if fits else labels


def shown(box: Box) -> str:
    return ", ".join(f"{cells.start}:{cells.stop}" for cells in box)
