"""Calling a function under test, and saying how two arrays differ."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from restride._support.dtypes import Array, is_inexact, native
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array
from restride.frontend.tensor import Tensor, lazy
from restride.graph import Node


class Call:
    """A function and its inputs, as a function of the arrays among them that returns a flat list."""

    def __init__(self, fn: Callable[..., Any], inputs: Any) -> None:
        self._fn = fn
        self._inputs = (
            dict(inputs) if isinstance(inputs, Mapping) else [inputs] if is_array_or_tensor(inputs) else list(inputs)
        )
        self.arrays = [computed(leaf) for leaf in leaves_of(self._inputs) if is_array_or_tensor(leaf)]

    def __call__(self, *arrays: Any) -> list[Any]:
        return leaves_of(self.nested(*arrays))

    def nested(self, *arrays: Any) -> Any:
        replacements = iter(arrays)
        inputs = map_leaves(lambda leaf: next(replacements) if is_array_or_tensor(leaf) else leaf, self._inputs)
        return self._fn(**inputs) if isinstance(inputs, dict) else self._fn(*inputs)

    def nodes(self, arrays: list[Array]) -> list[Node]:
        return [lazy(result)._node for result in self(*map(lazy, arrays))]


def is_array_or_tensor(value: Any) -> bool:
    return is_array(value) or isinstance(value, Tensor)


def computed(value: Any) -> Array:
    return np.asarray(value.compute() if isinstance(value, Tensor) else value)


def difference(actual: Array, expected: Array, rtol: float = 0, atol: float = 0) -> str | None:
    """What sets two arrays apart, or None. NaN matches NaN, and tolerances apply to floats alone."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    if native(actual.dtype) != native(expected.dtype):
        return f"the dtype is {actual.dtype}, not {expected.dtype}"
    if is_inexact(expected.dtype):
        wide = np.promote_types(expected.dtype, np.float64)
        with np.errstate(all="ignore"):
            same = np.isclose(actual.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True)
    else:
        same = (actual == expected) | ((actual != actual) & (expected != expected))
    if np.all(same):
        return None
    first = tuple(np.argwhere(~np.asarray(same))[0].tolist())
    count = np.size(same) - np.count_nonzero(same)
    return f"{count} of {expected.size} values differ; at {first} it is {actual[first]}, not {expected[first]}"
