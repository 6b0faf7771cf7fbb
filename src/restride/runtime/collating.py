"""Writing host arrays into the padded slots of a batch, with no plan.

Small batches are written by NumPy. Large ones are too, until a kernel has been compiled in the background.
That kernel serves all shapes, and runs on several threads.
"""

import ctypes
import importlib
import operator
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from restride._support.background import Task
from restride._support.dtypes import Array, DType
from restride._support.layout import address_of
from restride.runtime.placement import has_gaps
from restride.runtime.settings import current_settings, thread_count
from restride.runtime.warmup import is_compiler_ready

# Up to this size of a slot, filling the whole batch first costs less than a call for each slot.
_FILLED_WHOLE_UP_TO = 1 << 14
# A smaller batch of fewer parts is written before the kernel's table would be.
_KERNEL_FROM_BYTES, _KERNEL_FROM_PARTS = 1 << 18, 12
_THREADED_FROM_BYTES = 3 << 19
_COMPILE_AFTER_BYTES, _RELUCTANCE_TO_LOAD = 16 << 20, 128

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
        if self._written < _COMPILE_AFTER_BYTES:
            # A data loader's worker has one thread, and would load LLVM again in every epoch.
            self._written += nbytes if threads > 1 or is_compiler_ready() else nbytes // _RELUCTANCE_TO_LOAD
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
    suits_kernel = is_enough and batch.flags.c_contiguous and batch.itemsize in (1, 2, 4, 8, 16)
    if not suits_kernel or has_gaps(batch.dtype) or not (addresses := parts.dense_addresses()):
        _write_uncompiled(batch, parts, slots, fill)
        return
    threads = thread_count(current_settings()) if batch.nbytes >= _THREADED_FROM_BYTES else 1
    if _kernel.module is not None:
        _kernel.module.write_batch(batch, addresses, slots.starts, slots.extents[: slots.padded_rank()], fill, threads)
    else:
        _write_uncompiled(batch, parts, slots, fill)
        _kernel.count(batch.nbytes, threads)


def _write_uncompiled(batch: Array, parts: Parts, slots: Slots, fill: Array) -> None:
    """Filling a slot whole, just before its part, is quicker than filling the short rows of its borders."""
    filled, (byte, *others) = batch, set(fill.tobytes()) or {0}
    if not others and batch.size and batch.flags.c_contiguous and batch.dtype.kind in "biufc":
        filled, fill = batch.reshape(len(batch), -1).view(np.uint8), np.array(byte, np.uint8)  # NumPy then calls memset
    is_small = batch.nbytes <= _FILLED_WHOLE_UP_TO * len(batch)
    if is_small:
        filled[...] = fill
    for box, array in zip(slots.boxes(), parts.arrays()):
        if not is_small:
            filled[box[0]] = fill
        batch[box] = array


def write_mask(mask: Array, slots: Slots) -> None:
    mask[...] = False
    for box in slots.boxes():
        mask[box] = True
