"""Casts and reductions, with NumPy's results where ONNX Runtime's differ."""

import numpy as np

from restride._support.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float
from restride.graph import Extent, Reduce, dims
from restride.targets.onnx.builder import Builder, Value, is_text
from restride.targets.onnx.formulas import Symbol
from restride.targets.onnx.movement import padded, sliced
from restride.targets.onnx.writer import Writer


def cast(builder: Builder, x: Value, dtype: DType) -> Value:
    if is_text(x.dtype) or is_text(dtype):
        widens = dtype.kind in "OT" or (x.dtype.kind == dtype.kind and dtype.itemsize >= x.dtype.itemsize)
        if not (is_text(x.dtype) and widens):
            raise TypeError(f"export: ONNX's Cast from {x.dtype} to {dtype} would not give NumPy's text")
    elif x.dtype == FLOAT64 and dtype == np.float16:
        return _rounded_once(builder, x, dtype)
    elif any(is_float(side) and side.itemsize < 4 for side in (x.dtype, dtype)):
        x = builder.cast(x, FLOAT32)
    return builder.cast(x, dtype)


def _rounded_once(builder: Builder, x: Value, half: DType) -> Value:
    """A runtime goes through float32, which can land on a tie. Then the neighbour across that tie may be nearer."""
    op, to = builder.op, builder.cast
    single = to(to(x, FLOAT32), FLOAT64)
    limits = (builder.constant(limit, FLOAT64) for limit in (-(2.0**16), 2.0**16))  # they stand in for the infinities
    rounded = op("Clip", to(to(x, half), FLOAT64), *limits)
    across = to(to(op("Sub", op("Add", single, single), rounded), half), FLOAT64)
    nearer = op("Less", *(op("Abs", op("Sub", x, candidate)) for candidate in (across, rounded)))
    return to(op("Where", nearer, across, rounded), half)


def reduced(writer: Writer, node: Reduce) -> Value:
    # An axis that may or may not be reduced becomes two, of which the first is.
    split: list[Extent] = []
    axes = []
    for extent, kept in zip(node.x.shape, node.shape):
        terms = 1 if extent == kept else dims.where(dims.equal(kept, 1), extent, 1)
        if terms != 1:
            axes.append(len(split))
        split += [extent] if terms == 1 or kept == 1 else [terms, kept]
    x = writer.value(node.x)
    if len(split) != node.ndim:
        x = writer.reshape(x, split)
    if axes:
        x = (
            _total(writer, x, split, axes)
            if node.op == "add"
            else _extreme(Symbol(writer.builder, x), node.op, axes).value
        )
    return writer.reshape(x, node.shape) if len(split) != node.ndim else x


def _total(writer: Writer, x: Value, shape: list[Extent], axes: list[int]) -> Value:
    if is_float(x.dtype):
        return writer.op("ReduceSum", x, writer.constant(axes))
    # ONNX Runtime's ReduceSum rounds large integers and saturates. Its CumSum wraps.
    total = writer.builder.cast(x, INT64)
    for axis in axes:
        running = writer.op(
            "CumSum", padded(writer, total, len(shape), axis, (1, 0), "constant"), writer.constant(axis)
        )
        total = sliced(writer, running, axis, shape[axis], 1)
    return writer.builder.cast(total, x.dtype)


def _extreme(x: Symbol, op: str, axes: list[int]) -> Symbol:
    if x.dtype == np.uint64:  # with the top bit flipped, these are in the order of signed integers
        return _extreme(x("BitwiseXor", 2**63).cast(INT64), op, axes).cast(x.dtype)("BitwiseXor", 2**63)
    found = x("ReduceMax" if op == "maximum" else "ReduceMin", Symbol(x.builder, x.builder.constant(axes)))
    # The runtime's reductions may skip a NaN.
    return found.but(_extreme(x("IsNaN"), "maximum", axes), np.nan) if is_float(x.dtype) else found
