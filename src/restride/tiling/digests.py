"""Digests of arrays, and of a job's input as it is read."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride.runtime import to_host
from restride.runtime.placement import has_gaps
from restride.tiling.layout import spread
from restride.tiling.tiles import Batch, Tiles


class Read(NamedTuple):
    """For each input, one digest of all the tiles before number `tiles` that ran."""

    tiles: int
    digests: tuple[str, ...]

    def extended(self, number: int, digests: Sequence[str]) -> "Read":
        """With the next tile that runs. One that a resumed job reads again is in it already."""
        if number < self.tiles:
            return self
        return Read(number + 1, tuple([hashed((a + b).encode()) for a, b in zip(self.digests, digests)]))


def hashed(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of(array: Any) -> str:
    values = to_host(np.ma.getdata(array) if isinstance(array, np.ndarray) else array)
    # The bytes of an object are an address, and those of a long double or a record may include padding.
    if values.dtype.hasobject or values.dtype.char in "gG" or has_gaps(values.dtype):
        return hashed(repr(values.tolist()).encode())
    return hashed(values.tobytes())


def digests_of(tiles: Tiles, batch: Batch) -> list[list[str]]:
    """For each tile and input, a digest of the cells that no earlier tile has, so that overlap costs nothing."""
    job, cuts, found = tiles.job, tiles.job.cuts(), []
    for number, arrays in on_the_host(batch):
        shared = [
            int(axis.starts[at - 1] - axis.starts[at]) + axis.window if at and job.runs is None else 0
            for axis, at in zip(cuts, tiles.index(number))
        ]
        new = [slice(cells, None) for cells in shared]
        keys = [spread(given.rank, job.cuts(given.axes), new, slice(None)) for given in job.inputs]
        found.append([digest_of(array[key]) for array, key in zip(arrays, keys)])
    return found


def digests_of_last_tile(tiles: Tiles) -> list[str]:
    """All that a progress file of version 1 knows of the input's values."""
    last = np.array([tiles.total - 1]) if tiles.job.runs is None else np.flatnonzero(tiles.job.runs)[-1:]
    return [digest_of(array) for array in tiles.read(last).inputs] if len(last) else []


def on_the_host(batch: Batch) -> Iterator[tuple[int, tuple[Array, ...]]]:
    """Each tile's number, and its cells in each input."""
    return zip(batch.numbers.tolist(), zip(*map(to_host, batch.inputs)))
