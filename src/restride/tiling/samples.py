"""A few of the function's values on one tile, by which a resumed job sees that the function is another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import is_number
from restride.runtime import to_host

_CELLS = 61  # a prime, so that even steps through a tile do not keep to one column or channel
# Of the largest value. The same model rounds otherwise on another device, most of all in half floats.
_TOLERANCE = 0.02


class Sample(NamedTuple):
    """`values` has a list for each result of the tile with that number."""

    tile: int
    batch_size: int
    values: list[list[float]]

    def differs_from(self, other: "Sample") -> bool:
        """Samples of other tiles or batches tell nothing."""
        if (self.tile, self.batch_size) != (other.tile, other.batch_size):
            return False
        if list(map(len, self.values)) != list(map(len, other.values)):
            return True
        return not all(map(_are_close, self.values, other.values))


def sample_of(tile: int, batch_size: int, results: Sequence[Any]) -> Sample:
    return Sample(tile, batch_size, [_some_values(result) for result in results])


def _some_values(result: Any) -> list[float]:
    array = to_host(result)
    if not array.size or not is_number(array.dtype):
        return []
    values = array.flat[np.unique((2 * np.arange(_CELLS) + 1) * array.size // (2 * _CELLS))].real.astype(np.float64)
    return np.where(np.isfinite(values), values, 0).tolist()  # JSON has no NaN


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    limit = _TOLERANCE * max(map(abs, first), default=0)
    return all(abs(a - b) <= limit for a, b in zip(first, second))
