"""Exported models, checked in full and run by ONNX Runtime."""

import ctypes
import importlib
import itertools
import random
import re

import chains
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.dialects import acl, megengine, mnn, paddle, tensorflow, torch
from restride.onnx import export

REAL = [dtype for dtype in chains.NUMBERS if dtype.kind != "c"]
LARGEST = np.iinfo(np.int64).max


def runner(tensor):
    model = export(tensor)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    declared = {value.name for value in model.graph.input}

    def run(**arrays):
        arrays = {name: np.array(array, order="C") for name, array in arrays.items() if name in declared}
        if any(value.type.tensor_type.elem_type == onnx.TensorProto.STRING for value in model.graph.output):
            results = session.run(None, arrays)
        else:
            results = map(to_numpy, session.run_with_ort_values(None, {n: to_runtime(a) for n, a in arrays.items()}))
        return next(iter(results)) if isinstance(tensor, rs.Tensor) else list(results)

    return run


def to_runtime(array):
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), element)


def to_numpy(value):
    """By way of its bytes, since the runtime knows no NumPy dtype for bfloat16 or float8."""
    result = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
    return result


def operators(tensor):
    return [node.op_type for node in export(tensor).graph.node]


def declared_like(rng, array, unknown):
    return rs.input([None if unknown and rng.random() < 0.7 else n for n in array.shape], array.dtype, "x")


def check_chain(rng, unknown):
    chain = chains.random_chain(rng, REAL, largest=3000, whole=rng.random() < 0.5, layouts=False)
    if "complex" in repr(chain):
        return
    result = runner(chain.apply(declared_like(rng, chain.input, unknown)))(x=chain.input)
    # Col2Im adds in an order of its own.
    if "fold" in repr(chain) and any(word in repr(chain) for word in ("'sum'", "'mean'")):
        if result.tobytes() != chain.expected.tobytes():
            assert (result.shape, result.dtype) == (chain.expected.shape, chain.expected.dtype), chain
            tolerance = 1e-4 if "float16" not in repr(chain) else 2e-2
            wide = chain.expected.astype(float)
            slack = tolerance * np.abs(wide[np.isfinite(wide)]).max(initial=1)
            np.testing.assert_allclose(result.astype(float), wide, tolerance, slack, err_msg=repr(chain))
    else:
        assert_same(result, chain.expected, chain)


@pytest.mark.parametrize("unknown", [False, True])
def test_random_chains(unknown, scale):
    @settings(max_examples=60 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        check_chain(random.Random(seed), unknown)

    check()


def check_other_extents(rng):
    """At extents other than those it was drawn for, a chain and its model agree, or both refuse."""
    chain = chains.random_chain(rng, [np.dtype("float32"), np.dtype("int32")], chains.LINEAR, largest=300, whole=True)
    y = chain.apply(rs.input([None] * chain.input.ndim, chain.input.dtype.name, "x"))
    run = runner(y)
    for _ in range(4):
        shape = [rng.choice([n, n, n, n + 1, max(n - 1, 0), rng.randint(0, 6)]) for n in chain.input.shape]
        array = chains.values(rng, shape, np.dtype(chain.input.dtype.name), whole=True)
        try:
            with rs.config(backend="numpy"):
                expected = rs.fuse(chain.apply)(array)
        except (ValueError, IndexError):
            with pytest.raises(Exception, match="Non-zero status"):
                run(x=array)
        else:
            np.testing.assert_array_equal(run(x=array), expected, err_msg=f"{shape} {chain}", strict=True)


def check_gradient(rng, unknown):
    linear = rng.random() < 0.6
    kinds = chains.LINEAR if linear else [*chains.MOVES, *[chains.fold, chains.paste, chains.arithmetic] * 3]
    dtypes = [np.dtype(name) for name in (("float32", "float64", "int64") if linear else ("float64",))]
    chain = chains.random_chain(rng, dtypes, kinds, largest=500, whole=True, layouts=False)
    cotangent = chains.values(rng, chain.expected.shape, chain.expected.dtype, whole=True)
    y, pullback = rs.vjp(chain.apply, declared_like(rng, chain.input, unknown))
    (gradient,) = pullback(rs.input([None if unknown else n for n in cotangent.shape], y.dtype, "g"))
    with rs.config(backend="numpy"):
        (expected,) = rs.vjp(chain.apply, chain.input)[1](cotangent)
    result = runner(gradient)(x=chain.input, g=cotangent)
    np.testing.assert_allclose(result, expected, 1e-9, 1e-9, err_msg=repr(chain), strict=True)


def test_chains_at_other_extents(scale):
    for seed in range(25 * scale):
        check_other_extents(random.Random(seed))


@pytest.mark.parametrize("unknown", [False, True])
def test_gradients(unknown, scale):
    for seed in range(20 * scale):
        check_gradient(random.Random(seed), unknown)


@pytest.mark.parametrize("edge", ["drop", "pad", "shift"])
@pytest.mark.parametrize(
    ("window", "stride", "dilation", "padding", "mode"),
    [
        (4, 4, 1, (0, 0), "constant"),
        (3, 2, 2, (3, 0), "edge"),
        (10, 4, 1, (5, 5), "reflect"),
        (2, 5, 1, (1, 2), "wrap"),
    ],
)
def test_windows_and_folds_at_every_length(edge, window, stride, dilation, padding, mode):
    x = rs.input((2, "t"), "float32", "x")
    grid = {"stride": [stride], "dilation": [dilation], "padding": [padding], "axis": [1], "edge": edge}
    windows = rs.unfold(x, [window], **grid, mode=mode)
    merges = [("sum", 0), ("sum", 7), ("mean", -1), ("max", 1), ("min", 0), ("last", 3)]
    run = runner([windows, *[rs.fold(windows, [x.shape[1]], **grid, reduce=r, fill=fill) for r, fill in merges]])
    for length in range(40):
        array = np.arange(2 * length, dtype=np.float32).reshape(2, length) - 9
        short = edge != "pad" and length + sum(padding) < (window - 1) * dilation + 1
        if short or (length == 0 and mode != "constant"):
            with pytest.raises(Exception, match="unfold: a window that spans" if short else "unfold: axis 1 is empty"):
                run(x=array)
            continue
        cut, *merged = run(x=array)
        assert_same(cut, oracle.unfold(array, [window], **grid, mode=mode))
        for result, (reduce, fill) in zip(merged, merges, strict=True):
            assert_same(result, oracle.fold(cut, [length], **grid, reduce=reduce, fill=fill), (length, reduce))


def test_unknown_extents_stay_open_and_keep_their_names():
    y = rs.unfold(rs.input((1, "t", None), "float32", "audio"), 400, 160, axis=1)
    graph = export(y).graph
    (given,), (made,) = graph.input, graph.output
    assert (given.name, made.name) == ("audio", "output")
    assert [d.dim_value or d.dim_param for d in given.type.tensor_type.shape.dim] == [1, "t", "audio.shape[2]"]
    assert [d.dim_value or d.dim_param for d in made.type.tensor_type.shape.dim] == [1, "", "audio.shape[2]", 400]


def test_common_chains_become_the_usual_operators():
    x, border = rs.input((2, 3, 8, 8), "float32", "x"), {2: (1, 2), 3: (2, 1)}
    for mode in ("constant", "edge", "reflect", "wrap"):
        assert operators(rs.pad(x, border, mode)) == ["Pad"]
    assert operators(x[1:, ::-1, ::2, 1:5]) == ["Slice"]
    assert operators(x.transpose(0, 2, 3, 1).swapaxes(0, 1)) == ["Transpose"]
    assert operators(rs.unfold(x, (4, 4), 4).reshape(2, 3, -1)) == ["Reshape", "Transpose", "Reshape"]
    assert operators(rs.take(x, [2, 0], axis=1)) == ["Gather", "Reshape"]
    assert operators((x.astype("float64") - np.ones((3, 1, 1))) / 2) == ["Cast", "Sub", "Div"]
    assert "Expand" not in operators(rs.pad(rs.input((2, "t"), "float32", "x"), {1: 200}, "reflect"))
    assert "Gather" not in operators(rs.unfold(x, (3, 3), padding=1))
    assert operators(rs.fold(x, (3, 4), 1, padding=(3, 3))).count("Col2Im") == 1


EXTREMES = [-LARGEST - 1, -LARGEST, -7, -5, -1, 0, 2, 5, 2**31 - 1, LARGEST - 1, LARGEST]


@pytest.mark.parametrize("dialect", [None, "onnx", "onnxruntime"])
def test_slice_bounds_given_at_run_time(dialect):
    cut = rs.slice if dialect is None else importlib.import_module(f"restride.dialects.{dialect}").slice
    names = ("starts", "ends", "axes", "steps")
    run = runner(cut(rs.input((None, 5), "int32", "x"), *[rs.input((1,), "int64", name) for name in names]))
    array, rng = np.arange(15, dtype=np.int32).reshape(3, 5), random.Random(0)
    for start, end in itertools.product(EXTREMES, EXTREMES):
        for step in rng.sample([-LARGEST - 1, -2, -1, 1, 3, LARGEST], 3):
            arguments = [start], [end], [rng.choice([0, -1])], [step]
            assert_same(run(x=array, **dict(zip(names, arguments))), cut(array, *arguments), arguments)
    with pytest.raises(Exception, match="step"):
        run(x=array, starts=[0], ends=[1], axes=[0], steps=[0])
    with pytest.raises(Exception, match=r"axis . is out of bounds"):
        run(x=array, starts=[0], ends=[1], axes=[2], steps=[1])


def test_huge_bounds_on_an_unknown_extent():
    keys = [
        slice(a, b, c) for a in (None, -(10**30), 1, LARGEST) for b in (-LARGEST, 10**30) for c in (-LARGEST, 2, 10**30)
    ]
    x = rs.input(("n",), "int8", "x")
    run = runner([*[x[key] for key in keys], rs.roll(x, rs.input((), "int64", "shift"), 0)])
    for length, shift in enumerate([3, LARGEST, -LARGEST - 1, LARGEST, -LARGEST - 1, -2]):
        array = np.arange(length, dtype=np.int8)
        expected = [*[array[key] for key in keys], np.roll(array, shift % max(length, 1))]
        for result, wanted in zip(run(x=array, shift=shift), expected, strict=True):
            assert_same(result, wanted)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad_widths_given_at_run_time(mode):
    run = runner(rs.pad(rs.input((None, 2), "int16", "x"), rs.input((2, 2), "int32", "widths"), mode))
    for length, before, after in itertools.product((2, 3, 5), (-1, 0, 1, 11), (0, 2, 7)):
        array, widths = np.arange(2 * length, dtype=np.int16).reshape(-1, 2), [(before, after), (1, 0)]
        assert_same(run(x=array, widths=np.int32(widths)), oracle.pad(array, widths, mode))


def test_positions_given_at_run_time():
    x, starts = rs.input((None, 2, None), "float32", "x"), rs.input(("k", 2), "int64", "starts")
    array, size, axes = np.arange(60, dtype=np.float32).reshape(5, 2, 6), (3, 2), [2, 0]
    inside, outside = np.array([[0, 0], [3, 3], [1, 2]]), np.array([[-1, 0], [4, 2], [LARGEST, -LARGEST]])
    for bounds in ("raise", "clamp", "pad"):
        cut = rs.crops(x, starts, size, axis=axes, bounds=bounds)
        run = runner([cut, rs.paste(cut, starts, (6, 5), axis=axes, reduce="max", fill=-1)])
        for table in (inside, inside[:0]) if bounds == "raise" else (inside, outside):
            windows, canvas = run(x=array, starts=table)
            assert_same(windows, oracle.crops(array, table, size, axes, bounds))
            assert_same(canvas, oracle.paste(windows, table, (6, 5), axes, "max", fill=-1))
    batched = runner(rs.crops(x, starts, (1, 2), batched=True, bounds="clamp"))(x=array[:3], starts=inside)
    assert_same(batched, np.stack([array[0, :1, :2], array[1, 1:, 3:5], array[2, 1:, 2:4]]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_take_in_every_mode(dtype):
    x, table = rs.input((None,), "float32", "x"), rs.input((None,), dtype, "i")
    array, limits = np.arange(7, dtype=np.float32), np.iinfo(dtype)
    indices = [limits.min, 3, 7, limits.max]
    wrapped, clipped = runner([rs.take(x, table, mode="wrap"), rs.take(x, table, mode="clip")])(
        x=array, i=np.array(indices, dtype)
    )
    assert wrapped.tolist() == [index % 7 for index in indices]
    assert clipped.tolist() == [0, 3, 6, 6]
    with pytest.raises(Exception, match="out of data bounds"):
        runner(x[table])(x=array, i=np.array([limits.max], dtype))


def test_what_restride_refuses_fails_in_the_model():
    a, b, starts = rs.input(("n",), "float32", "a"), rs.input(("n",), "float32", "b"), rs.input((1, 1), "int64", "s")
    ones = np.ones(5, np.float32)
    for tensor, arrays, message in [
        (a + b, {"a": ones, "b": ones[:1]}, "input 'b' must have the extent n"),
        (rs.split(a, 2)[0], {"a": ones}, "does not divide into 2 equal sections"),
        (a[5], {"a": ones}, "index 5 is out of bounds"),
        (a[-6], {"a": ones}, "index -6 is out of bounds"),
        (a.reshape(-1, 2)[:0], {"a": ones}, "cannot reshape"),
        (rs.crops(a, starts, 2), {"a": ones, "s": [[-1]]}, "a window leaves its axis"),
        (rs.crops(a, starts, 2), {"a": ones, "s": [[4]]}, "a window leaves its axis"),
        (rs.fold(rs.input((None, 2), "float32", "w"), 6, 2), {"w": np.ones((2, 2), np.float32)}, "gives 3 windows"),
        (rs.squeeze(rs.broadcast_to(rs.lazy(ones[:1]), b.shape), 0), {"b": ones}, "must have extent 1"),
        (rs.repeat(a, rs.input((None,), "int64", "r")[1]), {"a": ones, "r": [1]}, "index 1 is out of bounds"),
    ]:
        with pytest.raises(Exception, match=message):
            runner(tensor)(**arrays)


FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", [*dict.fromkeys(REAL), *map(np.dtype, FLOAT8)], ids=str)
def test_every_dtype(dtype):
    array = chains.values(random.Random(0), (4, 6), dtype)
    if dtype.kind not in "biu":
        array[0, :4], array[2, 1] = np.array([-0.0, np.inf, np.nan, 0.0]).astype(dtype), np.nan

    def steps(x):
        windows = rs.unfold(x, 3, 2, axis=0, edge="shift")
        return [
            *[rs.pad(x, 2, mode) for mode in ("constant", "edge", "symmetric")],
            rs.tile(x.T[::-1], 2),
            *[rs.fold(windows, 4, 2, axis=0, edge="shift", reduce=how) for how in ("sum", "mean", "last")],
            *[rs.paste(x, [[0], [1], [1], [9]], 12, reduce=how, fill=1) for how in ("max", "min")],
            x + x[::-1],
            x * x[::-1],
            *([] if dtype.kind == "b" else [-x, x - x[::-1], x / x[::-1], rs.clip(x, 1, 9), rs.rint(x)]),
        ]

    with rs.config(backend="numpy"):
        expected = rs.fuse(steps)(array)
    for position, result in enumerate(runner(steps(rs.input((None, 6), dtype, "x")))(x=array)):
        assert_same(result, expected[position], position)


def test_every_cast():
    dtypes = [*dict.fromkeys(REAL), *map(np.dtype, FLOAT8)]
    for source in dtypes:
        array = np.array([0, 1, 2.5, 3.75, 100, 0.3]).astype(source)
        for result, target in zip(runner([rs.input((6,), source, "x").astype(d) for d in dtypes])(x=array), dtypes):
            wide = array.astype(np.float64)
            assert_same(result, wide.astype(target), (source, target))


def test_float64_is_rounded_to_float16_once():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves + np.append(halves[1:], 2.0**16)) / 2
    array = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, np.inf, np.nan]])
    array = np.concatenate([array, -array])
    with np.errstate(over="ignore"):
        assert_same(runner(rs.input((None,), "float64", "x").astype("float16"))(x=array), array.astype(np.float16))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "uint8", "float16"])
def test_a_sum_over_an_axis_that_may_be_broadcast(dtype):
    x, g = rs.input((None, 2), dtype, "x"), rs.input((3, 2), dtype, "g")
    run = runner(rs.vjp(lambda x: rs.broadcast_to(x, (3, 2)), x)[1](g)[0])
    gradient = chains.values(random.Random(0), (3, 2), np.dtype(dtype), whole=dtype == "float16")
    assert_same(run(x=gradient[:1], g=gradient), gradient.sum(0, dtype, keepdims=True))
    assert_same(run(x=gradient, g=gradient), gradient)


@pytest.mark.parametrize("dtype", ["U3", object, np.dtypes.StringDType()], ids=str)
def test_strings(dtype):
    def steps(x):
        windows = rs.unfold(rs.pad(x, 1, constant_values="é"), 2, 3, fill="")
        return rs.fold(rs.tile(windows, (2, 1, 1)), 5, 3, reduce="last", fill="-")[::-1]

    array = np.array([["a", "bb", "ccc"], ["", "e", "ff"]], dtype)
    result = runner(steps(rs.input((None, 3), dtype, "x")))(x=array.astype(object))
    assert result.tolist() == steps(array).tolist()


def test_dialects():
    array = np.arange(96, dtype=np.float32).reshape(2, 4, 3, 4)
    for chain in [
        lambda x: paddle.strided_slice(x, [3, 0], [-1, 0], [-9, 1], [-2, 1]),
        lambda x: tensorflow.strided_slice(x, [1, 0, 0, 3], [2, 0, 0, 0], [1, 1, 1, -2], 0, 8, 2, 4, 1),
        lambda x: acl.strided_slice(x, [9, 1], [0, 2], [-1, 1], shrink_mask=2),
        lambda x: megengine.sliding_window_transpose(megengine.sliding_window(x, 2, 1, 2), (3, 4), 2, 1, 2),
        lambda x: torch.fold(torch.unfold(x, 2, padding=1), (3, 4), 2, padding=1),
        lambda x: torch.pixel_unshuffle(torch.pad(torch.pixel_shuffle(x, 2), (2, -2, 1, 1), "circular"), 2),
        lambda x: torch.pad(x, (1, 2, 2, 0), "reflect"),
    ]:
        for shape in (array.shape, (None,) * 4):
            assert_same(runner(chain(rs.input(shape, "float32", "x")))(x=array), chain(array))


def test_mnn_variables():
    x, array = mnn.placeholder([-1, 4]), np.arange(8, dtype=np.float32).reshape(2, 4)
    parts = mnn.split(mnn.pad(mnn.reshape(x, [0, 2, -1]), [[0, 0], [1, 0], [0, 0]]), [1, -1], 1)
    with pytest.raises(rs.ShapeError, match="resize"):
        export(parts)
    x.resize([2, 4])
    zeros, rest = runner(parts)(input_0=array)
    assert_same(zeros, np.zeros((2, 1, 2), np.float32))
    assert_same(rest, array.reshape(2, 2, 2))


def test_an_mnn_placeholder_that_is_reached_by_two_paths_is_one_input():
    x, array = mnn.placeholder([2, 3]), np.arange(6, dtype=np.float32).reshape(2, 3)
    first = mnn.reshape(x, [3, 2])
    for result in runner([mnn.reshape(x, mnn.shape(first)), first])(input_0=array):
        assert_same(result, array.reshape(3, 2))


def test_the_optimiser_changes_no_arithmetic():
    def steps(x):
        return [
            1 / x * x[::-1],
            0 - x,
            x / 1 * 1,
            x.astype("float16").astype("float32") * 3,
            (x.astype("float16") + 1) / 3,
        ]

    array = chains.values(random.Random(0), (200,), np.dtype("float32"))
    for result, expected in zip(runner(steps(rs.input((200,), "float32", "x")))(x=array), steps(array), strict=True):
        assert_same(result, expected)


def test_outputs_and_held_arrays():
    x, held = rs.input((2,), "int32", "output"), np.arange(4, dtype=">i4")[::-2]
    model = export({"same": x, "held": rs.lazy(held), "sum": x + held, "again": x + held})
    assert [value.name for value in model.graph.output] == ["same", "held", "sum", "again"]
    results = runner([x, rs.lazy(held), x + held, x + held])(output=np.int32([5, 6]))
    assert [result.tolist() for result in results] == [[5, 6], [3, 1], [8, 7], [8, 7]]
    assert runner(x[::-1])(output=np.int32([5, 6])).tolist() == [6, 5]


def test_windows_over_no_axes():
    assert runner(rs.fold(rs.unfold(rs.input((2,), "int8", "x"), ()), ()))(x=np.int8([1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize("edge", ["drop", "pad", "shift"])
def test_window_and_stride_given_at_run_time(edge):
    x, window, stride = rs.input((None,), "float32", "x"), *(rs.input((), "int64", name) for name in "ws")
    windows = rs.unfold(x, window, stride, edge=edge)
    run, array = runner([windows, rs.fold(windows, x.shape[0], stride, edge=edge, fill=2)]), np.arange(9, dtype="f4")
    for w, s in itertools.product((1, 3, 9), (1, 3, 4)):
        cut, merged = run(x=array, w=w, s=s)
        assert_same(cut, oracle.unfold(array, [w], [s], [1], [(0, 0)], [0], edge))
        assert_same(merged, oracle.fold(cut, [9], [s], [1], [(0, 0)], [0], edge, fill=2))


def test_a_long_chain_needs_no_deep_recursion():
    x = rs.input((None,), "int32", "x")
    for _ in range(400):
        x = (x + 1)[::-1]
    assert runner(x)(x=np.int32([1, 2])).tolist() == [401, 402]


@pytest.mark.parametrize("dtype", ["complex64", "datetime64[s]", "S5", "longdouble", "i2,f4"])
def test_a_dtype_that_the_runtime_lacks_is_refused_by_name(dtype):
    with pytest.raises(TypeError, match=re.escape(str(np.dtype(dtype)))):
        export(rs.input((2,), dtype, "x")[::-1])


def test_other_refusals():
    with pytest.raises(TypeError, match=r"restride\.input"):
        export(np.ones(2))
    with pytest.raises(TypeError, match=r"restride\.input"):
        rs.fuse(export)(np.ones(2))
    with pytest.raises(TypeError, match="Cast from float32"):
        export(rs.input((2,), "float32", "x").astype(str))
    with pytest.raises(TypeError, match="0 is not one"):
        export(rs.pad(rs.input((2,), object, "x"), 1))
    with pytest.raises(rs.ShapeError, match="two inputs called 'x'"):
        export(rs.input((2,), "float32", "x") + rs.input((2,), "int8", "x"))
