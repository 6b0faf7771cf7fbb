"""Writing host arrays into the padded slots of a batch, with no plan.

Small batches are written by NumPy or by copies of bytes. Large ones are too, until a kernel has been compiled in the
background; that kernel serves all shapes, and runs on several threads.
"""

import ctypes
import importlib
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from restride._support.background import Task
from restride._support.dtypes import Array, DType
from restride._support.layout import address_of
from restride.runtime.placement import has_gaps
from restride.runtime.settings import current_settings, thread_count
from restride.runtime.warmup import is_compiler_ready

# Up to this size of a slot, filling the whole batch first costs less than the calls that would fill only the borders.
_FILLED_WHOLE_UP_TO = 1 << 14
# A smaller batch of fewer parts is written before the kernel's table would be.
_KERNEL_FROM_BYTES, _KERNEL_FROM_PARTS = 1 << 18, 12
_THREADED_FROM_BYTES = 3 << 19
_COMPILE_AFTER_BYTES = 16 << 20

# The process's memory from address 1 on. Slicing this is several times quicker than making an array for an address.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1)).cast("B")


class Parts(NamedTuple):
    """Host arrays of one rank and dtype: NumPy's `views`, or else the `addresses` of buffers in C order.

    Whoever gives addresses keeps those buffers alive.
    """

    shapes: Sequence[Sequence[int]]
    dtype: DType
    views: Sequence[Array] = ()
    addresses: Sequence[int] = ()

    def arrays(self) -> Sequence[Array]:
        return self.views or [
            np.ndarray(shape, self.dtype, _MEMORY, address - 1) for shape, address in zip(self.shapes, self.addresses)
        ]

    def dense_addresses(self) -> Sequence[int]:
        """Empty unless every part is in C order and in native byte order."""
        if all(view.flags.c_contiguous and view.dtype.isnative for view in self.views):
            return self.addresses or list(map(address_of, self.views))
        return ()


class Slots(NamedTuple):
    """The batch's shape, and for each axis of the parts: each part's extent, and its start unless all are 0."""

    shape: tuple[int, ...]
    extents: Sequence[Sequence[int]]
    starts: Sequence[Sequence[int] | None]

    def boxes(self) -> Iterator[tuple[int | slice, ...]]:
        """For each part, the index of its cells in the batch."""
        spans = [
            map(slice, extents) if starts is None else map(slice, starts, map(operator.add, starts, extents))
            for extents, starts in zip(self.extents[: self.padded_rank()], self.starts)
        ]
        return zip(range(self.shape[0]), *spans)

    def padded_rank(self) -> int:
        """The number of the parts' axes up to the last one that has any padding."""
        rank = len(self.extents)
        while rank and self.extents[rank - 1].count(self.shape[rank]) == self.shape[0]:
            rank -= 1
        return rank


class _Kernel:
    """Compiled in the background, once batches have been large enough to show that it will be used."""

    def __init__(self) -> None:
        self.module: ModuleType | None = None
        self._written = 0

    def count(self, nbytes: int, threads: int) -> None:
        # With one thread, as in a data loader's worker, the kernel gains too little to load LLVM for.
        if self._written < _COMPILE_AFTER_BYTES and (threads > 1 or is_compiler_ready()):
            self._written += nbytes
            if self._written >= _COMPILE_AFTER_BYTES:
                Task(self.load)

    def load(self) -> None:
        module = importlib.import_module("restride.backend.llvm.collating")
        module.load()
        self.module = module


_kernel = _Kernel()


def write_batch(batch: Array, parts: Parts, slots: Slots, fill: Array) -> None:
    """`batch` must share no memory with the parts."""
    is_enough = batch.nbytes >= _KERNEL_FROM_BYTES or (len(batch) >= _KERNEL_FROM_PARTS and batch.nbytes > 0)
    suits_kernel = is_enough and batch.flags.c_contiguous and not has_gaps(batch.dtype)
    if not suits_kernel or not (addresses := parts.dense_addresses()):
        _write_uncompiled(batch, parts, slots, fill)
        return
    threads = thread_count(current_settings()) if batch.nbytes >= _THREADED_FROM_BYTES else 1
    if _kernel.module is not None:
        _kernel.module.write_batch(batch, addresses, slots.starts, slots.extents[: slots.padded_rank()], fill, threads)
    else:
        _write_uncompiled(batch, parts, slots, fill)
        _kernel.count(batch.nbytes, threads)


def _write_uncompiled(batch: Array, parts: Parts, slots: Slots, fill: Array) -> None:
    if batch.nbytes > _FILLED_WHOLE_UP_TO * len(batch):
        for box, array in zip(slots.boxes(), parts.arrays()):
            _write_slot(batch, box, array, fill)
        return
    batch[...] = fill
    if parts.addresses and batch.ndim > 1 and batch.size and batch.flags.c_contiguous and slots.padded_rank() <= 1:
        _copy_runs(batch, parts.addresses, slots)
    else:
        for box, array in zip(slots.boxes(), parts.arrays()):
            batch[box] = array


def write_mask(mask: Array, slots: Slots) -> None:
    mask[...] = False
    for box in slots.boxes():
        mask[box] = True


def _write_slot(batch: Array, box: tuple[int | slice, ...], array: Array, fill: Array) -> None:
    """Writes each cell once: the data, and then for each axis the borders that lie within the earlier axes' data."""
    batch[box] = array
    for axis, span in enumerate(box):
        if isinstance(span, slice):
            if span.start:
                batch[(*box[:axis], slice(span.start))] = fill
            if span.stop < batch.shape[axis]:
                batch[(*box[:axis], slice(span.stop, None))] = fill


def _copy_runs(batch: Array, addresses: Sequence[int], slots: Slots) -> None:
    """Where only their first axis is padded, each part is one run of bytes in the batch."""
    row = math.prod(batch.shape[2:]) * batch.itemsize
    first, pitch, memory = address_of(batch) - 1, batch.shape[1] * row, _MEMORY
    places: Iterable[int] = itertools.count(first, pitch)
    if slots.starts[0] is not None:
        places = map(operator.add, places, map(row.__mul__, slots.starts[0]))
    for place, address, size in zip(places, addresses, map(row.__mul__, slots.extents[0])):
        memory[place : place + size] = memory[address - 1 : address - 1 + size]
