"""Each operation's arguments and errors, against NumPy."""

# ruff: noqa: B023  (each lambda is called before its loop moves on)

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.exceptions import AxisError
from oracle import assert_same
from samples import counting

import restride as rs

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMBERS = [*map(np.dtype, "?bBhHiIlLefdgFD"), BFLOAT16]
OTHERS = [*map(np.dtype, ("U3", "S3", "O", "datetime64[s]", "timedelta64[ms]", "i2,f4")), np.dtypes.StringDType()]
SHAPES = [(), (0,), (1,), (4,), (2, 0), (2, 3), (1, 3, 1), (2, 3, 4)]
AXES = [None, 0, 1, -1, -2, 3, -4, (), (0,), (0, -1), (1, 1), [1, 0], np.int8(0), 0.0]

pytestmark = pytest.mark.usefixtures("without_compiling")


def assert_like_numpy(ours, theirs, note):
    """The same arrays, or a refusal by both."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = theirs()
    except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError) as error:
        expected = error
    try:
        with warnings.catch_warnings(action="ignore"):
            actual = ours()
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        assert isinstance(expected, Exception), (note, error)
        assert not isinstance(expected, AxisError) or isinstance(error, AxisError | TypeError | rs.ShapeError), note
        assert type(error) is not ValueError or type(expected) is not ValueError or "shape" not in str(expected), note
        return
    assert not isinstance(expected, Exception), (note, expected)
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected), note
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b, note)
    else:
        assert_same(actual, expected, note)


def grid(**options):
    return [dict(zip(options, values)) for values in itertools.product(*options.values())]


ONE_AXIS = [0, 1, -1, 3, -4]
CALLS = {
    "reshape": grid(
        shape=[-1, (), 1, 0, [4, -1], (3, 2), (-1, -1), (0, -1), (3, -1, 1), np.array([2, 3]), 2.0], order="CF"
    ),
    "transpose": grid(axes=[None, (), (0,), (1, 0), [-1, 0, 1], (0, 0), (0, 2), np.array([2, 0, 1])]),
    "moveaxis": grid(source=[0, -1, (0, 1), (0, 0), 3, ()], destination=[0, -1, [-1, 0], ()]),
    "swapaxes": grid(axis1=ONE_AXIS, axis2=[0, -1]),
    "squeeze": grid(axis=[axis for axis in AXES if not isinstance(axis, list)]),
    "expand_dims": grid(axis=AXES),
    "broadcast_to": grid(shape=[(), 4, 0, (0, 4), (2, 3), [5, 2, 3], (2, 3, 0), (-1, 3), (2, 3, 4)]),
    "flip": grid(axis=AXES),
    "roll": grid(shift=[0, -5, (1, 2), 2**62], axis=[None, 0, -1, (0, 0), (0, -1), 3]),
    "tile": grid(reps=[0, 1, 2, (), (2, 0), [1, 2, 1, 2], np.array([2, 1])]),
    "repeat": grid(
        repeats=[0, 2, [2], [1, 0], [0, 2, 1], np.array([3, 0, 0, 1]), [1, -1], [[1, 2]]], axis=[None, *ONE_AXIS]
    ),
    "split": grid(indices_or_sections=[1, 2, 3, 0, -1, [], [1], [3, 1, -1, 9], np.array([2])], axis=[0, -1, 3]),
    "array_split": grid(indices_or_sections=[1, 3, 5, 17, 0, (1, 2)], axis=[0, -1, 3]),
    "unstack": grid(axis=ONE_AXIS),
    "take": grid(
        indices=[0, -1, [], [[0, 1], [-2, 0]], [7], np.array([1, 0], np.uint8)],
        axis=[None, 0, -1, 3],
        mode=["raise", "wrap", "clip"],
    ),
    "pad": grid(
        pad_width=[0, 5, (1, 2), [(2, 0)], [(0, 0), (1, 9)], [[1], [2]], (1, 2, 3), 1.0],
        mode=["constant", "edge", "reflect", "symmetric", "wrap"],
    ),
    "clip": grid(a_min=[None, 2, 2.5, -(2**40), [1, 5, 3]], a_max=[None, 1, 4, np.float32(3), 2**40]),
    "sliding_window_view": grid(
        window_shape=[0, 1, 2, 5, -1, (2, 2), (1, 0), ()], axis=[None, 0, -1, (0, 1), (-1, -1)]
    ),
    "copy": [{}],
    "rint": [{}],
}


def numpy_function(name):
    return getattr(np, name, None) or getattr(np.lib.stride_tricks, name)


@pytest.mark.parametrize("name", CALLS)
def test_arguments_as_in_numpy(name):
    ours, theirs = getattr(rs, name), numpy_function(name)
    for shape, options in itertools.product(SHAPES, CALLS[name]):
        x, note = counting(shape), (name, shape, options)
        assert_like_numpy(lambda: ours(x, **options), lambda: theirs(x, **options), note)


@pytest.mark.parametrize("name", ["concatenate", "stack"])
def test_joins_as_in_numpy(name):
    x = counting((2, 3))
    groups = [
        [],
        [x],
        x,
        (x, x[:1]),
        [x, x[:, :0]],
        [x, x[0]],
        [x[0, 0], x[1, 1]],
        [[1, 2], [3.5, 4]],
        [x, x / 2],
        [[], x[0]],
    ]
    groups += [[x.astype("u1"), x.astype("i1"), x.astype("f2")], [x.astype("U1"), x.astype("U4")], [x, x.astype("O")]]
    groups += [
        [x.astype("M8[s]"), x.astype("M8[ms]")],
        [x.astype("M8[s]"), x],
        [x.astype(BFLOAT16), x.astype("f4")],
        [x, x.astype("U1")],
    ]
    extras = [{}, {"dtype": "f4"}, {"dtype": "i2"}, {"dtype": "i2", "casting": "unsafe"}, {"casting": "no"}]
    for arrays, axis, extra in itertools.product(groups, [0, -1, 2, -4, None], extras):
        if extra.get("casting") == "unsafe" and any(np.asarray(array).dtype.kind in "UM" for array in arrays):
            continue
        options = {"axis": axis, **extra}
        assert_like_numpy(
            lambda: getattr(rs, name)(arrays, **options),
            lambda: getattr(np, name)(arrays, **options),
            (arrays, options),
        )


MOVES = [
    lambda x: np.roll(np.flip(x, 0).T.reshape(2, -1), 1, 1)[:, ::-2],
    lambda x: np.pad(np.tile(x, 2).repeat(2, 0), 3, "reflect"),
    lambda x: np.stack(np.split(np.concatenate([x, x]), 2), -1).take([2, 0], 1),
    lambda x: np.lib.stride_tricks.sliding_window_view(np.broadcast_to(x, (2, 2, 3)), 2, -1).copy(),
    lambda x: np.pad(x, 1),
    lambda x: x[1, 2, ...],
    lambda x: x[:0],
]


@pytest.mark.parametrize("dtype", NUMBERS + OTHERS, ids=str)
def test_every_dtype_moves(dtype):
    x = counting((2, 3), dtype)
    for position, move in enumerate(MOVES):
        # NumPy has no windows of variable-width strings.
        expected = move(x.astype(object)).astype(dtype) if dtype.kind == "T" else move(x)
        actual = move(rs.lazy(x)).compute()
        assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist()), (
            position
        )


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_arithmetic_and_casts_promote_as_in_numpy(dtype):
    x = counting((3,), dtype)
    others = [
        True,
        2,
        -1,
        300,
        2**70,
        0.1,
        1e300,
        2j,
        np.float32(2),
        np.array(2),
        [1, 2, 4],
        *[x.real.astype(other) for other in NUMBERS],
    ]
    for other, function in itertools.product(others, [np.add, np.subtract, np.multiply, np.divide]):
        if function is np.divide and "c" in (dtype.kind, np.asarray(other).dtype.kind):
            continue
        assert_like_numpy(lambda: function(other, rs.lazy(x)).compute(), lambda: function(other, x), (function, other))
    for low, high in [
        (2, None),
        (None, 2.5),
        (-1, 300),
        (np.int8(2), np.float16(2.5)),
        (3, 1),
        (np.nan, 2),
        (300, 400),
    ]:
        assert_like_numpy(lambda: rs.clip(x, low, high), lambda: np.clip(x, low, high), ("clip", low, high))
    for target in [*NUMBERS, "U", "S", "O", "m8[s]", float, int]:
        assert_like_numpy(lambda: rs.astype(x, target), lambda: x.astype(target), target)
    for function in (np.negative, np.rint):
        assert_like_numpy(lambda: function(rs.lazy(x)).compute(), lambda: function(x), function)


def test_lists_and_scalars_are_data():
    assert_same(rs.flip([[1, 2], [3, 4]], 1), np.array([[2, 1], [4, 3]]))
    assert_same(rs.tile(2.5, 2), np.array([2.5, 2.5]))
    assert_same(rs.take(["a", "b"], [1]), np.array(["b"]))
    assert_same(rs.pad([], 1), np.zeros(2))


def test_numpy_functions_take_their_own_keywords_and_positions():
    x = counting((2, 3))
    for function in [
        lambda x: np.reshape(x, shape=(3, 2), order="F", copy=True),
        lambda x: np.take(a=x, indices=[5], axis=1, mode="clip"),
        lambda x: np.take(x, [5], 1, None, "wrap"),
        lambda x: np.concatenate([x, x], 1, None),
        lambda x: np.stack(arrays=[x, x], axis=1),
        lambda x: np.clip(x, 2, 4, None),
        lambda x: np.clip(x, min=2),
        lambda x: np.pad(array=x, pad_width=1, mode="reflect", reflect_type="even"),
        lambda x: np.tile(A=x, reps=2),
        lambda x: np.flip(m=x),
        lambda x: np.broadcast_to(x, (2, 2, 3), False),
        lambda x: np.copy(x, "F", False),
        lambda x: np.astype(x, np.float32, copy=False),
        lambda x: x.astype("f4", order="F", casting="same_kind"),
        lambda x: x.clip(max=2).repeat(repeats=2, axis=0).squeeze().swapaxes(0, 1).ravel("F"),
    ]:
        assert_same(function(rs.lazy(x)).compute(), function(x))


BOUNDS = [None, *range(-4, 5), 2**63 - 1, -(2**63)]
STEPS = [None, 1, 2, 3, -1, -2, -3, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("step", STEPS)
def test_every_small_slice(step, scale):
    keys = [slice(start, end, step) for start, end in itertools.product(BOUNDS, repeat=2)]

    def every_slice(x):
        return np.concatenate([x[key] for key in keys])

    unknown = every_slice(rs.input((None,), "int32", "x"))
    for n in (0, 3) if scale == 1 else range(7):
        x = counting((n,))
        assert_same(rs.fuse(every_slice)(x), every_slice(x))
        assert_same(unknown.compute(x=x), every_slice(x))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_slice_bounds_known_only_at_run_time(dtype):
    x, limits, sliced = counting((2, 4)), np.iinfo(dtype), rs.fuse(rs.slice)
    values = [value for value in (limits.min, -2, 0, 3, limits.max) if value >= limits.min]
    for start, end, step in itertools.product(values, values, filter(None, values)):
        bounds = [np.array([value], dtype) for value in (start, end, 1, step)]
        assert_same(sliced(x, *bounds), x[:, start:end:step])
    for axis, step, error in [(2, 1, AxisError), (1, 0, rs.ShapeError)]:
        with pytest.raises(error, match="slice"):
            sliced(x, *np.array([[0], [1], [axis], [step]], dtype))


def test_indexing_as_in_numpy():
    x = counting((2, 3, 4))
    entries = [
        0,
        -3,
        np.int8(1),
        None,
        ...,
        slice(None, None, -2),
        [1, 0, 1],
        np.array([[1], [-1]]),
        np.array(1),
        [],
        1.0,
    ]
    for key in [
        *entries,
        *itertools.product(entries, repeat=2),
        *itertools.product(entries[:8], repeat=3),
        (0,) * 4,
        (),
    ]:
        if sum(np.ndim(entry) > 0 for entry in (key if isinstance(key, tuple) else [key])) < 2:
            assert_like_numpy(lambda: rs.lazy(x)[key].compute(), lambda: x[key], key)
    for key in (True, ([0, 0], [0, 0, 0]), "a"):
        with pytest.raises(IndexError):
            rs.lazy(x)[key]


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        (
            "uint8",
            [255, 7.0, True, np.int64(3), np.array(3)],
            [256, -1, 0.5, np.nan, np.inf, "1", None, 1j, np.int16(300)],
        ),
        ("int64", [2**63 - 1, -(2**63), 2.0**62], [2**63, 2.0**63, np.uint64(2**63), 2**70]),
        ("bool", [True, 0, 1], [2, 0.5, np.nan]),
        ("float16", [0.1, -0.0, np.inf, np.nan, 65504], [1e6, 70000, 1j, "1"]),
        (BFLOAT16, [0.1, -np.inf, np.nan, BFLOAT16.type(3)], [1e39, 1j]),
        (np.dtype(ml_dtypes.float8_e4m3fn), [0.1, np.nan], [np.inf, 1000]),
        (np.dtype(ml_dtypes.int4), [7, -8], [9, 0.5]),
        ("float64", [2**70], [10**400]),
        ("complex64", [1 + 2j], [1e300j]),
        ("U2", ["ab", ""], ["abc", 100]),
        ("S2", [b"ab"], [b"abc"]),
        ("O", [None, "a", 0.5], []),
        (
            "M8[s]",
            [np.datetime64("NaT"), np.datetime64("2020-01-01"), "2020-01-01"],
            [np.datetime64(1500, "ms"), "soon", 0.5, "2020-01-01T00:00:00.5"],
        ),
        ("m8[s]", [np.timedelta64(2, "m"), 3], [np.timedelta64(1500, "ms")]),
    ],
)
def test_a_constant_must_fit_the_dtype(dtype, held, refused):
    x = counting((1,), dtype)
    for value in held:
        assert_same(rs.pad(x, (1, 0), constant_values=value), np.array([value, x[0]], dtype), value)
    for value in refused:
        for call in (lambda v: rs.pad(x, 1, constant_values=v), lambda v: rs.unfold(x, 1, padding=1, fill=v)):
            with pytest.raises(ValueError, match="cannot hold"):
                call(value)


def test_pad_by_axis_and_by_side():
    x = counting((2, 3))
    for values in [(7, 8), [(5, 6), (7, 8)], np.array([[5], [6]])]:
        assert_same(rs.pad(x, (1, 2), constant_values=values), np.pad(x, (1, 2), constant_values=values))
    assert_same(rs.pad(x, {-1: (1, 2), 0: 1}), np.pad(x, [(1, 1), (1, 2)]))
    assert_same(rs.pad(x, 2, ["edge", "wrap"]), np.pad(np.pad(x, [(2, 2), (0, 0)], "edge"), [(0, 0), (2, 2)], "wrap"))


X = counting((2, 3))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (rs.ShapeError, r"reshape.*\(2, 3\).*\(4,\)", lambda **out: rs.reshape(X, 4, **out)),
        (rs.ShapeError, "reshape", lambda **out: rs.reshape(X, (2**32, 2**32, 6), **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.reshape(X[:0], (2**62, 2**62, 0), **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.broadcast_to(X, (2**62, 2, 3), **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.tile(X, 2**62, **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.repeat(X, [2**62, 2**62], 0, **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.pad(X, 2**63, "wrap", **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.unfold(X, 2**62, edge="pad", **out)),
        (rs.ShapeError, "overflows", lambda **out: rs.paste(X, [[0], [1]], 2**62, **out)),
        (rs.ShapeError, "limit is 64", lambda **out: rs.expand_dims(X, range(63), **out)),
        (rs.ShapeError, "slice: the step on axis 1", lambda **out: rs.slice(X, [0], [1], [1], [0], **out)),
        (rs.ShapeError, "twice", lambda **out: rs.slice(X, [0, 0], [1, 1], [1, -1], **out)),
        (rs.ShapeError, "equally long", lambda **out: rs.slice(X, [0], [1, 1], **out)),
        (rs.ShapeError, "crop 2 and 2 cells from axis 1", lambda **out: rs.pad(X, {1: -2}, **out)),
        (rs.ShapeError, "unfold: .*4 .*axis 1", lambda **out: rs.unfold(X, 4, **out)),
        (rs.ShapeError, "stride", lambda **out: rs.unfold(X, 2, 0, **out)),
        (rs.ShapeError, "padding", lambda **out: rs.unfold(X, 2, padding=(1, 1), **out)),
        (rs.ShapeError, "fold: size 5 .* 3 windows", lambda **out: rs.fold(X, 5, **out)),
        (rs.ShapeError, "starts", lambda **out: rs.crops(X, [[0, 0]], 2, **out)),
        (AxisError, "flip: axis 2", lambda **out: rs.flip(X, 2, **out)),
        (AxisError, "unfold: axis -3", lambda **out: rs.unfold(X, 2, axis=-3, **out)),
        (AxisError, "axis", lambda **out: rs.roll(X, 1, 2**70, **out)),
        (IndexError, "3", lambda **out: rs.take(X, [0, 1, 3], 1, **out)),
        (IndexError, "axis 1", lambda **out: rs.take(X, np.array([0, 1, 2**64 - 1], np.uint64), 1, **out)),
        (IndexError, "-1", lambda **out: rs.crops(X[0], [[0], [-1]], 3, **out)),
        (TypeError, "take: indices", lambda **out: rs.take(X, [0.5], **out)),
        (rs.ShapeError, "negative", lambda **out: rs.tile(X, -1, **out)),
        (TypeError, "tile: reps", lambda **out: rs.tile(X, 1.5, **out)),
        (TypeError, "max", lambda **out: rs.fold(X * 1j, 4, reduce="max", **out)),
        (ValueError, "weights", lambda **out: rs.fold(X, 4, weights="hann", **out)),
        (ValueError, "pad: mode", lambda **out: rs.pad(X, 1, "mean", **out)),
    ],
)
def test_bad_input_names_its_cause_before_any_write(error, message, call):
    out = np.zeros_like(X)
    for options in ({}, {"out": out}):
        with pytest.raises(error, match=message):
            call(**options)
    assert not out.any()


def test_huge_steps_that_are_never_taken():
    x = counting((5,))
    assert_same(rs.unfold(x, 2, 2**70), x[None, :2])
    assert_same(rs.unfold(x, 1, dilation=2**70), x[:, None])
    assert_same(rs.fold(x[None], 5, 2**70), x)
    assert_same(rs.roll(x, 5**40 + 1), np.roll(x, 1))
    deep = np.ones((40, 2, 40, 1), int)
    options = {"size": (79, 5), "stride": (1, 2**70), "dilation": (1, 2**70), "edge": "shift"}
    expected = rs.fold(deep, (79, 5), (1, 4))
    assert_same(rs.fold(deep, **options), expected)
    assert_same(rs.fold(rs.lazy(deep), **options)[:, 3:].compute(), expected[:, 3:])


def test_constants_in_either_byte_order():
    x, swapped = np.arange(6.0), np.dtype(float).newbyteorder()
    padded = rs.pad(rs.lazy(x).astype(swapped), 1, constant_values=2).compute()
    assert padded.dtype == swapped and padded.tolist() == [2, *x, 2]
    assert rs.crops(rs.lazy(x).astype(swapped), [[5]], [2], bounds="pad").compute().tolist() == [[5, 0]]
    assert_same(rs.clip(x, np.full(6, 2, swapped)), x.clip(2))


@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.opencl_cases(1)
def test_a_weighted_mean_of_integers_stays_in_range(dtype, backend):
    top = np.iinfo(dtype).max
    mean = rs.fold(np.full((3, 2), top, dtype), 4, reduce="mean", weights="hann")
    assert all(top - value < 2**13 for value in mean.tolist())


def test_records_keep_the_bytes_between_their_fields(backend):
    raw = np.random.default_rng(0).integers(0, 256, (5, 16), np.uint8)
    x, order = raw.view(np.dtype("u1,f8", align=True))[:, 0], np.arange(5)[::-1]
    for moved in (rs.flip(x), rs.take(x, order), rs.paste(x[:, None], order[:, None], [5], reduce="last")):
        assert moved.tobytes() == raw[::-1].tobytes()


def test_a_cast_of_records():
    x = np.array([(1, 2.5), (3, 4.5)], "u1,f8")
    assert_same(rs.flip(rs.lazy(x).astype("i4,f4")).astype("f8,f8").compute(), x[::-1].astype("f8,f8"))


@pytest.mark.parametrize(
    ("x", "steps", "expected"),
    [
        ([5, 6, 7, 8], lambda x: rs.unfold(rs.pad(x, (-2, 0)), 2, padding=[(1, 0)]), [[0, 7], [7, 8]]),
        (
            [[1, 2, 3], [4, 5, 6]],
            lambda x: rs.pad(x, {0: (2, 0)}).reshape(2, 2, 3).reshape(4, 3)[1:3],
            [[0, 0, 0], [1, 2, 3]],
        ),
        (np.zeros((0, 6)), lambda x: rs.reshape(rs.reshape(x, (3, 2, -1)), (0, 0, 5)), np.zeros((0, 0, 5))),
        ([1, 2, 3], lambda x: rs.pad(x, (7, 1), "wrap"), [3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1]),
        ([1, 2, 3, 4, 5], lambda x: rs.pad(x, (-3, 3), "reflect"), [4, 5, 4, 5, 4]),
        (range(4), lambda x: rs.slice(x, [-1], [2**63 - 1], steps=[-1]), []),
        (range(4), lambda x: rs.slice(x, [-1], [-(2**63)], steps=[-1]), [3, 2, 1, 0]),
        (range(7), lambda x: x[5:0:-3], [5, 2]),
        (range(7), lambda x: x[4::-2], [4, 2, 0]),
        ([1, np.inf, 3, np.nan], lambda x: rs.unfold(x, 2), [[1, np.inf], [np.inf, 3], [3, np.nan]]),
        (range(1, 9), lambda x: rs.fold(rs.unfold(x, 5, 2), 8, 2), [1, 2, 6, 8, 10, 6, 7, 0]),
    ],
)
@pytest.mark.opencl_cases(3)
def test_cases_that_have_broken_other_engines(x, steps, expected, backend):
    x, expected = np.array(x, np.float32), np.array(expected, np.float32)
    with rs.config(backend=backend):
        assert_same(rs.fuse(steps)(x), expected)
    with rs.config(backend="numpy"):
        assert_same(steps(x), expected)
        assert_same(steps(rs.input([None] * x.ndim, name="x")).compute(x=x), expected)


def test_a_crop_hides_its_cells_from_every_later_border():
    for n, cut, width, mode in itertools.product(
        (1, 2, 4), (0, 1, 3), (0, 1, 9), ("constant", "edge", "reflect", "symmetric", "wrap")
    ):
        x = counting((n + cut,))
        assert_same(rs.pad(x, (-cut, width), mode), np.pad(x[cut:], (0, width), mode))
        windows = rs.unfold(rs.pad(rs.lazy(x), (-cut, 0)), 1, padding=[(width, 1)], mode=mode)
        assert_same(windows.compute()[:, 0], np.pad(x[cut:], (width, 1), mode))


def test_a_border_survives_reshapes_and_any_slice():
    padded, lazy = np.pad(X, [(2, 0), (0, 1)]), rs.pad(rs.lazy(X), [(2, 0), (0, 1)])
    for shape, (start, stop) in itertools.product([(2, 8), (8, 2), (16, 1)], itertools.combinations(range(5), 2)):
        assert_same(lazy.reshape(2, 2, 4).reshape(shape)[start:stop].compute(), padded.reshape(shape)[start:stop])


def test_fold_counts_each_window_and_fills_the_remainder():
    for n, window, stride in itertools.product(range(5, 9), range(1, 6), range(1, 5)):
        x, expected = counting((n,)), np.zeros(n, np.int32)
        for start in range(0, n - window + 1, stride):
            expected[start : start + window] += x[start : start + window]
        assert_same(rs.fold(rs.unfold(rs.lazy(x), window, stride), n, stride).compute(), expected)


@pytest.mark.parametrize("join", ["concatenate", "stack"])
@pytest.mark.parametrize(
    ("dtypes", "target"), [(("i1", "f4"), str), (("U5", "U2"), "U"), (("S2", "i8"), bytes), (("M8[s]", "M8[ms]"), "M8")]
)
def test_a_join_gives_one_size_to_a_dtype_that_has_none(join, dtypes, target):
    for order in itertools.permutations(dtypes):
        parts = [counting((2, 6), dtype) for dtype in order]
        assert_same(getattr(rs, join)(parts, dtype=target), getattr(np, join)(parts, dtype=target))


def test_a_dtype_with_axes_is_refused():
    with pytest.raises(TypeError, match="would add axes"):
        rs.astype(counting((2, 2)), "(2,)f4")
