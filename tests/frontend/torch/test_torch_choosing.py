"""Whose rules apply to a PyTorch tensor."""

import numpy as np
import pytest
import torch

import restride as rs

pytestmark = pytest.mark.filterwarnings("error::restride.FusionWarning")

MATRIX = torch.arange(6.0).reshape(2, 3)
BYTES = torch.arange(6, dtype=torch.uint8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(np.float64) + 1,
        lambda x: np.pad(x, 1),
        lambda x: x[::-1] * 2,
        lambda x: x.transpose((1, 0)),
        lambda x: x.T.copy(),
        lambda x: x.T + 1,
    ],
)
def test_numpy_code_gives_a_new_contiguous_tensor(function):
    fused = rs.fuse(function)
    for _ in range(2):
        result = fused(MATRIX)
        assert result.is_contiguous()
        np.testing.assert_array_equal(result.numpy(), function(MATRIX.numpy()), strict=True)


def test_numpy_code_may_make_a_tensor_of_its_own():
    result = rs.fuse(lambda x: (torch.ones(3), x.astype(np.int8))[1])(MATRIX)
    assert torch.equal(result, MATRIX.to(torch.int8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(1, 0) * torch.ones(2, dtype=torch.int64),
        lambda x: x.reshape(x.size(0), 1, -1).transpose(0, 1),
        lambda x: torch.cat([x, x]).repeat(2, 1),
        lambda x: x.add(1).transpose(0, 1),
    ],
)
def test_pytorch_code_follows_pytorch(function):
    torch.testing.assert_close(rs.fuse(function)(MATRIX), function(MATRIX), check_stride=True)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.transpose(0, 1), MATRIX),
        (lambda x: x.transpose(0, 1) + 1, torch.zeros(3, 3)),
        (lambda x: x.repeat(2), torch.arange(3)),
        (lambda x: x.transpose(0, 1), torch.zeros(2, 2, dtype=torch.int64)),
        (lambda x: x.transpose(0, 1), torch.zeros(2, 2, dtype=torch.bool)),
        (lambda x: x + 1 if x.dtype == torch.uint8 else x, BYTES),
        (lambda x: x + 1 if isinstance(x, torch.Tensor) else x, MATRIX),
    ],
)
def test_where_results_differ_pytorch_wins_with_one_warning(function, x):
    fused = rs.fuse(function)
    with pytest.warns(rs.FusionWarning, match="semantics=") as warned:
        for value in (x, x + torch.arange(x.shape[-1]).to(x.dtype)):
            torch.testing.assert_close(fused(value), function(value))
    assert len(warned) == 1


def test_a_difference_behind_a_branch_on_values_is_not_missed():
    fused = rs.fuse(lambda x: x.transpose(0, 1) if x.min() > 50 else x)
    assert torch.equal(fused(MATRIX + 99), (MATRIX + 99).t())


def test_where_only_promotion_differs_numpy_wins_with_a_warning():
    with pytest.warns(rs.FusionWarning, match="semantics="):
        assert rs.fuse(lambda x: x / 255)(BYTES).dtype == torch.float64


def test_semantics_decides_without_a_warning():
    assert rs.fuse(lambda x: x / 255, semantics="torch")(BYTES).dtype == torch.float32
    assert rs.fuse(lambda x: x / 255, semantics="numpy")(BYTES).dtype == torch.float64
    assert torch.equal(rs.fuse(lambda x: x.transpose(0, 1), semantics="numpy")(MATRIX), MATRIX)


def test_the_trials_leave_no_trace():
    calls, x = [], MATRIX.clone()

    def function(x):
        calls.append(1)
        x += 1
        return x * 2

    assert torch.equal(rs.fuse(function)(x), (MATRIX + 1) * 2)
    assert calls == [1] and torch.equal(x, MATRIX + 1)


def test_an_error_keeps_its_type():
    with pytest.raises(RuntimeError, match="invalid for input of size 6"):
        rs.fuse(lambda x: x.view(7))(MATRIX)
    with pytest.raises(rs.ShapeError):
        rs.fuse(lambda x: x.astype(np.int8).reshape(7))(MATRIX)
