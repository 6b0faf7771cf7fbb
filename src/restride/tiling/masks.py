"""Which tiles a mask selects."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import BOOL, Array
from restride._support.errors import ShapeError
from restride.frontend.tensor import Tensor
from restride.runtime import to_host
from restride.tiling.layout import OP, Cuts
from restride.tiling.reading import described


def selected_tiles(mask: Any, cuts: Sequence[Cuts]) -> Array:
    """For each tile, whether it overlaps a true cell of `mask`, which is stretched over the tiled axes."""
    shape, dtype = described(mask)
    sizes = tuple(axis.size for axis in cuts)
    if dtype != BOOL:
        raise TypeError(f"{OP}: where must be a bool array, not {dtype}; compare it with something")
    if len(shape) != len(sizes) or not all(min(size, 1) <= extent <= size for extent, size in zip(shape, sizes)):
        raise ShapeError(f"{OP}: where has shape {shape}; it must be that of the tiled axes, {sizes}, or coarser")
    selected = np.zeros([len(axis.starts) for axis in cuts], bool)
    if 0 in shape:
        return selected
    first, *others = map(_cells_under_tiles, cuts, shape)
    for row, cells in enumerate(first):
        band = mask[(cells, *[slice(0, extent) for extent in shape[1:]])]
        found: Any = to_host(band.compute() if isinstance(band, Tensor) else band).any(0)
        for axis, spans in enumerate(others):
            found = np.stack([found[(slice(None),) * axis + (span,)].any(axis) for span in spans], axis)
        selected[row] = found
    return selected


def _cells_under_tiles(cuts: Cuts, extent: int) -> list[slice]:
    starts, stops = cuts.starts.clip(min=0), (cuts.starts + cuts.window).clip(max=cuts.size)
    return list(map(slice, (starts * extent // cuts.size).tolist(), (-(-stops * extent // cuts.size)).tolist()))
