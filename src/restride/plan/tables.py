"""Checking run-time starts, so that no kernel ever sees one that leaves its buffer."""

import numpy as np

from restride._support.dtypes import Array
from restride.plan.model import Table


def checked_starts(table: Table, starts: Array) -> Array:
    """The starts as a new dense int64 array, with every window inside its axes."""
    limits = [extent - window for extent, window in zip(table.extents, table.window)]
    if starts.dtype == np.uint64:
        starts = starts % np.array(table.extents, np.uint64) if table.bounds == "wrap" else starts.clip(max=2**63 - 1)
    # A copy, so that another thread cannot change a start after it is checked.
    starts = np.array(starts, np.int64, order="C")
    if not starts.size:
        return starts
    if table.bounds == "clamp":
        return np.clip(starts, 0, limits, out=starts)
    if table.bounds == "wrap":
        return np.mod(starts, table.extents, out=starts)
    for column, axis, extent, window in zip(starts.T, table.axes, table.extents, table.window):
        low, high = int(column.min()), int(column.max())
        if table.bounds == "index":
            if low < -extent or high >= extent:
                worst = high if high >= extent else low
                raise IndexError(f"take: index {worst} is out of bounds for axis {axis} with size {extent}")
            if low < 0:
                column += (column < 0) * extent
        elif low < 0 or high > extent - window:
            raise IndexError(
                f"crops: a window of {window} at start {low if low < 0 else high} leaves axis {axis} of extent "
                f"{extent}; bounds='clamp' or 'pad' would allow it"
            )
    return starts
