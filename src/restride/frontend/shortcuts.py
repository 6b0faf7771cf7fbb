"""Keys that are quick to make, by which a call like an earlier one skips the dispatcher."""

import sys
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar

from restride._support.importing import imported
from restride.frontend.variation import KINDS
from restride.runtime import current_settings

float_errors = _extobj_contextvar.get
"""What `np.errstate` sets, without the microsecond that `np.geterr` takes."""

_BY_VALUE = (int, str)
_ndarray = np.ndarray


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a PyTorch tensor on the host, with nothing to it but its layout and its values."""
    kind = type(value)
    if kind.__name__ != "Tensor" or kind is not getattr(sys.modules.get("torch"), "Tensor", None):
        return False
    return not value.requires_grad and not value.__dict__ and not imported("restride.arrays.torch").kind_of(value)


def key_of(args: tuple[Any, ...]) -> object:
    """Equal for calls on distinct NumPy arrays of the same layouts, and on the same other values."""
    if len(args) == 1 and type(x := args[0]) is _ndarray:
        return current_settings(), float_errors(), x.shape, x.strides, x.dtype
    keys = [
        (a.shape, a.strides, a.dtype) if type(a) is _ndarray else a if type(a) in _BY_VALUE else (id(a),) for a in args
    ]
    return current_settings(), float_errors(), len(set(map(id, args))), *keys


def family_of(args: tuple[Any, ...]) -> tuple[object, list[Any], list[Any]]:
    """`key_of` apart from sizes and scalars. Also the numbers that it leaves out, and the arrays and tensors."""
    key, scalars, sizes, arrays = [current_settings(), float_errors()], [], [], []
    for value in args:
        kind = type(value)
        if kind is _ndarray:
            key += value.ndim, value.dtype
            sizes += value.shape + value.strides
            arrays.append(value)
        elif kind in KINDS:
            key.append(kind)
            scalars.append(value)
        elif is_plain_tensor(value):
            key += kind, value.ndim, value.dtype
            sizes += *value.shape, *value.stride()
            arrays.append(value)
        else:
            key.append(value if kind is str else (id(value),))
    return (*key, len(set(map(id, arrays)))), scalars + sizes, arrays
