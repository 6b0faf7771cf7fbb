"""Calls on which a rule is easily wrong, each against NumPy."""

import sys
import warnings

import numpy as np
import pytest

import restride as rs
from tests.support.differential import compare


def arguments(seed):
    x = np.float32([[-0.0, 0.6, 1.7], [0.0, -2.6, 300.6]])
    return x, np.uint8([[1, 2, 3], [4, 5, 6]]), np.int64([2**60 + 1, 2**60 + 3]), np.zeros(4, np.int64)


def function_of(source):
    *statements, last = source.split("; ")
    scope = {"np": np, "sys": sys}
    exec(f"def function(x, u, big, out): {'; '.join([*statements, f'return {last}'])}", scope)
    return scope["function"]


@pytest.mark.parametrize(
    "source",
    [
        "np.clip(x, 0.0, -0.0)",
        "np.clip(x, -0.0, 0.0)",
        "x.astype('f2').clip(-1, -0.0)",
        "x.clip(x[0, 0] * np.nan, 1)",
        "np.concatenate([x, 1.5], axis=None)",
        "np.concatenate([u, 7], axis=None)",
        "np.concatenate([big, big.astype('u8')], out=out)",
        "np.stack([big, big.astype('u8')], out=out.reshape(2, 2))",
        "np.tril(x, sys.maxsize)",
        "np.triu(x, sys.maxsize)",
        "x.clip(0, 1)",
        "x.clip(x[1, 0], x[0, 2])",
        "x.clip(5)",
        "np.sum(u, 1, out=out[:2])",
        "np.take(u, big.astype('u8') * 15, mode='clip')",
        "np.flip(x[0, 1, ...])",
        "np.fill_diagonal(u, 255)",
    ],
)
@pytest.mark.opencl_cases(4)
def test_a_rule_gives_numpys_bits(source, backend):
    function = function_of(source)
    compare(rs.fuse(function, strict=True), function, arguments, [0])


@pytest.mark.parametrize(
    "source",
    [
        "np.pad(x, -1)",
        "np.pad(x, ((1, 1), (0, -1)), 'edge')",
        "np.pad(x, 1, ['edge', 'wrap'])",
        "np.pad(x, True)",
        "np.clip(x, 5)",
        "x.clip(a_min=0, a_max=1)",
        "x.sum([0, 1])",
        "np.sum(x, 0, axis=1)",
        "x.any(initial=True)",
        "np.var(x, ddof=1, correction=1)",
        "x.argmax(1, out=x[:, 0])",
        "np.fill_diagonal(u, -1)",
        "np.putmask(u, x > 0, 300)",
        "y = u.astype('i1'); y[0] = np.int64(300); y",
        "y = u.astype('i1'); y[0, 0] = big[0]; y",
        "out[0] = x[0, 0] * np.nan; out",
        "u[x > 0] = u[:1, :1]; u",
        "np.take(x, 2**63, mode='wrap')",
        "np.concatenate([big, big], out=out, dtype=int)",
        "np.add(x, x, x, out=x)",
        "np.round(big, -1, out=out[:2])",
        "np.asarray(x, ndmin=3)",
        "x.reshape(True, 6)",
        "x.ravel('')",
        "x[0, 1] * [1, 2]",
    ],
)
def test_what_numpy_refuses_is_refused(source, without_compiling):
    function = function_of(source)
    with pytest.raises((TypeError, ValueError, OverflowError)) as expected:
        function(*arguments(0))
    with pytest.raises((expected.type, rs.FusionError)):
        rs.fuse(function, strict=True)(*arguments(0))
    compare(rs.fuse(function), function, arguments, [0])


@pytest.mark.parametrize(
    "source",
    [
        "np.sum(x, 1, out=out[:2])",
        "np.mean(u, 1, out=out[:2])",
        "np.min(big.astype('u8') * 15, out=out[0, ...])",
        "np.logical_or(u, u, out=u, where=x > 1)",
        "np.triu(x, 1.5)",
        "np.std(big, dtype='f2')",
    ],
)
def test_what_depends_on_numpys_own_steps_is_left_to_it(source, without_compiling):
    function = function_of(source)
    with warnings.catch_warnings(action="ignore"):
        compare(rs.fuse(function), function, arguments, [0])


def test_our_own_pad_still_crops():
    assert rs.pad(np.arange(4), -1).tolist() == [1, 2]
