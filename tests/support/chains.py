"""Random chains of operations, each step with its restride form and its oracle."""

import math
from collections.abc import Callable
from typing import NamedTuple

import filter_oracle
import ml_dtypes
import numpy as np
import oracle
import resize_oracle

import restride as rs
from restride import ops
from restride.frontend.tensor import call

NUMBERS = [
    *map(np.dtype, ("float32", "float32", "float32", "uint8", "uint8", "int16", "float16", "int32", "float64")),
    *map(np.dtype, ("int8", "int64", "uint16", "uint32", "uint64", "bool", "complex64", "complex128")),
    np.dtype(ml_dtypes.bfloat16),
]
WORDS = [*map(np.dtype, ("U3", "S5", "datetime64[s]", "i2,u1,f4"))]
REFERENCES = [np.dtype(object), np.dtypes.StringDType()]

LARGEST = 60_000
MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


class Step(NamedTuple):
    text: str
    ours: Callable
    theirs: Callable


class Chain(NamedTuple):
    input: np.ndarray
    steps: list
    expected: np.ndarray

    def apply(self, x):
        for step in self.steps:
            x = step.ours(x)
        return x

    def __repr__(self):
        x = self.input
        return f"{x.dtype}{list(x.shape)} with strides {x.strides}: " + " -> ".join(step.text for step in self.steps)


def _numpy(name, *args, **kwargs):
    """A step whose oracle is NumPy's function of the same name."""
    return Step(
        f"{name}{args}{kwargs or ''}",
        lambda x: getattr(rs, name)(x, *args, **kwargs),
        lambda x: getattr(np, name)(x, *args, **kwargs),
    )


def _same(text, function):
    return Step(text, function, function)


def _is_number(dtype):
    return dtype.kind in "biufc" or "float" in dtype.name


def _axes(rng, x, most):
    return rng.sample(range(x.ndim), rng.randint(1, min(x.ndim, most)))


def _fill(rng, x):
    return rng.choice([0, 1]) if _is_number(x.dtype) else values(rng, (1,), x.dtype)[0]


def index(rng, x):
    def entry(n):
        if n and rng.random() < 0.1:
            return rng.randrange(-n, n)
        if rng.random() < 0.35:
            return slice(None)
        step = rng.choice([1, 1, 1, -1, -1, 2, -2, 3, -3, 5])
        ends = [rng.choice([None, rng.randint(0, n // 4 + 1)]), rng.choice([None, -rng.randint(1, n // 4 + 1), n + 2])]
        return slice(*ends[:: 1 if step > 0 else -1], step)

    key = [entry(n) for n in x.shape]
    if rng.random() < 0.15:
        key.insert(rng.randint(0, len(key)), None)
    return _same(f"{key}", lambda x: x[(*key, ...)])


def transpose(rng, x):
    return _numpy("transpose", rng.sample(range(x.ndim), x.ndim))


def reshape(rng, x):
    shape, left = [], x.size
    while left and len(shape) < 4 and rng.random() < 0.75:
        shape.append(rng.choice([d for d in range(1, min(left, 130) + 1) if left % d == 0]))
        left //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rng.choice([left, -1]))
    return _numpy("reshape", shape)


def regroup(rng, x):
    """A reshape that splits or joins neighbouring axes, as real code does."""
    axis = rng.randrange(x.ndim)
    factors = [d for d in (2, 3, 4, 8, 16) if x.shape[axis] % d == 0]
    if factors and rng.random() < 0.6:
        d = rng.choice(factors)
        return _numpy("reshape", (*x.shape[:axis], x.shape[axis] // d, d, *x.shape[axis + 1 :]))
    return _numpy("reshape", (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def pad(rng, x):
    mode, fill = rng.choice(["constant", "constant", "edge", "reflect", "symmetric", "wrap"]), _fill(rng, x)
    widths = [(0, 0)] * x.ndim
    for axis in _axes(rng, x, 3):
        n = x.shape[axis]
        if n or mode == "constant":
            widths[axis] = tuple(rng.choice([0, 1, 1, 2, 3, min(2 * n + 1, 40), -(n // 3)]) for _ in range(2))
    return Step(
        f"pad({widths}, {mode}, {fill})",
        lambda x: rs.pad(x, widths, mode, constant_values=fill),
        lambda x: oracle.pad(x, widths, mode, fill),
    )


def _grid(rng, count):
    return {
        "stride": [rng.choice([1, 1, 2, 3, 4, 8]) for _ in range(count)],
        "dilation": [rng.choice([1, 1, 1, 2, 3]) for _ in range(count)],
        "padding": [rng.choice([(0, 0), (0, 0), (1, 1), (2, 0), (1, 3)]) for _ in range(count)],
        "edge": rng.choice(["drop", "drop", "pad", "shift"]),
    }


def unfold(rng, x):
    axes = _axes(rng, x, 2)
    options = _grid(rng, len(axes)) | {"axis": axes, "fill": _fill(rng, x)}
    options["mode"] = "constant" if 0 in x.shape else rng.choice(["constant", "constant", "reflect", "edge", "wrap"])
    room = [(x.shape[a] + sum(p) - 1) // d + 1 for a, p, d in zip(axes, options["padding"], options["dilation"])]
    if min(room) < 1:
        options["edge"] = "pad"
    window = [max(min(rng.choice([1, 2, 3, 3, 4, 5, 7, 16, 40]), most), 1) for most in room]
    return Step(
        f"unfold({window}, {options})",
        lambda x: rs.unfold(x, window, **options),
        lambda x: oracle.unfold(x, window, **options),
    )


def _reduction(rng, x, window, linear):
    kinds = ["last"] if not _is_number(x.dtype) else ["sum", "sum", "last"]
    if _is_number(x.dtype) and not linear:
        kinds += [] if x.dtype.kind == "c" else ["mean", "max", "min"]
    options = {"reduce": rng.choice(kinds), "fill": 0 if linear else _fill(rng, x)}
    weighted = options["reduce"] == "mean" or (options["reduce"] == "sum" and x.dtype.kind == "f")
    if weighted and rng.random() < 0.3:
        options["weights"] = np.random.default_rng(rng.randrange(999)).integers(0, 4, window).astype(np.float32)
    return options


def fold(rng, x, linear=False):
    if x.ndim < 2 or 0 in x.shape:
        return None
    count = rng.randint(1, min(x.ndim // 2, 3))
    axes, options, size = rng.sample(range(x.ndim - count), count), _grid(rng, count), []
    if math.prod(x.shape[a] for a in axes) > 1500:
        return None
    for a, w, s, d, p in zip(axes, x.shape[-count:], *(options[name] for name in ("stride", "dilation", "padding"))):
        slack = rng.randrange(s) if options["edge"] == "drop" else -rng.randrange(s) * (x.shape[a] > 1)
        size.append((x.shape[a] - 1) * s + (w - 1) * d + 1 + slack - sum(p))
        if options["edge"] == "pad" and len(oracle.window_starts(size[-1], w, s, d, p, "pad")[0]) != x.shape[a]:
            return None  # the last window would start past the data
    if min(size) < 0 or x.size * math.prod(size) > 50 * LARGEST * math.prod(x.shape[a] for a in axes):
        return None
    options |= {"axis": axes} | _reduction(rng, x, x.shape[-count:], linear)
    return Step(
        f"fold({size}, {options})", lambda x: rs.fold(x, size, **options), lambda x: oracle.fold(x, size, **options)
    )


def paste(rng, x, linear=False):
    if x.ndim < 2 or x.shape[0] > 300:
        return None
    axes = _axes(rng, x[0:0].reshape(0, *x.shape[2:]), 2)
    window = [x.shape[a + 1] for a in axes]
    size = [rng.randint(0, 2 * w + 9) for w in window]
    starts = np.array([[rng.randint(-w - 1, n + 1) for w, n in zip(window, size)] for _ in x], int).reshape(
        -1, len(axes)
    )
    options = {"axis": axes} | _reduction(rng, x, window, linear)
    return Step(
        f"paste({starts.tolist()}, {size}, {options})",
        lambda x: rs.paste(x, starts, size, **options),
        lambda x: oracle.paste(x, starts, size, **options),
    )


def crops(rng, x):
    axes, bounds = _axes(rng, x, 2), rng.choice(["raise", "clamp", "pad"])
    size, margin = [rng.randint(min(1, x.shape[a]), x.shape[a]) for a in axes], 0 if bounds == "raise" else 3
    rows = [
        [rng.randint(-margin, x.shape[a] - w + margin) for a, w in zip(axes, size)] for _ in range(rng.randint(1, 4))
    ]
    starts = np.array(rows)
    return Step(
        f"crops({rows}, {size}, {axes}, {bounds})",
        lambda x: rs.crops(x, starts, size, axis=axes, bounds=bounds),
        lambda x: oracle.crops(x, starts, size, axes, bounds),
    )


def take(rng, x):
    axis = rng.randrange(x.ndim)
    n, shape = x.shape[axis], rng.choice([(), (1,), (5,), (37,), (2, 3)])
    if not n:
        return None
    return _numpy("take", np.random.default_rng(rng.randrange(999)).integers(-n, n, shape).astype(np.int32), axis)


def resize(rng, x):
    """Only nearest, since the order of a filter's terms is restride's own."""
    if 0 in x.shape:
        return None
    axes, coordinates = _axes(rng, x, 2), rng.choice(["half_pixel", "align_corners", "asymmetric"])
    size = [rng.randint(1, 2 * x.shape[axis] + 1) for axis in axes]
    return Step(
        f"resize({size}, {axes}, {coordinates})",
        lambda x: rs.resize(x, size, axis=axes, method="nearest", coordinates=coordinates),
        lambda x: resize_oracle.nearest(x, size, axes, coordinates),
    )


def _holds_small_whole_numbers(x):
    """Then a filter's sums are exact, in any order."""
    if not _is_number(x.dtype) or x.dtype.kind in "bc" or 0 in x.shape:
        return False
    wide = x.astype(np.float64)
    return bool(((abs(wide) < 2**15) & (wide == np.rint(wide))).all())


def correlate(rng, x):
    if not _holds_small_whole_numbers(x) or x.dtype.kind not in "iu":  # a sum of zeros may have either sign
        return None
    axes, mode = _axes(rng, x, 2), rng.choice(MODES)
    weights = values(rng, [rng.randint(1, 4) for _ in axes], np.dtype("float32"), whole=True) / 4
    options = {"axis": axes, "mode": mode, "fill": _fill(rng, x)}
    return Step(
        f"correlate({weights.tolist()}, {options})",
        lambda x: rs.correlate(x, weights, **options),
        lambda x: filter_oracle.correlate(x, weights, **options),
    )


def warp(rng, x):
    """Positions are quarters of a cell, so no product rounds."""
    if 0 in x.shape or not _is_number(x.dtype):
        return None
    axes, is_exact = _axes(rng, x, 2), x.dtype.kind in "iu" and _holds_small_whole_numbers(x)
    matrix = np.eye(len(axes) + 1, dtype=np.float32)
    matrix[:-1] += values(rng, matrix[:-1].shape, matrix.dtype, whole=True) / 4
    size = [rng.randint(1, x.shape[axis] + 3) for axis in axes]
    options = {"axis": axes, "mode": rng.choice(MODES), "fill": _fill(rng, x)}
    options["method"] = rng.choice(["nearest", "linear"]) if is_exact else "nearest"
    return Step(
        f"warp({matrix.tolist()}, {size}, {options})",
        lambda x: rs.warp(x, matrix, size, **options),
        lambda x: filter_oracle.warp(x, filter_oracle.positions(matrix, size), **options),
    )


def roll(rng, x):
    axes = _axes(rng, x, 2)
    return (
        _numpy("roll", rng.randint(-9, 9))
        if rng.random() < 0.15
        else _numpy("roll", [rng.randint(-9, 9) for _ in axes], axes)
    )


def flip(rng, x):
    return _numpy("flip", _axes(rng, x, 3))


def repeat(rng, x):
    kind, axis = rng.randrange(3), rng.randrange(x.ndim)
    if kind == 0:
        return _numpy("tile", [rng.randint(1, 3) for _ in range(rng.randint(1, min(x.ndim + 1, 3)))])
    if kind == 1:
        return _numpy("repeat", rng.randint(1, 4), axis)
    return _numpy("broadcast_to", (rng.randint(1, 3), *[rng.choice([3, 17]) if n == 1 else n for n in x.shape]))


def join(rng, x):
    axis, other, cuts = rng.randrange(x.ndim), rng.randrange(x.ndim), rng.choice([2, 3, 5])
    new_axis = rng.choice([-1, -1, rng.randint(0, x.ndim)])
    return rng.choice(
        [
            _same(f"join with flip({other}) on {axis}", lambda x: np.concatenate([x, np.flip(x, other)], axis)),
            _same(f"swap {cuts} parts of {axis}", lambda x: np.concatenate(np.array_split(x, cuts, axis)[::-1], axis)),
            _same(
                f"{cuts} rolls on {new_axis}", lambda x: np.stack([np.roll(x, i, other) for i in range(cuts)], new_axis)
            ),
        ]
    )


def cast(rng, x):
    if not _is_number(x.dtype):
        return None
    target = rng.choice(NUMBERS)
    if x.dtype.kind == "c" and target.kind != "c":
        return None
    if target.kind in "iu" and x.dtype.kind not in "biu":  # only casts that are in range are defined
        wide, limits = x.astype(np.float64), np.iinfo(target)
        if not ((wide > limits.min - 1.0) & (wide < limits.max)).all():
            return None
    return _numpy("astype", target)


def arithmetic(rng, x, linear=False):
    if not _is_number(x.dtype) or x.dtype.kind == "b":
        return None
    shape = [n if rng.random() < 0.4 else 1 for n in x.shape[rng.randint(0, x.ndim) :]]
    other, axis = values(rng, shape, rng.choice([x.dtype, np.dtype("float32")]), whole=linear), rng.randrange(x.ndim)
    options = [
        _same(f"- flip({axis})", lambda x: x - np.flip(x, axis)),
        _same(f"+ roll({axis})", lambda x: x + np.roll(x, 1, axis)),
        _same("negate", lambda x: -x),
    ]
    if x.dtype.kind != "c":  # NumPy's complex products and quotients differ from one processor to another
        options += [_same("* 3", lambda x: x * 3), _same(f"* {other.dtype}{shape}", lambda x: other * x)]
    if x.dtype.kind != "c" and not linear:
        options += [
            _same(f"(x - {other.dtype}{shape}) / 0.3", lambda x: (x - other) / 0.3),
            _same(f"/ {other.dtype}{shape}", lambda x: x / other),
            _numpy("clip", 3, 77),
            _numpy("rint"),
        ]
    return rng.choice(options)


def _elementwise(text, formula):
    """A step written once, over `f(name, *operands)`: a NumPy function for the oracle, and ours of that name for us."""

    def ours(name, *operands):
        return call(
            lambda *nodes: ops.ufunc(name, *nodes) if name in ops.UFUNCS else getattr(ops, name)(*nodes), *operands
        )

    return Step(text, lambda x: formula(ours, x), lambda x: formula(lambda name, *args: getattr(np, name)(*args), x))


def exact(rng, x):
    """Comparisons, selections, and the other scalar operations that keep NumPy's bits."""
    if not _is_number(x.dtype) or x.dtype.kind == "c":
        return None
    axis, number = rng.randrange(x.ndim), rng.choice([1, 3, 4, 7])
    comparison = rng.choice(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"])
    unary, binary = (
        ["absolute", "floor", "ceil", "trunc", "isnan", "isfinite", "logical_not"],
        [comparison, "logical_xor"],
    )
    if x.dtype.kind in "biu":
        unary += ["invert"]
        binary += ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]
    if x.dtype.kind in "iuf":
        unary += ["sign", "square", "sqrt", "nan_to_num"]
        binary += ["floor_divide", "remainder", "fmod"]
    one, two = rng.choice(unary), rng.choice(binary)
    return rng.choice(
        [
            _elementwise(one, lambda f, x: f(one, x)),
            _elementwise(f"{two}({number})", lambda f, x: f(two, x, number)),
            _elementwise(f"{two}(flip({axis}))", lambda f, x: f(two, x, np.flip(x, axis))),
            _elementwise(
                f"where({comparison}({number}), x, roll({axis}))",
                lambda f, x: f("where", f(comparison, x, number), x, np.roll(x, 1, axis)),
            ),
        ]
    )


def reduction(rng, x):
    """The reductions whose result does not depend on the order of the terms."""
    if not _is_number(x.dtype) or x.dtype.kind == "c":
        return None
    names = ["any", "all", *["sum"] * 2 * (x.dtype.kind in "biu")]
    if x.size:
        signs = np.signbit(x[x == 0].astype(float)).tolist()
        names += ["argmin", "argmax"] + ["min", "max"] * (len(set(signs)) < 2)  # of 0 and -0, either is the extreme
    name, keepdims = rng.choice(names), rng.random() < 0.5
    axis = None if rng.random() < 0.1 else rng.randrange(x.ndim) if "arg" in name else tuple(_axes(rng, x, 2))
    return Step(
        f"{name}({axis}, {keepdims=})",
        lambda x: call(getattr(ops, name), x, axis, keepdims=keepdims),
        lambda x: getattr(np, name)(x, axis, keepdims=keepdims),
    )


def scan(rng, x, linear=False):
    """Running totals keep NumPy's order of terms, and so its bits."""
    if not _is_number(x.dtype):
        return None
    names = ["add"] * 3
    if not linear and x.dtype.kind != "c":
        names += ["multiply", "logical_or", "logical_xor", *["bitwise_and", "bitwise_xor"] * (x.dtype.kind in "biu")]
        names += ["maximum", "minimum"] * (len(set(np.signbit(x[x == 0].astype(float)).tolist())) < 2)
    name, axis = rng.choice(names), rng.randrange(x.ndim)
    dtype = np.dtype(bool) if "logical" in name else rng.choice([None, x.dtype])
    return Step(
        f"{name}.accumulate({axis}, {dtype})",
        lambda x: call(ops.accumulate, x, name, axis, dtype),
        lambda x: getattr(np, name).accumulate(x, axis, dtype and dtype.type),
    )


MOVES = [index, index, transpose, transpose, reshape, regroup, pad, pad, unfold, roll, flip, repeat, join, take, crops]
ALL = [*MOVES, fold, fold, paste, cast, cast, arithmetic, arithmetic, exact, exact, reduction, resize, scan]
ALL += [correlate, warp]
LINEAR = [
    *MOVES,
    *(lambda rng, x, step=step: step(rng, x, linear=True) for step in (fold, fold, paste, arithmetic, scan)),
]


def values(rng, shape, dtype, whole=False):
    generator = np.random.default_rng(rng.randrange(2**32))
    if whole:
        return np.asarray(generator.integers(-4, 5, shape)).astype(dtype)
    if dtype.kind in "iu":
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if _is_number(dtype):
        real = generator.uniform(-100, 100, shape)
        return np.asarray(real + 1j * generator.random(shape) if dtype.kind == "c" else real).astype(dtype)
    numbers = np.asarray(generator.integers(0, 250, shape))
    return (numbers.astype(str) if dtype.kind == "O" else numbers).astype(dtype)


def as_users_hold_it(rng, x):
    """An array with the same values or, where broadcast, some of them, in a layout that is rarely clean."""
    kind = rng.choice(
        ["clean", "clean", "fortran", "reversed", "strided", "broadcast", "unaligned", "swapped", "read-only"]
    )
    if not x.ndim:
        return x
    axis = rng.randrange(x.ndim)
    if kind == "fortran":
        return np.asfortranarray(x)
    if kind == "reversed":
        return np.flip(np.flip(x, axis).copy(), axis)
    if kind == "strided":
        return x.repeat(2, axis)[(slice(None),) * axis + (slice(1, None, 2),)]
    if kind == "broadcast" and x.size:
        return np.broadcast_to(x.take([0], axis), x.shape)
    if kind == "unaligned" and not x.dtype.hasobject:
        moved = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
        moved[...] = x
        return moved
    if kind == "swapped" and x.dtype.kind in "iufcUM":
        return x.astype(x.dtype.newbyteorder())
    x.flags.writeable = kind != "read-only"
    return x


def random_shape(rng, largest):
    extents = [1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 33, 48, 64, 67, 130, 261]
    shape = [
        0 if rng.random() < 0.01 else rng.choice(extents) for _ in range(rng.choice([0, 1, 1, *[2, 3] * 5, 4, 4, 5]))
    ]
    while math.prod(shape) > largest:
        shape[rng.randrange(len(shape))] = rng.randint(1, 4)
    return shape


def random_chain(rng, dtypes=NUMBERS + WORDS, kinds=ALL, *, largest=LARGEST, whole=False, layouts=True):
    """Up to six steps from `kinds`. With `whole`, the input holds small whole numbers."""
    x = values(rng, random_shape(rng, largest // 4), rng.choice(dtypes), whole)
    given = as_users_hold_it(rng, x) if layouts else x
    x, steps = given.astype(x.dtype), []
    for _ in range(rng.randint(1, 6)):
        step = (rng.choice(kinds) if x.ndim else rng.choice([index, reshape]))(rng, x)
        if step is None:
            continue
        with np.errstate(all="ignore"):
            result = step.theirs(x)
            result = (
                result
                if isinstance(result, np.ndarray)
                else np.array(result, getattr(result, "dtype", x.dtype) if _is_number(x.dtype) else x.dtype)
            )
        if result.size <= largest and result.ndim <= 7:
            x = result
            steps.append(step)
    return Chain(given, steps, x)
