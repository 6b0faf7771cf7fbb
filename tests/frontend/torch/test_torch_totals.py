"""A fused gradient takes the forward pass's reductions as they were."""

import pytest
import torch

import restride as rs
from restride.frontend.torch import history


def dice(x, labels):
    p = x.sigmoid()
    return (1 - 2 * (p * labels).sum((1, 2)) / (p.sum((1, 2)) + labels.sum((1, 2)))).mean()


def standardised(x, labels):
    centred = x - x.mean(-1, keepdim=True)
    return (centred * (centred * centred).mean(-1, keepdim=True).rsqrt() * labels).permute(2, 0, 1).contiguous()


def changed_in_place(x, labels):
    total = (x * x).sum(-1, keepdim=True)
    total += 3
    return x * labels / total


@pytest.mark.parametrize("function", [dice, standardised, changed_in_place])
def test_first_and_second_derivatives(function):
    torch.manual_seed(0)
    x, labels = torch.randn(2, 3, 70, dtype=torch.float64, requires_grad=True), torch.rand(2, 3, 70).double()
    history._pullbacks.clear()

    def derivatives(call):
        (first,) = torch.autograd.grad(call(x, labels).sin().sum(), x)
        (again,) = torch.autograd.grad(call(x, labels).sin().sum(), x, create_graph=True)
        return first, again, *torch.autograd.grad((again * again).sum(), x)

    with rs.config(backend="numpy"):
        torch.testing.assert_close(derivatives(rs.fuse(function, strict=True)), derivatives(function))
    assert any(pullback.totals for pullback in history._pullbacks.values()) == (function is not changed_in_place)


def test_a_tensor_that_is_read_in_parts_has_pytorchs_strides_in_its_gradient():
    def variation(x):
        return (x[..., 1:] - x[..., :-1]).abs().sum()

    x = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    with rs.config(backend="numpy"):
        got, expected = (torch.autograd.grad(call(x), x) for call in (rs.fuse(variation), variation))
    torch.testing.assert_close(got, expected, check_stride=True)
