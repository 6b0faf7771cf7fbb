"""The public operations: each function of nodes, lifted to arrays and tensors."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from restride import ops, targets
from restride._support.errors import ShapeError
from restride._support.trees import map_leaves
from restride.arrays import is_array, library_of
from restride.frontend import collating, equivalents
from restride.frontend.own_trace import Static, traced
from restride.frontend.tensor import Tensor, call
from restride.frontend.traced import Traced
from restride.frontend.unplanned import Unplanned, joining, moving
from restride.ops.joining import MAX_PARTS
from restride.runtime import current_settings

_STATIC_BYTES = 1 << 16


def lift(
    operation: Callable[..., Any],
    *,
    indices: str | None = None,
    varying: str | None = None,
    joins: bool = False,
    as_parts: Callable[[Any], Any] | None = None,
    without_plan: Unplanned | None = None,
) -> Callable[..., Any]:
    """Make a function of nodes take arrays, and compute now, or take any tensor, and return a tensor.

    The first argument is the data; with `joins` it is a sequence, which `as_parts` may turn into arrays in its own way.
    `indices` names a further argument whose values change from call to call, and `varying` one of any numbers, which
    may be a tuple of arrays. Other small NumPy arrays are static, like the lists that they stand for.
    Where no backend is named, `without_plan` is offered each call first, and gives the result or None.
    """
    fused = Traced(functools.partial(call, operation))
    signature = inspect.signature(operation)
    data, *others = signature.parameters
    converters = {data: (as_parts or _each_as_data) if joins else _as_data, indices: _as_indices, varying: _as_factors}
    prepare = [converters.get(name, _as_option) for name in (data, *others)]

    returns_several = str(signature.return_annotation).startswith(("list", "tuple"))

    @functools.wraps(operation, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is not None and returns_several:
            raise TypeError(f"{operation.__name__} returns several arrays, and takes no out=")
        if "torch._dynamo" in sys.modules and targets.dynamo_is_tracing():
            from restride.targets.torch import dynamo

            return dynamo.call(function, traced, fused._function, args, kwargs, out)
        is_plain = not (joins or kwargs) and out is None and args and type(args[0]) is np.ndarray
        if is_plain and (known := fused.shortcut_for(args)):
            return known(*args)
        if without_plan and current_settings().backend is None:
            if joins and args and isinstance(args[0], Iterator):
                args = list(args[0]), *args[1:]
            if (result := without_plan(*args, out=out, **kwargs)) is not None:
                return result
        prepared = [convert(value) for convert, value in zip(prepare, args)]
        options = {name: converters.get(name, _as_option)(value) for name, value in kwargs.items()}
        first = prepared[0] if prepared else options.get(data)
        if isinstance(first, np.ndarray):
            prepared[1:] = map(_integers_on_host, prepared[1:])
            options = {name: _integers_on_host(value) for name, value in options.items()}
        return fused(*prepared, *args[len(prepare) :], out=out, **options)

    def tables_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
        """The positions of the arguments whose small arrays are static, counting keywords last."""
        return [at for at, name in enumerate([*[data, *others][: len(args)], *kwargs]) if name not in converters]

    def with_arrays(args: tuple[Any, ...], kwargs: dict[str, Any], is_plain: Callable[[Any], bool]) -> Any:
        """The arguments, with plain data for `varying` as arrays, so that no key has its values."""

        def converted(name: str, value: Any) -> Any:
            return _as_factors(value) if name == varying and type(value) in (list, tuple) and is_plain(value) else value

        positional = (*map(converted, (data, *others), args), *args[len(prepare) :])
        return positional, {name: converted(name, value) for name, value in kwargs.items()}

    parameters = [item.replace(annotation=inspect.Parameter.empty) for item in signature.parameters.values()]
    keyword = [] if returns_several else [inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)]
    function.__signature__ = inspect.Signature([*parameters, *keyword])  # type: ignore[attr-defined]
    function.tables_among = tables_among  # type: ignore[attr-defined]
    function.with_arrays = with_arrays if varying else None  # type: ignore[attr-defined]
    function.__module__ = operation.__module__ if "dialects" in operation.__module__ else "restride"
    return function


def _as_data(value: Any) -> Any:
    return value if isinstance(value, Tensor) or is_array(value) else np.asarray(value)


def _each_as_data(values: Any) -> Any:
    if isinstance(values, tuple | list) and len(values) > MAX_PARTS:  # before each is described and traced
        raise ShapeError(f"a join of {len(values)} arrays is more than the limit of {MAX_PARTS}")
    return values if isinstance(values, Tensor) or is_array(values) else [_as_data(value) for value in values]


def _as_indices(value: Any) -> Any:
    array = _as_data(value)
    return array.astype(np.int64) if array is not value and not array.size else array


def _as_factors(value: Any) -> Any:
    is_several = type(value) is tuple and not all(map(np.isscalar, value))
    return tuple(map(_as_data, value)) if is_several else _as_data(value)


def _integers_on_host(value: Any) -> Any:
    """Another library's positions as a NumPy view, so that the result is of the data's library and not of theirs."""
    library = None if type(value) is int else library_of(value)
    if library is None or not library.has_results or library.takes_part(value):
        return value
    view = library.view(value)
    return view if isinstance(view, np.ndarray) and view.dtype.kind in "iu" else value


def _as_option(value: Any) -> Any:
    if type(value) is int:
        return value
    return map_leaves(_static_if_small, value)


def _static_if_small(leaf: Any) -> Any:
    return Static(leaf) if type(leaf) is np.ndarray and leaf.nbytes <= _STATIC_BYTES else leaf


array_split = lift(ops.array_split, without_plan=moving(equivalents.array_split))
astype = lift(ops.astype, without_plan=moving(equivalents.astype))
broadcast_to = lift(ops.broadcast_to, without_plan=moving(equivalents.broadcast_to))
clip = lift(ops.clip)
collate = lift(ops.collate, joins=True, as_parts=collating.with_lists_as_arrays, without_plan=collating.collate)
concatenate = lift(ops.concatenate, joins=True, without_plan=joining(np.concatenate))
copy = lift(ops.copy, without_plan=moving(equivalents.copy))
correlate = lift(ops.correlate, varying="weights")
crops = lift(ops.crops, indices="starts")
expand_dims = lift(ops.expand_dims, without_plan=moving(equivalents.expand_dims))
flip = lift(ops.flip, without_plan=moving(equivalents.flip))
fold = lift(ops.fold)
moveaxis = lift(ops.moveaxis, without_plan=moving(equivalents.moveaxis))
pad = lift(ops.pad, without_plan=moving(equivalents.pad))
paste = lift(ops.paste, indices="starts")
repeat = lift(ops.repeat, without_plan=moving(equivalents.repeat))
reshape = lift(ops.reshape, without_plan=moving(equivalents.reshape))
resize = lift(ops.resize)
rint = lift(ops.rint)
roll = lift(ops.roll, without_plan=moving(equivalents.roll))
slice = lift(ops.slice, without_plan=moving(equivalents.slice_axes))
sliding_window_view = lift(ops.sliding_window_view, without_plan=moving(equivalents.sliding_window_view))
split = lift(ops.split, without_plan=moving(equivalents.split))
squeeze = lift(ops.squeeze, without_plan=moving(equivalents.squeeze))
stack = lift(ops.stack, joins=True, without_plan=joining(np.stack))
swapaxes = lift(ops.swapaxes, without_plan=moving(equivalents.swapaxes))
take = lift(ops.take, indices="indices", without_plan=moving(equivalents.take))
tile = lift(ops.tile, without_plan=moving(equivalents.tile))
transpose = lift(ops.transpose, without_plan=moving(equivalents.transpose))
unfold = lift(ops.unfold)
unstack = lift(ops.unstack, without_plan=moving(equivalents.unstack))
warp = lift(ops.warp, varying="mapping")
