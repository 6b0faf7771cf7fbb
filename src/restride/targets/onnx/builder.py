"""A growing ONNX graph, which uses only the kernels that ONNX Runtime has."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx

from restride._support.dtypes import BOOL, FLOAT32, INT64, Array, DType

OPSET, IR_VERSION = 19, 9

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_HALVES = ("float16", "bfloat16")
_SHORTS = ("int16", "uint16")
_NUMBERS = ("bool", "int8", "uint8", *_SHORTS, "int32", "uint32", "int64", "uint64", *_HALVES, "float32", "float64")

# The dtypes for which an operator has no kernel, besides float8, and the dtype that carries each exactly.
_MISSING = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Neg", "Round", "Equal", "IsNaN", "ReduceSum"), _HALVES),
    **dict.fromkeys(("Max", "Min", "Pad"), (*_HALVES, *_SHORTS)),
    **dict.fromkeys(("Less", "LessOrEqual", "ScatterElements"), (*_HALVES, "bool")),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), (*_HALVES, *_SHORTS, "bool", "uint32")),
    "Expand": ("bfloat16",),
    "Where": (*_HALVES, *_SHORTS, "bool", "uint64"),
}
_CARRIERS = {"bool": np.dtype("uint8"), "uint32": INT64, "uint64": INT64, **dict.fromkeys(_SHORTS, np.dtype("int32"))}
_RESULTS = {"Equal": BOOL, "Less": BOOL, "LessOrEqual": BOOL, "IsNaN": BOOL, "Shape": INT64}


class Value(NamedTuple):
    """A named tensor in the model."""

    name: str
    dtype: DType


def is_text(dtype: DType) -> bool:
    return dtype.kind in "OTU"


def element_type(dtype: DType) -> int:
    if is_text(dtype):
        return onnx.TensorProto.STRING
    if dtype.name not in (*_NUMBERS, *_FLOAT8):
        raise TypeError(f"export: ONNX Runtime cannot compute with the dtype {dtype}")
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


class Builder:
    """Equal nodes and equal constants are made once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._serials = itertools.count()
        self._made: dict[object, Value] = {}
        self._nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def nested(self) -> "Builder":
        """One for a graph inside this one, whose names must differ from all of this one's."""
        inner = Builder(())
        inner._taken, inner._serials = self._taken, self._serials
        return inner

    def fresh_name(self, stem: str, *, numbered: bool = True) -> str:
        name = stem
        while name in self._taken or (numbered and name == stem):
            name = f"{stem}_{next(self._serials)}"
        self._taken.add(name)
        return name

    def constant(self, value: object, dtype: DType = INT64) -> Value:
        array = np.asarray(value, dtype)
        if is_text(dtype):
            array = array.astype(object)
            if stray := [item for item in array.flat if not isinstance(item, str)][:1]:
                raise TypeError(f"export: ONNX holds the dtype object as strings, and {stray[0]!r} is not one")
        key = dtype, array.shape, tuple(array.flat) if is_text(dtype) else array.tobytes()
        if key not in self._made:
            self._made[key] = Value(self.fresh_name("constant"), dtype)
            self.constants[self._made[key].name] = array
        return self._made[key]

    def op(self, kind: str, *inputs: Value, label: str = "", **attributes: object) -> Value:
        """The result of an operator. `label` names the node, which runtimes quote when it fails."""
        condition, operands = (inputs[:1], inputs[1:]) if kind == "Where" else ((), inputs)
        missing = (*_FLOAT8, *_MISSING.get(kind, ()))
        carried = [
            self.cast(x, _CARRIERS.get(x.dtype.name, FLOAT32)) if x.dtype.name in missing else x for x in operands
        ]
        result = self._node(kind, (*condition, *carried), _RESULTS.get(kind, carried[0].dtype), label, attributes)
        return result if kind in _RESULTS else self.cast(result, operands[0].dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        if element_type(x.dtype) == element_type(dtype):
            return Value(x.name, dtype)
        options = {"saturate": 0} if dtype.name in _FLOAT8 else {}
        return self._node("Cast", (x,), dtype, "", {"to": element_type(dtype), **options})

    def renamed(self, x: Value) -> Value:
        return self._node("Identity", (x,), x.dtype, "", {})

    def scan(self, start: Value, terms: Value, step: onnx.GraphProto, axis: int) -> Value:
        """What `step` gives for each of the terms along an axis, as it carries one state on from `start`."""
        label, last, results = map(self.fresh_name, ("scan", "last", "totals"))
        options = {"body": step, "num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
        self._nodes.append(onnx.helper.make_node("Scan", [start.name, terms.name], [last, results], label, **options))
        return Value(results, terms.dtype)

    def zero_unless(self, failed: Value, message: str) -> Value:
        """Zeros in the shape of `failed`, whose entries are 0 or 1. A 1 stops the run with `message`."""
        return self.op("Gather", self.constant([0]), self.cast(failed, INT64), label=message)

    def _node(
        self, kind: str, inputs: tuple[Value, ...], dtype: DType, label: str, attributes: dict[str, object]
    ) -> Value:
        names = tuple(x.name for x in inputs)
        key = kind, names, repr(attributes)
        if key not in self._made:
            name = self.fresh_name(kind.lower())
            label = self.fresh_name(label, numbered=False) if label else name
            self._nodes.append(onnx.helper.make_node(kind, names, [name], label, **attributes))
            self._made[key] = Value(name, dtype)
        return Value(self._made[key].name, dtype)

    def nodes_behind(self, values: Iterable[Value]) -> list[onnx.NodeProto]:
        """The nodes that `values` need, in order."""
        needed, kept = {value.name for value in values}, []
        for node in reversed(self._nodes):
            if node.output[-1] in needed:
                needed.update(node.input)
                kept.append(node)
        return kept[::-1]
