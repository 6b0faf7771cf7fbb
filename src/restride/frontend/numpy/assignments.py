"""Assigning to a view under capture, which is also how a new array gets its value."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy import generic, ndarray

from restride._support.layout import address_of
from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import is_large
from restride.frontend.log.memories import LateMemory, SparseMemory
from restride.frontend.numpy import repeats
from restride.frontend.numpy.forms import Mark, Refusal
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.lines import HAS_UNKNOWN_SHAPE
from restride.frontend.numpy.placing import root_of
from restride.frontend.numpy.survey import (
    ARRAYS,
    BIG,
    FOLLOWED,
    NO_BREAK,
    PENDING,
    READ,
    SELECTION,
    Surveyor,
)
from restride.runtime import aligning

_LEAVES_ALL: tuple[Any, ...] = Mark.CONSTANT, type(...), ...
_ASSIGNMENT = tuple, Mark.ARRAY, _LEAVES_ALL, Mark.ARRAY


class Assignments(Surveyor):
    def _set_again(self, x: Any, key: Any, value: Any) -> Any:
        try:
            target = x[key]
        except (IndexError, TypeError, ValueError):
            return RUN
        if type(value) is ndarray and address_of(value) == address_of(target) and value.shape == target.shape:
            is_same = value.strides == target.strides and value.dtype == target.dtype and target.flags.writeable
            return None if is_same else repeats.NOT_KNOWN
        return repeats.again(repeats.key_of(operator.setitem, (target, value), True), (target, value), self.places)

    def _set_basic(self, x: Any, entries: tuple[Any, ...], value: Any, of_array: int, of_value: int) -> Any:
        try:
            target = x[entries if any(entry is ... for entry in entries) else (*entries, ...)]
        except (IndexError, TypeError, ValueError):
            return RUN
        if of_value & SELECTION:
            return HAS_UNKNOWN_SHAPE
        if type(value) in ARRAYS and value.shape == target.shape and target.flags.writeable:
            is_same = value.strides == target.strides and value.dtype == target.dtype
            if is_same and address_of(value) == address_of(target):  # as after `x[key] += y`
                return None
        found = of_value | of_array & FOLLOWED | PENDING * bool(of_array & (READ | PENDING))
        if self._is_small_work(found | BIG * is_large(target.shape, target.strides)):
            return RUN
        if not target.ndim and np.ndim(value):
            return Refusal("sets an element with an array", may_raise=True)
        is_usual = target.ndim > 1 or type(value) is not ndarray or value.strides == target.strides
        key = (
            repeats.key_of(operator.setitem, (target, value), True)
            if is_usual and not isinstance(value, generic)
            else None
        )
        self._lines.latest = ()
        return self._remembered(key, (target, value), True, self._log.total, self._assign(target, value))

    def _assign(self, target: Any, value: Any) -> Any:
        """`target[...] = value`."""
        if not target.size or not target.dtype.isnative:
            return NO_BREAK
        value = self._as_value(value, target)
        if type(value) is Refusal:
            return value
        if not isinstance(value, ndarray | generic) or not value.dtype.isnative:
            return self._lines.call(operator.setitem, (target, ..., value), {})
        if (
            target.ndim == 1
            and value.ndim
            and value.strides[-1] != target.strides[0]
            and root_of(value) is root_of(target)
            and value.strides[-1] * target.strides[0] > 0
        ):
            return Refusal("depends on the order in which NumPy copies; copy the right-hand side first")
        return self._lines.add(operator.setitem, _ASSIGNMENT, (target, value))

    def _as_value(self, value: Any, target: Any) -> Any:
        """What is assigned, with plain data converted as NumPy would, which may raise for some values."""
        if isinstance(value, ndarray):
            discards = value.dtype.kind == "c" and target.dtype.kind not in "bc"
            return Refusal("discards the imaginary part, with a warning") if discards else value
        if self.survey((value,)) & (PENDING | FOLLOWED | BIG):
            scalars = [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, generic)]
            fit = all(
                np.can_cast(x.dtype, target.dtype) or (target.dtype.kind in "fc" and x.dtype.kind != "c")
                for x in scalars
            )
            return value if fit else NO_BREAK
        try:
            converted = np.empty(np.shape(value), target.dtype)
            converted[...] = value
        except Exception:
            return Refusal("assigns what the array cannot hold", may_raise=True)
        return converted if converted.ndim <= target.ndim else NO_BREAK

    def _filled(self, found: int, function: Any, x: Any, value: Any, /) -> Any:
        if np.ndim(value) or type(x) not in ARRAYS:
            return NO_BREAK
        return self._set_basic(x, (...,), value, self.survey((x,)), self.survey((value,)))

    def _new(self, array: Any, value: Any = RUN, *, is_zero: bool = False) -> Any:
        """Makes a new array late, and gives it a value."""
        if not array.size or array.dtype.hasobject or not array.dtype.isnative or not array.flags.owndata:
            return NO_BREAK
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
            return self._new(aligning.made(np.empty_like, x, dtype, order), x)
        except MemoryError:
            return self._lines.call(Method("astype"), (x, x.dtype if dtype is None else dtype, order), {})
