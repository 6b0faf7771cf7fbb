"""Running totals: ONNX's CumSum where that rounds as the graph does, and otherwise its Scan."""

import onnx

from restride._support.dtypes import FLOAT32, FLOAT64, INT64
from restride.graph import Scan
from restride.targets.onnx import scalars
from restride.targets.onnx.builder import Value, element_type
from restride.targets.onnx.movement import padded, sliced
from restride.targets.onnx.writer import Writer


def scanned(writer: Writer, node: Scan) -> Value:
    builder, x, axis = writer.builder, writer.value(node.x), node.axis
    if node.op == "add" and node.dtype in (FLOAT32, FLOAT64):
        return writer.op("CumSum", x, writer.constant(axis))
    if node.op == "add" and node.dtype.kind in "iu":
        return builder.cast(writer.op("CumSum", builder.cast(x, INT64), writer.constant(axis)), node.dtype)
    # ONNX Runtime's Scan crashes on an empty array, so every axis gets the identity before it.
    identity = writer.constant(node.identity, node.dtype)
    for each in range(node.ndim):
        x = padded(writer, x, node.ndim, each, (1, 0), "constant", identity)
    start = writer.op("Gather", x, writer.constant(0), axis=axis)
    totals = builder.scan(start, x, _step(writer, node), axis)
    for each, extent in enumerate(node.shape):
        totals = sliced(writer, totals, each, 1, extent)
    return totals


def _step(writer: Writer, node: Scan) -> onnx.GraphProto:
    """From a total and a term to the next total, which it gives twice: to carry on, and as a result."""
    inner = writer.builder.nested()
    inputs = [Value(inner.fresh_name(name), node.dtype) for name in ("total", "term")]
    total = scalars.apply(inner, node.op, inputs)
    outputs = [total, inner.renamed(total)]
    return onnx.helper.make_graph(
        inner.nodes_behind(outputs),
        inner.fresh_name("step"),
        *[
            [
                onnx.helper.make_tensor_value_info(x.name, element_type(x.dtype), [None] * (node.ndim - 1))
                for x in values
            ]
            for values in (inputs, outputs)
        ],
    )
