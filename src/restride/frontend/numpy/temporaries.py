"""NumPy's operators put their result into a large operand that nothing else refers to, and so keep its layout."""

import functools
import operator
import sys
from typing import Any

import numpy as np

from restride.frontend.log.log import Log

_COMMUTING = frozenset({operator.add, operator.mul, operator.and_, operator.or_, operator.xor})
REUSING = _COMMUTING | {operator.sub, operator.truediv, operator.floordiv, operator.lshift, operator.rshift}
_FROM_BYTES = 256 << 10


def may_decide_layout(operands: tuple[Any, ...]) -> bool:
    """Whether they are two large arrays of one shape, whose axes lie in different orders."""
    if len(operands) != 2 or not type(operands[0]) is type(operands[1]) is np.ndarray:
        return False
    a, b = operands
    return a.ndim > 1 and a.shape == b.shape and max(a.nbytes, b.nbytes) >= _FROM_BYTES and _order(a) != _order(b)


def reused(function: Any, operands: tuple[Any, ...], log: Log) -> int | None:
    """The position of the operand that gets the result. Only the tuple of operands, and the log, may hold it."""
    for at in range(1 + (function in _COMMUTING)):
        memory = log.memory_of(operands[at])
        is_temporary = _references(operands, at) == _HELD_BY_OPERANDS + (memory is not None and not memory.is_weak)
        if is_temporary and _can_hold(function, operands[at], operands[1 - at]) and _numpy_reuses():
            return at
    return None


def _order(x: Any) -> list[int]:
    return sorted([axis for axis in range(x.ndim) if x.shape[axis] > 1], key=lambda axis: -abs(x.strides[axis]))


def _can_hold(function: Any, x: Any, other: Any) -> bool:
    kinds = "fc" if function is operator.truediv else "biufc"
    is_free = x.flags.owndata and x.flags.writeable and x.nbytes >= _FROM_BYTES
    return is_free and x.dtype.kind in kinds and np.can_cast(other.dtype, x.dtype)


def _references(operands: tuple[Any, ...], at: int) -> int:
    return sys.getrefcount(operands[at])


_HELD_BY_OPERANDS = _references(([],), 0)


@functools.cache
def _numpy_reuses() -> bool:
    """It does not on every platform."""
    shape = 2, _FROM_BYTES
    return bool((np.zeros(shape, np.uint8, order="F") + np.zeros(shape, np.uint8)).flags.f_contiguous)
