"""The one table of scalar operations. Each backend and each target has a table with the same keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from restride._support.dtypes import BOOL, Array, DType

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


def _passed(g: Term, *_: Term) -> Term:
    return g


SCALARS: dict[str, Scalar] = {
    "add": Scalar("biufc", _same, np.add, (_passed, _passed)),
    "subtract": Scalar("iufc", _same, np.subtract, (_passed, lambda g, y, a, b: -g)),
    "multiply": Scalar("biufc", _same, np.multiply, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)),
    "divide": Scalar("fc", _same, np.divide, (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * (y / b)))),
    "negative": Scalar("iufc", _same, np.negative, (lambda g, y, a: -g,)),
    "absolute": Scalar("iuf", _same, np.absolute, (lambda g, y, a: g.only(a > 0) - g.only(a < 0),)),
    # A tie goes to the first operand, so a value exactly on a clip's bound keeps its gradient.
    "maximum": Scalar(
        "biuf", _same, np.maximum, (lambda g, y, a, b: g.unless(a < b), lambda g, y, a, b: g.only(a < b))
    ),
    "minimum": Scalar(
        "biuf", _same, np.minimum, (lambda g, y, a, b: g.unless(b < a), lambda g, y, a, b: g.only(b < a))
    ),
    "rint": Scalar("fc", _same, np.rint, (None,)),
    "equal": Scalar("biufc", _truth, np.equal, (None, None)),
    "less": Scalar("biuf", _truth, np.less, (None, None)),
    "where": Scalar(
        "biufc", _same, np.where, (None, lambda g, y, c, a, b: g.only(c), lambda g, y, c, a, b: g.unless(c))
    ),
}
