"""Functions of `torch.nn.functional`, for any number of axes and any dtype.

Where PyTorch has two spatial axes, a sequence argument of any length sets their number.
"""

from typing import Any

import numpy as np

from restride import ops
from restride._support.dtypes import DType, is_integer
from restride._support.errors import ShapeError
from restride.dialects._arguments import not_empty, per_axis, positive_scale, scaled, vector
from restride.frontend.functions import lift
from restride.graph import Extent, Node, dims, movement, require
from restride.ops import interpolating
from restride.ops.arguments import choice, known, nested
from restride.ops.windows import lay_grids

__all__ = ["fold", "interpolate", "pad", "pixel_shuffle", "pixel_unshuffle", "unfold"]

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# Each mode of `interpolate`, with its method and the numbers of spatial axes that it takes.
_INTERPOLATIONS = {
    **{mode: (mode, (1, 2, 3)) for mode in ("nearest", "nearest-exact", "area")},
    **{mode: ("linear", (count,)) for count, mode in enumerate(("linear", "bilinear", "trilinear"), 1)},
    "bicubic": ("cubic", (2,)),
    "lanczos": ("lanczos", (2,)),
}


@lift
def unfold(input: Node, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Node:
    """Columns `(N, C * prod(kernel_size), L)` of the `L` windows of `(N, C, *spatial)`. `N` may be absent.

    With ints alone there are two spatial axes, or all after `N` and `C` for an input of more than four.
    """
    op = "torch.unfold"
    kernel, grid = _sizes(op, max(input.ndim - 2, 2), kernel_size, dilation=dilation, padding=padding, stride=stride)
    count = len(kernel)
    channel = input.ndim - count - 1
    if channel not in (0, 1):
        raise ShapeError(f"{op}: {count} spatial axes need an input of {count + 1} or {count + 2}, not {input.shape}")
    windows = _swap_last(ops.unfold(not_empty(input, op, channel), kernel, **grid), count)
    rows, columns = windows.shape[channel:-count], windows.shape[-count:]
    return movement.reshape(windows, (*windows.shape[:channel], dims.product(rows), dims.product(columns)))


@lift
def fold(input: Node, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Node:
    """The adjoint of `unfold`: columns `(N, C * prod(kernel_size), L)` summed into `(N, C, *output_size)`."""
    op = "torch.fold"
    kernel, grid = _sizes(
        op, 2, kernel_size, output_size=output_size, dilation=dilation, padding=padding, stride=stride
    )
    size = grid.pop("output_size")
    if input.ndim not in (2, 3):
        raise ShapeError(f"{op}: the input must have 2 or 3 axes, not shape {input.shape}")
    *batch, rows, columns = input.shape
    axes = range(len(batch) + 1, len(batch) + 1 + len(size))
    x = require(input, dims.both(*[dims.less(0, n) for n in size]), "{}: output_size {} must be positive", op, size)
    x, grids = lay_grids(not_empty(x, op, len(batch)), axes, size, kernel, **grid, edge="drop", op=op)
    taps, positions = dims.maximum(dims.product(kernel), 1), [padded.grid.count for padded in grids]
    rule = "{}: the input's {} rows must be a multiple of the {} taps of kernel_size {}"
    x = require(x, dims.equal(rows % taps, 0), rule, op, rows, taps, kernel)
    rule = "{}: output_size {} holds {} windows, but the input has {} columns"
    x = require(x, dims.equal(columns, dims.product(positions)), rule, op, size, positions, columns)
    x = movement.reshape(x, (*batch, rows // taps, *kernel, *positions))
    return ops.fold(_swap_last(x, len(size)), size, **grid)


@lift
def pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Node:
    """A border given as `(before, after)` pairs from the last axis backward. A negative width crops.

    `mode` is constant, reflect, replicate or circular. Reflect and replicate look at the uncropped input.
    """
    op = "torch.pad"
    choice(mode, list(_MODES), op, "mode")
    flat = vector(pad, op, "pad")
    if len(flat) % 2 or len(flat) > 2 * input.ndim:
        raise ShapeError(f"{op}: pad {flat} must hold one pair for each of at most {input.ndim} axes")
    widths = {input.ndim - 1 - position: pair for position, pair in enumerate(zip(flat[::2], flat[1::2]))}
    if mode == "constant":
        return ops.pad(input, widths, constant_values=_converted(value, input.dtype))
    if value is not None and known(value) != 0:
        raise ValueError(f"{op}: mode {mode!r} takes no value, and got {value!r}")
    x = input
    for axis, (before, after) in widths.items():
        x = _checked_widths(x, axis, before, after, mode)
    if mode == "circular":
        return ops.pad(x, widths, "wrap")
    x = not_empty(x, op, max(x.ndim - len(widths) - 1, 0))
    left = [dims.less(0, x.shape[axis] + before + after) for axis, (before, after) in widths.items()]
    rule = "{}: pad {} leaves nothing on any padded axis of shape {}"
    x = require(x, dims.either(int(not left), *left), rule, op, flat, x.shape)
    x = ops.pad(x, {axis: [dims.maximum(width, 0) for width in pair] for axis, pair in widths.items()}, _MODES[mode])
    return ops.pad(x, {axis: [dims.minimum(width, 0) for width in pair] for axis, pair in widths.items()}, "edge")


@lift
def interpolate(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Node:
    """`(N, C, *spatial)` resized to `size`, or by `scale_factor`, as on the CPU."""
    op, count = "torch.interpolate", input.ndim - 2
    method, counts = _INTERPOLATIONS[choice(mode, list(_INTERPOLATIONS), op, "mode")]
    if count not in counts:
        ranks = " or ".join(str(each + 2) for each in counts)
        raise ShapeError(f"{op}: mode {mode} needs an input of {ranks} axes, not shape {input.shape}")
    if align_corners is not None and len(counts) > 1:
        raise ValueError(f"{op}: mode {mode} takes no align_corners")
    if antialias and counts != (2,):
        raise ValueError(f"{op}: antialias is only for the modes bilinear, bicubic and lanczos")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(f"{op}: mode lanczos needs antialias, and cannot align corners")
    if (size is None) == (scale_factor is None) or (recompute_scale_factor and size is not None):
        raise ValueError(f"{op}: give either size or scale_factor, and recompute_scale_factor only with the latter")
    scales: list[float] = []
    if size is None:
        given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * count
        if len(given) != count:
            raise ShapeError(f"{op}: scale_factor must be one number or {count} of them, not {scale_factor}")
        scales = [positive_scale(each, op, "scale_factor") for each in given]
        size = [scaled(extent, each, op) for extent, each in zip(input.shape[2:], scales)]
    return interpolating.interpolate(
        not_empty(input, op, 1),
        per_axis(size, count, op, "size"),
        method,
        align_corners=bool(align_corners),
        antialias=bool(antialias),
        scales=() if recompute_scale_factor else scales,
    )


@lift
def pixel_shuffle(input: Node, upscale_factor: Any) -> Node:
    """`(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`. A sequence gives one factor for each spatial axis."""
    op = "torch.pixel_shuffle"
    x, factors, channel = _factors(input, upscale_factor, op, "upscale_factor")
    *batch, channels = x.shape[: channel + 1]
    spatial, block, count = x.shape[channel + 1 :], dims.product(factors), len(factors)
    rule = "{}: {} channels must be a multiple of {}, the product of the factors {}"
    x = require(x, dims.equal(channels % block, 0), rule, op, channels, block, factors)
    x = movement.reshape(x, (*batch, channels // block, *factors, *spatial))
    x = ops.moveaxis(x, range(-2 * count, -count), range(1 - 2 * count, 0, 2))
    return movement.reshape(x, (*batch, channels // block, *[n * factor for n, factor in zip(spatial, factors)]))


@lift
def pixel_unshuffle(input: Node, downscale_factor: Any) -> Node:
    """The inverse of `pixel_shuffle`."""
    op = "torch.pixel_unshuffle"
    x, factors, channel = _factors(input, downscale_factor, op, "downscale_factor")
    *batch, channels = x.shape[: channel + 1]
    count, coarse = len(factors), []
    for axis, factor in enumerate(factors, channel + 1):
        rule = "{}: axis {} of extent {} must be a multiple of the factor {}"
        x = require(x, dims.equal(x.shape[axis] % factor, 0), rule, op, axis, x.shape[axis], factor)
        coarse.append(x.shape[axis] // factor)
    x = movement.reshape(x, (*batch, channels, *[extent for pair in zip(coarse, factors) for extent in pair]))
    x = ops.moveaxis(x, range(1 - 2 * count, 0, 2), range(-2 * count, -count))
    return movement.reshape(x, (*batch, channels * dims.product(factors), *coarse))


def _sizes(op: str, default_count: int, kernel_size: Any, **others: Any) -> tuple[list[Extent], dict[str, Any]]:
    given = {name: nested(value, op, name) for name, value in {"kernel_size": kernel_size, **others}.items()}
    count = max([len(value) for value in given.values() if isinstance(value, list) and value], default=default_count)
    sizes = {name: per_axis(value, count, op, name) for name, value in given.items()}
    return sizes.pop("kernel_size"), sizes


def _swap_last(x: Node, count: int) -> Node:
    """The last `count` axes exchanged with the `count` before them."""
    return ops.moveaxis(x, range(-count, 0), range(-2 * count, -count))


def _factors(x: Node, given: Any, op: str, name: str) -> tuple[Node, list[Extent], int]:
    """`x` under the rules for its factors, the factors, and the channel axis."""
    given = nested(given, op, name)
    factors = per_axis(given, len(given) if isinstance(given, list) and given else 2, op, name)
    if x.ndim <= len(factors):
        raise ShapeError(f"{op}: {len(factors)} spatial axes and a channel axis do not fit shape {x.shape}")
    x = require(x, dims.both(*[dims.less(0, n) for n in factors]), "{}: {} {} must be positive", op, name, given)
    return x, [dims.maximum(factor, 1) for factor in factors], x.ndim - len(factors) - 1


def _checked_widths(x: Node, axis: int, before: Extent, after: Extent, mode: str) -> Node:
    extent, wider = x.shape[axis], dims.maximum(before, after)
    if mode == "circular":
        widest = extent + dims.minimum(before, 0) + dims.minimum(after, 0)
    else:
        widest = extent - 1 if mode == "reflect" else wider
    rule = "torch.pad: mode {!r} can add at most {} cells on each side of axis {} of extent {}, not {}"
    return require(x, dims.at_least(widest, wider), rule, mode, widest, axis, extent, (before, after))


def _converted(value: Any, dtype: DType) -> Any:
    """PyTorch drops the fraction of a constant that is in range, where restride's own `pad` refuses to."""
    value = known(value)
    if value is None:
        return np.zeros((), dtype)
    if isinstance(value, Node):
        return value
    if is_integer(dtype) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return int(value)
    return bool(value) if dtype.kind == "b" else value
