"""A segment as one opaque operator in a graph of `torch.compile`, which never leaves this process."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from restride.arrays.torch import has_no_data, torch_dtype
from restride.graph import Binding, Guard, walk
from restride.runtime import Segment
from restride.targets.torch.execution import execute
from restride.targets.torch.extents import DataDependentError, binding_for

_DATA_DEPENDENT = -1
_TENSOR, _INTEGER = object(), object()


class _Recorded(NamedTuple):
    """`arrays` has the segment's constants, and a mark in the place of each tensor and integer."""

    segment: Segment
    arrays: list[Any]


# A compiled graph refers to its segments by number, and PyTorch does not say when it drops one.
_recorded: list[_Recorded] = []
_numbers: WeakKeyDictionary[Segment, dict[tuple[int, ...], int]] = WeakKeyDictionary()


def opaque(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """The segment's results. On tensors that have no data, the operator is recorded in their graph."""
    if any(map(_is_traced, arrays)):
        return _record(segment, arrays)
    return execute(segment, [np.empty((array, 0), bool) if isinstance(array, int) else array for array in arrays])


def _record(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    tensors = [array for array in arrays if _is_traced(array)]
    integers = [array for array in arrays if isinstance(array, int | torch.SymInt)]
    binding = binding_for(segment, arrays)
    for node in walk(segment.outputs):
        if isinstance(node, Guard) and not _evaluated(binding, node.condition):
            raise node.error(node.message.format(*binding.value(node.values)))
    shapes = [[_evaluated(binding, extent) for extent in output.shape] for output in segment.outputs]
    dtypes = [torch_dtype(output.dtype) for output in segment.outputs]
    if tensors[0].is_meta:
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes)]
    marked = [
        _TENSOR if _is_traced(array) else _INTEGER if isinstance(array, int | torch.SymInt) else array
        for array in arrays
    ]
    numbers, key = _numbers.setdefault(segment, {}), tuple(map(id, marked))
    if key not in numbers:
        numbers[key] = len(_recorded)
        _recorded.append(_Recorded(segment, marked))
    names = " ".join(output.dtype.name for output in segment.outputs)
    return _run(numbers[key], tensors, integers, [*itertools.chain(*shapes)], list(map(len, shapes)), names)


def _is_traced(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and (array.is_meta or has_no_data(array))


def _evaluated(binding: Binding, extent: Any) -> Any:
    try:
        return binding.value(extent)
    except DataDependentError:
        return _DATA_DEPENDENT


def _run_recorded(number: int, tensors: list[Any], integers: list[int], *_: Any) -> list[Any]:
    segment, marked = _recorded[number]
    fed = {id(_TENSOR): iter(tensors), id(_INTEGER): iter(integers)}
    return opaque(segment, [next(fed[id(array)]) if id(array) in fed else array for array in marked])


_run = torch.library.custom_op(
    "restride::run",
    _run_recorded,
    mutates_args=(),
    schema="(int number, Tensor[] tensors, SymInt[] integers, SymInt[] extents, int[] ranks, str dtypes) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_run.register_fake  # type: ignore[untyped-decorator]
def _results(
    number: int, tensors: list[Any], integers: list[Any], extents: list[Any], ranks: list[int], dtypes: str
) -> list[Any]:
    """Inductor's cache on disk is keyed by these arguments, and elsewhere `number` names another segment.

    So they alone must describe the results.
    """
    remaining = (
        torch.library.get_ctx().new_dynamic_size() if isinstance(extent, int) and extent == _DATA_DEPENDENT else extent
        for extent in extents
    )
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return [
        like.new_empty([*itertools.islice(remaining, rank)], dtype=getattr(torch, dtype))
        for rank, dtype in zip(ranks, dtypes.split())
    ]
