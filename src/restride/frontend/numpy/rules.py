"""The table of NumPy's functions, methods and operators that have a rule of their own."""

import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from restride._support.trees import map_leaves
from restride.frontend.memory import AliasError
from restride.frontend.numpy import arithmetic, creation, indexing, movement, products, reductions, scans
from restride.frontend.numpy.checks import is_numpy_from
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.values import as_scalar, as_tensor
from restride.frontend.tensor import Tensor

Rule = Callable[..., Any]

SCALAR_TYPES = tuple(kind for kind in np.ScalarType if issubclass(kind, np.number | np.bool))


def _describing(function: Rule) -> Rule:
    """For a function that looks only at the dtypes of its arguments."""

    def empty(leaf: Any) -> Any:
        return np.empty(0, leaf.dtype) if isinstance(leaf, Tensor) else leaf

    return lambda *args, **kwargs: function(*map_leaves(empty, args), **map_leaves(empty, kwargs))


def _shares_memory(a: Any, b: Any, /) -> bool:
    views = [as_tensor(x)._view for x in (a, b)]
    memories = [view.memory for view in views]
    if memories[0] is memories[1] and (views[0] is views[1] or views[0].layout == views[1].layout is not None):
        return bool(a.size)
    if memories[0] is memories[1] or memories[0].twins or all(memory.borrowed for memory in memories):
        raise AliasError("whether two arrays share memory cannot be told: test that outside")
    return False


def _broadcast(*arrays: Any) -> SimpleNamespace:
    """The extents of `numpy.broadcast`, which is seldom asked for anything else."""
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return SimpleNamespace(shape=shape, ndim=len(shape), size=math.prod(shape))


def _converting(kind: type) -> Rule:
    def rule(x: Any, /) -> Tensor:
        result = as_scalar(creation.asarray(x, kind))
        if kind is np.timedelta64 or (result._is_scalar and result.dtype.type is not kind):
            raise TypeError(f"a {kind.__name__} is made by NumPy")
        if issubclass(kind, float | complex) and result.ndim and not is_numpy_from(2, 4) and result.size == 1:
            raise TypeError("before NumPy 2.4, an array of one element becomes a scalar")
        return result

    return rule


def _fill(x: Tensor, value: Any, /) -> None:
    if np.ndim(value):
        raise ValueError("fill takes one value")
    indexing.setitem(x, ..., value)


def _reshape(x: Tensor, *shape: Any, **options: Any) -> Tensor:
    if not shape:
        raise TypeError("reshape takes a shape")
    return movement.reshape(x, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    return movement.RULES[np.transpose](x, axes[0] if len(axes) == 1 else axes or None)


def _truth(function: Rule) -> Rule:
    """The second argument of these methods is not the function's."""
    return lambda x, /, axis=None, **options: reductions.RULES[function](x, axis, **options)


def _spread(function: Rule) -> Rule:
    """These methods have no `correction`."""

    def rule(
        x: Tensor,
        /,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
    ) -> Any:
        return reductions.RULES[function](x, axis, dtype, out, ddof, keepdims, where=where)

    return rule


def _conjugate(x: Tensor) -> Any:
    return arithmetic.ufunc(np.conjugate, x) if x.dtype.kind == "c" else x


_FUNCTIONS: dict[Any, Rule] = {
    **arithmetic.RULES,
    **reductions.RULES,
    **scans.RULES,
    **products.RULES,
    **movement.RULES,
    **creation.CONVERTERS,
    **creation.ALLOCATORS,
    **creation.LIKE,
    **{kind: _converting(kind) for kind in SCALAR_TYPES},
    **{f: _describing(f) for f in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)},
    **dict.fromkeys((np.shares_memory, np.may_share_memory), _shares_memory),
    np.broadcast: _broadcast,
    np.shape: lambda a: as_tensor(a).shape,
    np.ndim: lambda a: as_tensor(a).ndim,
    np.put_along_axis: indexing.put_along_axis,
    operator.getitem: indexing.getitem,
    operator.setitem: indexing.setitem,
}
_LIKE_THEIR_FUNCTIONS = (
    *("squeeze", "ravel", "repeat", "take", "diagonal", "trace", "round"),
    *("sum", "mean", "min", "max", "argmin", "argmax", "cumsum", "cumprod"),
)
_METHODS: dict[str, Rule] = {
    **{name: _FUNCTIONS[getattr(np, name)] for name in _LIKE_THEIR_FUNCTIONS},
    **{function.__name__: _truth(function) for function in (np.any, np.all)},
    **{function.__name__: _spread(function) for function in (np.var, np.std)},
    "swapaxes": lambda x, a, b, /: movement.RULES[np.swapaxes](x, a, b),
    "clip": arithmetic.clip,
    "reshape": _reshape,
    "transpose": _transpose,
    "flatten": lambda x, order="C": movement.copied(movement.ravel(x, order)),
    "copy": lambda x, order="C": movement.copied(x, "C" if order is None else order),
    "astype": movement.astype,
    "view": movement.view,
    "fill": _fill,
    "conj": _conjugate,
    "conjugate": _conjugate,
}

RULES: dict[Any, Rule] = {**_FUNCTIONS, **{Method(name): rule for name, rule in _METHODS.items()}}

VIEWS: set[Any] = {
    *(operator.getitem, np.asarray, np.asanyarray, np.ascontiguousarray, np.broadcast_to, np.real, np.reshape),
    *(np.transpose, np.moveaxis, np.swapaxes, np.squeeze, np.expand_dims, np.flip, np.ravel, np.split, np.array_split),
    *[Method(name) for name in ("reshape", "transpose", "swapaxes", "squeeze", "ravel")],
}
"""On a known array these keep their link to it, so that tensors can be assigned through them."""
