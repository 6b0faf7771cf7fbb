"""The derivative of each scalar operation and reduction, against finite differences and PyTorch."""

import numpy as np
import pytest
import torch
from scalars import ufunc

import restride as rs
from restride import ops
from restride.frontend.tensor import call
from restride.graph.scalars import SCALARS

pytestmark = pytest.mark.usefixtures("without_compiling")

A, B = np.array([0.3, 1.7, 2.6, -0.8, -3.1]), np.array([1.1, -0.4, 0.7, 1.9, -1.3])
POSITIVE = ("sqrt", "power", "log", "log2", "log10", "log1p")


def gradients(function, *arrays):
    """Of the sum of the result."""
    tensors = [rs.lazy(array) for array in arrays]
    result, pullback = rs.vjp(function, *tensors)
    return [gradient.compute() for gradient in pullback(np.ones(result.shape, result.dtype))]


def check_slopes(function, *arrays):
    for position, found in enumerate(gradients(function, *arrays)):
        expected = np.zeros_like(found)
        for index in np.ndindex(found.shape):
            for direction in (1, 1j) if found.dtype.kind == "c" else (1,):
                ends = []
                for step in (1e-6, -1e-6):
                    moved = [array.copy() for array in arrays]
                    moved[position][index] += step * direction
                    ends.append(function(*map(rs.lazy, moved)).compute().sum().real)
                expected[index] += (ends[0] - ends[1]) / 2e-6 / direction
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, row in SCALARS.items()
        if name in ops.UFUNCS and "f" in row.kinds and row.typing(A.dtype) == A.dtype
    ],
)
def test_each_row(name):
    check_slopes(lambda *x: ufunc(name, *x), *(np.abs(A) if name in POSITIVE else A, B)[: SCALARS[name].arity])


@pytest.mark.parametrize(
    "function",
    [
        lambda z: ufunc("absolute", z),
        lambda z: call(ops.real, z * z) * 2 + call(ops.imag, ufunc("conjugate", z) * (1 + 2j)),
        lambda z: call(ops.view, call(ops.view, z, "float64")[::-1] * np.arange(10), "complex128") * (2 - 1j),
        lambda z: call(ops.var, z),
    ],
)
def test_complex_values(function):
    check_slopes(function, A + 1j * B)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max"])
def test_reductions(name):
    check_slopes(lambda x: call(getattr(ops, name), x, 1) * np.array([2.0, -3.0]), np.stack([A, B]))


@pytest.mark.parametrize("name", ["add", "multiply", "maximum", "minimum"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scans(name, axis):
    x = np.stack([A, B, B[::-1] * 1.5, A * ([1, 0, 1, 0, 1] if name == "multiply" else 0.9)])
    check_slopes(lambda x: call(ops.accumulate, x, name, axis) * np.arange(20.0).reshape(4, 5), x)


def test_a_small_product():
    check_slopes(lambda a, b: (a @ b) * np.array([2.0, -3.0]), np.stack([A, B, A * B]), np.stack([B, A], 1))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: call(ops.max, x), torch.amax),
        (lambda x: call(ops.min, x), torch.amin),
        (np.cumprod, lambda x: x.cumprod(0)),
        (np.maximum.accumulate, lambda x: x.cummax(0).values),
        (lambda x: ufunc("absolute", x), torch.abs),
        (lambda x: ufunc("power", x, 0), lambda x: x**0),
        (lambda x: ufunc("power", x, 3), lambda x: x**3),
        (lambda x: ufunc("power", x, x * 0), lambda x: x ** (x * 0)),
        (lambda x: ufunc("power", 0.0, x + 1), lambda x: 0.0 ** (x + 1)),
        (lambda x: call(ops.detach, x) * x, lambda x: x.detach() * x),
    ],
)
def test_corners_and_ties_are_pytorchs(ours, theirs):
    x = torch.tensor([0.0, 2.0, 2.0, 0.0, 1.0, 2.0], dtype=torch.float64, requires_grad=True)
    theirs(x).sum().backward()
    np.testing.assert_allclose(gradients(ours, x.detach().numpy())[0], x.grad)
