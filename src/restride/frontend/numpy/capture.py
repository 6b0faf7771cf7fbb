"""NumPy code under capture: which of its operators and calls run at once, which are put off, and which are breaks.

Views are NumPy's own, and are taken at once. So is small work, unless it touches memory that the log is to write.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from restride._support.layout import address_of
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.log.library import LARGE, Host
from restride.frontend.log.memories import LateMemory, SparseMemory
from restride.frontend.numpy import effects, repeats
from restride.frontend.numpy.forms import Mark, Refusal
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.inlining import has_python_code
from restride.frontend.numpy.lines import HAS_UNKNOWN_SHAPE, NEEDS_VALUES, Arguments, Lines
from restride.frontend.numpy.placing import Places, root_of
from restride.frontend.numpy.rules import RULES
from restride.frontend.numpy.selections import Selection, are_equal

# What a survey of arguments may find.
_LARGE, _FOLLOWED, _READ, _PENDING, _SELECTION, _FOREIGN = (1 << bit for bit in range(6))
_WANTED = _LARGE | _FOLLOWED | _PENDING

_ndarray, _generic = np.ndarray, np.generic
_ARRAYS = frozenset({np.ndarray, np.memmap})
_BASIC = {int, slice, type(None), type(...)}
_WEAK = frozenset({int, float, complex, bool})
_INERT = (type, np.dtype, enum.Enum, type(np._NoValue), np.finfo, np.iinfo, np.errstate, np.ndindex)
_GENERATORS = ("numpy.random._generator", "numpy.random.mtrand")
_NOT_FUSED = Refusal("is not an operation that restride can fuse")
_NO_BREAK = Refusal(None)

_SPARSE_FROM_BYTES = 64 << 20  # NumPy's zeros of this size take no memory until they are written
_MOST_PICKS = 16
_LEAVES_ALL: tuple[Any, ...] = Mark.CONSTANT, type(...), ...
_ASSIGNMENT = tuple, Mark.ARRAY, _LEAVES_ALL, Mark.ARRAY
_OPERANDS = [(tuple, *[Mark.ARRAY] * count) for count in range(5)]
_OUT = ("out",)
_SPECIAL_EXPONENTS = (0.5, -0.5)


@functools.lru_cache(4096)
def _loop_of(function: np.ufunc, *kinds: Any) -> Sequence[Any] | None:
    try:
        return function.resolve_dtypes((*[np.dtype(bool) if kind is bool else kind for kind in kinds], None))
    except (TypeError, ValueError):
        return None


def _is_built_in(function: Any, number: Any) -> bool:
    """Whether a last operand makes a cheaper kernel, and so belongs to the program."""
    if function is np.power or function is np.float_power:
        return type(number) is not float or number.is_integer() or number in _SPECIAL_EXPONENTS
    return (function is np.floor_divide or function is np.remainder) and type(number) is int and number.bit_count() == 1


_BY_LAST_NUMBER = {
    function: ufunc
    for function, ufunc in [
        *effects.UFUNC_OF.items(),
        *effects.UFUNC_IN_PLACE.items(),
        *[(f, f) for f in (np.power, np.float_power, np.floor_divide, np.remainder)],
    ]
    if ufunc in (np.power, np.float_power, np.floor_divide, np.remainder)
}


def _entries(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _is_basic(entry: Any) -> bool:
    kind = type(entry)
    return kind is slice or kind is int or entry is None or entry is ... or issubclass(kind, np.integer)


class NumpyCapture:
    """Methods give the result, or `RUN` where NumPy is to do the work now."""

    def __init__(self, host: Host) -> None:
        self._host, self._log, self._is_forced = host, host.log, host.is_forced
        self.places = Places(host.log, host.is_forced, host.is_explaining)
        self._lines = Lines(host.log, self.places, host.account)

    def survey(self, values: Iterable[Any]) -> int:
        found, places = 0, self.places
        for value in values:
            kind = type(value)
            if kind in ATOMS:
                continue
            if kind in _ARRAYS or issubclass(kind, _generic):
                if value.dtype.hasobject or kind is np.void:
                    found |= _FOREIGN
                elif value.size >= LARGE:
                    found |= _LARGE
                if (memory := places.find(value)) is not None:
                    found |= _PENDING | _SELECTION * memory.is_selection if memory.is_written else _READ
                if self._is_forced and places.is_followed(value):
                    found |= _FOLLOWED
            elif kind is list or (isinstance(value, tuple) and kind.__iter__ is tuple.__iter__):
                found |= 0 if ATOMS.issuperset(map(type, value)) else self.survey(value)
            elif kind is slice:
                found |= self.survey((value.start, value.stop, value.step))
            elif kind is dict:
                found |= self.survey(value.values())
            elif not isinstance(value, _INERT) and kind.__module__ not in _GENERATORS:
                found |= _FOREIGN
        return found

    def is_finished(self, value: Any) -> bool:
        """Whether any code may have an array or a scalar."""
        return not self.survey((value,)) & ~_LARGE

    def is_at_work(self, value: Any) -> bool:
        """Whether work on an array would be put off."""
        return bool(self.survey((value,)) & _WANTED)

    def has_large(self, values: Iterable[Any]) -> bool:
        return any(type(value) in _ARRAYS and value.size >= LARGE for value in values)

    def follow(self, value: Any) -> None:
        if type(value) in _ARRAYS:
            self.places.follow(value)

    def _unless_refused(self, result: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(result) is not Refusal:
            return result
        return self._host.stop(function, args, kwargs, result.reason, may_raise=result.may_raise)

    def _is_small_work(self, found: int) -> bool:
        """Whether to run it at once. Many small lines in a row are a scalar loop, which ends the log."""
        if found & (_LARGE | _FOLLOWED):
            self.places.small_lines = 0
            return False
        if not found & _PENDING:
            return True
        self.places.small_lines += 1
        if self.places.small_lines > repeats.MOST_SMALL_LINES and not self._is_forced and not found & _SELECTION:
            self.places.small_lines = 0
            self._host.expose()
            return True
        return False

    # Operators

    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        takes_numbers = function not in _BY_LAST_NUMBER or not _is_built_in(_BY_LAST_NUMBER[function], operands[-1])
        key = None if is_tested else repeats.key_of(function, operands, takes_numbers)
        result = repeats.again(key, operands, self.places)
        if result is not repeats.NOT_KNOWN:
            return result
        self._lines.latest, total = None, self._log.total
        return self._remembered(key, operands, takes_numbers, total, self._operator(function, operands, is_tested))

    def _remembered(self, key: Any, args: Sequence[Any], takes_numbers: bool, total: int, result: Any) -> Any:
        """The result of a call that went the long way, when the log had this many lines in all."""
        log, latest, self._lines.latest = self._log, self._lines.latest, None
        if key and latest and log.total == total + 1 and log.flat and not log.has_selections and result is not RUN:
            repeats.remember(key, args, result, *latest, takes_numbers)
        return result

    def _operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        found = self.survey(operands)
        if found & _FOREIGN:
            return self._host.stop(function, operands, {}, "has an operand with rules of its own")
        ufunc = effects.UFUNC_OF.get(function)
        out = None
        if ufunc is None and (ufunc := effects.UFUNC_IN_PLACE.get(function)) and type(operands[0]) in _ARRAYS:
            out = operands[0]
            found |= _PENDING * bool(found & _READ and self.places.find(out))
        if not found & _WANTED and self._is_spread(operands):
            found |= _LARGE
        if ufunc is None and found & _READ and function is operator.imatmul:
            found |= _PENDING
        if self._is_small_work(found):
            return RUN
        if is_tested or function is operator.contains:
            result: Any = NEEDS_VALUES
        elif function is divmod:
            result = self._lines.call(np.divmod, operands, {}) if not found & _SELECTION else HAS_UNKNOWN_SHAPE
        elif ufunc is None or any(
            isinstance(x, list | tuple | str | bytes) for x in operands if not self._has_array(operands)
        ):
            result = _NOT_FUSED
        elif ufunc is np.power and type(operands[1]) in _WEAK and _is_built_in(ufunc, operands[1]):
            result = self._elementwise(function, operands, None, found)  # the operator has shortcuts of its own
        else:
            result = self._ufunc(ufunc, operands, out, found)
        return self._unless_refused(result, function, operands, {})

    def _has_array(self, values: Iterable[Any]) -> bool:
        return not _ARRAYS.isdisjoint(map(type, values))

    def _is_spread(self, operands: Sequence[Any]) -> bool:
        """Whether two small arrays broadcast to a large one."""
        if len(operands) != 2 or type(a := operands[0]) is not _ndarray or type(b := operands[1]) is not _ndarray:
            return False
        return (
            a.size * b.size >= LARGE
            and math.prod(map(max, (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape)) >= LARGE
        )

    def _ufunc(self, ufunc: np.ufunc, operands: Sequence[Any], out: Any, found: int) -> Any:
        """Python's numbers become operands, so that their values make no new program."""
        arrays, kinds = list(operands), []
        for at, x in enumerate(operands):
            kind = type(x)
            if (kind is list or kind is tuple) and not self.survey(x):
                try:
                    x = arrays[at] = np.asarray(x)
                except ValueError:
                    return Refusal("is given a ragged list", may_raise=True)
            elif kind in _WEAK:
                kinds.append(kind)
                continue
            elif kind not in _ARRAYS and not issubclass(kind, _generic):
                return self._elementwise(ufunc, operands, out, found)
            if not x.dtype.isnative:
                x = arrays[at] = x.astype(x.dtype.newbyteorder("="))
            kinds.append(x.dtype)
        if not _WEAK.isdisjoint(map(type, operands)):
            loop = _loop_of(ufunc, *kinds)
            if loop is None or ufunc.__name__.startswith("logical") or _is_built_in(ufunc, operands[-1]):
                return self._elementwise(ufunc, operands, out, found)
            try:
                arrays = [np.array(x, dtype) if type(x) in _WEAK else x for x, dtype in zip(arrays, loop)]
            except (OverflowError, TypeError, ValueError, FloatingPointError, RuntimeWarning):
                return self._elementwise(ufunc, operands, out, found)
        if found & _SELECTION or (out is not None and not out.dtype.isnative):
            return self._elementwise(ufunc, arrays, out, found)
        if out is None:
            return self._lines.add(ufunc, _OPERANDS[len(arrays)], arrays)
        return self._lines.add(ufunc, _OPERANDS[len(arrays) + 1], [*arrays, out], (), _OUT)

    def _elementwise(self, function: Any, args: Sequence[Any], out: Any, found: int, **kwargs: Any) -> Any:
        """A call that may have selections among its operands."""
        kwargs = kwargs if out is None else kwargs | {"out": out}
        if not found & _SELECTION:
            return self._lines.call(function, args, kwargs)
        taken = Arguments(self.places, (*args, *kwargs.values()))
        memories = [self._log.memory_of(x) for x in taken.operands]
        selections = [memory for memory in memories if isinstance(memory, Selection)]
        mask, rank = selections[0].mask, len(selections[0].layout[0])
        others = [x for x, memory in zip(taken.operands, memories) if not isinstance(memory, Selection)]
        is_flat = not any(isinstance(value, list | tuple) for value in args)
        writes_other = (out is not None or function in effects.UFUNC_IN_PLACE) and (
            args[0] if out is None else out
        ) is not selections[0].owner
        if not is_flat or writes_other or any(x.ndim > rank - len(mask.layout[0]) for x in others):
            return HAS_UNKNOWN_SHAPE
        if not all(
            len(each.layout[0]) == rank and (each.mask is mask or are_equal(self._log.lines(), mask, each.mask))
            for each in selections
        ):
            return HAS_UNKNOWN_SHAPE
        return self._lines.add(function, taken.template, taken.operands, taken.numbers, tuple(kwargs), mask=mask)

    # Indexing

    def get_item(self, x: Any, key: Any) -> Any:
        if type(x) is np.flatiter:
            return self._flat(x, key)
        entries = _entries(key)
        of_key, of_array = self.survey(entries), self.survey((x,))
        found = of_key | of_array
        if found & (_FOREIGN | _SELECTION):
            reason = HAS_UNKNOWN_SHAPE.reason if found & _SELECTION else None
            return self._host.stop(operator.getitem, (x, key), {}, reason)
        if all(map(_is_basic, entries)) or isinstance(key, str):
            return self._basic(x, key, of_key, of_array)
        if (
            not found & (_PENDING | _FOLLOWED)
            and not of_key & _LARGE
            and not (of_array & _LARGE and _picks_many(x, entries))
        ):
            return RUN
        if self._is_small_work(found):
            return RUN
        mask = self._mask_among(entries)
        if mask is not None:
            view = _view_at_mask(x, entries, mask)
            if view is not None:
                return self._lines.select(view, entries[mask])
        result = self._lines.call(operator.getitem, (x, self._as_indices(x, entries)), {})
        return self._unless_refused(result, operator.getitem, (x, key), {})

    def _basic(self, x: Any, key: Any, of_key: int, of_array: int) -> Any:
        entries = _entries(key)
        if of_key & _PENDING:
            has_bounds = any(type(entry) is slice and self.survey((entry,)) & _PENDING for entry in entries)
            return self._host.stop(operator.getitem, (x, key), {}, NEEDS_VALUES.reason if has_bounds else None)
        is_scalar = isinstance(x, _generic)
        is_element = len(entries) == x.ndim and not any(type(e) is slice or e is None or e is ... for e in entries)
        if not of_array & (_PENDING | _FOLLOWED) or not (is_element or is_scalar):
            return RUN
        if self._is_forced and not is_scalar:
            try:
                cell = x[(*entries, ...)]
            except IndexError:
                return RUN
            result = self._lines.call(operator.getitem, (np.asarray(cell), ()), {})
            return self._unless_refused(result, operator.getitem, (x, key), {})
        return self._host.stop(operator.getitem, (x, key), {}, None)

    def _flat(self, flat: Any, key: Any, *value: Any) -> Any:
        """`x.flat[key]`, or with a value the assignment to it."""
        x, function = flat.base, operator.setitem if value else operator.getitem
        if not self.survey((x, key, *value)) & ~_LARGE:
            return RUN
        if (
            type(key) is not slice
            or not x.flags.c_contiguous
            or self.survey((key,))
            or self._log.has_selections
            or (value and np.ndim(value[0]))
        ):
            return self._host.stop(function, (flat, key, *value), {}, None)
        cells = x.reshape(-1)[key]
        result = self._assign(cells, value[0]) if value else self._copied(cells, cells.dtype, "C")
        return self._unless_refused(result, function, (flat, key, *value), {})

    def _mask_among(self, entries: Sequence[Any]) -> int | None:
        """The position of the one entry that is an array, if it is a mask on which work is put off."""
        others = [at for at, entry in enumerate(entries) if not _is_basic(entry)]
        mask = entries[others[0]]
        is_mask = len(others) == 1 and type(mask) is _ndarray and mask.dtype.kind == "b" and mask.ndim
        return (
            others[0]
            if is_mask and self.is_at_work(mask) and not self.survey(entries[: others[0]] + entries[others[0] + 1 :])
            else None
        )  # type: ignore[operator]

    def _as_indices(self, x: Any, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Lists and masks become arrays of positions, and so operands. A mask is finished first."""
        arrays = [np.array(e) if type(e) is list and e and ATOMS.issuperset(map(type, e)) else e for e in entries]
        is_mask = [type(entry) is _ndarray and entry.dtype.kind == "b" and entry.ndim > 0 for entry in arrays]
        widths = [
            entry.ndim if mask else int(entry is not None and entry is not ...) for entry, mask in zip(arrays, is_mask)
        ]
        found, axis = [], 0
        for entry, mask, width in zip(arrays, is_mask, widths):
            if mask and self.survey((entry,)) & _PENDING:
                self._host.expose()
            found += entry.nonzero() if mask and entry.shape == x.shape[axis : axis + width] else [entry]
            axis += x.ndim - sum(widths) if entry is ... else width
        return tuple(found)

    def set_item(self, x: Any, key: Any, value: Any) -> Any:
        if type(x) is np.flatiter:
            return self._flat(x, key, value)
        entries = _entries(key)
        if type(x) is _ndarray and not self._log.has_scalars and not self._log.has_selections and is_view_key(key):
            if (result := self._set_again(x, key, value)) is not repeats.NOT_KNOWN:
                return result
        of_key, of_array, of_value = self.survey(entries), self.survey((x,)), self.survey((value,))
        found = of_key | of_array | of_value
        if not found & ~_READ and not of_array:
            return RUN
        if found & _FOREIGN or (of_key | of_array) & _SELECTION or type(x) not in _ARRAYS:
            result: Any = HAS_UNKNOWN_SHAPE if found & _SELECTION else _NO_BREAK
        elif all(map(_is_basic, entries)):
            result = _NO_BREAK if of_key & _PENDING else self._set_basic(x, entries, value, of_array, of_value)
        elif not found & ~_LARGE and not (of_key | of_value):
            return RUN
        else:
            result = self._set_picked(x, entries, value, of_value)
        return self._unless_refused(result, operator.setitem, (x, key, value), {})

    def _set_again(self, x: Any, key: Any, value: Any) -> Any:
        try:
            target = x[key]
        except (IndexError, TypeError, ValueError):
            return RUN
        if type(value) is _ndarray and address_of(value) == address_of(target) and value.shape == target.shape:
            is_same = value.strides == target.strides and value.dtype == target.dtype and target.flags.writeable
            return None if is_same else repeats.NOT_KNOWN
        return repeats.again(repeats.key_of(operator.setitem, (target, value), True), (target, value), self.places)

    def _set_basic(self, x: Any, entries: tuple[Any, ...], value: Any, of_array: int, of_value: int) -> Any:
        try:
            target = x[entries if any(entry is ... for entry in entries) else (*entries, ...)]
        except (IndexError, TypeError, ValueError):
            return RUN
        if of_value & _SELECTION:
            return HAS_UNKNOWN_SHAPE
        if type(value) in _ARRAYS and value.shape == target.shape and target.flags.writeable:
            is_same = value.strides == target.strides and value.dtype == target.dtype
            if is_same and address_of(value) == address_of(target):  # as after `x[key] += y`
                return None
        found = of_value | of_array & _FOLLOWED | _PENDING * bool(of_array & (_READ | _PENDING))
        if self._is_small_work(found | _LARGE * (target.size >= LARGE)):
            return RUN
        if not target.ndim and np.ndim(value):
            return Refusal("sets an element with an array", may_raise=True)
        is_usual = target.ndim > 1 or type(value) is not _ndarray or value.strides == target.strides
        key = (
            repeats.key_of(operator.setitem, (target, value), True)
            if is_usual and not isinstance(value, _generic)
            else None
        )
        self._lines.latest = None
        return self._remembered(key, (target, value), True, self._log.total, self._assign(target, value))

    def _assign(self, target: Any, value: Any) -> Any:
        """`target[...] = value`."""
        if not target.size or not target.dtype.isnative:
            return _NO_BREAK
        value = self._as_value(value, target)
        if type(value) is Refusal:
            return value
        if not isinstance(value, _ndarray | _generic) or not value.dtype.isnative:
            return self._lines.call(operator.setitem, (target, ..., value), {})
        if (
            target.ndim == 1
            and value.ndim
            and value.strides[-1] != target.strides[0]
            and root_of(value) is root_of(target)
        ):
            if value.strides[-1] * target.strides[0] > 0:
                return Refusal("depends on the order in which NumPy copies; copy the right-hand side first")
        return self._lines.add(operator.setitem, _ASSIGNMENT, (target, value))

    def _as_value(self, value: Any, target: Any) -> Any:
        """What is assigned, with plain data converted as NumPy would, which may raise for some values."""
        if isinstance(value, _ndarray):
            discards = value.dtype.kind == "c" and target.dtype.kind not in "bc"
            return Refusal("discards the imaginary part, with a warning") if discards else value
        if self.survey((value,)) & (_PENDING | _FOLLOWED | _LARGE):
            scalars = [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, _generic)]
            fit = all(
                np.can_cast(x.dtype, target.dtype) or (target.dtype.kind in "fc" and x.dtype.kind != "c")
                for x in scalars
            )
            return value if fit else _NO_BREAK
        try:
            converted = np.empty(np.shape(value), target.dtype)
            converted[...] = value
        except Exception:
            return Refusal("assigns what the array cannot hold", may_raise=True)
        return converted if converted.ndim <= target.ndim else _NO_BREAK

    def _set_picked(self, x: Any, entries: tuple[Any, ...], value: Any, of_value: int) -> Any:
        at = self._mask_among(entries)
        if of_value & _SELECTION:
            view, memory = None if at is None else _view_at_mask(x, entries, at), self._log.memory_of(value)
            if at is None or view is None or not isinstance(memory, Selection):
                return HAS_UNKNOWN_SHAPE
            return self._lines.put(view, entries[at], value, memory)
        value = self._as_value(value, x)
        if type(value) is Refusal or not x.dtype.isnative:
            return _NO_BREAK if type(value) is not Refusal else value
        if (
            at is not None
            and type(result := self._lines.call(operator.setitem, (x, entries, value), {})) is not Refusal
        ):
            return result
        if (
            np.ndim(value) > 1
            and len(entries) == 1
            and getattr(entries[0], "dtype", None) == bool
            and entries[0].ndim == x.ndim
        ):
            return Refusal("assigns several axes through a mask of all", may_raise=True)
        if not self._is_forced:  # NumPy touches only the picked cells, and a kernel would go through all
            return Refusal("scatters values, which NumPy does faster")
        return self._lines.call(operator.setitem, (x, self._as_indices(x, entries), value), {})

    # Attributes, iteration and conditions

    def get_attribute(self, x: Any, name: str) -> Any:
        if name in effects.DESCRIBING_ATTRIBUTES or type(x) is np.flatiter:
            return RUN
        is_scalar = isinstance(x, _generic)
        if not (is_scalar or self._log.has_selections or name in effects.EXPOSING_ATTRIBUTES):
            return RUN
        found = self.survey((x,))
        if found & _SELECTION and name not in ("astype", "clip"):
            return self._host.stop(getattr, (x, name), {}, HAS_UNKNOWN_SHAPE.reason)
        if is_scalar:
            reads = found & _PENDING and name not in ("shape", "size") and not callable(getattr(type(x), name, None))
            return self._host.stop(getattr, (x, name), {}, None) if reads else RUN
        if name in effects.EXPOSING_ATTRIBUTES and found & ~_LARGE:
            return self._host.stop(getattr, (x, name), {}, "hands out the array's memory")
        return RUN

    def iterates_freely(self, x: Any) -> bool:
        """Whether its items can be taken without a flush, as the views that are its rows can."""
        found = self.survey((x,))
        return not found & (_SELECTION | _FOREIGN) and (x.ndim > 1 or not found & _PENDING)

    def test(self, x: Any) -> None:
        has_decided, self._lines.has_decided = self._lines.has_decided and type(x) is np.bool, False
        if has_decided or self.survey((x,)) & (_PENDING | _FOLLOWED | _FOREIGN):
            self._host.note_break(bool, NEEDS_VALUES.reason or "")
            self._host.expose()

    # Calls

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            function in _NEVER_LINES
            and not self._log.has_scalars
            and not self._log.has_selections
            and args
            and type(args[0]) is _ndarray
        ):
            if ATOMS.issuperset(map(type, args[1:])) and ATOMS.issuperset(map(type, kwargs.values())):
                return RUN
        takes_numbers = type(function) is np.ufunc or function in _CHOOSING
        if function in _BY_LAST_NUMBER and args:
            takes_numbers = not _is_built_in(function, args[-1])
        values = (*args, *kwargs.values()) if kwargs else args
        key = (
            None
            if "where" in kwargs
            else repeats.key_of((function, *kwargs) if kwargs else function, values, takes_numbers)
        )
        result = repeats.again(key, values, self.places)
        if result is not repeats.NOT_KNOWN:
            return result
        self._lines.latest, total = None, self._log.total
        key = None if function in _NEVER_REPEATED else key
        return self._remembered(key, values, takes_numbers, total, self._call(function, args, kwargs))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function == Method("__deepcopy__") and len(args) == 2:  # the memo is only for arrays of objects
            args = args[0], {}
        found = self.survey(args) | (self.survey(kwargs.values()) if kwargs else 0)
        if function is np.copyto and len(args) == 2 and args[0] is args[1] and not kwargs and not found & _FOREIGN:
            return RUN
        if function in effects.DESCRIBING and not found & _SELECTION and self._are_arrays_or_finished(args):
            return RUN
        if found & _FOREIGN or function in effects.ACTING_OUTSIDE:
            is_conversion = function in _CONVERTERS and not found & _WANTED
            return self._host.stop(function, args, kwargs, None if is_conversion else _NOT_FUSED.reason)
        special = _SPECIAL.get(function)
        if found & _SELECTION and function not in _ELEMENTWISE and type(function) is not np.ufunc:
            result: Any = HAS_UNKNOWN_SHAPE
        elif special is not None:
            try:
                result = special(self, found, function, *args, **kwargs)
            except (TypeError, ValueError, OverflowError, MemoryError) as error:
                result = Refusal(f"is not fused with these arguments: {error}", may_raise=True)
        else:
            result = self._other(found, function, *args, **kwargs)
        return self._unless_refused(result, function, args, kwargs)

    def call_ours(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], by_value: Sequence[int]) -> Any:
        """One of restride's own operations."""
        found = self.survey((*args, *kwargs.values()))
        if found & (_FOREIGN | _SELECTION) or not found & _WANTED or kwargs.get("out") is not None:
            return self._host.stop(function, args, kwargs, None)
        return self._unless_refused(self._lines.call(function, args, kwargs, by_value=by_value), function, args, kwargs)

    def _are_arrays_or_finished(self, values: Sequence[Any]) -> bool:
        """Otherwise NumPy would read them, to make an array."""
        return all(isinstance(x, _ndarray | _generic) or not self.survey((x,)) & (_PENDING | _FOREIGN) for x in values)

    def _other(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ufunc = type(function) is np.ufunc
        is_pure = is_ufunc and len(args) == function.nin and not kwargs
        if is_pure and not found & _WANTED and self._is_spread(args):
            found |= _LARGE
        if is_ufunc and function.types and function.types[0].startswith("O"):  # made of a Python function
            return _NOT_FUSED if found & _WANTED else _NO_BREAK
        if found & _READ and not is_pure:  # it may write there
            found |= _PENDING
        if self._is_small_work(found):
            return RUN
        if function not in RULES and not has_python_code(function):
            needs_values = function in (Method("item"), Method("tolist"))
            return _NO_BREAK if not self.survey(args) & _WANTED else NEEDS_VALUES if needs_values else _NOT_FUSED
        if not is_ufunc:
            return self._lines.call(function, args, kwargs)
        out = args[function.nin] if len(args) == function.nin + 1 else kwargs.get("out")
        is_simple = function.nout == 1 and len(args) + len(kwargs) == function.nin + (out is not None)
        if is_simple and (out is None or type(out) in _ARRAYS):
            return self._ufunc(function, args[: function.nin], out, found)
        if (
            "where" in kwargs
            and type(out) in _ARRAYS
            and any(x is not out and np.may_share_memory(x, out) for x in args if type(x) in _ARRAYS)
        ):
            return Refusal("overlaps its operand, so that NumPy may change the cells that where= leaves out")
        return HAS_UNKNOWN_SHAPE if found & _SELECTION else self._lines.call(function, args, kwargs)

    def _viewed(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        count = len(args) if function in effects.VIEWING_EACH else 1
        if not found & _PENDING:
            return RUN
        if self.survey((*args[count:], *kwargs.values())) & _PENDING:
            return NEEDS_VALUES
        if all(type(x) in _ARRAYS or not self.survey((x,)) & _PENDING for x in args[:count]):
            return RUN
        if count > 1 or not args or isinstance(function, Method):
            return _NO_BREAK
        x = self._lines.call(np.array, args[:1], {})
        return (
            x
            if type(x) is Refusal
            else _NO_BREAK
            if not isinstance(args[0], list | tuple)
            and function not in (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_to, np.expand_dims)
            else function(x, *args[1:], **kwargs)
        )

    def _new(self, array: Any, value: Any = RUN, *, is_zero: bool = False) -> Any:
        """Makes a new array late, and gives it a value."""
        if not array.size or array.dtype.hasobject or not array.dtype.isnative or not array.flags.owndata:
            return _NO_BREAK
        if self._log.total >= self._log.limit:
            self._log.flush()
        layout = array.shape, array.strides, array.dtype
        self._log.blanks += (
            layout,
            is_zero,
            self.places.late(array, layout, SparseMemory if is_zero else LateMemory).index,
        )
        result = None if value is RUN or is_zero else self._assign(array, value)
        return result if type(result) is Refusal else array

    def _copied(self, x: Any, dtype: Any, order: Any) -> Any:
        try:
            return self._new(np.empty_like(x, dtype, order), x)
        except MemoryError:
            return self._lines.call(Method("astype"), (x, x.dtype if dtype is None else dtype, order), {})

    def _allocated(self, found: int, function: Any, shape: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_like = function in _LIKE
        has_value = function in (np.full, np.full_like)
        if has_value:
            value, args = (args[0], args[1:]) if args else (kwargs.pop("fill_value", RUN), ())
        else:
            value = _FILLINGS[function]
        if (
            (has_value and value is RUN)
            or (is_like and type(shape) is not _ndarray)
            or self.survey((*args, *kwargs.values(), *[shape] * (not is_like))) & _PENDING
        ):
            return _NO_BREAK if found & _PENDING else RUN
        if function is np.full and (args[:1] or [kwargs.get("dtype")])[0] is None:
            if self.survey((value,)) & _PENDING and not hasattr(value, "dtype"):
                return _NO_BREAK
            args, kwargs = (np.asarray(value).dtype, *args[1:]), {k: v for k, v in kwargs.items() if k != "dtype"}
        array = (np.empty_like if is_like else np.empty)(shape, *args, **kwargs)
        if array.size < LARGE and not found & (_FOLLOWED | _PENDING * (has_value or self._is_forced)):
            return RUN
        if array.dtype.kind not in "biufc":
            return _NO_BREAK if found & _PENDING else RUN
        if array.nbytes >= _SPARSE_FROM_BYTES and function in (np.zeros, np.empty, np.empty_like):
            return self._new(function(shape, *args, **kwargs), is_zero=True)
        if has_value and not self.survey((value,)) & _WANTED:  # these cast as `copyto` does, and not as an assignment
            value = np.full(np.shape(value), value, array.dtype)
        return self._new(array, value)

    def _converted(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function in _NO_COPY and type(x) is _ndarray and not args and not kwargs:
            return RUN
        if not found & _WANTED:
            return RUN
        if type(x) not in _ARRAYS or not x.dtype.isnative:
            return self._lines.call(function, (x, *args), kwargs)
        dtype, order, copy, ndmin = _CONVERTERS[function](*args, **kwargs)
        if copy is not True:
            try:
                np.array(x, dtype, copy=False, order=order)
            except ValueError:
                if copy is not None:
                    return _NO_BREAK
            else:
                return RUN
        if type(x) is not _ndarray or x.ndim < ndmin or np.dtype(dtype or x.dtype).kind not in "biufcV":
            return self._lines.call(function, (x, *args), kwargs)
        return self._copied(x, dtype, order or "K")

    def _cast(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`astype`, whose operand may be a selection."""
        if found & _SELECTION:
            return (
                self._elementwise(function, (x, *args), None, found)
                if len(args) == 1 and not kwargs
                else HAS_UNKNOWN_SHAPE
            )
        return self._converted(found, function, x, *args, **kwargs)

    def _reshaped(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not found & _WANTED:
            return RUN
        if self.survey(args) & _PENDING:
            return NEEDS_VALUES
        is_ravel = function in (np.ravel, Method("ravel"))
        order = kwargs.get(
            "order", args[0] if is_ravel and args else args[1] if function is np.reshape and len(args) > 1 else "C"
        )
        if type(x) not in _ARRAYS or "copy" in kwargs or order not in ("C", "F", "K", "A"):
            return self._lines.call(function, (x, *args), kwargs)
        if order in "KA":
            return RUN if is_ravel and x.flags.forc else _NO_BREAK
        if is_ravel:
            return RUN if x.flags[order] else self._lines.call(function, (x, *args), kwargs)
        try:
            return function(x, *args, **kwargs, copy=False)
        except ValueError:
            function(np.broadcast_to(np.empty((), x.dtype), x.shape), *args, **kwargs)  # for NumPy's own errors
        copy = self._copied(x, x.dtype, order) if type(x) is _ndarray else _NO_BREAK
        return copy if type(copy) is Refusal else function(copy, *args, **kwargs)

    def _chosen(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`where` and `clip`, whose Python numbers become operands."""
        if kwargs.keys() - {"out"} or len(args) != 3:
            return HAS_UNKNOWN_SHAPE if found & _SELECTION else self._other(found, function, *args, **kwargs)
        if self._is_small_work(found | _PENDING * bool(kwargs and found & _READ)):
            return RUN
        first = function is np.where
        typed = [x for x in args[first:] if x is not None]
        if all(type(x) in _WEAK or isinstance(x, _ndarray | _generic) for x in typed) and type(args[0]) not in _WEAK:
            dtype = np.result_type(*[x if type(x) in _WEAK else x.dtype for x in typed])
            if dtype.kind == "f" or all(
                type(x) is not int or dtype.kind not in "iu" or np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
                for x in typed
            ):
                args = tuple([np.array(x, dtype) if type(x) in _WEAK else x for x in args])
        return self._elementwise(function, args, kwargs.get("out"), found)

    def _filled(self, found: int, function: Any, x: Any, value: Any, /) -> Any:
        if np.ndim(value) or type(x) not in _ARRAYS:
            return _NO_BREAK
        return self._set_basic(x, (...,), value, self.survey((x,)), self.survey((value,)))

    def _unstacked(self, found: int, function: Any, x: Any, /, **kwargs: Any) -> Any:
        return RUN if type(x) in _ARRAYS and x.ndim > 1 else _NO_BREAK if found & _PENDING else RUN


def is_view_key(key: Any) -> bool:
    """Whether it surely takes a view, provided that no bound of a slice is late."""
    kinds = set(map(type, key)) if type(key) is tuple else {type(key)}
    return kinds <= _BASIC and kinds != {int} and bool(kinds)


def _picks_many(x: Any, entries: Sequence[Any]) -> bool:
    """About whether the result is large."""
    picks = [np.size(entry) for entry in entries if not _is_basic(entry)]
    return max(picks) * x.size >= LARGE * math.prod(sorted(x.shape)[-len(picks) :])


def _view_at_mask(x: Any, entries: tuple[Any, ...], at: int) -> Any:
    """What the rest of a key takes, if the mask then covers its leading axes."""
    mask = entries[at]
    if not all(type(entry) is int for entry in entries[:at]) or any(entry is None for entry in entries):
        return None
    if (
        at
        and any(type(entry) is not int for entry in entries[at + 1 :])
        and any(type(e) is int for e in entries[at + 1 :])
    ):
        return None
    try:
        view = x[(*entries[:at], *[slice(None)] * mask.ndim, *entries[at + 1 :])]
    except (IndexError, TypeError, ValueError):
        return None
    is_plain = type(view) is _ndarray and view.dtype.isnative and view.dtype.kind in "biufc" and view.size
    rest = [abs(stride) for extent, stride in zip(view.shape[mask.ndim :], view.strides[mask.ndim :]) if extent > 1]
    return view if is_plain and view.shape[: mask.ndim] == mask.shape and rest == sorted(rest, reverse=True) else None


def _array(dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0) -> Any:
    return dtype, order, copy, ndmin


def _asarray(dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    return dtype, order, copy, 0


def _astype(dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    return np.dtype(dtype), order, copy or None, 0


_CONVERTERS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda dtype=None: (dtype, "C", None, 1),
    np.asfortranarray: lambda dtype=None: (dtype, "F", None, 1),
    np.copy: lambda order="K", subok=False: (None, order, True, 0),
    Method("copy"): lambda order="C": (None, order or "C", True, 0),
    Method("__copy__"): lambda: (None, "K", True, 0),
    Method("__deepcopy__"): lambda memo: (None, "K", True, 0),
    np.astype: _astype,
    Method("astype"): _astype,
}
_NO_COPY = (np.asarray, np.asanyarray)
_FILLINGS = {np.zeros: 0, np.zeros_like: 0, np.ones: 1, np.ones_like: 1, np.empty: RUN, np.empty_like: RUN}
_LIKE = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_CHOOSING = frozenset({np.where, np.clip, Method("clip")})
_NEVER_LINES = effects.VIEWING | effects.DESCRIBING
_NEVER_REPEATED = frozenset({*_FILLINGS, np.full, np.full_like, np.copyto})
_ELEMENTWISE = (*_CHOOSING, Method("astype"))
_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(effects.VIEWING | effects.VIEWING_EACH, NumpyCapture._viewed),
    **dict.fromkeys((*_FILLINGS, np.full, np.full_like), NumpyCapture._allocated),
    **dict.fromkeys(_CONVERTERS, NumpyCapture._converted),
    **dict.fromkeys((np.reshape, np.ravel, Method("reshape"), Method("ravel")), NumpyCapture._reshaped),
    **dict.fromkeys(_CHOOSING, NumpyCapture._chosen),
    Method("astype"): NumpyCapture._cast,
    Method("fill"): NumpyCapture._filled,
    np.unstack: NumpyCapture._unstacked,
}
