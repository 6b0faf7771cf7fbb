"""What SciPy's compiled routines share: their place in the log, their border modes and their conversions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from restride._support.dtypes import INT64, DType
from restride.frontend.numpy.values import replace_contents
from restride.frontend.tensor import Tensor
from restride.graph import Node, cast
from restride.graph.elementwise import Term
from restride.graph.hints import shared
from restride.ops.sampling import INT32

NEAREST, WRAP, REFLECT, MIRROR, CONSTANT, GRID_WRAP, GRID_CONSTANT = range(7)
FILTER_MODES = {NEAREST: "edge", WRAP: "wrap", REFLECT: "symmetric", MIRROR: "reflect", CONSTANT: "constant"}
"""The mode of a pad for each of SciPy's codes."""


class UnsupportedError(TypeError):
    """These arguments are left to SciPy. The message says why, and follows the function's name in a sentence."""


@dataclass(frozen=True)
class Routine(ABC):
    """A compiled function with the arguments that shape its graph. It is called with its arrays: the input, the output,
    the value beyond the border, and any others. SciPy itself fills an array, and a tensor gets a node.
    """

    function: Any
    mode: int

    works_in_place: ClassVar[bool] = False
    """Whether the output may be the input."""

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, x: Any, out: Any, *others: Any) -> None:
        if isinstance(out, Tensor):
            result = self.result(*[each._node for each in (x, out, *others)])
            replace_contents(out, shared(result))
        else:
            self.run(x, out, *others)

    @abstractmethod
    def run(self, x: Any, out: Any, /, *others: Any) -> None: ...

    @abstractmethod
    def result(self, x: Node, out: Node, /, *others: Any) -> Node:
        """It has the shape and the dtype of `out`."""

    def largest(self, magnitudes: Sequence[float]) -> float:
        """A bound on the results' magnitude, given one for each argument."""
        return max(magnitudes[0], magnitudes[2])


def truncated(value: Term, dtype: DType) -> Node:
    """C's conversion, as processors do it: toward zero in a register, of which a narrow integer takes the low bits."""
    if dtype.kind in "iu" and value.dtype.kind == "f":
        value = value.cast(INT32 if np.can_cast(dtype, INT32) else INT64)
    return cast(value.node, dtype)


def holds(dtype: DType, value: float) -> bool:
    """Whether a value beyond the border can stand among cells of this dtype, after rounding if they are floats."""
    if dtype.kind == "f":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value.is_integer()
