"""NumPy's operators and ufuncs under capture."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy import generic, ndarray

from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import LARGE
from restride.frontend.numpy import effects, repeats, temporaries
from restride.frontend.numpy.checks import is_numpy_from
from restride.frontend.numpy.forms import Mark, Refusal
from restride.frontend.numpy.lines import HAS_UNKNOWN_SHAPE, NEEDS_VALUES, Arguments
from restride.frontend.numpy.selections import Selection, are_equal
from restride.frontend.numpy.survey import (
    ARRAYS,
    BIG,
    FOREIGN,
    NOT_FUSED,
    PENDING,
    READ,
    SELECTION,
    WANTED,
    WEAK,
    Surveyor,
)

_OPERANDS = [(tuple, *[Mark.ARRAY] * count) for count in range(5)]
_OUT = ("out",)
_SPECIAL_EXPONENTS = (0.5, -0.5)
BY_LAST_NUMBER = {
    function: ufunc
    for function, ufunc in [
        *effects.UFUNC_OF.items(),
        *effects.UFUNC_IN_PLACE.items(),
        *[(f, f) for f in (np.power, np.float_power, np.floor_divide, np.remainder)],
    ]
    if ufunc in (np.power, np.float_power, np.floor_divide, np.remainder)
}


@functools.lru_cache(4096)
def _loop_of(function: np.ufunc, *kinds: Any) -> Sequence[Any] | None:
    try:
        return function.resolve_dtypes((*[np.dtype(bool) if kind is bool else kind for kind in kinds], None))
    except (TypeError, ValueError):
        return None


def is_built_in(function: Any, number: Any) -> bool:
    """Whether a last operand makes a cheaper kernel, and so belongs to the program."""
    if function is np.power or function is np.float_power:
        return type(number) is not float or number.is_integer() or number in _SPECIAL_EXPONENTS
    return (function is np.floor_divide or function is np.remainder) and type(number) is int and number.bit_count() == 1


class Operators(Surveyor):
    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        takes_numbers = function not in BY_LAST_NUMBER or not is_built_in(BY_LAST_NUMBER[function], operands[-1])
        key = None if is_tested else repeats.key_of(function, operands, takes_numbers)
        result = repeats.again(key, operands, self.places)
        if result is not repeats.NOT_KNOWN:
            return result
        if function in temporaries.REUSING and temporaries.may_decide_layout(operands):
            key, at = None, temporaries.reused(function, operands, self._log)
            if at is not None:
                return self._in_temporary(function, operands, at)
        self._lines.latest, total = (), self._log.total
        return self._remembered(key, operands, takes_numbers, total, self._operator(function, operands, is_tested))

    def _in_temporary(self, function: Any, operands: tuple[Any, ...], at: int) -> Any:
        found = self.survey(operands)
        result = (
            HAS_UNKNOWN_SHAPE
            if found & SELECTION
            else self._ufunc(effects.UFUNC_OF[function], operands, operands[at], found)
        )
        return self._unless_refused(result, function, operands, {})

    def _operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        found = self.survey(operands)
        if found & FOREIGN:
            return self._host.stop(function, operands, {}, "has an operand with rules of its own")
        ufunc = effects.UFUNC_OF.get(function)
        out = None
        if ufunc is None and (ufunc := effects.UFUNC_IN_PLACE.get(function)) and type(operands[0]) in ARRAYS:
            out = operands[0]
            found |= PENDING * bool(found & READ and self.places.find(out))
        if not found & WANTED and self._is_spread(operands):
            found |= BIG
        if ufunc is None and found & READ and function is operator.imatmul:
            found |= PENDING
        if self._is_small_work(found):
            return RUN
        if is_tested or function is operator.contains:
            result: Any = NEEDS_VALUES
        elif function is divmod or function is operator.matmul:
            function_of = np.divmod if function is divmod else function
            result = self._lines.call(function_of, operands, {}) if not found & SELECTION else HAS_UNKNOWN_SHAPE
        elif ufunc is None or any(
            isinstance(x, list | tuple | str | bytes) for x in operands if not self._has_array(operands)
        ):
            result = NOT_FUSED
        elif ufunc is np.power and type(operands[1]) in WEAK and is_built_in(ufunc, operands[1]):
            result = self._elementwise(function, operands, None, found)  # the operator has shortcuts of its own
        elif ufunc is np.power and not is_numpy_from(2, 3) and getattr(operands[1], "ndim", None) == 0:
            result = NOT_FUSED  # the exponent's value decides the dtype
        else:
            result = self._ufunc(ufunc, operands, out, found)
        return self._unless_refused(result, function, operands, {})

    def _has_array(self, values: Iterable[Any]) -> bool:
        return not ARRAYS.isdisjoint(map(type, values))

    def _is_spread(self, operands: Sequence[Any]) -> bool:
        """Whether two small arrays broadcast to a large one."""
        if len(operands) != 2 or type(a := operands[0]) is not ndarray or type(b := operands[1]) is not ndarray:
            return False
        return (
            a.size * b.size >= LARGE
            and math.prod(map(max, (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape)) >= LARGE
        )

    def _ufunc(self, ufunc: np.ufunc, operands: Sequence[Any], out: Any, found: int) -> Any:
        """Python's numbers become operands, so that their values make no new program."""
        arrays = list(operands)
        kinds: list[Any] = []
        for at, x in enumerate(operands):
            kind = type(x)
            if (kind is list or kind is tuple) and not self.survey(x):
                try:
                    x = arrays[at] = np.asarray(x)
                except ValueError:
                    return Refusal("is given a ragged list", may_raise=True)
            elif kind in WEAK:
                kinds.append(kind)
                continue
            elif kind not in ARRAYS and not issubclass(kind, generic):
                return self._elementwise(ufunc, operands, out, found)
            if not x.dtype.isnative:
                x = arrays[at] = x.astype(x.dtype.newbyteorder("="))
            kinds.append(x.dtype)
        if not WEAK.isdisjoint(map(type, operands)):
            loop = _loop_of(ufunc, *kinds)
            if loop is None or ufunc.__name__.startswith("logical") or is_built_in(ufunc, operands[-1]):
                return self._elementwise(ufunc, operands, out, found)
            try:
                arrays = [np.array(x, dtype) if type(x) in WEAK else x for x, dtype in zip(arrays, loop)]
            except (OverflowError, TypeError, ValueError, FloatingPointError, RuntimeWarning):
                return self._elementwise(ufunc, operands, out, found)
        if found & SELECTION or (out is not None and not out.dtype.isnative):
            return self._elementwise(ufunc, arrays, out, found)
        if out is None:
            return self._lines.add(ufunc, _OPERANDS[len(arrays)], arrays)
        return self._lines.add(ufunc, _OPERANDS[len(arrays) + 1], [*arrays, out], (), _OUT)

    def _elementwise(self, function: Any, args: Sequence[Any], out: Any, found: int, **kwargs: Any) -> Any:
        """A call that may have selections among its operands."""
        kwargs = kwargs if out is None else kwargs | {"out": out}
        if not found & SELECTION:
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
