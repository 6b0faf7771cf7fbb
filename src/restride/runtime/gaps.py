"""A batch that is padded on its parts' first axis alone, as one join of the parts and the gaps between them.

The array library does that join in one native call, which for short parts costs less than describing them to a kernel.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride.runtime.collating import Slots

_LARGEST_SLOT = 1 << 16
_FILLS_KEPT, _GAPS_PER_FILL = 8, 2048


def with_gaps(parts: Sequence[Any], slots: Slots, fill: Array, adopt: Callable[[Array], Any]) -> list[Any] | None:
    """The parts and their padding, in the batch's order. `adopt` makes an array of the parts' library."""
    if not slots.extents or not 0 < math.prod(slots.shape[1:]) * fill.itemsize <= _LARGEST_SLOT:
        return None
    if slots.padded_rank() > 1:
        return None
    length, extents, starts = slots.shape[1], slots.extents[0], slots.starts[0]
    gap = _gaps(fill.tobytes(), fill.dtype, 1 << length.bit_length(), slots.shape[2:], adopt)
    ends = extents if starts is None else map(operator.add, starts, extents)
    columns = [parts, map(gap, map(length.__sub__, ends))]
    if starts is not None:
        columns.insert(0, map(gap, starts))
    pieces = [None] * (len(columns) * len(parts))
    for at, column in enumerate(columns):
        pieces[at :: len(columns)] = column
    return [piece for piece in pieces if piece is not None]


@functools.lru_cache(_FILLS_KEPT)
def _gaps(
    fill: bytes, dtype: DType, longest: int, row: tuple[int, ...], adopt: Callable[[Array], Any]
) -> Callable[[int], Any]:
    """Gives so many rows of the fill, or None for none: an empty piece would make PyTorch join five times slower."""
    rows = np.full((longest, *row), np.frombuffer(fill, dtype)[0], dtype)
    return functools.lru_cache(_GAPS_PER_FILL)(lambda count: adopt(rows[:count]) if count else None)
