"""NumPy code under capture: which of its operators and calls run at once, which are put off, and which are breaks.

Views are NumPy's own, and are taken at once. So is small work, unless it touches memory that the log is to write.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np
from numpy import generic, ndarray

from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.log.library import LARGE, MOST_PARTS
from restride.frontend.numpy import effects, repeats
from restride.frontend.numpy.allocations import CONVERTERS, FILLINGS, Allocations
from restride.frontend.numpy.contractions import is_weighted_sum, weighted_sum
from restride.frontend.numpy.forms import RESHAPING, Refusal
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.inlining import has_python_code
from restride.frontend.numpy.lines import HAS_UNKNOWN_SHAPE, NEEDS_VALUES
from restride.frontend.numpy.operators import BY_LAST_NUMBER, Operators, is_built_in
from restride.frontend.numpy.placing import root_of
from restride.frontend.numpy.questions import AnySet
from restride.frontend.numpy.ruled import Ruled, ruled, silenced
from restride.frontend.numpy.rules import RULES
from restride.frontend.numpy.subscripts import Subscripts, is_view_key
from restride.frontend.numpy.survey import (
    ARRAYS,
    BIG,
    FOLLOWED,
    FOREIGN,
    NO_BREAK,
    NOT_FUSED,
    PENDING,
    READ,
    SELECTION,
    WANTED,
    WEAK,
)

__all__ = ["NumpyCapture", "is_view_key"]
_KEEPING_INTEGERS = {np.round, np.around, Method("round")} if np.lib.NumpyVersion(np.__version__) < "2.4.0" else set()
"""These may return an array of integers itself."""


class NumpyCapture(Operators, Subscripts, Allocations):
    def get_attribute(self, x: Any, name: str) -> Any:
        if name in effects.DESCRIBING_ATTRIBUTES or type(x) is np.flatiter:
            return RUN
        is_scalar = isinstance(x, generic)
        if not (is_scalar or self._log.has_selections or name in effects.EXPOSING_ATTRIBUTES):
            return RUN
        found = self.survey((x,))
        if found & SELECTION and name not in ("astype", "clip"):
            return self._host.stop(getattr, (x, name), {}, HAS_UNKNOWN_SHAPE.reason)
        if is_scalar:
            reads = found & PENDING and name not in ("shape", "size") and not callable(getattr(type(x), name, None))
            return self._host.stop(getattr, (x, name), {}, None) if reads else RUN
        if name in effects.EXPOSING_ATTRIBUTES and found & ~BIG:
            return self._host.stop(getattr, (x, name), {}, "hands out the array's memory")
        return RUN

    def set_attribute(self, x: Any, name: str, value: Any) -> Any:
        if name == "shape" and type(value) is tuple and ATOMS.issuperset(map(type, value)):
            if value == x.shape and not self._log.has_selections:
                return RUN
        elif name == "flat" and type(value) in (ndarray, np.bool) and not self._log.has_selections:
            is_alike = value.dtype == x.dtype and value.shape in ((), x.shape) and x.flags.writeable
            if is_alike and not np.may_share_memory(x, value):
                return self.set_item(x, ..., value)
        self._host.expose()
        return RUN

    def fill_new(self, array: Any, values: Any) -> None:
        """For a new array of a subclass."""
        if self.is_at_work(values):
            self._new(array)
        self._host.invoke(operator.setitem, ndarray.view(array, ndarray), ..., values)

    def iterates_freely(self, x: Any) -> bool:
        """Whether its items can be taken without a flush, as the views that are its rows can."""
        found = self.survey((x,))
        return not found & (SELECTION | FOREIGN) and (x.ndim > 1 or not found & PENDING)

    def test(self, x: Any) -> None:
        has_decided, self._lines.has_decided = self._lines.has_decided and type(x) is np.bool, False
        if has_decided or self.survey((x,)) & (PENDING | FOLLOWED | FOREIGN):
            self._host.note_break(bool, NEEDS_VALUES.reason or "")
            if not has_decided:
                self._host.expose()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _KEEPING_INTEGERS and args and type(args[0]) is np.ndarray and args[0].dtype.kind in "iu":
            return self._host.stop(function, args, kwargs, None)
        if (
            function in _NEVER_LINES
            and not self._log.has_scalars
            and not self._log.has_selections
            and args
            and type(args[0]) is ndarray
            and ATOMS.issuperset(map(type, args[1:]))
            and ATOMS.issuperset(map(type, kwargs.values()))
        ):
            return RUN
        if self._host.has_filtered and function in _SKIPPING_NAN:
            return self._call(function, args, kwargs)
        takes_numbers = type(function) is np.ufunc or function in _CHOOSING
        if function in BY_LAST_NUMBER and args:
            takes_numbers = not is_built_in(function, args[-1])
        values = (*args, *kwargs.values()) if kwargs else args
        key = (
            None
            if "where" in kwargs
            else repeats.key_of((function, *kwargs) if kwargs else function, values, takes_numbers)
        )
        result = repeats.again(key, values, self.places)
        if result is not repeats.NOT_KNOWN:
            return result
        self._lines.latest, total = (), self._log.total
        key = None if function in _NEVER_REPEATED else key
        return self._remembered(key, values, takes_numbers, total, self._call(function, args, kwargs))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function == _DEEP_COPY and len(args) == 2:  # the memo is only for arrays of objects
            args = args[0], {}
        found = self.survey(args) | (self.survey(kwargs.values()) if kwargs else 0)
        if type(function) is MethodWrapperType and (in_place := self._operator_method(function, args)):
            return self.operator(in_place, (function.__self__, *args), False)
        if type(function) in _BOUND and not self._is_inert_owner(function.__self__):
            return self._host.stop(function, args, kwargs, NOT_FUSED.reason)
        if function == _RESIZE and args and type(args[0]) is ndarray:
            return self._resized(args[0])
        if function is np.copyto and len(args) == 2 and args[0] is args[1] and not kwargs and not found & FOREIGN:
            return RUN
        if function in effects.DESCRIBING and not found & SELECTION and self._is_only_described(function, args, kwargs):
            return RUN
        if found & FOREIGN or function in effects.ACTING_OUTSIDE:
            is_conversion = function in CONVERTERS and not found & WANTED
            return self._host.stop(function, args, kwargs, None if is_conversion else NOT_FUSED.reason)
        special = _SPECIAL.get(function)
        if found & SELECTION and function not in _ELEMENTWISE and type(function) is not np.ufunc:
            result: Any = HAS_UNKNOWN_SHAPE
        elif function in _READING_OPTIONS and found & PENDING and self.survey((*args[1:], *kwargs.values())) & PENDING:
            result = NEEDS_VALUES
        elif found & WANTED and not self._is_forced and args and _parts_in(function, args[0]) > MOST_PARTS:
            result = NO_BREAK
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
        if found & (FOREIGN | SELECTION) or not found & WANTED or kwargs.get("out") is not None:
            return self._host.stop(function, args, kwargs, None)
        return self._unless_refused(self._lines.call(function, args, kwargs, by_value=by_value), function, args, kwargs)

    def call_ruled(self, function: Ruled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self.survey((*args, *kwargs.values()))
        if found & (FOREIGN | SELECTION):
            return self._host.stop(function, args, kwargs, NOT_FUSED.reason)
        if self._is_small_work(found):
            return RUN
        return self._unless_refused(self._lines.call(function, args, kwargs), function, args, kwargs)

    def _operator_method(self, method: Any, args: tuple[Any, ...]) -> Any:
        """The operator for a call like `x.__imul__(y)`, or None."""
        function = getattr(operator, method.__name__, None)
        is_usual = type(method.__self__) is ndarray and len(args) == 1 and type(args[0]) is ndarray
        return function if is_usual and function in effects.UFUNC_IN_PLACE else None

    def _is_inert_owner(self, owner: Any) -> bool:
        """That of a compiled method. An iterator or a subclass of ndarray leads to memory that no argument shows."""
        if type(owner) is np.ufunc:
            return not _is_made_of_python(owner)
        return isinstance(owner, ModuleType) or not (isinstance(owner, ndarray | generic) or self.survey((owner,)))

    def _resized(self, x: Any) -> Any:
        """NumPy refuses if it finds further references to the array, so the user's own frame makes the call."""
        self._host.expose()
        self.places.unfollow(x)
        return RUN

    def _is_only_described(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """NumPy reads an axis, and whatever it must make an array of."""
        values = [*args, *kwargs.values()]
        read = [
            x for at, x in enumerate(values) if not isinstance(x, ndarray | generic) or (at and function is np.size)
        ]
        return not self.survey(read) & (PENDING | FOREIGN)

    def _other(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ufunc = type(function) is np.ufunc
        is_pure = is_ufunc and len(args) == function.nin and not kwargs
        if is_pure and not found & WANTED and self._is_spread(args):
            found |= BIG
        if function in _OUTER and not found & WANTED and math.prod([getattr(x, "size", 1) for x in args]) >= LARGE:
            found |= BIG
        if is_ufunc and _is_made_of_python(function):
            return NOT_FUSED if found & WANTED else NO_BREAK
        if found & READ and not is_pure:  # it may write there
            found |= PENDING
        if self._is_small_work(found):
            return RUN
        if function not in RULES and not has_python_code(function):
            needs_values = function in (Method("item"), Method("tolist"))
            return NO_BREAK if not self.survey(args) & WANTED else NEEDS_VALUES if needs_values else NOT_FUSED
        if not is_ufunc or function.signature:
            return HAS_UNKNOWN_SHAPE if found & SELECTION else self._lines.call(function, args, kwargs)
        out = args[function.nin] if len(args) == function.nin + 1 else kwargs.get("out")
        is_simple = function.nout == 1 and len(args) + len(kwargs) == function.nin + (out is not None)
        if is_simple and (out is None or type(out) in ARRAYS):
            return self._ufunc(function, args[: function.nin], out, found)
        if (
            "where" in kwargs
            and type(out) in ARRAYS
            and any(x is not out and np.may_share_memory(x, out) for x in args if type(x) in ARRAYS)
        ):
            return Refusal("overlaps its operand, so that NumPy may change the cells that where= leaves out")
        return HAS_UNKNOWN_SHAPE if found & SELECTION else self._lines.call(function, args, kwargs)

    def _viewed(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        count = len(args) if function in effects.VIEWING_EACH else 1
        if not found & PENDING:
            return RUN
        if self.survey((*args[count:], *kwargs.values())) & PENDING:
            return NEEDS_VALUES
        if all(type(x) in ARRAYS or not self.survey((x,)) & PENDING for x in args[:count]):
            return RUN
        if count > 1 or not args or isinstance(function, Method):
            return NO_BREAK
        x = self._lines.call(np.array, args[:1], {})
        return (
            x
            if type(x) is Refusal
            else NO_BREAK
            if not isinstance(args[0], list | tuple)
            and function not in (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_to, np.expand_dims)
            else function(x, *args[1:], **kwargs)
        )

    def _cast(self, found: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`astype`, whose operand may be a selection."""
        if found & SELECTION:
            return (
                self._elementwise(function, (x, *args), None, found)
                if len(args) == 1 and not kwargs
                else HAS_UNKNOWN_SHAPE
            )
        return self._converted(found, function, x, *args, **kwargs)

    def _chosen(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`where` and `clip`, whose Python numbers become operands."""
        if kwargs.keys() - {"out"} or len(args) != 3:
            return HAS_UNKNOWN_SHAPE if found & SELECTION else self._other(found, function, *args, **kwargs)
        if self._is_small_work(found | PENDING * bool(kwargs and found & READ)):
            return RUN
        first = function is np.where
        typed = [x for x in args[first:] if x is not None]
        if all(type(x) in WEAK or isinstance(x, ndarray | generic) for x in typed) and type(args[0]) not in WEAK:
            dtype = np.result_type(*[x if type(x) in WEAK else x.dtype for x in typed])
            if dtype.kind == "f" or all(
                type(x) is not int or dtype.kind not in "iu" or np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
                for x in typed
            ):
                args = tuple([np.array(x, dtype) if type(x) in WEAK else x for x in args])
        return self._elementwise(function, args, kwargs.get("out"), found)

    def _skipping_nan(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None or name not in ("dtype", "out")}
        if not self._host.has_filtered or "out" in given or len(args) > 2 or function not in RULES:
            return self._other(found, function, *args, **given)
        return RUN if self._is_small_work(found) else self._lines.call(silenced(function), args, given)

    def _contracted(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and self._host.has_holders and is_weighted_sum(args):
            return self.call_ruled(ruled(function, weighted_sum), args, kwargs)
        return self._other(found, function, *args, **kwargs)

    def _asked(self, found: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`any` of a whole mask. Between the steps of `numpy.ma`, only what the answer needs is finished."""
        is_whole = len(args) == 1 and not kwargs and type(args[0]) is ndarray and args[0].dtype == np.bool
        if not (is_whole and self._host.has_holders):
            return self._other(found, function, *args, **kwargs)
        (x,), has_tried_part = args, False
        while (memory := self.places.find(x)) is not None and memory.is_written:
            if memory.is_late and x.flags.forc and x.size == root_of(x).nbytes:
                question = AnySet(self._log.lines(), memory)
                if question.answer is not None:
                    return np.bool(question.answer)
                smaller = [each for each in question.parts if math.prod(each.layout[0]) < x.size and each.is_weak]
                if not has_tried_part:
                    memory = next((each for each in smaller if each.hold() is not None), memory)
            self._host.finish_memory(memory)
            self._lines.has_decided = has_tried_part = True
        return RUN

    def _unstacked(self, found: int, function: Any, x: Any, /, **kwargs: Any) -> Any:
        return RUN if type(x) in ARRAYS and x.ndim > 1 else NO_BREAK if found & PENDING else RUN


def _parts_in(function: Any, first: Any) -> int:
    is_sequence = type(first) in (list, tuple) or (function in _ITERATING and type(first) in ARRAYS and first.ndim)
    return len(first) if is_sequence else 1


def _is_made_of_python(ufunc: np.ufunc) -> bool:
    return ufunc.ntypes == 1 and ufunc.types[0].startswith("O")


_DEEP_COPY, _RESIZE = Method("__deepcopy__"), Method("resize")
_BOUND = (BuiltinFunctionType, MethodWrapperType)
_CHOOSING = frozenset({np.where, np.clip, Method("clip")})
_OUTER = frozenset({np.outer, *[function for function in RULES if getattr(function, "__name__", "") == "outer"]})
_SKIPPING_NAN = frozenset({np.nanmean, np.nanvar, np.nanstd, np.nanmin, np.nanmax})
_NEVER_LINES = effects.VIEWING | effects.DESCRIBING
_NEVER_REPEATED = frozenset({*FILLINGS, np.full, np.full_like, np.copyto})
_ELEMENTWISE = (*_CHOOSING, Method("astype"))
_ITERATING = frozenset({np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.polyval})
_READING_OPTIONS = frozenset({*RESHAPING, *CONVERTERS, np.unstack})
_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(effects.VIEWING | effects.VIEWING_EACH, NumpyCapture._viewed),
    **dict.fromkeys((*FILLINGS, np.full, np.full_like), NumpyCapture._allocated),
    **dict.fromkeys(CONVERTERS, NumpyCapture._converted),
    **dict.fromkeys(RESHAPING, NumpyCapture._reshaped),
    **dict.fromkeys(_CHOOSING, NumpyCapture._chosen),
    **dict.fromkeys(_SKIPPING_NAN, NumpyCapture._skipping_nan),
    Method("astype"): NumpyCapture._cast,
    Method("fill"): NumpyCapture._filled,
    np.unstack: NumpyCapture._unstacked,
}
_SPECIAL[np.einsum], _SPECIAL[Method("any")] = NumpyCapture._contracted, NumpyCapture._asked
