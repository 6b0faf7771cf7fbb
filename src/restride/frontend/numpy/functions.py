"""Naming NumPy's functions and methods, and telling whether their floating-point errors would be heard."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy._core._ufunc_config import _extobj_contextvar  # type: ignore[attr-defined]

from restride._support.cache import BoundedCache

error_state = _extobj_contextvar.get  # what `np.errstate` sets, without the microsecond that `np.geterr` takes
_modes: BoundedCache[frozenset[str]] = BoundedCache(64)
_SILENT, _DEFAULT = frozenset({"ignore"}), frozenset({"ignore", "warn"})


class Method(NamedTuple):
    """Calls `ndarray`'s method of this name, and not that of a subclass, on its first argument."""

    name: str

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not np.ndarray and issubclass(type(x), np.ndarray):
            return getattr(np.ndarray, self.name)(x, *args, **kwargs)
        return getattr(x, self.name)(*args, **kwargs)


method_named = functools.cache(Method)


def name_of(function: Any) -> str:
    if isinstance(function, Method):
        return f"ndarray.{function.name}"
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    if isinstance(owner, np.ufunc):
        return f"numpy.{owner.__name__}.{name}"
    module = getattr(function, "__module__", None) or ("numpy" if isinstance(function, np.ufunc) else "builtins")
    return name if module in ("builtins", "_operator") else f"{module}.{name}"


def _error_modes() -> frozenset[str]:
    state = error_state()
    return _modes.get(state) or _modes.add(state, frozenset(map(str, np.geterr().values())))


def errors_are_handled() -> bool:
    """Whether `np.errstate` asks for more than a warning."""
    return not _error_modes() <= _DEFAULT


class _Filters:
    """The latest filters of warnings, and whether they make an error of one of NumPy's."""

    latest: tuple[list[Any], bool] = [], False


def warnings_are_errors() -> bool:
    filters = _current_filters()
    if filters != _Filters.latest[0]:
        _Filters.latest = [*filters], _raise_on_runtime_warning(filters)
    return _Filters.latest[1] and _error_modes() != _SILENT


_current_filters = getattr(
    warnings, "_get_filters", lambda: warnings.filters
)  # from Python 3.14 on, a context has its own


def _raise_on_runtime_warning(filters: Any) -> bool:
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category) and (action == "error" or not (message or module or line)):
            return bool(action == "error")
    return False
