"""`Image.resize`, for the array of an image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from restride import ops
from restride._support.bands import Band
from restride._support.dtypes import FLOAT64, Array, native
from restride._support.errors import ShapeError
from restride.dialects._arguments import width_and_height
from restride.frontend.functions import lift
from restride.graph import Node, Resized, broadcast, cast, constant, dims, filters, movement
from restride.graph.elementwise import Term
from restride.graph.filters import KERNELS, Kernel
from restride.graph.resampling import rounded_to
from restride.ops.arguments import integer
from restride.ops.resizing import resampled, resampled_bytes

__all__ = ["resize"]

_NEAREST, _BICUBIC = 0, 3
_BITS = 22


def _box(x: Array) -> Array:
    return ((x > -0.5) & (x <= 0.5)).astype(np.float64)


def _hamming(x: Array) -> Array:
    window = float(np.float32(0.54)) + float(np.float32(0.46)) * np.cos(np.pi * x)
    return np.where(x == 0, 1, np.where(abs(x) < 1, np.sinc(x) * window, 0))


def _piecewise_quadratic(*pieces: tuple[float, float, float]) -> Kernel:
    """Piece `i` has the coefficients for distances that round to `i`, from the highest power down."""

    def weight(x: Array) -> Array:
        a, b, c = np.array([*pieces, (0, 0, 0)]).T[:, np.minimum(abs(x) + 0.5, len(pieces)).astype(np.intp)]
        return (a * abs(x) + b) * abs(x) + c

    return Kernel(weight, len(pieces) - 0.5)


_KERNELS = {
    1: KERNELS["lanczos"],
    2: KERNELS["linear"],
    3: KERNELS["cubic"],
    4: Kernel(_box, 0.5),
    5: Kernel(_hamming, 1),
    # Costella's Magic Kernel Sharp, of 2013 and of 2021.
    6: _piecewise_quadratic((-7 / 4, 0, 17 / 16), (1, -11 / 4, 7 / 4), (-1 / 8, 5 / 8, -25 / 32)),
    7: _piecewise_quadratic(
        (-239 / 144, 0, 577 / 576),
        (140 / 144, -379 / 144, 239 / 144),
        (-24 / 144, 113 / 144, -130 / 144),
        (4 / 144, -27 / 144, 45 / 144),
        (-4 / 1152, 36 / 1152, -81 / 1152),
    ),
}


@dataclass(frozen=True)
class _Resampling:
    """Each step rounds as Pillow's does, since a last bit can move a tap across the edge of a box."""

    number: int
    bits: int
    on_words: bool

    @property
    def picks(self) -> bool:
        return self.number == _NEAREST

    def band(self, size: int, count: int) -> Band:
        step = size / count
        if self.picks and self.on_words:
            return filters.picking(step * (np.arange(count) + 0.5), size)
        if self.picks:
            return filters.picking(np.cumsum([step / 2, *[step] * (count - 1)]), size)
        if size == count:  # no pass runs, although not every filter would leave the cells alone
            return Band(np.arange(size)[:, None], np.full((size, 1), float(1 << self.bits)), self.bits)
        kernel, stretch = _KERNELS[self.number], max(step, 1)
        centres = (np.arange(count)[:, None] + 0.5) * step
        low, high = (
            (centres + side * kernel.radius * stretch + 0.5).astype(np.int64).clip(0, size) for side in (-1, 1)
        )
        cells = low + np.arange((high - low).max())
        weights = filters.normalised(np.where(cells < high, kernel.weight((cells - centres + 0.5) * (1 / stretch)), 0))
        weights = filters.in_fixed_point(weights, self.bits) if self.bits else weights
        return filters.banded(cells, weights, size, self.bits)


@lift
def resize(image: Node, size: Any, resample: Any = None) -> Node:
    """What `Image.fromarray(image).resize(size, resample)` holds. `size` is (width, height).

    `resample` is one of Pillow's filter numbers, by default bicubic. Of 2 or 4 uint8 channels the last is alpha, by
    which the others are weighted.
    """
    op = "pillow.resize"
    number = _BICUBIC if resample is None else integer(resample, op, "resample")
    if not isinstance(number, int) or (number != _NEAREST and number not in _KERNELS):
        raise ValueError(f"{op}: resample must be one of Pillow's filter numbers, 0 to {max(_KERNELS)}, not {number}")
    if image.ndim not in (2, 3):
        raise ShapeError(f"{op}: an image has shape (height, width) or (height, width, channels), not {image.shape}")
    width, height = width_and_height(size, op, "size")
    number = _NEAREST if image.dtype.kind == "b" else number
    on_bytes = image.dtype == np.uint8 and number != _NEAREST
    filter = _Resampling(number, _BITS * on_bytes, image.dtype.name == "uint16")
    axes = [Resized(1, width, filter), Resized(0, height, filter)]
    # The vertical pass goes first where it takes off more than twice as many cells as the horizontal one.
    vertical_first = dims.less(dims.maximum(2 * (image.shape[1] - width), 0), image.shape[0] - height)
    order = 1 - 2 * vertical_first
    if filter.picks or image.dtype.kind not in "iu":
        return resampled(image, axes, op, order)
    if not on_bytes:
        before = Resized(1, dims.where(vertical_first, image.shape[1], width), filter)
        for each in (before, *axes[::-1]):  # wider integers also round after each pass, with halves going up
            sums = Term(resampled(cast(image, FLOAT64), [each], op))
            image = cast(rounded_to((sums + 0.5).apply("floor").node, native(image.dtype)), image.dtype)
        return image
    if image.ndim == 3 and not dims.is_known(image.shape[2]):
        raise ShapeError(f"{op}: the number of channels must be known, since it says whether one is alpha")
    unchanged = dims.both(dims.equal(image.shape[0], height), dims.equal(image.shape[1], width))
    if image.shape[2:] not in ((2,), (4,)) or unchanged == 1:
        return resampled_bytes(image, axes, op, order)
    result = _divided_by_alpha(resampled_bytes(_times_alpha(image), axes, op, order))
    if unchanged == 0:
        return result
    # Only the run can tell whether the size changes. If it does not, the image is returned as it is.
    both = ops.stack([result, resampled_bytes(image, axes, op, order)])
    return movement.reshape(movement.sliced(both, 0, unchanged, 1), result.shape)


def _channels(image: Node) -> tuple[Term, Term, Term]:
    """Each value, its pixel's alpha, and whether it is that alpha."""
    count = int(image.shape[2])
    alpha = broadcast(movement.sliced(image, 2, count - 1, 1), image.shape)
    is_alpha = broadcast(constant(np.arange(count) == count - 1), image.shape)
    return Term(image), Term(alpha), Term(is_alpha)


def _times_alpha(image: Node) -> Node:
    value, alpha, is_alpha = _channels(image)
    wide = np.dtype("uint16")
    product = value.cast(wide) * alpha.cast(wide) + 128
    over_255 = (product.apply("right_shift", 8) + product).apply("right_shift", 8)
    return over_255.cast(image.dtype).replaced(is_alpha, value).node


def _divided_by_alpha(image: Node) -> Node:
    value, alpha, is_alpha = _channels(image)
    wide = np.dtype("float32")  # in which these quotients truncate as the integers' do
    quotient = (value.cast(wide) * 255 / alpha.apply("maximum", 1).cast(wide)).apply("minimum", 255)
    return quotient.cast(image.dtype).replaced(is_alpha | alpha.equals(0), value).node
