"""Reductions against NumPy: arguments, dtypes, errors, accuracy and gradients."""

import itertools

import numpy as np
import pytest
from scalars import assert_same

import restride as rs
from restride import ops
from restride.frontend.tensor import call

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

STATISTICS = ["sum", "mean", "var", "std"]
NAMES = [*STATISTICS, "min", "max", "argmin", "argmax", "any", "all"]


def sample(dtype, shape):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.choice(np.array([limits.min, limits.max, limits.max, 0, 3], dtype), shape)
    values = rng.integers(0, 4, shape)
    return np.asarray(values + 1j * rng.integers(0, 4, shape) if np.dtype(dtype).kind == "c" else values, dtype)


def check(name, x, tensor=None, **options):
    def ours():
        return call(getattr(ops, name), x if tensor is None else tensor, **options).compute(
            **({} if tensor is None else {"x": x})
        )

    try:
        expected = np.asarray(getattr(np, name)(x, **options))
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            ours()
        return
    actual = ours()
    if name in STATISTICS and expected.dtype.kind in "fc":
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=16 * np.finfo(expected.dtype).eps, err_msg=str(options))
    else:
        assert_same(actual, expected, options)


@pytest.mark.parametrize("name", NAMES)
def test_axes_and_errors(name, without_compiling):
    for shape, axis in itertools.product([(), (3, 1, 4), (0, 3)], [None, 0, -1, (0, -1), (), (0, 0), 3]):
        check(name, sample("float32", shape), axis=axis, keepdims=axis in (None, -1))


@pytest.mark.parametrize("name", NAMES)
def test_dtypes(name, without_compiling):
    for dtype in ["bool", "int8", "uint8", "uint16", "int32", "float16", "float64"]:
        check(name, sample(dtype, (3, 300)), axis=1)
    if name in STATISTICS:
        check(name, sample("complex64", (3, 40)), axis=1)
        check(name, sample("uint8", (3, 40)), dtype="float32")


def test_sums_wrap_in_a_given_dtype(without_compiling):
    for source, dtype in itertools.product(["bool", "int8", "uint16", "int64"], ["bool", "uint8", "int32", "uint64"]):
        check("sum", sample(source, (300,)), dtype=dtype)


@pytest.mark.parametrize("ddof", [1, 0.5, 4, 9])
def test_degrees_of_freedom(ddof, without_compiling):
    check("std", sample("float64", (3, 4)), axis=1, ddof=ddof)


@pytest.mark.parametrize("name", ["argmin", "argmax", "min", "max"])
@pytest.mark.opencl_cases(0)
def test_the_first_nan_wins(name, backend):
    x = sample("float32", (5, 257))
    x[1, [9, 200]] = x[2, 256] = np.nan
    x[3, 256], x[4, 256] = 9, -9
    check(name, x, axis=1)


@pytest.mark.parametrize("name", NAMES)
def test_unknown_extents(name, without_compiling):
    tensor = rs.input(("n", "m"), "float32", "x")
    for shape, axis in itertools.product([(3, 5), (1, 1), (0, 2)], [None, 0]):
        check(name, sample("float32", shape), tensor, axis=axis)


@pytest.mark.opencl_cases(0)
def test_variance_survives_a_large_mean(backend):
    x = (1e4 + np.random.default_rng(0).normal(size=3000)).astype("float32")
    np.testing.assert_allclose(call(ops.var, x).compute(), x.astype("float64").var(), rtol=1e-5)
