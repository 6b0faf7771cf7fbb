"""Promotion, constants and the functions around the ufuncs, against NumPy. Backends have tests of their own."""

import itertools

import numpy as np
import pytest
from scalars import FLOATS, INTEGERS, REALS, assert_same, edges, pairs, ufunc, ulps

from restride import ops
from restride.frontend.numpy.checks import is_numpy_from
from restride.frontend.tensor import call

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("without_compiling")]

MIXED = ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "complex64"]
SCALARS = [True, 2, -1, 300, 2**70, 0.5, np.float32(2), np.uint8(4)]


def agrees(ours, theirs, *operands, **options):
    """Whether we took the call. If so, it gave NumPy's values or raised NumPy's error."""
    try:
        expected = theirs(*operands, **options)
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises((type(error), ops.UnsupportedError)):
            ours(*operands, **options)
        return True
    try:
        actual = ours(*operands, **options).compute()
    except ops.UnsupportedError:
        return False
    if theirs in (np.power, np.float_power) and expected.dtype.kind in "fc":
        assert actual.dtype == expected.dtype
        assert expected.dtype.kind == "c" or ulps(actual, expected.astype(np.longdouble)).max() <= 4, operands
    else:
        assert_same(actual, expected, operands, zeros=theirs not in (np.fmax, np.fmin))
    return True


@pytest.mark.parametrize("name", sorted(ops.UFUNCS - {"erf"}))
def test_promotion_and_values_are_numpys(name):
    theirs = getattr(np, name)
    if theirs.nin == 1:
        cases = [(edges(dtype),) for dtype in (*REALS, "complex64")]
    else:
        cases = [pairs(edges(a), edges(b)) for a, b in itertools.combinations_with_replacement(MIXED, 2)]
        for array, number in itertools.product(map(edges, ("uint8", "int64", "float32")), SCALARS):
            cases += [(array, number), (number, array)]
    for operands in cases:
        if not agrees(lambda *args: ufunc(name, *args), theirs, *operands):
            kinds = {np.asarray(operand).dtype.kind for operand in operands}
            assert "c" in kinds or "O" in kinds or (name in ("power", "reciprocal") and "f" not in kinds), operands


def test_dtype_picks_the_loop():
    x = edges("uint8")
    for name, dtype in itertools.product(("add", "divide", "less", "power"), ("float32", "int16", "bool")):
        assert agrees(
            lambda *args, name=name, **options: ufunc(name, *args, **options), getattr(np, name), x, 2, dtype=dtype
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_exponents(dtype):
    x = np.concatenate([edges(dtype), np.random.default_rng(0).normal(0, 3, 5000).astype(dtype)])
    for exponent in (2, 0.5, -1) if is_numpy_from(2, 3) else (2, -1):  # before that, only `**` takes a root
        assert_same(ufunc("power", x, exponent).compute(), x**exponent)
    for values in (x, x.astype("float16")):
        assert agrees(lambda *args: ufunc("power", *args), np.power, values, 0.5)
    for exponent in (0, 1, 3, 4.0, 5, -2, -3, 31, -0.5):
        assert ulps(ufunc("power", x, exponent).compute(), x.astype(np.longdouble) ** exponent).max() <= 4, exponent


def test_integer_powers_raise_as_numpy_does():
    x = np.arange(4)
    with pytest.raises(ValueError, match="negative integer powers"):
        ufunc("power", x, -1)
    with pytest.raises(ops.UnsupportedError, match="signed"):
        ufunc("power", x, x)


@pytest.mark.parametrize("dtype", ["datetime64[s]", "U3", object])
def test_other_dtypes_are_unsupported(dtype):
    x = np.zeros(3, dtype)
    for attempt in (lambda: ufunc("less", x, x), lambda: call(ops.max, x), lambda: call(ops.where, True, x, x)):
        with pytest.raises(ops.UnsupportedError):
            attempt()


def test_where():
    condition = np.array([[0.0], [np.nan]])
    for a, b in itertools.product([*[edges(dtype)[:2] for dtype in MIXED], True, 2, 300, 0.1], repeat=2):
        assert agrees(lambda *args: call(ops.where, *args), np.where, condition, a, b)


@pytest.mark.parametrize("dtype", ["int16", "uint8", "float16", "float32", "float64", "complex128"])
def test_round_nan_to_num_and_parts(dtype):
    x = np.concatenate([edges(dtype), np.random.default_rng(0).uniform(0, 200, 99).astype(dtype)])
    for decimals in (0, 1, 3, 25, -1, -2):
        assert_same(call(ops.round, x, decimals).compute(), np.round(x, decimals), decimals)
    for options in ({}, {"nan": np.inf, "posinf": 5, "neginf": -1.5}):
        assert_same(call(ops.nan_to_num, x, **options).compute(), np.nan_to_num(x, **options))
    assert_same(call(ops.real, x).compute(), x.real)
    assert_same(call(ops.imag, x).compute(), x.imag)


def test_view():
    dtypes = [*INTEGERS[1:5], *FLOATS[1:], "complex64", "complex128"]
    data = np.random.default_rng(0).integers(0, 256, (2, 32), np.uint8)
    for source, target in itertools.product(dtypes, repeat=2):
        x = data.view(source)
        for part in (x, x[:, :1].copy(), x[0, 0, ...]):
            try:
                expected = part.view(target)
            except ValueError:
                with pytest.raises(ValueError, match="view"):
                    call(ops.view, part, target)
            else:
                actual = call(ops.view, part, target).compute()
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                assert actual.tobytes() == expected.tobytes(), (source, target)
