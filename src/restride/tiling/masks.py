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
    for row, parts in enumerate(first):
        bands = [mask[(cells, *[slice(0, extent) for extent in shape[1:]])] for cells in parts]
        found: Any = np.any([to_host(b.compute() if isinstance(b, Tensor) else b).any(0) for b in bands], 0)
        for axis, tiles in enumerate(others):
            before = (slice(None),) * axis
            found = np.stack([np.any([found[(*before, s)].any(axis) for s in spans], 0) for spans in tiles], axis)
        selected[row] = found
    return selected


def _cells_under_tiles(cuts: Cuts, extent: int) -> list[list[slice]]:
    """For each tile, the spans of a mask of that `extent`. One that crosses a periodic axis's ends has several."""
    unpadded = cuts if cuts.is_periodic else cuts._replace(mode="constant")
    tiles = [unpadded.reach(start, start + cuts.window).parts for start in cuts.starts.tolist()]
    return [[slice(p.start * extent // cuts.size, -(-p.stop * extent // cuts.size)) for p in parts] for parts in tiles]
