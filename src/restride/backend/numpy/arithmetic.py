"""The steps of an expression, on NumPy arrays."""

from collections.abc import Sequence

from restride._support.dtypes import Array, DType, is_number
from restride._support.scalars import rule_for
from restride.graph.scalars import SCALARS


def compute(op: str, operands: Sequence[Array]) -> Array:
    reference = rule_for(SCALARS, op, "the numpy backend").reference
    # A leading axis keeps 0-d results from turning into scalars.
    return reference(*[operand[None] for operand in operands])[0, ...]


def cast(values: Array, source: DType, dtype: DType) -> Array:
    if values.dtype != source:
        values = values.view(source)
    drops_imaginary = values.dtype.kind == "c" and dtype.kind not in "bc" and is_number(dtype)
    return (values.real if drops_imaginary else values).astype(dtype)
