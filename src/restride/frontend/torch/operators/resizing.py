"""The operators behind `F.interpolate`."""

from collections.abc import Callable, Sequence

import numpy as np

from restride import ops
from restride._support.dtypes import is_float
from restride.frontend.torch.operators.table import Call, UnsupportedError, extents, rule
from restride.graph import Node
from restride.ops.interpolating import interpolate, nearest_is_certain

_LONGEST_AXIS = 2**24  # whose positions float32 holds


def _check(x: Node, size: Sequence[int], scales: Sequence[float | None]) -> None:
    for extent, count, scale in zip(extents(x)[-len(size) :], size, scales or [None] * len(size)):
        if max(extent, count) > _LONGEST_AXIS:
            raise UnsupportedError("resizes an axis that is too long")
        if scale and count in (extent, 2 * extent) and scale != count / extent:
            raise UnsupportedError("has a scale that only some of PyTorch's kernels heed")


def _nearest(method: str) -> Callable[..., Node]:
    def translate(call: Call, x: Node, size: Sequence[int], *scales: float | None) -> Node:
        scales = (*scales, *[None] * len(size))[: len(size)]
        _check(x, size, scales)
        axes = zip(extents(x)[-len(size) :], size, scales)
        if not all(nearest_is_certain(method, *axis, x.dtype) for axis in axes):
            raise UnsupportedError("has a sample on the border of two cells, where PyTorch's kernels disagree")
        ratios = [count / extent for count, extent in zip(size, extents(x)[-len(size) :])]
        if any(ratio not in (1, 2, 4, 8) or scale not in (None, ratio) for ratio, scale in zip(ratios, scales)):
            return interpolate(x, size, method, scales=scales)
        for axis, ratio in enumerate(ratios, x.ndim - len(size)):  # plain movement, which fuses with anything
            x = ops.repeat(x, int(ratio), axis)
        return x

    return translate


def _filtered(method: str, *, antialias: bool = False) -> Callable[..., Node]:
    def translate(call: Call, x: Node, size: Sequence[int], align_corners: bool, *scales: float | None) -> Node:
        scales = (*scales, *[None] * len(size))[: len(size)]
        _check(x, size, scales)
        if not is_float(x.dtype) and not (x.dtype == np.uint8 and call.on_cpu):
            raise UnsupportedError("resizes integers, which is left to PyTorch")
        if (antialias or x.dtype == np.uint8) and size[-1] == 1:
            raise UnsupportedError("has a result of width 1, for which PyTorch's values follow no filter")
        return interpolate(x, size, method, align_corners=align_corners, antialias=antialias, scales=scales)

    return translate


for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    rule(f"upsample_nearest{_count}d.default")(_nearest("nearest"))
    rule(f"_upsample_nearest_exact{_count}d.default")(_nearest("nearest-exact"))
    rule(f"upsample_{_linear}{_count}d.default")(_filtered("linear"))
rule("upsample_bicubic2d.default")(_filtered("cubic"))
for _name, _method in (("bilinear", "linear"), ("bicubic", "cubic"), ("lanczos", "lanczos")):
    rule(f"_upsample_{_name}2d_aa.default")(_filtered(_method, antialias=True))
