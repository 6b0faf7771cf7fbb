"""Tensors with sizes or corners that never repeat."""

import random

import pytest
import torch
import torch.nn.functional as F

import restride as rs
from restride.frontend import pacing

CALLS = 20
IMAGE = torch.arange(3 * 12 * 12.0).reshape(3, 12, 12)


def erased(x, top, left):
    x = x.clone()
    x[:, top : top + 2, left : left + 3] = 0
    return x


CROPS = {
    "slices": lambda x, top, left: x[..., top : top + 6, left : left + 6].flip(-1) / 2,
    "narrow": lambda x, top, left: (x.narrow(1, top, 6).narrow(-1, left, 6).float() * 2, top + left),
    "view": lambda x, top, left: x.permute(1, 2, 0)[top, left - 12 : left - 8 : 2],
    "select": lambda x, top, left: torch.cat([x[..., top], x[:, left]]),
    "after a pad": lambda x, top, left: F.pad(x, (2, 2, 2, 2))[:, top : top + 8, left : left + 8] + 1,
    "assignment": erased,
}


@pytest.mark.parametrize("name", CROPS)
def test_an_integer_that_moves_a_slice_is_not_traced_again(name, traces, without_compiling):
    function, corners = CROPS[name], [(top, left) for top in range(7) for left in range(7)]
    fused = rs.fuse(function, strict=True, semantics="torch")
    random.Random(0).shuffle(corners)
    for corner in corners:
        ours, theirs = (IMAGE.clone().requires_grad_() for _ in range(2))
        got, expected = fused(ours, *corner), function(theirs, *corner)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
        for result in (got, expected):
            (result[0] if name == "narrow" else result).square().sum().backward()
        assert torch.equal(ours.grad, theirs.grad)
    assert len(traces) <= 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x.float()[:, k:],
        lambda x, k: x.float()[:, k : k + 8] * k,
        lambda x, k: x.float()[:, k : k + 4].roll(k, 2),
        lambda x, k: x.float()[k],
        lambda x, k: x.narrow(1, k, 6) if k % 3 else -x,
        lambda x, k: x.float()[:, k : k + 2] * (2 if type(k) is int and k > 5 else 3),
    ],
)
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_integers_that_do_more_are_right(function, without_compiling):
    fused = rs.fuse(function)
    for k in [*range(-3, 9)] * 2:
        try:
            expected = function(IMAGE, k)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                fused(IMAGE, k)
        else:
            torch.testing.assert_close(fused(IMAGE, k), expected, rtol=0, atol=0, check_stride=True)


def added_to_itself(x, k):
    x = x.flatten() * 2
    x[k : k + 2] += x[8:10]
    return x


@pytest.mark.parametrize("function", [added_to_itself, lambda x, k: x.flatten()[k : k + 2].view(torch.int64) + 1])
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_a_corner_at_which_pytorch_raises(function, without_compiling):
    fused = rs.fuse(function, semantics="torch")
    for k in (0, 2, 4, 6):
        assert torch.equal(fused(IMAGE, k), function(IMAGE, k))
    with pytest.raises(RuntimeError):
        fused(IMAGE, 7)


@pytest.mark.parametrize("function", [lambda x: x[1:] * 2, lambda x: x[1:], lambda x: x, lambda x: (x + 1).T])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_code_that_reads_alike_both_ways_runs_plain_on_new_sizes(function, mode, traces, monkeypatch):
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: False)
    monkeypatch.setattr(pacing.Pace, "pays_at_once", lambda *_: False)
    monkeypatch.setattr(pacing.Timing, "is_due", False)
    fused = rs.fuse(function)
    with mode():
        for size in range(2, CALLS):
            x = torch.rand(size, 3)
            result = fused(x)
            assert torch.equal(result, function(x)) and result.is_contiguous()
            assert result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
    assert len(traces) <= 3


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_a_size_that_leads_to_another_reading(strict):
    def function(x):
        return x * 2 if len(x) < 8 else x.transpose(0, 1) * 2 if len(x) < 12 else x[::-1] * 2

    fused = rs.fuse(function, strict=strict)
    for size in range(2, 16):
        x = torch.rand(size, 3)
        assert torch.equal(fused(x), function(x) if size < 12 else x.flip(0) * 2)


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_call_that_raises_on_a_new_size_has_its_effects_once(error, monkeypatch):
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: False)
    rejected = []

    def function(x):
        if len(x) > 6:
            rejected.append(len(x))
            raise error
        return x * 2

    fused = rs.fuse(function)
    for size in range(2, 7):
        fused(torch.ones(size))
    with pytest.raises(error):
        fused(torch.ones(7))
    assert rejected == [7]
