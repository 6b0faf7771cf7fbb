"""The one table of scalar operations. Each backend and each target has a table with the same keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from restride._support.dtypes import BOOL, FLOAT64, Array, DType
from restride.graph.rounded_once import fused_multiply_add

if TYPE_CHECKING:
    from restride.graph.elementwise import Term


class Scalar(NamedTuple):
    """One operation on single elements, whose operands need no promotion.

    `kinds` are the `dtype.kind`s of the numbers that it takes, and `typing` gives the result's dtype from the last
    operand's. `reference` is its meaning, on NumPy arrays. `derivatives` has one entry for each operand, which is
    None where the derivative is zero. Given the result's gradient `g`, the result `y` and the operands, it gives that
    operand's gradient. A `costly` operation takes more time than a store and a load, so it is not worth recomputing.
    """

    kinds: str
    typing: Callable[[DType], DType]
    reference: Callable[..., Array]
    derivatives: tuple[Callable[..., Term] | None, ...]
    costly: bool = False

    @property
    def arity(self) -> int:
        return len(self.derivatives)


def _same(dtype: DType) -> DType:
    return dtype


def _truth(dtype: DType) -> DType:
    return BOOL


def _part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def _paired(dtype: DType) -> DType:
    return np.dtype(f"c{2 * dtype.itemsize}")


def _erf(x: Array) -> Array:
    values = map(math.erf, x.astype(FLOAT64).ravel().tolist())
    return np.fromiter(values, FLOAT64, x.size).reshape(x.shape).astype(x.dtype)


def _complex(real: Array, imag: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imag), -1).copy().view(_paired(real.dtype))[..., 0]


def _absolute_slope(g: Term, y: Term, a: Term) -> Term:
    if a.dtype.kind != "c":
        return g * a.apply("sign")
    length = y.replaced(y.equals(0), 1)
    return (g * (a.apply("real") / length)).apply("complex", -(g * (a.apply("imag") / length)))


def _fmod_slope_in_divisor(g: Term, y: Term, a: Term, b: Term) -> Term:
    return -(g * ((a - y).apply("floor_divide", b) if a.dtype.kind in "iu" else ((a - y) / b).apply("rint")))


def _power_slope_in_base(g: Term, y: Term, a: Term, b: Term) -> Term:
    return g * (b * a.apply("power", (b - 1).unless(b.equals(0))))


def _power_slope_in_exponent(g: Term, y: Term, a: Term, b: Term) -> Term:
    return g * (y * a.replaced(a.equals(0), 1).apply("log"))


def _over_squared_length(g: Term, top: Term, a: Term, b: Term) -> Term:
    length = a.apply("hypot", b)
    return g * (top / length / length)


def _passed(g: Term, *_: Term) -> Term:
    return g


def _function(reference: Callable[..., Array], *derivatives: Callable[..., Term]) -> Scalar:
    """A function of floats that compiled code approximates by a polynomial."""
    return Scalar("f", _same, reference, derivatives, costly=True)


_LN2, _LN10 = math.log(2), math.log(10)

SCALARS: dict[str, Scalar] = {
    "add": Scalar("biufc", _same, np.add, (_passed, _passed)),
    "subtract": Scalar("iufc", _same, np.subtract, (_passed, lambda g, y, a, b: -g)),
    "multiply": Scalar("biufc", _same, np.multiply, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)),
    "divide": Scalar("fc", _same, np.divide, (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * (y / b)))),
    "fused_multiply_add": Scalar(
        "f", _same, fused_multiply_add, (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, _passed)
    ),
    "negative": Scalar("iufc", _same, np.negative, (lambda g, y, a: -g,)),
    "absolute": Scalar("biufc", _part, np.absolute, (_absolute_slope,)),
    "sign": Scalar("iuf", _same, np.sign, (None,)),
    "signbit": Scalar("f", _truth, np.signbit, (None,)),
    "copysign": Scalar("f", _same, np.copysign, (lambda g, y, a, b: g * (a.apply("sign") * y.apply("sign")), None)),
    # A tie goes to the first operand, so a value exactly on a clip's bound keeps its gradient.
    "maximum": Scalar(
        "biuf", _same, np.maximum, (lambda g, y, a, b: g.unless(a < b), lambda g, y, a, b: g.only(a < b))
    ),
    "minimum": Scalar(
        "biuf", _same, np.minimum, (lambda g, y, a, b: g.unless(b < a), lambda g, y, a, b: g.only(b < a))
    ),
    "rint": Scalar("fc", _same, np.rint, (None,)),
    "floor": Scalar("f", _same, np.floor, (None,)),
    "ceil": Scalar("f", _same, np.ceil, (None,)),
    "trunc": Scalar("f", _same, np.trunc, (None,)),
    "equal": Scalar("biufc", _truth, np.equal, (None, None)),
    "less": Scalar("biuf", _truth, np.less, (None, None)),
    "less_equal": Scalar("biuf", _truth, np.less_equal, (None, None)),
    "where": Scalar(
        "biufc", _same, np.where, (None, lambda g, y, c, a, b: g.only(c), lambda g, y, c, a, b: g.unless(c))
    ),
    "bitwise_and": Scalar("biu", _same, np.bitwise_and, (None, None)),
    "bitwise_or": Scalar("biu", _same, np.bitwise_or, (None, None)),
    "bitwise_xor": Scalar("biu", _same, np.bitwise_xor, (None, None)),
    "invert": Scalar("biu", _same, np.invert, (None,)),
    "left_shift": Scalar("iu", _same, np.left_shift, (None, None)),
    "right_shift": Scalar("iu", _same, np.right_shift, (None, None)),
    "floor_divide": Scalar("iuf", _same, np.floor_divide, (None, None), costly=True),
    "remainder": Scalar(
        "iuf", _same, np.remainder, (_passed, lambda g, y, a, b: -(g * a.apply("floor_divide", b))), costly=True
    ),
    "fmod": Scalar("iuf", _same, np.fmod, (_passed, _fmod_slope_in_divisor), costly=True),
    "sqrt": Scalar("f", _same, np.sqrt, (lambda g, y, a: g / (y + y),)),
    "cbrt": _function(np.cbrt, lambda g, y, a: g / (y * y * 3)),
    "power": _function(np.power, _power_slope_in_base, _power_slope_in_exponent),
    "exp": _function(np.exp, lambda g, y, a: g * y),
    "exp2": _function(np.exp2, lambda g, y, a: g * y * _LN2),
    "expm1": _function(np.expm1, lambda g, y, a: g * a.apply("exp")),
    "log": _function(np.log, lambda g, y, a: g / a),
    "log2": _function(np.log2, lambda g, y, a: g / (a * _LN2)),
    "log10": _function(np.log10, lambda g, y, a: g / (a * _LN10)),
    "log1p": _function(np.log1p, lambda g, y, a: g / (a + 1)),
    "tanh": _function(np.tanh, lambda g, y, a: g * (y.like(1) - y * y)),
    "erf": _function(_erf, lambda g, y, a: g * ((-(a * a)).apply("exp") * (2 / math.sqrt(math.pi)))),
    "sin": _function(np.sin, lambda g, y, a: g * a.apply("cos")),
    "cos": _function(np.cos, lambda g, y, a: -(g * a.apply("sin"))),
    "arctan": _function(np.arctan, lambda g, y, a: g / (a * a + 1)),
    "arctan2": _function(
        np.arctan2,
        lambda g, y, a, b: _over_squared_length(g, b, a, b),
        lambda g, y, a, b: _over_squared_length(g, -a, a, b),
    ),
    "hypot": _function(
        np.hypot,
        lambda g, y, a, b: g * (a / y.replaced(y.equals(0), 1)),
        lambda g, y, a, b: g * (b / y.replaced(y.equals(0), 1)),
    ),
    # The gradient of a complex value is transposed, not conjugated: it is d/dx - i d/dy.
    "real": Scalar("c", _part, np.real, (lambda g, y, a: g.cast(a.dtype),)),
    "imag": Scalar("c", _part, np.imag, (lambda g, y, a: g.like(0).apply("complex", -g),)),
    "conjugate": Scalar("c", _same, np.conjugate, (lambda g, y, a: g.apply("conjugate"),)),
    "complex": Scalar(
        "f", _paired, _complex, (lambda g, y, a, b: g.apply("real"), lambda g, y, a, b: -g.apply("imag"))
    ),
    # The bits of the first operand as the dtype of the second, whose item size is the same and whose value is unused.
    "view": Scalar("biuf", _same, lambda a, b: a.view(b.dtype), (None, None)),
    "detach": Scalar("biufc", _same, lambda a: a, (None,)),
}
