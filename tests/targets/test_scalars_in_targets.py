"""Every scalar operation, reduction and scan in JAX, ONNX Runtime and Dask, against NumPy."""

import dask.array
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scalars import assert_same, edges, pairs, ufunc

import restride as rs
from restride import ops
from restride.frontend.tensor import call
from restride.graph.scalars import SCALARS
from restride.graph.scans import SCANNING
from restride.onnx import export
from restride.runtime import Segment
from restride.targets.torch import aten

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("without_compiling")]

DTYPES = ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
REDUCTIONS = ["sum", "mean", "std", "min", "max", "argmin", "argmax", "any", "all"]


def in_onnx(function, *arrays):
    inputs = [rs.input([None] * array.ndim, array.dtype, f"x{n}") for n, array in enumerate(arrays)]
    model = export(function(*inputs))
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {f"x{n}": array for n, array in enumerate(arrays)})


def in_jax(function, *arrays):
    with jax.enable_x64(True):
        return jax.jit(rs.fuse(function))(*arrays)


# JAX compiles slowly, so it takes most dtypes only with --large.
in_each_target = pytest.mark.parametrize(
    ("run", "dtype"),
    [(in_onnx, dtype) for dtype in DTYPES]
    + [pytest.param(in_jax, d, marks=[] if d in ("int8", "float32") else pytest.mark.large) for d in DTYPES],
)


def assert_near(actual, expected, name):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind != "f":
        return assert_same(actual, expected, name)
    info = np.finfo(expected.dtype)
    np.testing.assert_allclose(actual, expected, 16 * info.eps, 2 * info.tiny, err_msg=name)


@in_each_target
def test_scalar_operations(run, dtype):
    values = edges(dtype)
    if values.dtype.kind == "f":  # both runtimes have limits of their own at the ends of the range
        info = np.finfo(dtype)
        values = values[~np.isin(np.abs(values), [info.max, info.tiny, info.smallest_subnormal])]
    names = [name for name, row in SCALARS.items() if name in ops.UFUNCS and values.dtype.kind in row.kinds]
    if (run, dtype) == (in_onnx, "float64"):
        names.remove("erf")

    def function(a, b):
        # Inside a function of nodes, NumPy's promotion holds for JAX's tracers too.
        return call(lambda *nodes: [ops.ufunc(name, *nodes[: SCALARS[name].arity]) for name in names], a, b)

    a, b = pairs(values, values)
    for name, actual in zip(names, run(function, a, b)):
        expected = SCALARS[name].reference(*(a, b)[: SCALARS[name].arity])
        if (
            run is in_onnx
            and name not in ("maximum", "minimum")
            and not (SCALARS[name].costly and SCALARS[name].kinds == "f")
        ):
            assert_same(actual, expected, name)
        assert_near(actual, expected, name)


@in_each_target
def test_reductions(run, dtype):
    rng = np.random.default_rng(0)
    x = rng.choice(edges(dtype), (5, 37)) if np.dtype(dtype).kind != "f" else rng.integers(0, 9, (5, 37)).astype(dtype)
    if x.dtype.kind == "f":
        x[1, 20], x[2], x[3] = np.nan, -np.inf, np.inf
    cases = [(name, axis) for name in REDUCTIONS for axis in ([1] if name == "std" else [None, 0, 1])]
    results = run(lambda x: [call(getattr(ops, name), x, axis) for name, axis in cases], x)
    for (name, axis), actual in zip(cases, results):
        if name != "mean" or dtype != "int64":  # whose terms cancel
            assert_near(actual, np.asarray(getattr(np, name)(x, axis)), name)


def in_pytorch(function, *arrays):
    """As a trace that holds only ATen's operators."""
    inputs = [rs.input(array.shape, array.dtype, f"x{n}") for n, array in enumerate(arrays)]
    segment = Segment([result._node for result in function(*inputs)], [each._node for each in inputs])
    return [result.numpy() for result in aten.lowered(segment, [*map(torch.from_numpy, arrays), *segment.held])]


def in_dask(function, *arrays):
    chunked = [dask.array.from_array(array, (2, (1, 0, 9, array.shape[1] - 10))) for array in arrays]
    return dask.compute(*rs.fuse(function)(*chunked), scheduler="synchronous")


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        pytest.param(run, dtype, marks=[] if dtype in usual else pytest.mark.large)
        for run, usual in ((in_onnx, DTYPES), (in_pytorch, DTYPES), (in_jax, ["float32"]), (in_dask, ["float32"]))
        for dtype in DTYPES
    ],
)
def test_scans(run, dtype):
    rng, is_float = np.random.default_rng(0), np.dtype(dtype).kind == "f"
    x = rng.uniform(0.5, 1.5, (3, 21)).astype(dtype) if is_float else rng.choice(edges(dtype), (3, 21))
    x[1, 12] = np.nan if is_float else 1
    cases = [(name, axis) for name in SCANNING if "bitwise" not in name or not is_float for axis in (0, 1)]
    results = run(lambda x: [call(ops.accumulate, x, name, axis, dtype) for name, axis in cases], x)
    for (name, axis), actual in zip(cases, results, strict=True):
        compared = assert_near if run is in_pytorch else assert_same  # PyTorch's own totals are wider
        compared(np.asarray(actual), getattr(np, name).accumulate(x, axis, dtype), name)


@pytest.mark.parametrize("run", [in_onnx, in_jax, in_pytorch])
def test_scans_of_nothing(run):
    x, cases = np.zeros((0, 3), "float32"), [(name, axis) for name in ("add", "maximum") for axis in (0, 1)]
    for actual in run(lambda x: [call(ops.accumulate, x, *case) for case in cases], x):
        assert_same(actual, x)


@pytest.mark.parametrize("run", [in_onnx, in_jax, in_pytorch])
def test_a_small_product_and_its_cube_root(run):
    x, matrix = (
        np.float32([[0, 0, 0], [8, 0, 0], [-1.3, 0.2, -7], [np.inf, 1, 1]]),
        np.float32([[1, 2], [3, 4], [5, 6]]),
    )
    (actual,) = run(lambda x: [np.cbrt(x @ matrix)], x)
    assert_near(np.asarray(actual), np.cbrt(x @ matrix), "cbrt")


def test_jax_arrays_keep_their_own_dtypes():
    def function(u, n):
        return u.cumsum(0), n @ np.ones((3, 2), "float32")

    with jax.enable_x64(True):
        arrays = [jax.numpy.full((4, 3), 99, dtype) for dtype in ("uint8", "int32")]
        for actual, expected in zip(rs.fuse(function)(*arrays), function(*arrays), strict=True):
            assert_same(actual, expected)


def test_no_dask_task_of_a_scan_holds_a_whole_axis():
    totals = np.cumsum(rs.lazy(dask.array.ones(60, chunks=2))).compute()
    assert max(len(getattr(task, "dependencies", ())) for task in dict(totals.__dask_graph__()).values()) <= 2
    assert_same(totals.compute(scheduler="synchronous"), np.arange(1.0, 61))


@pytest.mark.parametrize("run", [in_onnx, in_jax])
def test_reductions_of_nothing(run):
    x, names = np.zeros((0, 3), "float32"), ["sum", "mean", "any", "all"]
    results = run(lambda x: [call(getattr(ops, name), x, 0) for name in names], x)
    for name, actual in zip(names, results):
        assert_same(actual, getattr(np, name)(x, 0), name)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_across_dask_chunks(name):
    x = np.random.default_rng(0).integers(0, 50, (19, 6)).astype("float32")
    chunked = dask.array.from_array(x, ((1,) * 10 + (0, 9), (4, 2)))
    for axis in (None, 0):
        result = call(getattr(ops, name), chunked[::-1], axis).compute()
        assert_near(
            np.asarray(result.compute(scheduler="synchronous")), np.asarray(getattr(np, name)(x[::-1], axis)), name
        )


def test_no_dask_task_holds_a_whole_axis():
    x = np.arange(400.0).reshape(20, 20)
    tensor = rs.lazy(dask.array.from_array(x, (1, 7)))
    centred = (tensor - call(ops.mean, tensor)).compute()
    assert (
        max(len(task.dependencies) for task in dict(centred.__dask_graph__()).values() if hasattr(task, "dependencies"))
        <= 16
    )
    assert_same(centred.compute(scheduler="synchronous"), x - x.mean())


def test_what_a_target_lacks_is_named():
    with pytest.raises(TypeError, match="Erf for the dtype float64"):
        export(ufunc("erf", rs.input((3,), "float64", "x")))
    with pytest.raises(TypeError, match="bits of float32"):
        export(call(ops.view, rs.input((3,), "float32", "x"), "int32"))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(rs.fuse(lambda x: call(ops.view, x, "float64")))(np.zeros(4, "float32"))
