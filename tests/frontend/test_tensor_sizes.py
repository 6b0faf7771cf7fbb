"""Elementwise PyTorch code on sizes that never repeat."""

import random

import pytest
import torch
import torch.nn.functional as F

import restride as rs
from restride.frontend.torch import lines
from tests.support import torch_differential

CHAINS = [
    lambda x, y: ((x.flip(-1).double() * 0.3 - y) / 7).clamp(-1, 0.2).contiguous(),
    lambda x, y: torch.where(x > y, y, x).add_(x).to(torch.float16),
    lambda x, y: (y + x, y.clone(), x.contiguous(memory_format=torch.channels_last)),
]


def arguments(seed):
    """Two tensors that broadcast, with any order of axes, gaps and extents of 1."""
    rng, layout = random.Random(seed), random.Random(seed % 5)
    shape = [layout.choice([1, rng.randint(2, 6), rng.randint(2, 6)]) for _ in range(4)]

    def sample(shape):
        order, step = layout.sample(range(4), 4), layout.choice([1, 1, 2])
        stored = torch.randn([shape[axis] * step for axis in order], generator=torch.Generator().manual_seed(seed))
        return stored.permute(*map(order.index, range(4)))[::step, ::step, ::step, ::step]

    return sample(shape), sample([layout.choice([1, extent]) for extent in shape])


@pytest.mark.parametrize("chain", CHAINS)
def test_new_sizes_give_eagers_values_and_strides(chain):
    with rs.config(backend="numpy"):
        torch_differential.compare(rs.fuse, lambda: chain, arguments, range(40))
        for x, y in map(arguments, range(40, 60)):
            ours, theirs = (torch.utils._pytree.tree_leaves(f(x, y)) for f in (rs.fuse(chain), chain))
            assert [each.stride() for each in ours] == [each.stride() for each in theirs]


def test_new_sizes_are_not_recorded_again(monkeypatch):
    fused = rs.fuse(lambda image, gain: (image.flip(2).float() * gain).clamp(0, 255), strict=True)
    fused(torch.ones(3, 9, 8, dtype=torch.uint8), 0.5)
    monkeypatch.setattr(lines, "Recorder", None)
    for height in range(10, 20):
        assert (fused(torch.full((3, height, 8), 100, dtype=torch.uint8), height / 8) == 12.5 * height).all()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    "loss",
    [
        F.binary_cross_entropy_with_logits,
        lambda x, y, **options: F.binary_cross_entropy_with_logits(
            x, y, y[0].detach(), pos_weight=y[1].detach(), **options
        ),
        F.smooth_l1_loss,
        F.l1_loss,
    ],
)
def test_losses_and_their_gradients(loss, reduction, without_compiling):
    def given(seed):
        x = torch.tensor([[-90.0, -1, 0, 0.5], [2, 90, 1, 0.25]], requires_grad=True)
        return x, torch.tensor([[0.0, 1, 0.25, 0.5], [1, 0, 0, 0.75]], requires_grad=True)

    fuse = lambda function: rs.fuse(function, strict=True)  # noqa: E731
    torch_differential.compare(fuse, lambda: loss, given, [0], options={"reduction": reduction}, rounds=True)
