"""A model as one fused function, traced once for each set of input shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from restride._support.dtypes import Array, DType, is_integer, native
from restride._support.errors import ShapeError
from restride.frontend.own_trace import Static
from restride.frontend.tensor import Tensor, input, lazy
from restride.frontend.traced import Traced
from restride.onnx.reading.steps import Step, array_of, step_of
from restride.runtime import Explanation, config

_COPIED_BYTES = 1 << 16


class PreparedModel(BackendRep):  # type: ignore[misc]
    """What `Backend.prepare` returns."""

    def __init__(self, graph: Any, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._steps = [step_of(node) for node in graph.node]
        self._constants = {tensor.name: array_of(tensor) for tensor in graph.initializer}
        self._constants |= {tensor.values.name: array_of(tensor) for tensor in graph.sparse_initializer}
        self._declared = {value.name: _declaration(value) for value in graph.input}
        self._required = [name for name in self._declared if name not in self._constants]
        self._outputs = [value.name for value in graph.output]
        self._results = namedtupledict("Outputs", self._outputs)
        self._deciding = _deciding_values(self._steps)
        # A trace keeps its own copy of what it closes over, so large initializers are passed as arguments.
        self._large = {name: array for name, array in self._constants.items() if array.nbytes > _COPIED_BYTES}
        self._large = {name: array for name, array in self._large.items() if name not in self._deciding}
        self._fused = Traced(self._traced)
        # Where the model alone fixes every shape, any misfit shows now.
        declared = {name: self._declared[name] for name in self._required}
        fixed = all(shape is not None and None not in shape for _, shape in declared.values())
        if fixed and self._deciding.isdisjoint(self._declared):
            self._traced({name: input(shape or (), dtype) for name, (dtype, shape) in declared.items()})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is a sequence, a mapping from names, or one array."""
        with config(**self._settings):
            outputs, divisors = self._fused(self._fed(inputs))
        for position, divisor in divisors.items():
            _refuse_zero(divisor, self._steps[position])
        return self._results(*outputs)

    def explain(self, inputs: Any) -> Explanation:
        """How `run` would run. Moves no data."""
        with config(**self._settings):
            return self._fused.explain(self._fed(inputs))

    def _fed(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(given) not in (len(self._required), len(self._declared)):
                raise TypeError(f"the model takes the inputs {self._required}, and got {len(given)} arrays")
            inputs = dict(zip(self._required if len(given) == len(self._required) else self._declared, given))
        if not set(self._required) <= inputs.keys() <= self._declared.keys():
            raise TypeError(f"the model takes the inputs {self._required}, and got {list(inputs)}")
        arrays = {name: _checked_input(name, value, *self._declared[name]) for name, value in inputs.items()}
        return {
            name: Static(array) if name in self._deciding else array for name, array in (self._large | arrays).items()
        }

    def _traced(self, inputs: dict[str, Any]) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The outputs, and the divisor of each integer division that has yet to be checked, by its step."""
        values = {name: lazy(value) for name, value in (self._constants | inputs).items()}
        divisors = {}
        for position, step in enumerate(self._steps):
            results = _applied(step, values)
            if step.kind == "Div" and is_integer(results[0].dtype):
                if step.outputs[0] in self._deciding:
                    _refuse_zero(_computed(values[step.inputs[1]]), step)
                elif 0 not in results[0].shape:
                    divisors[position] = values[step.inputs[1]].astype(bool)
            for name, result in zip(step.outputs, results, strict=True):
                values[name] = lazy(_computed(result)) if name in self._deciding else result
        return [values[name] for name in self._outputs], divisors


def _deciding_values(steps: list[Step]) -> set[str]:
    """The names whose values, and not only shapes, decide a shape. They are computed while tracing."""
    deciding: set[str] = set()
    for step in reversed(steps):
        passes_on = step.kind not in ("Shape", "Size") and not deciding.isdisjoint(step.outputs)
        deciding.update(n for i, n in enumerate(step.inputs) if n and (passes_on or i in step.operator.by_value))
    return deciding


def _applied(step: Step, values: dict[str, Tensor]) -> list[Tensor]:
    arguments = [
        None if not name else _computed(values[name]).tolist() if position in step.operator.by_value else values[name]
        for position, name in enumerate(step.inputs)
    ]
    try:
        result = step.operator.function(*arguments, **step.attributes)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"{step.label}: {error}") from error
    return result if isinstance(result, list) else [result]


def _computed(tensor: Tensor) -> Array:
    # Shape arithmetic is the host's work, whichever backend moves the data.
    with config(backend="numpy"):
        return tensor.compute()


def _refuse_zero(divisor: Array, step: Step) -> None:
    if not divisor.all():
        raise ZeroDivisionError(f"{step.label}: integer division by zero")


def _declaration(value: Any) -> tuple[DType, tuple[int | None, ...] | None]:
    """An input's dtype and shape. None stands for an unknown extent, and for an unknown rank."""
    declared = value.type.tensor_type
    if declared.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"malformed ONNX model: input {value.name!r} has the element type {declared.elem_type}")
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in declared.shape.dim
    )
    return onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), shape if declared.HasField("shape") else None


def _checked_input(name: str, value: Any, dtype: DType, shape: tuple[int | None, ...] | None) -> Array:
    array = array_of(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    untyped = not isinstance(value, onnx.TensorProto) and not hasattr(value, "dtype")
    if dtype.hasobject and array.dtype.kind in "UT":
        array = array.astype(object)
    elif untyped and not (array.size and array.dtype.kind in "fc" and dtype.kind in "biu"):
        array = np.asarray(value, dtype)
    if native(array.dtype) != dtype:
        raise TypeError(f"input {name!r} was declared with dtype {dtype}, and has dtype {array.dtype}")
    if shape is not None and (len(shape) != array.ndim or any(a not in (None, b) for a, b in zip(shape, array.shape))):
        raise ShapeError(f"input {name!r} was declared with shape {shape}, and has shape {array.shape}")
    return array
