"""Every rule, on invalid and extreme arguments: it gives what NumPy gives, or it raises."""

# ruff: noqa: E501

import operator
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.rules import RULES, SCALAR_TYPES
from restride.ops.scanning import ACCUMULATING
from tests.support import differential
from tests.support.odd_calls import Pool, spelled

FAR = "2**62; 2**63 - 1; 2**63; -2**63; -2**63 - 1; 2**64"
NO_INTEGER = "None; True; np.True_; 1.0; 1.5; '1'; [0]; (0,); (); []; np.array([1]); np.array(1); np.uint64(1)"
POOLS = {
    "INT": Pool("0; 1; 2; -1; np.int8(1)", f"-2; 5; -7; {FAR}; {NO_INTEGER}; i[0, 0]"),
    "COUNT": Pool("1; 2; 3", f"0; -1; -2; 2**63; 2**64; {NO_INTEGER}; i[0].sum()"),
    "COUNTS": Pool("COUNT; (COUNT, COUNT); [COUNT, COUNT, COUNT]", "[[1, 2]]; range(1, 3); np.uint64([1, 2]); i[0]"),
    "AXIS": Pool("0; 1; -1; np.int64(0)", f"2; -3; 2**32; -2**31; {FAR}; {NO_INTEGER}; i[0, 0]"),
    "AXES": Pool("AXIS; None; (0, 1); (1, 0); (AXIS,)", "[0, 1]; (0, 0); (AXIS, AXIS); range(2); np.array([1, 0])"),
    "SHAPE": Pool("(2, 3); (3, 2); 6; -1; (1, 2, 3); (COUNT, -1)", "COUNTS; (-2, 3); (True, 6); (1,) * 65 + (6,)"),
    "FLAG": Pool("True; False", "None; 0; 2; 1.5; 'no'; ''; []; [0]; np.True_; np.array([0, 1]); m[0, 0]"),
    "NUMBER": Pool(
        "0; 1; 2; -1; 0.5; 2.5; True; -0.0; 0.0",
        f"300; -300; 2**31; 2**60 + 1; 10**400; {FAR}; 1e300; 1e-300; 1e5; np.nan; np.inf; -np.inf; 1j; 2 + 0j; None; '1';"
        "np.int64(300); np.int8(-1); np.uint64(2**63); np.float64(1e300); np.float32(np.nan); np.float16(1.5);"
        "np.complex64(1j); np.array(300); np.array(0.1); [1]; [300]; [np.int64(300)]; y[0, 0]; y[0, 0, ...]",
    ),
    "ARRAY": Pool("x", "x[0]; x[0, 0]; x[0, 0, ...]; x[:0]; x[:, :0]; x.T; x[None]; x[:1, :1]; x[:, ::-1]"),
    "OPERAND": Pool("y; y[0]; NUMBER; NUMBER", "ARRAY; [1, 2, 300]; [[0.5], [1]]; [y[0, 0], 1, 2.5]; []; y[:, :1]; i"),
    # NumPy crashes on a comparison with where= and an integer that is out of range.
    "FITTING": Pool("y; y[0]; 1; 0.5", "ARRAY; i"),
    "PARTS": Pool("[x, y]; (x, x); [ARRAY, OPERAND]", "x; [x]; [x, y, NUMBER]; [x, []]; iter([x, y]); {0: x}.values()"),
    "DTYPE": Pool(
        "None; 'f4'; float; int; 'u1'; bool; 'f2'", "'i1'; 'u8'; complex; '>f4'; object; 'U3'; 'm8[s]'; '2f4'; 'no'; 0"
    ),
    "OUT": Pool("None; y; y; y[0]; y[:, 0]; y[0, 0, ...]", "x; (y,); (y, y); (); (None,); ...; y[None]; y[0, 0]; [y]; 1"),
    "TOTALS": Pool("y[0]; y[:, 0]; y[0, 0, ...]", "None; x; y; (y[0],); y[0, 0]; 1"),
    "LONG": Pool("None; z; z.reshape(4, 3); z.reshape(2, 6); z.reshape(2, 2, 3)", "OUT; z[:7]"),
    "MASK": Pool("m; m[0]; True; False", "None; 1; i; y; m.T; m[None]; [1, 0, 1]; [True]; np.True_; m[0, 0]"),
    "ORDER": Pool("'C'; 'F'; 'K'; 'A'", "None; 'c'; 'f'; 'k'; 'a'; ''; 'Cf'; 'Ka'; 'X'; 0; b'C'; False"),
    "CASTING": Pool("'same_kind'; 'unsafe'; 'safe'", "'no'; 'equiv'; 'same_value'; 'x'; None"),
    "INDEX": Pool(
        "0; -1; [1, 0]; i; i[0]",
        f"5; [5]; [[0], [1]]; 2**63; [2**63]; 2**64; {NO_INTEGER}; [1.0]; [True, False]; m; i.astype('u8'); i - 3; i / 1;"
        "np.array([]); np.uint64([2**64 - 1]); i[:0]; i[0, 0]; range(2)",
    ),
    "ENTRY": Pool("INDEX; slice(None); slice(INT, INT, INT); None; ...", "m[0]; m[:, 0]; [2**62]; np.array(True)"),
    "KEY": Pool("ENTRY; (ENTRY, ENTRY); m", "(ENTRY, ENTRY, ENTRY); [slice(None)]"),
    "WIDTH": Pool("COUNT; (COUNT, COUNT); ((1, 0), (COUNT, 2))", "{0: 1}; {-1: (1, COUNT)}; [[1], [2]]; np.uint8(1); i[0, 0]"),
    "MODE": Pool("'constant'; 'edge'; 'reflect'; 'symmetric'; 'wrap'", "['edge']; ('edge', 'wrap'); None; 'maximum'"),
    "BOUNDS": Pool("'raise'; 'wrap'; 'clip'", "None; 0; 'w'; 'clamp'"),
    "DEVICE": Pool("None; 'cpu'", "'cuda'; 0"),
}  # fmt: skip

UFUNC = "«, out=OUT»«, dtype=DTYPE»; {1}, out=OUT, where=MASK; {0}, OUT«, out=OUT»; {0}«, casting=CASTING»«, order=ORDER»«, subok=FLAG»"
REDUCE = "ARRAY«, AXES»«, keepdims=FLAG»; ARRAY, AXES, out=TOTALS"
TYPED = f"{REDUCE}«, dtype=DTYPE»; ARRAY«, AXES», dtype=DTYPE"
STARTED = "ARRAY«, AXES», initial=NUMBER«, where=MASK»; ARRAY«, AXES», where=MASK"
NEW = "«, dtype=DTYPE»«, order=ORDER»"
CALLS = {
    "sum add.reduce": f"{TYPED}; {STARTED}",
    "mean": f"{TYPED}; ARRAY, where=MASK",
    "var std": f"{TYPED}; ARRAY«, AXES»«, ddof=NUMBER»«, correction=NUMBER»",
    "min max amin amax any all maximum.reduce minimum.reduce logical_or.reduce logical_and.reduce": f"{REDUCE}; {STARTED}",
    "argmin argmax count_nonzero nanmin nanmax nanmean": REDUCE,
    "nanvar nanstd": f"{REDUCE}«, ddof=NUMBER»",
    # NumPy crashes on an out= that has no axes.
    "cumsum cumprod " + " ".join(f"{name}.accumulate" for name in ACCUMULATING): "ARRAY«, AXIS»«, dtype=DTYPE»«, out=y»; ARRAY, AXES«, out=x»",
    "matmul dot inner": "ARRAY, OPERAND«, out=OUT»; ARRAY, y.T; ARRAY, y[0]",
    "einsum": "'ij,kj', ARRAY, OPERAND«, out=OUT»«, dtype=DTYPE»; '...j,...j->...', ARRAY, OPERAND; 'ij,j->ji', x, y[0]",
    "isin": "ARRAY, OPERAND«, FLAG»«, invert=FLAG»",
    "trace": "ARRAY«, INT»«, axis1=AXIS, axis2=AXIS»«, dtype=DTYPE»«, out=OUT»",
    "diagonal": "ARRAY«, INT»«, axis1=AXIS, axis2=AXIS»",
    "clip": "ARRAY, OPERAND, OPERAND«, out=OUT»; ARRAY«, NUMBER»«, a_max=NUMBER»«, min=NUMBER»«, max=NUMBER»",
    "round around": "ARRAY«, INT»«, out=OUT»; ARRAY, NUMBER",
    "where": "MASK, ARRAY, OPERAND; m«, OPERAND», OPERAND",
    "nan_to_num": "ARRAY«, copy=FLAG»«, nan=OPERAND»«, posinf=NUMBER»«, neginf=NUMBER»",
    "linspace": "ARRAY, OPERAND, COUNT«, FLAG»«, dtype=DTYPE»«, axis=AXIS»",
    "divmod": "ARRAY, OPERAND",
    "transpose squeeze flip expand_dims": "ARRAY«, AXES»; x[None, :1], axis=AXES",
    "moveaxis swapaxes": "ARRAY, AXIS, AXIS; ARRAY, AXES, AXES",
    "split array_split": "ARRAY, COUNTS«, AXIS»; ARRAY, [INT, INT]",
    "unstack": "ARRAY«, axis=AXIS»",
    "broadcast_to": "ARRAY, SHAPE«, subok=FLAG»",
    "broadcast_arrays shares_memory may_share_memory result_type common_type": "ARRAY, OPERAND«, NUMBER»",
    "lib.stride_tricks.sliding_window_view": "ARRAY, COUNTS«, AXES»«, writeable=FLAG»",
    "lib.stride_tricks.as_strided": "x, (COUNT,), (x.itemsize,); x, (2,), (x.itemsize * 1.0,); x, COUNTS, (0, 0)",
    "reshape": "ARRAY«, SHAPE»«, order=ORDER»«, copy=FLAG»; ARRAY«, SHAPE», newshape=SHAPE",
    "ravel copy flatten": "ARRAY«, ORDER»",
    "real imag shape ndim iscomplexobj isrealobj conj": "ARRAY",
    "astype": "ARRAY, DTYPE«, copy=FLAG»«, device=DEVICE»; ARRAY, DTYPE«, order=ORDER»«, casting=CASTING»«, copy=FLAG»",
    "view can_cast": "ARRAY«, DTYPE»",
    "concatenate stack": "PARTS«, AXES»«, dtype=DTYPE»«, casting=CASTING»; PARTS«, None», out=LONG«, dtype=DTYPE»«, casting=CASTING»; PARTS, None",
    "roll": "ARRAY, INT«, AXES»; ARRAY, COUNTS, AXES",
    "tile": "ARRAY, COUNTS",
    "repeat": "ARRAY, COUNTS«, AXIS»",
    "pad": "ARRAY, WIDTH«, MODE»; ARRAY, WIDTH, constant_values=OPERAND",
    "take": "ARRAY, INDEX«, AXIS»«, mode=BOUNDS»«, out=OUT»",
    "take_along_axis": "ARRAY, INDEX«, AXIS»; ARRAY, i, AXIS",
    "put_along_axis": "ARRAY, INDEX, OPERAND, AXIS; ARRAY, i, OPERAND, AXIS",
    "tril triu": "ARRAY«, INT»",
    "copyto": "ARRAY, OPERAND«, CASTING»«, where=MASK»; x, x, CASTING",
    "fill_diagonal": "ARRAY, OPERAND«, FLAG»",
    "putmask": "ARRAY, MASK, OPERAND; x, m, OPERAND",
    "fill": "ARRAY, OPERAND",
    "array asarray asanyarray": f"ARRAY{NEW}«, copy=FLAG»; [y[0, 0], NUMBER]«, DTYPE»; ARRAY«, ndmin=COUNT»«, device=DEVICE»",
    "ascontiguousarray asfortranarray require": "ARRAY«, DTYPE»«, device=DEVICE»",
    "zeros ones empty": f"(i[0, 0], COUNT){NEW}«, device=DEVICE»",
    "full": f"SHAPE, ARRAY{NEW}",
    "zeros_like ones_like empty_like": f"ARRAY{NEW}«, shape=SHAPE»«, subok=FLAG»«, device=DEVICE»",
    "full_like": f"ARRAY, OPERAND{NEW}«, shape=SHAPE»",
    "broadcast": "ARRAY, OPERAND",
}  # fmt: skip
AFTERWARDS = {"broadcast": ".shape", "empty": ".dtype", "empty_like": ".shape"}
ROUNDED = (
    "sum",
    "add.reduce",
    "mean",
    "nanmean",
    "var",
    "std",
    "nanvar",
    "nanstd",
    "trace",
    "matmul",
    "dot",
    "inner",
    "einsum",
)
EXACT_UFUNCS = (np.add, np.subtract, np.negative, np.copysign, np.rint)


def _templates():
    """For each rule: its name, the calls to draw from, and whether its floats may round otherwise."""
    found = {}
    for names, calls in CALLS.items():
        for name in names.split():
            function = operator.attrgetter(name)(np) if name not in ("flatten", "fill", "view") else None
            arguments = [call.strip() for call in calls.split(";")]
            found[function] = name, [f"np.{name}({a}){AFTERWARDS.get(name, '')}" for a in arguments], name in ROUNDED
            found[Method(name)] = f"ndarray.{name}", [f"method({name!r}, {a})" for a in arguments], name in ROUNDED
    for function in RULES:
        name = getattr(function, "__name__", "")
        if isinstance(function, np.ufunc) and function.nout == 1 and function is not np.matmul:
            operands = "ARRAY" if function.nin == 1 else "ARRAY, OPERAND"
            calls = [
                *(operands + UFUNC.format(operands, operands.replace("OPERAND", "FITTING"))).split(";"),
                ", ".join(operands.split(", ")[::-1]),
            ]
            found[function] = name, [f"np.{name}({call})" for call in calls], function not in EXACT_UFUNCS
        elif name == "outer":
            name = f"{function.__self__.__name__}.outer"
            found[function] = name, [f"np.{name}(ARRAY, OPERAND«, dtype=DTYPE»)"], True
        elif function in SCALAR_TYPES:
            found[function] = name, [f"np.{name}(ARRAY)"], False
        elif getattr(function, "__module__", "") == "_operator":
            calls = ["ARRAY"] if name in ("neg", "pos", "abs", "invert") else ["ARRAY, OPERAND", "OPERAND, ARRAY"]
            calls = {"getitem": ["ARRAY, KEY"], "setitem": ["ARRAY, KEY, OPERAND"]}.get(name, calls)
            rounds = name.removeprefix("i") in ("pow", "abs", "mul", "matmul", "truediv")
            found[function] = f"operator.{name}", [f"operator.{name}({call})" for call in calls], rounds
    found[divmod] = "builtins.divmod", ["divmod(ARRAY, OPERAND)"], False
    found[Method("conjugate")] = "ndarray.conjugate", ["ARRAY.conjugate()"], False
    return [found[function] for function in RULES]


def _method(name, x, /, *args, **kwargs):
    return getattr(x, name)(*args, **kwargs)


def _sample(rng, dtype):
    kind = np.dtype(dtype).kind
    if kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, limits.max, limits.min, limits.max // 8 + 2]
    else:
        values = [0.0, -0.0, 1, 0.5, 2.75, 1.5, 100, *([np.nan, np.inf, -np.inf, -3] if rng.random() > 0.7 else [])]
    picks = np.random.default_rng(rng.randrange(1000)).integers(len(values), size=(2, 3))
    return np.array(values, dtype)[picks]


def check(calls, rounds, rng):
    """Whether the call was fused."""
    source = spelled(rng.choice(calls), POOLS, rng)
    dtypes = ["f4", "u1", "i8", "f8", "?", "i1", "u8", "f2", "c8"]
    x, y = _sample(rng, first := rng.choice(dtypes)), _sample(rng, rng.choice([first, first, first, *dtypes]))
    arrays = x, y, np.tile(y.ravel(), 2), np.array([[1, 0, 1], [0, 1, 1]]), np.array([[1, 0, 1], [0, 0, 1]], bool)
    function = eval(f"lambda x, y, z, i, m: {source}", {"np": np, "operator": operator, "method": _method})
    ours, theirs = [a.copy() for a in arrays], [a.copy() for a in arrays]
    with warnings.catch_warnings(action="ignore"), rs.config(backend="numpy"):
        try:
            got = rs.fuse(function, strict=True)(*ours)
        except Exception:
            return False
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                expected = function(*theirs)
            messages = " ".join(str(warning.message) for warning in caught)
            if "invalid value encountered in cast" in messages or "overflow encountered in reduce" in messages:
                return True  # the integer depends on the processor, and our sums are wider
            got, expected = (
                differential.leaves(side, "(result, arguments)") for side in ((got, ours), (expected, theirs))
            )
            got, expected = ([(path, _native(part)) for path, part in side] for side in (got, expected))
            epsilon = differential.coarsest_epsilon(expected) if rounds else 0.0
            differential.assert_same(got, expected, epsilon, zero_signs=not any(w in source for w in ("min", "max")))
        except Exception as error:
            error.add_note(f"{source} with x={x.dtype}{x.tolist()}, y={y.dtype}{y.tolist()}")
            raise
    return True


def _native(part):
    """In native byte order. Objects and times become text, in which a NaN equals itself."""
    if not isinstance(part, np.ndarray | np.timedelta64):
        return part
    return repr(part) if part.dtype.kind in "Om" else part.astype(part.dtype.newbyteorder("="))


TEMPLATES = _templates()


@pytest.mark.parametrize(("calls", "rounds"), [pytest.param(*rest, id=name) for name, *rest in TEMPLATES])
def test_a_rule_agrees_with_numpy_or_raises(calls, rounds, scale):
    @settings(max_examples=4 * scale)
    @given(st.integers())
    def run(seed):
        check(calls, rounds, random.Random(f"{calls[0]} {seed}"))

    run()
