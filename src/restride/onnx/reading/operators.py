"""ONNX's operators, on tensors of known shape.

A function's parameters carry the names of the operator's inputs and attributes. So one function serves the opsets
in which an argument is an attribute, and those in which it is an input.
"""

import itertools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride.dialects import onnx as specification
from restride.dialects import onnxruntime
from restride.frontend import functions as rs
from restride.frontend.tensor import Tensor, lazy
from restride.onnx.reading import arithmetic, resizing

Ints = Sequence[int]


class Operator(NamedTuple):
    """`function` gets the inputs at the positions `by_value` as ints or lists of ints, and the others as tensors."""

    function: Callable[..., Any]
    by_value: Container[int] = (1, 2, 3, 4)


def _slice(data: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    return specification.slice(data, starts, ends, axes, steps)


def _pad(
    data: Tensor,
    pads: Ints | None = None,
    value: Any = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    paddings: Ints = (),
) -> Tensor:
    pads, axes = paddings if pads is None else pads, _axes(axes, data)
    _expect_length("pads", pads, 2 * len(axes))
    if value is None or (isinstance(value, Tensor) and value.size == 0):
        value = "" if data.dtype.hasobject else np.zeros((), data.dtype)
    widths = dict(zip(axes, zip(pads, pads[len(axes) :])))
    if mode != "constant":
        return rs.pad(data, widths, mode)
    # A crop may reach through the data into the border on the other side, so it comes second.
    data = rs.pad(data, {axis: [max(n, 0) for n in pair] for axis, pair in widths.items()}, constant_values=value)
    return rs.pad(data, {axis: [min(n, 0) for n in pair] for axis, pair in widths.items()}, "edge")


def _reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        if 0 in shape[data.ndim :]:
            raise ShapeError(f"a 0 in {shape} copies an extent, and shape {data.shape} has none at that position")
        shape = [extent or _shape(data)[axis] for axis, extent in enumerate(shape)]
    return data.reshape(shape)


def _split(x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> list[Tensor]:
    extent = _shape(x)[normalize_axis_index(axis, x.ndim)]
    if not split:
        if not num_outputs:
            return rs.split(x, outputs, axis)
        size = -(-extent // num_outputs)
        split = [size] * (num_outputs - 1) + [extent - size * (num_outputs - 1)]
    _expect_length("split", split, outputs)
    if min(split) < 0 or sum(split) != extent:
        raise ShapeError(f"axis {axis} of extent {extent} does not split into the sizes {list(split)}")
    return rs.split(x, list(itertools.accumulate(split))[:-1], axis)


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise np.exceptions.AxisError(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _expand(x: Tensor, shape: Ints) -> Tensor:
    pairs = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    return rs.broadcast_to(x, [extent if wanted == 1 else wanted for extent, wanted in pairs][::-1])


def _tile(x: Tensor, repeats: Any, axis: Any = None) -> Tensor:
    if axis is not None:  # opset 1 repeats one axis, and gives both numbers in the data's type
        count, position = (int(np.reshape(value, ())) for value in (repeats, axis))
        repeats = [count if other == normalize_axis_index(position, x.ndim) else 1 for other in range(x.ndim)]
    _expect_length("repeats", repeats, x.ndim)
    return rs.tile(x, repeats)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = _image_shape(x)
    channels, left = divmod(depth, blocksize**2)
    if left:
        raise ShapeError(f"the {depth} channels of shape {x.shape} must be a multiple of blocksize {blocksize} squared")
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x)
    if height % blocksize or width % blocksize:
        raise ShapeError(f"the height and width of shape {x.shape} must be multiples of blocksize {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, rows, columns)


def _col2im(
    x: Tensor, image_shape: Ints, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Tensor:
    rank = len(image_shape)
    dilations, strides, pads = dilations or [1] * rank, strides or [1] * rank, pads or [0] * (2 * rank)
    for name, values in (("block_shape", block_shape), ("dilations", dilations), ("strides", strides)):
        _expect_length(name, values, rank)
        if min(values, default=1) < 1:
            raise ShapeError(f"{name} {list(values)} must be positive")
    _expect_length("pads", pads, 2 * rank)
    padding = list(zip(pads, pads[rank:]))
    counts = [
        (size + sum(pair) - dilation * (block - 1) - 1) // stride + 1
        for size, pair, dilation, block, stride in zip(image_shape, padding, dilations, block_shape, strides)
    ]
    taps = math.prod(block_shape)
    if x.ndim != 3 or x.shape[1] % taps != 0 or min(counts, default=1) < 1 or x.shape[2] != math.prod(counts):
        raise ShapeError(
            f"an image of {list(image_shape)} holds {counts} blocks of {list(block_shape)}, so the input must have "
            f"shape (batch, channels * {taps}, {math.prod(counts)}), not {x.shape}"
        )
    x = x.reshape(x.shape[0], x.shape[1] // taps, *block_shape, *counts)
    windows = rs.moveaxis(x, list(range(2, 2 + rank)), list(range(-rank, 0)))
    return rs.fold(windows, image_shape, strides, dilation=dilations, padding=padding)


def _gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return rs.take(data, indices, normalize_axis_index(axis, data.ndim))


def _center_crop_pad(x: Tensor, shape: Ints, *, axes: Ints | None = None) -> Tensor:
    axes = _axes(axes, x)
    _expect_length("shape", shape, len(axes))
    growth = [wanted - _shape(x)[axis] for axis, wanted in zip(axes, shape)]
    before = [cells // 2 if cells > 0 else -(-cells // 2) for cells in growth]
    return _pad(x, [*before, *map(operator.sub, growth, before)], axes=axes)


def _constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    kinds = {"float": np.float32, "int": np.int64, "string": object}
    return lazy(np.asarray(value, kinds.get(name.removeprefix("value_").removesuffix("s"))))


def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Tensor:
    return rs.broadcast_to(lazy(np.zeros((), np.float32) if value is None else value).reshape(()), shape)


def _cast(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    element = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return arithmetic.cast(x, onnx.helper.tensor_dtype_to_np_dtype(element), bool(saturate), round_mode)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    def apply(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        if broadcast and axis is not None:  # before opset 7, `axis` says where the second operand lines up
            b = b.reshape(b.shape + (1,) * (a.ndim - b.ndim - normalize_axis_index(axis, a.ndim)))
        return function(*_of_one_dtype(a, b))

    return Operator(apply, ())


def _of_one_dtype(*operands: Tensor) -> tuple[Tensor, ...]:
    """ONNX never promotes. Its own check of this stops at a DynamicSlice."""
    if len({x.dtype for x in operands}) > 1:
        raise TypeError(f"the inputs must have one dtype, not {', '.join(str(x.dtype) for x in operands)}")
    return operands


def _shape(x: Tensor) -> tuple[int, ...]:
    return tuple(map(operator.index, x.shape))


def _image_shape(x: Tensor) -> tuple[int, ...]:
    if x.ndim != 4:
        raise ShapeError(f"the input must have 4 axes, not shape {x.shape}")
    return _shape(x)


def _axes(axes: Ints | None, x: Tensor) -> Ints:
    return range(x.ndim) if axes is None else normalize_axis_tuple(tuple(axes), x.ndim)


def _expect_length(name: str, values: Ints, length: int) -> None:
    if np.shape(values) != (length,):
        raise ShapeError(f"{name} {values} must have {length} entries")


OPERATORS = {
    "Add": _binary(operator.add),
    "Cast": Operator(_cast),
    "CenterCropPad": Operator(_center_crop_pad),
    "Col2Im": Operator(_col2im),
    "Concat": Operator(lambda *parts, axis=1: rs.concatenate(_of_one_dtype(*parts), axis), ()),
    "Constant": Operator(_constant),
    "ConstantOfShape": Operator(_constant_of_shape, (0,)),
    "DepthToSpace": Operator(_depth_to_space),
    "Div": _binary(arithmetic.divide),
    "DynamicSlice": Operator(onnxruntime.dynamic_slice),
    "Expand": Operator(_expand),
    "Flatten": Operator(_flatten),
    "Gather": Operator(_gather, ()),
    "Identity": Operator(lambda x: x),
    "Mul": _binary(operator.mul),
    "Pad": Operator(_pad, (1, 3)),
    "Reshape": Operator(_reshape),
    "Resize": Operator(resizing.resize),
    "Shape": Operator(lambda x, start=0, end=None: lazy(np.array(x.shape[start:end], np.int64))),
    "Size": Operator(lambda x: lazy(np.array(x.size, np.int64))),
    "Slice": Operator(_slice),
    "SpaceToDepth": Operator(_space_to_depth),
    "Split": Operator(_split),
    "Squeeze": Operator(lambda x, axes=None: rs.squeeze(x, axes)),
    "Sub": _binary(operator.sub),
    "Tile": Operator(_tile),
    "Transpose": Operator(lambda x, perm=None: rs.transpose(x, perm)),
    "Unsqueeze": Operator(lambda x, axes: rs.expand_dims(x, axes)),
}

CHOICES = {
    ("Cast", "round_mode"): ("up", "down", "nearest"),
    ("DepthToSpace", "mode"): ("DCR", "CRD"),
    ("Pad", "mode"): ("constant", "reflect", "edge", "wrap"),
    **{("Resize", name): options for name, options in resizing.CHOICES.items()},
    ("SpaceToDepth", "mode"): ("DCR", "CRD"),
}
"""The values that a string attribute may have. ONNX's checker does not look at them."""
