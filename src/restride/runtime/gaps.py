"""A batch that is padded on its parts' first axis alone, as one join of the parts and the gaps between them.

The array library does that join in one native call, which for short parts costs less than describing them to a kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType
from restride.runtime.collating import Slots

_LARGEST_SLOT = 1 << 16
_FILLS_KEPT, _GAPS_PER_FILL = 8, 2048


class _Gaps(dict[int, Any]):
    """So many rows of one fill, by their number, as arrays that `adopt` makes."""

    def __init__(self, fill: bytes, dtype: DType, shape: tuple[int, ...], adopt: Callable[[Array], Any]) -> None:
        self._rows, self._adopt = np.full(shape, np.frombuffer(fill, dtype)[0], dtype), adopt

    def __missing__(self, count: int) -> Any:
        gap = self._adopt(self._rows[:count])
        return self.setdefault(count, gap) if len(self) < _GAPS_PER_FILL else gap


_gaps_of = functools.lru_cache(_FILLS_KEPT)(_Gaps)


def with_gaps(parts: Sequence[Any], slots: Slots, fill: Array, adopt: Callable[[Array], Any]) -> list[Any] | None:
    """The parts and their padding, in the batch's order. `adopt` makes an array of the parts' library."""
    count, *slot = slots.shape
    if not slot or not 0 < math.prod(slot) * fill.itemsize <= _LARGEST_SLOT or slots.padded_rank() > 1:
        return None
    length = slot[0]
    gaps = _gaps_of(fill.tobytes(), fill.dtype, (1 << length.bit_length(), *slot[1:]), adopt)
    pieces = []
    for part, extent, start in zip(parts, slots.extents[0], slots.starts[0] or [0] * count):
        # An empty gap would make PyTorch join five times more slowly.
        if start:
            pieces.append(gaps[start])
        pieces.append(part)
        if start + extent < length:
            pieces.append(gaps[length - start - extent])
    return pieces
