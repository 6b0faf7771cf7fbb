"""The frameworks' own operator tests, and results recorded by running the frameworks."""

import json
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same
from samples import counting

import restride as rs
from restride import dialects
from restride.dialects import acl, megengine, mnn, onnx, onnxruntime, paddle

DATA = Path(__file__).parents[1] / "data"
OPERATORS = json.loads((DATA / "operators.json").read_text())
RECORDED = [json.loads(line) for line in (DATA / "recorded.jsonl").read_text().splitlines()]
REFUSALS = (rs.ShapeError, np.exceptions.AxisError, IndexError, TypeError)


def rows_of(*names):
    rows = enumerate(RECORDED, 1)
    return [pytest.param(row, id=f"{row['dialect']}-{line}") for line, row in rows if row["dialect"] in names]


def ways_to_call(function, x, args, index_dtype):
    """On arrays, with every extent unknown, and with every list of indices known only at run time."""
    arrays = {name: np.array(value, index_dtype) for name, value in args.items() if isinstance(value, list)}
    yield lambda: function(x, **args)
    yield lambda: function(x, **args | arrays)
    yield lambda: function(rs.input([None] * x.ndim, x.dtype, "x"), **args).compute(x=x)
    yield lambda: rs.fuse(lambda x, arrays: function(x, **args | arrays))(x, arrays)


@pytest.mark.parametrize("row", rows_of("paddle", "onnxruntime", "tensorflow", "megengine"))
def test_recorded_row(row):
    function = getattr(getattr(dialects, row["dialect"]), row["op"])
    x = counting(row["shape"], row["dtype"])
    for call in ways_to_call(function, x, row["args"], row.get("index_dtype", "int64")):
        if row.get("error"):
            with pytest.raises(REFUSALS):
                call()
        else:
            assert_same(call(), np.array(row["out"]).astype(x.dtype).reshape(row["out_shape"]))


@pytest.mark.parametrize("row", [row for row in rows_of("onnxruntime") if "out" in row.values[0]])
def test_onnx_follows_the_specification(row):
    result = onnx.slice(counting(row["shape"], row["dtype"]), **row["args"])
    assert list(result.shape) == row.get("spec_out_shape", row["out_shape"])
    if list(result.shape) == row["out_shape"]:
        assert result.ravel().tolist() == row["out"]


@pytest.mark.parametrize("row", rows_of("mnn"))
def test_recorded_mnn_row(row):
    x = mnn.const(counting(row["shape"], row["dtype"]), row["data_format"])
    results, several = getattr(mnn, row["op"])(x, **row["args"]), row["op"] in ("split", "unstack")
    results = results if several else [results]
    if row.get("error"):
        assert results
        assert all(result.info is None and result.reason and result.read() is None for result in results)
        return
    shapes, values = (row[key] if several else [row[key]] for key in ("out_shape", "out"))
    assert [result.info.dim for result in results] == shapes
    for result, shape, flat in zip(results, shapes, values):
        if 0 in shape:
            assert result.read() is None
        else:
            assert_same(result.read(), np.array(flat, row["dtype"]).reshape(shape))


@pytest.mark.parametrize("case", OPERATORS["paddle.strided_slice"])
def test_paddle_operator_case(case):
    x, args = counting(case["shape"], "float64"), [case[name] for name in ("axes", "starts", "ends", "strides")]
    key = [slice(None)] * x.ndim
    for axis, *bounds in zip(*args):
        key[axis] = slice(*bounds)
    result, pullback = rs.vjp(lambda x: paddle.strided_slice(x, *args), x)
    scattered = np.zeros_like(x)
    scattered[tuple(key)] = -result
    assert_same(result, x[tuple(key)])
    assert_same(pullback(-result)[0], scattered)
    assert pullback.explain(result).passes == 1


@pytest.mark.parametrize("case", OPERATORS["onnxruntime.dynamic_slice"])
def test_onnxruntime_operator_case(case):
    x = np.array(case["data"], case["dtype"]).reshape(case["shape"])
    indices = [np.array(case[name], case["index_dtype"]) for name in ("starts", "ends", "axes") if name in case]
    expected = np.array(case["out"], x.dtype).reshape(case["out_shape"])
    assert_same(onnxruntime.dynamic_slice(x, *indices), expected)
    assert_same(rs.fuse(onnxruntime.dynamic_slice)(x, *indices), expected)


@pytest.mark.parametrize(
    ("case", "why"), list(zip(OPERATORS["acl.validate"], ["rank 5", "not be 0", "ends", "empty", ""]))
)
def test_acl_validation_case(case, why):
    status = acl.validate(*[case[name] for name in ("shape", "dtype", "starts", "ends", "strides")])
    assert bool(status) == case["valid"]
    assert status.shape == (5, 2) if status else why in status.reason


@pytest.mark.parametrize("case", OPERATORS["megengine.sliding_window_transpose"])
@pytest.mark.opencl_cases(0)
def test_megengine_operator_case(case, backend):
    x = np.array(case["data"], case["dtype"]).reshape(case["shape"])
    expected = np.array(case["out"], x.dtype).reshape(case["out_shape"])
    assert_same(megengine.sliding_window_transpose(x, **case["args"]), expected)
