"""ONNX's standard backend interface."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from restride.onnx.reading.prepared import PreparedModel
from restride.onnx.reading.steps import checked_graph
from restride.runtime import backends


class Backend(base.Backend):  # type: ignore[misc]
    """Runs ONNX graphs that move data, with all their nodes fused into one program."""

    __module__ = "restride.onnx"

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """True for "CPU", and for "CUDA" or "CUDA:1" where the `cuda` backend is usable."""
        found = re.fullmatch(r"(CPU|CUDA)(:\d+)?", device)
        return found is not None and (found[1] == "CPU" or "cuda" in backends())

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether `prepare` would accept the model."""
        try:
            cls.prepare(model, device, **kwargs)
        except (ArithmeticError, IndexError, NotImplementedError, TypeError, ValueError):
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Check a model, and return an object whose `run(inputs)` computes it.

        An unsupported operator raises NotImplementedError, and a malformed model ValueError.
        """
        if not cls.supports_device(device):
            raise ValueError(f"the device {device!r} is not usable here: give 'CPU', or 'CUDA' where there is a GPU")
        kind, _, ordinal = device.partition(":")
        settings = {"backend": "cuda", "device": int(ordinal or 0)} if kind == "CUDA" else {}
        return PreparedModel(checked_graph(model), settings)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, by the rules of `opset_version`, or else of the newest opset."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            fitting = [keys for keys in (names, node.input, dict.fromkeys(names)) if len(keys) == len(given)]
            if not fitting:
                raise TypeError(f"the {node.op_type} node takes the inputs {names}, and got {len(given)} arrays")
            inputs = dict(zip(fitting[0], given))
        arrays = {name: np.asarray(value) for name, value in inputs.items() if name}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype.newbyteorder("=")), a.shape)
            for name, a in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device)
