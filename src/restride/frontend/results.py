"""What `views=False` and `out=` do to a function's results: a last copy, which is put off like any other."""

import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import native
from restride._support.kinds import torch_tensor_type
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays import is_array
from restride.frontend import computing
from restride.frontend.containers import is_tuple, items_of, rebuilt, set_items
from restride.frontend.tensor import Tensor
from restride.frontend.traced import Traced
from restride.runtime import placement

Invoke = Callable[..., Any]
"""Calls its first argument with the others, in the way of the call's capture."""

_identity = Traced(lambda results: results)


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _base_references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key].base)


_ONE_HOLDER, _ONE_VIEW = _references([np.empty(1)], 0), _base_references([np.empty(1)[:]], 0)


class Renewal:
    """Makes each array among the results new and C-contiguous. What nothing else refers to may be so already.

    A container that was there before the call is changed only if it is an argument, and only in what the call stored.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._before = {id(value): items_of(value) for value in arguments if not isinstance(value, np.ndarray | tuple)}

    def renewed(self, holder: Any, key: Any, invoke: Invoke, *, is_shared: bool = False) -> Any:
        kind = type(holder[key])
        is_new = not is_shared and _references(holder, key) == _ONE_HOLDER
        if kind is np.ndarray or kind is np.memmap:
            if is_new and kind is np.ndarray and _is_own_and_contiguous(holder, key):
                return holder[key]
            return invoke(np.array, np.asarray(holder[key]), native(holder[key].dtype), order="C")
        value = holder[key]
        if issubclass(kind, torch_tensor_type()):
            is_kept = value.layout != sys.modules["torch"].strided or (
                is_new and value._base is None and value.is_contiguous()
            )
            return value if is_kept else invoke(value.clone, memory_format=sys.modules["torch"].contiguous_format)
        if is_tuple(value):
            return rebuilt(value, [self.renewed(value, at, invoke, is_shared=not is_new) for at in range(len(value))])
        if isinstance(value, UserDict) and is_new:
            self.renewed(vars(value), "data", invoke)
        elif (items := items_of(value)) and (is_new or self._before.get(id(value)) is not None):
            before = {} if is_new else self._before[id(value)] or {}
            set_items(value, dict.fromkeys(items))
            try:
                for name in [name for name in items if name not in before or before[name] is not items[name]]:
                    items[name] = self.renewed(items, name, invoke)
            finally:
                set_items(value, items)
        return value


def _is_own_and_contiguous(holder: Any, key: Any) -> bool:
    flags = holder[key].flags
    if not (flags.c_contiguous and flags.writeable and holder[key].dtype.isnative):
        return False
    if flags.owndata:
        return True

    is_whole = type(holder[key].base) is np.ndarray and holder[key].base.nbytes == holder[key].nbytes
    return is_whole and holder[key].base.flags.owndata and _base_references(holder, key) == _ONE_VIEW


def paired(result: Any, out: Any) -> list[tuple[Any, Any]] | None:
    """Each result beside its array in `out=`, if all are NumPy's own and fit. Dicts match by key, others by order."""
    targets, leaves = leaves_of(in_order_of(result, out, "out=")), leaves_of(result)
    if len(targets) == len(leaves):
        targets = [target for target, leaf in zip(targets, leaves) if _is_result(leaf)]
    values = [*filter(_is_result, leaves)]
    is_numpy = [type(each) in (np.ndarray, np.memmap) or isinstance(each, np.generic) for each in (*values, *targets)]
    if not all(is_numpy) or any(value.dtype.hasobject for value in values):
        return None
    views = placement.writable_views(targets, len(values))
    placement.check_targets(views, [(value.shape, native(value.dtype)) for value in values])
    return [*zip(values, targets)]


def _is_result(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, np.generic | Tensor)


def copied_to(out: Any, result: Any) -> None:
    """For finished arrays of any library."""
    result = computing.with_tensors_computed(result)
    _identity(map_leaves(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, result), out=out)
