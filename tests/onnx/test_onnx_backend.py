"""The ONNX backend against ONNX Runtime and NumPy, and what it refuses."""

import math
import os
import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from oracle import assert_same

import restride as rs
from restride.onnx import Backend

node = helper.make_node


def model_of(nodes, inputs, outputs=("y",), constants=None, opset=19, open_shapes=False):
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if open_shapes else array.shape
        )
        for name, array in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(
        nodes, "g", declared, list(map(helper.make_empty_tensor_value_info, outputs)), initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def by_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


class RandomGraph:
    """Each step draws a node that fits the shape which ONNX Runtime found for the graph so far."""

    def __init__(self, rng):
        self.rng, self.opset, self.nodes, self.constants = rng, rng.choice([9, 11, 13, 18, 19]), [], {}
        shape = [rng.choice([1, 2, 4, 4, 6, 7]) for _ in range(rng.choice([2, 3, 4, 4]))]
        self.x = np.arange(1, math.prod(shape) + 1).reshape(shape).astype(rng.choice(["float32", "int32", "int64"]))
        self.inputs, self.last, self.outputs = {"x": self.x}, "x", []
        for _ in range(rng.randint(2, 7)):
            if self.x.ndim and 0 < self.x.size < 3000:
                self.last = self.step(self.x.shape, rng.randrange(-self.x.ndim * (self.opset >= 11), self.x.ndim))
                self.x = by_runtime(self.model(), self.inputs)[-1]

    def model(self):
        outputs = [*self.outputs, self.last]
        return model_of(self.nodes, self.inputs, outputs, self.constants, self.opset, open_shapes=True)

    def add(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def given(self, value, dtype=np.int64):
        """A value as an initializer, an input or a Constant node."""
        array, place = np.array(value, dtype), self.rng.choice([self.constants, self.inputs, None])
        if place is None:
            return self.add("Constant", value=numpy_helper.from_array(array))
        place[name := f"c{len(self.constants) + len(self.inputs)}"] = array
        return name

    def either_form(self, kind, since, x, **arguments):
        if self.opset < since:
            return self.add(kind, x, **arguments)
        return self.add(kind, x, *map(self.given, arguments.values()))

    def step(self, shape, axis):
        rng, x, add, given, extent, rank = self.rng, self.last, self.add, self.given, shape[axis], len(shape)
        match rng.randrange(17):
            case 0:
                bounds = {"starts": [rng.randint(-extent, extent // 2)], "ends": [rng.choice([-1, 3, 2**62, -99])]}
                steps = {"steps": [rng.choice([1, 2, -1, -2])]} if self.opset >= 10 else {}
                return self.either_form("Slice", 10, x, **bounds, axes=[axis], **steps)
            case 1 if self.opset >= 11 or self.x.dtype == np.float32:
                mode = rng.choice(["constant", "edge", "reflect", *["wrap"] * (self.opset >= 19)])
                pads = [rng.randint(-(mode == "constant" and n > 2), min(n - 1, 2)) for n in shape * 2]
                if self.opset < 11:
                    return add("Pad", x, pads=pads, mode=mode, value=1.5)
                return add("Pad", x, given(pads), given(7, self.x.dtype), mode=mode)
            case 2:
                leading = add("Gather", add("Shape", x), given([axis]))
                rest = add("Div", add("Mul", add("Size", x), given([1])), leading)
                return add("Reshape", x, add("Concat", leading, rng.choice([rest, given([-1])]), axis=0))
            case 3:
                return add("Concat", x, add("Add", x, x), axis=axis)
            case 4:
                sizes = [extent // 3, extent - extent // 3]
                kept = self.either_form("Split", 13, x, split=sizes)
                self.nodes[-1].output.insert(0, f"{kept}/rest")
                self.nodes[-1].attribute.append(helper.make_attribute("axis", axis))
                self.outputs.append(f"{kept}/rest")
                return kept
            case 5:
                return self.either_form("Unsqueeze", 13, x, axes=[axis])
            case 6 if extent == 1:
                return self.either_form("Squeeze", 13, x, axes=[axis])
            case 7:
                return add("Flatten", x, axis=axis)
            case 8:
                return add("Expand", x, given([2, *[3 if n == 1 else rng.choice([1, n]) for n in shape]]))
            case 9:
                return add("Tile", x, given([rng.randint(1, 2) for _ in shape]))
            case 10 | 11 if rank == 4 and self.x.dtype == np.float32 and shape[1] % 4 == 0:
                return add(
                    "DepthToSpace", x, blocksize=2, mode=rng.choice(["DCR", "CRD"]) if self.opset >= 11 else None
                )
            case 10 | 11 if rank == 4 and self.x.dtype == np.float32 and shape[2] % 2 == shape[3] % 2 == 0:
                return add("SpaceToDepth", x, blocksize=2)
            case 12:
                indices = [[rng.randrange(-extent, extent) for _ in range(3)]]
                return add("Gather", x, given(rng.choice([indices, indices[0][0]]), np.int32), axis=axis)
            case 13 if self.opset >= 18:
                return add("CenterCropPad", x, given([rng.randint(1, 9)]), axes=[axis])
            case 14:
                return add("Cast", x, to=rng.choice([TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32]))
            case 15:
                other = add(
                    "ConstantOfShape", add("Shape", x), value=numpy_helper.from_array(np.array([-3], self.x.dtype))
                )
                return add(rng.choice(["Sub", "Mul", "Div"]), x, other)
        return add("Transpose", x, perm=rng.sample(range(rank), rank))


def test_random_graphs_equal_onnx_runtime(backend, scale):
    for seed in range({"numpy": 80, "llvm": 15}.get(backend, 1) * scale):
        graph = RandomGraph(random.Random(seed))
        model = graph.model()
        results = Backend.prepare(model).run(graph.inputs)
        for result, expected in zip(results, by_runtime(model, graph.inputs), strict=True):
            assert_same(result, expected, onnx.printer.to_text(model))


def test_neighbouring_nodes_run_as_one_pass_at_any_shape():
    nodes = [
        node("Pad", ["x", "pads"], ["padded"], mode="reflect"),
        node("Transpose", ["padded"], ["planes"], perm=[2, 0, 1]),
        node("Cast", ["planes"], ["real"], to=TensorProto.FLOAT),
        node("Div", ["real", "scale"], ["scaled"]),
        node("Shape", ["scaled"], ["channels"], end=1),
        node("Concat", ["channels", "rest"], ["shape"], axis=0),
        node("Reshape", ["scaled", "shape"], ["y"]),
    ]
    constants = {"pads": [1, 1, 0, 1, 1, 0], "scale": np.float32(255), "rest": [-1]}
    prepared = Backend.prepare(
        model_of(nodes, {"x": np.empty((1, 1, 1), np.uint8)}, ["y"], constants, open_shapes=True)
    )
    for shape in [(40, 50, 3), (9, 7, 2)]:
        x = np.random.default_rng(0).integers(0, 255, shape, np.uint8)[::-1]
        expected = np.pad(x, ((1, 1), (1, 1), (0, 0)), "reflect").transpose(2, 0, 1).astype(np.float32) / 255
        assert_same(prepared.run([x])["y"], expected.reshape(shape[2], -1))
        assert prepared.explain([x]).passes == 1


def test_conventions_that_differ_from_other_libraries():
    (depth,) = Backend.run_node(node("SpaceToDepth", ["x"], ["y"], blocksize=2), [np.arange(8).reshape(1, 2, 2, 2)])
    assert depth.ravel().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    parts = Backend.run_node(node("Split", ["x"], ["a", "b", "c"], num_outputs=3), [np.arange(7)])
    assert [part.tolist() for part in parts] == [[0, 1, 2], [3, 4, 5], [6]]
    bounds = [np.array([n]) for n in (-6, -100, 0, -1)]
    assert Backend.run_node(node("Slice", [*"xabcd"], ["y"]), [np.arange(5), *bounds]).y.tolist() == [0]


def test_squeeze_of_no_axes_follows_the_specification():
    inputs = {"x": np.zeros((1, 2, 1), np.float32)}
    model = model_of([node("Squeeze", ["x", "axes"], ["y"])], inputs, constants={"axes": np.zeros(0, np.int64)})
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output[0].type.tensor_type.shape
    assert Backend.run_model(model, inputs).y.shape == tuple(dim.dim_value for dim in inferred.dim) == (1, 2, 1)
    assert Backend.run_node(node("Squeeze", ["x", ""], ["y"]), inputs).y.shape == (2,)


X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("opset", "kind", "extra", "attributes", "expected"),
    [
        (1, "Reshape", [], {"shape": [0, 1, -1], "consumed_inputs": [0]}, X[:, None]),
        (1, "Pad", [], {"paddings": [0, 1, 0, 0], "value": 9.0}, np.pad(X, ((0, 0), (1, 0)), constant_values=9)),
        (1, "Concat", [X], {}, np.hstack([X, X])),
        (1, "Cast", [], {"to": "INT32"}, X.astype(np.int32)),
        (1, "Tile", [np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2))),
        (1, "Split", [np.float32([2])], {}, X),
        (1, "Squeeze", [], {}, X),
        (6, "Sub", [X[:, 0]], {"broadcast": 1, "axis": 0}, X - X[:, :1]),
        (6, "Mul", [X[0]], {"broadcast": 1}, X * X[0]),
        (9, "DynamicSlice", [np.int32([1]), np.int32([99])], {}, X[1:]),
        (9, "DynamicSlice", [np.int64([-2]), np.int64([-1]), np.int64([1])], {}, X[:, -2:-1]),
    ],
)
def test_older_forms(opset, kind, extra, attributes, expected):
    one = node(kind, [f"i{position}" for position in range(1 + len(extra))], ["y"], **attributes)
    assert_same(Backend.run_node(one, [X, *extra], opset_version=opset)[0], expected)


@pytest.mark.opencl_cases(0)
def test_col2im_equals_onnx_runtime(backend):
    inputs = {"x": np.arange(2 * 12 * 18, dtype=np.float32).reshape(2, 12, 18)}
    one = node("Col2Im", ["x", "image", "block"], ["y"], pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2])
    model = model_of([one], inputs, constants={"image": [5, 7], "block": [3, 2]})
    assert_same(Backend.run_model(model, inputs)[0], by_runtime(model, inputs)[0])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
@pytest.mark.opencl_cases(1)
def test_integer_division_is_exact(dtype, backend):
    rng, limits = random.Random(0), np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, limits.max, limits.max - 1, 1, 2, 3, *[-1] * (limits.min < 0)]
    numbers += [rng.randint(limits.min, limits.max) >> rng.randrange(limits.bits) for _ in range(120)]
    a, b = np.array(numbers, dtype)[:, None], np.array([n for n in numbers if n], dtype)
    exact = [[abs(m) // abs(n) * (-1 if m * n < 0 else 1) % 2**64 for n in b.tolist()] for m in numbers]
    assert_same(Backend.run_node(node("Div", ["a", "b"], ["y"]), [a, b])[0], np.array(exact, np.uint64).astype(dtype))


def test_integer_division_by_zero_raises():
    with pytest.raises(ZeroDivisionError, match="Div node 'y'"):
        Backend.run_node(node("Div", ["a", "b"], ["y"]), [np.int32([1, 2]), np.int32([1, 0])])


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_cast_to_powers_of_two(round_mode):
    x = np.outer(2.0 ** np.arange(-127, 128), [1, 1.001, 1.499, 1.5, 1.999]).astype(np.float32)
    (y,) = Backend.run_node(node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E8M0, round_mode=round_mode), [x])
    assert y.tobytes() == numpy_helper.to_float8e8m0(x, True, round_mode).tobytes()


def test_strings():
    words = np.array(["1.5", "-INF", "1e3"], object)
    assert Backend.run_node(node("Cast", ["x"], ["y"], to=TensorProto.FLOAT), [words]).y.tolist() == [1.5, -np.inf, 1e3]
    assert Backend.run_node(node("Cast", ["x"], ["y"], to=TensorProto.STRING), [np.int8([-3])]).y.tolist() == ["-3"]
    assert Backend.run_node(node("Pad", ["x", "p"], ["y"]), [np.array(["a"]), [1, 0]]).y.tolist() == ["", "a"]


def test_every_form_of_constant():
    values, indices = numpy_helper.from_array(np.float32([5]), "v"), numpy_helper.from_array(np.int64([[1, 0]]))
    for attribute, value, expected in [
        ("value_int", 3, np.int64(3)),
        ("value_ints", [3], np.int64([3])),
        ("value_float", 0.5, np.float32(0.5)),
        ("value_floats", [0.5], np.float32([0.5])),
        ("value_string", "é", np.array("é", object)),
        ("value_strings", ["a", "b"], np.array(["a", "b"], object)),
        ("sparse_value", helper.make_sparse_tensor(values, indices, [2, 2]), np.float32([[0, 0], [5, 0]])),
    ]:
        assert_same(Backend.run_node(node("Constant", [], ["y"], **{attribute: value}), [])[0], expected)


def test_inputs_by_position_by_name_and_with_defaults():
    model = model_of([node("Reshape", ["x", "shape"], ["y"])], {"x": X, "shape": np.int64([3, 2])}, ["y", "x"])
    model.graph.initializer.append(numpy_helper.from_array(np.int64([3, 2]), "shape"))
    prepared = Backend.prepare(model)
    for inputs in (X, [X], [X.tolist()], {"x": X.astype(">f4")}, [numpy_helper.from_array(X)]):
        y, same = prepared.run(inputs)
        assert_same(y, X.reshape(3, 2))
        assert_same(same, X)
        assert not np.shares_memory(same, X)
    assert prepared.run([X, [1, 6]]).y.shape == prepared.run({"x": X, "shape": np.int64([1, -1])}).y.shape == (1, 6)
    for inputs, error, message in [
        ([], TypeError, r"takes the inputs \['x'\]"),
        ({"x": X, "z": X}, TypeError, "'z'"),
        ([X.astype(float)], TypeError, "'x' was declared with dtype float32"),
        ([X.T], rs.ShapeError, r"'x' was declared with shape \(2, 3\)"),
        ([X, [4, 2]], rs.ShapeError, "Reshape node 'y'"),
    ]:
        with pytest.raises(error, match=message):
            prepared.run(inputs)


def test_a_large_table_serves_every_shape():
    table = np.arange(40_000, dtype=np.float32).reshape(-1, 4)
    model = model_of([node("Gather", ["table", "i"], ["y"])], {"i": np.int64([0])}, ["y"], {"table": table}, 13, True)
    prepared = Backend.prepare(model)
    for indices in ([3], [-1, 0, 77]):
        assert_same(prepared.run([indices]).y, table[indices])
    with pytest.raises(IndexError, match="10000"):
        prepared.run([[10_000]])


def test_local_functions_are_inlined():
    model = model_of([node("Flip", ["x"], ["y"], domain="own")], {"x": X})
    body = [node("Transpose", ["a"], ["b"])]
    model.functions.append(helper.make_function("own", "Flip", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert_same(Backend.run_model(model, [X])[0], X.T)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ([node("Relu", ["x"], ["a"]), node("Exp", ["a"], ["y"])], NotImplementedError, "Exp, Relu"),
        ([node("Pad", ["x"], ["y"], domain="com.example")], NotImplementedError, r"com\.example\.Pad"),
        ([node("Transpose", ["missing"], ["y"])], ValueError, "missing"),
        ([node("Transpose", ["x"], ["y"], perm=[0, 0])], ValueError, "Transpose"),
        ([node("Transpose", ["x"], ["y"], order=[0, 1])], ValueError, "order"),
        ([node("Identity", ["x"], ["z"])], ValueError, "'y'"),
        ([node("Concat", ["x", "x"], ["y"])], ValueError, "axis"),
        ([node("Add", ["x", "four"], ["y"])], ValueError, "Add"),
        ([node("Reshape", ["x", "four"], ["y"])], ValueError, "Reshape"),
        ([node("Pad", ["x", "four"], ["y"], mode="symmetric")], ValueError, "Pad.*mode"),
        ([node("DynamicSlice", ["x", "four"], ["y"])], ValueError, "DynamicSlice"),
        ([node("Split", ["x"], ["y", "z"], num_outputs=3)], ValueError, "Split"),
    ],
)
def test_refusals_come_at_prepare_and_name_the_cause(nodes, error, message):
    model = model_of(nodes, {"x": X}, constants={"four": [1, 1, 1, 1]})
    assert not Backend.is_compatible(model)
    with pytest.raises(error, match=message):
        Backend.prepare(model)


def test_dtypes_are_never_promoted():
    nodes = [node("DynamicSlice", ["x", "one", "one"], ["cut"]), node("Add", ["cut", "one"], ["y"])]
    with pytest.raises(TypeError, match="Add node 'y': the inputs must have one dtype"):
        Backend.prepare(model_of(nodes, {"x": X}, constants={"one": [1]}, opset=9))


def test_only_tensors_and_usable_devices():
    model = model_of([node("Identity", ["x"], ["y"])], {"x": X})
    assert Backend.is_compatible(model)
    assert [Backend.supports_device(name) for name in ("CPU", "CUDA:0", "TPU")] == [
        True,
        "cuda" in rs.backends(),
        False,
    ]
    with pytest.raises(ValueError, match="TPU"):
        Backend.prepare(model, "TPU")
    model.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, None))
    with pytest.raises(NotImplementedError, match="'x' has a sequence_type"):
        Backend.prepare(model)


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['onnx'] = None; import restride; import restride.onnx"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "restride[onnx]" in failed.stderr.splitlines()[-1]
