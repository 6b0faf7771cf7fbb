"""Checking a model, and turning its nodes into plain Python values."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner

from restride._support.dtypes import Array
from restride.onnx.reading.operators import CHOICES, OPERATORS, Operator

STANDARD_DOMAINS = ("", "ai.onnx")


class Step(NamedTuple):
    """One node. An omitted input has the name ""."""

    kind: str
    label: str
    operator: Operator
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def checked_graph(model: Any) -> Any:
    """The model's graph with its functions inlined, provided that it is well formed and supported."""
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected an onnx.ModelProto, not a {type(model).__name__}")
    try:
        if model.functions:
            onnx.checker.check_model(_with_shapes(model))
            model = onnx.inliner.inline_local_functions(model)
        _refuse_unsupported(model)
        onnx.checker.check_model(_with_shapes(model))
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"malformed ONNX model: {error}") from error
    return model.graph


def _refuse_unsupported(model: Any) -> None:
    graph = model.graph
    kinds = {("" if node.domain in STANDARD_DOMAINS else f"{node.domain}.") + node.op_type for node in graph.node}
    if unsupported := sorted(kinds - OPERATORS.keys()):
        raise NotImplementedError(f"restride does not run the ONNX operator {', '.join(unsupported)}")
    for opset in model.opset_import:
        if opset.domain in STANDARD_DOMAINS and opset.version > onnx.defs.onnx_opset_version():
            raise NotImplementedError(f"opset {opset.version} is newer than the installed onnx package")
    for value in (*graph.input, *graph.output):
        kind = value.type.WhichOneof("value")
        if kind not in ("tensor_type", None):
            raise NotImplementedError(f"restride runs on tensors only, and {value.name!r} has a {kind}")


def _with_shapes(model: Any) -> Any:
    """A copy for the checker, which wants the ranks of inputs and the types of outputs. Runtimes do not."""
    filled = onnx.ModelProto()
    filled.CopyFrom(model)
    for value in filled.graph.output:
        value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
    for value in (*filled.graph.input, *filled.graph.output):
        value.type.tensor_type.shape.SetInParent()
    return filled


def step_of(node: Any) -> Step:
    kind = node.op_type
    label = f"{kind} node {node.name or next(iter(node.output), '')!r}"
    attributes = {item.name: _plain(onnx.helper.get_attribute_value(item)) for item in node.attribute}
    attributes.pop("consumed_inputs", None)  # a hint for in-place work in opset 1
    for name, value in attributes.items():
        options = CHOICES.get((kind, name))
        if options and value not in options:
            raise ValueError(f"{label}: {name} must be one of {', '.join(options)}, not {value!r}")
        if name in ("blocksize", "num_outputs") and value < 1:
            raise ValueError(f"{label}: {name} must be positive, not {value}")
    # The checker has no schema for DynamicSlice.
    if kind == "DynamicSlice" and (attributes or len(node.input) not in (3, 4) or len(node.output) != 1):
        raise ValueError(f"{label}: it takes data, starts, ends and optionally axes, and has one output")
    if kind == "Split":
        attributes["outputs"] = len(node.output)
    inputs = list(node.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    return Step(kind, label, OPERATORS[kind], inputs, list(node.output), attributes)


def array_of(tensor: Any) -> Array:
    """The values of a dense or sparse tensor."""
    if isinstance(tensor, onnx.TensorProto):
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError(f"the data of {tensor.name!r} is in an external file: load it with the model")
        return onnx.numpy_helper.to_array(tensor)
    values, indices = array_of(tensor.values), array_of(tensor.indices)
    dense = np.full(tuple(tensor.dims), "" if values.dtype.hasobject else 0, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value
