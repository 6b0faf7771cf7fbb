"""`check_output`: one function against known results, in every way that restride can run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from restride._support.dtypes import Array, is_inexact, is_number
from restride._support.errors import BackendError, ShapeError
from restride._support.trees import leaves_of
from restride.arrays import is_array
from restride.fuse import fuse
from restride.graph import Fold, Node, Paste, Sum, walk
from restride.runtime import backends, config
from restride.tensor import Tensor, input, lazy
from restride.testing._calls import Call, computed, difference, epsilon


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
    wanted = _wanted(expected, returned, nodes)
    for backend in backends():
        for way, function in (("called plainly", call), ("fused", fuse(call))):
            context = f"on the {backend} backend, {way}"
            with _blamed(context), config(backend=backend):
                try:
                    results = function(*[array.copy(order="K") for array in call.arrays])
                    results = list(map(computed, results))
                except (BackendError, TypeError):
                    if backend == "numpy" or all(is_number(node.dtype) for node in walk(nodes)):
                        raise
                    continue  # strings and objects need not run in a compiled kernel
            _expect(len(results) == len(wanted), context, f"there are {len(results)} results, not {len(wanted)}")
            for position, (result, node, array) in enumerate(zip(results, nodes, wanted)):
                tolerance = _rounding(node, array) if rtol is None and atol is None else (rtol or 0, atol or 0)
                problem = difference(result, array, *tolerance)
                _expect(problem is None, context, f"in result {position} {problem}")
    for unknown in (None, *range(len(call.arrays))):
        _check_inference(call, wanted, unknown)


def _wanted(expected: Any, like: Any, nodes: list[Node]) -> list[Array]:
    if isinstance(like, dict) and isinstance(expected, dict):
        _expect(like.keys() == expected.keys(), "in its structure", f"the keys are {list(like)}, not {list(expected)}")
        expected = [expected[key] for key in like]
    leaves = leaves_of(expected)
    if leaves and all(is_array(leaf) or isinstance(leaf, Tensor) for leaf in leaves):
        return list(map(computed, leaves))
    # Plain lists have no dtype of their own, so they take the result's wherever that loses nothing but rounding.
    wanted = list(map(np.asarray, expected if isinstance(like, tuple | list | dict) else [expected]))
    for position, (array, node) in enumerate(zip(wanted, nodes)):
        if array.dtype.kind in "biuf" and is_number(node.dtype):
            with np.errstate(all="ignore"):
                cast = array.astype(node.dtype)
            wanted[position] = cast if is_inexact(node.dtype) or np.array_equal(cast, array) else array
    return wanted


def _rounding(node: Node, expected: Array) -> tuple[float, float]:
    """The tolerances for a result: none, unless it depends on the order of a sum."""
    sums = [
        step.dtype
        for step in walk([node])
        if is_inexact(step.dtype)
        and (isinstance(step, Sum) or (isinstance(step, Fold | Paste) and step.reduce == "sum"))
    ]
    if not sums or not is_inexact(expected.dtype):
        return 0, 0
    relative = 16 * max(map(epsilon, sums)) + epsilon(expected.dtype)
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
