"""The shapes and strides of operators' results, on symbolic numbers.

A rule takes the operator's own arguments, with a `Placed` for each tensor. It must test all that the operator would
refuse, since each test leaves a guard: other sizes then get a trace of their own, in which PyTorch raises.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from restride._support.symbolic import example, fixed
from restride.frontend import layouts
from restride.frontend.torch.operators.views import clamped

Shape: TypeAlias = Sequence[int]


class Placed(NamedTuple):
    """Strides and the offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def with_axis(self, axis: int, extents: Shape, strides: Shape, start: int = 0) -> "Placed":
        """With some axes in the place of one, from its cell `start` on."""
        axis %= len(self.shape)
        shape = *self.shape[:axis], *extents, *self.shape[axis + 1 :]
        steps = *self.strides[:axis], *strides, *self.strides[axis + 1 :]
        return Placed(shape, steps, self.offset + start * self.strides[axis])

    def with_axes(self, axes: Sequence[int]) -> "Placed":
        return Placed(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)


def require(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("the sizes do not suit the rule")


def guard_order(x: Placed) -> None:
    """All that PyTorch looks at in an operand's strides, when it lays out a result or asks about contiguity."""
    for (extent, stride), (other_extent, other) in itertools.permutations(zip(x.shape, x.strides), 2):
        _ = stride > 0, stride > 1, stride < other * other_extent, stride > other * other_extent
        _ = stride < other or stride > other or extent < other_extent
    _ = len(x.strides) == 1 and (x.strides[0] > 0, x.strides[0] > 1)


def dense_like(shape: Shape, strides: Shape) -> Placed:
    """A new tensor whose axes lie in the order of the example's `strides`."""
    products = [1]
    for _, axis in sorted((stride, axis) for axis, stride in enumerate(strides) if shape[axis] != 1):
        products.append(products[-1] * shape[axis])
    by_example = {example(product): product for product in products}
    return Placed(tuple(shape), tuple([by_example[stride] for stride in strides]))


def _view(x: Placed, size: Shape, *_: object) -> Placed:
    count, given = math.prod(x.shape), math.prod([extent for extent in size if extent != -1])
    shape = tuple([count // given if extent == -1 else extent for extent in size])
    require(math.prod(shape) == count, *[extent > 0 for extent in shape])
    return Placed(shape, tuple(layouts.reshaped_strides(layouts.Layout(x.shape, x.strides, 1), shape)), x.offset)


def _transpose(x: Placed, dim0: int = 0, dim1: int = -1) -> Placed:
    axes = list(range(len(x.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return x.with_axes(axes)


def _squeeze(x: Placed, dim: int | Shape | None = None) -> Placed:
    rank = len(x.shape)
    named = range(rank) if dim is None else [axis % rank for axis in ([dim] if isinstance(dim, int) else dim)]
    return x.with_axes([axis for axis in range(rank) if axis not in named or x.shape[axis] != 1])


def _unsqueeze(x: Placed, dim: int) -> Placed:
    dim %= len(x.shape) + 1
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    return Placed((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]), x.offset)


def _expand(x: Placed, size: Shape, implicit: bool = False) -> Placed:
    for axis in range(-1, -1 - len(size), -1):
        is_new = len(x.shape) < -axis
        x = _unsqueeze(x, 0) if is_new else x
        if (is_new or size[axis] != -1) and size[axis] != x.shape[axis]:
            require(x.shape[axis] == 1)
            x = x.with_axis(axis, [size[axis]], [0])
    return x


def _slice(x: Placed, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Placed:
    first, stop, step = clamped(start, 0, x.shape[dim]), clamped(end, x.shape[dim], x.shape[dim]), fixed(step)
    return x.with_axis(dim, [(stop - first + step - 1) // step], [x.strides[dim] * step], first)


def _select(x: Placed, dim: int, index: int) -> Placed:
    require(-x.shape[dim] <= index < x.shape[dim])
    return x.with_axis(dim, [], [], index % x.shape[dim])


def _split_with_sizes(x: Placed, sizes: Shape, dim: int = 0) -> list[Placed]:
    require(sum(sizes) == x.shape[dim])
    starts = itertools.accumulate(sizes, initial=0)
    return [x.with_axis(dim, [size], [x.strides[dim]], start) for start, size in zip(starts, sizes)]


def _split(x: Placed, size: int, dim: int = 0) -> list[Placed]:
    whole = fixed((x.shape[dim] - 1) // size)
    return _split_with_sizes(x, [*[size] * whole, x.shape[dim] - whole * size], dim)


def _unfold(x: Placed, dim: int, size: int, step: int) -> Placed:
    require(fixed(size) <= x.shape[dim])
    windows = x.with_axis(dim, [(x.shape[dim] - size) // fixed(step) + 1], [x.strides[dim] * step])
    return Placed((*windows.shape, size), (*windows.strides, x.strides[dim]), x.offset)


VIEWS: dict[str, Callable[..., Placed | list[Placed]]] = {
    **dict.fromkeys(["view.default", "_unsafe_view.default", "_reshape_alias.default"], _view),
    **dict.fromkeys(["alias.default", "detach.default"], lambda x: x),
    **dict.fromkeys(["transpose.int", "t.default"], _transpose),
    **dict.fromkeys(["squeeze.default", "squeeze.dim", "squeeze.dims"], _squeeze),
    "permute.default": Placed.with_axes,
    "unsqueeze.default": _unsqueeze,
    "expand.default": _expand,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split.Tensor": _split,
    "split_with_sizes.default": _split_with_sizes,
    "unbind.int": lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    "unfold.default": _unfold,
}


def _broadcast(*arguments: object, **options: object) -> Shape:
    shapes = [x.shape[::-1] for x in (*arguments, *options.values()) if isinstance(x, Placed)]
    columns = [[extent for extent in column if extent != 1] for column in itertools.zip_longest(*shapes, fillvalue=1)]
    require(*[extent == column[0] for column in columns for extent in column])
    return [column[0] if column else 1 for column in reversed(columns)]


def _cat(tensors: Sequence[Placed], dim: int = 0) -> Shape:
    shape = list(tensors[0].shape)
    require(*[x.with_axis(dim, [], []).shape == tensors[0].with_axis(dim, [], []).shape for x in tensors])
    shape[dim] = sum([x.shape[dim] for x in tensors])
    return shape


def _padded(x: Placed, pad: Shape, value: object = None) -> Shape:
    _ = all(width <= 0 for width in pad)  # which PyTorch runs as a copy of a slice
    shape = list(x.shape)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        require(shape[-axis] + min(before, 0) + min(after, 0) > 0)
        shape[-axis] += before + after
    return shape


def _reflected(x: Placed, pad: Shape) -> Shape:
    require(*[width < x.shape[-1 - position // 2] for position, width in enumerate(pad)])
    return _padded(x, pad)


def _reduced(x: Placed, dim: int | Shape | None = None, keepdim: bool = False, **options: object) -> Shape:
    rank = len(x.shape)
    axes = [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))]
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keepdim or axis not in axes]


def _pooled(x: Placed, kernel: Shape, stride: Shape = (), padding: Shape = (0,), *others: Any) -> Shape:
    require(all(other in (False, [1], [1, 1]) for other in others))  # no dilation, and no partial windows
    grid = zip(x.shape[-2:], *[[*map(fixed, each), *each][:2] for each in (kernel, stride or kernel, padding)])
    return [*x.shape[:-2], *[(extent + 2 * p - k) // s + 1 for extent, k, s, p in grid]]


def _repeated(x: Placed, repeats: Shape) -> Shape:
    return [n * fixed(count) for n, count in zip([*[1] * (len(repeats) - len(x.shape)), *x.shape], repeats)]


def _shuffled(x: Placed, factor: int) -> Shape:
    require(fixed(x.shape[-3]) % fixed(factor) ** 2 == 0)
    return [*x.shape[:-3], x.shape[-3] // factor**2, x.shape[-2] * factor, x.shape[-1] * factor]


def _unshuffled(x: Placed, factor: int) -> Shape:
    require(x.shape[-2] % fixed(factor) == 0, x.shape[-1] % factor == 0)
    return [*x.shape[:-3], x.shape[-3] * factor**2, x.shape[-2] // factor, x.shape[-1] // factor]


_NAMED: dict[str, Callable[..., Shape]] = {
    "clone _to_copy copy fill zero flip roll tril triu masked_fill where _softmax _log_softmax cumsum": _broadcast,
    "floor_divide empty_like zeros_like ones_like full_like scalar_tensor": _broadcast,
    "empty zeros ones full": lambda size, *_, **options: size,
    "new_empty new_zeros new_ones new_full": lambda x, size, *_, **options: size,
    "arange.default": lambda end, **options: [end],
    "cat": _cat,
    "stack": lambda tensors, dim=0: _cat([_unsqueeze(x, dim) for x in tensors], dim),
    "constant_pad_nd replication_pad1d replication_pad2d replication_pad3d": _padded,
    "reflection_pad1d reflection_pad2d reflection_pad3d": _reflected,
    "sum mean amax amin argmax argmin any all max.default min.default max.dim min.dim var std": _reduced,
    "linalg_vector_norm": lambda x, order=2, *rest, **options: _reduced(x, *rest),
    "avg_pool2d max_pool2d_with_indices": _pooled,
    "repeat": _repeated,
    "pixel_shuffle": _shuffled,
    "pixel_unshuffle": _unshuffled,
}
_SHAPES = {name: rule for names, rule in _NAMED.items() for name in names.split()}


def shape_rule(operator: Any) -> Callable[..., Shape]:
    """For an operator that writes in place, or whose results are new and of one shape. Raises KeyError for others."""
    name, _, overload = str(operator).removeprefix("aten.").partition(".")
    if name.lstrip("_").startswith("upsample_") and "backward" not in name:
        return lambda x, size, *_: [*x.shape[:2], *size]
    if torch.Tag.pointwise in operator.tags:
        return _broadcast
    name = name.removesuffix("_")
    return _SHAPES.get(f"{name}.{overload}") or _SHAPES[name]
