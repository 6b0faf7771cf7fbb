"""Find a photo's edges with SciPy under `fuse`, and lay the photo on a slanted wall with `warp`.

python examples/filter_and_warp.py [picture.jpg]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data

import restride as rs

WALL = np.array([[1.1, -0.18, -14], [0, 0.55, -8], [0, -0.0012, 1]])
"""From a row and a column of the result to those of the photo."""


def edges(photo):
    smooth = ndimage.gaussian_filter(photo.mean(-1, dtype=np.float32) / 255, 1.5)
    return np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))


def on_a_wall(photo):
    taps = np.array([1, 2, 1]) / 4  # the far end shrinks, so it is softened first
    return rs.warp(rs.correlate(photo, (taps, taps), axis=(0, 1), mode="edge"), WALL, axis=(0, 1), fill=255)


def main(path="filter_and_warp.jpg"):
    photo = data.chelsea()
    fused = rs.fuse(edges, strict=True)
    np.testing.assert_allclose(fused(photo), edges(photo), atol=1e-6)
    print(fused.explain(photo))
    pictures = {
        "The photo": photo,
        "SciPy's Gaussian and Sobel filters, fused": fused(photo),
        "rs.warp": on_a_wall(photo),
    }
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for panel, (title, picture) in zip(figure.subplots(1, 3), pictures.items()):
        panel.imshow(picture, cmap="gray")
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
