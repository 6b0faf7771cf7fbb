"""A call like one that was put off before, added to the log again in a few microseconds.

Nearly all lines of a program come this way. Whatever is unusual about a call or about the log sends it the long way,
which is what decides; this only repeats its decision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.layout import DATA_WORD, WORDS
from restride.frontend.log import library
from restride.frontend.log.lines import CONSTANT
from restride.frontend.log.memories import LateMemory
from restride.frontend.log.operations import Layout
from restride.frontend.numpy.forms import Kind, NumpyOperation
from restride.frontend.numpy.functions import error_state
from restride.frontend.numpy.placing import Places, is_thin, root_of
from restride.runtime import aligning

NOT_KNOWN: Any = object()

_ndarray, _array = np.ndarray, np.array
_NUMBERS = frozenset({int, float, bool, np.float32, np.float64, np.int64, np.uint8})
_BY_VALUE = frozenset({int, bool, str, type(None), type, *[type(np.dtype(code)) for code in "?bBhHiIlLefdFD"]})
_NEW = -1
MOST_SMALL_LINES = 16  # in a row


class _Repeat(NamedTuple):
    """Each of `slots` is an operand's position among the arguments, or `_NEW`, and the dtype that a number gets."""

    operation: NumpyOperation
    slots: list[tuple[int, Any]]
    target: int | None
    """A position among the arguments."""
    new: Layout | None
    is_large: bool
    may_warn: bool
    spread: list[int]
    """Positions among the arguments."""
    is_aligned: bool


_repeats: BoundedCache[_Repeat | None] = BoundedCache(8192)
"""None is for a call that must go the long way."""


def key_of(function: Any, args: Sequence[Any], takes_numbers: bool) -> tuple[Any, ...] | None:
    """With `takes_numbers`, those become operands, and so only their types count."""
    key = [function]
    for value in args:
        kind = type(value)
        if kind is _ndarray:
            key += value.shape, value.strides, value.dtype
        elif takes_numbers and kind in _NUMBERS:
            key.append(kind)
        elif (
            kind in _BY_VALUE
            or (kind is float and 0 < abs(value) < math.inf)
            or (kind is tuple and {int}.issuperset(map(type, value)))
        ):
            key += kind, value
        else:
            return None
    return tuple(key)


def again(key: tuple[Any, ...] | None, args: Sequence[Any], places: Places) -> Any:
    """The call's result, or `NOT_KNOWN`."""
    repeat, log = _repeats.get(key), places.log
    if not repeat or log.total >= log.limit:
        return NOT_KNOWN
    operation, slots, target, new, is_large, may_warn, spread, is_aligned = repeat
    if spread and any(is_thin(args[position]) for position in spread):
        return NOT_KNOWN
    if may_warn and error_state() is not log.quiet_state and not places.is_quiet():
        return NOT_KNOWN
    by_owner, memories, followed = log.by_owner, log.memories, places.followed
    is_wanted = is_large
    if not is_large and followed is None and (not memories or places.small_lines >= MOST_SMALL_LINES):
        return NOT_KNOWN
    line: list[Any] = [operation]
    constants: list[Any] = []
    written = None
    for position, dtype in slots:
        if position == _NEW:
            line += None, 0
            continue
        value = args[position]
        if dtype is not None:
            if id(value) in by_owner and (memory := log.memory_of(value)) is not None:
                line += memory.index, 0
                is_wanted = True
                continue
            try:
                constants.append(_array(value, dtype))
            except (OverflowError, ValueError, FloatingPointError, RuntimeWarning):
                return NOT_KNOWN
            line += CONSTANT, 0
            continue
        root = value.base
        if root is None:
            root = value
        elif type(root) is not _ndarray or root.base is not None:
            root = root_of(value)
        memory = by_owner.get(id(root))
        if memory is None or (memory.is_weak and memory.owner() is not root):
            if (log.has_borrowed or not root.flags.owndata) and (target is not None or places.conflicts([value], None)):
                return NOT_KNOWN
            if followed is not None and places.is_followed(root):
                is_wanted = True
            elif not is_large or (target is not None and value.size < library.LARGE_IF_SPARSE):
                return NOT_KNOWN
            places.place(value, line, constants)
            memory = by_owner.get(id(root))
        elif memory.is_selection:
            return NOT_KNOWN
        else:
            is_wanted = is_wanted or memory.is_written or (followed is not None and id(root) in followed)
            line += memory.index, WORDS[(id(value) >> 3) + DATA_WORD] - memory.address
        if position == target:
            if memory is None or memory.is_shared or not value.flags.writeable:
                return NOT_KNOWN
            if not (memory.is_written or log.may_write(memory)):
                return NOT_KNOWN
            written = memory
    if not is_wanted:
        return NOT_KNOWN
    if new is None:
        result = args[target] if operation.delivery.returns_target else None  # type: ignore[index]
        if written is not None and not written.is_written:
            places.place(args[target], [], [], is_written=True)  # type: ignore[index]
    elif not new[0]:
        result, memory = places.late_scalar(new)
        line += memory.index, 0
    else:
        try:
            result = aligning.result(*new) if is_aligned else _ndarray(new[0], new[2], None, 0, new[1])
        except MemoryError:
            return NOT_KNOWN
        index = len(memories)
        memory = by_owner[id(result)] = LateMemory(ref(result), WORDS[(id(result) >> 3) + DATA_WORD], new, index)
        memories.append(memory)
        if operation.results:
            line += index, 0
        else:  # a copy is an assignment to a blank
            line[1] = index
            log.blanks += new, False, index
    places.small_lines = 0 if is_large else places.small_lines + 1
    log.flat += line
    log.constants += constants
    log.total += 1
    return result


def remember(
    key: tuple[Any, ...],
    args: Sequence[Any],
    result: Any,
    operation: NumpyOperation,
    operands: Sequence[Any],
    takes_numbers: bool,
) -> None:
    """The long way has made one line of a call, and has given `result`."""
    if key not in _repeats:
        slots = _slots(args, result, operation, operands, takes_numbers)
        _repeats.add(key, _repeat(operation, slots, result) if slots else None)


def _slots(
    args: Sequence[Any], result: Any, operation: NumpyOperation, operands: Sequence[Any], takes_numbers: bool
) -> list[tuple[int, Any]] | None:
    numbers = [at for at, value in enumerate(args) if takes_numbers and type(value) in _NUMBERS]
    slots: list[tuple[int, Any]] = []
    for at, operand in enumerate(operands):
        found = [position for position, value in enumerate(args) if value is operand and type(value) is _ndarray]
        if len(found) == 1 or (at in found and operation.form.fills):
            slots.append((found[0] if len(found) == 1 else at, None))
        elif not found and operand is result and at == operation.form.target == 0:
            slots.append((_NEW, None))
        elif not found and numbers and not operand.ndim:
            slots.append((numbers.pop(0), operand.dtype))
        else:
            return None
    unused = {id(value) for value in args if type(value) is _ndarray} - {*map(id, operands)}
    return None if numbers or unused else slots  # such an array's values are part of the operation


def _repeat(operation: NumpyOperation, slots: list[tuple[int, Any]], result: Any) -> _Repeat | None:
    delivery, target, is_copy = operation.delivery, operation.form.target, slots[0][0] == _NEW
    new = operation.operands[0] if is_copy else next(iter(operation.results), None)
    if new is None:
        is_usual = result is None or delivery.returns_target
    elif [*delivery.kinds] == [Kind.SCALAR]:
        is_usual = new[2].kind != "b"
    else:
        is_usual = math.prod(new[0]) > 1 and (is_copy or [*delivery.kinds] == [Kind.ARRAY])
    if not is_usual or delivery.has_positions or delivery.container:
        return None
    is_large = any(library.is_large(shape, strides) for shape, strides, _ in operation.layouts)
    written, spread = None if target is None or is_copy else slots[target][0], [slots[at][0] for at in operation.spread]
    is_aligned = new is not None and math.prod(new[0]) * new[2].itemsize >= aligning.FROM_BYTES
    return _Repeat(operation, slots, written, new, is_large, delivery.may_warn, spread, is_aligned)
