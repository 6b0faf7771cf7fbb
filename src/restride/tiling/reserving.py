"""Allocating the disk under a memory map, since a store into a hole that cannot be filled ends the process."""

import errno
import mmap
import os
from typing import IO, Any

import numpy as np

from restride._support.layout import address_of
from restride.arrays.storage import storage_behind
from restride.tiling.layout import OP

_COPY_BYTES = 4 << 20


def reserve_mapped(out: Any) -> None:
    """Allocate the cells of `out`, if it is a memory map or wraps one."""
    for array in storage_behind(out).buffers:
        whole: Any = array
        while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        if not isinstance(whole, np.memmap) or whole.mode in ("r", "c") or whole.filename is None or not array.size:
            continue
        start, stop = (at - address_of(whole) + whole.offset for at in np.lib.array_utils.byte_bounds(array))
        if not os.access(whole.filename, os.W_OK):  # it has been deleted or renamed
            continue
        try:
            with open(whole.filename, "r+b") as file:
                reserve(file, start, stop)
        except OSError as error:
            error.add_note(f"{OP}: out= needs {stop - start:,} bytes in {whole.filename}. Nothing was written")
            raise


def reserve(file: IO[bytes], start: int, stop: int) -> None:
    """Allocate those bytes of a file, and leave their values as they are."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), start, stop - start)
            return
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not every file system can
            raise
    status = os.fstat(file.fileno())
    if getattr(status, "st_blocks", status.st_size) * 512 >= status.st_size >= stop:  # it has no holes
        return
    for first in range(start, stop, _COPY_BYTES):
        size = min(_COPY_BYTES, stop - first)
        file.seek(first)
        values = file.read(size).ljust(size, b"\0")
        file.seek(first)
        file.write(values)
    file.flush()
