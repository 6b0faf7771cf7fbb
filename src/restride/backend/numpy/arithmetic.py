"""The steps of an expression, on NumPy arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from restride._support.dtypes import Array, DType, accumulator, is_number
from restride._support.scalars import rule_for
from restride.backend.lowering import coefficients
from restride.graph.scalars import SCALARS


def _polynomial(x: Array, terms: Sequence[float]) -> Array:
    total = np.full_like(x, terms[-1])
    for term in terms[-2::-1]:
        total *= x
        total += term
    return total


def _erf(x: Array) -> Array:
    """NumPy has no erf, and the reference calls Python for each element. These are the compiled code's polynomials."""
    wide = x.astype(accumulator(x.dtype), copy=False)
    size = np.minimum(np.abs(wide), coefficients.ERF_SATURATES[wide.itemsize])
    if wide.itemsize == 4:
        exponent = size + size * _polynomial(size, coefficients.LOG_ERFC[4])
        return np.copysign(np.expm1(-exponent), wide).astype(x.dtype, copy=False)
    near = size + size * _polynomial(size * size, coefficients.ERF[wide.itemsize])
    far = 1 - np.exp2(_polynomial(size - 1, coefficients.ERFC[wide.itemsize]))
    return np.copysign(np.where(size < 1, near, far), wide).astype(x.dtype, copy=False)


RULES: dict[str, Callable[..., Array]] = {name: row.reference for name, row in SCALARS.items()} | {"erf": _erf}


def compute(op: str, operands: Sequence[Array]) -> Array:
    # A leading axis keeps 0-d results from turning into scalars.
    return rule_for(RULES, op, "the numpy backend")(*[operand[None] for operand in operands])[0, ...]


def cast(values: Array, source: DType, dtype: DType) -> Array:
    if values.dtype != source:
        values = values.view(source)
    drops_imaginary = values.dtype.kind == "c" and dtype.kind not in "bc" and is_number(dtype)
    return (values.real if drops_imaginary else values).astype(dtype)
