"""What a call may and may not do to the tensors that it is given."""

import gc

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import restride as rs
from restride.runtime import to_host


def counting():
    return torch.tensor([1.0, 2, 3])


def test_inputs_and_out_can_still_be_resized(backend):
    x, indices, out = counting(), torch.tensor([1]), torch.empty(3)
    assert rs.flip(x, 0, out=out).tolist() == [3, 2, 1]
    assert rs.take(x.requires_grad_(), indices).tolist() == [2]
    for tensor in (x.detach(), indices, out):
        assert tensor.resize_(100).shape == (100,)


def test_a_view_keeps_its_tensor_alive():
    view = to_host(torch.arange(2.0**20).reshape(1024, 1024).T)
    gc.collect()
    assert torch.full((2**20,), -1.0).sum() < 0  # would take over freed memory
    assert np.array_equal(view.T.ravel(), np.arange(2.0**20))


def test_repeated_calls_follow_each_layout_and_the_latest_values():
    x = torch.arange(16.0).reshape(4, 4)
    for _ in range(8):
        x += 1
        for view in (x, x.T, x[:1].expand(4, 4), x.bfloat16(), x[:0]):
            assert torch.equal(rs.flip(view, 1), view.flip(1))


def test_tensors_without_a_buffer():
    assert rs.flip(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]
    pair = rs.flip(TwoTensor(counting(), -counting()))
    assert (pair.a.tolist(), pair.b.tolist()) == ([3, 2, 1], [-3, -2, -1])
    freed = counting()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        rs.flip(freed)


@pytest.mark.parametrize("source", [counting, lambda: counting().numpy(), lambda: counting().requires_grad_()])
def test_out_is_refused_where_pytorchs_own_is(backend, source):
    def refused_alike(out):
        with pytest.raises(RuntimeError) as theirs:
            torch.neg(counting(), out=out.clone() if not out.is_inference() else frozen)
        for attempt in (lambda: rs.flip(source(), out=out), lambda: rs.map_tiles(abs, source(), 2, out=out)):
            with pytest.raises(theirs.type, match="out="):
                attempt()
        assert out.tolist() == [0, 0, 0]

    with torch.inference_mode():
        frozen, out = torch.zeros(3), torch.zeros(3)
    refused_alike(out)
    with forward_ad.dual_level():
        refused_alike(forward_ad.make_dual(torch.zeros(3), torch.ones(3)))
    with torch.inference_mode():
        assert rs.flip(source(), out=out).tolist() == [3, 2, 1]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_a_closed_over_tensor_inside_a_transform(backend, transform):
    plain, parameter, lazily_negated = counting(), torch.nn.Parameter(counting()), torch._neg_view(-counting())
    for closed in (plain, parameter, lazily_negated):
        for flipped in (lambda v, c=closed: rs.flip(c, 0) * v, rs.fuse(lambda v, c=closed: rs.lazy(c)[::-1] * v)):
            assert transform(lambda v, f=flipped: f(v).sum())(torch.ones(3)).tolist() == [3, 2, 1]


def test_tiles_inside_a_transform():
    closed = counting()

    def loss(v):
        return (rs.map_tiles(torch.square, closed, 2, overlap=1) + rs.map_tiles(torch.square, v, 2, overlap=1)) @ v

    assert torch.func.grad(loss)(torch.ones(3)).tolist() == [4, 7, 12]


def test_vmap_over_an_empty_batch(backend):
    x = torch.ones(3, 0, requires_grad=True)
    y = torch.vmap(lambda row: rs.pad(row, 1), in_dims=1)(x)
    assert y.shape == (0, 5)
    assert torch.autograd.grad(y.sum(), x)[0].shape == (3, 0)
    taken = torch.vmap(lambda at: rs.take(counting(), at))(torch.zeros(0, 2, dtype=torch.int32))
    assert (taken.shape, taken.dtype) == ((0, 2), torch.float32)
