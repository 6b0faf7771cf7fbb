"""Scans on every backend, against NumPy's `accumulate`, whose bits they keep."""

import random

import chains
import numpy as np
import pytest
from fuzz import guarded, recipes_at_once, schedule_like_large_work
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same
from scalars import BFLOAT16, edges
from scalars import assert_same as assert_same_bits

import restride as rs
from restride import ops
from restride.backend.llvm import table
from restride.backend.llvm.recipe import Recipe
from restride.backend.llvm.scan_kernel import scan_source
from restride.frontend.tensor import call
from restride.ops.scanning import ACCUMULATING
from tests.support.fusing import fuse_to_new

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(37, 45)).astype(np.float32)
PICKS = RNG.integers(0, 37, 50)


def integral_image(x):
    sums = np.zeros((x.shape[0] + 1, x.shape[1] + 1), x.dtype)
    sums[1:, 1:] = x.cumsum(0).cumsum(1)
    return sums


def test_chains_with_scans(backend, scale):
    @settings(max_examples={"numpy": 60, "llvm": 12}.get(backend, 2) * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, chains.NUMBERS, [*chains.ALL, *[chains.scan] * 15], largest=8000)
        with schedule_like_large_work(rng, rng.choice([16, 32, 64])):
            assert_same(fuse_to_new(chain.apply)(guarded(rng, chain.input)), chain.expected, chain)

    check()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float16", BFLOAT16, "float32", "complex128"])
def test_every_ufunc_has_numpys_dtypes_and_edges(dtype, without_compiling):
    x = RNG.choice(edges(dtype), (50, 4))
    x[:, 0] = np.array(-0.0).astype(dtype)
    kinds = {"add": "biufcV", "multiply": "biufV", "maximum": "biufV", "minimum": "biufV"}
    for name in ACCUMULATING:
        if x.dtype.kind in kinds.get(name, "biufc" if "logical" in name else "biu"):
            found = call(ops.accumulate, x, name, 1).compute(), call(ops.accumulate, x[:, :1], name).compute()
            expected = [getattr(np, name).accumulate(*arguments) for arguments in ((x, 1), (x[:, :1],))]
            for pair in zip(found, expected):
                assert_same_bits(*pair, name, zeros=name not in ("maximum", "minimum"))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((21, 2100), 0, "float32"),  # more lanes than one row of totals holds
        ((21, 77), 1, "float32"),
        ((21, 19, 3), 1, "uint8"),
        ((1000,), 0, "float64"),
        *[
            pytest.param(shape, axis, dtype, marks=pytest.mark.large)
            for shape, axis in [((35, 70), 0), ((35, 70), 1), ((70, 3), 0), ((70, 3), 1), ((5, 9, 4), 1), ((3, 70), 1)]
            for dtype in ("bool", "int16", "float16", "float64", "complex64")
        ],
    ],
)
def test_each_walk_on_threads(shape, axis, dtype, on_llvm):
    rng = random.Random(0)
    x = guarded(rng, chains.values(rng, shape, np.dtype(dtype)))
    with schedule_like_large_work(rng, 32, reduce_block=64), rs.config(threads=3):
        assert_same(np.cumsum(rs.lazy(x), axis).compute(), np.cumsum(x, axis))


ONE_PASS = {
    "padded terms": lambda x: np.pad(x, 2, "edge").cumsum(1),
    "terms": lambda x: np.cumsum(x * x - 1, 1),
    "what reads it": lambda x: (np.cumsum(x, 0, np.float64) / np.arange(1, 38)[:, None]).astype("f4") - x,
    "from the end": lambda x: np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1],
    "joined terms": lambda x: np.concatenate([x, x[:3] * 2, x[::2]]).cumsum(0),
    "a border": lambda x: np.pad(x.cumsum(1), (1, 0)),
    "two scans joined": lambda x: np.concatenate([x.cumsum(0), x.cumprod(1)]),
    "gathered terms": lambda x: x[PICKS].cumsum(0).T,
    "a table": lambda x: X[0][(x > 0) * 7].cumsum(1),
}


@pytest.mark.parametrize("name", ONE_PASS)
@pytest.mark.opencl_cases(1)
def test_neighbours_share_its_pass(name, backend):
    function = ONE_PASS[name]
    explanation = fuse_to_new(function).explain(X)
    assert not explanation.breaks and "temporary" not in str(explanation)
    assert_same(fuse_to_new(function)(X), function(X))


@pytest.mark.parametrize(
    "function",
    [
        integral_image,
        lambda x: x.cumsum(1)[:, -1],
        lambda x: x.cumsum(0)[3::2],
        lambda x: (c := x.cumsum(1)) / c[:, -1:],
        lambda x: x[1:, 2:].T.cumsum(),
        lambda x: np.stack([x, -x], -1).cumsum(),
        lambda x: x.cumsum(0)[0],
        lambda x: x.cumsum(0).max(0),
        lambda x: x[:0].cumsum(0),
    ],
)
def test_other_readers_and_terms(function, without_compiling):
    assert_same(fuse_to_new(function)(X), function(X))


def test_a_scan_into_its_own_terms(backend):
    x = X.copy()
    np.cumsum(rs.lazy(x)[::-1], 0).compute(out=x)
    assert_same(x, np.cumsum(X[::-1], 0))


def test_a_contiguous_axis_is_scanned_in_vectors_of_rows(on_llvm, monkeypatch):
    sources = []
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(9))
    monkeypatch.setattr(table, "scan_source", lambda kernel: sources.append(scan_source(kernel)) or sources[-1])
    assert_same(np.cumsum(rs.lazy(X), 1).compute(), np.cumsum(X, 1))
    (source,) = sources
    assert "fadd <1 x" not in source and source.count("fadd <") > 4


def test_one_recipe_serves_many_sizes(on_llvm, monkeypatch):
    runs, run = [], Recipe.run
    monkeypatch.setattr(Recipe, "run", lambda self, *args: runs.append(self) or run(self, *args))
    with recipes_at_once():
        for rows, columns in RNG.integers(17, 37, (12, 2)).tolist():
            x = X[:rows, :columns].copy()
            found = np.cumsum(np.cumsum(np.pad(rs.lazy(x), (2, 1), "edge"), 0), 1).compute()
            assert_same(found, np.pad(x, (2, 1), "edge").cumsum(0).cumsum(1))
    assert len(runs) >= 9 and len(set(runs)) <= 3


def test_unknown_extents(without_compiling):
    sums = rs.fuse(integral_image)(rs.input(("h", "w"), "float32", "x"))
    for x in (X, X[:1, :5], X[:0]):
        assert_same(sums.compute(x=x), integral_image(x))
