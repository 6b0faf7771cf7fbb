"""`correlate` and `warp`, against their definitions."""

import functools
import importlib
import itertools
import random

import chains
import filter_oracle as oracle
import numpy as np
import pytest

import restride as rs
from restride.frontend import traced
from restride.frontend.log import programs

DTYPES = [*map(np.dtype, ("float32", "float32", "uint8", "uint8", "int16", "int32", "float16", "float64", "complex64"))]
TURN = np.array([[0.9, 0.3, -1.5], [-0.3, 0.9, 2.25], [0, 0, 1]])
BLUR = np.array([0.25, 0.5, 0.25])


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(0).random(shape) * 200).astype(dtype)


def drawn(rng):
    shape = [rng.choice([1, 2, 3, 4, 7, 18, 35]) for _ in range(rng.choice([1, 2, 3, 3]))]
    x = chains.as_users_hold_it(rng, noise(*shape, dtype=rng.choice(DTYPES)))
    options = {"mode": rng.choice(chains.MODES), "fill": rng.choice([0, 9])}
    return x, options | {"axis": rng.sample(range(x.ndim), rng.randint(1, x.ndim))}


def assert_close(got, expected, note=""):
    assert (got.dtype.str[1:], got.shape) == (expected.dtype.str[1:], expected.shape), note
    if got.dtype.kind in "iu":  # a tie may round either way
        assert abs(got.astype(float) - expected).max(initial=0) <= 1 and (got != expected).mean() < 0.2, note
    else:
        tolerance = 4 * np.finfo(got.dtype).eps * max(abs(expected).max(), 200) * (4 if got.itemsize > 2 else 1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=max(tolerance, 1e-10), err_msg=note)


def check_correlate(seed):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    x, options = drawn(rng)
    extents = [rng.choice([1, 2, 3, 4, 5, 12] if len(options["axis"]) < 3 else [1, 2, 3]) for _ in options["axis"]]
    weights = whole = generator.uniform(-1, 2, extents) / np.prod(extents)
    if rng.random() < 0.5:
        weights = tuple([generator.uniform(-1, 2, extent) / extent for extent in extents])
        whole = functools.reduce(np.multiply.outer, weights)
    assert_close(rs.correlate(x, weights, **options), oracle.correlate(x, whole, **options), f"seed {seed}")


def check_warp(seed):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    x, options = drawn(rng)
    count = len(options["axis"])
    options["method"] = rng.choice(["nearest", "linear", "linear", "cubic" if count < 3 else "linear"])
    size, mapping = [rng.choice([1, 5, 19]) for _ in range(count)], np.eye(count + 1)
    mapping[:-1] += generator.uniform(-0.7, 0.7, (count, count + 1)) * [*[1] * count, 9]
    mapping[-1, :-1] = generator.uniform(0, 0.02, count) * rng.randrange(2)
    coordinates = oracle.positions(mapping, size)
    got = rs.warp(x, rng.choice([mapping, coordinates]), size, **options)
    assert_close(got, oracle.warp(x, coordinates, **options), f"seed {seed}")


def test_random_arguments(backend, scale):
    for seed in range({"numpy": 40, "llvm": 2}.get(backend, 1) * scale):
        (check_warp if seed % 2 else check_correlate)(seed + 1000 * len(backend))


@pytest.mark.parametrize(
    ("dtype", "channels", "order", "key"),
    [
        (np.uint8, 3, (2, 0, 1), np.s_[::-1, :, ::-1]),
        (np.uint8, 2, (0, 1, 2), np.s_[:, ::-1]),
        *[
            pytest.param(*each, marks=pytest.mark.large)
            for each in itertools.product(
                [np.uint8, np.int16, np.float32], [2, 3, 4, 5], [(0, 1, 2), (2, 0, 1)], [..., np.s_[::-1, ::-1, ::2]]
            )
        ],
    ],
)
def test_channels_of_a_pixel_are_gathered_together(dtype, channels, order, key, on_llvm):
    photo = noise(20, 37, channels, dtype=dtype)[key]
    got = rs.warp(rs.lazy(photo), TURN, (24, 45), axis=(0, 1), mode="edge").transpose(order).compute()
    assert_close(got, oracle.warp(photo, oracle.positions(TURN, (24, 45)), (0, 1), mode="edge").transpose(order))


@pytest.mark.parametrize("mode", chains.MODES)
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_positions_that_are_far_away_or_no_numbers(mode, method, without_compiling):
    for x in (np.full(5, 3.0), np.full(5, 3, np.uint8)):
        got = rs.warp(x, [[np.nan, np.inf, -np.inf, 1e300, -1e30, 2**31]], method=method, mode=mode, fill=7)
        assert got.round(9).tolist() == {"constant": [7] * 6, "edge": [7, *[3] * 5]}.get(mode, [7, 7, 7, 3, 3, 3])


@pytest.mark.opencl_cases(0)
def test_a_singular_matrix(backend):
    x = noise(20)
    assert (rs.warp(x, [[0, 2], [0, 1]]) == x[2]).all()
    assert (rs.warp(x, [[0, 0], [0, 0]]) == 0).all()


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_nan_reaches_only_the_results_that_give_it_weight(method, without_compiling):
    x = noise(5, 6)
    x[2, 3], x[0, 1] = np.nan, np.inf
    np.testing.assert_array_equal(rs.warp(x, np.eye(3), method=method, fill=np.nan), x)


def test_axes_and_empty_arrays(without_compiling):
    x = noise(2, 5, 6, 3)
    points = np.array([[0, 4], [5, 1]])
    np.testing.assert_array_equal(rs.warp(x, points, axis=(1, 2)), x[:, [0, 4], [5, 1]])
    assert rs.warp(np.array(["a", "b"]), [[-1, 1], [0, 1]], 3, method="nearest", fill="z").tolist() == ["b", "a", "z"]
    assert rs.warp(x[:, :0], np.eye(3), (2, 2), axis=(1, 2), fill=4).tolist() == np.full((2, 2, 2, 3), 4).tolist()
    assert rs.warp(x, np.eye(3), (0, 2), mode="wrap").shape == (2, 5, 0, 2)
    assert rs.warp(x[:0], np.eye(3)).shape == rs.correlate(x[:0], BLUR, axis=0, mode="wrap").shape == (0, 5, 6, 3)
    assert rs.correlate([1, 2, 3], (1, 10)).tolist() == [10, 21, 32]
    assert rs.correlate(np.uint8([100, 200]), [-3, 2]).tolist() == [200, 100]
    assert rs.correlate(np.uint8([200, 100]), [-3, 2]).tolist() == [255, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rs.correlate(x, np.ones((2, 2, 2))), rs.ShapeError, "3 axes"),
        (lambda x: rs.correlate(x, BLUR, axis=(0, 1)), rs.ShapeError, "1 axes"),
        (lambda x: rs.correlate(x, []), rs.ShapeError, "positive extents"),
        (lambda x: rs.correlate(x, (BLUR, x)), rs.ShapeError, "1-D"),
        (lambda x: rs.correlate(x, [1j]), TypeError, "real numbers"),
        (lambda x: rs.correlate(x > 1, BLUR), TypeError, "bool"),
        (lambda x: rs.correlate(x, BLUR, mode="mirror"), ValueError, "mode must be one of"),
        (lambda x: rs.warp(x.astype(np.uint8), TURN, fill=-1), ValueError, "cannot hold"),
        (lambda x: rs.warp(x, TURN, method="area"), ValueError, "method must be one of"),
        (lambda x: rs.warp(x, np.eye(4)), rs.ShapeError, "3 axes"),
        (lambda x: rs.warp(x, 1.0), rs.ShapeError, "must be a matrix"),
        (lambda x: rs.warp(x, TURN, (-1, 2)), rs.ShapeError, "negative"),
        (lambda x: rs.warp(x, np.ones((2, 3, 3)), (3, 4)), rs.ShapeError, "not that of the coordinates"),
        (lambda x: rs.warp(x[:0], TURN, (2, 2), mode="edge"), rs.ShapeError, "empty"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(noise(4, 5))


def test_out_may_be_the_input(on_llvm):
    x = np.arange(40.0)
    assert rs.warp(x, [[-1, 39], [0, 1]], method="nearest", out=x).tolist() == [*range(39, -1, -1)]
    assert rs.correlate(x, [1, 0], out=x).tolist() == [0, *range(39, 0, -1)]


def test_new_values_make_no_new_trace(without_compiling):
    x = noise(6, 7)
    for scale in (1, 2):
        before = traced.traces_made
        got = rs.correlate(rs.warp(x, (TURN * [scale, 1, 1]).tolist()), (BLUR * scale, [1.0, scale]))
    assert traced.traces_made == before
    turned = oracle.warp(x, oracle.positions(TURN * [2, 1, 1], x.shape), (0, 1))
    assert_close(got, oracle.correlate(turned, np.outer(BLUR * 2, [1, 2]), (0, 1)))


def test_lists_under_fuse_make_one_program(without_compiling):
    fused = rs.fuse(lambda x, step: rs.correlate(rs.warp(x, [[step, 0.5], [0, 1]]), [step, 1.0]))
    assert [fused(np.arange(3.0), step).tolist() for step in (0.5, 0.25)] == [[0.5, 1.25, 2], [0.5, 0.875, 1.1875]]
    assert len(programs._programs) == 1


def test_crops_flips_and_a_resize_beside_a_warp_add_no_pass():
    warped = rs.warp(rs.lazy(noise(300, 400, 3, dtype=np.uint8))[20:-20, ::-1], TURN, axis=(0, 1))
    assert (warped[::-1, 10:200].transpose(2, 0, 1) / 255).explain().passes == 1
    assert rs.resize(warped[:, 5:], (100, 120), axis=(0, 1)).explain().passes == 1


def both(x, mode="reflect", method="linear"):
    return rs.correlate(rs.warp(x, TURN, mode=mode, method=method), (BLUR, np.arange(9.0) / 9), mode=mode)


def expected_of_both(x, mode="reflect", method="linear"):
    turned = oracle.warp(x, oracle.positions(TURN, x.shape), (0, 1), method, mode)
    return oracle.correlate(turned, np.outer(BLUR, np.arange(9.0) / 9), (0, 1), mode)


@pytest.mark.parametrize(("mode", "method"), [("constant", "cubic"), ("symmetric", "linear"), ("wrap", "nearest")])
def test_the_gradient_is_the_transpose(mode, method, without_compiling):
    x, seed = noise(4, 5, dtype=float), np.cos(noise(4, 5, dtype=float))
    _, pullback = rs.vjp(lambda x: both(x, mode, method), x)
    columns = [expected_of_both(unit.reshape(4, 5), mode, method) for unit in np.eye(20)]
    np.testing.assert_allclose(pullback(seed)[0].ravel(), [(each * seed).sum() for each in columns], atol=1e-12)


def test_unknown_extents(without_compiling):
    tensor = both(rs.input(("h", "w"), name="x"))
    for x in (noise(1, 2), noise(6, 13)):
        assert_close(tensor.compute(x=x), expected_of_both(x))
    assert tensor.compute(x=noise(0, 3)).shape == (0, 3)
    assert rs.warp(rs.input(("n",), name="x"), np.eye(2), 2, fill=5).compute(x=noise(0)).tolist() == [5, 5]


@pytest.mark.large
def test_jax_dask_and_pytorch_arrays(without_compiling):
    jax, dask, torch = (pytest.importorskip(name) for name in ("jax", "dask.array", "torch"))
    x = noise(6, 13)
    np.testing.assert_allclose(jax.jit(rs.fuse(both))(x), expected_of_both(x), atol=2e-3)
    assert_close(both(dask.from_array(x, chunks=(3, 7))).compute(), expected_of_both(x))
    tensor = torch.from_numpy(x).requires_grad_()
    both(tensor).sum().backward()
    assert_close(tensor.grad.numpy(), rs.vjp(both, x)[1](np.ones_like(x))[0])


def test_onnx_export():
    runtime, x = pytest.importorskip("onnxruntime"), noise(6, 13)
    model = importlib.import_module("restride.onnx").export(both(rs.input(("h", "w"), name="x")))
    assert_close(runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0], expected_of_both(x))
