"""`edge="pad"` adds a window only where it starts on data, as PyTorch's `ceil_mode` does."""

import itertools

import numpy as np
import pytest
import torch
from oracle import assert_same

import restride as rs

X = np.arange(1, 9)
CASES = [
    (2, 5, [[1, 2], [6, 7]]),
    (1, 3, [[1], [4], [7]]),
    (3, 4, [[1, 2, 3], [5, 6, 7]]),
    (3, 7, [[1, 2, 3], [8, 0, 0]]),
]


@pytest.mark.parametrize(("window", "stride", "expected"), CASES)
@pytest.mark.opencl_cases(1)
def test_no_window_starts_past_the_data(backend, window, stride, expected):
    windows = rs.unfold(X, window, stride, edge="pad")
    assert windows.tolist() == expected
    assert_same(rs.fold(windows, 8, stride, edge="pad"), np.where(np.isin(X, expected), X, 0))


def test_the_count_is_that_of_ceil_mode_for_known_and_unknown_sizes():
    for window, stride, padding in itertools.product(range(1, 6), range(1, 7), range(3)):
        if 2 * padding > window:
            continue
        unknown = rs.unfold(rs.input(("n",), name="x"), window, stride, padding=padding, edge="pad")
        for size in range(window, 12):
            pooled = torch.nn.functional.max_pool1d(torch.zeros(1, size), window, stride, padding, ceil_mode=True)
            known = rs.unfold(rs.input((size,)), window, stride, padding=padding, edge="pad")
            assert known.shape == unknown.infer(x=(size,)) == (pooled.shape[1], window)


def test_windows_in_padding_that_was_asked_for_stay(without_compiling):
    padded = rs.unfold(X[:2], 1, 2, padding=[(0, 4)], edge="pad")
    assert padded.tolist() == rs.unfold(X[:2], 1, 2, padding=[(0, 4)]).tolist() == [[1], [0], [0]]


def test_fold_refuses_a_window_past_the_end():
    with pytest.raises(rs.ShapeError, match="gives 2 windows"):
        rs.fold(np.ones((3, 2)), 8, 5, edge="pad")
    unknown = rs.fold(rs.input(("n", 2), name="w"), 8, 5, edge="pad")
    assert unknown.infer(w=(2, 2)) == (8,)
    with pytest.raises(rs.ShapeError, match="gives 2 windows"):
        unknown.infer(w=(3, 2))


def test_gradients_jax_and_export_follow_the_rule():
    import jax
    import onnxruntime

    from restride.onnx import export

    def cut(x):
        return rs.unfold(x, 2, 5, edge="pad")

    x, used = X.astype(np.float32), [1, 1, 0, 0, 0, 1, 1, 0]
    assert torch.func.grad(lambda v: cut(v).sum())(torch.from_numpy(x)).tolist() == used
    assert jax.grad(lambda v: cut(v).sum())(x).tolist() == used
    assert jax.jit(cut)(x).tolist() == CASES[0][2]
    model = export(cut(rs.input(("n",), name="x")))
    assert onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0].tolist() == CASES[0][2]
