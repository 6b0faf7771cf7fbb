"""`rs.resize` against its definition, alone and inside chains."""

import math
import random
from unittest import mock

import chains
import fuzz
import numpy as np
import pytest
import resize_oracle
from oracle import assert_same

import restride as rs
from restride.backend import llvm
from restride.backend.llvm.jit import Code
from restride.plan.strips import strips_of
from restride.testing import check_grad

INTERPOLATED = [dtype for dtype in chains.NUMBERS if dtype.kind != "b"]


def random_array(rng, dtypes=INTERPOLATED):
    shape = [rng.choice([1, 2, 3, 3, 4, 5, 9, 17, 33, 70]) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > 6000:
        shape[rng.randrange(len(shape))] = rng.randint(1, 4)
    return chains.as_users_hold_it(rng, chains.values(rng, shape, rng.choice(dtypes)))


def test_random_calls(backend, scale):
    for seed in range({"numpy": 100, "llvm": 12}.get(backend, 2) * scale):
        rng = random.Random(seed)
        x = random_array(rng)
        call = resize_oracle.random_call(rng, x.shape)
        result = rs.resize(x, **call)
        resize_oracle.assert_close(result, x, call)
        if backend in ("numpy", "llvm"):  # neither the layout nor the backend changes a bit
            with rs.config(backend="numpy"):
                assert_same(result, rs.resize(x.copy(), **call))


def test_nearest_within_random_chains(backend, scale):
    for seed in range({"numpy": 60, "llvm": 8}.get(backend, 1) * scale):
        chain = chains.random_chain(random.Random(seed), kinds=[*chains.ALL, *[chains.resize] * 9], largest=4000)
        assert_same(chain.apply(rs.lazy(chain.input)).compute(), chain.expected)


def test_between_chains_in_small_strips(on_llvm, scale):
    for seed in range(12 * scale):
        rng = random.Random(seed)
        before = chains.random_chain(rng, [np.dtype("uint8"), np.dtype("float32")], chains.MOVES, largest=6000)
        before = before._replace(steps=before.steps[: rng.randint(0, 2)])
        middle = before.input
        for step in before.steps:
            middle = step.theirs(middle)
        if not np.ndim(middle) or not middle.size:
            continue
        call = resize_oracle.random_call(rng, middle.shape, 20)
        with rs.config(backend="numpy"):
            expected = rs.resize(middle, **call)
        source = fuzz.guarded(rng, before.input)
        tensor = rs.resize(before.apply(rs.lazy(source)), **call)
        for _ in range(rng.randint(0, 3)):
            if expected.ndim and expected.size < 20_000 and (step := rng.choice(chains.ALL)(rng, expected)):
                with np.errstate(all="ignore"):
                    tensor, expected = step.ours(tensor), np.asarray(step.theirs(expected))
        size = rng.choice([64, 1024, 8192])
        with (
            mock.patch.object(llvm, "strips_of", lambda plan, stage, size=size: strips_of(plan, stage, size)),
            fuzz.schedule_like_large_work(rng, rng.choice([16, 32, 64])),
            rs.config(threads=3),
        ):
            assert_same(tensor.compute(), expected)


@pytest.mark.parametrize("dtype", [*chains.WORDS, *chains.REFERENCES, np.dtype(bool), np.dtype("complex128")], ids=str)
def test_nearest_moves_any_dtype(dtype):
    x = chains.values(random.Random(0), (7, 9, 2), dtype)
    for backend in ("numpy",) if dtype.hasobject else ("numpy", "llvm"):
        with rs.config(backend=backend):
            result = rs.resize(x, (3, 20), axis=(0, 1), method="nearest")
        assert result.tolist() == resize_oracle.nearest(x, (3, 20), (0, 1), "half_pixel").tolist()


def letterbox(frame, height=36):
    x = rs.resize(frame[4:, :, ::-1], (height, 64), axis=(0, 1))
    x = np.pad(x, ((14, 50 - height), (0, 0), (0, 0)), constant_values=114)
    return x.transpose(2, 0, 1).astype(np.float32) / 255


def patches(frame):
    x = rs.resize(frame.astype(np.float32) / 255, (56, 84), axis=(0, 1), method="cubic", antialias=True)
    return (x - np.float32([0.4, 0.5, 0.6])).reshape(4, 14, 6, 14, 3).transpose(0, 2, 4, 1, 3).reshape(24, -1)


@pytest.mark.parametrize("function", [letterbox, patches])
def test_a_frame_becomes_an_input_in_one_pass(function, on_llvm):
    frame = np.random.default_rng(0).integers(0, 256, (1000, 1500, 3), np.uint8)
    explanation = function(rs.lazy(frame)).explain()
    assert explanation.passes == 1
    assert explanation.scratch_bytes < frame.nbytes // 3
    assert_same(rs.fuse(function, strict=True)(frame), function(frame))


def test_a_new_size_or_crop_compiles_nothing(on_llvm):
    frame = np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8)
    letterbox(rs.lazy(frame)).compute()
    with mock.patch.object(Code, "__init__", side_effect=AssertionError("compiled")):
        for crop in (frame[:480, :641], frame[13:, 100:401], frame[:333, :555].copy()):
            assert letterbox(rs.lazy(crop)).compute().shape == (3, 64, 64)


def test_nan_and_infinity_spread_only_by_taps_of_some_weight(backend):
    x = np.arange(13, dtype=np.float32)
    x[4], x[10] = np.nan, np.inf
    for method, count in (("linear", 25), ("cubic", 25), ("lanczos", 5)):
        weights = resize_oracle.matrix(13, count, method, coordinates="align_corners")
        result = rs.resize(x, count, method=method, coordinates="align_corners")
        assert (np.isnan(result) == (weights[:, 4] != 0)).all()
        assert (np.isinf(result) == ((weights[:, 10] != 0) & (weights[:, 4] == 0))).all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "uint64"])
def test_overshoot_saturates(dtype, without_compiling):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    result = rs.resize(np.array([low, low, low, high, high, high], dtype), 24, method="cubic")
    assert (result[9], result[14]) == (low, high)


def test_a_long_mean_is_accurate(without_compiling):
    assert rs.resize(np.full(200_000, 0.1, np.float32), 1, method="area") == np.float32(0.1)


def test_channels_picked_by_a_list_take_no_pass(on_llvm):
    frame = np.random.default_rng(0).integers(0, 256, (300, 500, 3), np.uint8)
    tensor = rs.resize(rs.lazy(frame)[..., [2, 0, 1]], (200, 210), axis=(0, 1))
    assert tensor.explain().passes == 1
    assert_same(tensor.compute(), rs.resize(frame, (200, 210), axis=(0, 1))[..., [2, 0, 1]])


def test_the_gradient_is_the_transposed_matrix(without_compiling):
    for seed in range(25):
        rng = random.Random(seed)
        x = chains.values(rng, (rng.randint(1, 9), rng.randint(1, 4)), np.dtype("float64"))
        call = resize_oracle.random_call(rng, x.shape, 9)
        check_grad(lambda x, call=call: rs.resize(x, **call), [x])


def test_unknown_extents(without_compiling):
    tensor = rs.resize(rs.input(("h", "w", 3), "float32", name="x"), (6, 11), axis=(0, 1), method="cubic")
    assert tensor.shape == (6, 11, 3)
    for shape in ((4, 30, 3), (19, 2, 3)):
        x = np.random.default_rng(0).random(shape, np.float32)
        resize_oracle.assert_close(tensor.compute(x=x), x, {"size": (6, 11), "axis": (0, 1), "method": "cubic"})
    with pytest.raises(rs.ShapeError, match="is empty"):
        tensor.compute(x=np.zeros((0, 3, 3), np.float32))


def test_only_the_needed_region_is_fetched(without_compiling):
    class Storage:
        shape, dtype, values, fetched = (400, 600), np.dtype("float32"), np.random.default_rng(0).random((400, 600)), 0

        def __getitem__(self, region):
            self.fetched += self.values[region].size
            return self.values[region].astype(np.float32)

    for method in ("nearest", "linear"):
        storage = Storage()
        part = rs.resize(rs.lazy(storage), (200, 300), method=method)[50:60, 100:110].compute()
        assert_same(part, rs.resize(storage.values.astype(np.float32), (200, 300), method=method)[50:60, 100:110])
        assert storage.fetched <= 20 * 20


def test_out_may_overlap_the_source(on_llvm):
    x = np.random.default_rng(0).random((40, 40), np.float32)
    expected = rs.resize(x[:20, :25], (40, 40))
    assert_same(rs.resize(x[:20, :25], (40, 40), out=x), expected)


@pytest.mark.parametrize(
    ("x", "arguments", "error", "words"),
    [
        (np.zeros((4, 4)), {"size": (0, 2)}, rs.ShapeError, "must be positive, not 0"),
        (np.zeros((4, 4)), {"size": -3}, rs.ShapeError, "must be positive, not -3"),
        (np.zeros((4, 0)), {"size": (2, 2)}, rs.ShapeError, "axis 1 of shape .* is empty"),
        (np.zeros(4), {"size": (2, 2)}, rs.ShapeError, "more entries"),
        (np.zeros((4, 4)), {"size": (2, 2), "axis": (0, -2)}, rs.ShapeError, "twice"),
        (np.zeros((4, 4)), {"size": (2, 2), "axis": 0}, rs.ShapeError, "one for each"),
        (np.zeros(4), {"size": 2.5}, TypeError, "integers"),
        (np.zeros(4), {"size": 2, "method": "bilinear"}, ValueError, "method must be one of"),
        (np.zeros(4), {"size": 2, "coordinates": None}, ValueError, "coordinates must be one of"),
        (np.array(["a", "b"]), {"size": 3}, TypeError, "only nearest"),
        (np.zeros(4, bool), {"size": 3}, TypeError, "only nearest"),
    ],
)
def test_bad_input(x, arguments, error, words):
    with pytest.raises(error, match=words):
        rs.resize(x, **arguments)


def test_an_empty_batch_and_a_picture(without_compiling):
    assert rs.resize(np.zeros((0, 4, 4)), (2, 9)).shape == (0, 2, 9)
    assert "resize of 2 axes" in letterbox(rs.lazy(np.zeros((50, 90, 3), np.uint8))).explain()._repr_html_()
