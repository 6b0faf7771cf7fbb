"""Train a small denoiser of volumes: cut overlapping 3-D patches, map each with a network, and blend them again.

PyTorch's own `unfold` and `fold` stop at two dimensions. Run with `python examples/train_unfold3d.py`.
"""

import math

import torch
from torch import nn

import restride as rs

PATCH, STRIDE, PADDING = (4, 4, 4), 2, 1


@rs.fuse(semantics="numpy")
def to_patches(volumes):
    """(batch, depth, height, width) to one row for each patch, in one pass."""
    windows = rs.unfold(volumes, PATCH, STRIDE, padding=PADDING, mode="reflect")
    return windows.reshape(*windows.shape[:4], -1)


@rs.fuse(semantics="numpy")
def from_patches(rows, size):
    windows = rows.reshape(*rows.shape[:4], *PATCH)
    return rs.fold(windows, size, STRIDE, padding=PADDING, reduce="mean", weights="hann")


class PatchDenoiser(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        cells = math.prod(PATCH)
        self.gain = nn.Parameter(torch.ones(()))  # it comes before the unfold, so its gradient passes through both
        self.network = nn.Sequential(nn.Linear(cells, hidden), nn.GELU(), nn.Linear(hidden, cells))

    def forward(self, volumes):
        return from_patches(self.network(to_patches(volumes * self.gain)), tuple(volumes.shape[1:]))


def smooth_volumes(count, size=12):
    coarse = torch.randn(count, 1, 3, 3, 3)
    return nn.functional.interpolate(coarse, size=(size,) * 3, mode="trilinear")[:, 0]


def train(steps=300, noise=0.5):
    """The mean squared error on volumes that training never sees, before and after."""
    torch.manual_seed(0)
    model, held_out = PatchDenoiser(), smooth_volumes(4)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)

    def error(clean):
        return nn.functional.mse_loss(model(clean + noise * torch.randn_like(clean)), clean)

    before = error(held_out).item()
    for _ in range(steps):
        optimiser.zero_grad()
        error(smooth_volumes(4)).backward()
        optimiser.step()
    return before, error(held_out).item()


if __name__ == "__main__":
    print("mean squared error: {:.4f} before training, {:.4f} after".format(*train()))
