"""ONNX's own node tests, which the installed package generates locally, through its own runner."""

import warnings

import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests

import restride as rs
from restride.onnx import Backend

MOVEMENT = {
    *("Slice", "DynamicSlice", "Pad", "Reshape", "Transpose", "Concat", "Split", "Squeeze", "Unsqueeze", "Flatten"),
    *("Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Col2Im", "Gather", "CenterCropPad", "Shape", "Size"),
    *("Identity", "Constant", "ConstantOfShape"),
}
ARITHMETIC = {"Cast", "Add", "Sub", "Mul", "Div"}


@pytest.fixture(scope="module")
def suite():
    with warnings.catch_warnings(action="ignore"):
        return onnx.backend.test.BackendTest(Backend, __name__).test_cases["OnnxBackendNodeModelTest"]


def names_using_only(operators):
    return {
        case.name
        for case in load_model_tests(kind="node")
        if {node.op_type for node in case.model.graph.node} <= operators
        and all(value.type.HasField("tensor_type") for value in case.model.graph.input)
    }


def passed(suite, names):
    count = 0
    for name in sorted(names):
        try:
            getattr(suite(f"{name}_cpu"), f"{name}_cpu")()
        except BaseException as error:  # a skip is a failure too
            raise AssertionError(f"{name} did not pass") from error
        count += 1
    return count


def test_every_movement_case(suite):
    assert passed(suite, names_using_only(MOVEMENT)) >= 128


def test_every_case_with_casts_and_arithmetic(suite):
    assert passed(suite, names_using_only(MOVEMENT | ARITHMETIC) - names_using_only(MOVEMENT)) >= 110


def test_movement_cases_on_each_backend(suite, backend, scale):
    names = sorted(names_using_only(MOVEMENT))[:: 1 if scale > 1 or backend in ("numpy", "llvm") else 40]
    with rs.config(backend=backend):
        assert passed(suite, names) == len(names) > 0


def test_every_resize_case(suite):
    assert passed(suite, names_using_only({"Resize"})) >= 39
