"""The weights of a tile's cells."""

from collections.abc import Sequence

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride._support.reductions import REDUCTIONS
from restride.frontend.tensor import as_array
from restride.ops.arguments import choice
from restride.ops.blending import NAMED_WEIGHTS, check_weight_dtype, window_weights
from restride.runtime import to_host
from restride.tiling.layout import OP, Cuts, spread

WEIGHTED = ("sum", "mean", "nanmean")


def checked_weights(reductions: Sequence[str], weights: object, rank: int) -> str | Array | None:
    """A name, or an array on the host. This is all that can be checked before the function has run."""
    for reduce in reductions:
        choice(reduce, (*REDUCTIONS, "nanmean"), OP, "reduce")
    if weights is None:
        return None
    if not any(reduce in WEIGHTED for reduce in reductions):
        raise ValueError(
            f"{OP}: weights need reduce='mean', 'nanmean' or 'sum', not {' and '.join(map(repr, reductions))}"
        )
    if isinstance(weights, str):
        return choice(weights, NAMED_WEIGHTS, OP, "weights")
    array = to_host(as_array(weights)).copy()
    check_weight_dtype(array.dtype, OP)
    if array.ndim != rank:
        raise ShapeError(f"{OP}: weights have shape {array.shape}, and must have the window's {rank} axes")
    return array


def tile_weights(weights: str | Array, cuts: Sequence[Cuts], extents: Sequence[int], rank: int) -> Array:
    """Weights for tiles of the result, with extent 1 on each axis that is not tiled."""
    window = tuple(axis.window for axis in cuts)
    if isinstance(weights, str):
        weights = window_weights(weights, extents)
    elif weights.shape == window:
        weights = weights[np.ix_(*map(_nearest_cells, cuts, extents))]
    elif weights.shape != tuple(extents):
        raise ShapeError(f"{OP}: weights have shape {weights.shape}, and must have the window's shape {window}")
    return weights.transpose(np.argsort([axis.axis for axis in cuts])).reshape(spread(rank, cuts, extents, 1))


def _nearest_cells(cuts: Cuts, extent: int) -> Array:
    """The cell of the window under each cell of a tile of the result."""
    cells = np.arange(extent)
    return (
        cells + cuts.margin
        if extent == cuts.window - 2 * cuts.margin
        else (2 * cells + 1) * cuts.window // (2 * extent)
    )
