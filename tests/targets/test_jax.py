import itertools
import random

import chains
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from restride.arrays.jax import JaxLibrary

NARROW = [dtype for dtype in chains.NUMBERS if jax.dtypes.canonicalize_dtype(dtype) == dtype]
MERGES = [chains.fold, chains.fold, chains.paste]


def assert_close(actual, expected, note=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))
    else:
        actual, expected = (
            np.asarray(actual).astype(complex),
            np.asarray(expected).astype(complex),
        )
        np.testing.assert_allclose(
            actual, expected, rtol=1e-2 if "16" in str(note) else 1e-5, atol=1e-3, err_msg=str(note)
        )


def test_arrays_in_and_out(backend):
    x = jax.device_put(jnp.arange(12, dtype=jnp.bfloat16).reshape(3, 4), jax.devices("cpu")[0])
    y = rs.pad(x, 1, "edge")
    assert isinstance(y, jax.Array)
    oracle.assert_same(y, np.pad(np.asarray(x), 1, "edge"))
    assert JaxLibrary().view(x).ctypes.data == x.unsafe_buffer_pointer()


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.large)])
def test_chains_under_jit(x64, scale):
    @settings(max_examples=8 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        dtypes, kinds = chains.NUMBERS if x64 else NARROW, chains.MOVES + MERGES * 2
        chain = chains.random_chain(random.Random(seed), dtypes, kinds, largest=2000, layouts=False)
        assert_close(jax.jit(rs.fuse(chain.apply))(chain.input), chain.expected, chain)

    with jax.enable_x64(x64):
        check()


def test_chains_with_arithmetic_agree_in_and_out_of_jit(scale):
    @settings(max_examples=5 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        kinds = [chains.arithmetic, chains.arithmetic, chains.pad, chains.join]
        chain = chains.random_chain(random.Random(seed), NARROW, kinds, largest=500, whole=True, layouts=False)
        function = rs.fuse(chain.apply)
        assert_close(jax.jit(function)(chain.input), function(jnp.asarray(chain.input)), chain)

    with rs.config(backend="numpy"):
        check()


def test_chains_under_grad_and_vmap(scale):
    @settings(max_examples=4 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng, dtype = random.Random(seed), np.dtype("float32")
        chain = chains.random_chain(rng, [dtype], chains.LINEAR, largest=1000, whole=True, layouts=False)
        function, seeds = rs.fuse(chain.apply), chains.values(rng, (2, *chain.expected.shape), dtype, True)
        pulled = jax.vmap(jax.grad(lambda x, seed: (function(x) * seed).sum()))
        found = jax.jit(pulled)(np.stack([chain.input] * 2), seeds)
        np.testing.assert_array_equal(found, [rs.vjp(function, chain.input)[1](seed)[0] for seed in seeds], repr(chain))

    with rs.config(backend="numpy"):
        check()


@pytest.mark.parametrize("reduce", ["max", "mean", "last"])
def test_gradients_of_merges_and_clip_equal_vjp(reduce):
    function = rs.fuse(lambda x: rs.fold(x.clip(1, 3), 9, 2, reduce=reduce))
    x = np.array([[0, 1, 2, 3], [2, 3, 4, 1], [3, 2, 2, 1]], np.float32)
    found = jax.jit(jax.grad(lambda x: function(x).sum()))(x)
    np.testing.assert_allclose(found, rs.vjp(function, x)[1](np.ones(9, np.float32))[0])


EXPRESSIONS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a / b,
    lambda xp, a, b: a / 255 - b,
    lambda xp, a, b: a * 2.5,
    lambda xp, a, b: a * np.float64(2) + np.ones(2),
    lambda xp, a, b: xp.concatenate([a[None], b.reshape(-1, 2)]) if a.ndim and b.ndim else a,
    lambda xp, a, b: xp.clip(a, 1.5, b),
    lambda xp, a, b: xp.rint(a),
    lambda xp, a, b: b[None] * a,
]


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.large)])
def test_dtypes_follow_jax(x64):
    with jax.enable_x64(x64), rs.config(backend="numpy"):
        arrays = [jnp.array([3, 4], dtype) for dtype in ("uint8", "int32", "float16", "bfloat16", "float32")]
        weak = [jnp.asarray(2), jnp.asarray(2.0)]
        for expression in EXPRESSIONS:
            fused = rs.fuse(lambda a, b, expression=expression: expression(np, a, b))
            for a, b in itertools.product(arrays, arrays[1:4] + weak):
                expected = jax.eval_shape(lambda a, b, expression=expression: expression(jnp, a, b), a, b)
                note = (EXPRESSIONS.index(expression), a, b)
                assert jax.eval_shape(fused, a, b).dtype == fused(a, b).dtype == expected.dtype, note


def test_64_bits_are_not_available_without_x64():
    x = jnp.arange(3)
    assert rs.astype(x, "float64").dtype == jax.jit(lambda x: rs.astype(x, "float64"))(x).dtype == np.float32


def test_the_mean_of_large_integers_is_exact_without_x64():
    x = np.array([2**31 - 1, 2**31 - 3, 123456789, -(2**31) + 1, 7], np.int32)
    restored = jax.jit(jax.vmap(lambda x: rs.fold(rs.unfold(x, 3), 5, reduce="mean")))(x[None])
    oracle.assert_same(restored[0], x)


def test_traced_positions():
    x, starts = np.arange(20.0, dtype=np.float32).reshape(4, 5), np.array([[-1, 3], [1, 1], [2**31 - 1, 0]], np.int32)
    for bounds in ("clamp", "pad"):
        found = jax.jit(lambda x, starts, bounds=bounds: rs.crops(x, starts, (2, 3), bounds=bounds))(x, starts)
        oracle.assert_same(found, oracle.crops(x, starts, (2, 3), (0, 1), bounds))
    crops = oracle.crops(x, starts, (2, 3), (0, 1), "clamp")
    found = jax.jit(lambda starts: rs.paste(crops, starts, (4, 5), reduce="last", fill=-1))(starts)
    oracle.assert_same(found, oracle.paste(crops, starts, (4, 5), (0, 1), "last", fill=-1))
    indices = np.array([[0, -1], [5, -6]], np.int32)
    oracle.assert_same(jax.vmap(lambda row: rs.take(x[0], row))(indices), jnp.take(x[0], indices))


def test_concrete_positions_are_checked_under_jit():
    with pytest.raises(IndexError, match="out of bounds"):
        jax.jit(lambda x: rs.take(x, [7]))(jnp.ones(3))


def test_a_shape_that_depends_on_a_traced_value_is_refused():
    for function in (lambda x, n: rs.slice(x, [0], [n]), rs.pad, rs.repeat, rs.unfold):
        with pytest.raises(TypeError, match="depends on a value that JAX is tracing"):
            jax.jit(function)(jnp.ones(5), 2)
    ends = jnp.array([3])
    assert jax.jit(lambda x: rs.slice(x, [0], ends))(jnp.ones(5)).shape == (3,)


def test_a_closed_over_tracer_does_not_outlive_its_trace():
    state = {}
    scaled = rs.fuse(lambda x: x * state["weight"])

    def loss(weight):
        state["weight"] = weight
        return scaled(jnp.arange(3.0)).sum() ** 2

    assert [jax.grad(loss)(weight) for weight in (1.0, 2.0)] == [18, 36]


def test_lazy_tensors_inputs_and_vjp_under_jit():
    def function(x):
        framed = rs.unfold(rs.input(("t",), "float32", "x"), 2).compute(x=x)
        total = rs.lazy(framed)[:, 0]
        total += 1
        return total.compute(), rs.vjp(lambda x: np.tile(x, 2), x)[1](jnp.ones(6))[0]

    assert [part.tolist() for part in jax.jit(function)(jnp.arange(3.0))] == [[1, 2], [2, 2, 2]]


def test_arrays_on_an_accelerator_stay_with_jax(monkeypatch):
    monkeypatch.setattr(JaxLibrary, "takes_part", lambda self, array: True)
    monkeypatch.setattr(JaxLibrary, "view", None)
    assert rs.roll(jnp.arange(3), 1).tolist() == [2, 0, 1]


def test_out_is_refused():
    with pytest.raises(TypeError, match="immutable"):
        rs.flip(jnp.ones(3), out=jnp.ones(3))
    with pytest.raises(TypeError, match="out="):
        jax.jit(lambda x: rs.flip(x, out=np.ones(3, np.float32)))(jnp.ones(3))
