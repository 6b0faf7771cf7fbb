"""Find the smallest slice on which the real ONNX Runtime departs from the ONNX specification."""

import functools

import numpy as np
import onnxruntime
from onnx import helper

from restride.dialects import onnx as specification
from restride.testing import conform

INPUT_NAMES = ("data", "starts", "ends", "axes", "steps")
OPSETS = {"Slice": 13, "DynamicSlice": 9}


@functools.cache
def session_for(operator, inputs):
    declared = [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs]
    result = helper.make_tensor_value_info("result", inputs[0][1], None)
    given = [name if name in dict(inputs) else "" for name in INPUT_NAMES[: INPUT_NAMES.index(inputs[-1][0]) + 1]]
    graph = helper.make_graph([helper.make_node(operator, given, ["result"])], operator, declared, [result])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSETS[operator])])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_operator(operator, *arrays):
    feeds = {name: array for name, array in zip(INPUT_NAMES, arrays) if array is not None}
    inputs = tuple((name, helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in feeds.items())
    return session_for(operator, inputs).run(None, feeds)[0]


def runtime_slice(data, starts, ends, axes=None, steps=None):
    indices = [None if values is None else np.array(values, np.int64) for values in (starts, ends, axes, steps)]
    return run_operator("Slice", data, *indices)


def main():
    try:
        conform(runtime_slice, specification.slice)
    except AssertionError as disagreement:
        print(disagreement)
    else:
        print(f"ONNX Runtime {onnxruntime.__version__} agrees with the specification on every case tried")


if __name__ == "__main__":
    main()
