"""Seeded random calls, answered by a dialect and by the real framework."""

import math
import random

import numpy as np
import pytest
from oracle import assert_same
from samples import counting

import restride as rs
from restride.dialects import megengine, onnx, onnxruntime
from restride.dialects import torch as our_torch

torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")

from examples.conform_onnxruntime import run_operator  # noqa: E402

F = torch.nn.functional
OUR_REFUSALS = (ValueError, IndexError)

pytestmark = pytest.mark.usefixtures("without_compiling")


def attempt(refusals, function, *args, **kwargs):
    try:
        return np.asarray(function(*args, **kwargs))
    except refusals:
        return None


def assert_agree(ours, theirs, note):
    assert (ours is None) == (theirs is None), note
    if ours is not None:
        assert_same(ours, theirs, note)


def random_slice(rng, with_steps):
    shape = [rng.choice([0, 1, 2, 3, 4, 5, 5, 6]) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
    x = counting(shape, rng.choice(["float32", "float16", "int64", "uint8", "bool", "str"]))
    x = x.astype(object) if x.dtype.kind == "U" else x
    limits, count = np.iinfo(rng.choice(["int32", "int64"])), rng.randint(0, len(shape)) + (rng.random() < 0.05)
    extremes = [limits.min, limits.max, limits.max - 1, 2**31 - 1]

    def bounds():
        return [rng.choice(extremes) if rng.random() < 0.25 else rng.randint(-8, 8) for _ in range(count)]

    lists = [
        bounds(),
        bounds(),
        [rng.randint(-x.ndim - (rng.random() < 0.1), x.ndim - 1 if x.ndim else 0) for _ in range(count)],
    ]
    if rng.random() < 0.7 and count <= x.ndim:
        lists[2] = [axis - x.ndim * rng.randrange(2) for axis in rng.sample(range(x.ndim), count)]
    lists.append(
        [rng.choice([1, 1, 2, 3, -1, -1, -1, -2, -3, 7, -7, 0, 2**31 - 1, -(2**31) + 1]) for _ in range(count)]
    )
    return x, [
        np.array(values, limits.dtype) for values in lists[: rng.choice([2, 3, 4, 4, 4, 4] if with_steps else [2, 3])]
    ]


@pytest.mark.parametrize(("name", "ours"), [("Slice", onnxruntime.slice), ("DynamicSlice", onnxruntime.dynamic_slice)])
def test_onnxruntime(name, ours, scale):
    rng, traced, answered = random.Random(name), rs.fuse(ours), 0
    for _ in range(150 * scale):
        x, indices = random_slice(rng, with_steps=name == "Slice")
        theirs = attempt(Exception, run_operator, name, x, *indices)
        answered += theirs is not None
        for function in (ours, traced):
            assert_agree(attempt(OUR_REFUSALS, function, x, *indices), theirs, (x.shape, indices))
    assert answered > 70 * scale


def test_onnx_shapes_equal_the_specifications_inference(scale):
    from onnx import helper, numpy_helper, shape_inference

    rng, answered = random.Random(0), 0
    for _ in range(300 * scale):
        x, indices = random_slice(rng, with_steps=True)
        ours = attempt(OUR_REFUSALS, onnx.slice, x, *indices)
        if ours is None or not x.size or not len(indices[0]):
            continue
        names = ["starts", "ends", "axes", "steps"][: len(indices)]
        graph = helper.make_graph(
            [helper.make_node("Slice", ["x", *names], ["y"])],
            "slice",
            [helper.make_tensor_value_info("x", 1, x.shape)],
            [helper.make_tensor_value_info("y", 1, None)],
            list(map(numpy_helper.from_array, indices, names)),
        )
        inferred = shape_inference.infer_shapes(helper.make_model(graph), strict_mode=True).graph.output[0]
        assert ours.shape == tuple(dim.dim_value for dim in inferred.type.tensor_type.shape.dim), (x.shape, indices)
        answered += 1
    assert answered > 60 * scale


def pair(rng, choices):
    return rng.choice(choices) if rng.random() < 0.4 else (rng.choice(choices), rng.choice(choices))


def random_grid(rng):
    flaw = [0] * (rng.random() < 0.1)
    return {
        "kernel_size": pair(rng, [1, 2, 2, 3, *flaw]),
        "dilation": pair(rng, [1, 1, 2, *flaw]),
        "padding": pair(rng, [0, 0, 1, 2, *[-1] * len(flaw)]),
        "stride": pair(rng, [1, 2, 3, *flaw]),
    }


def random_shape(rng, ranks):
    return [0 if rng.random() < 0.04 else rng.randint(1, 6) for _ in range(rng.choice(ranks))]


def check_torch(name, x, **options):
    theirs = attempt((RuntimeError, ValueError, IndexError), getattr(F, name), torch.from_numpy(x), **options)
    assert_agree(attempt(OUR_REFUSALS, getattr(our_torch, name), x, **options), theirs, (name, x.shape, options))
    return theirs


def test_torch_unfold_and_fold(scale):
    rng, folded = random.Random(0), 0
    for _ in range(200 * scale):
        x, grid = counting(random_shape(rng, [2, 3, 3, 4, 4, 4]), "float32"), random_grid(rng)
        columns = check_torch("unfold", x, **grid)
        if columns is not None:
            size = [extent + rng.choice([0, 0, 0, 0, 1, -1]) for extent in x.shape[-2:]]
            columns = columns[..., 1:, :].copy() if rng.random() < 0.1 else columns
            folded += check_torch("fold", columns, output_size=size, **grid) is not None
    assert folded > 50 * scale


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_torch_pad(mode, scale):
    rng, answered = random.Random(mode), 0
    for _ in range(150 * scale):
        count = rng.randint(1, 3)
        x = counting(random_shape(rng, [count + 1, count + 2]), "float32")
        widths = [rng.choice([0, 0, 1, 1, 2, 3, 5, -1, -1, -2]) for _ in range(2 * count)]
        pairs = zip(x.shape[::-1], widths[::2], widths[1::2])
        if mode == "circular" and any(n + min(a, 0) + min(b, 0) < max(a, b) <= n for n, a, b in pairs):
            continue  # PyTorch wraps cells that it has cropped away, and returns uninitialised memory
        value = rng.choice([None, -1.5]) if mode == "constant" else None
        answered += check_torch("pad", x, pad=widths, mode=mode, value=value) is not None
    assert answered > 25 * scale


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "float16", "float32", "complex64"])
@pytest.mark.parametrize("value", [None, 0, 1, 2.75, -2.75, -0.5, -1, 255, 300, 1e6, 1e40, math.inf, math.nan])
def test_torch_pad_constants(dtype, value):
    check_torch("pad", counting([3], dtype), pad=(1, 2), value=value)


@pytest.mark.parametrize("name", ["pixel_shuffle", "pixel_unshuffle"])
def test_torch_pixel_shuffles(name, scale):
    rng, answered = random.Random(name), 0
    for _ in range(150 * scale):
        x = counting([rng.choice([1, 2, 4, 4, 6, 9, 12]) for _ in range(rng.choice([2, 3, 3, 4, 4]))], "int16")
        factor = {"upscale_factor" if name == "pixel_shuffle" else "downscale_factor": rng.choice([0, 1, 2, 2, 2, 3])}
        answered += check_torch(name, x, **factor) is not None
    assert answered > 25 * scale


def test_megengine_windows_hold_what_torch_columns_hold(scale):
    rng = random.Random(0)
    for _ in range(60 * scale):
        x, grid = counting([2, 2, rng.randint(5, 8), rng.randint(5, 8)], "float32"), random_grid(rng)
        columns = attempt(RuntimeError, F.unfold, torch.from_numpy(x), **grid)
        windows = attempt(OUR_REFUSALS, megengine.sliding_window, x, **grid)
        assert (windows is None) == (columns is None), grid
        if windows is not None:
            assert_same(windows.transpose(0, 1, 4, 5, 2, 3).reshape(columns.shape), columns)
            images = F.fold(torch.from_numpy(columns), x.shape[2:], **grid)
            assert_same(megengine.sliding_window_transpose(windows, x.shape[2:], **grid), images)
