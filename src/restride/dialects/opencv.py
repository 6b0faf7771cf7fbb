"""`cv2.resize`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from restride._support.bands import Band
from restride._support.errors import ShapeError
from restride.dialects._arguments import positive_scale, scaled, width_and_height
from restride.frontend.functions import lift
from restride.graph import Extent, Node, Resized, dims, filters, reshape
from restride.graph.filters import KERNELS, Kernel
from restride.ops.arguments import integer
from restride.ops.resizing import resampled

__all__ = ["resize"]

_NEAREST, _LINEAR, _CUBIC, _AREA, _LANCZOS4, _LINEAR_EXACT, _NEAREST_EXACT = range(7)
_KERNELS = {
    _LINEAR: KERNELS["linear"],
    _CUBIC: Kernel(partial(filters.cubic, a=-0.75), 2),
    _LANCZOS4: Kernel(partial(filters.lanczos, lobes=4), 4),
    _LINEAR_EXACT: KERNELS["linear"],
}
_LEAST_OVERLAP = 1e-3  # of a cell that counts toward an area


class _Interpolation(NamedTuple):
    """`scale` is the factor that was asked for. `shrinks` says that neither axis grows."""

    flag: int
    scale: float | None
    shrinks: Extent

    @property
    def picks(self) -> bool:
        return self.flag in (_NEAREST, _NEAREST_EXACT)

    def band(self, size: int, count: int) -> Band:
        index, scale = np.arange(count), self.scale or count / size
        step = 1 / scale
        if self.flag == _NEAREST:
            return filters.picking(index * step, size)
        if self.flag == _NEAREST_EXACT:
            return filters.picking(np.cumsum([size / count / 2, *[size / count] * (count - 1)]), size)
        if self.flag == _AREA and self.shrinks:
            cells, lengths = filters.overlaps(index * step, index * step + step, 1)
            return filters.within(cells, np.where(lengths > _LEAST_OVERLAP, lengths, 0), size)
        if self.flag == _AREA:
            first = np.floor(index * step)
            excess = (index + 1 - (first + 1) * scale).astype(np.float32)
            cells, weights = KERNELS["linear"].around(first + np.where(excess > 0, excess % 1, 0))
        else:
            cells, weights = _KERNELS[self.flag].around((index + 0.5) * step - 0.5)
        return filters.banded(*filters.with_edges_repeated(cells, filters.normalised(weights), size), size)


@lift
def resize(src: Node, dsize: Any, fx: Any = 0, fy: Any = 0, interpolation: Any = 1) -> Node:
    """An HW or HWC array at `dsize`, which is (width, height). Where that is None or (0, 0), `fx` and `fy` scale it.

    `interpolation` is one of the `cv2.INTER_` flags. As in OpenCV, an axis of one channel is dropped.
    """
    op = "opencv.resize"
    flag = integer(interpolation, op, "interpolation")
    if not isinstance(flag, int) or not _NEAREST <= flag <= _NEAREST_EXACT:
        raise ValueError(f"{op}: interpolation must be one of OpenCV's flags, 0 to {_NEAREST_EXACT}, not {flag}")
    if src.ndim not in (2, 3):
        raise ShapeError(f"{op}: an image has shape (height, width) or (height, width, channels), not {src.shape}")
    size = [0, 0] if dsize is None else width_and_height(dsize, op, "dsize")[::-1]
    scales: list[float | None] = [None, None]
    shrinks = dims.both(*map(dims.at_least, src.shape, size))
    if size == [0, 0]:
        if not fx and not fy:
            raise ShapeError(f"{op}: dsize must be positive, or else fx and fy must be")
        factors = [positive_scale(fy, op, "fy"), positive_scale(fx, op, "fx")]
        size = [scaled(extent, each, op, nearest=True) for extent, each in zip(src.shape, factors)]
        scales, shrinks = [None, None] if size == list(src.shape[:2]) else [*factors], int(max(factors) <= 1)
    axes = [Resized(axis, size[axis], _Interpolation(flag, scales[axis], (flag == _AREA) * shrinks)) for axis in (0, 1)]
    result = resampled(src, axes, op)
    return reshape(result, result.shape[:2]) if src.shape[2:] == (1,) else result
