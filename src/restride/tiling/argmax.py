"""Finding that a `finish` is only an argmax or an argmin, which can then be fused with the blend.

Nothing else is fused: an argmax has one right answer, where a softmax would get other last bits than its library's.
"""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

_SEARCHES = ("argmax", "argmin")
_CASTS = ("astype", "to", "type", "byte", "short", "int", "long")
_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_LIBRARIES = ("numpy", "torch")
_STRAIGHT_LINE = ("LOAD_", "STORE_FAST", "CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RESUME", "RETURN", "COPY_FREE")


def search_in(finish: Callable[[Any], Any]) -> tuple[str, int] | None:
    """The search's name and axis, if `finish` is one search, then at most one cast, and has no other effect."""
    if not _only_calls_its_argument(finish):
        return None
    try:
        result = finish(_Scores())
    except (TypeError, AttributeError):
        return None
    return result.search if isinstance(result, _Positions | _Cast) else None


def _only_calls_its_argument(function: Any) -> bool:
    """Whether a call can reach nothing but its argument, constants, and the searches and dtypes of a library."""
    if isinstance(function, functools.partial):
        constants = [*function.args, *function.keywords.values()]
        return all(map(_is_constant, constants)) and (
            _is_search(function.func) or _only_calls_its_argument(function.func)
        )
    if type(function) is not types.FunctionType:
        return False
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for instruction in dis.get_instructions(function):
        name = instruction.argval
        if not instruction.opname.startswith(_STRAIGHT_LINE):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            values.append(function.__globals__.get(name, object()))
        elif instruction.opcode in dis.hasname and name not in (*_SEARCHES, *_CASTS, *_DTYPES):
            return False
    return all(map(_is_constant, values + [cell.cell_contents for cell in function.__closure__ or ()]))


def _is_search(function: Any) -> bool:
    return getattr(function, "__module__", None) in _LIBRARIES and getattr(function, "__name__", None) in _SEARCHES


def _is_constant(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__ in _LIBRARIES
    return type(value) in (int, bool, str) or isinstance(value, np.dtype) or _is_search(value)


class _Cast:
    def __init__(self, search: tuple[str, int]) -> None:
        self.search = search


class _Positions:
    def __init__(self, name: str, axis: Any = None, /, *_: object, **options: Any) -> None:
        axis = options.get("axis", options.get("dim", axis))
        if type(axis) is not int:
            raise TypeError("the search is not along one axis")
        self.search = name, axis

    def _cast(self, *_: object, **__: object) -> _Cast:
        return _Cast(self.search)

    astype = to = type = byte = short = int = long = _cast


class _Scores:
    """Stands for a block."""

    def argmax(self, *args: Any, **options: Any) -> _Positions:
        return _Positions("argmax", *args, **options)

    def argmin(self, *args: Any, **options: Any) -> _Positions:
        return _Positions("argmin", *args, **options)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), options: Any = None) -> _Positions:
        return _Positions(function.__name__, *args[1:], **(options or {}))

    def __array_function__(self, function: Any, kinds: object, args: Any, options: Any) -> _Positions:
        return self.__torch_function__(function, kinds, args, options)
