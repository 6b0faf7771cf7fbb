"""`collate` on host arrays. Lengths seldom repeat, so nothing here is traced, planned or kept for a set of them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from restride._support.cache import BoundedCache, value_key
from restride._support.dtypes import BOOL, Array, DType, native
from restride._support.trees import leaves_of
from restride.arrays import NUMPY, adapter, aligned_empty, is_array
from restride.frontend.tensor import Tensor
from restride.frontend.unplanned import torch_side
from restride.ops.arguments import held
from restride.ops.collating import AxisRule, axis_rules
from restride.ops.joining import MAX_PARTS
from restride.runtime import placement
from restride.runtime.collating import Parts, Slots, write_batch, write_mask
from restride.runtime.gaps import with_gaps

_STATIC = int | float | complex | str | bytes | np.generic | np.ndarray | None
_BY_VALUE = frozenset({int, str, type(None)})
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_parsed: BoundedCache[tuple[list[AxisRule], Array]] = BoundedCache(64)


def with_lists_as_arrays(values: Any) -> Any:
    """An empty list has no dtype of its own, and takes that of the others."""
    if isinstance(values, Tensor) or is_array(values):
        return values
    given = list(values)
    arrays = [value if isinstance(value, Tensor) or is_array(value) else np.asarray(value) for value in given]
    untyped = [isinstance(value, list | tuple) and not array.size for value, array in zip(given, arrays)]
    model = next((array for array, is_untyped in zip(arrays, untyped) if not is_untyped), None)
    if model is None or not any(untyped):
        return arrays
    dtype = model.dtype if isinstance(model, Tensor) else adapter(model).describe(model)[1]
    return [np.empty(array.shape, dtype) if is_untyped else array for array, is_untyped in zip(arrays, untyped)]


def collate(
    arrays: Any,
    *,
    fill: Any = 0,
    side: Any = "right",
    multiple: Any = 1,
    size: Any = None,
    mask: bool = False,
    out: Any = None,
) -> Any:
    """The result, or None for a call that must go through the graph, which is also where bad shapes are reported."""
    if not isinstance(arrays, list | tuple) or not 0 < len(arrays) <= MAX_PARTS:
        return None
    arrays = tuple(arrays)  # keeps the buffers alive, whatever another thread does to the list
    kinds = set(map(type, arrays))
    torch = torch_side(kinds)
    parts = torch.described(arrays) if torch else _numpy_parts(arrays, kinds)
    if parts is None:
        return None
    options = _options((fill, side, multiple, size), len(parts.shapes[0]), parts.dtype)
    slots = options and _slots(parts.shapes, options[0])
    if not options or not slots:
        return None
    if out is not None:
        if torch:
            parts = None if torch.need_gradient(arrays) else torch.located(arrays, parts)
        return parts and _into(out, parts, slots, options[1], bool(mask))
    batch = _of_tensors(torch, arrays, parts, slots, options[1]) if torch else _of_arrays(parts, slots, options[1])
    if not mask or batch is None:
        return batch
    covered = aligned_empty(slots.shape, BOOL)
    write_mask(covered, slots)
    return batch, torch.adopt(covered) if torch else covered


def _of_arrays(parts: Parts, slots: Slots, fill: Array) -> Array:
    batch = aligned_empty(slots.shape, parts.dtype)
    pieces = None if placement.has_gaps(parts.dtype) else with_gaps(parts.views, slots, fill, np.asarray)
    if pieces is None:
        write_batch(batch, parts, slots, fill)
    else:
        np.concatenate(pieces, out=batch.reshape(-1, *slots.shape[2:]))
    return batch


def _of_tensors(torch: Any, tensors: Sequence[Any], described: Parts, slots: Slots, fill: Array) -> Any:
    pieces = with_gaps(tensors, slots, fill, torch.adopt)
    if pieces is not None and (joined := torch.joined_as(pieces, slots.shape)) is not None:
        return joined
    parts = torch.located(tensors, described)
    if parts is None:
        return None
    batch = aligned_empty(slots.shape, parts.dtype)
    write_batch(batch, parts, slots, fill)
    if torch.need_gradient(tensors):
        return torch.Collated.apply(lambda: torch.adopt(batch), slots, *tensors)
    return torch.adopt(batch)


def _numpy_parts(arrays: Sequence[Any], kinds: set[type]) -> Parts | None:
    if kinds != {np.ndarray}:
        if not all(issubclass(kind, np.ndarray | np.generic | list | tuple | int | float) for kind in kinds):
            return None
        arrays = with_lists_as_arrays(arrays)
        for array in arrays:
            NUMPY.describe(array)  # refuses a masked array
        arrays = list(map(np.asarray, arrays))
    dtype, *others = {native(dtype) for dtype in set(map(_dtype, arrays))}
    return None if others or dtype.hasobject else Parts(list(map(_shape, arrays)), dtype, arrays)


def _options(given: tuple[Any, Any, Any, Any], ndim: int, dtype: DType) -> tuple[list[AxisRule], Array] | None:
    """The rule for each axis and the fill, or None if one of them is not a plain value."""
    try:
        key = (ndim, dtype, *(given if _BY_VALUE.issuperset(map(type, given)) else map(value_key, given)))
    except TypeError:
        return None
    found = _parsed.get(key)
    if found is None and all(isinstance(leaf, _STATIC) and not isinstance(leaf, Tensor) for leaf in leaves_of(given)):
        found = _parsed.add(key, (axis_rules(*given[1:], ndim), held(given[0], dtype, "collate")))
    return found


def _slots(shapes: Sequence[Sequence[int]], rules: Sequence[AxisRule]) -> Slots | None:
    """None if the ranks differ, or if a part is longer than its size."""
    try:
        columns = list(zip(*shapes, strict=True))
    except ValueError:
        return None
    shape, starts = [len(shapes)], []
    for rule, extents in zip(rules, columns):
        largest = max(extents)
        extent = rule.extent(largest)
        if extent < largest:
            return None
        shape.append(extent)
        starts.append([rule.start(extent - each) for each in extents] if rule.halves_before else None)
    return Slots(tuple(shape), columns, starts)


def _into(out: Any, parts: Parts, slots: Slots, fill: Array, mask: bool) -> Any:
    """None unless every array of `out` is a buffer on the host."""
    outs = leaves_of(out)
    results = [(slots.shape, parts.dtype), (slots.shape, BOOL)][: 1 + mask]
    if len(outs) != len(results) or isinstance(out, dict):
        return None
    views = placement.writable_views(outs, len(results))
    placement.check_targets(views, results)
    targets = [view for view in views if isinstance(view, np.ndarray)]
    if len(targets) < len(views):
        return None
    if placement.aliases(parts.arrays(), targets[:1]) == ():
        write_batch(targets[0], parts, slots, fill)
    else:
        batch = aligned_empty(slots.shape, parts.dtype)
        write_batch(batch, parts, slots, fill)
        targets[0][...] = batch
    if mask:  # last, since it may overlap the parts too
        write_mask(targets[1], slots)
    for array in outs:
        adapter(array).mark_written(array)
    return out
