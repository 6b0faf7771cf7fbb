"""Counting blobs in volumes with SciPy."""

import numpy as np
from scipy import ndimage


def foreground(volume):
    smooth = ndimage.gaussian_filter(volume, 1.5)
    return ndimage.binary_erosion(smooth - ndimage.grey_opening(smooth, 5) > 0.01)


def count(mask):
    return ndimage.label(mask)[1]


random = np.random.default_rng(0)
for _ in range(30):
    count(foreground(random.random((96, 128, 128), np.float32)))
