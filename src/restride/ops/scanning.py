"""Running totals, with the dtypes of `ufunc.accumulate`."""

from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, as_dtype, native
from restride.graph import Node, Scan, cast
from restride.graph.scalars import SCALARS
from restride.graph.scans import SCANNING
from restride.ops.arguments import one_axis
from restride.ops.ufuncs import UnsupportedError, check_dtype

_LOGICAL = {"logical_and": "minimum", "logical_or": "maximum", "logical_xor": "bitwise_xor"}
_ON_BOOLEANS = {"add": "maximum", "multiply": "minimum"}

ACCUMULATING = (*SCANNING, *_LOGICAL)
"""The ufuncs that `accumulate` takes."""


def accumulate(x: Node, name: str, axis: Any = 0, dtype: Any = None) -> Node:
    """The `accumulate` method of the NumPy ufunc called `name`."""
    label = f"{name}.accumulate"
    if name not in ACCUMULATING:
        raise UnsupportedError(f"{label} is not an operation that restride can fuse")
    x = cast(x, native(x.dtype))
    check_dtype(label, x.dtype)
    target = x.dtype if dtype is None else as_dtype(dtype)
    if dtype is None and name in _LOGICAL:
        target = BOOL
    elif dtype is None and name in _ON_BOOLEANS and x.dtype.kind in "biu":
        target = np.dtype(np.uint if x.dtype.kind == "u" else np.int_)
    # NumPy's complex products differ from one processor to another.
    kinds = "b" if name in _LOGICAL else "biuf" if name == "multiply" else SCALARS[name].kinds
    check_dtype(label, target, kinds)
    if x.dtype.kind == "c" and target.kind not in "bc":
        raise UnsupportedError(f"{label}: a total of {target} would drop the imaginary parts")
    op = (_LOGICAL | _ON_BOOLEANS).get(name, name) if target == BOOL else name
    return Scan((cast(x, target),), one_axis(axis, x.ndim, label), op)
