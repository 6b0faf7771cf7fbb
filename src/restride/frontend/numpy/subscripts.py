"""`x[key]` and `x[key] = value` under capture."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import generic, ndarray

from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.log.library import LARGE
from restride.frontend.numpy import repeats
from restride.frontend.numpy.assignments import Assignments
from restride.frontend.numpy.forms import Refusal
from restride.frontend.numpy.lines import HAS_UNKNOWN_SHAPE, NEEDS_VALUES
from restride.frontend.numpy.selections import Selection
from restride.frontend.numpy.survey import (
    ARRAYS,
    BIG,
    FOLLOWED,
    FOREIGN,
    NO_BREAK,
    PENDING,
    READ,
    SELECTION,
)

_BOUNDS = frozenset({int, type(None), *[np.dtype(code).type for code in np.typecodes["AllInteger"]]})


def is_view_key(key: Any) -> bool:
    """Whether it surely takes a view, provided that no scalar is late."""
    is_view = False
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if type(entry.start) not in _BOUNDS or type(entry.stop) not in _BOUNDS or type(entry.step) not in _BOUNDS:
                return False
        elif type(entry) is int:
            continue
        elif entry is not None and entry is not ...:
            return False
        is_view = True
    return is_view


def _entries(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _is_basic(entry: Any) -> bool:
    kind = type(entry)
    return kind is slice or kind is int or entry is None or entry is ... or issubclass(kind, np.integer)


class Subscripts(Assignments):
    def get_item(self, x: Any, key: Any) -> Any:
        if type(x) is np.flatiter:
            return self._flat(x, key)
        entries = _entries(key)
        of_key, of_array = self.survey(entries), self.survey((x,))
        found = of_key | of_array
        if found & (FOREIGN | SELECTION):
            reason = HAS_UNKNOWN_SHAPE.reason if found & SELECTION else None
            return self._host.stop(operator.getitem, (x, key), {}, reason)
        if all(map(_is_basic, entries)) or isinstance(key, str):
            return self._basic(x, key, of_key, of_array)
        if not found & (PENDING | FOLLOWED) and not of_key & BIG and not (of_array & BIG and _picks_many(x, entries)):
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
        if of_key & PENDING:
            has_bounds = any(type(entry) is slice and self.survey((entry,)) & PENDING for entry in entries)
            return self._host.stop(operator.getitem, (x, key), {}, NEEDS_VALUES.reason if has_bounds else None)
        is_scalar = isinstance(x, generic)
        is_element = len(entries) == x.ndim and not any(type(e) is slice or e is None or e is ... for e in entries)
        if not of_array & (PENDING | FOLLOWED) or not (is_element or is_scalar):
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
        if not self.survey((x, key, *value)) & ~BIG:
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
        is_mask = len(others) == 1 and type(mask) is ndarray and mask.dtype.kind == "b" and mask.ndim
        return (
            others[0]
            if is_mask and self.is_at_work(mask) and not self.survey([*entries[: others[0]], *entries[others[0] + 1 :]])
            else None
        )

    def _as_indices(self, x: Any, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Lists and masks become arrays of positions, and so operands. A mask is finished first."""
        arrays = [np.array(e) if type(e) is list and e and ATOMS.issuperset(map(type, e)) else e for e in entries]
        is_mask = [type(entry) is ndarray and entry.dtype.kind == "b" and entry.ndim > 0 for entry in arrays]
        widths = [
            entry.ndim if mask else int(entry is not None and entry is not ...) for entry, mask in zip(arrays, is_mask)
        ]
        found: list[Any] = []
        axis = 0
        for entry, mask, width in zip(arrays, is_mask, widths):
            if mask and self.survey((entry,)) & PENDING:
                self._host.expose()
            found += entry.nonzero() if mask and entry.shape == x.shape[axis : axis + width] else [entry]
            axis += x.ndim - sum(widths) if entry is ... else width
        return tuple(found)

    def set_item(self, x: Any, key: Any, value: Any) -> Any:
        if type(x) is np.flatiter:
            return self._flat(x, key, value)
        entries = _entries(key)
        if type(x) is ndarray and not self._log.has_scalars and not self._log.has_selections and is_view_key(key):
            repeated = self._set_again(x, key, value)
            if repeated is not repeats.NOT_KNOWN:
                return repeated
        of_key, of_array, of_value = self.survey(entries), self.survey((x,)), self.survey((value,))
        found = of_key | of_array | of_value
        if not found & ~READ and not of_array:
            return RUN
        if found & FOREIGN or (of_key | of_array) & SELECTION or type(x) not in ARRAYS:
            result: Any = HAS_UNKNOWN_SHAPE if found & SELECTION else NO_BREAK
        elif all(map(_is_basic, entries)):
            result = NO_BREAK if of_key & PENDING else self._set_basic(x, entries, value, of_array, of_value)
        elif not found & ~BIG and not (of_key | of_value):
            return RUN
        else:
            result = self._set_picked(x, entries, value, of_value)
        return self._unless_refused(result, operator.setitem, (x, key, value), {})

    def _set_picked(self, x: Any, entries: tuple[Any, ...], value: Any, of_value: int) -> Any:
        at = self._mask_among(entries)
        if of_value & SELECTION:
            view, memory = None if at is None else _view_at_mask(x, entries, at), self._log.memory_of(value)
            if at is None or view is None or not isinstance(memory, Selection):
                return HAS_UNKNOWN_SHAPE
            return self._lines.put(view, entries[at], value, memory)
        value = self._as_value(value, x)
        if type(value) is Refusal or not x.dtype.isnative:
            return NO_BREAK if type(value) is not Refusal else value
        if (
            at is not None
            and type(result := self._lines.call(operator.setitem, (x, entries, value), {})) is not Refusal
        ):
            return result
        if (
            np.ndim(value) > 1
            and len(entries) == 1
            and getattr(entries[0], "dtype", None) == np.bool
            and entries[0].ndim == x.ndim
        ):
            return Refusal("assigns several axes through a mask of all", may_raise=True)
        if not self._is_forced:  # NumPy touches only the picked cells, and a kernel would go through all
            return Refusal("scatters values, which NumPy does faster")
        return self._lines.call(operator.setitem, (x, self._as_indices(x, entries), value), {})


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
    is_plain = type(view) is ndarray and view.dtype.isnative and view.dtype.kind in "biufc" and view.size
    rest = [abs(stride) for extent, stride in zip(view.shape[mask.ndim :], view.strides[mask.ndim :]) if extent > 1]
    return view if is_plain and view.shape[: mask.ndim] == mask.shape and rest == sorted(rest, reverse=True) else None
