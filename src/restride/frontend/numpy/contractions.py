"""An `einsum` of two arrays, of which one has every axis. It reads each element once, so it is a multiply and a sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.frontend.numpy.values import as_scalar, as_tensor, in_order
from restride.frontend.tensor import Tensor


def _parsed(subscripts: str, operands: Sequence[Any]) -> tuple[list[str], str] | None:
    """The letters of each operand and of the result. An ellipsis may stand only for no axes."""
    inputs, arrow, output = subscripts.replace("...", "").partition("->")
    terms = inputs.split(",")
    is_usual = all(len({*term}) == len(term) and (term.isalpha() or not term) for term in (*terms, output))
    if not arrow or not is_usual or [*map(len, terms)] != [x.ndim for x in operands]:
        return None
    whole = max(terms, key=len)
    return (terms, output) if {*whole} >= {*"".join(terms), *output} and len(output) < len(whole) else None


def is_weighted_sum(args: Sequence[Any]) -> bool:
    if len(args) != 3 or type(args[0]) is not str or not type(args[1]) is type(args[2]) is np.ndarray:
        return False
    parsed = _parsed(args[0], args[1:])
    if parsed is None or any(x.dtype.kind not in "biuf" for x in args[1:]):
        return False
    extents = {pair for term, x in zip(parsed[0], args[1:]) for pair in zip(term, x.shape)}
    return len(extents) == max(map(len, parsed[0])) and np.result_type(*args[1:]) in (np.float32, np.float64)


def weighted_sum(function: Any, subscripts: str, *operands: Any) -> Tensor:
    tensors = [*map(as_tensor, operands)]
    parsed = _parsed(subscripts, tensors)
    assert parsed is not None
    terms, output = parsed
    whole = max(terms, key=len)
    first, second = (
        x.transpose([term.index(letter) for letter in whole if letter in term])[
            tuple([slice(None) if letter in term else None for letter in whole])
        ]
        for term, x in zip(terms, tensors)
    )
    total = (first * second).sum(tuple([axis for axis, letter in enumerate(whole) if letter not in output]))
    if output:
        kept = [letter for letter in whole if letter in output]
        return in_order(total.transpose([*map(kept.index, output)]), None)
    sample = function(subscripts, *[np.zeros((2,) * x.ndim, x.dtype) for x in tensors])
    return as_scalar(total) if isinstance(sample, np.generic) else Tensor(total._node)
