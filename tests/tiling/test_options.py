"""Structures, padding, masks, positions, mirror images, and a `finish` that is fused."""

import functools
import itertools
import random
import warnings

import dask.array as da
import numpy as np
import pytest
import tiled
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.tiling import writing
from restride.tiling.argmax import search_in

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
OPTIONS = {"window": [6, 4], "overlap": [2, 2], "axis": [1, 2]}


def mirror(batch):
    return batch[..., ::-1] * 2


def image(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def chunked(rng, array):
    stored = tiled.Recording(array)
    stored.chunks = tuple(rng.randint(1, max(extent, 1)) for extent in array.shape)
    return stored


class Sink(tiled.Recording):
    def __setitem__(self, key, values):
        self.array[key] = values


def random_case(rng):
    fn, x, options, _ = tiled.random_case(rng)
    if x.size:
        options |= {"mode": [rng.choice(MODES) for _ in options["axis"]], "fill": rng.choice([0, 7])}
        options |= {"edge": rng.choice([options["edge"], "pad"]), "empty": rng.choice([0, 9])}
        if rng.random() < 0.5:
            shape = [rng.randint(1, x.shape[axis]) for axis in options["axis"]]
            options["where"] = np.random.default_rng(rng.randrange(99)).random(shape) < rng.choice([0.03, 0.3])
    return fn, x, options, tiled.map_tiles(fn, x, **options)


def test_random_cases_in_small_blocks(cramped, backend, scale):
    @settings(max_examples={"numpy": 50, "llvm": 8}.get(backend, 1) * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        fn, x, options, expected = random_case(rng)
        out = rng.choice([np.ones_like(expected), Sink(np.ones_like(expected))])
        if isinstance(out, Sink):
            out.chunks = chunked(rng, expected).chunks
        rs.map_tiles(fn, rng.choice([x, chunked(rng, x)]), batch_size=rng.choice([1, 3]), out=out, **options)
        assert_same(getattr(out, "array", out), expected, (x.shape, options))

    check()


def test_random_cases_on_dask_and_torch(cramped, scale):
    @settings(max_examples=15 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        fn, x, options, expected = random_case(rng)
        lazy = rs.map_tiles(fn, da.from_array(x, [max(n // 2, 1) for n in x.shape]), **options)
        assert_same(lazy.compute(scheduler="synchronous"), expected, (x.shape, options))
        out = torch.from_numpy(np.ones(expected.shape, expected.dtype))
        rs.map_tiles(lambda b: fn(b.numpy()), torch.from_numpy(x), out=out, **options)
        assert_same(out.numpy(), expected, (x.shape, options))

    with rs.config(backend="numpy"):
        check()


@pytest.mark.parametrize("mode", MODES)
def test_out_may_be_x_under_any_mode(cramped, mode):
    x, options = image(1, 13, 9), OPTIONS | {"edge": "pad", "mode": [mode] * 2, "margin": [1, 1]}
    expected = tiled.map_tiles(lambda b: mirror(b)[:, :, ::-1], x, **options)
    assert_same(rs.map_tiles(lambda b: mirror(b)[:, :, ::-1], x, out=x, **options), expected)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 7)])
def test_structures_in_and_out(wrap):
    x, mask = image(3, 13, 9), image(13, 9) > 0.5

    def model(batch):
        scores = mirror(batch["image"] * batch["mask"][:, None])
        return {"scores": scores, "both": (scores.argmax(1), scores[:, :1])}

    out = np.empty((13, 9), np.intp)
    result = rs.map_tiles(
        model,
        {"image": wrap(x), "mask": wrap(mask)},
        (6, 4),
        overlap=2,
        reduce={"both": ("last", "max"), "scores": "mean"},
        weights=1 + image(6, 4),
        finish={"scores": np.negative},
        out={"both": (out, None)},
    )
    assert list(result) == ["scores", "both"]
    assert result["both"][0] is out
    assert_same(np.asarray(result["scores"]), -tiled.map_tiles(mirror, x * mask, weights=1 + image(6, 4), **OPTIONS))
    assert_same(out, tiled.map_tiles(mirror, x * mask, reduce="last", **OPTIONS).argmax(0))
    assert_same(np.asarray(result["both"][1]), tiled.map_tiles(mirror, x * mask, reduce="max", **OPTIONS)[:1])


def test_each_input_has_its_own_fill_and_library():
    seen = []
    x = np.ones((2, 3), np.float32), torch.ones(2, dtype=torch.uint8)
    rs.map_tiles(lambda pair: seen.extend(pair) or pair[0], x, 3, axis=0, fill=(np.nan, 255))
    assert_same(seen[0][0, :, 0], np.float32([1, 1, np.nan]))
    assert torch.equal(seen[1], torch.tensor([[1, 1, 255]], dtype=torch.uint8))


def test_a_tuple_of_numbers_is_still_one_array():
    assert_same(rs.map_tiles(np.negative, ((1, 2, 3), (4, 5, 6)), 2), [[-1, -2, -3], [-4, -5, -6]])


def test_positions_follow_the_order_of_axis():
    x, seen = np.arange(35).reshape(5, 7), []

    def model(batch, starts):
        assert starts.dtype == np.int64
        assert_same(batch[:, 0, 0], x[starts[:, 1], starts[:, 0]])
        seen.extend(starts.tolist())
        return batch

    rs.map_tiles(model, x, (4, 3), axis=(1, 0), positions=True, batch_size=3)
    assert seen == [[0, 0], [3, 0], [0, 2], [3, 2]]


def test_a_tile_outside_the_mask_is_neither_read_nor_run():
    source, sizes = tiled.Recording(1 + image(12, 12)), []
    where = np.eye(3, dtype=bool)
    result = rs.map_tiles(lambda b: sizes.append(len(b)) or b, source, (4, 4), where=where, batch_size=2)
    assert sizes == [2, 1]
    assert_same(source.mask(), where.repeat(4, 0).repeat(4, 1))
    assert_same(result, source.array * source.mask())


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_flips_are_mirrored_back_and_averaged(wrap):
    x, ramp, buffer = image(2, 13, 9), image(6, 4), np.empty((1, 2, 6, 4), np.float32)

    def model(batch):
        np.multiply(np.asarray(batch), ramp, out=buffer)
        batch[...] = np.nan
        return buffer

    def averaged(batch):
        return sum(np.flip(np.flip(batch, axes) * ramp, axes) for axes in [(), (2,), (3,), (2, 3)]) / 4

    result = rs.map_tiles(model, wrap(x), flips=(1, -1), **OPTIONS)
    assert_same(np.asarray(result), tiled.map_tiles(averaged, x, **OPTIONS))


def test_gradients_pass_through_flips_masks_and_padding(without_compiling):
    x, ramp = torch.from_numpy(image(7)).double().requires_grad_(), torch.arange(4.0)
    options = {"overlap": 2, "edge": "pad", "mode": "wrap", "flips": 0, "where": np.array([False] * 6 + [True])}
    assert torch.autograd.gradcheck(lambda x: rs.map_tiles(lambda b: b.roll(1, 1) * ramp, x, 4, **options), x)


def test_a_nan_spreads_no_further_than_the_model_takes_it():
    x = image(1, 13, 9)
    x[0, 5, 4] = np.nan
    assert_same(np.isnan(rs.map_tiles(np.negative, x, weights="gaussian", **OPTIONS)), np.isnan(x))


SEARCHES = [
    (np.asarray, lambda s: s.argmax(0)),
    (np.asarray, lambda s: np.argmin(s, axis=-3, keepdims=True).astype(np.uint8)),
    (np.asarray, functools.partial(np.argmax, axis=0)),
    (torch.from_numpy, lambda s: s.argmax(dim=0).to(torch.int16)),
    (torch.from_numpy, lambda s: torch.argmax(s, 0, True)),
]


@pytest.mark.parametrize(("wrap", "finish"), SEARCHES)
def test_an_argmax_is_fused_after_the_first_block(cramped, monkeypatch, wrap, finish):
    x, calls, finished = image(4, 13, 9).round(1), [], writing.Writer._finished
    x[1:3, 9, 5] = np.nan
    monkeypatch.setattr(writing.Writer, "_finished", lambda *args: calls.append(1) or finished(*args))
    result = rs.map_tiles(lambda b: mirror(np.asarray(b)), wrap(x), finish=finish, **OPTIONS)
    assert_same(np.asarray(result), np.asarray(finish(wrap(tiled.map_tiles(mirror, x, **OPTIONS)))))
    assert len(calls) == 1


@pytest.mark.parametrize("classes", [256, 257])
def test_the_last_of_many_classes_keeps_its_number(cramped, classes):
    x = np.broadcast_to(np.arange(classes, dtype=np.float32)[:, None], (classes, 12))
    assert_same(rs.map_tiles(abs, x, 4, overlap=2, finish=lambda s: s.argmax(0)), np.full(12, classes - 1, np.intp))


def test_gradients_may_begin_with_a_later_tile(cramped):
    x, gain = torch.from_numpy(image(12)), torch.tensor(2.0, requires_grad=True)
    options = {"overlap": 2, "weights": np.ones(4), "positions": True}
    rs.map_tiles(lambda b, starts: b * (gain if starts.item() == 4 else 1), x, 4, **options).sum().backward()
    torch.testing.assert_close(gain.grad, x[4:8].sum() / 2)


def test_any_other_finish_is_only_ever_given_arrays(without_compiling):
    seen, counter = [], itertools.count()

    def counting(scores):
        nonlocal total
        total = next(counter)
        return scores.argmax(0)

    total = None
    others = [
        counting,
        lambda s: (seen.append(s), s.argmax(0))[1],
        lambda s: s.argmax(0) + 1,
        lambda s: s[::-1].argmax(0),
        lambda s: s.astype(np.int8).argmax(0),
        lambda s: s.argmax(0).astype(np.int8).astype(np.int64),
    ]
    assert [search_in(finish) for finish in others] == [None] * len(others)
    assert (seen, total) == ([], None)
    x = image(3, 13, 9)
    for finish in others:
        with warnings.catch_warnings(action="error"):
            assert_same(
                rs.map_tiles(mirror, x, finish=finish, **OPTIONS), finish(tiled.map_tiles(mirror, x, **OPTIONS))
            )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": (image(3, 8), image(3, 7))}, rs.ShapeError, r"agree on the tiled axes.*\(3, 7\)"),
        ({"x": {}}, ValueError, "at least one array"),
        ({"mode": "mirror"}, ValueError, "mode"),
        ({"x": np.zeros((3, 8), np.uint8), "fill": -1}, (ValueError, OverflowError), "fill=-1"),
        ({"where": np.ones(8)}, TypeError, "bool"),
        ({"where": np.ones(9, bool)}, rs.ShapeError, "coarser"),
        ({"where": np.ones((3, 8), bool)}, rs.ShapeError, "tiled axes"),
        ({"flips": [0]}, rs.ShapeError, "flips must list tiled axes"),
        ({"reduce": ("mean", "max")}, ValueError, "reduce is a tuple of 2"),
        ({"resume": "progress", "out": None}, ValueError, "persists"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(options, error, message):
    out = np.full((3, 8), -1, np.float32)
    with pytest.raises(error, match=message):
        rs.map_tiles(**{"fn": np.negative, "x": image(3, 8), "window": 4, "out": out} | options)
    assert (out == -1).all()
