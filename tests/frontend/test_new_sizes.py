"""Calls whose sizes and scalars never repeat: few programs and plans must serve them all, with the plain results."""

import functools
import itertools
import math
import random

import differential
import einops
import numpy as np
import pytest
from capturing import captured, wait_for_the_compiler
from oracle import assert_same
from PIL import Image

import restride as rs
from restride.backend.llvm.recipe import Recipe
from restride.frontend.log import kernels, pace, programs
from restride.runtime import job

CALLS = 20
PHOTO = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
MEAN = np.float32([120, 110, 100])


def image(draw):
    return PHOTO[: draw.randint(20, 40), : draw.randint(20, 40)].copy()


def normalised(x):
    return (x.transpose(2, 0, 1).astype(np.float32) - MEAN[:, None, None]) / 58


def cropped(x, top, left):
    return normalised(x[top : top + 32, left : left + 32])


def letterboxed(x):
    scale = min(48 / len(x), 48 / x.shape[1])
    size = [int(round(extent * scale, None) * 1.0) for extent in x.shape[:2]]
    canvas = np.full((110, 110, 3), 114, np.uint8)
    canvas[1 : 1 + size[0], 1 : 1 + size[1]] = rs.resize(x, size, axis=(0, 1), method="nearest")
    return {"pixels": canvas, "scale": scale, "size": size}


def centre(picture):
    left, top = ((extent - 16) // 2 for extent in picture.size)
    return np.array(picture)[top : top + 16, left : left + 16] / 255


SERVED = {
    "corner": (cropped, lambda d: [PHOTO, d.randint(0, 8), d.randint(0, 8)]),
    "numpy corner": (cropped, lambda d: [PHOTO, np.int64(d.randint(0, 8)), np.int32(d.randint(0, 8))]),
    "corner in a dict": (lambda x, box: cropped(x, **box), lambda d: [PHOTO, {"left": d.randint(0, 8), "top": 2}]),
    "extents": (normalised, lambda d: [image(d)]),
    "letterbox": (letterboxed, lambda d: [image(d)]),
    "picture": (centre, lambda d: [Image.fromarray(image(d))]),
    "factor": (lambda a, b, f: f * a + (1 - f) * b, lambda d: [PHOTO, PHOTO[::-1], d.random()]),
    "einops": (lambda x: einops.rearrange(x, "h w c -> (c h) w"), lambda d: [image(d)]),
    "count": (lambda x: x[..., 0] * (np.arange(x.shape[1]) < 5) / math.prod(x.shape), lambda d: [image(d)]),
}


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], job.make_plan
    monkeypatch.setattr(job, "make_plan", lambda *args: made.append(args) or make_plan(*args))
    return made


@pytest.fixture
def made(monkeypatch):
    """The keys of all kernels, for one size or for many."""
    keys, graph_of = [], kernels.graph_of
    monkeypatch.setattr(kernels, "graph_of", lambda key: keys.append(key) or graph_of(key))
    return keys


def compare(fused, function, arguments):
    differential.compare(fused, function, lambda seed: arguments(random.Random(seed)), range(CALLS))


@pytest.mark.parametrize("name", SERVED)
def test_few_kernels_and_plans_serve_all_calls(name, on_llvm, made, plans):
    function, arguments = SERVED[name]

    def plain(*given):
        with rs.config(backend="numpy"):
            return function(*given)

    compare(rs.fuse(function, strict=True), plain, arguments)
    assert 0 < len(made) <= 6
    assert len(plans) <= 3 + (CALLS + 3) * (name == "letterbox")  # whose plain self has a plan for each call


RESHAPED_AT_THE_END = [
    lambda x: x.reshape(-1, 3).max(0),
    lambda x: (x > 250).any((0, 1)),
    lambda x: rs.resize(x, 9, axis=0, method="nearest").reshape(-1, 9),
    lambda x: rs.resize(x, (8, 8), axis=(0, 1)).ravel(),
    lambda x: rs.paste(x[..., 0].astype(int), np.arange(len(x))[:, None], (50,), axis=0, reduce="max"),
    lambda x: rs.fold(x[..., 0].astype(int), len(x) + x.shape[1] - 1, reduce="max")[2:],
]


@pytest.mark.parametrize("function", RESHAPED_AT_THE_END)
def test_a_stage_that_writes_the_result_itself_on_new_sizes(function, on_llvm):
    def plain(x):
        with rs.config(backend="numpy"):
            return function(x)

    compare(rs.fuse(function), plain, lambda draw: [image(draw)])


@functools.cache
def half_of(extent):
    return extent // 2


def catches(x, k):
    try:
        return x[40 // k]
    except (ZeroDivisionError, IndexError):
        return x[0]


def halved(number):
    return number // 2 if type(number) is int else number


NEED_VALUES = [
    lambda x, k: x[int(halved(k)) :],
    lambda x, k: x[1:] if int in map(type, [k]) and k > 5 else x,
    lambda x, k: x[1:] if k is x.ndim + 3 else x,
    lambda x, k: x[: sum(range(k))],
    lambda x, k: x[half_of(len(x)) :],
    lambda x, k: x[min(map(half_of, [len(x), k])) :],
    lambda x, k: x[{0: 1, 1: 5}.get(k, 2) :],
    lambda x, k: x[len(str(k * 4)) :],
    lambda x, k: x[1:] if type(k) is int else x,
    lambda x, k: x[1:] if int in map(type, [k]) else x,
    lambda x, k: (x[1:], slice(k), {k: len(x)}),
    lambda x, k: x + k * 50,
    lambda x, k: x**k,
    lambda x, k: x // (k + 1),
    lambda x, k: x * np.float32(k / 7),
    lambda x, k: np.where(x > 9, x, k),
    lambda x, k: x * np.array(x.shape).sum(),
    lambda x, k: x[int(np.ceil(len(x) / 8)) :],
    lambda x, k: x[k << 1 & 6 :],
    lambda x, k: np.rot90(x, k),
    lambda x, k: x.reshape(k, -1),
    catches,
    lambda x, k: (x[1:], 1 / k)[0],
    lambda x, k: (x[1:], x + k * 50)[0],
]


@pytest.mark.parametrize("function", NEED_VALUES)
def test_code_that_needs_the_values_is_right(function, without_compiling):
    for first in (0, 3):  # the value with which the symbolic kernel is made
        values = [1, 2, first, *range(8)] * 2

        def arguments(call, values=values):
            return image(random.Random(call)), values[call]

        differential.compare(rs.fuse(function), function, arguments, range(len(values)))
    assert all(type(half_of(extent)) is int for extent in range(41))


def test_a_symbolic_kernel_sees_new_state(without_compiling):
    state = {"shift": 1}
    fused = rs.fuse(lambda x: x[state["shift"] :])
    for size in range(4, 20):
        state["shift"] = size // 8
        assert_same(fused(np.arange(size)), np.arange(size // 8, size))


def test_unknown_extents_and_operations_are_not_planned_for_each_size(on_llvm, plans):
    padded = rs.pad(rs.input(("h", "w", 3), np.uint8, "x"), ((1, 2), (3, 4), (0, 0)), "reflect")
    for x in map(image, [random.Random(0)] * CALLS):
        assert_same(padded.compute(x=x), np.pad(x, ((1, 2), (3, 4), (0, 0)), "reflect"))
        assert_same(rs.pad(x, 2, "wrap"), np.pad(x, 2, "wrap"))
    assert len(plans) <= 6
    with pytest.raises(rs.ShapeError, match="declared with shape"):
        padded.compute(x=PHOTO[..., :2])


def test_a_resize_of_a_new_crop_has_the_bits_of_its_own_plan(on_llvm):
    def prepare(crop):
        return normalised(rs.resize(crop, (28, 28), axis=(0, 1), antialias=True)[:, ::-1])

    fused, draw = rs.fuse(prepare), random.Random(0)
    for _ in range(CALLS):
        crop = PHOTO[draw.randint(0, 25) :, draw.randint(0, 25) :]
        result = fused(crop)
        with rs.config(backend="numpy"):
            assert_same(result, prepare(crop))


def test_a_random_crop_gain_and_offset_are_one_program():
    def augmented(x):
        top, left = random.randrange(40), np.random.randint(40)
        return np.clip(x[top : top + 120, left : left + 120] * random.uniform(0.5, 2) + np.random.randn(3), 0, 255)

    with captured("default"):
        compare(rs.fuse(augmented), augmented, lambda draw: [np.tile(PHOTO, (4, 4, 1))])
    assert len(programs._programs) == 1


def test_with_a_free_choice_new_sizes_share_a_kernel_from_the_background(monkeypatch, made):
    runs, run = [], Recipe.run
    monkeypatch.setattr(Recipe, "run", lambda *args: runs.append(1) or run(*args))
    monkeypatch.setattr(pace, "clock", itertools.count(0, 1e-3).__next__)
    fused, photo = rs.fuse(normalised), np.tile(PHOTO, (4, 3, 1))
    with captured("default"):
        for size in range(100, 140):
            assert_same(fused(photo[:size]), normalised(photo[:size]))
            wait_for_the_compiler()
    assert len(runs) > 20 and len(made) <= 2
