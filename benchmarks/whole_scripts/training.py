"""Training a per-pixel classifier with a focal loss."""

import torch
import torch.nn.functional as F


def predict(weights, images):
    return F.conv2d(images, weights)


def focal_loss(logits, targets):
    p = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    right = p * targets + (1 - p) * (1 - targets)
    return ((0.25 * targets + 0.75 * (1 - targets)) * entropy * (1 - right) ** 2).mean()


torch.manual_seed(0)
weights, images = torch.randn(8, 3, 1, 1, requires_grad=True), torch.rand(8, 3, 256, 256)
targets, optimiser = (torch.rand(8, 8, 256, 256) > 0.9).float(), torch.optim.SGD([weights], 0.1)
for _ in range(80):
    optimiser.zero_grad()
    focal_loss(predict(weights, images), targets).backward()
    optimiser.step()
