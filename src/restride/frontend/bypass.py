"""The way straight to the plain function, for the calls that pay off the time spent on looking at others."""

import opcode
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from restride.frontend.options import Options
from restride.runtime import current_settings

if TYPE_CHECKING:
    from restride.frontend.reading import Reading

_CONTAINERS = tuple, list, dict, SimpleNamespace
_INERT = frozenset({int, float, bool, str, slice, type(None), tuple})
_LEAVES = _INERT - {tuple} | {np.ndarray}


class Bypass:
    """It `admits` calls whose arguments are of the same kinds as those of one that ran plain.

    Other kinds matter, since the plain function may not run on another library's arrays. With `checks_dtypes`, the
    arrays' dtypes and ranks do too. `finish` takes a list that holds the function's result, unless that needs nothing.
    """

    __slots__ = (
        "_described",
        "_kinds",
        "_names",
        "_nested",
        "_settings",
        "checks_dtypes",
        "finish",
        "function",
        "reading",
    )

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reading: "Reading",
        options: Options,
    ) -> None:
        values = (*args, *kwargs.values())
        self.function, self.reading, self.finish = function, reading, reading.finisher(options)
        self.checks_dtypes = checks_dtypes = reading.needs_same_dtypes
        self._settings, self._names, self._kinds = current_settings(), [*kwargs], [*map(type, values)]
        self._nested: list[tuple[int, object, Callable[[Any], object], object]] = []
        self._described: list[tuple[int, object, int]] = []
        summary = _dtypes_within if checks_dtypes else _kinds_within
        for at, value in enumerate(values):
            if _is_container(type(value)):
                is_constant = type(value) is tuple and _kinds_within(value) <= _INERT
                self._nested.append((at, value if is_constant else None, summary, summary(value)))
            elif checks_dtypes and hasattr(value, "dtype") and hasattr(value, "ndim"):
                self._described.append((at, value.dtype, value.ndim))

    def admits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if kwargs or self._names:
            if [*kwargs] != self._names:
                return False
            args = (*args, *kwargs.values())
        if [*map(type, args)] != self._kinds or current_settings() != self._settings:
            return False
        for at, dtype, ndim in self._described:
            if getattr(args[at], "dtype", None) != dtype or getattr(args[at], "ndim", None) != ndim:
                return False
        for at, constant, summary, expected in self._nested:
            if args[at] is not constant and summary(args[at]) != expected:
                return False
        return True


def may_be_refusal(error: Exception) -> bool:
    """Whether an error may be a library's refusal of NumPy's spelling, and is not one that the function raises."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, AttributeError | TypeError | ValueError | RuntimeError):
        return False
    frame = last.tb_frame
    is_raise = frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    return not is_raise or frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "numpy", "restride")


def _is_container(kind: type) -> bool:
    return issubclass(kind, _CONTAINERS) or hasattr(kind, "__dataclass_fields__")


def _items(container: Any) -> Collection[Any]:
    if isinstance(container, dict):
        return dict.values(container)
    if isinstance(container, tuple | list):
        return container
    names = {**getattr(container, "__dataclass_fields__", {}), **getattr(container, "__dict__", {})}
    return [getattr(container, name, None) for name in names]


def _contents(container: Any, seen: dict[int, object]) -> tuple[Collection[Any], set[Any]]:
    """The items at any depth, and their types. A container may hold itself."""
    items, seen[id(container)] = _items(container), container
    kinds = set(map(type, items))
    if nested := [*filter(_is_container, kinds - _LEAVES)]:
        items = [*items]
        for item in [item for item in items if type(item) in nested and id(item) not in seen]:
            more_items, more_kinds = _contents(item, seen)
            items += more_items
            kinds |= more_kinds
    return items, kinds


def _kinds_within(container: Any) -> set[Any]:
    kinds = set(map(type, _items(container)))
    return kinds if kinds <= _LEAVES or not any(map(_is_container, kinds)) else _contents(container, {})[1]


def _dtypes_within(container: Any) -> object:
    return [(type(x), getattr(x, "dtype", None), getattr(x, "ndim", None)) for x in _contents(container, {})[0]]
