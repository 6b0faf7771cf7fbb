"""What a function gets for an extent or a scalar argument that varies between its calls."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.symbolic import Symbolic, all_fixed, example, fixed, is_symbolic
from restride.frontend.tracing import following
from restride.frontend.variation import KINDS
from restride.frontend.watching import purity
from restride.frontend.watching.bytecode import Expression, Line, Path
from restride.frontend.watching.scope import Scope
from restride.frontend.watching.state import MISSING

_UFUNCS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.floor_divide: "floordiv", np.remainder: "mod"}
_ROUNDINGS: dict[object, Callable[[Any], int]] = {np.floor: math.floor, np.ceil: math.ceil, np.rint: round}
_OF_THE_TYPE = ("dtype", "shape", "ndim", "size", "itemsize")
_TYPE = Path(True, ("type",))


def _on_the_value(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, other, *_: self._with_foreign(name, other, reflected)


class Number(Symbolic):
    """It passes for a number of its example's type. Whatever is not recorded as arithmetic fixes its value."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def _combines_with(self, other: object) -> bool:
        return type(other) in KINDS or type(other) in (bool, Number)

    def _with_foreign(self, name: str, other: Any, reflected: bool) -> Any:
        if type(other).__module__ == "restride" or (type(other).__module__, type(other).__name__) == (
            "torch",
            "Tensor",
        ):
            return NotImplemented
        operands = fixed(self), fixed(other)
        return getattr(operator, f"__{name}__")(*operands[:: -1 if reflected else 1])

    __pow__, __lshift__, __rshift__, __and__, __or__, __xor__ = map(
        _on_the_value, ("pow", "lshift", "rshift", "and", "or", "xor")
    )
    __rpow__, __rlshift__, __rrshift__, __rand__, __ror__, __rxor__ = (
        _on_the_value(name, reflected=True) for name in ("pow", "lshift", "rshift", "and", "or", "xor")
    )

    def __index__(self) -> int:
        tracer = following.get()
        may_wait = tracer is not None and tracer.fixes_later(self, sys._getframe(1))
        return operator.index(self.example if may_wait else fixed(self))

    def __invert__(self) -> Any:
        return ~fixed(self)

    def __pos__(self) -> "Number":
        return self

    def __str__(self) -> str:
        return str(fixed(self))

    def __hash__(self) -> int:
        package, tracer = purity.package_of(sys._getframe(1).f_globals.get("__name__")), following.get()
        if package in (*purity.TRUSTED, "torch") or (
            package != "restride" and tracer and tracer.watcher.reach.cached_code
        ):
            raise TypeError("a Number could stay in a cache, and outlive its trace")
        return hash(fixed(self))

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.example), (fixed(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.example if name in _OF_THE_TYPE else fixed(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """With this, PyTorch's argument parser lets a number through to the recorder without asking for its value."""
        return function(*all_fixed(args), **all_fixed(kwargs or {}))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(fixed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(value).__module__ == "restride" for value in (*inputs, *options.get("out", ()))):
            return NotImplemented
        if method == "__call__" and not options and all(map(self._combines_with, inputs)):
            if ufunc in _UFUNCS and isinstance(inputs[0], np.integer):  # an operator, with NumPy's scalar on its left
                return self.derivation.apply(_UFUNCS[ufunc], *inputs)
            if ufunc in _ROUNDINGS and type(example(self)) is float and self >= 1 and self < math.inf:
                fixed(_ROUNDINGS[ufunc](self))
                return ufunc(example(self))
        return getattr(ufunc, method)(*all_fixed(inputs), **options)


def may_see_through(scope: Scope, line: Line, *, replaces_type: bool) -> bool:
    """Whether a line may tell a `Number` from its value, by `is` or by `type`. Neither would leave a guard."""

    def may_be_number(expression: Expression) -> bool:
        value = scope.value_of(expression)
        return value is MISSING or type(value) in KINDS or is_symbolic(value)

    safe = [
        path
        for path, arguments in line.calls
        if path == _TYPE and (replaces_type or not any(map(may_be_number, arguments)))
    ]
    return line.paths.count(_TYPE) > len(safe) or any(all(map(may_be_number, pair)) for pair in line.identities)


def converted(kind: type, value: Any) -> Any:
    """`int(value)` or `float(value)`, which Python does not let a symbolic number give."""
    if not is_symbolic(value):
        return kind(value)
    return value if type(value.example) is kind else value.derivation.apply(kind.__name__, value, 0)
