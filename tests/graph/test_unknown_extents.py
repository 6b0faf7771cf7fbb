"""Shapes without data: for any binding, inference, computation and the eager call agree, or all raise alike."""

import itertools
import operator
import pickle
import random

import chains
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.graph import Binding, dims

ERRORS = (ValueError, IndexError)
INDEX = np.array([2, -1, 0])
STARTS = np.array([[1], [0]])

pytestmark = pytest.mark.usefixtures("without_compiling")


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ERRORS as error:
        return error


def check_binding(function, tensor, arrays, symbols=None, note=""):
    """`tensor` is `function` of inputs that are called as `arrays` are."""
    eager = outcome(lambda: function(*map(rs.lazy, arrays.values())).compute())
    inferred, computed = outcome(tensor.infer, **arrays), outcome(tensor.compute, **arrays)
    note = note, {name: array.shape for name, array in arrays.items()}, eager, inferred, computed
    if isinstance(eager, Exception):
        assert type(inferred) is type(computed) is type(eager), note
        assert str(inferred) == str(computed), note
        return False
    assert inferred == eager.shape, note
    assert all(isinstance(claim, rs.Dim) or claim == n for claim, n in zip(tensor.shape, inferred, strict=True)), note
    assert_same(computed, eager, note)
    if symbols:  # the printed expression is the extent too
        names = symbols | {"where": lambda condition, a, b: a if condition else b}
        assert eval(repr(tensor.shape), names) == inferred, note
    return True


def counting(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


OPERATIONS = {
    "reshape": lambda x: x.reshape(-1, 2),
    "reshape by extents": lambda x: x.reshape(x.shape[1], -1),
    "reshape to known": lambda x: x.reshape(3, 2, order="F"),
    "halve": lambda x: x.reshape(x.shape[0], x.shape[1] // 2, 2),
    "transpose": lambda x: np.moveaxis(x.T[None].swapaxes(0, 2), 0, -1),
    "squeeze": lambda x: np.expand_dims(x.squeeze(0), -1),
    "broadcast_to": lambda x: rs.broadcast_to(x, (2, 3, x.shape[1])),
    "flip": np.flip,
    "roll": lambda x: np.roll(np.roll(x, (-4, 1), (0, 1)), 5),
    "roll by extent": lambda x: rs.roll(x, x.shape[0] // 2, 1),
    "tile": lambda x: np.tile(x, (2, 1, x.shape[0])),
    "repeat": lambda x: np.repeat(x, 2, 0),
    "repeat each": lambda x: np.repeat(x, [2, 0, 1], 1),
    "concatenate": lambda x: np.concatenate([x, x.T, np.ones((1, 2))]),
    "stack": lambda x: np.stack([x[1:], x[:-1], x[::-1][:2]], -1),
    "split": lambda x: np.split(x, 3, 1)[1],
    "split at": lambda x: np.concatenate(np.split(x, [3, 1, -1], 1)[::-1], 1),
    "array_split": lambda x: np.concatenate(np.array_split(x, 3, 1)[::-1], 1),
    "unstack": lambda x: np.unstack(x.reshape(2, -1))[1],
    "index": lambda x: x[-2, None, 1:-1],
    "index by extent": lambda x: x[x.shape[1] - 2, x.shape[0] - 3 :: x.shape[0] - 2],
    "slices": lambda x: x[4:0:-3, -4::2][::-1, :5],
    "slice": lambda x: rs.slice(x, [-1, None], [-(2**63), 2**63 - 1], [1, 0], [-2, 2**63 - 1]),
    **{f"take {mode}": lambda x, mode=mode: np.take(x, INDEX, 1, mode=mode) for mode in ("raise", "wrap", "clip")},
    **{
        f"pad {mode}": lambda x, mode=mode: rs.pad(x, [(0, 7), (2, -1)], mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "pad to a multiple": lambda x: rs.pad(x, {1: (0, -x.shape[1] % 4)}, "reflect"),
    "arithmetic": lambda x: np.rint(x.T / 3 - x).clip(-2, x[:1]).astype(np.float32).copy(),
    "sliding_window_view": lambda x: rs.sliding_window_view(x, (2, 2, 0), (1, 1, 0)),
    "window by extent": lambda x: rs.sliding_window_view(x, x.shape[0], 1),
    **{
        f"unfold {edge}": lambda x, edge=edge: rs.unfold(x, (2, 3), (3, 2), padding=[(0, 1), 0], edge=edge, mode="edge")
        for edge in ("drop", "pad", "shift")
    },
    **{
        f"fold {reduce}": lambda x, reduce=reduce: rs.fold(x, 2 * x.shape[0] + 1, 2, reduce=reduce, fill=-1)
        for reduce in ("sum", "mean", "max", "last")
    },
    "fold with weights": lambda x: rs.fold(x, 5, reduce="mean", weights=np.array([1.0, 2, 4]), edge="shift"),
    **{
        f"crops {bounds}": lambda x, bounds=bounds: rs.crops(x, STARTS, 3, bounds=bounds)
        for bounds in ("raise", "clamp", "pad")
    },
    "crops batched": lambda x: rs.crops(x, STARTS, x.shape[1] - 1, batched=True),
    "paste": lambda x: rs.paste(x, STARTS, x.shape[1] - 1, reduce="mean"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_under_every_small_binding(name):
    function = OPERATIONS[name]
    tensor = function(rs.input(("n", "m"), "float64", "x"))
    shapes = itertools.product(range(4), (0, 1, 2, 3, 4, 6))
    assert sum(check_binding(function, tensor, {"x": counting(n, m)}, {"n": n, "m": m}) for n, m in shapes)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_gradient_under_small_bindings(name):
    def gradient(x):
        result, pullback = rs.vjp(OPERATIONS[name], x)
        return pullback(result)[0]

    x = rs.input(("n", "m"), "float64", "x")
    tensor = gradient(x)
    assert tensor.shape == x.shape
    shapes = [(0, 3), (2, 0), (1, 4), (2, 2), (2, 3), (3, 3)]
    assert sum(check_binding(gradient, tensor, {"x": counting(*shape)}) for shape in shapes)


def test_random_chains_under_random_bindings(scale):
    @settings(max_examples=20 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, [np.dtype("float64")], largest=2000, whole=True, layouts=False)
        declared = [rng.choice([n, None, None]) for n in chain.input.shape]
        tensor = chain.apply(rs.input(declared, "float64", "x"))
        assert tensor.infer(x=chain.input.shape) == chain.expected.shape, chain
        assert_same(tensor.compute(x=chain.input), chain.expected, chain)
        for _ in range(3):
            shape = [
                rng.choice([0, 1, 2, n, n, n + 1, 2 * n]) if d is None else n
                for d, n in zip(declared, chain.input.shape)
            ]
            check_binding(chain.apply, tensor, {"x": chains.values(rng, shape, chain.input.dtype, True)}, note=chain)

    check()


@pytest.mark.parametrize(
    ("function", "printed"),
    [
        (lambda x: rs.unfold(x, 400, 160, axis=1), "(b, (t - 400)//160 + 1, 400)"),
        (lambda x: rs.pad(x, [(0, 0), (3, 4)], "reflect"), "(b, t + 7)"),
        (lambda x: x[::-1, ::2], "(b, (t + 1)//2)"),
        (lambda x: x[1:, :5], "(max(b - 1, 0), min(t, 5))"),
        (lambda x: x[1:][1:][:-1, -3:], "(max(b - 3, 0), min(t, 3))"),
        (lambda x: x.reshape(-1), "(b*t,)"),
        (lambda x: np.tile(x, 6).reshape(x.shape[0], -1, 3), "(b, 2*t, 3)"),
        (lambda x: x.reshape(x.shape[0], -1, 4), "(b, t//4, 4)"),
        (lambda x: np.concatenate([x, x, x[:, :0]], 1), "(b, 2*t)"),
        (lambda x: np.roll(x, 3, 1) + x, "(b, t)"),
        (lambda x: np.split(x, 4, 1)[3], "(b, t//4)"),
        (lambda x: np.array_split(x, 3, 1)[1], "(b, (t + 1)//3)"),
        (lambda x: rs.fold(rs.unfold(x, 4, 2, edge="pad"), x.shape[1], 2, edge="pad"), "(b, t)"),
        (lambda x: rs.pad(x, {1: (-1, -1)}), "(b, t - 2)"),
    ],
)
def test_extents_print_as_people_write_them(function, printed):
    assert repr(function(rs.input(("b", "t"))).shape) == printed


def test_extents_are_equal_only_where_that_is_provable():
    x, y = rs.input(("t", None, None), name="x"), rs.input(("t", None), name="y")
    t = x.shape[0]
    assert t == y.shape[0] == rs.pad(x, 1)[1:-1].shape[0] and hash(t) == hash(y.shape[0])
    assert len({t, *x.shape[1:], y.shape[1], 0, 1}) == 6
    assert rs.pad(x[1:], (1, 0)).shape[0] != t  # they differ where t is 0
    assert t >= 0 and t + 1 > t and not t < 0
    for question in (lambda: t > 0, lambda: bool(t), lambda: range(t), lambda: len(x), lambda: t <= x.shape[1]):
        with pytest.raises(TypeError, match="not known"):
            question()
    assert pickle.loads(pickle.dumps(t // 2 + 1)) == t // 2 + 1


def test_a_long_chain_keeps_a_short_text_and_binds():
    x, expected = rs.input(("t",), "float64", "x"), counting(2000)
    for _ in range(200):
        x, expected = (a[-1500:-1][::-1] for a in (x, expected))
    assert len(repr(x)) < 1000
    assert_same(x.compute(x=counting(2000)), expected)


def test_inputs_must_agree_with_their_declarations():
    total = rs.input(("t", 2), name="x") + rs.input(("t", None), name="y")
    assert total.infer(x=(2**40, 2), y=(2**40, 1)) == (2**40, 2)
    for shapes in [((3, 2), (1, 2)), ((3, 1), (3, 1)), ((3, 2), (3, 3)), ((3,), (3, 2)), ((2**62, 2), (2**62, 2))]:
        with pytest.raises(rs.ShapeError):
            total.infer(x=shapes[0], y=shapes[1])


def test_an_error_at_run_time_reads_as_the_eager_one_does():
    with pytest.raises(rs.ShapeError) as eager:
        rs.unfold(np.zeros((1, 399)), 400, 160)
    with pytest.raises(rs.ShapeError) as late:
        rs.unfold(rs.input((1, "t"), name="x"), 400, 160).infer(x=(1, 399))
    assert str(late.value) == str(eager.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: rs.slice(x, v[:1], v[1:2], steps=v[2:]),
        lambda x, v: rs.slice(x, v[:1], v[1:2], v[2:]),
        lambda x, v: rs.pad(x, {1: v[:2]}, "symmetric"),
        lambda x, v: rs.reshape(x, v),
        lambda x, v: rs.tile(rs.roll(x, v[:2], (0, 1)), v[2]),
        lambda x, v: rs.repeat(x, v, 1),
        lambda x, v: rs.unfold(x, v[0], v[1], dilation=v[2], edge="pad"),
        lambda x, v: rs.fold(x, v[0] + 2, v[1], padding=v[2]),
        lambda x, v: rs.concatenate(rs.split(x, v, 1)[::-1], 1),
        lambda x, v: rs.broadcast_to(x[:1], v),
    ],
)
def test_shapes_that_depend_on_values(function):
    x = counting(2, 3)
    tensor, answered = function(rs.input((None, None), "float64", "x"), rs.input((3,), "int64", "v")), 0
    for values in map(np.array, itertools.product((-1, 0, 1, 3), (-2, 0, 1, 2), (-1, 0, 1, 3))):
        eager = outcome(function, x, values)
        inferred, computed = outcome(tensor.infer, x=x.shape, v=values), outcome(tensor.compute, x=x, v=values)
        if isinstance(eager, Exception):
            assert type(inferred) is type(computed) is type(eager), (values, eager, computed)
        else:
            assert inferred == eager.shape
            assert_same(computed, eager, values)
            answered += 1
    assert answered


def _guarded(function):
    return lambda a, b: function(a, dims.maximum(b, 1))


BINARY = [
    *[operator.add, operator.sub, operator.mul] * 2,
    *[dims.maximum, dims.minimum] * 2,
    *[dims.at_least, dims.equal, _guarded(operator.floordiv), _guarded(operator.mod), _guarded(dims.ceil_div)],
    lambda a, b: a // -3 + b % -2,
    lambda a, b: a // 2 - b % 3,
    lambda a, b: dims.where(dims.less(a, b), a + 1, b),
    lambda a, b: dims.where(dims.either(dims.equal(a, 1), dims.both(dims.less(b, 3), dims.less(0, a))), a, b),
]


def test_simplifying_an_expression_never_changes_its_value(scale):
    bindings = list(itertools.product((0, 1, 2, 5, 12), repeat=2))
    for seed in range(150 * scale):
        rng = random.Random(seed)
        pool = [(dims.symbol(name), values) for name, values in zip("nm", zip(*bindings))] * 2
        pool += [(value, [value] * len(bindings)) for value in rng.sample(range(-4, 7), 3)]
        for _ in range(7):
            function, (a, a_values), (b, b_values) = rng.choice(BINARY), rng.choice(pool[-4:] + pool), rng.choice(pool)
            pool.append((function(a, b), list(map(function, a_values, b_values))))
        for position, (n, m) in enumerate(bindings):
            binding = Binding({"n": n, "m": m}, None)
            for extent, values in pool[7:]:
                low, high = dims.bounds(extent)
                assert low <= binding.value(extent) == values[position] <= high, (seed, extent, n, m)


def test_a_borrowed_extent_may_come_from_any_input_that_declares_it():
    first = rs.input(("n",), name="first")
    ones = rs.broadcast_to(rs.lazy(np.ones(1)), first.shape)
    rs.input(("n",), name="unrelated")
    assert ones.compute(first=np.zeros(3, np.float32)).tolist() == [1, 1, 1]
