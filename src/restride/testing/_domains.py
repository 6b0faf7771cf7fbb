"""For each dialect function, random small calls that reach its corners: most are valid, and some are refused."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from restride.dialects import acl, megengine, onnx, onnxruntime, opencv, paddle, pillow, tensorflow, torch

Draw = tuple[list[int], tuple[Any, ...]]

_INT32_EXTREMES = (2**31 - 1, -(2**31), 2**31 - 2)
_EXTREMES = (*_INT32_EXTREMES, 2**63 - 1, -(2**63), 2**63 - 2)


class Domain(NamedTuple):
    draw: Callable[[Random], Draw]
    """The input's shape and the other arguments."""
    defines: Callable[..., bool] = lambda shape, *args: True
    """False where the framework has no answer to compare: it crashes, returns garbage, or lacks an extension."""
    dtypes: Sequence[str] = ("float32", "int32")
    optional: Sequence[int] = ()
    """The positions of the lists that may be None."""
    refit: Callable[..., Sequence[int]] = lambda shape, *args: shape
    """A shape like the given one that suits the arguments."""


def _rarely(rng: Random) -> bool:
    return rng.random() < 0.04


def _shape(rng: Random, ranks: Sequence[int], largest: int = 5) -> list[int]:
    rank = rng.choice(ranks)
    return [0 if _rarely(rng) else rng.randint(1, largest if rank < 5 else 2) for _ in range(rank)]


def _ranges(rng: Random, extents: Sequence[int], extremes: Sequence[int] = _EXTREMES) -> list[list[int]]:
    """Starts, ends and steps, one entry for each extent. Half are ordered so that they select something."""
    lists: list[list[int]] = [[], [], []]
    for n in extents:
        step = 0 if _rarely(rng) else rng.choice([1, 1, 1, 2, 3, 7, -1, -1, -1, -2, -3, -7])
        bounds = [rng.choice(extremes) if rng.random() < 0.2 else rng.randint(-n - 2, n + 2) for _ in range(2)]
        if rng.random() < 0.5:
            bounds.sort(key=lambda bound: bound + n * (bound < 0), reverse=step < 0)
        for entries, value in zip(lists, [*bounds, step]):
            entries.append(value)
    if extents and _rarely(rng):
        rng.choice(lists).pop()
    return lists


def _axes(rng: Random, shape: list[int], negative: float) -> tuple[list[int], list[int]]:
    """Some axes in any order, now and then with one that is repeated or out of range, and their extents."""
    rank = len(shape)
    axes = rng.sample(range(rank), 0 if _rarely(rng) or not rank else rng.randint(1, min(rank, 3)))
    axes = [axis - rank * (rng.random() < negative) for axis in axes]
    if rng.random() < 0.08:
        axes.append(rng.randint(-rank - 1, rank))
    return axes, [shape[axis] if -rank <= axis < rank else 1 for axis in axes]


def _mask(rng: Random, entries: int) -> int:
    return rng.randrange(2 ** (entries + _rarely(rng))) if rng.random() < 0.4 else 0


def _onnx_slice(rng: Random, steps: bool = True) -> Draw:
    shape = _shape(rng, [0, *[1] * 8, *[2] * 6, 3, 3, 3, 4])
    axes, extents = _axes(rng, shape, negative=0.4)
    starts, ends, strides = _ranges(rng, extents)
    args = starts, ends, None if rng.random() < 0.2 else axes, None if rng.random() < 0.15 else strides
    return shape, args if steps else args[:3]


def _paddle_slice(rng: Random) -> Draw:
    shape = _shape(rng, [0, *[1] * 8, *[2] * 6, 3, 3, 3, 4, 5, 6, 7])
    axes, extents = _axes(rng, shape, negative=0.03)
    return shape, (axes, *_ranges(rng, extents))


def _tensorflow_slice(rng: Random) -> Draw:
    shape = _shape(rng, [0, *[1] * 6, *[2] * 6, 3, 3, 3, 4])
    count = rng.randint(0, len(shape) + 1) if rng.random() < 0.5 else len(shape)
    begin, end, strides = _ranges(rng, [*shape, 1][:count])
    ellipsis = rng.randrange(8) if _rarely(rng) else rng.choice([0, 0, 1 << rng.randint(0, count)])
    masks = _mask(rng, count), _mask(rng, count), ellipsis, _mask(rng, count), _mask(rng, count)
    return shape, (begin, end, None if rng.random() < 0.15 else strides, *masks)


def _acl_slice(rng: Random) -> Draw:
    shape = _shape(rng, [*[1] * 6, *[2] * 8, 3, 3, 3, 4, 4, 5])
    count = len(shape) if rng.random() < 0.6 else rng.randint(0, len(shape) + _rarely(rng))
    lists = _ranges(rng, [*shape[::-1], 1][:count], _INT32_EXTREMES)
    return shape, (*lists, *[_mask(rng, count) for _ in range(3)])


def _size(rng: Random, low: int, high: int) -> int | list[int]:
    """An int or a pair, now and then just below its range."""
    pair = [low - 1 if rng.random() < 0.01 else rng.choice([low, rng.randint(low, high)]) for _ in range(2)]
    return pair if rng.random() < 0.5 else pair[0]


def _pair(size: int | list[int]) -> list[int]:
    return size if isinstance(size, list) else [size, size]


def _are_pairs(*sizes: int | list[int]) -> bool:
    return all(len(_pair(size)) == 2 for size in sizes)


def _grid(rng: Random) -> tuple[Any, Any, Any, Any]:
    """A kernel, a padding, a stride and a dilation."""
    return (
        rng.choice([2, _size(rng, 1, 3), [rng.randint(1, 3), 3]]),
        _size(rng, 0, 2),
        _size(rng, 1, 3),
        _size(rng, 1, 3),
    )


def _counts(size: Any, *grid: Any) -> list[int]:
    axes = zip(*map(_pair, (size, *grid)))
    return [max((n + 2 * pad - gap * (taps - 1) - 1) // max(step, 1) + 1, 1) for n, taps, pad, step, gap in axes]


def _images(rng: Random, ranks: Sequence[int]) -> list[int]:
    return [*_shape(rng, [rng.choice(ranks) - 2], 2), *_shape(rng, [2], 6)]


def _spoiled(rng: Random, shape: Sequence[int]) -> list[int]:
    extents = list(shape)
    if rng.random() < 0.08:
        extents[rng.randrange(len(extents))] += 1
    return extents[1:] if _rarely(rng) else extents


def _megengine_windows(shape: Sequence[int], size: Any, kernel: Any, *grid: Any) -> list[int]:
    return [*shape[:2], *_counts(size, kernel, *grid), *[max(taps, 0) for taps in _pair(kernel)]]


def _megengine_transpose(rng: Random) -> Draw:
    args = [rng.randint(1, 6), rng.randint(1, 6)], *_grid(rng)
    return _spoiled(rng, _megengine_windows(_shape(rng, [2], 2), *args)), args


def _megengine_defines(shape: Sequence[int], kernel: Any, padding: Any, stride: Any, dilation: Any) -> bool:
    # A stride of 0 kills MegEngine's process, and a dilation of 0 is accepted only for want of a check.
    return _are_pairs(kernel, padding, stride, dilation) and min(*_pair(stride), *_pair(dilation)) > 0


def _megengine_transpose_defines(shape: Sequence[int], size: Any, kernel: Any, *grid: Any) -> bool:
    reads_its_buffer = len(shape) != 6 or list(shape[4:]) == _pair(kernel)
    return _are_pairs(size) and reads_its_buffer and _megengine_defines(shape, kernel, *grid)


def _torch_grid(rng: Random) -> tuple[Any, ...]:
    kernel, padding, stride, dilation = _grid(rng)
    return kernel, dilation, padding, stride


def _torch_columns(shape: Sequence[int], size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> list[int]:
    return [*shape[:-2], abs(math.prod(_pair(kernel))), math.prod(_counts(size, kernel, padding, stride, dilation))]


def _torch_fold(rng: Random) -> Draw:
    args = [rng.randint(1, 6), rng.randint(1, 6)], *_torch_grid(rng)
    *batch, rows, columns = _torch_columns(_shape(rng, [2, 3], 2), *args)
    return _spoiled(rng, [*batch, rows * rng.randint(1, 2), columns]), args


def _torch_pad(rng: Random) -> Draw:
    mode, count = rng.choice(["constant", "reflect", "replicate", "circular"]), rng.choice([1, 1, 1, 2, 2, 3])
    shape = [*_shape(rng, [0, 1] if mode == "constant" else [1, 2], 2), *_shape(rng, [count], 4)]
    widths = [rng.choice([0, 0, 1, 1, 1, 2, 3, 5, -1, -2]) for _ in range(2 * count + _rarely(rng))]
    return shape, (widths, mode, rng.choice([None, 0, -7]) if mode == "constant" or _rarely(rng) else None)


def _torch_pad_defines(shape: Sequence[int], widths: list[int], mode: str, value: Any) -> bool:
    if mode == "constant":
        return True
    pairs = list(zip(shape[::-1], widths[::2], widths[1::2]))
    garbage = mode == "circular" and any(n + min(a, 0) + min(b, 0) < max(a, b) <= n for n, a, b in pairs)
    return 1 <= len(pairs) <= 3 and len(shape) - len(pairs) in (1, 2) and 0 not in shape and not garbage


def _torch_shuffle(rng: Random, inverse: bool) -> Draw:
    factor, shape = 0 if _rarely(rng) else rng.randint(1, 3), [rng.randint(1, 3) for _ in range(rng.choice([3, 3, 4]))]
    for axis in (-2, -1) if inverse else (-3, -3):
        shape[axis] *= max(factor, 1)
    return _spoiled(rng, shape), (factor,)


def _torch_shuffle_defines(shape: Sequence[int], factor: int) -> bool:
    return 0 not in shape and factor < 2**15


def _extents(rng: Random, count: int) -> list[int]:
    """The size of a resized image, now and then an impossible one. Resizes are searched where they round nothing."""
    return [-1 if _rarely(rng) else rng.randint(1, 9) for _ in range(count)]


def _image(rng: Random) -> list[int]:
    return [rng.randint(1, 7), rng.randint(1, 7), *rng.choice([[], [], [3]])]


def _torch_nearest(rng: Random) -> Draw:
    count, mode = rng.randint(1, 3), rng.choice(["nearest", "nearest-exact"])
    return [rng.randint(1, 2), rng.randint(1, 2), *_shape(rng, [count])], (_extents(rng, count), None, mode)


_TORCH_DTYPES = ("float32", "float64")
_MEGENGINE_DTYPES = ("float32", "int32", "uint8", "bool")

DOMAINS: dict[Callable[..., Any], Domain] = {
    acl.strided_slice: Domain(_acl_slice, lambda shape, *args: len(shape) > 0, ("float32", "float16")),
    megengine.sliding_window: Domain(
        lambda rng: (_images(rng, [3, *[4] * 20]), _grid(rng)), _megengine_defines, _MEGENGINE_DTYPES
    ),
    megengine.sliding_window_transpose: Domain(
        _megengine_transpose, _megengine_transpose_defines, _MEGENGINE_DTYPES, refit=_megengine_windows
    ),
    # The specification says nothing of a scalar.
    onnx.slice: Domain(_onnx_slice, lambda shape, *args: len(shape) > 0, optional=(2, 3)),
    onnxruntime.dynamic_slice: Domain(partial(_onnx_slice, steps=False), optional=(2,)),
    onnxruntime.slice: Domain(_onnx_slice, optional=(2, 3)),
    opencv.resize: Domain(
        lambda rng: (_image(rng), (_extents(rng, 2), 0, 0, 0)),
        lambda shape, size, *rest: not any(rest),
        ("float32", "uint8"),
    ),
    # Paddle's kernels disagree with each other on a repeated axis.
    paddle.strided_slice: Domain(_paddle_slice, lambda shape, axes, *args: len(set(axes)) == len(axes)),
    pillow.resize: Domain(
        lambda rng: (_image(rng), (_extents(rng, 2), 0)), lambda shape, size, kind: kind == 0, ("uint8",)
    ),
    tensorflow.strided_slice: Domain(_tensorflow_slice, optional=(2,)),
    torch.fold: Domain(_torch_fold, lambda shape, *args: _are_pairs(*args), _TORCH_DTYPES, refit=_torch_columns),
    torch.interpolate: Domain(_torch_nearest, dtypes=_TORCH_DTYPES),
    torch.pad: Domain(_torch_pad, _torch_pad_defines, _TORCH_DTYPES),
    torch.pixel_shuffle: Domain(partial(_torch_shuffle, inverse=False), _torch_shuffle_defines),
    torch.pixel_unshuffle: Domain(partial(_torch_shuffle, inverse=True), _torch_shuffle_defines),
    torch.unfold: Domain(
        lambda rng: (_images(rng, [2, *[3, 4] * 10]), _torch_grid(rng)),
        lambda shape, *args: _are_pairs(*args),
        _TORCH_DTYPES,
    ),
}
