import copy
import inspect
import operator
import pickle
import random

import numpy as np
import pytest
from oracle import assert_same

import restride as rs

X = np.arange(12, dtype=np.float32).reshape(3, 4)
X.flags.writeable = False


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(2, 6).T.reshape((4, 3), order="F"),
        lambda x: x.transpose(1, 0).transpose((1, 0)).transpose().mT,
        lambda x: x[None].squeeze().swapaxes(0, 1).ravel(),
        lambda x: np.ravel(x, "F").flatten().take([3, 1]).repeat(2),
        lambda x: x.clip(2, 7).astype(np.uint8, "C").copy(),
        lambda x: 2 - (+x) / 3 * -x,
        lambda x: X[0] * x + np.float64(1),
        lambda x: [1, 2, 3, 4] - x,
        lambda x: np.stack([row * len(x) for row in x]),
        lambda x: np.concatenate([X, x], axis=1),
        lambda x: np.pad(array=x, pad_width=1, mode="edge"),
        lambda x: np.maximum(x, 3).reshape(np.shape(x)[::-1]),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, axis=1),
    ],
)
def test_methods_and_protocols_equal_numpys(function):
    result = function(rs.lazy(X))
    assert isinstance(result, rs.Tensor)
    assert_same(result.compute(), function(X))
    assert (result.shape, result.size, result.ndim) == (function(X).shape, function(X).size, function(X).ndim)


def test_a_lazy_tensor_reads_its_array_when_computed():
    x = X.copy()
    tensor = rs.lazy(x)[0]
    x += 1
    assert_same(np.asarray(tensor, np.float64), x[0].astype(np.float64))
    with pytest.raises(ValueError, match="no buffer"):
        np.asarray(tensor, copy=False)


def test_inputs():
    y = rs.unfold(rs.input((1, "t"), "float32", name="x"), 2, axis=1)
    assert y.infer(x=(1, 5)) == (1, 4, 2)
    assert y.compute(x=[[1, 2, 3]]).tolist() == [[[1, 2], [2, 3]]]
    with pytest.raises(TypeError, match="'x'"):
        y.compute()
    with pytest.raises(rs.ShapeError, match="declared with shape"):
        y.compute(x=X)
    with pytest.raises(TypeError, match="not known until run time"):
        len(y[0])


def test_pickling_and_copying():
    y = rs.input(("n",), "float32", "x")
    for _ in range(400):
        y = y + 1
    for clone in (pickle.loads(pickle.dumps(y)), copy.deepcopy(y), copy.copy(y)):
        assert clone.infer(x=(2,)) == (2,)
    assert_same(pickle.loads(pickle.dumps(rs.lazy(X).T * 2)).compute(), X.T * 2)


def test_in_place_operators_on_a_new_value():
    def function(x):
        y = alias = x.astype(np.float16).T
        before = y + 0
        y -= np.float64(0.1)
        y *= before
        y /= 3
        rows = x[[0, 2]]
        rows += 1
        return alias, before, rows

    for found, expected in zip(rs.fuse(function)(X), function(X)):
        assert_same(found, expected)


def test_in_place_operators_keep_shape_and_dtype():
    y = rs.lazy(X).astype(np.int32)
    with pytest.raises(TypeError, match="same_kind"):
        y /= 2
    with pytest.raises(rs.ShapeError):
        y += np.ones((2, 3, 4), np.int32)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:].T, np.flip, lambda x: x.astype("f4", copy=False)])
def test_a_lazy_tensor_does_not_change_its_array(view):
    with pytest.raises(TypeError, match="caller's array"):
        rs.fuse(lambda x: operator.iadd(view(x), 1))(rs.lazy(X))


DERIVATIONS = [
    *(lambda x: x, lambda x: x.T, lambda x: x[::-1], np.flip, lambda x: x.ravel().reshape(x.shape), np.squeeze),
    *(lambda x: x.copy(), lambda x: x + 0, lambda x: x[[0, 1]], lambda x: x.flatten().reshape(x.shape), rs.flip),
    *(lambda x: np.split(x, 1)[0], lambda x: np.astype(x, "f4", copy=False), lambda x: x.clip(), rs.fuse(lambda x: x)),
]


def test_a_write_in_place_shows_where_numpy_shows_it(without_compiling):
    def program(x, steps, picks):
        values = [x, x + 1]
        for derivation, position in steps:
            if derivation is None:
                values[position] += 1
            else:
                values.append(DERIVATIONS[derivation](values[position]))
        return [values[position] for position in picks]

    fused = rs.fuse(program, strict=True)
    for seed in range(200):
        rng, steps, count = random.Random(seed), [], 2
        for _ in range(6):
            steps.append((None if rng.random() < 0.3 else rng.randrange(len(DERIVATIONS)), rng.randrange(count)))
            count += steps[-1][0] is not None
        ours, theirs, picks = X[:2, :2].copy(), X[:2, :2].copy(), rng.sample(range(count), 2)
        np.testing.assert_array_equal(fused(ours, steps, picks), program(theirs, steps, picks), f"seed {seed}")
        assert_same(ours, theirs, seed)


def test_refusals():
    tensor, array = rs.lazy(X), X.copy()
    for attempt, message in [
        (lambda: operator.setitem(tensor, 0, 1), "caller's array"),
        (lambda: operator.iadd(array, tensor), "into a real array"),
        (lambda: float(tensor[0, 0]), "needs the values"),
        (lambda: np.sort(tensor), "sort is not an operation"),
        (lambda: tensor[tensor > 0].shape, "depends on the values"),
        (lambda: rs.Tensor(X), "restride.lazy"),
        (lambda: rs.flip(tensor, out=array), "compute"),
    ]:
        with pytest.raises(TypeError, match=message):
            attempt()


def test_a_tensor_may_be_fed_to_an_input_and_infer_does_not_read_it():
    class Unreadable:
        shape, dtype = (3, 4), X.dtype

        def __getitem__(self, key):
            raise AssertionError("infer moved data")

    y = rs.input((None, 3), name="x")[rs.input((), "int64", "start") :]
    start = rs.lazy(np.array(0)) + 1
    assert y.infer(x=rs.lazy(Unreadable()).T, start=start) == (3, 3)
    assert_same(y.compute(x=rs.lazy(X).T, start=start), X.T[1:])


def test_an_extent_may_come_from_another_input_on_each_call():
    _, b = rs.input(("n",), name="a"), rs.input(("n",), name="b")
    y = rs.broadcast_to(rs.lazy(np.ones(1)), b.shape)
    assert (y.infer(a=(3,)), y.infer(b=(4,)), y.infer(a=(5,))) == ((3,), (4,), (5,))


def test_methods_show_their_signatures():
    methods = {name: each for name, each in inspect.getmembers(rs.Tensor, inspect.isfunction) if name[0] != "_"}
    assert [name for name, each in methods.items() if "args" in inspect.signature(each).parameters] == []
    assert [*inspect.signature(rs.lazy(X).std).parameters] == ["axis", "dtype", "out", "ddof", "keepdims"]
    assert_same(rs.lazy(X).cumsum(axis=1).compute(), X.cumsum(axis=1))
