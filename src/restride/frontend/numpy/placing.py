"""Where NumPy's arrays and scalars lie in the memories of a log, and new ones whose contents come later."""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib._stride_tricks_impl import DummyArray

from restride._support import system
from restride._support.dtypes import Array
from restride._support.layout import address_of
from restride.arrays.storage import mapped_file
from restride.frontend.log.lines import CONSTANT
from restride.frontend.log.log import Log
from restride.frontend.log.memories import BorrowedMemory, LateMemory, Memory, OutsideMemory, OversizedMemory, extent_of
from restride.frontend.log.operations import THIN, Layout
from restride.frontend.numpy.functions import error_state, errors_are_handled, warnings_are_errors
from restride.runtime import aligning

_COPIED_UP_TO_BYTES = 1 << 10
_SCALAR_VALUE = object.__basicsize__  # NumPy's ABI puts a scalar's value right after the object's header

_ndarray = np.ndarray


def root_of(array: Any) -> Any:
    """The outermost array that this one views. A scalar is its own root."""
    while (base := array.base) is not None:
        if type(base) is DummyArray:
            base = base.base
        if not isinstance(base, _ndarray):
            break
        array = base
    return array


def is_thin(view: Any) -> bool:
    """Whether it is a small part of its array. A broadcast is not, since a copy would order its axes anew."""
    if type(view) is not _ndarray or view.base is None or not 0 < view.size * THIN <= root_of(view).size:
        return False
    return all(stride or extent == 1 for extent, stride in zip(view.shape, view.strides))


def layout_of(array: Any) -> Layout:
    return array.shape, array.strides, array.dtype


def _file_of(root: Any) -> object:
    """The file that an array maps, an ellipsis if that has no name, or None."""
    base = getattr(root, "base", None)
    base = base.obj if type(base) is memoryview else base
    if not isinstance(base, mmap.mmap):
        return None
    try:
        base.size()
    except (OSError, ValueError):  # it maps no file
        return None
    return mapped_file(root) or ...


class Places:
    """`followed` has the roots of a call's arguments and of what comes from them, if all their work is put off."""

    small_lines = 0
    """How many of the latest lines in a row were small."""

    def __init__(self, log: Log, follows: bool, ignores_filters: bool) -> None:
        self.log, self._ignores_filters = log, ignores_filters
        self.followed: dict[int, Any] | None = {} if follows else None

    def is_quiet(self) -> bool:
        """Whether a floating-point error would be no more than a warning, so that a kernel need not see it."""
        if errors_are_handled() or (warnings_are_errors() and not self._ignores_filters):
            return False
        self.log.quiet_state = error_state() if self.log.memories else None
        return True

    def follow(self, array: Array) -> None:
        if self.followed is not None:
            root = root_of(array)
            self.followed[id(root)] = weakref.ref(root)

    def unfollow(self, array: Array) -> None:
        if self.followed is not None:
            self.followed.pop(id(array), None)

    def is_followed(self, array: Any) -> bool:
        if not self.followed:
            return False
        root = root_of(array)
        known = self.followed.get(id(root))
        return known is not None and known() is root

    def find(self, array: Any) -> Memory | None:
        """The memory of the log that holds an array or a scalar, or one that may share bytes with it."""
        log = self.log
        if not log.memories:
            return None
        root = array if array.base is None else root_of(array)
        memory = log.memory_of(root)
        if memory is None and (log.has_borrowed or not root.flags.owndata):
            sharing = self._sharing(root)
            return next((other for other in sharing if other.is_written), next(iter(sharing), None))
        return memory

    def _sharing(self, root: Any) -> list[OutsideMemory]:
        """Two maps of one file share memory at different addresses."""
        if not isinstance(root, _ndarray):
            return []
        (low, high), file = extent_of(address_of(root), layout_of(root)), _file_of(root)
        found = []
        for memory in self.log.memories:
            if isinstance(memory, OutsideMemory) and memory.owner is not root:
                other = None if file is None else _file_of(memory.owner)
                if (memory.extent[0] < high and low < memory.extent[1]) or (
                    other and (other == file or ... in (file, other))
                ):
                    found.append(memory)
        return found

    def conflicts(self, operands: Sequence[Any], target: int | None) -> bool:
        """Whether an operand shares bytes with another memory of the log, and one of the two is written."""
        roots = [*map(root_of, operands)]
        if not self.log.has_borrowed and all(root.flags.owndata for root in roots):
            return False
        return any(at == target or other.is_written for at, root in enumerate(roots) for other in self._sharing(root))

    def shares_unseen(self, target: Array, operands: Sequence[Any]) -> bool:
        """Whether an operand may share bytes with the target of its line, though it has another root."""
        root = root_of(target)
        others = [other for other in map(root_of, operands) if other is not root and isinstance(other, _ndarray)]
        return any(
            not (root.flags.owndata and other.flags.owndata) and np.may_share_memory(root, other) for other in others
        )

    def with_thin_views_copied(self, operands: Sequence[Any], spread: Sequence[int]) -> list[Any] | None:
        """A loop may spread another row of an array in each turn. As a copy, the row's place is in no key.

        A row that an earlier turn is to write is finished first. None if no operand is such a row.
        """
        copied = None
        for at in spread:
            if is_thin(view := operands[at]):
                memory = self.find(view)
                if memory is not None and memory.is_written and memory.index >= self.log.carried:
                    continue
                if memory is not None and memory.is_written:
                    self.log.flush()
                copied = copied or [*operands]
                copied[at] = np.array(view)
        return copied

    def place(self, array: Any, line: list[Any], constants: list[Any], *, is_written: bool = False) -> None:
        """Appends its memory, which is added if it is new, and its offset there."""
        log, root = self.log, array if array.base is None else root_of(array)
        memory = log.memory_of(root)
        if memory is None or not (array.size or memory.is_selection):
            is_small = array.nbytes <= _COPIED_UP_TO_BYTES and array.flags.forc and not self.is_followed(root)
            if not array.size or (is_small and not is_written):
                line += CONSTANT, 0
                constants.append(np.array(array))
                return
            memory = self.outside(root, address_of(array))
        if is_written and isinstance(memory, OutsideMemory) and not memory.is_written:
            memory.is_written = log.writes_outside = True
            self.follow(root)
        line += (
            memory.index,
            address_of(array) - memory.address if isinstance(array, _ndarray) and not memory.is_selection else 0,
        )

    def outside(self, root: Array, address: int) -> Memory:
        log, kind = self.log, OutsideMemory if root.flags.owndata else BorrowedMemory
        memory = kind(
            root, address, (root.shape, root.strides, root.dtype), len(log.memories), address_of(root) - address
        )
        if kind is BorrowedMemory or log.has_borrowed:
            log.has_borrowed = True
            for other in self._sharing(root):
                other.is_shared = memory.is_shared = True
        log.note_held(root.nbytes)
        return log.add_memory(memory, id(root))

    def late(self, array: Array, layout: Layout, kind: type[LateMemory] = LateMemory) -> Memory:
        """The memory of a new array, which the log is to fill."""
        log = self.log
        log.has_scalars |= array.size == 1 and layout[2].kind in "biu"
        return log.add_memory(kind(weakref.ref(array), address_of(array), layout, len(log.memories)), id(array))

    def new(self, layout: Layout) -> tuple[Array, Memory]:
        """A late array. One that is too large to exist gets only addresses, since it may well be dead at the flush."""
        try:
            is_large = math.prod(layout[0]) * layout[2].itemsize >= aligning.FROM_BYTES
            array = aligning.result(*layout) if is_large else _ndarray(layout[0], layout[2], None, 0, layout[1])
        except MemoryError as error:
            array = _ndarray(layout[0], layout[2], system.reserved(extent_of(0, layout)[1], error), 0, layout[1])
            self.log.has_oversized = True
            return array, self.late(array, layout, OversizedMemory)
        return array, self.late(array, layout)

    def late_scalar(self, layout: Layout) -> tuple[Any, Memory]:
        """A real scalar, whose value is written into it before anything reads it. It cannot be referred to weakly."""
        log, scalar = self.log, np.zeros((), layout[2])[()]
        log.has_scalars |= layout[2].kind in "iu"
        return scalar, log.add_memory(Memory(scalar, id(scalar) + _SCALAR_VALUE, layout, len(log.memories)), id(scalar))
