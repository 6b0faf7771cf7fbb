"""`@`, `dot`, `inner` and `einsum`, where the summed extent is tiny. `tensordot` is NumPy's own code over `dot`."""

import operator
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.values import as_scalar, as_tensor, in_order, laid_out_as
from restride.frontend.tensor import Tensor, call
from restride.ops import products

Rule = Callable[..., Any]

_MOST_EINSUM_TERMS = 27  # it calls no BLAS, so a longer sum than in `@` is worth fusing
_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _arrays(*values: Any) -> list[Tensor]:
    arrays = [*map(as_tensor, values)]
    if not all(array.ndim for array in arrays):
        raise TypeError("a product with a scalar is fused as `*`")
    if any(array._promotion is not None for array in arrays) and len({array.dtype for array in arrays}) > 1:
        raise TypeError("the arrays' library has its own dtype for this product")
    return arrays


def _matmul(a: Any, b: Any, /) -> Tensor:
    operands = _arrays(a, b)
    return as_scalar(laid_out_as(np.matmul, operands, {}, call(products.matmul, *operands)))


def _dot(a: Any, b: Any) -> Tensor:
    a, b = _arrays(a, b)
    return as_scalar(call(products.dot, a, b, max(b.ndim - 2, 0), "dot"))


def _inner(a: Any, b: Any, /) -> Tensor:
    a, b = _arrays(a, b)
    return as_scalar(call(products.dot, a, b, b.ndim - 1, "inner"))


def _labels(subscript: str, rank: Callable[[int], int]) -> list[Any]:
    """The axes that an ellipsis stands for are numbered from the end. `rank` gives their number from the others'."""
    found = _SUBSCRIPT.fullmatch(subscript.strip(" "))
    if found is None:
        raise TypeError(f"the subscript {subscript!r} is not fused")
    before, ellipsis, after = found.groups()
    return [*before, *range(-rank(len(before + after)) if ellipsis else 0, 0), *after]


def _einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Tensor:
    if type(subscripts) is not str or len(operands) < 2 or optimize is not False:
        raise TypeError("einsum is fused with a string, several operands and no options")
    arrays, (inputs, arrow, output) = _arrays(*operands), subscripts.partition("->")
    inputs, output = (re.sub(r"(?<!\.) +| +(?!\.)", "", text) for text in (inputs, output))
    pairs = zip(inputs.split(","), arrays, strict=True)
    labels = [_labels(subscript, array.ndim.__sub__) for subscript, array in pairs]
    uses = Counter([label for names in labels for label in names])
    unnamed = sorted([label for label in uses if type(label) is int])
    once = sorted([label for label, count in uses.items() if type(label) is str and count == 1])
    result = _labels(output, lambda _: len(unnamed)) if arrow else [*unnamed, *once]
    if [*map(len, labels)] != [x.ndim for x in arrays] or not {*unnamed} <= {*result} <= uses.keys():
        raise ValueError(f"the subscripts {subscripts!r} do not match the operands")
    # The result's axes lie in memory as the operands' do, which only a call of NumPy tells.
    return as_scalar(in_order(call(products.contract, arrays, labels, result, "einsum", _MOST_EINSUM_TERMS), None))


RULES: dict[Any, Rule] = {
    **dict.fromkeys((np.matmul, operator.matmul), _matmul),
    np.dot: _dot,
    Method("dot"): lambda a, b, /: _dot(a, b),
    np.inner: _inner,
    np.einsum: _einsum,
}
