"""Running totals, with NumPy's keywords."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import ops
from restride.frontend.numpy.arithmetic import delivered
from restride.frontend.numpy.checks import check_no_booleans, check_out
from restride.frontend.numpy.values import as_tensor, laid_out_as
from restride.frontend.tensor import Tensor, call
from restride.ops.scanning import ACCUMULATING

Rule = Callable[..., Any]


def _accumulate(function: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Tensor:
    x = as_tensor(array)
    check_no_booleans(axis)
    if not isinstance(out, Tensor | None):
        raise TypeError("out= is fused as one array")
    result = call(ops.accumulate, x, function.__name__, axis, dtype)
    check_out(out, result, same_dtype=True)  # NumPy would keep the totals in another dtype
    return delivered(laid_out_as(function.accumulate, (x, axis), {}, result), out)


def _cumulative(function: np.ufunc, /, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Tensor:
    x = as_tensor(a)
    if x._promotion is not None and dtype is None and x.dtype.kind in "biu":
        raise TypeError("the array's library has its own dtype for these totals")
    if axis is None or not x.ndim:
        x = call(ops.reshape, x, -1)
    return _accumulate(function, x, 0 if axis is None else axis, dtype, out)


_UFUNCS = [getattr(np, name) for name in ACCUMULATING]
RULES: dict[Any, Rule] = {
    **{function.accumulate: functools.partial(_accumulate, function) for function in _UFUNCS},
    np.cumsum: functools.partial(_cumulative, np.add),
    np.cumprod: functools.partial(_cumulative, np.multiply),
}
