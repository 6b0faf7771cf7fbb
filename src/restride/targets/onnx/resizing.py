"""A resize as ONNX's Resize, where that has the same convention, and otherwise as gathers with constant tables."""

from restride._support.dtypes import FLOAT32
from restride.graph import Extent, Resample, Resized, dims
from restride.graph.filters import Standard
from restride.graph.resampling import spelled_out
from restride.targets.onnx.builder import Value
from restride.targets.onnx.writer import Writer


def resample(writer: Writer, node: Resample) -> Value:
    attributes = [_attributes(each) for each in node.axes] if node.dtype == FLOAT32 else [None]
    if all(attributes):
        return _with_resize(writer, node, [each for each in attributes if each])
    if dims.is_known(*[shape[each.axis] for each in node.axes for shape in (node.x.shape, node.shape)]):
        return writer.value(spelled_out(node))
    if node.picks and all(isinstance(each.filter, Standard) for each in node.axes):
        x = writer.value(node.x)
        for each in node.axes:
            x = writer.op("Gather", x, _nearest_cells(writer, each, node.x.shape[each.axis]), axis=each.axis)
        return x
    raise NotImplementedError(
        "export: ONNX's Resize has no form for this method, dtype or convention, so the resized extents must be known"
    )


def _attributes(resized: Resized) -> dict[str, object] | None:
    filter = resized.filter
    if not isinstance(filter, Standard) or filter.method not in ("linear", "cubic"):
        return None
    return {
        "mode": filter.method,
        "coordinate_transformation_mode": filter.coordinates,
        "antialias": int(filter.antialias),
        "cubic_coeff_a": -0.5,
        "exclude_outside": int(filter.antialias or filter.method == "cubic"),
    }


def _with_resize(writer: Writer, node: Resample, attributes: list[dict[str, object]]) -> Value:
    """ONNX Runtime resizes only the last two of four axes, so each axis, or pair of neighbours, is brought there."""
    x, shape, omitted = writer.value(node.x), list(node.x.shape), Value("", FLOAT32)
    pending = sorted(zip(node.axes, attributes), key=lambda item: item[0].axis)
    while pending:
        (axis, extent, _), options = pending.pop(0)
        before = [1, dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])]
        if node.ndim == 4 and axis == 2:
            before = shape.copy()
        shape[axis] = extent
        after = [*before[:2], extent, before[3]]
        if pending and axis == node.ndim - 2 and pending[0][1] == options:
            after[3] = shape[-1] = pending.pop()[0].extent
        x = x if node.ndim == 4 and axis == 2 else writer.reshape(x, before)
        x = writer.op("Resize", x, omitted, omitted, writer.extents.vector(after), label="", **options)
        x = x if after == shape else writer.reshape(x, shape)
    return x


def _nearest_cells(writer: Writer, resized: Resized, size: Extent) -> Value:
    """`(i * slope + offset) // unit`, in integers, since Resize's floats would break ties in other ways."""
    assert isinstance(resized.filter, Standard)
    count, gaps = resized.extent, dims.maximum(resized.extent - 1, 1)
    slope, offset, unit = {
        "half_pixel": (2 * size, size, 2 * count),
        "align_corners": (2 * (size - 1), gaps, 2 * gaps),
        "asymmetric": (size, 0, count),
    }[resized.filter.coordinates]
    one, index = writer.extents.one, writer.extents.iota(count)
    return writer.op("Div", writer.op("Add", writer.op("Mul", index, one(slope)), one(offset)), one(unit))
