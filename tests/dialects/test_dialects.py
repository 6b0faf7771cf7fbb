"""The dialects' rules, one at a time, where no recording and no installed framework can vouch for them."""

import itertools
import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same
from samples import counting

import restride as rs
from restride.dialects import acl, megengine, mnn, onnx, onnxruntime, paddle, tensorflow, torch
from restride.testing import check_grad, check_output, conform

s_ = np.s_


def test_no_dialect_imports_its_framework():
    code = "import sys, restride.dialects.paddle; print(*sorted({name.partition('.')[0] for name in sys.modules}))"
    start = f"import sys; sys.path[:] = {sys.path!r}; "
    loaded = subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True, check=True).stdout
    assert "restride" in loaded.split()
    assert not {"torch", "onnx", "onnxruntime", "tensorflow", "paddle", "megengine", "MNN"} & set(loaded.split())


X = counting([1, 2, 4, 6], "float32")


@pytest.mark.parametrize(
    ("fn", "others", "expected"),
    [
        (lambda x: paddle.strided_slice(x, [3, 2], [-1, 1], [0, 9], [-2, 2]), [], X[..., 1::2, :0:-2]),
        (onnxruntime.slice, [*np.array([[-1, 1], [2**31 - 1, 9], [-1, 2], [-2, 2]])], X[..., 1::2, ::-2]),
        (lambda x: tensorflow.strided_slice(x, [0, 0, -1], [0, 0, 0], None, 0, 0, 2, 1, 4), [], X[None, ..., -1]),
        (lambda x: acl.strided_slice(x, [9, 1], [0, 9], [-2, 2]), [], X[0, :, 1::2, :0:-2]),
        (lambda x: megengine.sliding_window(x, 2, stride=2), [], X.reshape(1, 2, 2, 2, 3, 2).swapaxes(3, 4)),
        (lambda x: torch.pad(x, [1, 0], "circular"), [], X[..., [5, 0, 1, 2, 3, 4, 5]]),
    ],
)
def test_dialects_run_infer_and_differentiate(fn, others, expected):
    check_output(fn, [X, *others], expected)
    check_grad(fn, [X, *others])


def test_dialects_fuse_with_each_other():
    @rs.fuse
    def chain(x, starts, ends):
        return torch.pixel_unshuffle(onnx.slice(torch.pad(x, [1, 1, 1, 1], "reflect"), starts, ends, [2, 3]), 2) * 2

    for starts, ends in ([[0, 0], [4, 6]], [[2, 1], [6, 3]]):
        crop = np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")[..., starts[0] : ends[0], starts[1] : ends[1]]
        assert_same(chain(X, np.array(starts), np.array(ends)), torch.pixel_unshuffle(crop, 2) * 2)
        assert chain.explain(X, np.array(starts), np.array(ends)).passes == 1


@pytest.mark.parametrize(
    "indices", [np.array([0], np.int16), np.array([0.0]), np.array([[0]]), np.array(0), 0, [None], [0.5]]
)
def test_onnx_indices_are_vectors_of_int32_or_int64(indices):
    with pytest.raises((TypeError, rs.ShapeError), match="starts"):
        onnxruntime.slice(X, indices, [1])


def test_a_scalar_with_no_indices():
    assert_same(onnx.slice(np.array(3), [], []), np.array(3))
    with pytest.raises(rs.ShapeError, match="scalar"):
        onnxruntime.slice(np.array(3), [], [])


def test_paddle_decrease_axis_and_the_defects_left_out():
    x = counting([2, 3], "float32")
    assert_same(paddle.strided_slice(x, [0], [1], [2], [1], decrease_axis=[0]), x[1])
    assert_same(paddle.strided_slice(x, [0, 1], [1, 2], [2, 3], [1, 1], decrease_axis=[0, 1]), x[1, 2:])
    assert_same(paddle.strided_slice(x, [1], [1], [3], [2**63 - 1]), x[:, 1:2])
    with pytest.raises(rs.ShapeError, match="extent 1"):
        paddle.strided_slice(x, [0], [0], [2], [1], decrease_axis=[0])
    with pytest.raises(rs.ShapeError, match="twice"):
        paddle.strided_slice(x, [0, 0], [0, 0], [2, 2], [1, 1])
    with pytest.raises(rs.ShapeError, match="limit is 6"):
        paddle.strided_slice(x.reshape(2, 3, 1, 1, 1, 1, 1), [0], [0], [1], [1])


def test_tensorflow_with_unknown_extents_and_many_axes():
    x = rs.input(("n", 3), name="x")
    assert isinstance(tensorflow.strided_slice(x, [1], [3]).shape[0], rs.Dim)
    assert tensorflow.strided_slice(x, [1], [3], shrink_axis_mask=1).shape == (3,)
    deep = counting([2, *[1] * 7, 3], "float32")
    assert_same(tensorflow.strided_slice(deep, [0], [2]), deep)
    assert_same(tensorflow.strided_slice(deep, [1], [1]), deep[:0])


# Arm Compute Library: the C-order shape, the arguments with the fastest axis first, and NumPy's index.
ACL_SMALL = [
    ((11,), ([2], [-1], [3]), s_[2:-1:3]),
    ((5,), ([9], [9], [1]), s_[4:]),
    ((5,), ([-9], [-9], [-1]), s_[:1]),
    ((5,), ([], [-9], [-1]), s_[:1]),
    ((6, 9), ([7], [1], [-2]), s_[:, 7:1:-2]),
    ((6, 9), ([4, 4], [6, 2], [2, -1], 0b11, 0b01), s_[:2:-1, ::2]),
    ((6, 9), ([4], [6], [1], 0b10, 0b10), s_[:, 4:6]),
    ((3, 6, 9), ([1, 2, 1], [8, 3, 2], [3, 1, 1]), s_[1, 2, 1:8:3]),
    ((3, 6, 9), ([1, 2, 0], [2, 3, 3], [1, 1, 2]), s_[::2, 2:3, 1:2]),
    ((3, 6, 9), ([99, 0, 0], [0, 6, 3], [1, 2, -1], 0b100, 0b101, 0b001), s_[::-1, ::2, 8]),
    ((3, 6, 9), ([0, 2], [9, 0], [4, -1], 0b10, 0, 0b10), s_[:, 5, ::4]),
    ((1, 1, 2, 3, 4, 5), ([1, 1, 1, 1], [5, 4, 3, 2], [2, 2, 1, 1]), s_[0, 0, 1, 1:, 1::2, 1::2]),
]
ACL_LARGE = [
    ((70_001,), ([-3], [50], [-17]), s_[-3:50:-17]),
    ((301, 517), ([100, -200], [-9, 9999], [7, 3]), s_[-200::3, 100:-9:7]),
    ((19, 131, 259), ([5, 120, -1], [0, 3, 0], [2, -5, -4], 0, 0b101), s_[::-4, 120:3:-5, 5::2]),
    ((5, 9, 127, 263), ([9, 9, 4], [250, 100, 0], [11, 2, 1], 0b010, 0, 0b100), s_[:, 4, :100:2, 9:250:11]),
]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "args", "key"), ACL_SMALL + [pytest.param(*row, marks=pytest.mark.large) for row in ACL_LARGE]
)
def test_acl_slices(shape, args, key, dtype):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    assert_same(acl.strided_slice(x, *args), x[key])
    assert acl.validate(shape[::-1], dtype, *args).shape == x[key].shape[::-1]
    if x.size > 10_000:
        check_output(lambda x: acl.strided_slice(x, *args), [x], x[key])


def test_acl_against_a_walk_over_indices(scale):
    def walked(x, starts, ends, strides, begin_mask, end_mask, shrink_mask):
        while x.ndim > 1 and len(x) == 1:
            x = x[0]
        assert x.ndim <= 4 and max(map(len, (starts, ends, strides))) <= x.ndim and all(strides) and x.size
        key = []
        for axis, (n, start, end, stride) in enumerate(itertools.zip_longest(x.shape[::-1], starts, ends, strides)):
            stride, shrunk = stride or 1, shrink_mask >> axis & 1 and (start, end) != (None, None)
            if start is not None and begin_mask >> axis & 1:
                start = 0 if stride > 0 else -1
            if end is not None and end_mask >> axis & 1:
                end = stride * math.inf
            index = 0 if start is None else sorted([0, start + n * (start < 0), n - 1])[1]
            assert shrunk or end is not None or stride > 0
            end, cells = n if end is None else end + n * (end < 0), []
            while 0 <= index + len(cells) * stride < n and (end - index - len(cells) * stride) * stride > 0:
                cells.append(index + len(cells) * stride)
            key.append(
                index if shrunk else slice(index, cells[-1] + stride if cells[-1] + stride >= 0 else None, stride)
            )
        x = x[tuple(key[::-1])]
        assert x.ndim
        while x.ndim > 1 and len(x) == 1:
            x = x[0]
        return x

    conform(walked, acl.strided_slice, cases=500 * scale)


@pytest.mark.parametrize(
    ("args", "options", "reason"),
    [
        (((4, 3), None, [0], [1], [1]), {}, "unknown"),
        (((4, 3), "unknown", [0], [1], [1]), {}, "unknown"),
        (((4, 3), object, [0], [1], [1]), {}, "unknown"),
        (((4, 1), "float32", [0, 0], [1], [1]), {}, "starts .* rank 1"),
        (((4, 3), "float32", [0], [1], [1, 1, 1]), {}, "strides"),
        (((4, 0), "float32", [0], [1], [1]), {}, "empty"),
        (((4, 3), "float32", [3], [], [-1]), {}, "empty"),
        (((4, 3, 1), "float32", [0, 0], [1, 1], [1, 1]), {"shrink_mask": 3}, "empty"),
        (((4, 3), "float32", [0], [2], [1]), {"output_shape": (3, 2)}, "shape"),
        (((4, 3), "float32", [0], [2], [1]), {"output_dtype": "float16"}, "dtype"),
    ],
)
def test_acl_gives_its_reason(args, options, reason):
    status = acl.validate(*args, **options)
    assert not status and status.shape is None
    with pytest.raises(ValueError, match=reason):
        raise ValueError(status.reason)


def test_acl_validates_from_shapes_alone():
    assert acl.validate((2**20,) * 3, "uint8", [0], [2], [1], output_shape=(2, 2**20, 2**20, 1), output_dtype="uint8")


def test_megengine_functions_are_each_others_gradient():
    grid = {"kernel_size": (3, 2), "padding": 1, "stride": (2, 1), "dilation": (1, 2)}
    windows, pullback = rs.vjp(lambda x: megengine.sliding_window(x, **grid), X)
    images, pullback_of_transpose = rs.vjp(lambda w: megengine.sliding_window_transpose(w, (4, 6), **grid), windows)
    assert_same(pullback(windows)[0], images)
    assert_same(pullback_of_transpose(X)[0], windows)


@pytest.mark.parametrize(("dtype", "value", "doubled"), [("uint8", 200, 144), ("int8", 100, -56)])
def test_megengine_sums_wrap(dtype, value, doubled):
    windows = np.full((1, 1, 1, 2, 1, 2), value, dtype)
    assert_same(
        megengine.sliding_window_transpose(windows, (1, 3), (1, 2))[0, 0, 0], np.array([value, doubled, value], dtype)
    )


def test_megengine_refuses_what_the_real_one_misreads():
    with pytest.raises(rs.ShapeError, match="stride"):
        megengine.sliding_window(X, 2, stride=0)
    with pytest.raises(rs.ShapeError, match="kernel_size"):
        megengine.sliding_window_transpose(counting([1, 1, 2, 2, 1, 4], "float32"), 3, 2)


@pytest.mark.parametrize("dtype", ["uint8", ml_dtypes.bfloat16, "complex64"])
@pytest.mark.parametrize("kernel", [(3,), (2, 1, 2)])
def test_torch_windows_over_any_number_of_axes(kernel, dtype):
    spatial = (4, 3, 5)[: len(kernel)]
    x, starts = counting([1, 2, *spatial], dtype), [range(n - k + 1) for n, k in zip(spatial, kernel)]
    keys = [(..., *[slice(a, a + k) for a, k in zip(start, kernel)]) for start in itertools.product(*starts)]
    columns, ones, counts = np.stack([x[key].reshape(1, -1) for key in keys], -1), np.ones_like(x), np.zeros_like(x)
    for key in keys:
        counts[key] += ones[key]
    assert_same(torch.unfold(x, kernel), columns)
    assert_same(torch.unfold(x[0], kernel), columns[0])
    assert_same(torch.fold(np.ones_like(columns), spatial, kernel), counts)


def test_torch_rearranges_any_number_of_axes_of_any_dtype():
    words = counting([12, 2, 1, 2], int).astype(str)
    shuffled = torch.pixel_shuffle(words, (2, 3, 1))
    assert_same(shuffled, words.reshape(2, 2, 3, 2, 1, 2).transpose(0, 3, 1, 4, 2, 5).reshape(2, 4, 3, 2))
    assert_same(torch.pixel_unshuffle(shuffled, (2, 3, 1)), words)
    assert_same(torch.pad(words, [1, 0] * 4, "replicate"), np.pad(words, [(1, 0)] * 4, "edge"))
    assert torch.pad(np.array(["a"]), [1, 0]).tolist() == ["", "a"]
    assert torch.unfold(counting([1, 1, 2, 2, 2], "float32"), 2).shape == (1, 8, 1)
    assert torch.pad(counting([5], "float32"), [-3, 3], "reflect").tolist() == [4, 5, 4, 3, 2]


def test_mnn_resize_reaches_a_reshape_built_before():
    x = mnn.placeholder([1, 1, 4, 1], "NHWC")
    flat = mnn.reshape(x, [-1])
    x.write(counting([1, 1, 4, 1], "float32"))
    assert (flat.info.dim, flat.read().tolist()) == ([4], [1, 2, 3, 4])
    x.resize([1, 0, 4, 1])
    assert (flat.info.dim, flat.info.size, flat.read()) == ([0], 0, None)


def test_mnn_zero_copies_an_empty_extent_and_minus_one_becomes_zero():
    assert mnn.reshape(mnn.placeholder([1, 0, 4, 1], "NHWC"), [1, 0, -1]).info.dim == [1, 0, 0]


def test_mnn_consumers_of_an_unknown_extent_have_no_info():
    x = mnn.placeholder([1, -1, 4, 1], "NHWC")
    y = mnn.reshape(x, [1, 0, -1])
    assert (x.info.dim, x.info.size, x.reason, x.read()) == ([1, -1, 4, 1], 0, None, None)
    assert y.info is None and y.read() is None and mnn.shape(x).info is None and "resize" in y.reason
    x.resize([1, 2, 4, 1])
    assert (y.info.dim, y.reason) == ([1, 2, 4], None)


def test_mnn_unstack_of_an_empty_axis():
    x = mnn.placeholder([1, 0, 4, 1], "NHWC")
    pieces = mnn.unstack(x, 1, count=3)
    assert mnn.unstack(x, 1) == []
    assert [piece.info for piece in pieces] == [None] * 3
    x.resize([1, 5, 4, 1])
    assert [piece.info.dim for piece in pieces] == [[1, 4, 1]] * 3


def test_mnn_split_of_an_empty_value():
    x = mnn.placeholder([1, 0, 4, 1], "NHWC")
    x.write([])
    assert [(piece.info.dim, piece.read()) for piece in mnn.split(x, [4], 2)] == [([1, 0, 1, 1], None)] * 4


def test_mnn_pad_of_an_empty_value_once_it_is_written():
    x = mnn.placeholder([1, 0, 4, 1], "NHWC")
    padded = mnn.pad(x, mnn.const(np.array([[0, 0, 1, 0], [0, 0, 0, 0]], np.int32)))
    assert (padded.info.dim, padded.read()) == ([1, 1, 4, 1], None)
    x.write(np.empty((1, 0, 4, 1)))
    assert_same(padded.read(), np.zeros((1, 1, 4, 1), np.float32))


def test_mnn_shape_of_a_scalar():
    extents = mnn.shape(mnn.placeholder([]))
    assert (*extents.info, extents.read()) == ([0], 0, np.int32, None)
    assert_same(mnn.shape(mnn.placeholder([2, 0])).read(), np.array([2, 0], np.int32))


def test_mnn_writes_are_copied_and_reach_every_result():
    x, target, values = mnn.placeholder([6], dtype="int32"), mnn.const([2, 3]), np.arange(6)
    row = mnn.unstack(mnn.reshape(x, target))[1]
    x.write(values)
    values[:] = 9
    assert row.read().tolist() == [3, 4, 5]
    target.write([3, 2])
    assert row.read().tolist() == [2, 3]
    x.resize([6])
    assert row.read() is None and row.info.dim == [2]


def test_mnn_replays_a_long_chain():
    x = y = mnn.const(counting([2, 3], "float32"))
    for _ in range(1500):
        y = mnn.pad(y, [0] * 4)
    assert y.info.dim == [2, 3]
    x.resize([4, 1])
    assert y.info.dim == [4, 1]


def test_mnn_zero_is_literal_in_a_variable_tagged_nhwc():
    x = mnn.placeholder([3, 0])
    assert mnn.reshape(x, mnn.const([0, 5], "NHWC")).info.dim == [0, 5]
    assert mnn.reshape(x, mnn.const([0, 5], "NCHW")).info is None


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [mnn.reshape(x, [-2, -3])],
        lambda x: [mnn.reshape(x, [-1, -1])],
        lambda x: [mnn.reshape(x, [6, 1, 0])],
        lambda x: [mnn.reshape(x, [])],
        lambda x: [mnn.reshape(x, mnn.placeholder([1], dtype="int32"))],
        lambda x: mnn.split(x, [4, -1], 1),
        lambda x: mnn.split(x, [2], 1),
        lambda x: mnn.split(x, [1, 1], 2),
        lambda x: mnn.unstack(x, 2),
        lambda x: mnn.unstack(mnn.const(1.0)),
        lambda x: [mnn.pad(x, [1, 1, 1])],
        lambda x: [mnn.pad(x, [2, 0, 0, 0], "REFLECT")],
        lambda x: [mnn.pad(x, [0, 0, 0, 4], "SYMMETRIC")],
    ],
)
def test_mnn_says_why_there_is_no_info(build):
    results = build(mnn.const(counting([2, 3], "float32")))
    assert results and all(result.info is None and result.read() is None and result.reason for result in results)


def test_mnn_refuses_a_write_that_does_not_fit():
    x = mnn.placeholder([2, 3], dtype="int32")
    with pytest.raises(rs.ShapeError, match="resize"):
        x.write(np.zeros((3, 2), int))
    with pytest.raises(TypeError, match="float64"):
        x.write(np.full((2, 3), 0.5))
    with pytest.raises(TypeError, match="complex128"):
        mnn.placeholder([1]).write([1j])
    with pytest.raises(TypeError, match="computed"):
        mnn.reshape(x, [-1]).resize([6])


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 300), ("uint64", -1), ("int32", 2**32 + 2), ("bool", 2)])
def test_mnn_keeps_its_contents_when_a_written_integer_would_wrap(dtype, value):
    x = mnn.const(np.zeros(2, dtype))
    x.write([0, 1])
    with pytest.raises(ValueError, match=f"{dtype} cannot hold the value {value}"):
        x.write([1, value])
    assert x.read().tolist() == [0, 1]


def test_mnn_refuses_a_negative_number_of_outputs():
    with pytest.raises(rs.ShapeError, match="negative"):
        mnn.unstack(mnn.const([1, 2]), count=-1)
