"""Changes of dtype, and constants of any dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._support.dtypes import DType, is_inexact, is_integer, native
from restride._support.symbolic import is_symbolic
from restride.graph.dims import Shape
from restride.graph.node import Node, Source


@dataclass(eq=False, repr=False)
class Cast(Node):
    element: DType

    def result(self) -> tuple[Shape, DType]:
        return self.x.shape, self.element

    def adjoint(self, gradient: Node, position: int) -> Node | None:
        # A cast between integers and floats is a staircase, whose slope is zero.
        smooth = any(same_kind(self.dtype) and same_kind(self.x.dtype) for same_kind in (is_inexact, is_integer))
        return cast(gradient, self.x.dtype) if smooth else None


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast((x,), dtype)


def _surely_holds(dtype: DType, number: Any) -> bool:
    if dtype.kind in "iu":
        return dtype.isnative and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return dtype.isnative and dtype.kind in "fc"


def constant(value: object, dtype: DType | None = None) -> Node:
    """Known data. Every source is in native byte order, so a `dtype` that is not takes a cast."""
    if dtype is not None and is_symbolic(value) and _surely_holds(dtype, value):  # each call makes the array
        return Source((), (), dtype, data=value)
    array = np.asarray(value, dtype)
    source = Source((), array.shape, native(array.dtype), data=array.astype(native(array.dtype), copy=False))
    return source if dtype is None else cast(source, array.dtype)
