"""NumPy's ufuncs, with its promotion: each is a row of the table of scalar operations, or a formula over those."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, accumulator, as_dtype, is_float, is_integer
from restride.graph import Map, Node, cast, constant
from restride.graph.elementwise import Term
from restride.graph.scalars import SCALARS
from restride.ops.arguments import operand
from restride.ops.shaping import broadcast_together

WEAK = (int, float, complex)
"""Python scalars, which take the precision of the array that they meet."""

_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
# The numpy backend computes these on times, text and objects too.
_ANY_DTYPE = ("add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "rint")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_PYTHON_COMPARISONS = dict(
    zip(_COMPARISONS, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge))
)
_BY_LAST_OPERAND = ("power", "float_power", "floor_divide", "remainder")
_WHOLE_ALREADY = ("floor", "ceil", "trunc")


class UnsupportedError(TypeError):
    """NumPy has this operation for these operands, but a graph cannot express it."""


def check_dtype(name: str, dtype: DType, kinds: str = "biufc") -> None:
    """Raise unless `dtype` is a number of one of `kinds`, of a precision that every backend has."""
    covered = dtype.isnative and (dtype.kind in "biu" or dtype.name in _INEXACT)
    if not covered or ("f" if is_float(dtype) else dtype.kind) not in kinds:
        raise UnsupportedError(f"{name} of {dtype} is not an operation that restride can fuse")


def promoted(value: Any, dtype: DType) -> Node:
    """A node or a scalar, as a node of `dtype`."""
    if isinstance(value, Node):
        return cast(value, dtype)
    with np.errstate(over="ignore"):
        return constant(value, dtype)


def ufunc(name: str, *operands: Any, dtype: Any = None) -> Node:
    """The NumPy ufunc called `name`, or `erf`. Operands are nodes, NumPy data or Python scalars."""
    if name not in UFUNCS:
        raise UnsupportedError(f"numpy.{name} is not an operation that restride can fuse")
    values = [value if value.__class__ in WEAK else operand(value) for value in operands]
    if name not in _ANY_DTYPE:
        for node in values:
            if isinstance(node, Node):
                check_dtype(name, node.dtype.newbyteorder("=") if not node.dtype.isnative else node.dtype)
    if name in _COMPARISONS and dtype is None and (decided := _compared_out_of_range(name, values)):
        return decided
    given = tuple([value.dtype if isinstance(value, Node) else value.__class__ for value in values])
    options = {} if dtype is None else {"signature": (*[None] * len(values), as_dtype(dtype))}
    *loop, result = getattr(np, "tanh" if name == "erf" else name).resolve_dtypes((*given, None), **options)
    if name.startswith("logical_"):
        loop = [BOOL] * len(loop)
        values = [constant(value, INT64) if value.__class__ is int else value for value in values]
    nodes = broadcast_together([promoted(value, each) for value, each in zip(values, loop)], name)
    if name in _ANY_DTYPE:
        return Map(tuple(nodes), name, result)
    for each in (*loop, result):
        check_dtype(name, each)
    terms = [Term(node) for node in nodes]
    # Only a scalar is a constant: the values of an array may change before the graph runs.
    specialises = name in _BY_LAST_OPERAND and _is_real_scalar(operands[-1], loop[-1])
    last = np.array(operands[-1], loop[-1]).item() if specialises else None
    if name in ("power", "float_power"):
        base = terms[0]
        if last == 0.5 and not _takes_roots(name, result):
            base = _as_for_a_root(base)
        elif last is None and base.node.ndim and not getattr(values[1], "ndim", 0) and _takes_roots(name, result):
            base = base.replaced(base.equals(-math.inf) & terms[1].equals(0.5), math.nan)
        return _power(base, terms[1], last, given[1]).node
    if name in _COMPARISONS and loop[0] != loop[1]:
        return _compared_across_signs(name, *terms).node
    if name in ("floor_divide", "remainder") and type(last) is int and last > 0 and last.bit_count() == 1:
        return (
            terms[0] & last - 1 if name == "remainder" else terms[0].apply("right_shift", last.bit_length() - 1)
        ).node
    return _applied(name, *terms).node


def _is_real_scalar(value: Any, dtype: DType) -> bool:
    """Whether an operand is a constant worth specialising on. A larger float exponent is left to the general power."""
    is_scalar = isinstance(value, int | float | np.integer | np.floating)
    return is_scalar and (is_integer(dtype) or abs(float(value)) <= 1024)


def _applied(name: str, *terms: Term) -> Term:
    if name in _FORMULAS:
        return _FORMULAS[name](*terms)
    first = terms[0]
    if (name in _WHOLE_ALREADY and not is_float(first.dtype)) or (name == "conjugate" and first.dtype.kind != "c"):
        return first
    check_dtype(name, first.dtype, SCALARS[name].kinds)
    return first.apply(name, *terms[1:])


def _compared_out_of_range(name: str, values: list[Any]) -> Node | None:
    """Every element of an integer array compares alike with a Python int that its dtype cannot hold."""
    for array, number in (values, values[::-1]) if len(values) == 2 else ():
        if isinstance(array, Node) and is_integer(array.dtype) and number.__class__ is int:
            limits = np.iinfo(array.dtype)
            if not limits.min <= number <= limits.max:
                holds = _PYTHON_COMPARISONS[name](*[0 if value is array else value for value in values])
                return Term(array).apply("equal" if holds else "less", Term(array)).node
    return None


def _compared_across_signs(name: str, a: Term, b: Term) -> Term:
    """An int64 against a uint64, for which no common dtype is exact."""
    signed, unsigned = (a, b) if a.dtype.kind == "i" else (b, a)
    if_negative = _PYTHON_COMPARISONS[name](*[-1 if term is signed else 0 for term in (a, b)])
    return _applied(name, a.cast(unsigned.dtype), b.cast(unsigned.dtype)).replaced(signed < 0, if_negative)


def _power(x: Term, y: Term, exponent: complex | None, exponent_dtype: DType | type) -> Term:
    """`x ** y`, where `exponent` is the value of `y` if that is a constant."""
    if is_integer(x.dtype):
        if exponent is None:
            return _unsigned_power(x, y, np.dtype(exponent_dtype))
        if exponent.real < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        return _multiplied(x, int(exponent.real))
    if exponent in (1, 2):
        return _multiplied(x, int(exponent.real))
    check_dtype("power", x.dtype, "f")
    if exponent == 0.5:
        return x.apply("sqrt")
    if exponent == -1:
        return x.like(1) / x
    if exponent == -0.5:
        wide = _as_for_a_root(x).cast(accumulator(x.dtype))
        return (wide.like(1) / wide.apply("sqrt")).cast(x.dtype)
    if exponent is not None and exponent.real.is_integer():
        # Each product rounds, so a longer chain needs a wider type to stay within 4 ulp.
        count = int(exponent.real)
        working = accumulator(x.dtype) if -2 <= count <= 4 else FLOAT64 if x.dtype != FLOAT64 else None
        if working is not None:
            wide = x.cast(working)
            return _multiplied(wide if count >= 0 else wide.like(1) / wide, abs(count)).cast(x.dtype)
    return x.apply("power", y)


def _takes_roots(name: str, dtype: DType) -> bool:
    """Whether NumPy has a square root for a scalar exponent of 0.5, which depends on its version and the dtype."""
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" and np.isnan(getattr(np, name)(np.full(2, -math.inf, dtype), dtype.type(0.5))[0])


def _as_for_a_root(x: Term) -> Term:
    """C's `pow` ignores the signs of -0 and -inf, which a square root does not."""
    check_dtype("power", x.dtype, "f")
    return (x + 0).replaced(x.equals(-math.inf), math.inf)


def _multiplied(x: Term, count: int) -> Term:
    if count < 2:
        return x if count else x.replaced(x.equals(x) | x.is_nan(), 1)
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _unsigned_power(x: Term, y: Term, exponent_dtype: DType) -> Term:
    if exponent_dtype.kind == "i":
        raise UnsupportedError("power: an integer to an array of signed integers must raise if one is negative")
    result = x.like(1)
    for bit in range(1 if exponent_dtype == BOOL else 8 * exponent_dtype.itemsize):
        result, x = (result * x).replaced((y & 1 << bit).equals(0), result), x * x
    return result


def _either_part(test: Callable[[Term], Term]) -> Callable[[Term], Term]:
    return lambda x: test(x.apply("real")) | test(x.apply("imag")) if x.dtype.kind == "c" else test(x)


def _is_infinite(x: Term) -> Term:
    return x.apply("absolute").equals(math.inf) if is_float(x.dtype) else x < x


def _is_finite(x: Term) -> Term:
    if x.dtype.kind == "c":
        return _is_finite(x.apply("real")) & _is_finite(x.apply("imag"))
    return x.apply("absolute") < math.inf if is_float(x.dtype) else x.equals(x)


def _reciprocal(x: Term) -> Term:
    check_dtype("reciprocal", x.dtype, "f")
    return x.like(1) / x


def _ignoring_nan(extreme: str) -> Callable[[Term, Term], Term]:
    def formula(a: Term, b: Term) -> Term:
        if not is_float(a.dtype):
            return _applied(extreme, a, b)
        return _applied(extreme, a.replaced(a.is_nan(), b), b.replaced(b.is_nan(), a))

    return formula


def _scaled(top: float, bottom: float) -> Callable[[Term], Term]:
    """A product with `top / bottom`, which NumPy works out in the precision of the product."""

    def formula(x: Term) -> Term:
        wide = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        return (x.cast(wide) * float(wide.type(top) / wide.type(bottom))).cast(x.dtype)

    return formula


_FORMULAS: dict[str, Callable[..., Term]] = {
    "not_equal": lambda a, b: ~a.equals(b),
    "greater": lambda a, b: _applied("less", b, a),
    "greater_equal": lambda a, b: _applied("less_equal", b, a),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": lambda a, b: a.apply("bitwise_xor", b),
    "logical_not": operator.invert,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "fabs": lambda x: x.apply("absolute"),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "isnan": Term.is_nan,
    "isinf": _either_part(_is_infinite),
    "isfinite": _is_finite,
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi, 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180, math.pi)),
}

UFUNCS = frozenset(
    {*_FORMULAS, "float_power", "erf", *[name for name, row in SCALARS.items() if isinstance(row.reference, np.ufunc)]}
)
