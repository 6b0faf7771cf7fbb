"""`check_output`: one function against known results, in every way that restride can run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType, epsilon_of, is_inexact, is_number
from restride._support.errors import RefusalError, ShapeError
from restride._support.trees import leaves_of
from restride.frontend.fused import fuse
from restride.frontend.tensor import input, lazy
from restride.graph import Fold, Node, Paste, Reduce, Resample, walk
from restride.runtime import backends, config
from restride.testing._calls import Call, computed, difference, is_array_or_tensor


def check_output(
    fn: Callable[..., Any], inputs: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Assert that `fn(*inputs)` is `expected` on every usable backend, called plainly and fused.

    `inputs` is a sequence of arguments, a dict of keyword arguments, or one array. Shape inference must agree
    too, from known extents and from unknown ones. Values must be equal, unless `rtol` or `atol` is given, or
    `fn` sums windows of floats: those may differ by rounding.
    """
    call = Call(fn, inputs)
    with _blamed("on lazy tensors"):
        returned = call.nested(*map(lazy, call.arrays))
    nodes = [lazy(leaf)._node for leaf in leaves_of(returned)]
    wanted = _in_order_of(returned, expected)
    _expect(len(nodes) == len(wanted), "in its structure", f"there are {len(nodes)} results, not {len(wanted)}")
    wanted = [_as_array(values, node.dtype) for values, node in zip(wanted, nodes)]
    tolerances = [
        _rounding(node, array) if rtol is None and atol is None else (rtol or 0, atol or 0)
        for node, array in zip(nodes, wanted)
    ]
    for backend in backends():
        for way, function in (("called plainly", call), ("fused", fuse(call, views=False))):
            context = f"on the {backend} backend, {way}"
            with _blamed(context):
                results = _results_on(backend, function, call.arrays)
            if results is not None:
                _compare(results, wanted, tolerances, context)
    for unknown in (None, *range(len(call.arrays))):
        _check_inference(call, wanted, unknown)


def _in_order_of(returned: Any, expected: Any) -> list[Any]:
    """What `expected` gives for each leaf of `returned`: an array, or plain Python values."""
    if isinstance(returned, dict) and isinstance(expected, dict):
        problem = f"the keys are {list(returned)}, not {list(expected)}"
        _expect(returned.keys() == expected.keys(), "in its structure", problem)
        expected = [expected[key] for key in returned]
    parts = list(returned.values()) if isinstance(returned, dict) else returned
    both_nest = isinstance(parts, tuple | list) and isinstance(expected, tuple | list)
    if both_nest and len(parts) == len(expected):
        return [values for pair in zip(parts, expected) for values in _in_order_of(*pair)]
    leaves = leaves_of(expected)
    if leaves and all(map(is_array_or_tensor, leaves)):
        return leaves
    return list(expected) if both_nest else [expected]


def _as_array(values: Any, dtype: DType) -> Array:
    """Plain Python values have no dtype of their own, so they take `dtype` wherever that loses nothing but rounding."""
    array = computed(values)
    convertible = array.dtype.kind == dtype.kind or (array.dtype.kind in "biuf" and is_number(dtype))
    if is_array_or_tensor(values) or not convertible:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    kept = np.isfinite(cast) == np.isfinite(array) if is_inexact(dtype) else cast == array
    return cast if np.all(kept) else array


def _results_on(backend: str, function: Callable[..., Any], arrays: list[Array]) -> list[Array] | None:
    """None where a compiled backend declines the dtypes, as it does objects and arithmetic in long doubles."""
    try:
        with config(backend=backend):
            return list(map(computed, function(*[array.copy(order="K") for array in arrays])))
    except RefusalError:
        return None


def _compare(results: list[Array], wanted: list[Array], tolerances: list[tuple[float, float]], context: str) -> None:
    _expect(len(results) == len(wanted), context, f"there are {len(results)} results, not {len(wanted)}")
    for position, (result, array, tolerance) in enumerate(zip(results, wanted, tolerances)):
        problem = difference(result, array, *tolerance)
        _expect(problem is None, context, f"in result {position} {problem}")


def _rounding(node: Node, expected: Array) -> tuple[float, float]:
    """The tolerances for a result: none, unless it depends on the order of a sum."""
    sums = [
        step.dtype
        for step in walk([node])
        if is_inexact(step.dtype)
        and (isinstance(step, Reduce | Resample) or (isinstance(step, Fold | Paste) and step.reduce == "sum"))
    ]
    if not sums or not is_inexact(expected.dtype):
        return 0, 0
    relative = 16 * max(map(epsilon_of, sums)) + epsilon_of(expected.dtype)
    return relative, relative * float(np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=0))


def _check_inference(call: Call, wanted: list[Array], unknown: int | None) -> None:
    """Shapes without data, where the array at position `unknown` has no known extent."""
    context = "in shape inference" + ("" if unknown is None else f", with the extents of array {unknown} unknown")
    arrays = {f"array_{position}": array for position, array in enumerate(call.arrays)}
    tensors = [
        input([None] * array.ndim if position == unknown else array.shape, array.dtype, name)
        for position, (name, array) in enumerate(arrays.items())
    ]
    with _blamed(context):
        try:
            results = list(map(lazy, call(*tensors)))
        except (TypeError, ShapeError):
            if unknown is None:
                raise
            return  # it needs these extents as Python ints, as `len` and `unstack` do
        inferred = [result.infer(**arrays) for result in results]
    for position, (result, shape, array) in enumerate(zip(results, inferred, wanted)):
        if unknown is not None and result.ndim != array.ndim:
            # A function that drops axes of extent 1 has to keep those that are unknown.
            agrees = [n for n in shape if n != 1] == [n for n in array.shape if n != 1]
        else:
            agrees = shape == array.shape
        _expect(agrees, context, f"result {position} has shape {result.shape}, which is {shape}, not {array.shape}")


def _expect(holds: bool, context: str, problem: str) -> None:
    if not holds:
        raise AssertionError(f"check_output: {context}: {problem}")


@contextmanager
def _blamed(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"check_output: {context}: it raised {type(error).__name__}: {error}") from error
