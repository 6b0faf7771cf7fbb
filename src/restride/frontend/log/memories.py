"""The blocks of memory that the lines of a log read and write."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from restride._support import system
from restride._support.layout import address_of, array_at, reach
from restride.frontend.log.operations import Layout


def extent_of(address: int, layout: Layout) -> tuple[int, int]:
    """The address of the lowest byte, and the one past the highest."""
    low, high = reach(layout[0], layout[1], address)
    return low, high + layout[2].itemsize


class Memory:
    """A block that the log is to fill, and whose `owner` has this `layout`. Offsets count from `address`.

    `index` is its place in the log. It holds its owner, so that is alive only while something else does too.
    """

    __slots__ = ("address", "index", "layout", "owner")

    is_late = is_written = True
    is_weak = is_selection = is_shared = False
    is_sparse = False
    """Whether it is so large that only the parts that lines write may be touched. The rest is zeros."""
    start = 0
    """The offset of its owner's first element."""

    def __init__(self, owner: Any, address: int, layout: Layout, index: int) -> None:
        self.owner, self.address, self.layout, self.index = owner, address, layout, index

    def hold(self) -> Any:
        """Its owner, which keeps it alive meanwhile, or None if nothing but the log can reach it."""
        return self.owner if sys.getrefcount(self.owner) > _HELD_BY_MEMORY else None

    def allocate(self) -> None:
        """New memory for a late one that is dead, so that its lines can run one by one."""
        shape, strides, dtype = self.layout
        size = extent_of(0, self.layout)[1]
        self.adopt(np.zeros(size, np.uint8) if self.is_sparse else np.ndarray(shape, dtype, strides=strides))

    def can_adopt(self, array: Any) -> bool:
        return (
            type(array) is np.ndarray
            and (array.shape, array.strides, array.dtype) == self.layout
            and array.base is None
        )

    def adopt(self, array: Any) -> None:
        self.owner, self.address = array, address_of(array)

    def array(self, offset: int, layout: Layout) -> Any:
        """An array of its library, for the library's own functions."""
        return array_at(self.address + offset, *layout)

    def buffer(self, offset: int, layout: Layout) -> Any:
        """The same for a kernel."""
        return array_at(self.address + offset, *layout)


def _references(memory: Memory) -> int:
    return sys.getrefcount(memory.owner)


_HELD_BY_MEMORY = _references(Memory(object(), 0, ((), (), np.dtype(int)), 0))


class LateMemory(Memory):
    """Its owner is a weak reference, so a result that nothing uses is freed before it has touched a page."""

    __slots__ = ()
    is_weak = True

    def hold(self) -> Any:
        return self.owner()

    def array(self, offset: int, layout: Layout) -> Any:
        """It is about to be used, so a large one now asks for huge pages."""
        if not self.is_sparse:
            system.prefer_huge_pages(self.address, math.prod(self.layout[0]) * self.layout[2].itemsize)
        return array_at(self.address + offset, *layout)

    def buffer(self, offset: int, layout: Layout) -> Any:
        return self.array(offset, layout)


class SparseMemory(LateMemory):
    __slots__ = ()
    is_sparse = True


class OversizedMemory(LateMemory):
    """It has addresses, but the system could not back them."""

    __slots__ = ()


class OutsideMemory(Memory):
    """It had contents before. Its `address` is that of the first view in use, so a crop's corner is in no key.

    It `is_shared` if another memory of the log may cover the same bytes.
    """

    __slots__ = ("is_shared", "is_written", "start")
    is_late = False

    def __init__(self, owner: Any, address: int, layout: Layout, index: int, start: int) -> None:
        self.owner, self.address, self.layout, self.index, self.start = owner, address, layout, index, start
        self.is_shared = self.is_written = False

    @property
    def is_orphan(self) -> bool:
        """Whether only the log keeps it alive."""
        return self.hold() is None

    @property
    def extent(self) -> tuple[int, int]:
        return extent_of(self.address + self.start, self.layout)


class BorrowedMemory(OutsideMemory):
    """Its owner only views it, so there may be other ways to it."""

    __slots__ = ()

    def hold(self) -> Any:
        return self.owner


class Constant(Memory):
    """A private copy of a small operand."""

    __slots__ = ()
    is_late = is_written = False

    def hold(self) -> Any:
        return self.owner

    def array(self, offset: int, layout: Layout) -> Any:
        return self.owner
