"""What NumPy's functions do to memory, as far as the log must know."""

import operator
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from restride.frontend.numpy.functions import Method

DESCRIBING: frozenset[Any] = frozenset(
    {
        np.shape,
        np.ndim,
        np.size,
        np.result_type,
        np.can_cast,
        np.iscomplexobj,
        np.isrealobj,
        np.common_type,
        np.isscalar,
    }
    | {np.shares_memory, np.may_share_memory, np.iterable, np.isfortran, np.broadcast, np.lib.array_utils.byte_bounds}
    | {Method(name) for name in ("__array_namespace__", "__len__")}
)
"""These read no element of an array."""

VIEWING: frozenset[Any] = frozenset(
    {np.transpose, np.moveaxis, np.swapaxes, np.rollaxis, np.squeeze, np.expand_dims, np.matrix_transpose, np.diagonal}
    | {
        np.flip,
        np.fliplr,
        np.flipud,
        np.rot90,
        np.split,
        np.array_split,
        np.hsplit,
        np.vsplit,
        np.dsplit,
        np.real,
        np.imag,
    }
    | {np.broadcast_to, stride_tricks.sliding_window_view, stride_tricks.as_strided}
    | {Method(name) for name in ("transpose", "swapaxes", "squeeze", "view", "diagonal")}
)
"""These give views of their first argument, and read no element of it."""

VIEWING_EACH: frozenset[Any] = frozenset({np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays})

ACTING_OUTSIDE: frozenset[Any] = frozenset(
    {np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.fromregex, np.memmap, np.save, np.savez, np.savez_compressed}
    | {np.savetxt, np.lib.format.open_memmap, np.frombuffer, np.from_dlpack}
    | {Method(name) for name in ("tofile", "dump", "flush", "resize", "setflags")}
)

EXPOSING_ATTRIBUTES = frozenset({"data", "ctypes", "__array_interface__", "__array_struct__"})
DESCRIBING_ATTRIBUTES = frozenset({"dtype", "ndim", "itemsize", "device"})

_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_OTHER_OPERATORS = {
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert, "eq": np.equal},
    **{"ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
UFUNC_OF: dict[Any, np.ufunc] = {
    **{getattr(operator, f"__{name}__"): ufunc for name, ufunc in (_OPERATORS | _OTHER_OPERATORS).items()},
    abs: np.absolute,
}
UFUNC_IN_PLACE: dict[Any, np.ufunc] = {getattr(operator, f"__i{name}__"): ufunc for name, ufunc in _OPERATORS.items()}
