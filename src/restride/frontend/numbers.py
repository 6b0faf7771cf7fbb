"""A symbolic number for the rules of an array library, which were written for plain ones."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.symbolic import Symbolic, all_fixed, fixed


def _on_the_value(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, other, *_: self._with_foreign(name, other, reflected)


class Number(Symbolic):
    """It passes for a number of its example's type. Whatever is not recorded as arithmetic fixes its value."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def _with_foreign(self, name: str, other: Any, reflected: bool) -> Any:
        if type(other).__module__.startswith("restride"):
            return NotImplemented
        operands = fixed(self), other
        return getattr(operator, f"__{name}__")(*operands[:: -1 if reflected else 1])

    __pow__, __lshift__, __rshift__, __and__, __or__, __xor__ = map(
        _on_the_value, ("pow", "lshift", "rshift", "and", "or", "xor")
    )
    __rpow__, __rlshift__, __rrshift__, __rand__, __ror__, __rxor__ = (
        _on_the_value(name, reflected=True) for name in ("pow", "lshift", "rshift", "and", "or", "xor")
    )

    def __pos__(self) -> "Number":
        return self

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(fixed(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(fixed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(value).__module__ == "restride" for value in (*inputs, *options.get("out", ()))):
            return NotImplemented
        return getattr(ufunc, method)(*all_fixed(inputs), **options)
