"""k-means on the colours of a photo, and then scikit-learn's PCA."""

import numpy as np
from skimage import data
from sklearn.decomposition import PCA


def nearest(pixels, centres):
    return ((pixels[:, None, :] - centres[None]) ** 2).sum(axis=-1).argmin(axis=1)


def means(pixels, labels, count):
    totals = np.stack([np.bincount(labels, channel, count) for channel in pixels.T], axis=1)
    return totals / np.maximum(np.bincount(labels, minlength=count), 1)[:, None]


def main():
    pixels = data.astronaut().reshape(-1, 3) / 255
    centres = pixels[:: len(pixels) // 8][:8]
    for _ in range(50):
        centres = means(pixels, nearest(pixels, centres), 8)
    print(PCA(2).fit(pixels).explained_variance_ratio_.round(3))


main()
