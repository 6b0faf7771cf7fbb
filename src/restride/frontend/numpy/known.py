"""Tensors whose values are known, such as a function's own tables. NumPy works on those at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from restride._support.trees import leaves_of, map_leaves
from restride.frontend.memory import read_only
from restride.frontend.numpy.values import backed, is_known, known_value, tensors_in
from restride.frontend.tensor import Tensor


def map_operands(change: Callable[[Any], Any], tree: Any) -> Any:
    """`map_leaves`, which also looks into slices."""

    def leaf(item: Any) -> Any:
        return slice(*map(change, (item.start, item.stop, item.step))) if type(item) is slice else change(item)

    return map_leaves(leaf, tree)


def with_known_values(tree: Any) -> Any:
    return map_operands(lambda leaf: known_value(leaf) if isinstance(leaf, Tensor) and is_known(leaf) else leaf, tree)


def run_now(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Every tensor among the arguments is known. New arrays become known tensors, so that others can be put in them."""
    tensors = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
    reals = {key: known_value(tensor) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if not tensor._view.writable:
            reals[key] = read_only(reals[key])
    args, kwargs = map_operands(lambda leaf: reals.get(id(leaf), leaf), (args, kwargs))
    given = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, np.ndarray)]

    def as_tensor(leaf: Any) -> Any:
        same = next((tensors[key] for key, real in reals.items() if leaf is real), None)
        if same is not None or leaf is None or np.isscalar(leaf):
            return leaf if same is None else same
        is_array = isinstance(leaf, np.ndarray)
        for key, real in reals.items():
            tensors[key]._view.memory.escaped |= not is_array or np.may_share_memory(leaf, real)
        is_view = is_array and any(leaf is item or np.may_share_memory(leaf, item) for item in given)
        return leaf if is_view else backed(leaf)

    result = function(*args, **kwargs)
    return map_leaves(as_tensor, result) if isinstance(result, np.ndarray | tuple | list) else as_tensor(result)
